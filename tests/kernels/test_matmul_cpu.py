"""The CPU kernels against dequantize-then-multiply, on each supported instruction set."""

import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from matrices import KERNEL_FORMATS, TRELLIS_FORMATS, create_random_packed, round_up_columns

from menobit.formats import parse_format
from menobit.kernels.matmul.cpu import dispatch, driver
from menobit.kernels.matmul.cpu.dispatch import DequantizeLauncher, MatmulLauncher
from menobit.kernels.matmul.cpu.instructions import detect_instruction_sets
from menobit.kernels.matmul.cpu.weights import get_byte_levels
from menobit.nn.cpu_matmul import CpuMatmul
from menobit.nn.matmul import decode_weight, linear
from menobit.nn.packed_matrix import PackedMatrix, multiply_reference, parse_packing

pytestmark = pytest.mark.usefixtures("three_threads")

FASTEST, *FALLBACKS = detect_instruction_sets()
# One format for each code path that differs between instruction sets.
DISTINCT_FORMATS = ["int4-g32-asym-bf16", "int7-g48", "int8-g32", "nvfp4"]
parametrize_formats = pytest.mark.parametrize(
    ("format", "instructions"),
    [(format, FASTEST) for format in KERNEL_FORMATS]
    + [(format, other) for other in FALLBACKS for format in DISTINCT_FORMATS],
    ids=lambda value: getattr(value, "name", value),
)


def compute_relative_error(actual, expected):
    """Return the maximum over tokens."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def select_two_token_block(instructions):
    """Each block shape is compiled separately, and most tests need only one."""
    return replace(instructions, block_shapes=instructions.block_shapes[1:2])


def create_int8_inputs(tokens, columns):
    """Return inputs that int8 quantization leaves unchanged, for any step size."""
    inputs = torch.randint(-127, 128, (tokens, columns)).float()
    inputs[:, ::16] = 127
    return inputs * 2.0 ** torch.randint(-9, 9, (tokens, 1))


def substitute_byte_levels(matrix):
    """Substitute the kernel's int8 approximation of the levels, which is inexact for NF4."""
    codebook, levels = matrix.format.codebook, get_byte_levels(matrix.format.codebook)
    approximated = tuple((byte + levels.offset) * levels.unit for byte in levels.table)
    format = replace(matrix.format, codebook=replace(codebook, levels=approximated))
    return replace(matrix, format=format)


@pytest.mark.sampled(3)
@parametrize_formats
@pytest.mark.parametrize("arithmetic", ["int8", "float"])
def test_matmul_matches_dequantized_weights(format, instructions, arithmetic):
    for rows, columns in [(1, 289), (16, 320), (33, 319), (150, 576)]:
        shape = rows, round_up_columns(format, columns)
        matrix, packed = create_random_packed(format, shape, arithmetic=arithmetic)
        inputs, bias = create_int8_inputs(5, shape[1]), torch.randn(rows)
        inputs[1::2, 5], inputs[3, -2] = 1e6, -3e6  # the even tokens keep a tight tolerance
        actual = CpuMatmul(packed.packing, select_two_token_block(instructions))(
            packed.data, inputs, bias
        )
        weights = quantized = matrix.dequantize().double()
        if (format, arithmetic) == ("nf4", "int8"):
            quantized = substitute_byte_levels(matrix).dequantize().double()
        outliers = inputs.double() * (inputs.abs() >= 1e6)
        expected = (inputs - outliers) @ quantized.T + outliers @ weights.T + bias
        magnitude = inputs.abs().sum(1, keepdim=True) * weights.abs().amax(1) + 1
        assert ((actual - expected).abs() <= 2e-6 * magnitude).all()


@parametrize_formats
def test_dequantize_is_bit_exact(format, instructions):
    for rows, columns in [(1, 289), (17, 320), (140, 319)]:
        matrix, packed = create_random_packed(format, (rows, round_up_columns(format, columns)))
        indices = torch.randint(rows, (200,))
        actual = DequantizeLauncher(packed.packing.layout, instructions)(packed.data, indices)
        assert torch.equal(actual, matrix.dequantize()[indices])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("format", "instructions"),
    [(format, FASTEST) for format in TRELLIS_FORMATS]
    + [("trellis3-mean", other) for other in FALLBACKS],
    ids=lambda value: getattr(value, "name", value),
)
def test_trellis_kernels_match_decoded_weights(format, instructions):
    for shape in [(1, 96), (35, 160)]:
        matrix, packed = create_random_packed(format, shape)
        layout, weights = packed.packing.layout, matrix.decode_weights()
        assert torch.equal(
            DequantizeLauncher(layout, instructions)(packed.data, torch.arange(shape[0])), weights
        )
        weights = weights.double() + (0 if matrix.centre is None else matrix.centre.double())
        inputs = create_int8_inputs(3, shape[1])
        inputs[1, 2], inputs[1, -3] = 1e7, -3e7  # outliers
        magnitude = inputs.abs().sum(1, keepdim=True) * weights.abs().amax(1)
        for scaling in ("step", None):
            multiply = MatmulLauncher(
                layout, scaling, False, instructions=select_two_token_block(instructions)
            )
            error = multiply(packed.data, inputs, None) - inputs.double() @ weights.T
            assert (error.abs() <= 2e-6 * magnitude).all()


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "instructions",
    [FASTEST, *(other for other in FALLBACKS if other.name == "AVX2")],
    ids=lambda entry: entry.name,
)
@pytest.mark.parametrize(
    ("format", "arithmetic"),
    [
        *((name, "int8") for name in ("trellis2", "trellis4", "trellis6", "nf4")),
        ("trellis4", "float"),
    ],
)
def test_tiles_match_single_tokens(format, arithmetic, instructions):
    """Each of three threads has more tokens and columns than one tile serves."""
    _, packed = create_random_packed(format, (20, 1152), arithmetic=arithmetic)
    matmul, inputs = CpuMatmul(packed.packing, instructions), torch.randn(400, 1152)
    actual = matmul(packed.data, inputs, None)
    assert torch.equal(actual, torch.stack([matmul(packed.data, row, None) for row in inputs]))
    expected = multiply_reference(packed.packing, packed.data, inputs)
    assert compute_relative_error(actual, expected) < 0.02


@pytest.mark.parametrize(
    ("format", "scaled", "rotated"),
    [("trellis3-mean", False, False), ("int8-row-keep9", True, True), ("int4-g64", True, False)],
)
@pytest.mark.parametrize("columns", [32, 100, 576])
def test_lookup_restores_the_original_basis(format, scaled, rotated, columns):
    _, packed = create_random_packed(format, (40, columns), scaled, rotated)
    rows = torch.randint(40, (7, 9), dtype=torch.int32).T
    expected = decode_weight(packed.packing, packed.data)[rows]
    assert compute_relative_error(decode_weight(packed.packing, packed.data, rows), expected) < 1e-6


@pytest.mark.parametrize("columns", [1, 27, 96, 32 * 257])
@pytest.mark.parametrize("activations", [None, "int8-static"])
def test_matmul_applies_trellis_input_transform(columns, activations):
    matrix, packed = create_random_packed(
        "trellis3-mean", (20, columns), activations=activations, arithmetic="float"
    )
    inputs, weights = torch.randn(2, columns), matrix.dequantize()
    quantized = (
        packed.packing.read_activation_config(packed.data).fake_quantize(inputs)
        if activations
        else inputs
    )
    actual = linear(packed.packing, packed.data, inputs, None)
    assert compute_relative_error(actual, quantized @ weights.T) < 1e-5
    assert compute_relative_error(decode_weight(packed.packing, packed.data), weights) < 1e-5
    assert decode_weight(packed.packing, packed.data, torch.arange(0)).shape == (0, columns)


@pytest.mark.parametrize("instructions", detect_instruction_sets(), ids=lambda entry: entry.name)
@pytest.mark.parametrize("format", ["int4-g32-asym-bf16", "fp8-e4m3-row"])
def test_matmul_is_batch_invariant(format, instructions):
    _, packed = create_random_packed(format, (70, 96))
    matmul, inputs = CpuMatmul(packed.packing, instructions), torch.randn(67, 96) ** 3
    unbatched = torch.cat([matmul(packed.data, token, None) for token in inputs.split(1)])
    assert (
        compute_relative_error(unbatched, multiply_reference(packed.packing, packed.data, inputs))
        < 0.02
    )
    for count in (2, 3, 4, 7, 8, 9, 17, 67):
        assert torch.equal(matmul(packed.data, inputs[:count], None), unbatched[:count])


@pytest.mark.parametrize("instructions", detect_instruction_sets(), ids=lambda entry: entry.name)
@pytest.mark.parametrize("format", ["int4-g32-asym-bf16", "int7-g48", "int8-g32"])
@pytest.mark.parametrize("end", [0, -1])
def test_int8_dot_does_not_saturate(format, instructions, end):
    matrix, _ = create_random_packed(format, (16, 320))
    extreme = range(len(matrix.format.codebook.levels))[end]
    packed = PackedMatrix.pack(replace(matrix, codes=torch.full_like(matrix.codes, extreme)))
    inputs = torch.tensor([[1.0], [-1.0]]).repeat(1, 320)
    actual = CpuMatmul(packed.packing, select_two_token_block(instructions))(
        packed.data, inputs, None
    )
    assert (
        compute_relative_error(actual, multiply_reference(packed.packing, packed.data, inputs))
        < 1e-5
    )


@pytest.mark.parametrize("columns", [1, 2, 31, 32, 33])
def test_matmul_supports_narrow_matrices(columns):
    _, packed = create_random_packed("int4-g64", (3, columns))
    inputs = create_int8_inputs(2, columns)
    actual = linear(packed.packing, packed.data, inputs, None)
    assert (
        compute_relative_error(actual, multiply_reference(packed.packing, packed.data, inputs))
        < 1e-5
    )


@pytest.mark.parametrize("rows", [40, 2100], ids=["threads split tokens", "threads split rows"])
def test_matmul_splits_large_batches_into_panels(rows):
    _, packed = create_random_packed("int4-g64", (rows, 1024), scaled=True, rotated=True)
    inputs = torch.randn(3 * driver.PANEL_BYTES // 1024 + 5, 1024)
    actual = linear(packed.packing, packed.data, inputs, None)
    assert (
        compute_relative_error(actual, multiply_reference(packed.packing, packed.data, inputs))
        < 0.02
    )


@pytest.mark.parametrize("columns", [32, 64, 96, 214, 576, 2048, 32 * 37, 32 * 257])
@pytest.mark.parametrize(("scaled", "rotated"), [(True, False), (False, True), (True, True)])
def test_matmul_applies_input_transform(columns, scaled, rotated):
    _, packed = create_random_packed("int8-g32", (20, columns), scaled, rotated, arithmetic="float")
    inputs = torch.randn(2, columns)
    actual = linear(packed.packing, packed.data, inputs, None)
    assert (
        compute_relative_error(actual, inputs @ decode_weight(packed.packing, packed.data).T) < 1e-5
    )


@pytest.mark.parametrize("format", ["int8-row", "int8-row-keep9"])
@pytest.mark.parametrize(
    "activations",
    ["int8", "int8-static", "llm.int8", "int8-g32", "int8-row-asym", "int8-tensor", "fp8-e4m3"],
)
@pytest.mark.parametrize("columns", [128, 100])
def test_activation_quantization_matches_reference(format, activations, columns):
    _, packed = create_random_packed(format, (20, columns), scaled=True, activations=activations)
    inputs = torch.randn(2, columns)
    inputs[0, 3], inputs[1, 40] = 30, -20
    actual = linear(packed.packing, packed.data, inputs, None)
    assert (
        compute_relative_error(actual, multiply_reference(packed.packing, packed.data, inputs))
        < 1e-5
    )
    assert (
        compute_relative_error(actual, inputs @ decode_weight(packed.packing, packed.data).T) > 1e-4
    )


@pytest.mark.parametrize("format", KERNEL_FORMATS)
@pytest.mark.parametrize("activations", [None, "int8", "int8-static"])
def test_packing_key_round_trips(format, activations):
    """Kernels are cached by this key."""
    packing = create_random_packed(format, (20, 256), True, True, activations)[1].packing
    for variant in (packing, packing.weight_only):
        assert parse_packing(variant.key) == variant


@pytest.mark.parametrize("outlier_scale", [1, 20, 100, 1e4])
@pytest.mark.parametrize("format", ["int4-g64", "int8-g32"])
def test_outlier_channels_preserve_inlier_precision(format, outlier_scale):
    """The error bound is relative to the contribution of the inlier channels."""
    _, packed = create_random_packed(format, (64, 1024))
    inliers, inputs = torch.randn(2, 1024).abs().add(0.1).repeat(2, 1, 1) * torch.randn(1024).sign()
    inputs[:, 7::64] = (
        outlier_scale * torch.tensor([1.0, 30.0]).repeat(8) if outlier_scale > 1 else 1
    )
    error = linear(packed.packing, packed.data, inputs, None)
    error -= multiply_reference(packed.packing, packed.data, inputs)
    assert error.norm() < 0.012 * multiply_reference(packed.packing, packed.data, inliers).norm()


@pytest.mark.parametrize("activations", [None, "int8"])
def test_matmul_handles_extreme_and_non_finite_inputs(activations):
    _, packed = create_random_packed("int8-row", (20, 128), activations=activations)
    inputs = torch.randn(6, 128) * torch.tensor([1e-30, 1e25, 0, 1, 1, 1])[:, None]
    inputs[3, 9], inputs[4, 9], inputs[5, 1:] = torch.nan, torch.inf, 0
    actual = linear(packed.packing, packed.data, inputs, None).double()
    expected = inputs.double() @ decode_weight(packed.packing, packed.data).double().T
    assert compute_relative_error(actual[[0, 1, 5]], expected[[0, 1, 5]]) < 0.02
    assert not actual[2].any() and actual[3].isnan().all() and not actual[4].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activations", [None, "llm.int8", "fp8-e4m3"])
def test_matmul_accepts_empty_and_strided_inputs(dtype, activations):
    _, packed = create_random_packed("int8-row", (20, 128), activations=activations)
    bias = torch.randn(40, dtype=dtype)[::2]
    for shape in [(0, 128), (3, 0, 128)]:
        actual = linear(packed.packing, packed.data, torch.empty(shape, dtype=dtype), bias)
        assert (actual.shape, actual.dtype) == ((*shape[:-1], 20), dtype)
    storage = (torch.randn(256, 2, 2) / 9).to(dtype)
    for inputs in (
        storage[::2].permute(2, 1, 0),
        storage[1:129, 0, 0],
        storage[:1, 0, 0].expand(2, 128),
    ):
        actual = linear(packed.packing, packed.data, inputs, bias)
        expected = linear(packed.packing, packed.data, inputs.float().contiguous(), bias.float())
        assert torch.equal(actual, expected.to(dtype))


@pytest.mark.parametrize("columns", [1, 32])
def test_matmul_resolves_negative_views_and_channels_last(columns):
    _, packed = create_random_packed("int4-g64", (3, columns))
    inputs, bias = torch.randn(2, 5, 1, columns), torch.randn(3)
    multiply = partial(linear, packed.packing, packed.data)
    expected = multiply(inputs, bias)
    assert torch.equal(multiply(torch._neg_view(-inputs), torch._neg_view(-bias)), expected)
    assert torch.equal(multiply(inputs.to(memory_format=torch.channels_last), bias), expected)


def test_matmul_retains_rotation_after_cache_eviction():
    _, packed = create_random_packed("int8-g32", (20, 96), rotated=True, arithmetic="float")
    matmul, inputs = CpuMatmul(packed.packing), torch.randn(2, 96)
    rotation = weakref.ref(dispatch._get_odd_transform(96))
    dispatch._get_odd_transform.cache_clear()
    assert rotation() is not None
    expected = multiply_reference(packed.packing, packed.data, inputs)
    assert compute_relative_error(matmul(packed.data, inputs, None), expected) < 1e-5


def test_dequantize_checks_row_indices():
    _, packed = create_random_packed("int8-g32", (20, 64))
    assert decode_weight(packed.packing, packed.data, torch.empty(2, 0).long()).shape == (2, 0, 64)
    for row in (-1, 20):
        with pytest.raises(IndexError, match="20 rows"):
            decode_weight(packed.packing, packed.data, torch.tensor([3, row]))


def test_nf4_byte_levels_have_small_error():
    codebook = parse_format("nf4").codebook
    levels = get_byte_levels(codebook)
    error = (torch.tensor(levels.table) + levels.offset) * levels.unit - torch.tensor(
        codebook.levels
    )
    assert 0 < error.abs().max() < 0.004


def test_matmul_is_thread_safe():
    _, packed = create_random_packed("int4-g64", (512, 1024))
    batches = list(torch.randn(40, 2, 1024))

    def multiply(inputs):
        return linear(packed.packing, packed.data, inputs, None)

    with ThreadPoolExecutor(4) as pool:
        assert all(
            map(torch.equal, pool.map(multiply, batches), map(multiply, batches), strict=True)
        )


SUBPROCESS_SCRIPT = """
import os, torch
from matrices import create_random_packed
from menobit.kernels.matmul.cpu import ir_builder
from menobit.nn.matmul import linear

torch.set_num_threads(3)
_, packed = create_random_packed("int4-g64", (512, 1024))
torch.ones(1 << 20).sum()
threads = len(os.listdir("/proc/self/task"))
ir_builder.Program.__init__ = None
linear(packed.packing, packed.data, torch.randn(2, 1024), None)
assert len(os.listdir("/proc/self/task")) <= threads
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_second_process_compiles_nothing_and_starts_no_threads():
    _, packed = create_random_packed("int4-g64", (512, 1024))
    linear(packed.packing, packed.data, torch.randn(2, 1024), None)
    # Numba imports SciPy, if installed, whose BLAS starts an idle thread pool.
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SUBPROCESS_SCRIPT]
    subprocess.run(command, env=os.environ | environment, check=True)
