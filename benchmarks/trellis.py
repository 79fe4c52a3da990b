"""Measure the trellis formats' error on Gaussian weights, quantization time and matmul speed."""

import argparse
import statistics
import time

import torch
from cpu_kernels import REPEAT_COUNT, LayerTimer, quantize_with_menobit
from scoring import print_row
from torch import nn

from menobit.algorithms.gptq import quantize_weight
from menobit.formats import parse_format

FORMATS = [f"trellis{rate}" for rate in range(2, 7)]


def measure_quantization():
    weights = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0))
    print_row("Beam width", *FORMATS, "µs of one core per weight", is_header=True)
    formats = [parse_format(name) for name in FORMATS]
    for beam_width in (32, 64):
        quantize_weight(weights[:1], formats[0], None, beam_width)  # Compile the kernel.
        start = time.process_time()
        quantized = [quantize_weight(weights, format, None, beam_width) for format in formats]
        seconds = (time.process_time() - start) / len(FORMATS) / weights.numel()
        errors = ((matrix.dequantize() - weights).square().mean() for matrix in quantized)
        print_row(str(beam_width), *(f"{error:.3g}" for error in errors), f"{1e6 * seconds:.2f}")


def measure_layers(shapes):
    names = ["int4-g64", *FORMATS]
    print_row("Shape", "Batch", "float32, µs", *names, is_header=True)
    for shape in shapes:
        rows, columns = map(int, shape.split("x"))
        float_layer = nn.Linear(columns, rows, bias=False)
        timers = [LayerTimer(float_layer, float_layer.weight.nbytes)]
        for name in names:
            packed = quantize_with_menobit(nn.Linear(columns, rows, bias=False), name)
            timers.append(LayerTimer(packed, vars(packed).pop("quantization_report").bytes))
        for batch_size in (1, 4, 64):
            inputs = torch.randn(batch_size, columns)
            repeats = [
                [timer.time_forward(inputs) for timer in timers] for _ in range(REPEAT_COUNT + 1)
            ]
            float_seconds, *packed_seconds = map(statistics.median, zip(*repeats[1:], strict=True))
            speedups = (f"{float_seconds / seconds:.1f}×" for seconds in packed_seconds)
            print_row(shape, str(batch_size), f"{1e6 * float_seconds:,.0f}", *speedups)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["576x576", "1536x576", "4096x4096"])
    shapes = parser.parse_args().shapes
    with torch.no_grad():
        measure_quantization()
        print()
        measure_layers(shapes)
