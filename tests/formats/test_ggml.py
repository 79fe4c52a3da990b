import gguf
import numpy as np
import pytest
from matrices import create_random_quantized

from menobit import MenobitError
from menobit.formats import FORMATS, parse_format
from menobit.formats.ggml import pack_blocks

parametrize_formats = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@parametrize_formats
def test_block_sizes_match_ggml(format):
    gguf_type = gguf.GGMLQuantizationType[format.name.upper()]
    size = format.superblock_size
    assert (size, format.itemize_storage((1, size)).bits / 8) == gguf.GGML_QUANT_SIZES[gguf_type]


@parametrize_formats
def test_gguf_package_matches_dequantize(format):
    matrix = create_random_quantized(format, (16, 512), decades=9)
    packed = pack_blocks(matrix)
    decoded = gguf.dequantize(packed, gguf.GGMLQuantizationType[format.name.upper()])
    assert packed.nbytes == format.count_bytes(matrix.codes.shape)
    np.testing.assert_array_equal(decoded, matrix.dequantize().numpy())


def test_q8_0_never_stores_minus_128():
    blocks = pack_blocks(create_random_quantized("q8_0", (16, 512))).reshape(-1, 34)
    codes = blocks[:, 2:].view(np.int8)
    assert (codes.min(), codes.max()) == (-127, 127)


def test_formats_are_sorted_by_bits_per_weight():
    bits = [format.bits_per_weight for format in FORMATS.values()]
    assert bits == sorted(bits)


def test_parse_format_ignores_case_and_rejects_unknown_names():
    assert parse_format(" Q4_K ") is FORMATS["q4_k"]
    with pytest.raises(MenobitError, match=r"'q4_k_m'.*iq4_nl"):
        parse_format("q4_k_m")
