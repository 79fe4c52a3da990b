"""A PEFT adapter, merged into its base model one tensor at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from menobit.errors import MenobitError
from menobit.models.loading import lora
from menobit.models.loading.card import list_card_values, read_front_matter
from menobit.models.loading.files import (
    ADAPTER_CONFIG,
    CARD_FILE,
    CONFIG_FILE,
    RECIPE_FILE,
    ModelFiles,
    locate_files,
)
from menobit.models.loading.lazy_tensors import LazyTensor, list_tensors, strip_wrappers
from menobit.models.loading.reparameterization import is_menobit_output, is_reparameterized
from menobit.models.loading.task_heads import find_head_keys

# These settings are implemented, or are fully reflected in the saved tensors. Others must be unset.
_SUPPORTED_SETTINGS = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path",
    "revision", "inference_mode", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
    "use_dora", "lora_bias", "bias", "fan_in_fan_out", "modules_to_save", "target_modules",
    "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "megatron_core",
    "init_lora_weights", "eva_config", "loftq_config", "qalora_group_size", "runtime_config",
    "ensure_weight_tying", "unsloth_training_method", "unsloth_load_in_4bit",
    "target_parameters", "trainable_token_indices",
}  # fmt: skip
# PiSSA, OLoRA, LoftQ and the like also change the base model's weights.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)\.")
_INNER = ".base_layer"
_TOKEN_ROWS_SUFFIX = ".trainable_tokens_delta"
_BASE_KEY = "base_model_name_or_path"
_MARKER_FILES = (CONFIG_FILE, RECIPE_FILE)  # those that `is_reparameterized` reads


class Adapter:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._settings = dict(json.loads((files.metadata_directory / ADAPTER_CONFIG).read_bytes()))
        self._check_settings()
        # All three are keyed by the name of the tensor that they change.
        self._replacements: dict[str, LazyTensor] = {}
        self._factors: dict[str, lora.Factors] = defaultdict(dict)
        self._token_rows: dict[str, LazyTensor] = {}
        self._tied_names: dict[str, str] = {}
        # For each fused parameter of experts: whether it is `[experts, inputs, outputs]`.
        self._expert_layouts: dict[str, bool] = {}
        for key, tensor in strip_wrappers(list_tensors([files.get_adapter_path()])).items():
            tensor.check_float()
            key = key.removeprefix("base_model.model.")
            key = re.sub(r"\.token_adapter(\.base_layer)?\.", ".", key)
            if (module := key.removesuffix(_TOKEN_ROWS_SUFFIX)) != key:
                self._token_rows[f"{module}.weight"] = tensor
            elif match := _FACTOR.fullmatch(key):
                self._factors[f"{match[1]}.weight"][match[2]] = tensor
            elif ".original_module." not in key:  # the untrained copy of one of modules_to_save
                self._replacements[_WRAPPER.sub(".", key)] = tensor
        if not self._factors:
            raise self._create_error("it holds no LoRA tensors")
        self._scales: dict[str, float] = {}
        if not self._settings.get("target_parameters"):
            self._scales = {name: self._compute_scale(name) for name in self._factors}

    @property
    def names(self) -> list[str]:
        """The tensors that change. Those of `target_parameters` need `resolve_parameters` first."""
        biased = (name for name, factors in self._factors.items() if "B.bias" in factors)
        biases = [name.removesuffix("weight") + "bias" for name in biased]
        return [*dict.fromkeys([*self._replacements, *self._token_rows, *self._factors, *biases])]

    @property
    def task_type(self) -> str | None:
        return self._settings.get("task_type")

    @property
    def base_class(self) -> str | None:
        """Without a `task_type`, peft records the class that the adapter was trained on."""
        return (self._settings.get("auto_mapping") or {}).get("base_model_class")

    def get_head_tensors(self) -> dict[str, LazyTensor]:
        """Return the task head that was trained with the adapter, which its base may lack."""
        return {key: self._replacements[key] for key in find_head_keys(self._replacements)}

    def resolve_parameters(self, find_module: Callable[[str], nn.Module | None]) -> None:
        """Assign factors to `target_parameters`, since their keys name only the module.

        peft wraps a module once for each targeted parameter, in the module's order of parameters.
        So the first one's key has the most `.base_layer`.
        """
        if self._scales:
            return
        targets = [f".{target}" for target in self._settings["target_parameters"]]
        factors, self._factors = self._factors, {}
        for path in sorted({name.removesuffix(".weight").replace(_INNER, "") for name in factors}):
            module = find_module(path)
            parameters = dict(module.named_parameters(path, recurse=False)) if module else {}
            names = [name for name in parameters if f".{name}".endswith((*targets,))]
            for depth, name in enumerate(reversed(names)):
                if not (entry := factors.pop(f"{path}{_INNER * depth}.weight", None)):
                    raise self._create_error(f"it targets {name}, and has no LoRA tensors for it")
                self._factors[name] = entry
                expert_count = len(parameters[name]) if parameters[name].ndim == 3 else 1
                self._scales[name] = self._compute_scale(name, expert_count, is_parameter=True)
            if shapes := {n: parameters[n].shape[1:] for n in names if parameters[n].ndim == 3}:
                # Older releases of peft took all experts for transposed, as the shapes then show.
                evidence = (
                    self._factors[n]["A"].shape[1] == s[0]
                    for n, s in shapes.items()
                    if s[0] != s[1]
                )
                is_transposed = next(evidence, getattr(module, "is_transposed", False))
                self._expert_layouts |= dict.fromkeys(shapes, is_transposed)
        self._factors |= factors
        self._scales |= {name: self._compute_scale(name) for name in factors}

    def tie_token_rows(self, embedding: str, head: str) -> None:
        """peft gives a tied head the embedding's trained rows, and saves them only once."""
        if embedding in self._token_rows and head not in self._token_rows:
            self._token_rows[head] = self._token_rows[embedding]
            self._tied_names[head] = embedding

    def open_base(self, with_code: bool) -> ModelFiles:
        """Open the model that the adapter's config names. Reject one that is reparameterized."""
        adapter, name = self._files, self._settings[_BASE_KEY]
        is_directory = Path(name).expanduser().is_dir()
        # Unsloth used to tag its adapters with a revision that no model has.
        revision = self._settings.get("revision")
        revision = None if is_directory or revision == "unsloth" else revision
        if adapter.is_adapter_only and is_directory and not adapter.is_local:
            raise MenobitError(f"{name} is a local directory, which a hub adapter may not name.")
        for card_base in _iterate_card_bases(adapter):
            if card_base != name and (directory := locate_files(card_base, None, _MARKER_FILES)):
                _check_basis(adapter, card_base, directory, f"base_model in {CARD_FILE}")
        origin = f"{_BASE_KEY} in {ADAPTER_CONFIG}"
        if is_directory:
            _check_basis(adapter, name, Path(name).expanduser(), origin)
        if not adapter.is_adapter_only and not adapter.has_name(name):
            raise MenobitError(
                f"{adapter.name} holds both a full model and an adapter for {name}, and nothing "
                "records whether the adapter is merged already. If it is, delete "
                f"{ADAPTER_CONFIG} in a local copy. If it is not, move the adapter's files to a "
                "directory of their own, and quantize that."
            )
        try:
            base = ModelFiles(name, revision, with_code) if adapter.is_adapter_only else adapter
        except MenobitError as error:
            raise create_base_error(adapter, error) from error
        if not base.is_local:
            directory = locate_files(name, base.revision, _MARKER_FILES) or base.directory
            _check_basis(adapter, name, directory, origin)
        return base

    def merge_tensor(self, name: str, base: LazyTensor, is_transposed: bool = False) -> LazyTensor:
        """Adapt one of `names`. Embeddings and Conv1D weights are transposed: `[in, out]`."""
        base = self._replacements.get(name, base)
        base.check_float()
        if trained_rows := self._token_rows.get(name):
            base = lora.replace_rows(base, self._get_token_indices(name), trained_rows)
        if name in self._expert_layouts:
            factors, scale = self._factors[name], self._scales[name]
            return lora.merge_expert_lora(base, factors, scale, self._expert_layouts[name])
        if name in self._factors:
            return lora.merge_lora(base, self._factors[name], self._scales[name], is_transposed)
        weight_name = re.sub(r"bias$", "weight", name)
        if bias := self._factors.get(weight_name, {}).get("B.bias"):
            return lora.merge_bias(base, bias, self._scales[weight_name])
        return base

    def _get_token_indices(self, name: str) -> list[int]:
        module = self._tied_names.get(name, name).removesuffix(".weight")
        indices = self._settings.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((indices[key] for key in indices if module.endswith(key)), None)
        if not isinstance(indices, list) or not all(isinstance(i, int) for i in indices):
            raise self._create_error(f"trainable_token_indices has no list of ids for {module}")
        return indices

    def _compute_scale(self, name: str, expert_count: int = 1, is_parameter: bool = False) -> float:
        module, factors = (
            name if is_parameter else name.removesuffix(".weight"),
            self._factors[name],
        )

        def get_setting(patterns_key: str, default_key: str) -> Any:
            for pattern, value in (self._settings.get(patterns_key) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            return self._settings[default_key]

        rank, alpha = get_setting("rank_pattern", "r"), get_setting("alpha_pattern", "lora_alpha")
        optional = {"magnitude_vector": "use_dora", "B.bias": "lora_bias"}
        expected = {"A", "B", *(key for key, flag in optional.items() if self._settings.get(flag))}
        if key := min(factors.keys() ^ expected, default=None):
            raise self._create_error(f"its config and weights disagree on lora_{key} of {module}")
        if factors["A"].shape[:-1] != (rank * expert_count,):
            raise self._create_error(f"{factors['A'].label} is not a matrix of rank {rank}")
        return float(alpha / (rank**0.5 if self._settings.get("use_rslora") else rank))

    def _check_settings(self) -> None:
        if (peft_type := self._settings.get("peft_type")) != "LORA":
            raise self._create_error(f"peft_type={peft_type}, and only LORA is supported")
        if (init := self._settings.get("init_lora_weights", True)) not in _SUPPORTED_INITS:
            raise self._create_error(f"init_lora_weights={init} changes the base model too")
        for key, value in self._settings.items():
            if value and key not in _SUPPORTED_SETTINGS:
                raise self._create_error(f"it uses {key}")
        if not isinstance(targets := self._settings.get("target_parameters") or [], list):
            raise self._create_error(f"target_parameters is {targets!r}, and must be a list")
        if not (base := self._settings[_BASE_KEY]) or not isinstance(base, str):
            raise self._create_error(f"it names no {_BASE_KEY}")

    def _create_error(self, reason: str) -> MenobitError:
        return MenobitError(
            f"The adapter {self._files.name} cannot be merged: {reason}. If peft can load it, save "
            "the result of its merge_and_unload, and quantize that."
        )


def create_base_error(
    adapter: ModelFiles, error: MenobitError, base: ModelFiles | None = None
) -> MenobitError:
    """Wrap an `error` from opening the base with advice on how to select another base."""
    if base and is_menobit_output(base.directory):
        advice = (
            "That base is a drop-in output of menobit, so the adapter fits the original as well. "
            f"Set {_BASE_KEY} to the original in a local copy of {ADAPTER_CONFIG}."
        )
    else:
        advice = f"To use another base, change that setting in {ADAPTER_CONFIG}, in a local copy."
    problem = f"{adapter.name} is an adapter, and its {_BASE_KEY} fails: {error}"
    return MenobitError(f"{problem}\n{advice}")


def _check_basis(adapter: ModelFiles, name: str, directory: Path, origin: str) -> None:
    if is_reparameterized(directory):
        raise MenobitError(
            f"The adapter {adapter.name} cannot be merged: its base {name} ({origin}) is "
            "reparameterized, as by --reparameterize. Its channels are scaled or rotated, so it "
            "has another basis than the original, and merging across bases destroys the "
            "fine-tuning. Load the adapter with peft on the model that it was trained on, or train "
            "it again on an output made without --reparameterize."
        )


def _iterate_card_bases(adapter: ModelFiles) -> Iterator[str]:
    """Yield the bases that peft recorded in the model card, which survive edits of its config."""
    yield from list_card_values(read_front_matter(adapter) or {}, "base_model")
