"""The tensor keys of a model's published checkpoints, which are those that vLLM reads."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    apply_renamings,
)

from menobit.models.loading.reader import PretrainedModelReader
from menobit.nn.experts import ExpertSlice

# transformers 5 flattened CLIP and SigLIP. It reads their keys with or without this prefix, and
# vLLM only with it.
_TOWER_PREFIX = "vision_model"


def get_saved_keys(source: PretrainedModelReader) -> dict[str, str]:
    """Return each tensor's key under `save_pretrained`, omitting tensors that it would reshape."""
    multimodal = source.multimodal
    model = multimodal.build_model() if multimodal else source.build_fused_model()
    renamings: list[Any] = []
    converters = {}  # for each reversed converter, whether it only stacks the experts
    for step in reversed(get_model_conversion_mapping(model, add_legacy=False)):
        if isinstance(step, WeightConverter):
            stacks = all(isinstance(op, MergeModulelist | Concatenate) for op in step.operations)
            converters[step.reverse_transform()] = stacks
        elif not isinstance(step, PrefixChange) or step.prefix_to_remove == _TOWER_PREFIX:
            renamings.append(step.reverse_transform())

    def convert_key(name: str, part: ExpertSlice | None) -> str | None:
        for converter, stacks in converters.items():
            key, pattern = converter.rename_source_key(name)
            if pattern is not None:
                if not (part and stacks and "*" in key):
                    return None
                first, last = converter.target_patterns[0], converter.target_patterns[-1]
                key = key.replace(first, last) if part.row_range[0] else key  # up follows gate
                return str(key.replace("*", str(part.expert_index)))
        return None if part else name

    keys = {n: convert_key(n, None) for n in multimodal.passthrough_shapes} if multimodal else {}
    for name in (*source.shapes, *source.aliases):
        part = source.expert_parts.get(name)
        keys[name] = convert_key(source.get_full_name(part.fused_name if part else name), part)
    return {name: apply_renamings(key, renamings) for name, key in keys.items() if key}
