"""Time quantize_tensor against torchao, bitsandbytes and hqq, packing included, on the CPU."""

import statistics
import time

import torch
from bitsandbytes import functional as bitsandbytes
from hqq.core.quantize import Quantizer
from scoring import print_row
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import Float8Tensor, Int8Tensor, IntxUnpackedToInt8Tensor, PerRow, to_nf4

import menobit


def create_hqq_quantizer(bits):
    """Disable hqq's optimizer, so that both libraries round to nearest."""
    options = {"nbits": bits, "group_size": 64, "optimize": False, "axis": 1, "device": "cpu"}
    return lambda w: Quantizer.quantize(w, **options)


BASELINES = [
    ("int8-row", "torchao", lambda w: Int8Tensor.from_hp(w, PerRow())),
    ("int8-row", "bitsandbytes", bitsandbytes.int8_vectorwise_quant),
    (
        "int4-g64",
        "torchao (unpacked)",
        lambda w: IntxUnpackedToInt8Tensor.from_hp(w, (1, 64), torch.int4),
    ),
    *((f"int{bits}-g64-offset", "hqq", create_hqq_quantizer(bits)) for bits in (8, 4, 3, 2)),
    (
        "nf4",
        "bitsandbytes",
        lambda w: bitsandbytes.quantize_4bit(w, blocksize=64, quant_type="nf4"),
    ),
    ("nf4", "torchao", to_nf4),
    ("fp8-e4m3-row", "torchao", lambda w: Float8Tensor.from_hp(w, granularity=PerRow())),
    ("mxfp4", "torchao", lambda w: MXTensor.to_mx(w, torch.float4_e2m1fn_x2)),
    ("nvfp4", "torchao", NVFP4Tensor.to_nvfp4),
]


def time_quantizer(quantize, weights):
    """Return the median of five runs in milliseconds, after one warm-up."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        quantize(weights)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def main():
    weights = torch.randn(4096, 4096) * 0.02
    print_row("Format", "Baseline", "Baseline, ms", "menobit, ms", "Speedup", is_header=True)
    for format, baseline, quantize in BASELINES:
        baseline_ms = time_quantizer(quantize, weights)
        menobit_ms = time_quantizer(
            lambda w, format=format: menobit.quantize_tensor(w, format), weights
        )
        print_row(
            f"`{format}`",
            baseline,
            f"{baseline_ms:.0f}",
            f"{menobit_ms:.1f}",
            f"{baseline_ms / menobit_ms:.1f}",
        )


if __name__ == "__main__":
    main()
