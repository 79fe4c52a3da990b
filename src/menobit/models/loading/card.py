"""The metadata in the YAML front matter of a source's model card."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from menobit.models.loading.files import CARD_FILE, ModelFiles, locate_files

HUB_URL = "https://huggingface.co"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_MAX_CARD_CHARACTERS = 1_000_000
_REPOSITORY_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# These describe the source's files and lineage, and the latter can hold a relative path.
_UNINHERITED_TAG = re.compile(r"base_model:.*|safetensors|onnx|transformers\.js|gguf|lora|peft")
_LOCAL_PATH = re.compile(r"(^|[\s:=]|huggingface\.co/)((~|\.\.?)?/|[A-Za-z]:\\)[\w.]")


@dataclass(frozen=True)
class SourceCard:
    """Every field is empty if the card lacks it, and none holds a local path."""

    exists: bool = False
    is_unavailable: bool = False  # whether the hub has a card that could not be downloaded
    name: str = ""
    license: str = ""
    license_name: str = ""
    license_link: str = ""
    pipeline_tag: str = ""
    base_models: tuple[str, ...] = ()  # hub names of the source's own ancestors
    languages: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()


def has_local_path(text: str) -> bool:
    return bool(_LOCAL_PATH.search(text))


def read_front_matter(files: ModelFiles) -> dict[str, Any] | None:
    """Return None without a card. Scalars stay strings, so that the language "no" is not False."""
    directory = files.directory
    if not (files.is_local or (directory / CARD_FILE).is_file()):
        locate_files(files.name, files.revision, [CARD_FILE])
    if not (directory / CARD_FILE).is_file():
        return None
    with (directory / CARD_FILE).open(encoding="utf-8-sig", errors="replace") as file:
        match = _FRONT_MATTER.match(file.read(_MAX_CARD_CHARACTERS))
    with suppress(yaml.YAMLError, ValueError, OverflowError, RecursionError):
        if isinstance(settings := match and yaml.load(match[1], yaml.BaseLoader), dict):
            return settings
    return {}


def list_card_values(settings: dict[str, Any], key: str) -> list[str]:
    """Return a setting that may be one string or several, without duplicates and nulls."""
    values = value if isinstance(value := settings.get(key), list) else [value]
    texts = (text.strip() for text in values if isinstance(text, str))
    return [text for text in dict.fromkeys(texts) if text not in ("", "null", "~")]


def read_source_card(files: ModelFiles, base: ModelFiles) -> SourceCard:
    """An adapter's `files` inherit the licence and languages of its `base`, if they state none."""
    own = read_front_matter(files)
    cards = [(files, own or {})] + (
        [] if base is files else [(base, read_front_matter(base) or {})]
    )

    def get_values(key: str, settings: dict[str, Any] = cards[0][1]) -> tuple[str, ...]:
        return tuple(text for text in list_card_values(settings, key) if not has_local_path(text))

    def get_text(key: str, settings: dict[str, Any] = cards[0][1]) -> str:
        return ", ".join(get_values(key, settings))

    licensor, licensing = next((c for c in cards if get_values("license", c[1])), cards[0])
    link = next(iter(list_card_values(licensing, "license_link")), "").removeprefix("./")
    if link and not link.startswith(("https://", "http://")):  # it names a file of the source
        is_public = not (licensor.is_local or has_local_path(link))
        link = f"{HUB_URL}/{licensor.name}/blob/{licensor.revision}/{link}" if is_public else ""
    return SourceCard(
        exists=own is not None,
        is_unavailable=own is None and not files.is_local and CARD_FILE in files.list_files(),
        name=get_text("model_name"),
        license=get_text("license", licensing),
        license_name=get_text("license_name", licensing),
        license_link=link,
        pipeline_tag=get_text("pipeline_tag"),
        base_models=tuple(filter(_is_hub_name, get_values("base_model"))),
        languages=get_values("language") or get_values("language", cards[-1][1]),
        tags=tuple(tag for tag in get_values("tags") if not _UNINHERITED_TAG.fullmatch(tag)),
    )


def _is_hub_name(name: str) -> bool:
    """A trainer records a relative directory in the same form."""
    return bool(_REPOSITORY_NAME.fullmatch(name)) and not os.path.exists(name)  # noqa: PTH110
