"""llama-quantize's presets: the type that each gives a tensor, and so the size of its file.

Where an importance matrix changes a type, these rules take the smaller one. A test compares them
with llama.cpp's own quantizer.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, Keys

from menobit.inspection.gguf import TensorInfo, align_size, get_block_index

_BASE_TYPES = {
    "IQ2_XXS": "IQ2_XXS", "IQ2_XS": "IQ2_XS", "IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S",
    "Q2_K": "Q2_K", "Q2_K_S": "Q2_K",
    "IQ3_XXS": "IQ3_XXS", "IQ3_XS": "IQ3_S", "IQ3_S": "IQ3_S", "IQ3_M": "IQ3_S",
    "Q3_K_M": "Q3_K", "Q3_K_S": "Q3_K", "Q3_K_L": "Q3_K",
    "Q4_K_M": "Q4_K", "Q4_K_S": "Q4_K", "IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_XS",
    "Q4_0": "Q4_0", "Q4_1": "Q4_1",
    "Q5_K_M": "Q5_K", "Q5_K_S": "Q5_K", "Q5_0": "Q5_0", "Q5_1": "Q5_1",
    "Q8_0": "Q8_0", "Q6_K": "Q6_K",
}  # fmt: skip
PRESET_NAMES = tuple(_BASE_TYPES)
PRESET_ALIASES = {f"Q{bits}_K": f"Q{bits}_K_M" for bits in (3, 4, 5)}
# For rows that are no multiple of 256. The other superblock types become IQ4_NL.
_NARROW_TYPES = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# Tensors that llama.cpp needs as floats, or that are too sensitive, in any or in one architecture.
_UNQUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_(inp|tid2eid)\.|engram_gate\.|altup|laurel|per_layer_model_proj"
    r"|^position_embd\.|^token_types\.|ssm_conv1d|shortconv\.conv\.|conv_dw|indexer\.[kq]_proj\."
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.|attn_rel_b\."
)
_INKLING = r"_(conv|clip|res_query)\.weight|attn_rel_bias\.|\.loop_"
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_UNQUANTIZED_BY_ARCHITECTURE = {
    "limite": r"attn_(ve_)?gate\.|mudd_",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "zaya1": r"ffn_router_|cca_conv_grp",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "kimi-k31": _INDEXER,
    "glm5-next": rf"{_INDEXER}|hc_|indexer_compressor_(gate|ape)|ssm_([fg]_[ab]|beta)\."
    r"|attn_(kv_a_mqa|[kv]_b)\.",
    "xing4_0": "hc_",
}
_ROLES = {
    "value": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "key": r"attn_k\.weight",
    "query": r"attn_q\.weight",
    "output": r"attn_output\.weight",
    "up": "ffn_up|ffn_gate",
    "down": "ffn_down",
}
_DEPTH_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


@dataclass(frozen=True)
class _Position:
    index: int
    count: int

    def is_in_first(self, divisor: int) -> bool:
        return self.index < self.count // divisor

    @property
    def is_inner(self) -> bool:
        return self.count // 8 <= self.index < 7 * self.count // 8

    @property
    def is_boosted(self) -> bool:
        """The first and last eighth, and every third in between."""
        return not self.is_inner or (self.index - self.count // 8) % 3 == 2


def is_quantizable(name: str, shape: tuple[int, ...], architecture: str) -> bool:
    """Whether llama-quantize would quantize this tensor."""
    is_matrix = math.prod(shape[:-1]) > 1 and name.endswith("weight")
    pattern = _UNQUANTIZED_BY_ARCHITECTURE.get(architecture)
    return is_matrix and not (_UNQUANTIZED.search(name) or (pattern and re.search(pattern, name)))


class PresetSizer:
    """`tensors` are those of a 16-bit file, and `get_setting` is `GgufFile.get_setting` for it."""

    def __init__(
        self, architecture: str, tensors: Mapping[str, TensorInfo], get_setting: Callable[..., Any]
    ) -> None:
        def get_first(key: str, default: int) -> int:
            return int(value[0] if isinstance(value := get_setting(key, default), list) else value)

        self._architecture, self._tensors = architecture, tensors
        head_count = get_first(Keys.Attention.HEAD_COUNT, 0)
        kv_head_count = get_first(Keys.Attention.HEAD_COUNT_KV, head_count)
        self._is_grouped = bool(kv_head_count) and head_count // kv_head_count >= 4
        self._expert_count = get_first(Keys.LLM.EXPERT_COUNT, 0)
        self._depth = get_first(Keys.LLM.BLOCK_COUNT, 0)
        is_65b = architecture == "llama" and head_count == kv_head_count
        self._is_70b = _DEPTH_OF_70B.get(architecture) == self._depth and not is_65b
        self._roles = {
            name: next((role for role in _ROLES if re.search(_ROLES[role], name)), "")
            for name in sorted(tensors, key=lambda name: (get_block_index(name), name))
        }

    def count_bytes(self, preset: str) -> int:
        """Return the size of the tensors' data."""
        types = self.select_types(preset).items()
        return sum(align_size(replace(self._tensors[n], type=type).nbytes) for n, type in types)

    def select_types(self, preset: str) -> dict[str, GGMLQuantizationType]:
        types = {name: info.type for name, info in self._tensors.items()}
        value_count, counts = [*self._roles.values()].count("value"), dict[str, int]()
        for name, role in self._roles.items():
            shape = self._tensors[name].shape
            if not is_quantizable(name, shape, self._architecture):
                continue
            counter = f"{role} {'ffn_gate' in name}"
            index = counts[counter] = counts.get(counter, -1) + 1
            if role == "value":
                position = _Position(index, value_count)
            else:
                is_by_block = self._expert_count > 1 and not preset.startswith("IQ2")
                position = _Position(get_block_index(name) if is_by_block else index, self._depth)
            selected = self._select_type(preset, name, role, position) or _BASE_TYPES[preset]
            types[name] = _select_fallback_type(selected, shape[-1])
        return types

    def _select_type(self, preset: str, name: str, role: str, position: _Position) -> str | None:
        """Return None for the preset's base type."""
        is_iq2, is_embedding = preset.startswith("IQ2"), name.endswith("token_embd.weight")
        iq2_boost = "IQ3_S" if preset in ("IQ2_S", "IQ2_M") else "Q2_K"
        if name == "output.weight" or (is_embedding and "output.weight" not in self._tensors):
            block_size = GGML_QUANT_SIZES[GGMLQuantizationType[_BASE_TYPES[preset]]][0]
            is_narrow = self._tensors[name].shape[-1] % block_size
            if is_narrow or preset == "Q8_0" or self._architecture == "falcon":
                return "Q8_0"
            return "Q5_K" if is_iq2 or preset == "IQ3_XXS" else "Q6_K"
        if is_embedding:
            return iq2_boost if is_iq2 else "IQ3_S" if preset == "IQ3_XXS" else None
        if is_iq2:
            has_eight_experts = self._expert_count == 8
            return {
                "value": "Q4_K" if self._is_grouped or self._expert_count >= 4 else iq2_boost,
                "key": "Q4_K" if has_eight_experts else None,
                "down": iq2_boost if position.is_in_first(8) else None,
                "output": "Q5_K" if has_eight_experts else {"IQ3_S": "IQ3_S"}.get(iq2_boost),
            }.get(role)
        match role:
            case "value" | "key" if self._expert_count == 8:
                return "Q8_0"
            case "value":
                selected = self._select_value_type(preset, position) or _BASE_TYPES[preset]
                return "Q5_K" if self._is_70b and selected in ("Q3_K", "Q4_K") else selected
            case "key" | "query":
                return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(preset)
            case "output":
                return self._select_output_type(preset)
            case "up":
                return "IQ3_XXS" if preset == "IQ3_XS" and position.is_inner else None
            case "down":
                return self._select_down_type(preset, position)
        return None

    def _select_value_type(self, preset: str, position: _Position) -> str | None:
        types = {"Q2_K": "Q3_K", "IQ3_M": "Q4_K", "Q3_K_L": "Q5_K"}
        types["Q3_K_M"] = "Q5_K" if position.index < 2 else "Q4_K"
        if position.index < 4:
            types["Q4_K_S"] = "Q5_K"
        if position.is_boosted:
            types |= dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K")
        if self._is_grouped:
            types |= dict.fromkeys(("Q2_K", "Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S"), "Q4_K")
            types |= dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K")
        return types.get(preset)

    def _select_output_type(self, preset: str) -> str | None:
        if self._architecture == "falcon":
            return "Q4_K" if preset == "Q3_K_L" else None
        if self._expert_count == 8:
            return "Q5_K" if re.fullmatch("Q2_K|IQ[34].*|Q[34]_K_[SM]", preset) else None
        types = {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K"}
        return (types | {"Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}).get(preset)

    def _select_down_type(self, preset: str, position: _Position) -> str | None:
        is_falcon = self._architecture == "falcon"
        types = {"Q2_K": "Q3_K", "Q3_K_L": "Q4_K" if is_falcon else "Q5_K"}
        if position.is_boosted or not is_falcon:
            types["Q3_K_M"] = "Q4_K"
        if position.is_boosted:
            types |= {"Q4_K_M": "Q5_K" if is_falcon else "Q6_K", "Q5_K_M": "Q6_K"}
            types |= {"IQ3_M": "Q4_K"} if self._expert_count == 8 else {}
        if position.is_in_first(8):
            types |= {"Q2_K_S": "Q4_K", "IQ3_M": "Q4_K"} | ({} if is_falcon else {"Q4_K_S": "Q5_K"})
        if position.is_in_first(16):
            types |= {"Q3_K_M": "Q5_K", "Q4_K_M": "Q6_K"}
        return types.get(preset)


def _select_fallback_type(name: str, width: int) -> GGMLQuantizationType:
    """Return the type that llama-quantize uses in place of `name` for rows of `width` values."""
    if width % 32:
        return GGMLQuantizationType.F16
    is_narrow = width % GGML_QUANT_SIZES[GGMLQuantizationType[name]][0]
    return GGMLQuantizationType[_NARROW_TYPES.get(name, "IQ4_NL") if is_narrow else name]
