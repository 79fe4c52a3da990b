"""A model's state dict as transformers would load it, with each tensor read on demand."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from menobit.errors import MenobitError
from menobit.models.loading.adapter import Adapter
from menobit.models.loading.conversion import KeyConversion
from menobit.models.loading.decoders.selection import WeightDecoder
from menobit.models.loading.lazy_tensors import (
    LazyTensor,
    list_tensors,
    select_rows,
    strip_wrappers,
    transpose_matrix,
)

_IGNORED_KEY = re.compile(
    # Masks and frequencies that older checkpoints saved, and that models now compute.
    r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq|position_ids)$"
    # A quantized model's scales for its activations and its cache.
    r"|[._](input|output|activation|q|k|v|kv|prob)_(global_)?(scale(_ub)?|zero_point)$"
)


class LazyStateDict:
    """Stored tensors after dequantization, key conversion and adapter merging.

    `tensors` has the keys of the model's `state_dict`. Each tied name holds the values that it
    would get if it were untied, which may differ between the names. `unused` has the other keys,
    and `stored` has all keys after dequantization.
    """

    def __init__(
        self, model: PreTrainedModel, paths: list[Path], decoder: WeightDecoder | None
    ) -> None:
        self._model, self._conversion = model, KeyConversion(model)
        stored = strip_wrappers(list_tensors(paths))
        self.stored = decoder.decode_tensors(stored) if decoder else stored
        self._decoded_keys = [key for key, t in self.stored.items() if t is not stored.get(key)]
        for key in self._decoded_keys if decoder and decoder.transposes_conv1d else ():
            module = self._find_module(self._conversion.map_key(key)[0].rpartition(".")[0])
            if isinstance(module, Conv1D):
                self.stored[key] = transpose_matrix(self.stored[key])
        self.adapted_names: set[str] = set()
        self._convert_tensors()

    def merge_adapter(self, adapter: Adapter, get_full_name: Callable[[str], str]) -> None:
        """Merge `adapter`, whose keys follow the model class and release it was trained with."""

        def find_module(path: str) -> nn.Module | None:
            renamed = self._conversion.map_key(f"{path}.weight")[0].removesuffix(".weight")
            modules = map(self._find_module, (path, get_full_name(path), renamed))
            return next((module for module in modules if module is not None), None)

        adapter.resolve_parameters(find_module)
        self.stored |= adapter.get_head_tensors()
        self._convert_tensors()
        head = self._model.get_output_embeddings()
        for key in adapter.names if head is not None else ():
            module = find_module(key.removesuffix(".weight"))
            if isinstance(module, nn.Embedding) and module.weight is head.weight:
                [head_path, *_] = (n for n, other in self._model.named_modules() if other is head)
                adapter.tie_token_rows(key, f"{head_path}.weight")
        targets = {}
        for key in adapter.names:
            renamed, pattern = self._conversion.map_key(key)
            candidates = (key, get_full_name(key), "" if pattern else renamed)
            if target := next((name for name in candidates if name in self.tensors), None):
                targets[key] = target
            elif pattern and key in self.stored:  # such as one expert, before they were fused
                self.stored[key] = adapter.merge_tensor(key, self.stored[key])
            else:
                raise MenobitError(f"The adapter changes {key}, which its base model lacks.")
        self._convert_tensors()
        for key, target in targets.items():
            module = self._model.get_submodule(target.rpartition(".")[0])
            is_transposed = isinstance(module, nn.Embedding | Conv1D)
            self.tensors[target] = adapter.merge_tensor(key, self.tensors[target], is_transposed)
            self.adapted_names.add(target)

    def find_decoded_names(self) -> set[str]:
        """Return the names in `tensors` that are stored quantized."""
        decoded = {key: self.stored[key] for key in self._decoded_keys}
        return {*self._conversion.convert_tensors(decoded)[0]}

    def are_different(self, name: str, other: str) -> bool:
        return name in self.tensors and not self.tensors[name].equals(self.tensors[other])

    def find_unexpected_keys(self, prefix: str) -> list[str]:
        """Return the unused keys that map under `prefix`, except those transformers ignores."""
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        return [
            key
            for key in self.unused
            if (name := self._conversion.map_key(key)[0]).startswith(prefix)
            and not any(re.search(pattern, name) for pattern in ignored)
        ]

    def _find_module(self, path: str) -> nn.Module | None:
        with suppress(AttributeError):
            return self._model.get_submodule(path)
        return None

    def _convert_tensors(self) -> None:
        self.tensors, unused = self._conversion.convert_tensors(self.stored)
        self.unused = {k: self.stored[k] for k in sorted(unused) if not _IGNORED_KEY.search(k)}
        state = self._model.state_dict(keep_vars=True)
        tied = {state[name]: tensor for name, tensor in self.tensors.items() if name in state}
        for name, tensor in state.items():
            if tensor in tied:
                self.tensors.setdefault(name, tied[tensor])
        self._initialize_missing_buffers()

    def _initialize_missing_buffers(self) -> None:
        """Initialize buffers that no module saved under their name, as transformers does."""
        saved = {name.rpartition(".")[2] for name in self.tensors}
        for name, buffer in list(self._model.named_buffers()):
            owner, _, attribute = name.rpartition(".")
            is_missing = name in self._conversion.state_dict and attribute not in saved
            if is_missing and buffer.is_floating_point():
                module = copy.deepcopy(self._model.get_submodule(owner))
                setattr(module, attribute, torch.full(buffer.shape, torch.nan))
                self._model._init_weights(module)
                if not (values := module.get_buffer(attribute)).isnan().any():
                    read = partial(select_rows, values)
                    self.tensors[name] = LazyTensor(name, (*values.shape,), values.dtype, read)
