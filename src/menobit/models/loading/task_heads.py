"""Rejecting a stored task head that the declared architecture lacks, and an output would lose."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from menobit.errors import MenobitError
from menobit.models.loading.files import CONFIG_FILE, MODULES_FILE, ModelFiles
from menobit.models.loading.lazy_tensors import LazyTensor

_GENERATIVE_SUFFIX = re.compile(r"(CausalLM|LMHeadModel|ConditionalGeneration)$", re.IGNORECASE)
_GENERATIVE_CLASSES = {
    *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values(),
}
_BLOCK_KEY = re.compile(r"\b(layers|h|blocks)\.\d+\.|\.\d+\.\w+\.")
_HEAD_NAME = re.compile(
    r"(^|[._])(scores?|classifier|rewards?|critic|regression|readout|qa_outputs|heads?)([._]|$)"
)
# Speculative decoding, other modalities and BERT's pretraining: text generation needs none.
_AUXILIARY_NAME = re.compile(
    r"lm_head|mtp|nextn|medusa|eagle|draft|vision|visual|image|video|audio|speech|modal|mm_proj"
    r"|talker|pooler|seq_relationship|cls\.predictions|vocab_(transform|projector)"
)
_EMBEDDING_NAME = re.compile(r"embed|wpe|wte")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


def check_task_files(files: ModelFiles) -> None:
    """Reject pooling that no modules.json lists, and a task head in a file of its own."""
    for path in map(PurePath, sorted(files.list_files() - {*files.get_weight_names()})):
        is_pooling = path.parent.name.endswith("_Pooling")
        is_weights = path.suffix in _WEIGHT_SUFFIXES and not path.parent.name
        if is_pooling or (is_weights and _is_head_name(path.stem)):
            raise create_head_error(files.name, f"the file {path}", "delete that file")


def is_generative_class(name: str) -> bool:
    return name in _GENERATIVE_CLASSES or bool(_GENERATIVE_SUFFIX.search(name))


def is_block_key(key: str) -> bool:
    return bool(_BLOCK_KEY.search(key))


def find_head_keys(keys: Iterable[str]) -> list[str]:
    """Return the keys that are named like a task head's, such as `score.weight`."""
    return sorted(key for key in keys if not is_block_key(key) and _is_head_name(key))


def check_unused_heads(model_name: str, unused: Mapping[str, LazyTensor], hidden_size: int) -> None:
    """Reject stored tensors that the model ignores, if they are a head that was trained."""
    # Whatever its name, a matrix outside the blocks that takes hidden states is a head.
    projections = [
        key
        for key, tensor in unused.items()
        if tensor.shape[1:] == (hidden_size,) and not is_block_key(key)
        if not (_AUXILIARY_NAME.search(key) or _EMBEDDING_NAME.search(key))
    ]
    if keys := sorted({*find_head_keys(unused), *projections}):
        raise create_head_error(model_name, ", ".join(keys[:4]), "delete those tensors")


def check_merged(model_name: str, unused: Iterable[str]) -> None:
    if keys := sorted(key for key in unused if ".lora_" in key):
        raise MenobitError(
            f"{model_name} stores LoRA tensors that were never merged, such as {keys[0]}. Save "
            "the result of peft's merge_and_unload, or the adapter alone, and quantize that."
        )


def create_head_error(model_name: str, evidence: str, remedy: str = "") -> MenobitError:
    advice = f" To quantize the model without it, {remedy} in a local copy." if remedy else ""
    return MenobitError(
        f"{model_name} has a task head or pooling that the output would lose ({evidence}), as a "
        "classifier, a reward model or an embedding model does, but neither `architectures` in "
        f"{CONFIG_FILE} nor {MODULES_FILE} declares it. Correct those, or load the model yourself "
        f"and pass it to menobit.quantize.{advice}"
    )


def _is_head_name(name: str) -> bool:
    return bool(_HEAD_NAME.search(name)) and not _AUXILIARY_NAME.search(name)
