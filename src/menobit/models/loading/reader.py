"""Reading the source model: its config and tokenizer at once, its weights one tensor at a time."""

import copy
import math
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from menobit.errors import MenobitError
from menobit.models.loading import files, task_heads
from menobit.models.loading.adapter import Adapter, create_base_error
from menobit.models.loading.card import SourceCard, read_source_card
from menobit.models.loading.config import (
    load_generation_config,
    load_source_config,
    read_stored_config,
)
from menobit.models.loading.conversion import KeyConversion
from menobit.models.loading.decoders.selection import extract_decoder
from menobit.models.loading.error_translation import translate_errors
from menobit.models.loading.files import GENERATION_FILE, MODULES_FILE, ModelFiles
from menobit.models.loading.lazy_tensors import (
    ALL_ROWS,
    LazyTensor,
    RowIndex,
    Shape,
    check_values,
    preview_tensors,
    select_rows,
)
from menobit.models.loading.meta_model import MetaModel, get_mtp_pattern
from menobit.models.loading.multimodal import MultimodalModel
from menobit.models.loading.reparameterization import CONFIG_KEY, NOTICE, is_reparameterized
from menobit.models.loading.sentence_modules import SentenceModules
from menobit.models.loading.task_detection import apply_adapter_task, detect_task
from menobit.models.loading.tokenizer import (
    check_embedding_rows,
    load_tokenizer,
    select_tokenizer_owner,
)
from menobit.models.loading.tokenizer_output import list_tokenizer_paths, write_tokenizer_files
from menobit.models.loading.weights import LazyStateDict

# A bare encoder's pooler, and the vector with which wav2vec 2.0 masks frames in training.
_OPTIONAL_PARAMETER = re.compile(r"^pooler\.|\bmasked_spec_embed$")
_MTP_SETTING = re.compile("nextn|mtp")


class PretrainedModelReader(MetaModel):
    """A model in a directory or on the hub. Opening it downloads no weights.

    It may be the language part of a `multimodal` model, or an adapter merged into its base model.
    Its `tokenizer` is None if it has no `embedding`.
    """

    def __init__(
        self, model: str | Path, revision: str | None = None, trust_remote_code: bool = False
    ) -> None:
        if isinstance(model, torch.nn.Module):
            raise MenobitError(
                "Give a model's directory or its name on the hub. For one in memory, use "
                "menobit.quantize, or call its save_pretrained first."
            )
        self.name, self.trust_remote_code = str(model), trust_remote_code
        self.unused_keys: list[str] = []
        self.notes: list[str] = []  # published in reports, so they hold no local path
        # `_files` and `_base`, and their directories, differ only for an adapter.
        self._files = self._base = ModelFiles(self.name, revision, with_code=trust_remote_code)
        self.hub_name = None if self._files.is_local else self.name
        self._weights: LazyStateDict | None = None
        self._tied_reader: PretrainedModelReader | None = None  # see `with_untied_head`
        with self._translate_errors("adapter", self._files):
            self._adapter = Adapter(self._files) if self._files.has_adapter else None
            if self._adapter:
                self._base = base = self._adapter.open_base(trust_remote_code)
                self.notes.append(f"The adapter is merged into its base model, {base.public_name}.")
        with self._translate_errors("module list", owner := self._select_files(MODULES_FILE)):
            self.sentence_modules = SentenceModules(owner) if owner.has_file(MODULES_FILE) else None
        for owner in () if self.sentence_modules else (self._files, self._base):
            task_heads.check_task_files(owner)
        self._fingerprints: dict[Path, str] = {}
        self._record_fingerprints()
        self.directory, self.base_directory = self._files.directory, self._base.metadata_directory
        tokenizer_files = select_tokenizer_owner(self._files, self._base)
        generation_files = self._select_files(GENERATION_FILE)
        self.tokenizer_directory = tokenizer_files.metadata_directory
        self.processor_directory = self._select_files(*files.PROCESSOR_FILES).metadata_directory
        self.generation_file = generation_files.metadata_directory / GENERATION_FILE  # optional
        self.is_reparameterized = is_reparameterized(self.base_directory)
        try:
            with self._translate_errors("config", self._base):
                config, stored_config = self._load_config()
        except MenobitError as error:
            if not self._adapter:
                raise
            raise create_base_error(self._files, error, self._base) from error
        with self._translate_errors("tokenizer", tokenizer_files):
            arguments = self._files, self._base, config, trust_remote_code
            self.tokenizer: Any = load_tokenizer(*arguments) if self.embedding else None
        with self._translate_errors("generation config", generation_files):
            self.generation_config = load_generation_config(self.generation_file, stored_config)
        tables = tuple(
            ".".join(n.split(".")[-2:]) for n in (self.embedding, self._untied_head) if n
        )
        if self._adapter and any(name.endswith(tables) for name in self._adapter.names):
            self.fetch_weights()  # the adapter may untie or resize the embedding and the head
        else:
            self._preview_weights()
        with self._translate_errors("tokenizer", tokenizer_files):
            for row_count in self.shapes.get(self.embedding, ())[:1]:
                self.notes += check_embedding_rows(
                    self.name, self.tokenizer, self.generation_config, row_count
                )
        for owner in dict.fromkeys((self._files, self._base)):
            self.notes += owner.list_notes()

    @property
    def parameter_count(self) -> int:
        return (self._tied_reader or self).stored_parameter_count

    @property
    def stored_parameter_count(self) -> int:
        """The number of parameters, including the copy that `with_untied_head` adds."""
        return sum(math.prod(s) for name, s in self.shapes.items() if name not in self.buffers)

    @property
    def files(self) -> list[Path]:
        return sorted({*self._files.list_local_paths(), *self._base.list_local_paths()})

    @property
    def revision(self) -> str | None:
        """The commit, for a model from the hub."""
        return self.directory.name if self.hub_name else None

    @cached_property
    def card(self) -> SourceCard:
        return read_source_card(self._files, self._base)

    def list_metadata_paths(self) -> list[Path]:
        """Return the config, tokenizer and processor files, and the model's code if trusted."""
        owner = self._base.metadata_directory
        code_paths = [*owner.glob("*.py"), *self.directory.glob("*.py")]
        paths = [owner / files.CONFIG_FILE, self.generation_file]
        paths += code_paths if self.trust_remote_code else []
        tokenizer_paths = list_tokenizer_paths(self._files, self._base).items()
        paths += [path for name, path in tokenizer_paths if name == path.name]
        return [*{path.name: path for path in paths if path.is_file()}.values()]

    def write_tokenizer_files(self, directory: Path) -> None:
        """Copy the tokenizer, chat template and processor files beside an output's config.json."""
        write_tokenizer_files(self._files, self._base, self.tokenizer, directory)

    @property
    def is_downloaded(self) -> bool:
        return self._base.is_downloaded

    def build_fused_model(self) -> PreTrainedModel:
        multimodal = self.multimodal
        return multimodal.build_language_model() if multimodal else super().build_fused_model()

    def fetch_weights(self) -> LazyStateDict:
        """Download the weights if needed, and validate them against the config.

        As in transformers, a stored head that differs from the embedding overrides a config that
        ties them. That changes `head` and `shapes`, so a plan made earlier must be made again.
        """
        if self._weights:
            return self._weights
        if tied := self._tied_reader:
            self._weights, self.unused_keys = tied.fetch_weights(), tied.unused_keys
            self._record_fingerprints()
            return self._weights
        model, weight_paths = self.build_full_model(), self._base.fetch_weights()
        self._record_fingerprints()
        weights = LazyStateDict(model, weight_paths, self._decoder)
        self._check_unused(weights.unused)
        _add_unused_parameters(weights, self.shapes)
        if self._adapter:
            weights.merge_adapter(self._adapter, self.get_full_name)
        # An adapter may add tokens, and any checkpoint may store a separate head.
        embedding, head = map(self.get_full_name, (self.embedding, self._untied_head))
        if embedding in weights.adapted_names:
            self._update_config(vocab_size=weights.tensors[embedding].shape[0])
        if self._is_head_tied and weights.are_different(embedding, head):
            self._update_config(tie_word_embeddings=False)
        shapes = {part.fused_name: part.fused_shape for part in self.expert_parts.values()}
        for name in (name for name in self.shapes if name not in self.expert_parts):
            shapes[name] = self.shapes[name][:: -1 if name in self.transposed else 1]
        self._check_stored(weights, {self.get_full_name(n): shape for n, shape in shapes.items()})
        for alias, name in self.aliases.items():
            if weights.are_different(*map(self.get_full_name, (alias, name))):
                raise MenobitError(f"{self.name} ties {alias} to {name}, but their weights differ.")
        if self.blocks:
            self._check_block_count(weights)
        self._weights, self.unused_keys = weights, [*weights.unused]
        return weights

    def get_fingerprint(self) -> str:
        """Return a hash that changes whenever a file of the model may have, even in place."""
        self._base.fetch_weights()
        return files.compute_fingerprint(self.files)

    def check_unchanged(self) -> None:
        """Reject a model whose files were replaced, edited or removed since it was opened."""
        for path, expected in self._fingerprints.items():
            if not path.is_file() or files.compute_fingerprint([path]) != expected:
                raise MenobitError(
                    f"{path} changed while it was in use, so no output was written. Run again "
                    "when nothing is writing the model, or on a copy of it."
                )

    def read_tensor(self, name: str, rows: RowIndex = ALL_ROWS) -> Tensor:
        """Return a copy of `rows` of a tensor in `shapes`, in float32 unless it holds integers."""
        if isinstance(rows, Tensor) and rows.ndim != 1:
            return self.read_tensor(name, rows.flatten()).view(*rows.shape, *self.shapes[name][1:])
        rows = rows.cpu() if isinstance(rows, Tensor) else rows
        tensor = self.fetch_weights().tensors[self._get_fused_name(name)]
        if part := self.expert_parts.get(name):
            index, row_count = part.expert_index, tensor.shape[0] // part.expert_count
            expert = tensor.read_rows(slice(index * row_count, (index + 1) * row_count))
            stored = replace(part, expert_index=0, expert_count=1).get_view(expert)[rows]
        elif name in self.transposed:
            stored = tensor.read_rows().T[rows]
        else:
            stored = tensor.read_rows(rows)
        dtype = self.buffers.get(name, torch.float32)
        dtype = torch.float32 if dtype.is_floating_point else dtype
        values = torch.empty(stored.shape, dtype=dtype).copy_(stored)
        check_values(values, tensor.label, name in self.buffers)
        return values

    def list_decoded_matrices(self) -> list[str]:
        """Return the matrices that are stored quantized."""
        decoded = self.fetch_weights().find_decoded_names()
        names = (name for name, shape in self.shapes.items() if len(shape) == 2)
        return [name for name in names if self._get_fused_name(name) in decoded]

    def get_passthrough_tensors(self) -> dict[str, LazyTensor]:
        """Return a multimodal model's tensors outside its language model, by their full names."""
        shapes = self.multimodal.passthrough_shapes if self.multimodal else {}
        self._check_stored(weights := self.fetch_weights(), shapes)
        return {name: weights.tensors[name] for name in shapes}

    def get_mtp_tensors(self) -> dict[str, LazyTensor]:
        """Return the multi-token prediction tensors by key, without downloading them."""
        stored = preview_tensors(self._base, re.compile(get_mtp_pattern(self.config)).match)
        return self._decoder.decode_tensors(stored) if self._decoder else stored

    def with_untied_head(self) -> PretrainedModelReader:
        """Return an equivalent model whose head is a copy of the embedding, if they are tied.

        `parameter_count` does not count that copy.
        """
        other = copy.copy(self)
        if self._is_head_tied:
            other._update_config(tie_word_embeddings=False)
            other._tied_reader = self
        return other

    def with_config(self, config: PreTrainedConfig) -> PretrainedModelReader:
        """Return the structure of a copy that has `config`. Its remote code never runs."""
        other = copy.copy(self)
        other.trust_remote_code, other._tied_reader = False, None
        other._set_config(config)
        return other

    def with_weights_from(self, directory: Path, config: PreTrainedConfig) -> PretrainedModelReader:
        """Return a reader for the copy in `directory`, which needs no tokenizer."""
        owner, config = ModelFiles(str(directory)), copy.deepcopy(config)
        with translate_errors("config", owner.name):
            decoder = extract_decoder(owner, config)
        other = self.with_config(config)
        other.name, other._base, other._decoder = str(directory), owner, decoder
        other._adapter = other._weights = None
        other.fetch_weights()
        return other

    def get_full_name(self, name: str) -> str:
        return self.multimodal.get_full_name(name) if self.multimodal else name

    def build_full_model(self) -> PreTrainedModel:
        return self.multimodal.build_model() if self.multimodal else self.build_fused_model()

    def _get_fused_name(self, name: str) -> str:
        """Return the name of the full model's tensor that contains `name`."""
        part = self.expert_parts.get(name)
        return self.get_full_name(part.fused_name if part else name)

    def _load_config(self) -> tuple[PreTrainedConfig, dict[str, Any]]:
        """Set and return the config of the dequantized model. Also return config.json as stored."""
        stored = read_stored_config(self.base_directory)
        loaded = load_source_config(self._base, self.trust_remote_code)
        config, self._decoder = loaded.config, loaded.decoder
        self.notes += loaded.notes
        if self._adapter:
            apply_adapter_task(config, self._adapter)
        self.task = detect_task(self._base.name, config, self.sentence_modules)
        if self.is_reparameterized:
            setattr(config, CONFIG_KEY, NOTICE)
            self.notes.append(NOTICE)
        self._set_config(config)
        return config, stored

    def _preview_weights(self) -> None:
        """Detect a task head or a separate LM head from the stored keys, before any download."""
        stored: dict[str, LazyTensor] = {}
        with suppress(MenobitError):  # `fetch_weights` reports damaged or unavailable files
            stored = preview_tensors(
                self._base, lambda key: key not in self.shapes and not task_heads.is_block_key(key)
            )
        if not stored:
            return
        conversion = KeyConversion(self.build_full_model())
        names = {key: conversion.map_key(key)[0] for key in stored}
        unused = {key: stored[key] for key in stored if names[key] not in conversion.state_dict}
        self._check_unused(unused)
        has_stored_head = self.get_full_name(self._untied_head) in names.values()
        if has_stored_head and self._is_head_tied and self._base.is_downloaded:
            self.fetch_weights()

    def _check_unused(self, unused: Mapping[str, LazyTensor]) -> None:
        task_heads.check_merged(self._base.name, unused)
        if not self.sentence_modules:  # which say for themselves what the output is
            task_heads.check_unused_heads(self._base.name, unused, self.hidden_size)

    @property
    def _is_head_tied(self) -> bool:
        return self.head == self.embedding != self._untied_head

    def _select_files(self, *patterns: str) -> ModelFiles:
        """Return an adapter's files if any matches `patterns`, and otherwise its base's."""
        return self._files if self._files.has_file(*patterns) else self._base

    def _set_config(self, config: PreTrainedConfig) -> None:
        is_generation, trust = self.task.is_generation, self.trust_remote_code
        text_config = config.get_text_config() if is_generation else config
        self.multimodal = None if text_config is config else MultimodalModel(config, trust)
        super().__init__(text_config, trust, self.task)
        if not (self.blocks if is_generation else self.matrices) or 0 in self.shapes.get(
            self.embedding, ()
        ):
            raise ValueError("it has no blocks, or an empty embedding")

    def _update_config(self, **settings: object) -> None:
        config = copy.deepcopy((self.multimodal or self).config)
        config.get_text_config().update(settings)
        config.update({key: value for key, value in settings.items() if key in vars(config)})
        self._set_config(config)

    def _record_fingerprints(self) -> None:
        """Add the files that have been downloaded since the last call."""
        paths = [path for path in self.files if self.trust_remote_code or path.suffix != ".py"]
        self._fingerprints = {p: files.compute_fingerprint([p]) for p in paths} | self._fingerprints

    def _check_block_count(self, weights: LazyStateDict) -> None:
        """Reject stored blocks beyond the config's count, except multi-token prediction blocks."""
        prefix, _, last_index = self.get_full_name(self.blocks[-1]).rpartition(".")
        settings = (value for key, value in vars(self.config).items() if _MTP_SETTING.search(key))
        mtp_count = max((value for value in settings if isinstance(value, int)), default=0)
        keys = weights.find_unexpected_keys(f"{prefix}.{int(last_index) + 1 + mtp_count}.")
        # Fine-tunes may keep an MTP block and drop its count. Such a block has an `eh_proj`.
        if keys and not any(".eh_proj." in key for key in keys):
            raise MenobitError(f"{self.name} has blocks that config.json does not count: {keys[0]}")

    def _check_stored(self, weights: LazyStateDict, shapes: Mapping[str, Shape]) -> None:
        if missing := [name for name in shapes if name not in weights.tensors]:
            others = f" and {len(missing) - 1} more tensors" if missing[1:] else ""
            raise MenobitError(f"The weights of {self.name} lack {missing[0]}{others}.")
        for name, shape in shapes.items():
            weights.tensors[name].check_shape(shape)

    def _translate_errors(self, component: str, owner: ModelFiles) -> AbstractContextManager[None]:
        return translate_errors(component, owner.name, can_trust=not self.trust_remote_code)


def _add_unused_parameters(weights: LazyStateDict, shapes: Mapping[str, Shape]) -> None:
    """Supply zeros for those that were not saved, where transformers makes up random values."""
    for name in shapes.keys() - weights.tensors.keys():
        if _OPTIONAL_PARAMETER.search(name):
            read = partial(select_rows, torch.zeros(shapes[name]))
            weights.tensors[name] = LazyTensor(name, shapes[name], torch.float32, read)
