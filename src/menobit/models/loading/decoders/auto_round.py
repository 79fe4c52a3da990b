"""AutoRound's own exports of integers, which are in GPTQ's or AWQ's layout."""

from collections.abc import Mapping
from typing import Any

from menobit.models.loading.decoders.gptq import AwqDecoder, GptqDecoder

_DEFAULT_PACKING = "auto_round:auto_gptq"
_AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")
_GPTQ_LAYOUTS = {
    **dict.fromkeys((_DEFAULT_PACKING, "auto_round:gptq", "auto"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
}
_ROTATION_KEYS = ("rotation_config", "spinquant_config")  # its loader rotates inputs at run time
_FLOAT_BITS = 16


def create_auto_round_decoder(settings: Mapping[str, Any]) -> GptqDecoder | AwqDecoder:
    """`extra_config` overrides `settings` for some modules."""
    packing = settings.get("packing_format") or _DEFAULT_PACKING
    overrides = settings.get("extra_config") or {}
    modules = {name: {**settings, **entry} for name, entry in overrides.items()}
    for entry in (settings, *modules.values()):
        if any(map(entry.get, _ROTATION_KEYS)):
            raise NotImplementedError("with a rotation")
        if (activation_bits := entry.get("act_bits") or _FLOAT_BITS) < _FLOAT_BITS:
            raise NotImplementedError(f"act_bits={activation_bits}")
        data_type = str(entry.get("data_type", "int"))
        if entry.get("bits", 4) < _FLOAT_BITS and not data_type.startswith("int"):
            raise NotImplementedError(f"data_type={data_type}")
    common = {**settings, "dynamic": modules}
    if packing in _AWQ_PACKINGS:
        return AwqDecoder(common | {"version": "gemm"})
    return GptqDecoder(common | {"checkpoint_format": _GPTQ_LAYOUTS.get(packing, packing)})
