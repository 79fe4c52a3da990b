"""The model families that need no converter, and llama.cpp's rules for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gguf import MODEL_ARCH, MODEL_ARCH_NAMES
from transformers import PreTrainedConfig

from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader


class UnsupportedError(MenobitError):
    """llama.cpp would fail on this model, or compute something other than transformers does."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"llama.cpp cannot run this model faithfully: {feature}.")
        self.feature = feature


class UnsupportedTokenizerError(UnsupportedError):
    """The built-in rules do not cover this tokenizer."""


@dataclass(frozen=True)
class Family:
    name: str
    architecture: MODEL_ARCH
    # Settings that llama.cpp has no key for, with the values that it computes correctly.
    fixed_settings: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    rope_types: tuple[str, ...] = ()
    partial_rotary: bool = False
    # Whether RoPE rotates adjacent rows together, where transformers pairs a head's two halves.
    adjacent_rotary_pairs: bool = False
    heads_fill_width: bool = False  # whether head_dim must be hidden_size / num_attention_heads
    norm_offset: float = 0.0  # added to norm weights, where transformers scales by 1 + weight
    # Every nth layer has full attention by default. None: llama.cpp applies no window.
    window_period: int | None = None
    soft_caps: tuple[str, ...] = ()
    requires_soft_caps: bool = False
    # At this depth llama.cpp assumes that the model is Gemma 27B, and uses its query scale.
    depth_of_27b: int | None = None
    expert_width_setting: str | None = None  # the config setting for an expert's intermediate size

    @property
    def prefix(self) -> str:
        return MODEL_ARCH_NAMES[self.architecture]


_SILU = {"hidden_act": ("silu", "swish")}
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_NO_BIAS = {"attention_bias": (False,)}
_ALL_SPARSE = {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
_GEMMA = _NO_BIAS | {"hidden_activation": _TANH_GELU, "use_bidirectional_attention": (None, False)}

_LLAMA = Family(
    "llama",
    MODEL_ARCH.LLAMA,
    _SILU,
    rope_types=("default", "linear", "llama3", "yarn", "longrope"),
    adjacent_rotary_pairs=True,
)
_QWEN_ROPE = ("default", "linear", "yarn")

_BY_MODEL_TYPE = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, name="mistral"),
    "mixtral": replace(_LLAMA, name="mixtral", expert_width_setting="intermediate_size"),
    "qwen2": Family("qwen2", MODEL_ARCH.QWEN2, _SILU, _QWEN_ROPE, heads_fill_width=True),
    "qwen3": Family("qwen3", MODEL_ARCH.QWEN3, _SILU | _NO_BIAS, _QWEN_ROPE),
    "qwen3_moe": Family(
        "qwen3_moe",
        MODEL_ARCH.QWEN3MOE,
        _SILU | _NO_BIAS | _ALL_SPARSE,
        _QWEN_ROPE,
        expert_width_setting="moe_intermediate_size",
    ),
    "gemma2": Family(
        "gemma2",
        MODEL_ARCH.GEMMA2,
        _GEMMA | {"tie_word_embeddings": (True,)},
        rope_types=("default", "linear"),
        norm_offset=1.0,
        window_period=2,
        soft_caps=("attn_logit_softcapping", "final_logit_softcapping"),
        requires_soft_caps=True,
        depth_of_27b=46,
    ),
    "gemma3_text": Family(
        "gemma3",
        MODEL_ARCH.GEMMA3,
        _GEMMA | {"attn_logit_softcapping": (None,)},
        rope_types=("default", "linear"),
        norm_offset=1.0,
        window_period=6,
        soft_caps=("final_logit_softcapping",),
        depth_of_27b=62,
    ),
    "phi3": Family(
        "phi3",
        MODEL_ARCH.PHI3,
        _SILU,
        rope_types=("default", "longrope"),
        partial_rotary=True,
        heads_fill_width=True,
    ),
    "gpt2": Family(
        "gpt2",
        MODEL_ARCH.GPT2,
        {
            "activation_function": _TANH_GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
    ),
}


def is_built_in(source: PretrainedModelReader) -> bool:
    is_native = source.task.is_generation and not source.uses_remote_code
    return is_native and source.config.model_type in _BY_MODEL_TYPE


def get_family(config: PreTrainedConfig) -> Family:
    family = _BY_MODEL_TYPE[config.model_type]
    for setting, allowed in family.fixed_settings.items():
        if (value := getattr(config, setting)) not in allowed:
            raise UnsupportedError(f"{setting}={value!r}, but {family.name} needs {allowed[0]!r}")
    return family


def get_head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
