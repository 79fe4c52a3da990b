"""Parsing of pasted numbers. Ambiguous text raises an error that names its cell and line."""
