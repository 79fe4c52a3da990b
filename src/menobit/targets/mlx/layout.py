"""Each parameter's keys and axes in an MLX directory, after mlx-lm's `sanitize` step.

That step renames, stacks and splits float checkpoints, but for most architectures it skips `scales`
and `biases`. A directory therefore holds its result, as those of `mlx_lm.convert` do.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from menobit.models.loading.reader import PretrainedModelReader

_EXPERT_INDEX = re.compile(r"(?<=\.experts)\.\d+(?=\.)")
_SWITCH_MLP = {r"\.experts\.": ".switch_mlp."}
_SPARSE_MOE = {r"\.mlp\.": ".block_sparse_moe."} | _SWITCH_MLP
_GRANITE_MOE = {r"\.router\.weight": ".router.layer.weight"} | _SWITCH_MLP
# By the language model's type: regex substitutions, which replace `_SWITCH_MLP`.
_RENAMINGS: dict[str, dict[str, str]] = {
    "afmoe": {},
    "dots1": {},
    "exaone": {
        r"^model\.embed_tokens": "transformer.wte", r"^model\.norm": "transformer.ln_f",
        r"^model\.layers": "transformer.h", "o_proj": "out_proj", "self_attn": "attn.attention",
        "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2",
        "gate_proj": "c_fc_0", "up_proj": "c_fc_1", "down_proj": "c_proj",
    },
    "gemma4_text": {r"\.experts\.": ".experts.switch_glu."},
    "gemma4_unified_text": {r"\.experts\.": ".experts.switch_glu."},
    "gpt2": {r"^transformer\.": "model."},
    "gpt_neox": {
        r"^gpt_neox\.layers": "h", r"^gpt_neox\.": "", "^lm_head": "embed_out", "^": "model.",
    },
    "gpt_oss": {},
    "gptj": {r"^transformer\.": "model."},
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": _GRANITE_MOE,
    "laguna": {
        r"\.gate\.weight": ".gate.proj.weight", "shared_experts": "shared_expert", **_SWITCH_MLP,
    },
    "lfm2_moe": {
        r"\.w1\.": ".gate_proj.", r"\.w2\.": ".down_proj.", r"\.w3\.": ".up_proj.", **_SWITCH_MLP,
    },
    "llama4_text": {},
    "minimax_m2": _SPARSE_MOE,
    "mixtral": _SPARSE_MOE,
    "nemotron_h": {
        r"^model\.": "backbone.",
        r"\.experts\.up_proj": ".switch_mlp.fc1",
        r"\.experts\.down_proj": ".switch_mlp.fc2",
    },
    "phimoe": {r"\.router\.": ".gate."} | _SPARSE_MOE,
}  # fmt: skip
# mlx-lm has these language models only inside a multimodal type, whose keys they take.
WRAPPER_TYPES = {"qwen3_5_moe_text": "qwen3_5_moe", "qwen3_5_text": "qwen3_5"}
_UNPREFIXED_TYPES = ("muse_glimmer_text",)  # other multimodal models have `language_model.`
# Without experts, Granite 4 has separate gate and up projections in mlx-lm.
_GRANITE_DENSE = {r"shared_mlp\.output_linear": "mlp.down_proj"}
_GRANITE_FUSED_INPUT = "shared_mlp.input_linear"
# transformers multiplies by 1 + weight in these types' norms, and mlx-lm by the stored weight.
_SHIFTED_NORM_TYPES = ("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
_SHIFTED_NORM = re.compile(r"(_layernorm|model\.norm|\.[qk]_norm)\.weight$")
_SCALAR_PARAMETER = re.compile(r"\.alpha_[np]$")  # of Apertus's xIELU


@dataclass(frozen=True)
class Placement:
    """Where and how one parameter is stored."""

    keys: tuple[str, ...]  # each holds an equal share of the rows
    shape: tuple[int, ...]  # in transformers
    expert_index: int | None = None  # into the first axis of the stored tensors
    expert_count: int = 0
    shift: float = 0.0  # added to the stored values
    is_scalar: bool = False  # stored without its axis of size 1

    @property
    def modules(self) -> list[str]:
        return [key.rpartition(".")[0] for key in self.keys]

    @property
    def is_convolution(self) -> bool:
        """MLX stores a convolution's kernel axis before its input channels."""
        return len(self.shape) == 3 and "conv" in self.keys[0]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape under each key, before packing."""
        shape = self.convert_to_mlx(torch.empty(self.shape, device="meta")).shape
        rows = (shape[0] // len(self.keys),) if shape else ()
        return (*([self.expert_count] if self.expert_count else []), *rows, *shape[1:])

    def convert_to_mlx(self, values: Tensor) -> Tensor:
        """Convert a parameter that is stored as floats, under one key."""
        values = values + self.shift if self.shift else values
        return values.mT if self.is_convolution else values.squeeze() if self.is_scalar else values

    def convert_from_mlx(self, values: Tensor) -> Tensor:
        values = values - self.shift if self.shift else values
        return values.mT if self.is_convolution else values[None] if self.is_scalar else values


def get_placements(source: PretrainedModelReader) -> dict[str, Placement]:
    """Return the placement of each of `source.shapes`."""
    text_type = source.config.model_type
    renamings = [*_RENAMINGS.get(text_type, _SWITCH_MLP).items()]
    is_dense_granite = text_type == "granitemoehybrid" and not source.expert_parts
    renamings += _GRANITE_DENSE.items() if is_dense_granite else ()
    if (source.multimodal or text_type in WRAPPER_TYPES) and text_type not in _UNPREFIXED_TYPES:
        renamings.append(("^", "language_model."))
    placements = {}
    for name, shape in source.shapes.items():
        part = source.expert_parts.get(name)
        key = _EXPERT_INDEX.sub("", name) if part else name
        key = key.replace("model.language_model.", "model.")
        for pattern, replacement in renamings:
            key = re.sub(pattern, replacement, key, count=1)
        keys = [key]
        if is_dense_granite and _GRANITE_FUSED_INPUT in key:
            keys = [key.replace(_GRANITE_FUSED_INPUT, f"mlp.{n}_proj") for n in ("gate", "up")]
        placements[name] = Placement(
            tuple(keys),
            shape,
            part.expert_index if part else None,
            part.expert_count if part else 0,
            shift=float(text_type in _SHIFTED_NORM_TYPES and bool(_SHIFTED_NORM.search(key))),
            is_scalar=bool(_SCALAR_PARAMETER.search(key)),
        )
    return placements


def list_stacks(placements: dict[str, Placement]) -> list[tuple[str, ...]]:
    """Return the names of the experts' parameters, grouped by the tensor that stacks them."""
    stacks = defaultdict(list)
    for name, placement in placements.items():
        if placement.expert_count:
            stacks[placement.keys].append(name)
    return [*map(tuple, stacks.values())]
