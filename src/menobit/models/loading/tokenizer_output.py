"""Carrying a source's tokenizer, chat template and processor files into a directory output."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from menobit.errors import MenobitError
from menobit.models.loading.files import (
    CONFIG_FILE,
    PROCESSOR_FILES,
    TEMPLATE_FILES,
    TOKENIZER_PATTERNS,
    ModelFiles,
)
from menobit.models.loading.tekken import get_repair_state
from menobit.models.loading.tokenizer import (
    PROBE_TEXT,
    TOKENIZER_CONFIG,
    get_chat_templates,
    load_directory_tokenizer,
    select_tokenizer_owner,
)


def list_tokenizer_paths(model: ModelFiles, base: ModelFiles) -> dict[str, Path]:
    """Map relative names to paths. `base` differs from `model` only for an adapter."""
    tokenizer_owner = select_tokenizer_owner(model, base)
    template_owner = model if model.has_file(*TEMPLATE_FILES) else tokenizer_owner
    processor_patterns = [pattern for pattern in PROCESSOR_FILES if pattern not in TEMPLATE_FILES]
    return {
        path.relative_to(owner.metadata_directory).as_posix(): path
        for owner, patterns in (
            (base, processor_patterns),
            (model, processor_patterns),
            (tokenizer_owner, TOKENIZER_PATTERNS),
            (template_owner, TEMPLATE_FILES),
        )
        for pattern in patterns
        for path in sorted(owner.metadata_directory.glob(pattern))
        if path.is_file()
    }


def write_tokenizer_files(
    model: ModelFiles, base: ModelFiles, tokenizer: PreTrainedTokenizerBase | None, directory: Path
) -> None:
    """Copy the files byte for byte into `directory`, which already has its config.json.

    A config is edited only if it has local paths, or would load another tokenizer class there.
    """
    for name, path in list_tokenizer_paths(model, base).items():
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, directory / name)
        if name.endswith("config.json"):
            _remove_local_paths(directory / name)
    if tokenizer is None:  # a model of images or audio has only a processor
        return
    _restore_version(tokenizer, base, directory / CONFIG_FILE)
    if is_remote := not type(tokenizer).__module__.startswith("transformers."):
        custom_object_save(tokenizer, directory)
    written = load_directory_tokenizer(directory, trust_remote_code=is_remote)
    if type(written).__name__ != type(tokenizer).__name__:  # transformers chose it by hub name
        _update_json(directory / TOKENIZER_CONFIG, tokenizer_class=type(tokenizer).__name__)
        written = load_directory_tokenizer(directory, trust_remote_code=is_remote)
    if get_chat_templates(written) != get_chat_templates(tokenizer):  # a processor's or a base's
        tokenizer.save_chat_templates(directory, {}, None, save_jinja_files=True)
    if written(PROBE_TEXT).input_ids != tokenizer(PROBE_TEXT).input_ids:
        raise MenobitError(
            f"The tokenizer files of {model.name} encode text differently when they are loaded "
            "from the output directory, so no output was written."
        )


def _remove_local_paths(path: Path) -> None:
    """Older releases, and Gemma's tokenizer, record where they were loaded from."""

    def filter_settings(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if not _is_local_path(key, value)}

    if (kept := json.loads(path.read_bytes(), object_hook=filter_settings)) != _read_json(path):
        _write_json(path, kept)


def _is_local_path(key: str, value: Any) -> bool:
    """A value with one slash may be a hub name, and one with none a file beside the config."""
    if not (key.endswith(("_file", "_path")) and isinstance(value, str)):
        return False
    return value.startswith(("/", "~", "./", "../")) or "\\" in value or value.count("/") > 1


def _restore_version(tokenizer: PreTrainedTokenizerBase, base: ModelFiles, path: Path) -> None:
    """transformers ignores `fix_mistral_regex` beside a config.json that release 5 saved."""
    if get_repair_state(tokenizer) is not None:
        version = _read_json(base.metadata_directory / CONFIG_FILE).get("transformers_version")
        _update_json(path, transformers_version=version)


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _update_json(path: Path, **changes: Any) -> None:
    _write_json(path, _read_json(path) | changes)
