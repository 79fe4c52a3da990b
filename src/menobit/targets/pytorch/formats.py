"""The formats that a budget chooses from for packed PyTorch layers."""

from menobit.formats import Format, parse_format
from menobit.formats.trellis import create_trellis_format

# In ascending bits. On SmolLM2, three times as many formats lowered the estimated KL by only 2%.
_SCALAR_FORMATS = [
    parse_format(name)
    for name in (
        "int2-g128", "int2-g32", "q2_k", "int3-g128", "int3-g64", "q3_k", "int3-g32-asym",
        "nf4-g128-f16", "iq4_xs", "nf4-g64-f16", "iq4_nl", "int5-g64-asym", "q5_k",
        "int6-g64-asym", "q6_k", "int7-g64", "int7-g32", "int8-g128", "int8-g32", "bf16",
    )
]  # fmt: skip
# A trellis has less than half the error of any of those formats at the same size.
_TRELLIS_RATES = range(2, 7)


def list_packed_formats(use_trellis: bool, is_embedding: bool) -> list[Format]:
    """Return the candidates in ascending bits. Embeddings and LM heads get centred trellises."""
    if not use_trellis:
        return _SCALAR_FORMATS
    trellises = [create_trellis_format(rate, is_embedding) for rate in _TRELLIS_RATES]
    return trellises + [format for format in _SCALAR_FORMATS if format.bits_per_weight > 7]
