"""Kernels work without a writable cache, and are never read from a stale one."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import menobit
from menobit.kernels import caching


def test_menobit_works_with_no_writable_home_or_install_directory(tiny_model, tmp_path):
    # A regular file at a directory's path makes it unwritable even for root.
    source_directory, ignore = Path(menobit.__file__).parent, shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(source_directory, tmp_path / "menobit", ignore=ignore)
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    prefixes = ("NUMBA_CACHE", "TRITON_CACHE", "TRITON_HOME", "XDG_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(prefixes)}
    code = """if True:
        import importlib, importlib.util, pkgutil, sys, tempfile
        import menobit, torch
        from transformers import AutoModelForCausalLM
        AutoModelForCausalLM.from_pretrained(sys.argv[1])
        import menobit.kernels
        for module in pkgutil.walk_packages(menobit.kernels.__path__, "menobit.kernels."):
            if ".matmul." not in module.name:
                importlib.import_module(module.name)
        layer = menobit.quantize(torch.nn.Linear(32, 16), "f32", arithmetic="float")
        torch.testing.assert_close(layer(torch.eye(32)[0]), layer.weight[:, 0] + layer.bias)
        if importlib.util.find_spec("triton"):
            import menobit.kernels.matmul.triton
            from triton.runtime.cache import get_cache_manager
            get_cache_manager("00").put("compiled", "kernel")
        print(menobit.__file__)
    """
    result = subprocess.run(
        [sys.executable, "-c", code, tiny_model()],
        env=environment | {"HOME": str(home), "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == str(package / "__init__.py"), result.stderr


def test_kernel_recompiles_when_another_source_file_changes(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "import runpy\n"
        "from menobit.kernels.caching import cached_njit\n"
        f"VALUE = runpy.run_path({str(tmp_path / 'constant.py')!r})['VALUE']\n"
        "@cached_njit()\n"
        "def get_value(): return VALUE\n"
    )
    for value in (1, 2):
        (tmp_path / "constant.py").write_text(f"VALUE = {value}")
        caching._compute_sources_digest.cache_clear()  # as in a new process
        assert runpy.run_path(str(tmp_path / "kernel.py"))["get_value"]() == value
