import pytest
import torch
from matrices import KERNEL_FORMATS, create_random_packed, round_up_columns

from menobit.formats import parse_format
from menobit.formats.layout import Layout


@pytest.mark.parametrize("format", KERNEL_FORMATS)
@pytest.mark.parametrize("shape", [(1, 11), (17, 33), (48, 256), (130, 300)])
def test_pack_and_read_round_trip(format, shape):
    shape = shape[0], round_up_columns(format, shape[1])
    matrix, packed = create_random_packed(format, shape, True, True, "int8-static")
    layout = packed.packing.layout
    assert packed.data.shape == (layout.nbytes,)
    assert torch.equal(layout.read_matrix(packed.data).dequantize(), matrix.dequantize())
    assert layout.read_section(packed.data, "input_range").tolist() == [-2, 2]
    assert layout.read_transform(packed.data).signs.abs().tolist() == [1] * shape[1]


@pytest.mark.parametrize(
    "name", ["int3-g64-asym", "int4-g64", "q4_k", "nf4", "fp8-e4m3-row", "f16"]
)
def test_aligned_shape_has_no_padding(name):
    format = parse_format(name)
    assert Layout(format, (256, 1024)).nbytes == format.count_bytes((256, 1024))


@pytest.mark.parametrize("bits", range(1, 9))
def test_code_positions_match_documented_layout(bits):
    matrix, packed = create_random_packed(f"int{bits}-g32", (20, 70))
    data = packed.data[packed.packing.layout.sections["codes"].start :].tolist()
    for row in range(20):
        for column in range(70):
            start = (row // 16 * 3 + column // 32) * 64 * bits + row % 16 * 4 + column % 4
            word = int.from_bytes(bytes(data[start : start + 64 * bits : 64]), "little")
            assert word >> (column % 32 // 4 * bits) & (2**bits - 1) == matrix.codes[row, column]
