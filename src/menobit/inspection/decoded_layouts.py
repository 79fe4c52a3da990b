"""The matrices of the checkpoints that `models.loading.decoders` reads, from headers alone."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from menobit.models.loading.safetensors_header import HeaderEntry
from menobit.sizes import WORD_BITS

type Entries = dict[str, HeaderEntry]

_STATE_KEY = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_FP8_SCALE_NAMES = ("scale", "qscale_weight", "input_scale", "input_scale_ub", "activation_scale")


class EncodedMatrix(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: str
    codes: int  # this and the following are in bytes
    scales: int  # with zero points
    metadata: int = 0


def _pop_bytes(entries: Entries, *keys: str) -> int:
    return sum(entries.pop(key).nbytes for key in keys if key in entries)


def _list_prefixes(entries: Entries, suffix: str) -> list[str]:
    return [key.removesuffix(suffix) for key in entries if key.endswith(suffix)]


def _pop_packed_integers(entries: Entries) -> Iterator[EncodedMatrix]:
    """GPTQ packs `qweight` along the inputs, and AWQ along the outputs."""
    if not (modules := _list_prefixes(entries, ".qweight")):
        raise ValueError("no tensor is a qweight, as in GPTQ's and AWQ's layouts")
    for module in modules:
        codes, zeros, scales = (
            entries.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales")
        )
        bits, outputs = 8 * zeros.nbytes // math.prod(scales.shape), scales.shape[1]
        if outputs not in (codes.shape[1], WORD_BITS * codes.shape[1] / bits):
            raise ValueError(f"{module} is in neither GPTQ's layout nor AWQ's GEMM layout")
        shape = outputs, 8 * codes.nbytes // (bits * outputs)
        sizes = codes.nbytes, zeros.nbytes + scales.nbytes, _pop_bytes(entries, f"{module}.g_idx")
        yield EncodedMatrix(f"{module}.weight", shape, f"int{bits}", *sizes)
    for module in _list_prefixes(entries, ".scales"):  # AWQ's, of an activation function
        size = _pop_bytes(entries, key := f"{module}.scales")
        yield EncodedMatrix(key, (0,), "f16", 0, size)


def _pop_bitsandbytes(entries: Entries) -> Iterator[EncodedMatrix]:
    for match in [*filter(None, map(_STATE_KEY.fullmatch, entries))]:
        state, name = entries[match[0]], match[1]
        text = np.fromfile(state.path, np.uint8, state.nbytes, offset=state.start).tobytes()
        yield EncodedMatrix(
            name,
            tuple(map(int, json.loads(text)["shape"])),
            match[2],
            entries.pop(name).nbytes,
            _pop_bytes(entries, f"{name}.absmax", f"{name}.nested_absmax"),
            _pop_bytes(entries, match[0], f"{name}.quant_map", f"{name}.nested_quant_map"),
        )
    for module in _list_prefixes(entries, ".SCB"):
        codes = entries.pop(name := f"{module}.weight")
        sizes = (_pop_bytes(entries, f"{module}.{part}") for part in ("SCB", "weight_format"))
        yield EncodedMatrix(name, codes.shape, "int8", codes.nbytes, *sizes)


def _pop_fp8(entries: Entries) -> Iterator[EncodedMatrix]:
    for name in [key for key, entry in entries.items() if entry.dtype in ("F8_E4M3", "F8_E5M2")]:
        codes, module = entries.pop(name), name.removesuffix(".weight")
        keys = [f"{name}_scale_inv", f"{name}_scale", *(f"{module}.{n}" for n in _FP8_SCALE_NAMES)]
        format = codes.dtype.lower().replace("f8_", "fp8-")
        yield EncodedMatrix(name, codes.shape, format, codes.nbytes, _pop_bytes(entries, *keys))


def _pop_mxfp4(entries: Entries) -> Iterator[EncodedMatrix]:
    for name in _list_prefixes(entries, "_blocks"):
        codes, scales = entries.pop(f"{name}_blocks"), entries.pop(f"{name}_scales")
        experts, outputs, groups, group_bytes = codes.shape
        shape = experts, 2 * groups * group_bytes, outputs
        yield EncodedMatrix(name, shape, "mxfp4", codes.nbytes, scales.nbytes)


# By `quant_method`. Each function removes its matrices' tensors from the entries.
DECODED_LAYOUTS: dict[str, Callable[[Entries], Iterator[EncodedMatrix]]] = {
    "auto-round": _pop_packed_integers,
    "awq": _pop_packed_integers,
    "bitsandbytes": _pop_bitsandbytes,
    "fbgemm_fp8": _pop_fp8,
    "fp8": _pop_fp8,
    "gptq": _pop_packed_integers,
    "mxfp4": _pop_mxfp4,
}
