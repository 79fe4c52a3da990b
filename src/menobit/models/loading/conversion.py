"""Mapping a checkpoint's keys to a model's tensors, with transformers' own conversion mapping."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from menobit.errors import MenobitError
from menobit.models.loading.lazy_tensors import ALL_ROWS, LazyTensor, RowIndex, select_rows


class KeyConversion:
    """Lazily renames, stacks, concatenates, splits and transposes, as `from_pretrained` would."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.state_dict: dict[str, Tensor] = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]

    def map_key(self, key: str) -> tuple[str, str | None]:
        """Return the model's name for `key`, and its converter's pattern unless it only renames."""
        context = self._model.base_model_prefix, self.state_dict
        name, pattern = rename_source_key(key, self._renamings, self._converters, *context)
        if name not in self.state_dict and key in self.state_dict:
            name, pattern = rename_source_key(key, [], [], *context)
        return name, pattern

    def convert_tensors(
        self, stored: Mapping[str, LazyTensor]
    ) -> tuple[dict[str, LazyTensor], list[str]]:
        """Return the model's tensors by name, and the keys of `stored` that it does not use."""
        tensors: dict[str, LazyTensor] = {}
        groups: dict[str, _Group] = {}
        unused = []
        converters = {p: entry for entry in self._converters for p in entry.source_patterns}
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = self.map_key(key)
            if name not in self.state_dict or name in tensors:
                unused.append(key)
                continue
            if self.state_dict[name].is_floating_point():
                stored[key].check_float()
            if pattern is None:
                tensors[name] = stored[key]
            else:
                group = groups.setdefault(name, _Group(self._model, name, converters[pattern]))
                group.inputs.setdefault(pattern, []).append(stored[key])
        for group in groups.values():
            tensors |= group.list_outputs()
        return tensors, unused


class _Group:
    """The stored tensors that one converter turns into one or more of the model's."""

    def __init__(self, model: PreTrainedModel, name: str, converter: WeightConverter) -> None:
        self._model, self._name, self._converter = model, name, converter
        self.inputs: dict[str, list[LazyTensor]] = {}
        self._is_stacked = isinstance(converter.operations[0], MergeModulelist)

    def list_outputs(self) -> dict[str, LazyTensor]:
        label = next(iter(self.inputs.values()))[0].label
        try:
            self._meta = self._convert(_read_meta_rows)
        except Exception as error:  # Mismatched tensors can make an operation raise anything.
            raise MenobitError(
                f"{label} and its related tensors cannot be converted to {self._name}: {error}"
            ) from error
        return {
            n: LazyTensor(f"{n}, from {label},", (*t.shape,), t.dtype, partial(self._read, n))
            for n, t in self._meta.items()
        }

    def _read(self, name: str, rows: RowIndex) -> Tensor:
        [operation, *others] = self._converter.operations
        if rows is ALL_ROWS or self._is_rowwise:
            return self._convert(LazyTensor.read_rows, rows)[name]
        if type(operation) is Concatenate and not (operation.dim or others):
            parts = [t for p in self._converter.source_patterns for t in self.inputs.get(p, ())]
            return _read_concatenated_rows(parts, rows, self._meta[name])
        return self._convert(LazyTensor.read_rows)[name][rows]

    @cached_property
    def _is_rowwise(self) -> bool:
        """Whether each output row, such as an expert, depends only on that row of the inputs."""
        lengths = {(len(g),) if self._is_stacked else g[0].shape[:1] for g in self.inputs.values()}
        if len(lengths | {tuple(t.shape[:1]) for t in self._meta.values()}) > 1:
            return False
        try:
            row = self._convert(_read_meta_rows, slice(1))
        except RuntimeError, ValueError:
            return False
        return all(n in row and row[n].shape == t[:1].shape for n, t in self._meta.items())

    def _convert(self, read: Callable[..., Tensor], rows: RowIndex = ALL_ROWS) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        for pattern, group in self.inputs.items():
            if self._is_stacked:
                tensors = [read(group[i]) for i in torch.arange(len(group))[rows].tolist()]
            else:
                tensors = [read(tensor, rows) for tensor in group]
            converter.collected_tensors[pattern] = tensors
        # The operations query the model only for the shapes of their outputs.
        model: Any = SimpleNamespace(
            get_parameter=lambda name: select_rows(self._model.get_parameter_or_buffer(name), rows)
        )
        results = converter.convert(self._name, model=model, config=self._model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}


def _read_meta_rows(tensor: LazyTensor, rows: RowIndex = ALL_ROWS) -> Tensor:
    return select_rows(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), rows)


def _read_concatenated_rows(parts: list[LazyTensor], rows: RowIndex, meta: Tensor) -> Tensor:
    indices = torch.arange(len(meta))[rows] if isinstance(rows, slice) else rows.clone()
    values = torch.empty(len(indices), *meta.shape[1:], dtype=meta.dtype)
    for part in parts:
        if (in_part := (indices >= 0) & (indices < part.shape[0])).any():
            values[in_part] = part.read_rows(indices[in_part]).to(values.dtype)
        indices -= part.shape[0]
    return values
