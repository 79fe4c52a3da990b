"""The `general.*` metadata that says which model a file holds, from the source's card."""

import math
import re

import gguf
from gguf import Keys

from menobit.models.loading.card import HUB_URL
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.header import Metadata

_PHI3_NAME = re.compile(r"(phi)-?3", re.IGNORECASE)
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def get_identity_metadata(source: PretrainedModelReader, family: str) -> Metadata:
    """A directory's name is used only if it has a card, and so is meant for publication."""
    card, general = source.card, Keys.General
    stored_name = source.hub_name or (source.directory.resolve().name if card.exists else family)
    name = (card.name or stored_name).rpartition("/")[2]
    _, _, basename, finetune, version, size_label = gguf.Metadata.get_model_id_components(
        name, source.parameter_count
    )
    metadata = {
        general.NAME: _adapt_name_to_tokenizer(source, name or family),
        general.BASENAME: basename,
        general.FINETUNE: finetune,
        general.VERSION: version,
        general.SIZE_LABEL: size_label or _compute_size_label(source),
        general.LICENSE: card.license,
        general.LICENSE_NAME: card.license_name,
        general.LICENSE_LINK: card.license_link,
        general.SOURCE_REPO_URL: source.hub_name and f"{HUB_URL}/{source.hub_name}",
        general.BASE_MODEL_COUNT: len(card.base_models),
        general.LANGUAGES: [*card.languages],
        general.TAGS: [*dict.fromkeys(filter(None, (*card.tags, card.pipeline_tag)))],
    }
    for index, base_model in enumerate(card.base_models):
        organization, _, base_name = base_model.rpartition("/")
        metadata[general.BASE_MODEL_NAME.format(id=index)] = base_name
        metadata[general.BASE_MODEL_ORGANIZATION.format(id=index)] = organization
        metadata[general.BASE_MODEL_REPO_URL.format(id=index)] = f"{HUB_URL}/{base_model}"
    return {key: value for key, value in metadata.items() if value}


def _compute_size_label(source: PretrainedModelReader) -> str:
    parts, total = source.expert_parts, source.parameter_count
    expert_count = max((part.expert_count for part in parts.values()), default=0)
    in_experts = sum(math.prod(source.shapes[name]) for name in parts)
    return gguf.size_label(
        total, total - in_experts, in_experts // (expert_count or 1), expert_count
    )


def _adapt_name_to_tokenizer(source: PretrainedModelReader, name: str) -> str:
    """llama.cpp also reads `general.name` as a tokenizer setting.

    With "phi3" in the name it drops the whitespace after special tokens, and it fails to load a
    vocabulary that lacks Phi-3's own.
    """
    if name == "mistral":
        name = "Mistral"  # transformers fails to load a file with the lower-case name.
    added = source.tokenizer.added_tokens_decoder.values()
    if not any(t.rstrip for t in added) or not _PHI3_TOKENS.issubset(t.content for t in added):
        return _PHI3_NAME.sub(r"\1 3", name)
    return name if _PHI3_NAME.search(name) else f"{name} (phi3)"
