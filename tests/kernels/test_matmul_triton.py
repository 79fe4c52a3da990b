"""The Triton kernels: on a GPU if there is one, else in the interpreter; and their machine code."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest
import torch
from matrices import (
    KERNEL_FORMATS,
    TRELLIS_FORMATS,
    create_random_packed,
    create_random_quantized,
    round_up_columns,
)
from triton_interpreter import (
    DEVICE,
    GPUS,
    check_memory_accesses,
    create_gpu_properties,
    patch_bfloat16,
)

from menobit.nn.packed_matrix import PackedMatrix, prepare_inputs

pytest.importorskip("triton")

from menobit.kernels.matmul.triton import tiling
from menobit.kernels.matmul.triton.layout_constants import LayoutConstants
from menobit.nn import triton_matmul

pytestmark = pytest.mark.filterwarnings(
    "error:A GPU kernel",  # otherwise the fallback to the reference would pass
    "ignore::RuntimeWarning:triton",  # from NumPy, about masked lanes
)
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def set_gpu(monkeypatch):
    """Return a function that sets the device properties for which tiles are selected."""

    def set_properties(properties):
        monkeypatch.setattr(triton_matmul, "_variants", {})
        if DEVICE == "cpu":
            monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)

    if DEVICE == "cpu":
        patch_bfloat16(monkeypatch)
        check_memory_accesses(monkeypatch)
    set_properties(GPUS[90])
    return set_properties


def run_matmul(packed, inputs, bias=None):
    bias = None if bias is None else bias.to(DEVICE)
    return triton_matmul.multiply_packed(
        packed.packing, packed.data.to(DEVICE), inputs.to(DEVICE), bias
    ).cpu()


def assert_matmul_close(matrix, packed, inputs, bias=None):
    """Bound each output's error by a few ulps of the root sum of squares of its terms."""
    values = prepare_inputs(packed.packing, packed.data, inputs).double()
    weights = matrix.dequantize().double()
    expected = values @ weights.T + (0 if bias is None else bias.double())
    actual = run_matmul(packed, inputs, bias)
    assert (actual.dtype, actual.shape) == (inputs.dtype, expected.shape)
    epsilon = max(torch.finfo(inputs.dtype).eps, 1e-6)
    if packed.packing.activations and (DEVICE == "cuda" or "nf4" in matrix.format.name):
        epsilon = max(epsilon, 1e-3)  # Hopper's FP8 accumulation, and level tables in float16
    tolerance = epsilon * (expected.abs() + 4 * (values**2 @ weights.T**2).sqrt())
    assert ((actual - expected).abs() <= tolerance).all()


def create_small(*shape, dtype=F32):
    """Return values small enough that the outputs fit in float16."""
    return (torch.randn(shape) / 2**12).to(dtype)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("format", "dtype", "tokens"),
    [
        (format, dtype, tokens)
        for tokens, dtypes in ((3, [F16, BF16, F32]), (17, [BF16, F32, F16]))
        for format, dtype in zip(KERNEL_FORMATS, cycle(dtypes))
    ],
)
def test_matmul_matches_dequantized_weights(format, dtype, tokens):
    columns = round_up_columns(format, 141)
    matrix, packed = create_random_packed(format, (19, columns))
    assert_matmul_close(
        matrix, packed, create_small(tokens, columns, dtype=dtype), create_small(19, dtype=dtype)
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("format", KERNEL_FORMATS)
def test_dequantize_is_bit_exact(format):
    matrix = create_random_quantized(format, (37, round_up_columns(format, 141)), decades=6)
    packed, rows = PackedMatrix.pack(matrix), torch.tensor([36, 0, 16, 36, 15], dtype=torch.int32)
    if matrix.outlier_indices is not None:
        rows = torch.cat([rows, matrix.outlier_indices[[0, -1]] // matrix.codes.shape[1]])
    actual = triton_matmul.decode_packed(
        packed.packing.layout, packed.data.to(DEVICE), rows.to(DEVICE)
    )
    assert torch.equal(actual.cpu(), matrix.dequantize()[rows])


@pytest.mark.parametrize(
    ("format", "dtype", "tokens", "activations"),
    list(zip(TRELLIS_FORMATS, cycle([F16, BF16, F32]), cycle([3, 17]), [None] * 4 + ["int8"])),
)
def test_trellis_kernels_match_decoded_weights(format, dtype, tokens, activations):
    matrix, packed = create_random_packed(format, (19, 141), activations=activations)
    assert_matmul_close(
        matrix, packed, create_small(tokens, 141, dtype=dtype) / 16, create_small(19, dtype=dtype)
    )
    rows = torch.tensor([18, 0, 16])
    actual = triton_matmul.decode_packed(
        packed.packing.layout, packed.data.to(DEVICE), rows.to(DEVICE)
    )
    assert torch.equal(actual.cpu(), matrix.decode_weights()[rows])


@pytest.mark.parametrize(
    ("format", "rows", "columns", "tokens"),
    [
        ("int4-g64", 1, 1, 1),
        ("int4-g64", 33, 513, 8),
        ("int3-g32-offset", 16, 512, 9),
        ("int4-row-keep70", 65, 31, 16),
        ("int4-g64-keep70", 129, 65, 65),
        ("fp8-e4m3-b128", 130, 129, 257),
        ("int2-b64x32-asym", 129, 33, 64),
    ],
)
def test_matmul_handles_partial_tiles(set_gpu, format, rows, columns, tokens):
    set_gpu(create_gpu_properties(9, 0, 1, 227))  # so that tiles are as large as for a real matrix
    matrix, packed = create_random_packed(format, (rows, columns))
    assert_matmul_close(matrix, packed, create_small(tokens, columns, dtype=F16))


@pytest.mark.parametrize("tokens", [2, 20])
def test_split_k_matches_reference(monkeypatch, tokens):
    monkeypatch.setattr(tiling, "_MIN_SPLIT_COLUMNS", 256)
    matrix, packed = create_random_packed("int4-g64-keep5", (10, 600))
    assert_matmul_close(matrix, packed, create_small(tokens, 600, dtype=F16), torch.randn(10))
    (kernel,) = triton_matmul._variants.values()
    assert kernel.tiling.split_columns < 600


@pytest.mark.parametrize(
    ("format", "activations", "capability", "operand"),
    [
        ("int8-row", "int8", 80, torch.int8),
        ("int8-tensor", "int8-static", 90, torch.int8),
        ("int8-row", "llm.int8", 90, torch.int8),
        ("q8_0", "int8-g64", 90, torch.int8),
        ("int4-g32-asym-keep4", "int8", 90, F16),
        ("fp8-e4m3-b128", "fp8-e4m3-g128", 90, torch.float8_e4m3fn),
        ("fp8-e4m3-b128", "fp8-e4m3-g128", 80, F16),
        ("fp8-e4m3-row", "fp8-e4m3", 90, torch.float8_e4m3fn),
        ("fp8-e5m2-row", "fp8-e5m2-static", 90, torch.float8_e5m2),
        ("int8-row-keep3", "llm.int8", 90, F32),
        ("nf4", "int4-row-asym", 90, F32),
    ],
)
@pytest.mark.parametrize("tokens", [4, 18])
def test_activation_quantization_matches_reference(
    set_gpu, format, activations, capability, operand, tokens
):
    set_gpu(GPUS[capability])
    columns = round_up_columns(format, 150)
    matrix, packed = create_random_packed(format, (18, columns), activations=activations)
    inputs = torch.randn(tokens, columns) * 10.0 ** -torch.randint(5, (columns,))
    inputs[0], inputs[1, ::8], inputs[2, 1] = 0, 7.0, -3.5
    inputs[1, 1:4] = torch.tensor([3.5, 0.53125, 0.59375])  # ties
    assert_matmul_close(matrix, packed, inputs, torch.randn(18))
    (kernel,) = triton_matmul._variants.values()
    assert kernel.operand == operand or DEVICE == "cuda"


@pytest.mark.parametrize(("dtype", "activations"), [(F16, None), (BF16, None), (F32, "int8")])
def test_matmul_applies_input_transform(dtype, activations):
    matrix, packed = create_random_packed("int8-g32", (9, 96), True, True, activations)
    assert_matmul_close(matrix, packed, create_small(5, 96, dtype=dtype))


@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize(("weights", "inputs"), [(1e5, 1e-4), (1e-9, 1e4)])
def test_matmul_supports_weights_outside_float16_range(weights, inputs, tokens):
    matrix = create_random_quantized("int4-g32-f32", (5, 64))
    matrix = replace(matrix, scales=matrix.scales * weights / 10)
    assert_matmul_close(
        matrix, PackedMatrix.pack(matrix), (torch.randn(tokens, 64) * inputs).half()
    )


def test_matmul_supports_scaled_inputs_outside_float16_range():
    matrix, packed = create_random_packed("int4-g32-f32", (5, 64), scaled=True)
    layout = packed.packing.layout
    layout.read_section(packed.data, "channel_scales").mul_(1e-3)
    matrix = replace(matrix, scales=matrix.scales * 1e-6)
    packed = PackedMatrix.pack(matrix, transform=layout.read_transform(packed.data))
    assert_matmul_close(matrix, packed, 1000 * torch.randn(2, 64).half())


@pytest.mark.parametrize("activations", [None, "int8", "fp8-e4m3"])
def test_nan_propagates_only_to_its_token(activations):
    _, packed = create_random_packed("int8-row", (5, 64), activations=activations)
    inputs = torch.randn(3, 64)
    inputs[1, 7] = torch.nan
    assert run_matmul(packed, inputs).isnan().sum(1).tolist() == [0, 5, 0]


def test_kernels_accept_empty_strided_unaligned_and_float64_inputs():
    matrix, packed = create_random_packed("int4-g32", (7, 40))
    data, layout = packed.data.to(DEVICE), packed.packing.layout
    assert run_matmul(packed, torch.empty(0, 40, dtype=BF16)).shape == (0, 7)
    assert triton_matmul.decode_packed(layout, data, torch.arange(0, device=DEVICE)).shape == (
        0,
        40,
    )
    for inputs in (
        create_small(40, 3).T,
        create_small(121)[1:].view(3, 40),
        create_small(1, 40).expand(3, 40),
    ):
        assert_matmul_close(matrix, packed, inputs, torch.randn(14)[::2] / 1000)
    assert_matmul_close(matrix, packed, create_small(3, 40, dtype=torch.float64))
    actual = triton_matmul.decode_packed(layout, data, torch.arange(7, device=DEVICE)[::3])
    assert torch.equal(actual.cpu(), matrix.dequantize()[::3])


def test_matmul_supports_int64_offsets(monkeypatch):
    from_layout = LayoutConstants.from_layout
    layout = create_random_packed("int4-g64", (1, 64))[1].packing.layout
    dtype = from_layout(replace(layout, shape=(2**17, 2**12))).index_dtype
    assert dtype.primitive_bitwidth == 64
    monkeypatch.setattr(
        LayoutConstants,
        "from_layout",
        lambda layout: from_layout(layout)._replace(index_dtype=dtype),
    )
    assert_matmul_close(*create_random_packed("int3-g32-asym-keep4", (20, 70)), create_small(2, 70))


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion would invalidate the CUDA context")
@pytest.mark.parametrize("row", [-1, 7, 2**32])
def test_dequantize_does_not_read_out_of_range_rows(row):
    """The interpreter skips assertions. A test below finds this one in the PTX."""
    _, packed = create_random_packed("int4-g32", (7, 40))
    actual = triton_matmul.decode_packed(packed.packing.layout, packed.data, torch.tensor([row, 6]))
    assert actual.isnan().sum(1).tolist() == [40, 0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"min_level": -7}, "disagrees with the reference"), ({"scale_dtype": None}, "cannot run")],
)
def test_faulty_kernel_warns_once_and_falls_back(monkeypatch, fault, message):
    from_layout = LayoutConstants.from_layout
    monkeypatch.setattr(
        LayoutConstants, "from_layout", lambda layout: from_layout(layout)._replace(**fault)
    )
    matrix, packed = create_random_packed("int4-g32", (7, 40))
    layout, data, rows = packed.packing.layout, packed.data.to(DEVICE), torch.arange(7).to(DEVICE)

    def check_matmul():
        assert_matmul_close(matrix, packed, create_small(2, 40, dtype=BF16))

    def check_dequantize():
        assert torch.equal(
            triton_matmul.decode_packed(layout, data, rows).cpu(), matrix.dequantize()
        )

    for check in (check_matmul, check_dequantize):
        with pytest.warns(RuntimeWarning, match=f"A GPU kernel for int4-g32 {message}"):
            check()
        check()  # another warning would be an error


def test_verification_preserves_random_state():
    (_, packed), inputs = create_random_packed("int4-g32", (7, 40)), create_small(2, 40)
    before = torch.get_rng_state()
    run_matmul(packed, inputs)
    assert triton_matmul._variants and torch.equal(torch.get_rng_state(), before)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("activations", [None, "llm.int8"])
def test_cuda_graph_replays_matmul(activations):
    _, packed = create_random_packed("int8-row", (70, 256), activations=activations)
    arguments = packed.packing, packed.data.cuda(), torch.randn(4, 256).cuda(), None
    triton_matmul.multiply_packed(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = triton_matmul.multiply_packed(*arguments)
    arguments[2].normal_(std=3)
    graph.replay()
    assert torch.equal(outputs, triton_matmul.multiply_packed(*arguments))


# A case for compile_triton.py, and the tensor-core instruction that its matmul must use.
MATMUL_CASES = {
    "90,int4-g64,,float16,16": "HMMA.16816.F32",
    "90,int4-g64,,bfloat16,1024": "HGMMA",
    "90,fp8-e4m3-b128,fp8-e4m3-g128,bfloat16,1024": "QGMMA",
    "80,fp8-e4m3-b128,fp8-e4m3-g128,bfloat16,8": "HMMA.16816.F32",
    "80,int8-row,int8,float16,1024": "IMMA",
}
DEQUANTIZE_CASE = "80,q4_k,,float32,0"
TRELLIS_CASES = ["86,trellis3-mean,,float16,16", "90,trellis5,,bfloat16,1024"]


@pytest.fixture(scope="module")
def machine_code():
    directory = Path(__file__).parent
    paths = os.pathsep.join([str(directory.parent), *sys.path])
    command = [
        sys.executable,
        directory / "compile_triton.py",
        *MATMUL_CASES,
        DEQUANTIZE_CASE,
        *TRELLIS_CASES,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", MATMUL_CASES)
def test_matmul_compiles_to_vector_loads_and_tensor_cores(machine_code, case):
    kernel = machine_code[case]["matmul_kernel"]
    assert kernel["shared"] <= GPUS[int(case[:2])].shared_memory_per_block_optin
    assert not re.search(r"\b(STL|LDL)\b", kernel["sass"]), "registers spill"
    assert not re.search(r"\b(ATOMG?|REDG?)\b", kernel["sass"])
    lines = re.findall(r"/\*(\w{4,5})\*/ +([^;]*);", kernel["sass"])
    code = {int(address, 16): text for address, text in lines}
    jumps = {address: re.search(r"BRA.*0x(\w+)", text) for address, text in code.items()}
    loops = [
        "\n".join(code[target] for target in range(int(jump[1], 16), address, 16))
        for address, jump in jumps.items()
        if jump
    ]
    loop = next(loop for loop in loops if MATMUL_CASES[case] in loop)
    assert "LDGSTS.E.BYPASS.128" in loop
    assert not re.search(r"\bLDG\b", loop), "a load is not prefetched"
    assert len(re.findall(r"\bSTS|LDS\.U8", loop)) <= 2, "weights leave the registers"


@pytest.mark.parametrize("case", TRELLIS_CASES)
def test_trellis_matmul_fits_registers_and_shared_memory(machine_code, case):
    kernel = machine_code[case]["matmul_kernel"]
    assert kernel["shared"] <= GPUS[int(case[:2])].shared_memory_per_block_optin
    assert re.search(r"\bHG?MMA", kernel["sass"])
    assert not re.search(r"\b(STL|LDL)\b", kernel["sass"])


def test_dequantize_has_bounds_assertion_and_no_fma(machine_code):
    ptx = machine_code[DEQUANTIZE_CASE]["dequantize_rows_kernel"]["ptx"]
    assert "__assertfail" in ptx and "fma." not in ptx
