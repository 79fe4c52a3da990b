"""Print, as JSON, the machine code of a layer's kernels on GPUs that need not be present.

Each argument is CAPABILITY,FORMAT,ACTIVATIONS,DTYPE,TOKENS. TOKENS=0 selects row dequantization.
"""

import json
import sys

import torch
from triton_compiler import compile_cases

from menobit.nn import triton_matmul
from menobit.nn.packed_matrix import PackingConfig


def launch_kernels(format, activations, dtype, tokens):
    dtype, tokens = getattr(torch, dtype), int(tokens)
    record = {"format": format, "shape": (4096, 4096), "activations": activations or None}
    packing = PackingConfig.from_dict(record | {"arithmetic": "int8"})
    data = torch.zeros(packing.layout.nbytes, dtype=torch.uint8)
    if tokens:
        matmul = triton_matmul._MatmulKernel(packing, data.device, dtype, dtype, tokens)
        matmul(data, torch.zeros(tokens, 4096, dtype=dtype), torch.zeros(4096, dtype=dtype))
    else:
        triton_matmul._DecodeKernel(packing.layout, data.device)(data, torch.arange(3))


if __name__ == "__main__":
    fields = (case.split(",") for case in sys.argv[1:])
    results = compile_cases(launch_kernels, [(int(first), *rest) for first, *rest in fields])
    print(json.dumps(dict(zip(sys.argv[1:], results, strict=True))))
