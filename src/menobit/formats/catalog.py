"""The predefined formats: GGUF's types, FP8, NVFP4, MXFP4 and NF4."""

from functools import partial

import torch
from gguf import quants

from menobit.formats.codebook import Codebook
from menobit.formats.format import Format, SubScales
from menobit.formats.lattice import Lattice

_signed, _unsigned, _lattice = Codebook.signed, Codebook.unsigned, Lattice.from_gguf
_IQ4 = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_ODD = SubScales(Codebook(tuple(range(1, 32, 2))), 256)

# GGUF's types, by ascending bits per weight: name, codebook, group_size, offset, sub_scales.
FORMATS = {
    format.name: format
    for format in (
        Format("iq2_xxs", _lattice(quants.IQ2_XXS, 1 / 8, has_even_signs=True), 32, None, _ODD),
        Format("iq2_xs", _lattice(quants.IQ2_XS, 1 / 8, has_even_signs=True), 16, None, _ODD),
        Format("iq2_s", _lattice(quants.IQ2_S, 1 / 8, has_even_signs=False), 16, None, _ODD),
        Format("q2_k", _unsigned(2), 16, "float", SubScales(_unsigned(4), 256)),
        Format("iq3_xxs", _lattice(quants.IQ3_XXS, 1 / 4, has_even_signs=True), 32, None, _ODD),
        Format("iq3_s", _lattice(quants.IQ3_S, 1, has_even_signs=False), 32, None, _ODD),
        Format("q3_k", _signed(3), 16, None, SubScales(_signed(6), 256)),
        Format("iq4_xs", _IQ4, 32, None, SubScales(_signed(6), 256)),
        Format("q4_k", _unsigned(4), 32, "float", SubScales(_unsigned(6), 256)),
        Format("iq4_nl", _IQ4, 32),
        Format("q4_0", _signed(4), 32),
        Format("q4_1", _unsigned(4), 32, "float"),
        Format("q5_k", _unsigned(5), 32, "float", SubScales(_unsigned(6), 256)),
        Format("q5_0", _signed(5), 32),
        Format("q5_1", _unsigned(5), 32, "float"),
        Format("q6_k", _signed(6), 16, None, SubScales(_signed(8), 256)),
        # llama.cpp's x86 kernels negate codes, which overflows for -128.
        Format("q8_0", Codebook.from_range(-127, 127), 32),
        Format("f16", dtype=torch.float16),
        Format("bf16", dtype=torch.bfloat16),
        Format("f32", dtype=torch.float32),
    )
}


def _create_nf4_codebook() -> Codebook:
    """QLoRA's NormalFloat (Dettmers et al., 2023): 7 negative and 8 positive Gaussian quantiles."""
    max_quantile = 1 - (1 / 32 + 1 / 30) / 2
    linspace = partial(torch.linspace, 0.5, max_quantile, dtype=torch.float64, device="cpu")
    below, above = (torch.special.ndtri(linspace(count)) for count in (8, 9))
    return Codebook(tuple((torch.cat([-below[1:].flip(0), above]) / above[-1]).tolist()))


_minifloat, _create_format = Codebook.from_minifloat, partial(Format, needs_full_blocks=False)
_E2M1 = _minifloat(2, 1, 6)
FP8_CODEBOOKS = {"e4m3": _minifloat(4, 3, 448), "e5m2": _minifloat(5, 2, 57344)}
FOUR_BIT_FLOATS = {
    "nvfp4": _create_format("nvfp4", _E2M1, 16, dtype=torch.float8_e4m3fn, has_tensor_scale=True),
    "mxfp4": _create_format("mxfp4", _E2M1, 32, dtype=torch.float8_e8m0fnu),
    "nf4": _create_format("nf4", _create_nf4_codebook(), 64, dtype=torch.float32),
}
