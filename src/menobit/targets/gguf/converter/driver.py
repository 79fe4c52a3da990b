"""The subprocess that runs llama.cpp's converter on the request in a directory.

It is a separate process because the converter needs its own copy of the `gguf` package, and keeps
state in its classes. The response is a `Response`, or an error message.
"""

import pickle
import sys
import traceback
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from transformers import AutoTokenizer, dynamic_module_utils

from menobit.targets.gguf.converter.expression import Constant, Leaf
from menobit.targets.gguf.converter.messages import (
    HEADER_FILE,
    REQUEST_FILE,
    RESPONSE_FILE,
    ConvertedTensor,
    Request,
    Response,
)
from menobit.targets.gguf.converter.tracing import TracedArray, TracedTensor, trace_expression


class _Driver:
    def __init__(self, request: Request, header_path: Path) -> None:
        sys.path[:0] = str(request.checkout / "gguf-py"), str(request.checkout)
        self._request, self._header_path = request, header_path
        self._vocabulary_error, self._is_tokenizer_recognized = "", False
        self._metadata_leaves = set[str]()
        self._converter = import_module("conversion")
        base_class = self._converter.ModelBase
        base_class.load_hparams = staticmethod(partial(self._load_hparams, base_class.load_hparams))
        base_class.index_tensors = lambda model, *_, **__: self._index_tensors(model)
        base_class.write = lambda model: self._trace_model(model)
        TracedTensor.read_values = self._read_values

    def convert_model(self) -> Response:
        request, converter = self._request, self._converter
        hparams = converter.ModelBase.load_hparams(request.model_directory, False)
        model_type = converter.ModelType["MMPROJ" if request.is_projector else "TEXT"]
        architecture = converter.get_model_architecture(hparams, model_type)
        model_class = converter.get_model_class(architecture, mmproj=request.is_projector)
        if model_class.supports_mtp_export and not request.has_mtp:
            model_class.no_mtp = True
        file_type = import_module("gguf").LlamaFileType.MOSTLY_F16
        arguments = request.model_directory, file_type, self._header_path
        model_class(*arguments, eager=True, hparams=hparams).write()
        return self._response

    def _trace_model(self, model: Any) -> None:
        """Replace `ModelBase.write`, which a class may delegate to another."""
        if not self._request.is_projector:
            model.set_vocab = partial(self._set_vocabulary, model, model.set_vocab)
            model.get_vocab_base_pre = partial(self._get_pre_tokenizer, model.get_vocab_base_pre)
        model.prepare_tensors()
        model.prepare_metadata(vocab_only=False)
        writer, tensors = model.gguf_writer, {}
        for name, info in writer.tensors[0].items():
            if isinstance(data := info.tensor, TracedArray):
                tensors[name] = ConvertedTensor(data.expression, int(info.dtype))
            else:
                values = np.asarray(data).reshape(info.shape)
                tensors[name] = ConvertedTensor(Constant(values.shape, values), int(info.dtype))
        writer.tensors = [{}]
        writer.write_header_to_file(self._header_path)
        writer.write_kv_data_to_file()
        writer.close()
        self._response = Response(
            tensors=tensors,
            metadata_leaves=self._metadata_leaves,
            vocabulary_error=self._vocabulary_error,
            is_tokenizer_recognized=self._is_tokenizer_recognized,
        )

    def _load_hparams(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        hparams = _merge(deepcopy(self._request.default_hparams), load(*args, **kwargs))
        for name, value in deepcopy(self._request.hparam_overrides).items():
            (settings := hparams.get("text_config") or hparams)[name] = value
            if value is ...:
                del settings[name]
        return hparams

    def _read_values(self, name: str) -> torch.Tensor:
        self._metadata_leaves.add(name)
        nodes = (node for x in self._request.tensors.values() for node in x.iterate_nodes())
        shape = next(node.shape for node in nodes if isinstance(node, Leaf) and node.name == name)
        return self._request.leaf_values.get(name, torch.ones(shape))

    def _index_tensors(self, model: Any) -> dict[str, Callable[[], torch.Tensor]]:
        items = ((key, partial(trace_expression, x)) for key, x in self._request.tensors.items())
        return dict(filter(None, map(model.filter_tensors, items)))

    def _set_vocabulary(self, model: Any, set_vocab: Callable[[], None]) -> None:
        """On failure, drop the tokenizer's keys, so that menobit can supply its own."""
        try:
            set_vocab()
        except Exception as error:  # It asserts on any tokenizer but the family's own.
            self._vocabulary_error = _describe_error(error)
            entries = model.gguf_writer.kv_data[0]
            for key in [key for key in entries if key.startswith("tokenizer.")]:
                del entries[key]

    def _get_pre_tokenizer(self, get_name: Callable[[Any], str], tokenizer: Any) -> str:
        name = "default" if self._request.is_wordpiece else get_name(tokenizer)
        self._is_tokenizer_recognized = True
        return name


def _merge(defaults: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Add `defaults` to `settings`, and to each nested config."""
    merged = defaults | settings
    for key, value in defaults.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(merged[key], dict):
            merged[key] = _merge(value, merged[key])
    return merged


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".removesuffix(": ")


def _disable_remote_code() -> None:
    """The converter passes `trust_remote_code=True` for some families."""

    def refuse_import(*_: object, **__: object) -> NoReturn:
        raise PermissionError("the model's own code needs --trust-remote-code")

    dynamic_module_utils.get_cached_module_file = refuse_import
    dynamic_module_utils.get_class_in_module = refuse_import


def main(directory: Path) -> None:
    request: Request = pickle.loads((directory / REQUEST_FILE).read_bytes())
    load_tokenizer, trust = AutoTokenizer.from_pretrained, request.trust_remote_code
    AutoTokenizer.from_pretrained = lambda *args, **kwargs: load_tokenizer(
        *args, **kwargs | {"trust_remote_code": trust}
    )
    if not trust:
        _disable_remote_code()
    try:
        response: Response | str = _Driver(request, directory / HEADER_FILE).convert_model()
    except Exception as error:  # The converter raises anything for a model that it cannot convert.
        traceback.print_exc()
        response = _describe_error(error)
    (directory / RESPONSE_FILE).write_bytes(pickle.dumps(response))
