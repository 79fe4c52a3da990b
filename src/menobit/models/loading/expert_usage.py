"""How much of a mixture of experts one token reaches."""

import math

from menobit.models.loading.reader import PretrainedModelReader

_TOP_K_SETTINGS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_DEFAULT_TOP_K = 8


def compute_active_fraction(source: PretrainedModelReader) -> float:
    """Return the fraction of the experts' weights that multiply a token, or 1 for a dense model."""
    config = source.config
    stored = vars(getattr(config, "ffn_config", config))  # DBRX nests the router's settings
    settings = (stored.get(config.attribute_map.get(name, name)) for name in _TOP_K_SETTINGS)
    top_k = next((value for value in settings if isinstance(value, int) and value), _DEFAULT_TOP_K)
    expert_counts = (part.expert_count for part in source.expert_parts.values())
    return min(1.0, top_k / max(expert_counts, default=1))


def count_active_weights(source: PretrainedModelReader) -> float:
    expert_weight_count = sum(math.prod(source.shapes[name]) for name in source.expert_parts)
    return source.parameter_count - expert_weight_count * (1 - compute_active_fraction(source))
