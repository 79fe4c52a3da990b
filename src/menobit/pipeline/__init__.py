"""Quantizing from files to files: planning, running, verifying and writing the output."""
