"""Inspecting a stored model from its headers. Nothing here imports torch or transformers."""
