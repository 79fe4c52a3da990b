"""Simulated file corruption: bit flips and truncation."""

import os


def flip_bit(path, index=None):
    """Flip a bit of the byte at `index`, by default the middle one."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if index is None else index] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)
