"""A source model's tokenizer: its chat template, and its agreement with the embedding."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from menobit.errors import MenobitError
from menobit.models.loading.files import ModelFiles
from menobit.models.loading.tekken import repair_tekken_pattern

TOKENIZER_CONFIG = "tokenizer_config.json"
PROBE_TEXT = (
    "They'll measure 12345 litres, then 2024.\n    def camelCase():  # près du café, 河流\n"
)
_VOCABULARY_FILES = ("tokenizer.json", "*.model", "tekken.json", "vocab.json", "vocab.txt")
_JINJA_TEMPLATE = "chat_template.jinja"
# In the order of precedence that transformers' processors use.
_JSON_TEMPLATES = ("processor_config.json", "chat_template.json", "preprocessor_config.json")
# A template emits these only for inputs that a text model never receives.
_MEDIA_TOKEN = re.compile(r"image|img|vision|video|audio", re.IGNORECASE)
_PROBE_CHATS = (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))
_MAX_LISTED_TOKENS = 8


def select_tokenizer_owner(model: ModelFiles, base: ModelFiles) -> ModelFiles:
    """Return `model`, or else `base`, which differs from it only for an adapter."""
    return model if model.has_file(*_VOCABULARY_FILES) else base


def load_directory_tokenizer(
    directory: Path, config: PreTrainedConfig | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    options = {"config": config, "trust_remote_code": trust_remote_code}
    # mistral-common's tokenizer, which transformers prefers if it is installed, has no template.
    tokenizer = AutoTokenizer.from_pretrained(directory, mistral_format=False, **options)
    repair_tekken_pattern(tokenizer, directory)
    return tokenizer


def load_tokenizer(
    model: ModelFiles, base: ModelFiles, config: PreTrainedConfig, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    """Load the tokenizer of `select_tokenizer_owner`, with the chat template that applies."""
    owner = select_tokenizer_owner(model, base)
    # transformers corrects the tokenizer class of some models, which it knows by name.
    config = copy.copy(config)
    config.name_or_path = base.name
    tokenizer = load_directory_tokenizer(owner.metadata_directory, config, trust_remote_code)
    # Without its files a tokenizer still loads, with only the special tokens.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
        raise MenobitError(f"{model.name} has no tokenizer files, such as tokenizer.json.")
    tokenizer.chat_template = (
        (owner is not model and _read_chat_template(model.metadata_directory))
        or tokenizer.chat_template
        or _read_chat_template(model.metadata_directory)
        or _read_chat_template(base.metadata_directory)
    )
    return tokenizer


def load_pretrained_tokenizer(model: Any) -> PreTrainedTokenizerBase:
    """Load the tokenizer from where a transformers `model` was loaded."""
    try:
        if not model.name_or_path:
            raise MenobitError("it was not loaded with from_pretrained.")
        files = ModelFiles(model.name_or_path)
        return load_tokenizer(files, files, model.config, trust_remote_code=False)
    except Exception as error:  # A missing or bad file can raise almost anything in transformers.
        reason = " ".join(str(error).split())[:300]
        raise MenobitError(
            f"Pass `tokenizer`, since the model's cannot be loaded: {reason}"
        ) from error


def _read_chat_template(directory: Path) -> str | dict[str, str] | None:
    """Return the template of a directory's processor, which `AutoTokenizer` does not read."""
    if (path := directory / _JINJA_TEMPLATE).is_file():
        return path.read_text("utf-8")
    for path in (directory / name for name in _JSON_TEMPLATES):
        if path.is_file() and (template := json.loads(path.read_bytes()).get("chat_template")):
            if isinstance(template, list):
                return {entry["name"]: entry["template"] for entry in template}
            if not isinstance(template, str | dict):
                raise TypeError(f"chat_template in {path.name} is {template!r}")
            return template
    return None


def get_chat_templates(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """Return the templates by name. A single template is named "default"."""
    templates = tokenizer.chat_template or {}
    return {"default": templates} if isinstance(templates, str) else templates


def check_embedding_rows(
    model_name: str,
    tokenizer: PreTrainedTokenizerBase,
    generation_config: GenerationConfig,
    row_count: int,
) -> list[str]:
    """Reject tokens that prompts or stopping need, if their ids are `row_count` or more.

    Return a note that names any other such tokens.
    """
    missing = {i: token for token, i in tokenizer.get_vocab().items() if i >= row_count}
    if not missing:
        return []
    required = missing.keys() - tokenizer.added_tokens_decoder.keys()
    stop_ids = generation_config.eos_token_id
    required |= {*(stop_ids if isinstance(stop_ids, list) else [stop_ids]), tokenizer.eos_token_id}
    required |= {*tokenizer("a").input_ids}
    chat_text = "\n".join(_iterate_chat_texts(tokenizer))
    required |= {i for i, t in missing.items() if t in chat_text and not _MEDIA_TOKEN.search(t)}
    if unusable := {i: token for i, token in missing.items() if i in required}:
        raise MenobitError(
            f"The embedding of {model_name} has only {row_count} rows, and its vocabulary, chat "
            f"template or stop tokens need {_format_tokens(unusable)}. Save the model after "
            "resize_token_embeddings and training, or restore the tokenizer that it was trained "
            "with."
        )
    return [
        f"These added tokens have no embedding row, so no prompt may contain them: "
        f"{_format_tokens(missing)}. Text chats and stopping do not use them."
    ]


def _iterate_chat_texts(tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """Yield each template and its renderings, since it may build a token from a role's name."""
    render_chat = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    for template in get_chat_templates(tokenizer).values():
        yield template
        for roles in _PROBE_CHATS:
            messages = [{"role": role, "content": "a"} for role in roles]
            with suppress(Exception):  # A template may reject a role with any exception.
                yield str(render_chat(messages, chat_template=template))


def _format_tokens(tokens: dict[int, str]) -> str:
    listed = [f"{tokens[i]} (id {i})" for i in sorted(tokens)[:_MAX_LISTED_TOKENS]]
    remainder = len(tokens) - len(listed)
    return ", ".join(listed) + (f" and {remainder:,} more" if remainder else "")
