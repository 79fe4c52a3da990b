"""Loading a pretrained model lazily, tracing its structure and running it block by block."""
