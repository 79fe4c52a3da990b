"""Locating the tensors of a `torch.save` file, without reading their data or running its code.

Only torch's `weights_only` unpickler is used, which calls nothing but tensor constructors.
"""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._weights_only_unpickler import Unpickler

from menobit.errors import MenobitError

_LENGTH_BYTES = 8  # before each storage of a legacy file
_REFUSED_GLOBAL = re.compile(r"GLOBAL ([\w.]+)")


class PickleEntry(NamedTuple):
    template: Tensor  # on the meta device, with the stored dtype, shape and strides
    start: int  # the byte offset of the first element
    nbytes: int  # up to the last element


def read_pickle_entries(path: Path) -> dict[str, PickleEntry]:
    """Return the entries by key. Values other than tensors, such as extra state, are skipped."""
    try:
        state = _load_archive(path) if zipfile.is_zipfile(path) else _load_legacy(path)
        if not isinstance(state, Mapping):
            raise TypeError(f"it holds a {type(state).__name__}, not a state dict")
        entries = {str(k): _locate_tensor(t) for k, t in state.items() if isinstance(t, Tensor)}
        if not entries:
            raise ValueError(f"its keys {[*state][:4]} hold no tensors")
        if max(entry.start + entry.nbytes for entry in entries.values()) > path.stat().st_size:
            raise EOFError("its data is incomplete")
    except Exception as error:  # Unpickling a damaged file can raise almost anything.
        is_refusal = isinstance(error, pickle.UnpicklingError)
        if is_refusal and (match := _REFUSED_GLOBAL.search(str(error))):
            raise MenobitError(
                f"{path} is a pickle that would run code ({match[1]}), and none of it was run. "
                "Only pickled tensors are read. If you trust the file, load it yourself and save "
                "its state dict as safetensors."
            ) from error
        reason = " ".join(str(error).rpartition("WeightsUnpickler error:")[2].split())[:200]
        raise MenobitError(
            f"{path} is truncated, damaged or not pickled weights: {reason}"
        ) from error
    return entries


def _locate_tensor(tensor: Tensor) -> PickleEntry:
    if not tensor.numel():
        return PickleEntry(tensor, 0, 0)
    storage: Any = tensor.untyped_storage()
    last_index = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = storage._checkpoint_offset + tensor.storage_offset() * tensor.element_size()
    return PickleEntry(tensor, start, (last_index + 1) * tensor.element_size())


def _load_archive(path: Path) -> Any:
    """On the meta device, torch records each storage's offset in the file."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if "/data/" in member.filename and member.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"its member {member.filename} is compressed")
            if member.filename.endswith("/byteorder") and archive.read(member) != b"little":
                raise ValueError("it is big-endian")
    return torch.load(path, map_location="meta", weights_only=True)


def _load_legacy(path: Path) -> Any:
    """Read the format before torch 1.6, which `torch.load` can only read whole.

    It is five pickles, of which the last lists the storages in the order in which they follow.
    """
    storages: dict[str, Any] = {}
    sizes: dict[str, int] = {}

    def create_storage(identifier: tuple[Any, ...]) -> torch.TypedStorage:
        _, storage_type, key, _, element_count, view = identifier
        if view is not None:
            raise ValueError("it has storage views, which torch 0.4 removed")
        size = sizes.setdefault(key, element_count * storage_type.dtype.itemsize)
        storage = storages.setdefault(key, torch.UntypedStorage(size, device="meta"))
        return torch.TypedStorage(wrap_storage=storage, dtype=storage_type.dtype, _internal=True)

    with path.open("rb") as file:

        def load_next() -> Any:
            unpickler: Any = Unpickler(file, encoding="utf-8")
            unpickler.persistent_load = create_storage
            return unpickler.load()

        if load_next() != torch.serialization.MAGIC_NUMBER:
            raise ValueError("it does not start as a torch.save file does")
        _protocol, _system, state, keys = (load_next() for _ in range(4))
        offset = file.tell()
    for key in keys:
        storages[key]._checkpoint_offset = offset + _LENGTH_BYTES
        offset += _LENGTH_BYTES + sizes[key]
    return state
