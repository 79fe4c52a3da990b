"""The local page of `menobit explore`."""
