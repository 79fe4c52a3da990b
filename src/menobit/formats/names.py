"""Parsing of format names: a codebook followed by options, as in int4-g64-asym."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from menobit.errors import MenobitError
from menobit.formats.catalog import FORMATS, FOUR_BIT_FLOATS, FP8_CODEBOOKS
from menobit.formats.codebook import Codebook
from menobit.formats.format import ALL, Format
from menobit.formats.lattice import Lattice
from menobit.formats.trellis import create_trellis_format

_COUNT = r"([1-9]\d{0,9})"
_SCALE_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
# Each option's pattern, and a function from the pattern's groups to fields of `Format`.
_OPTIONS: dict[str, Callable[..., dict[str, Any]]] = {
    "tensor": lambda: {"tile_rows": ALL, "group_size": ALL},
    "row": lambda: {"tile_rows": 1, "group_size": ALL},
    f"g{_COUNT}": lambda size: {"tile_rows": 1, "group_size": int(size)},
    f"b{_COUNT}": lambda size: {"tile_rows": int(size), "group_size": int(size)},
    f"b{_COUNT}x{_COUNT}": lambda rows, size: {"tile_rows": int(rows), "group_size": int(size)},
    "asym": lambda: {"offset": "zero point"},
    "offset": lambda: {"offset": "float"},
    "(f16|bf16|f32)": lambda name: {"dtype": _SCALE_DTYPES[name]},
    "(even|away)": lambda ties: {"ties": ties},
    r"keep(\d{1,10})": lambda count: {"outlier_count": int(count)},
}
_HELP = (
    "Formats are int1 to int8, fp8-e4m3, fp8-e5m2, nf4, nvfp4 and mxfp4, with any of -tensor, "
    "-row, -g64, -b128, -asym, -offset, -f32, -away and -keep3; trellis2 to trellis6, with or "
    "without -mean; or one of " + ", ".join(FORMATS) + "."
)


def parse_format(
    name: str | Format, get_granularity: Callable[[Codebook], str] | None = None
) -> Format:
    """The default granularity is per tensor, or `get_granularity`'s result, such as "g64"."""
    if isinstance(name, Format):
        return name
    text = str(name).strip().lower()
    if text in FORMATS:
        return FORMATS[text]
    if match := re.fullmatch(r"trellis([2-6])(-mean)?", text):
        return create_trellis_format(int(match[1]), bool(match[2]))
    match = re.fullmatch(r"(int([1-8])|fp8-(e4m3|e5m2)|nf4|nvfp4|mxfp4)((?:-\w+)*)", text)
    if not match:
        raise MenobitError(f"There is no format {name!r}. {_HELP}")
    base, bits, fp8_type, options = match[1], match[2], match[3], match[4].split("-")[1:]
    fields = _parse_options(name, options)
    if "offset" in fields and not bits:
        raise MenobitError(f"Invalid format {name!r}: only integers take -asym or -offset.")
    if base in FOUR_BIT_FLOATS:
        if base != "nf4" and fields.keys() & {"group_size", "dtype"}:
            raise MenobitError(f"Invalid format {name!r}: {base} fixes its own groups and scales.")
        return replace(FOUR_BIT_FLOATS[base], name=text, **fields)
    if bits:
        codebook = (Codebook.unsigned if "offset" in fields else Codebook.signed)(int(bits))
    else:
        codebook, fields = FP8_CODEBOOKS[fp8_type], {"dtype": torch.float32} | fields
    if "group_size" not in fields and get_granularity:
        return parse_format("-".join([base, get_granularity(codebook), *options]))
    return replace(Format(text, codebook, ALL, tile_rows=ALL, needs_full_blocks=False), **fields)


def parse_model_format(name: str | Format, quantizes_activations: bool) -> Format:
    def get_granularity(codebook: Codebook) -> str:
        if codebook.bits < 8:
            return "g64"
        # An 8-bit matmul needs one scale per row, and FP8 gains little from smaller groups.
        return "row" if quantizes_activations or not codebook.is_uniform else "g32"

    format = parse_format(name, get_granularity)
    if isinstance(format.codebook, Lattice):
        raise MenobitError(f"{format.name} is only for GGUF files and single tensors.")
    if format.codebook and not format.codebook.levels[-1]:
        raise MenobitError(f"{format.name} has only the level zero to round to. Use int1-offset.")
    if parse_format(format.name) != format:
        raise MenobitError(f"A model's formats are stored by name, and this is not {format.name}.")
    return format


def get_embedding_format(model_format: Format) -> Format:
    """Return the format of the embeddings and LM head when the rest uses `model_format`."""
    return model_format if model_format.codebook is None else parse_format("int8-g32")


def _parse_options(name: str, options: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for option in options:
        match = next(filter(None, (re.fullmatch(pattern, option) for pattern in _OPTIONS)), None)
        if not match:
            raise MenobitError(f"The format {name!r} has an unknown part, -{option}. {_HELP}")
        new_fields = _OPTIONS[match.re.pattern](*match.groups())
        if new_fields.keys() & fields.keys():
            raise MenobitError(f"In the format {name!r}, -{option} contradicts an earlier part.")
        fields |= new_fields
    return fields
