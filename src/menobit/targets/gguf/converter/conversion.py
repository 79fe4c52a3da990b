"""Starts the `driver` subprocess for a model. It reads no weights."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType, Keys

from menobit.errors import MenobitError
from menobit.inspection.gguf import GgufFile
from menobit.models.loading.files import compute_fingerprint
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.converter import checkpoint_view
from menobit.targets.gguf.converter.checkout import locate_checkout
from menobit.targets.gguf.converter.expression import Expression, Leaf, View
from menobit.targets.gguf.converter.hparams import get_hparam_overrides
from menobit.targets.gguf.converter.messages import (
    HEADER_FILE,
    REQUEST_FILE,
    RESPONSE_FILE,
    Request,
    Response,
)
from menobit.targets.gguf.converter.tasks import is_wordpiece
from menobit.targets.gguf.header import Descriptors, Entries

_logger = logging.getLogger(__name__)
_KEPT_GENERAL_KEYS = (
    Keys.General.ARCHITECTURE,
    Keys.General.TYPE,
    Keys.General.FILE_TYPE,
    Keys.General.QUANTIZATION_VERSION,
)
# llama.cpp does not load these without `output.weight`, so a tied head is stored twice.
_UNTIED_HEAD_MODEL_TYPES = """apertus dots1 exaone_moe flint gpt_neox gpt_oss hy_v4 kolibri1 mellum
    mimo_v2_flash minimax_m2 nemotron olmo2 olmo3 olmoe phi qwen2_moe stablelm"""
# Garbage collection during the imports, and the interpreter's teardown, would each take a second.
_DRIVER_PROGRAM = f"""import gc, os, pathlib, sys
gc.disable()
from {__package__}.driver import main
main(pathlib.Path(sys.argv[1]))
os._exit(0)"""
_CACHE_SIZE = 4  # the plans for several sizes share a model's and its projector's conversion


class ConversionError(MenobitError):
    """The converter does not support the model."""


@dataclass(frozen=True)
class Conversion:
    header: GgufFile  # the metadata, without tensors
    expressions: dict[str, Expression]  # by GGUF name
    types: dict[str, GGMLQuantizationType]  # in the F16 file
    metadata_leaves: frozenset[str]
    vocabulary_error: str
    is_tokenizer_recognized: bool

    @property
    def descriptors(self) -> Descriptors:
        """The tensors of the F16 file."""
        return {name: (x.shape, self.types[name]) for name, x in self.expressions.items()}

    @property
    def entries(self) -> Entries:
        """The metadata without what the converter infers from a directory's name and card."""
        entries = self.header.raw_entries.items()
        return {k: v for k, v in entries if not k.startswith("general.") or k in _KEPT_GENERAL_KEYS}


_conversions: dict[object, Conversion] = {}


def convert_model(
    source: PretrainedModelReader,
    llama_cpp: Path | None,
    is_projector: bool = False,
    metadata_leaves: frozenset[str] = frozenset(),
) -> Conversion:
    """Return what the converter would write with `--outtype f16`, or also `--mmproj`.

    Only `metadata_leaves` are read. If an earlier result has any, its metadata holds placeholders.
    """
    checkout = locate_checkout(llama_cpp)
    paths = source.files if metadata_leaves or not source.hub_name else source.list_metadata_paths()
    inputs = compute_fingerprint([*paths, *sorted(checkout.glob("conversion/*.py"))])
    options = checkout, is_projector, metadata_leaves
    key = source.directory, inputs, source.head, source.trust_remote_code, options
    if key not in _conversions:
        with tempfile.TemporaryDirectory(prefix="menobit-") as directory:
            _conversions[key] = _run_driver(source, Path(directory), *options)
        if len(_conversions) > _CACHE_SIZE:
            del _conversions[next(iter(_conversions))]
    return _conversions[key]


def _run_driver(
    source: PretrainedModelReader,
    directory: Path,
    checkout: Path,
    is_projector: bool,
    metadata_leaves: frozenset[str],
) -> Conversion:
    command = [sys.executable, "-P", "-c", _DRIVER_PROGRAM, str(directory)]
    # The parent's import path may have been changed since it started.
    import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)  # noqa: PTH100
    environment = os.environ | {"PYTHONPATH": import_path, "HF_HUB_OFFLINE": "1"}
    has_mtp = bool(source.get_mtp_tensors())
    try:
        tensors = checkpoint_view.list_checkpoint_tensors(source)
    except (RuntimeError, ValueError) as error:
        raise _create_error(
            source, is_projector, f"its tensors have no saved form: {error}"
        ) from error
    request = Request(
        checkout=checkout,
        model_directory=directory / "model",
        default_hparams=checkpoint_view.write_model_directory(source, directory / "model"),
        hparam_overrides=get_hparam_overrides(source.config, has_mtp),
        leaf_values={name: source.read_tensor(name) for name in metadata_leaves},
        tensors=tensors,
        is_projector=is_projector,
        has_mtp=has_mtp,
        is_wordpiece=is_wordpiece(source.tokenizer),
        trust_remote_code=source.trust_remote_code,
    )
    (directory / REQUEST_FILE).write_bytes(pickle.dumps(request))
    process = subprocess.run(command, env=environment, input=b"", capture_output=True, check=False)
    log = process.stderr.decode(errors="replace")
    _logger.debug("llama.cpp's converter: %s", log)
    if not (directory / RESPONSE_FILE).is_file():
        raise MenobitError(f"llama.cpp's converter exited with {process.returncode}: {log[-500:]}")
    response: Response | str = pickle.loads((directory / RESPONSE_FILE).read_bytes())
    if isinstance(response, str):
        raise _create_error(source, is_projector, response.replace(str(directory), ""))
    is_tied = source.head == source.embedding and not is_projector
    if is_tied and source.config.model_type in _UNTIED_HEAD_MODEL_TYPES.split():
        response.tensors.setdefault("output.weight", response.tensors["token_embd.weight"])
    converted = response.tensors.items()
    return Conversion(
        GgufFile(directory / HEADER_FILE),
        {name: _restore_rows(source, tensor.expression) for name, tensor in converted},
        {name: GGMLQuantizationType(tensor.type_id) for name, tensor in converted},
        frozenset(response.metadata_leaves),
        response.vocabulary_error.replace(str(directory), ""),
        response.is_tokenizer_recognized,
    )


def _create_error(source: PretrainedModelReader, is_projector: bool, reason: str) -> MenobitError:
    model_type = (source.multimodal or source).config.model_type
    subject = "the projector of a model" if is_projector else "a model"
    return ConversionError(
        f"llama.cpp's converter fails on {subject} of type {model_type!r} ({reason}). "
        "A newer checkout of llama.cpp, given as --llama-cpp, may support it."
    )


def _restore_rows(source: PretrainedModelReader, expression: Expression) -> Expression:
    """Some converters cut the embedding to the tokenizer's size, but not its other tables."""
    match expression:
        case View(base=Leaf(name=source.embedding | source.head) as table, offset=0):
            is_prefix = expression.is_contiguous and expression.shape[1:] == table.shape[1:]
            return table if is_prefix else expression
    return expression
