"""The files that make a directory a sentence-transformers model. This does not import it."""

import json
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from menobit.errors import MenobitError
from menobit.models.loading.files import MODULES_FILE, WEIGHTS_FILE, ModelFiles

SETTINGS_FILE = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = "sentence_*config.json"
_PICKLED_WEIGHTS = "pytorch_model.bin"  # the library reads it without running any code
_MODULE_FILES = ("*.json", WEIGHTS_FILE, _PICKLED_WEIGHTS)
_TRANSFORMER_CLASSES = ("Transformer", "MLMTransformer")


class SentenceModules:
    """A transformers model in the directory itself, and then modules such as pooling."""

    def __init__(self, files: ModelFiles) -> None:
        self.directory = files.directory
        entries = json.loads((files.directory / MODULES_FILE).read_bytes())
        # The class path and subdirectory of each module.
        modules = [(str(entry["type"]), str(entry["path"])) for entry in entries]
        _check_modules(files.name, modules)
        self.later_modules = modules[1:]
        subdirectories = [path for _, path in self.later_modules if path]
        patterns = [MODULES_FILE, SETTINGS_FILE, _TRANSFORMER_SETTINGS]
        patterns += [f"{path}/{name}" for path in subdirectories for name in _MODULE_FILES]
        paths = files.fetch_files(*patterns)
        self.metadata_directory = files.metadata_directory
        self.paths = [
            p
            for p in paths
            if not (p.name == _PICKLED_WEIGHTS and p.with_name(WEIGHTS_FILE) in paths)
        ]

        settings = self._read_settings(SETTINGS_FILE)
        self.model_type = str(settings.get("model_type", "SentenceTransformer"))
        self.prompts: dict[str, str] = dict(settings.get("prompts") or {})
        self.default_prompt = self.prompts.get(settings.get("default_prompt_name") or "", "")
        default_task = "fill-mask" if modules[0][0].endswith("MLMTransformer") else ""
        transformer_settings = self._read_settings(_TRANSFORMER_SETTINGS)
        self.transformer_task = str(transformer_settings.get("transformer_task", default_task))

    @property
    def weight_bytes(self) -> int:
        """The size of the later modules' weights, which are copied unquantized."""
        return sum(path.stat().st_size for path in self.paths if path.suffix != ".json")

    def copy_files(self, directory: Path) -> None:
        for path in self.paths:
            (destination := directory / path.relative_to(self.directory)).parent.mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(path, destination)

    def _read_settings(self, pattern: str) -> dict[str, Any]:
        path: Path | None = min(self.metadata_directory.glob(pattern), default=None)
        return dict(json.loads(path.read_bytes())) if path else {}


def _check_modules(model_name: str, modules: list[tuple[str, str]]) -> None:
    for class_path, subdirectory in modules:
        if not class_path.startswith("sentence_transformers."):
            raise MenobitError(
                f"The {MODULES_FILE} of {model_name} names {class_path}, which is not a module of "
                "sentence-transformers. Load the model yourself, and pass it to menobit.quantize."
            )
        path = PurePosixPath(subdirectory.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"the path {subdirectory!r} leaves the model's directory")
    class_path, subdirectory = modules[0]
    if class_path.rpartition(".")[2] not in _TRANSFORMER_CLASSES or subdirectory:
        raise MenobitError(
            f"The {MODULES_FILE} of {model_name} starts with {class_path} in {subdirectory!r}, and "
            "not with a Transformer in the directory itself. Load the model yourself, and pass it "
            "to menobit.quantize."
        )
