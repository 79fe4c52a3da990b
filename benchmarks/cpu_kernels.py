"""Time packed layers, float32 and other libraries' 4-bit layers on a CPU, with call overhead.

Each implementation cycles through enough copies of its layer to overflow the CPU cache.
"""

import argparse
import copy
import gc
import os
import statistics
import time
from itertools import cycle

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, for every implementation

import bitsandbytes
import numba
import numpy as np
import torch
from scoring import print_row
from torch import nn
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import quantize_

import menobit

SHAPES = ["576x576", "1536x576", "2048x2048", "4096x4096", "4096x14336", "14336x4096"]
BATCH_SIZES = [1, 4, 16, 64, 512]
# Each entry is a format, optionally followed by a transform or an activation format.
FORMATS = [
    "int2-g64-asym", "int3-g64", "int4-g64", "int4-g32-asym", "nf4", "nvfp4", "mxfp4", "q4_k",
    "int5-g64", "int6-g64", "int7-g64", "int8-g32", "fp8-e4m3-row", "int4-g64-keep4096",
    "int4-g64 hadamard", "int8-row int8", "int8-row llm.int8",
]  # fmt: skip
WORKING_SET_BYTES = 160e6
MIN_SECONDS, REPEAT_COUNT = 0.012, 5


@numba.njit(parallel=True)
def read_words(words, thread_count, use_four_streams):
    total, size = 0, len(words) // (4 * thread_count)
    for thread in numba.prange(thread_count):  # noqa: TID251 (not a menobit kernel)
        chunk, checksum = words[4 * size * thread : 4 * size * (thread + 1)], 0
        if use_four_streams:
            a, b, c, d = chunk[:size], chunk[size:], chunk[2 * size :], chunk[3 * size :]
            for index in range(size):
                checksum += a[index] ^ b[index] ^ c[index] ^ d[index]
        else:
            for index in range(4 * size):
                checksum += chunk[index]
        total += checksum
    return total


def measure_bandwidth(words):
    """Return the read bandwidth in bytes/s, the better of one and four streams per thread."""
    thread_count = torch.get_num_threads()
    return words.nbytes / min(time_call(read_words, words, thread_count, flag) for flag in (0, 1))


def time_call(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


class TorchInt4(nn.Module):
    def __init__(self, layer):
        super().__init__()
        rows, columns = layer.weight.shape
        codes = torch.randint(16, (rows, columns), dtype=torch.int32)
        self.codes = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        self.scales = torch.rand(columns // 64, rows, 2, dtype=torch.bfloat16)

    def forward(self, inputs):
        return torch._weight_int4pack_mm_for_cpu(inputs, self.codes, 64, self.scales)


def quantize_with_torchao(layer):
    quantize_(layer := layer.bfloat16(), PrototypeInt4WeightOnlyConfig(group_size=64))
    return layer


def quantize_with_bitsandbytes(layer):
    sizes = layer.in_features, layer.out_features
    packed = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4")
    packed.load_state_dict(layer.state_dict())
    return packed.to("cpu").eval()


BASELINES = {
    "torch int4": TorchInt4,
    "torchao": quantize_with_torchao,
    "bitsandbytes": quantize_with_bitsandbytes,
}


def quantize_with_menobit(layer, name):
    format, _, extra = name.partition(" ")
    options = {"transform" if extra == "hadamard" else "activations": extra} if extra else {}
    return menobit.quantize(layer, format, method="nearest", **options)


class LayerTimer:
    def __init__(self, layer, nbytes, dtype=torch.float32):
        self.nbytes, self.dtype = nbytes, dtype
        copies = [copy.deepcopy(layer) for _ in range(int(WORKING_SET_BYTES // nbytes) + 1)]
        if dtype != torch.float32:  # bitsandbytes repacks on its first call
            for layer_copy in copies:
                layer_copy(torch.zeros(1, layer.columns, dtype=dtype))
        self.layers = cycle(copies)

    def time_forward(self, inputs):
        inputs, call_count, start = inputs.to(self.dtype), 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < MIN_SECONDS:
            next(self.layers)(inputs)
            call_count += 1
        return elapsed / call_count


def create_timers(rows, columns, formats):
    layer = nn.Linear(columns, rows, bias=False)
    timers = {"float32": LayerTimer(layer, layer.weight.nbytes)}
    for name, quantize in BASELINES.items():
        baseline = quantize(copy.deepcopy(layer))
        baseline.columns = columns
        timers[name] = LayerTimer(baseline, rows * columns * 4.5 / 8, torch.bfloat16)
    for name in formats:
        if name != "q4_k" or columns % 256 == 0:
            packed = quantize_with_menobit(copy.deepcopy(layer), name)
            timers[name] = LayerTimer(packed, vars(packed).pop("quantization_report").bytes)
    return timers


def measure_layers(shapes, formats):
    """Return seconds per call, bandwidth utilization at batch size 1, and bandwidth samples."""
    words = torch.ones(int(WORKING_SET_BYTES // 4), dtype=torch.int64).numpy()
    times, utilization, bandwidths = {}, {}, []
    for shape in shapes:
        rows, columns = map(int, shape.split("x"))
        timers = create_timers(rows, columns, formats)
        for batch_size in BATCH_SIZES:
            inputs = torch.randn(batch_size, columns)
            inputs[:, ::500] *= 30  # outlier channels, as real activations have
            for name, timer in timers.items():
                timer.time_forward(inputs)
                if batch_size == 1 and name in formats:
                    # A shared machine's bandwidth drifts, so it is measured with each timing.
                    pairs = [
                        (timer.time_forward(inputs), measure_bandwidth(words)) for _ in range(9)
                    ]
                    utilization[shape, name] = np.median([timer.nbytes / t / b for t, b in pairs])
                    bandwidths += [rate for _, rate in pairs]
            repeats = [
                {n: t.time_forward(inputs) for n, t in timers.items()} for _ in range(REPEAT_COUNT)
            ]
            times[shape, batch_size] = {n: statistics.median(r[n] for r in repeats) for n in timers}
        del timers, timer
        gc.collect()
    return times, utilization, bandwidths


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="OUTPUTSxINPUTS")
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="must include int4-g64")
    options = parser.parse_args()
    times, utilization, bandwidths = measure_layers(options.shapes, options.formats)

    low, high = np.percentile(bandwidths, [10, 90]) / 1e9
    print(f"Batch 1, as a fraction of the read bandwidth ({low:.0f} to {high:.0f} GB/s):\n")
    print_row("Format", *options.shapes, is_header=True)
    for name in options.formats:
        fractions = (utilization.get((shape, name)) for shape in options.shapes)
        print_row(f"`{name}`", *(f"{fraction:.0%}" if fraction else "" for fraction in fractions))

    print("\nMicroseconds:\n")
    names = ["float32", *BASELINES, "int4-g64"]
    print_row("Shape", "Batch", *names, "× float32", "× best baseline", is_header=True)
    for (shape, batch_size), row in times.items():
        baseline_times = row["float32"], min(row[name] for name in BASELINES)
        cells = [f"{1e6 * row[name]:,.0f}" for name in names]
        print_row(
            shape, str(batch_size), *cells, *(f"{t / row['int4-g64']:.1f}" for t in baseline_times)
        )

    print("\nEach format's worst case, as a speedup over float32, worst first:\n")
    print_row("Format", "Shape", "Batch", "× float32", is_header=True)
    worst = (
        min((row["float32"] / row[name], name, *case) for case, row in times.items() if name in row)
        for name in options.formats
        if any(name in row for row in times.values())
    )
    for speed, name, shape, batch_size in sorted(worst):
        print_row(f"`{name}`", shape, str(batch_size), f"{speed:.2f}")


if __name__ == "__main__":
    main()
