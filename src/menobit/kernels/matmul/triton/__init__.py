"""Triton kernels. They are tested in the interpreter and compiled, but never timed on a GPU."""

import atexit
import shutil
import tempfile
from pathlib import Path

from triton import knobs

# Triton cannot compile without a writable cache, so fall back to a temporary directory.
try:
    Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=knobs.cache.dir).close()
except OSError:
    knobs.cache.dir = tempfile.mkdtemp(prefix="menobit-triton-")
    atexit.register(shutil.rmtree, knobs.cache.dir, ignore_errors=True)
