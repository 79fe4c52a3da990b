"""Time the packed GPU matmuls beside torch's bfloat16 and int4 matmuls, and the trellis search.

Most of the run time is Triton's compiler, which runs for each row of the table.
"""

import argparse
import statistics
import sys
import warnings
from dataclasses import replace

import torch
from scoring import print_row
from torch.nn.functional import linear as float_linear

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.hessian import factor_hessian
from menobit.algorithms.rtn import quantize_nearest
from menobit.formats import parse_format
from menobit.nn.matmul import linear
from menobit.nn.packed_matrix import PackedMatrix

# Weight format, activation format, batch size, and the target speedup over bfloat16 on an H100.
CASES = [
    ("int4-g64", None, 1, 3),
    ("int4-g64", None, 16, 3),
    ("int4-g64", None, 512, None),
    ("trellis4", None, 1, None),
    ("int8-row", "int8", 4096, None),
    ("fp8-e4m3-b128", "fp8-e4m3-g128", 4096, 1.5),
]
DISTINCT_ROWS = 128  # a matrix repeats these, since its values do not affect the time
SEARCH_COLUMNS = 4096


def time_matmul(multiply, weights):
    """Return microseconds per call in a CUDA graph and in eager mode, with weights not in L2."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    copies = [weights.clone() for _ in range(4 * l2_bytes // weights.nbytes + 2)]

    def multiply_copies():
        for copy in copies:
            multiply(copy)

    multiply_copies()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply_copies()
    functions = graph.replay, multiply_copies
    return [measure_median_microseconds(function) / len(copies) for function in functions]


def measure_median_microseconds(function, repeat_count=10):
    times = []
    for _ in range(repeat_count):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)


def create_packed_matrix(format, activations, rows, columns):
    weights, format = torch.randn(DISTINCT_ROWS, columns) * 0.02, parse_format(format)
    if format.has_own_rotation:
        matrix = quantize_weight(weights.cuda(), format, None, 32).to("cpu")
    else:
        matrix = quantize_nearest(weights, format)
    repeats = rows // DISTINCT_ROWS, 1
    matrix = replace(
        matrix, codes=matrix.codes.repeat(repeats), scales=matrix.scales.repeat(repeats)
    )
    quantizer = activations and ActivationQuantizer.from_name(activations)
    return PackedMatrix.pack(matrix, activations=quantizer)


def time_torch_int4(inputs, rows):
    columns = inputs.shape[1]
    code_pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=inputs.device)
    scales_and_zeros = inputs.new_ones(columns // 64, rows, 2)
    return time_matmul(
        lambda codes: torch._weight_int4pack_mm(inputs, codes, 64, scales_and_zeros),
        torch._convert_weight_to_int4pack(code_pairs, 8),
    )


def compare_matmuls(packed, token_count):
    """Return the table's cells of times and speedups."""
    rows, columns = packed.packing.layout.shape
    inputs = torch.randn(token_count, columns, dtype=torch.bfloat16, device="cuda")
    weights = inputs.new_empty(rows, columns).normal_(0, 0.02)
    float_times = time_matmul(lambda weight: float_linear(inputs, weight), weights)
    int4_cell = "" if packed.packing.activations else f"{time_torch_int4(inputs, rows)[0]:.1f}"
    try:
        times = time_matmul(
            lambda data: linear(packed.packing, data, inputs, None), packed.data.cuda()
        )
    except RuntimeWarning as failure:
        return f"{float_times[0]:.1f}", int4_cell, " ".join(str(failure).split()), "", ""
    speedups = (f"{float_times[index] / times[index]:.2f}" for index in (0, 1))
    return f"{float_times[0]:.1f}", int4_cell, f"{times[0]:.1f}", *speedups


def measure_trellis_search():
    """Few rows show the latency, as in a batch of output-Hessian feedback."""
    inputs = torch.randn(2 * SEARCH_COLUMNS, SEARCH_COLUMNS, device="cuda")
    factor = factor_hessian(inputs.T @ inputs / len(inputs), None, 0.01)
    format = parse_format("trellis4")
    print_row("`trellis4` with GPTQ feedback", "Milliseconds", is_header=True)
    for weights in (inputs[:DISTINCT_ROWS], inputs[:SEARCH_COLUMNS]):
        microseconds = measure_median_microseconds(
            lambda weights=weights: quantize_weight(weights, format, factor, 32), 3
        )
        print_row("×".join(map(str, weights.shape)), f"{microseconds / 1000:.1f}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["14336x4096"], metavar="OUTPUTSxINPUTS")
    shapes = [[*map(int, shape.split("x"))] for shape in parser.parse_args().shapes]
    if any(size % DISTINCT_ROWS for shape in shapes for size in shape):
        parser.error(f"each size in --shapes must be a multiple of {DISTINCT_ROWS}")
    if not torch.cuda.is_available():
        sys.exit("No CUDA device is available.")
    warnings.filterwarnings("error", "A GPU kernel")  # Never time the torch fallback.
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    times = "bfloat16, µs", "torch int4, µs", "menobit, µs", "Speedup", "Without a graph"
    print_row("Format", "Shape", "Batch", *times, "Target", is_header=True)
    for rows, columns in shapes:
        for format, activations, token_count, target_speedup in CASES:
            packed = create_packed_matrix(format, activations, rows, columns)
            labels = f"`{format}`", f"{rows}×{columns}", str(token_count)
            print_row(*labels, *compare_matmuls(packed, token_count), str(target_speedup or ""))
    print()
    measure_trellis_search()


if __name__ == "__main__":
    main()
