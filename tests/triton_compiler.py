"""Compile Triton launches for GPUs that need not be present.

The compiler runs in a subprocess, since the tests select Triton's interpreter before importing it.
"""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path


def compile_launches(launch, cases):
    """Call `launch(*arguments)` for each `(capability, *arguments)` in `cases`, with JSON values.

    `launch` is a module-level function that launches kernels on CPU tensors. They are compiled and
    not run. Return, for each case, a dict from kernel name to `disassemble_kernel`'s result.
    """
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    arguments = inspect.getfile(launch), launch.__name__, json.dumps(list(cases))
    output = subprocess.check_output([sys.executable, __file__, *arguments], env=environment)
    return json.loads(output)


def disassemble_kernel(kernel):
    """`spills` counts the instructions that access local memory."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        sass = subprocess.check_output(command, text=True)
    return {
        "sass": sass,
        "ptx": kernel.asm["ptx"],
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", sass)[1]),
        "spills": len(re.findall(r"\b(STL|LDL)\b", sass)),
    }


def compile_cases(launch, cases):
    """As `compile_launches`, in this process, whose Triton driver it replaces."""
    from types import SimpleNamespace

    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton_interpreter import GPUS

    run, results = triton.JITFunction.run, []

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        results[-1][kernel.name] = disassemble_kernel(kernel)

    triton.JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_device=lambda: driver.capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", driver.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.get_device_properties = lambda device: GPUS[driver.capability]
    for driver.capability, *arguments in cases:
        results.append({})
        launch(*arguments)
    return results


if __name__ == "__main__":
    _, path, function_name, encoded_cases = sys.argv
    function = runpy.run_path(path)[function_name]
    print(json.dumps(compile_cases(function, json.loads(encoded_cases))))
