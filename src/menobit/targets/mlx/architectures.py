"""Which models mlx-lm computes as transformers does. Any other is refused.

`benchmarks/mlx_architectures.py` checks each entry against mlx-lm's logits.
"""

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.mlx.constraints import find_violation
from menobit.targets.mlx.translation import SLIDING_ATTENTION

MLX_LM_VERSION = "0.32"
_CAUSAL_TYPES = """
    afmoe apertus cohere cohere2 deepseek_v2 deepseek_v3 dots1 ernie4_5 exaone exaone4
    exaone_moe falcon_mamba gemma gemma2 gemma3_text gemma4_text glm glm4 glm4_moe glm4_moe_lite
    gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe granitemoehybrid helium
    hunyuan_v1_dense internlm3 iquestcoder jamba laguna lfm2 lfm2_moe llama longcat_flash mamba
    mamba2 mellum minimax_m2 ministral3 mistral mixtral nemotron nemotron_h olmo2 olmo3 olmoe phi
    phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    seed_oss smollm3 solar_open stablelm starcoder2
"""
# By a multimodal model's type: the language models that mlx-lm builds for it.
_LANGUAGE_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "kimi_k25": "deepseek_v3",
    "llama4": "llama4_text",
    "llava": "llama mistral",
    "mistral3": "llama ministral3 mistral",
    "muse_glimmer": "muse_glimmer_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
SUPPORTED_TYPES = frozenset(_CAUSAL_TYPES.split()) | _LANGUAGE_MODELS.keys()
# mlx-lm attends to the whole context in these, which is exact for a text that fits the window.
_WINDOWLESS_TYPES = """
    dots1 gemma2 ministral3 mistral mixtral phi3 phimoe qwen2 qwen2_5_vl_text qwen2_moe
    qwen2_vl_text qwen3 qwen3_moe starcoder2
"""


def get_incompatibility(source: PretrainedModelReader) -> str | None:
    """Return why mlx-lm would fail on the model or compute other logits, or None."""
    if not source.task.is_generation:
        return f"mlx-lm runs only causal language models, and it is for {source.task.kind}"
    model_type, text_type = (
        (source.multimodal or source).config.model_type,
        source.config.model_type,
    )
    if model_type not in SUPPORTED_TYPES:
        return (
            f"mlx-lm {MLX_LM_VERSION} is not known to compute type {model_type!r} as transformers "
            "does; try a .gguf output, or --for torch"
        )
    if source.multimodal and text_type not in _LANGUAGE_MODELS.get(model_type, "").split():
        return f"mlx-lm does not build a language model of type {text_type!r} for {model_type!r}"
    if violation := find_violation(source.config):
        name, actual, expected = violation
        return (
            f"its config has {name}={actual!r:.200}, and mlx-lm {MLX_LM_VERSION} computes type "
            f"{text_type!r} with {expected!r:.200}"
        )
    return None


def get_ignored_window(source: PretrainedModelReader) -> int:
    """Return the sliding window that mlx-lm does not apply to this model, or 0."""
    config = source.config
    window = getattr(config, "sliding_window", None) or 0
    is_used = SLIDING_ATTENTION in (getattr(config, "layer_types", None) or [SLIDING_ATTENTION])
    is_ignored = config.model_type in _WINDOWLESS_TYPES.split()
    return window if is_used and is_ignored and window < source.context_length else 0


def list_notes(source: PretrainedModelReader) -> list[str]:
    notes = []
    if source.multimodal:
        notes.append("mlx-lm runs only text, so the output holds only the language model.")
    if window := get_ignored_window(source):
        notes.append(
            f"mlx-lm {MLX_LM_VERSION} ignores this architecture's sliding window, so it follows "
            f"the original only for the first {window:,} tokens."
        )
    return notes
