"""The `Format` of each MLX scheme, and the dtype that mlx-lm computes in."""

from contextlib import suppress
from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from menobit.errors import MenobitError
from menobit.formats import FORMATS, Codebook, Format, parse_format
from menobit.formats.catalog import FOUR_BIT_FLOATS, FP8_CODEBOOKS
from menobit.targets.mlx.headers import AFFINE_SCHEMES, FLOAT_SCHEMES, Scheme
from menobit.targets.model_directory import select_float_dtype

SCHEMES = {scheme.name: scheme for scheme in (*AFFINE_SCHEMES, *FLOAT_SCHEMES)}
_FLOAT_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_MINIFLOAT_FORMATS = {
    "mxfp4": FOUR_BIT_FLOATS["mxfp4"],
    # mlx-lm's dense layers have no tensor scale, and only its CPU kernel is known to read a sign.
    "nvfp4": replace(FOUR_BIT_FLOATS["nvfp4"], has_tensor_scale=False, has_positive_scales=True),
    "mxfp8": Format("mxfp8", FP8_CODEBOOKS["e4m3"], 32, dtype=torch.float8_e8m0fnu),
}


def select_dtype(arithmetic: str, config: PreTrainedConfig) -> torch.dtype:
    """Return the dtype of the scales, biases and unquantized parameters.

    mlx-lm computes in that dtype, and one wider tensor would promote all later activations.
    """
    if not arithmetic:
        return select_float_dtype(config)
    for dtype, name in _FLOAT_NAMES.items():
        if arithmetic in (name, get_dtype_name(dtype)):
            return dtype
    choices = ", ".join(map(get_dtype_name, _FLOAT_NAMES))
    raise MenobitError(f"MLX has no arithmetic {arithmetic!r}. Choose from: {choices}.")


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def create_format(scheme: Scheme, dtype: torch.dtype) -> Format:
    """`dtype` is that of an affine scheme's scales and biases."""
    if scheme.mode != "affine":
        return replace(_MINIFLOAT_FORMATS[scheme.mode], needs_full_blocks=True)
    codebook = Codebook.unsigned(scheme.bits)
    return Format(scheme.name, codebook, scheme.group_size, "float", dtype=dtype)


def get_float_format(dtype: torch.dtype) -> Format:
    return FORMATS[_FLOAT_NAMES[dtype]]


def parse_mlx_format(name: str, dtype: torch.dtype) -> Format:
    """Every integer format has a float offset in MLX, so -offset and -asym are optional."""
    text = name.strip().lower()
    if text in _FLOAT_NAMES.values():
        if FORMATS[text].dtype.itemsize > dtype.itemsize:
            raise MenobitError(f"For MLX, the format {text} needs --arithmetic float32.")
        return get_float_format(dtype)
    with suppress(MenobitError):  # its message would suggest formats that MLX lacks
        if text.startswith("int"):
            bare = text.replace("-asym", "").replace("-offset", "")
            text = f"{parse_format(bare, lambda _: 'g64').name}-offset"
        if text in SCHEMES:
            return create_format(SCHEMES[text], dtype)
    raise MenobitError(
        f"MLX has no format {name!r}. Choose from: int1 to int6 or int8, with -g32, -g64 or -g128; "
        f"{', '.join(_MINIFLOAT_FORMATS)}; or {_FLOAT_NAMES[dtype]}."
    )
