"""Tensors in safetensors files or pickles, on disk or on the hub, read one at a time."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import parse_safetensors_file_metadata
from torch import Tensor

from menobit.algorithms.method import check_finite
from menobit.errors import MenobitError
from menobit.models.loading.files import WEIGHTS_FILE, ModelFiles
from menobit.models.loading.pickles import read_pickle_entries
from menobit.models.loading.safetensors_header import read_header
from menobit.models.loading.weight_files import SAFETENSORS

type Shape = tuple[int, ...]
type RowIndex = slice | Tensor
ALL_ROWS = slice(None)
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip
_COMPARISON_CHUNK_ROWS = 1024
# torch.compile, FSDP and activation checkpointing insert these at any depth.
_INNER_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
# DistributedDataParallel and DeepSpeed; Lightning; a peft model, saved whole after its merge.
_OUTER_WRAPPERS = ("module.", "_forward_module.", "base_model.model.")


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose rows are read or computed on demand."""

    label: str  # for error messages
    shape: Shape
    dtype: torch.dtype
    _read: Callable[[RowIndex], Tensor]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read_rows(self, rows: RowIndex = ALL_ROWS) -> Tensor:
        """Index the first axis. The result may be a view of a file, which is unmapped with it."""
        return self._read(rows)

    def check_float(self) -> None:
        """Reject integer and 8-bit dtypes: they hold codes, which need their scales."""
        if not self.dtype.is_floating_point or self.dtype.itemsize < 2:
            raise create_quantized_error(f"{self.label} is stored as {self.dtype}, so the model")

    def check_shape(self, shape: Shape) -> None:
        if self.shape != shape:
            raise MenobitError(f"{self.label} has shape {self.shape}; config.json implies {shape}.")

    def equals(self, other: LazyTensor) -> bool:
        if self is other or self.shape != other.shape:
            return self is other
        step = _COMPARISON_CHUNK_ROWS
        chunks = [slice(i, i + step) for i in range(0, self.shape[0], step)] if self.shape else []
        return all(
            torch.equal(self.read_rows(rows).float(), other.read_rows(rows).float())
            for rows in chunks or [ALL_ROWS]
        )


def create_quantized_error(subject: str, method: str = "") -> MenobitError:
    return MenobitError(
        f"{subject} is already quantized{method and f' ({method})'}. Only bitsandbytes, FP8, "
        "MXFP4, GPTQ, AWQ, AutoRound and compressed-tensors are decoded, in their usual layouts "
        "and with their quantization_config. Start from its 16- or 32-bit original."
    )


def check_values(values: Tensor, name: str, is_buffer: bool) -> None:
    """Reject NaN and infinity. A buffer may be a mask or a limit, so it may be infinite."""
    if values.is_floating_point() and values.numel():
        check_finite(values.clamp(-1, 1) if is_buffer else values, name)


def select_rows(values: Tensor, rows: RowIndex) -> Tensor:
    """Return `values[rows]`. `ALL_ROWS` also accepts a scalar, which cannot be sliced."""
    return values if rows is ALL_ROWS else values[rows]


def transpose_matrix(matrix: LazyTensor) -> LazyTensor:
    shape = matrix.shape[::-1]
    return LazyTensor(matrix.label, shape, matrix.dtype, lambda rows: matrix.read_rows().T[rows])


def list_tensors(paths: list[Path]) -> dict[str, LazyTensor]:
    """Return the files' tensors by key. Only headers are read, unless a key is duplicated."""
    tensors: dict[str, LazyTensor] = {}
    for path in paths:
        iterate = _iterate_pickle if path.suffix == ".bin" else _iterate_safetensors
        for key, tensor in iterate(path):
            if not tensors.setdefault(key, tensor).equals(tensor):
                raise MenobitError(f"{tensors[key].label} differs from its copy in {path.name}.")
    return tensors


def strip_wrappers[T](stored: Mapping[str, T]) -> dict[str, T]:
    """Remove from each key the names of the training wrappers that the model was saved in."""
    keys = {key: _INNER_WRAPPER.sub("", key) for key in stored}
    for prefix in _OUTER_WRAPPERS:
        if all(name.startswith(prefix) for name in keys.values()):
            keys = {key: name.removeprefix(prefix) for key, name in keys.items()}
    first_keys: dict[str, str] = {}
    for key, name in keys.items():
        if first_keys.setdefault(name, key) != key:
            raise MenobitError(f"{name} is stored twice, as {first_keys[name]} and as {key}.")
    return {name: stored[key] for key, name in keys.items()}


def _iterate_safetensors(path: Path) -> Iterator[tuple[str, LazyTensor]]:
    for key, entry in read_header(path)[0].items():
        label = f"{key} in {path.name}"
        if entry.dtype not in DTYPES:
            raise create_quantized_error(f"{label} is stored as {entry.dtype}, so the model")
        template = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta")
        yield key, _create_mapped_tensor(label, path, template, entry.start, entry.nbytes)


def _iterate_pickle(path: Path) -> Iterator[tuple[str, LazyTensor]]:
    for key, entry in read_pickle_entries(path).items():
        yield key, _create_mapped_tensor(f"{key} in {path.name}", path, *entry)


def _create_mapped_tensor(
    label: str, path: Path, template: Tensor, start: int, nbytes: int
) -> LazyTensor:
    read = partial(_map_rows, path, template, start, nbytes)
    return LazyTensor(label, (*template.shape,), template.dtype, read)


def _map_rows(path: Path, template: Tensor, start: int, nbytes: int, rows: RowIndex) -> Tensor:
    """Map only this tensor, since the OS refuses a private mapping larger than its memory."""
    if not nbytes:
        return select_rows(torch.empty(template.shape, dtype=template.dtype), rows)
    if path.stat().st_size < start + nbytes:  # numpy would try to extend it
        raise MenobitError(f"{path} was truncated while it was in use.")
    mapped = torch.from_numpy(np.memmap(path, np.uint8, "c", start, nbytes)).view(template.dtype)
    return select_rows(mapped.as_strided(template.shape, template.stride()), rows)


def preview_tensors(
    files: ModelFiles, is_selected: Callable[[str], object]
) -> dict[str, LazyTensor]:
    """Return the tensors whose keys are selected. Reading one's values downloads the weights."""
    tensors: dict[str, LazyTensor] = {}
    if files.is_downloaded:
        tensors = list_tensors(files.fetch_weights())
    elif files.layout is not SAFETENSORS:  # a pickle has no header that the hub serves
        return {}
    elif files.get_weight_names() != [WEIGHTS_FILE]:
        weight_map = strip_wrappers(SAFETENSORS.read_weight_map(files.directory))
        for name in sorted({name for key, name in weight_map.items() if is_selected(key)}):
            path = files.directory / name
            tensors |= list_tensors([path]) if path.is_file() else _fetch_header(files, name)
    elif WEIGHTS_FILE in files.list_files():
        tensors = _fetch_header(files, WEIGHTS_FILE)
    return {key: t for key, t in sorted(strip_wrappers(tensors).items()) if is_selected(key)}


def _fetch_header(files: ModelFiles, name: str) -> dict[str, LazyTensor]:
    def fetch_rows(key: str, rows: RowIndex) -> Tensor:
        return list_tensors(files.fetch_weights())[key].read_rows(rows)

    try:
        header = parse_safetensors_file_metadata(files.name, name, revision=files.directory.name)
        return {
            key: LazyTensor(key, (*info.shape,), DTYPES[info.dtype], partial(fetch_rows, key))
            for key, info in header.tensors.items()
        }
    except Exception as error:  # The client also lets its HTTP library's errors through.
        raise MenobitError(f"The hub did not provide {name} of {files.name}: {error}") from error
