"""Discovering a model's structure by running it on dummy weights."""
