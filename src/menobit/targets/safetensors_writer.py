"""A streaming safetensors writer whose output size is a sum over the tensors.

The library's writer needs every tensor in memory, and its header size depends on their offsets.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, Protocol

import torch
from torch import Tensor

from menobit.infra.offload import view_as_bytes
from menobit.models.loading.files import INDEX_FILE, WEIGHTS_FILE
from menobit.models.loading.lazy_tensors import DTYPES
from menobit.sizes import ceil_div

type Tensors = dict[str, Tensor]  # by key
type Specs = Tensors  # meta tensors, which give the shape and dtype of each key
type MetadataGetter = Callable[[], Mapping[str, str]]

get_default_metadata: MetadataGetter = {"format": "pt"}.copy
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Loaders memory-map a whole shard, which the OS refuses if it exceeds the physical memory.
_MAX_SHARD_PARAMETERS = 8_000_000_000
_MAX_OFFSET = 10**13 - 1  # the header reserves this many digits for each offset
_ALIGNMENT = 8


class TensorWriter(Protocol):
    def __call__(self, key: str, tensor: Tensor, index: int | None = None) -> None:
        """Write the tensor `key` or, given `index`, only that slice of its first axis."""


def create_spec(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def get_added_bytes(specs: Specs) -> int:
    """Return the bytes that `specs` add to a shard, including their header entries."""
    entries = ({key: _create_entry(spec, _MAX_OFFSET)} for key, spec in specs.items())
    return sum(map(_get_reserved_bytes, entries)) + sum(spec.nbytes for spec in specs.values())


def get_empty_shard_bytes(metadata: Mapping[str, str]) -> int:
    return 8 + _get_reserved_bytes({"__metadata__": metadata})


def get_shard_count(parameter_count: int) -> int:
    return ceil_div(parameter_count, _MAX_SHARD_PARAMETERS)


@contextmanager
def open_shards(
    directory: Path, specs: Specs, shard_count: int, get_metadata: MetadataGetter
) -> Iterator[TensorWriter]:
    """Yield a function that must receive each tensor of `specs`, or each slice, once in any thread.

    The metadata may change while the tensors are written, but its encoded length must not.
    """
    names = [f"model-{i + 1:05}-of-{shard_count:05}.safetensors" for i in range(shard_count)]
    weight_map = _assign_shards(specs, names if shard_count > 1 else [WEIGHTS_FILE])
    if shard_count > 1:
        total_bytes = sum(spec.nbytes for spec in specs.values())
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (directory / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
    with ExitStack() as stack:
        writers = {}
        for name in dict.fromkeys(weight_map.values()):
            shard = {key: spec for key, spec in specs.items() if weight_map[key] == name}
            writers[name] = stack.enter_context(_open_shard(directory / name, shard, get_metadata))
        yield lambda key, tensor, index=None: writers[weight_map[key]](key, tensor, index)


def _assign_shards(specs: Specs, names: list[str]) -> dict[str, str]:
    """Map each key to a file name. The shards have similar sizes, and none is empty."""
    total_bytes, offset, shard, weight_map = sum(t.nbytes for t in specs.values()), 0, -1, {}
    for index, (key, spec) in enumerate(specs.items()):
        shard_by_size = min(offset * len(names) // (total_bytes + 1), shard + 1)
        shard = max(shard_by_size, shard, len(names) - len(specs) + index)
        weight_map[key], offset = names[shard], offset + spec.nbytes
    return weight_map


@contextmanager
def _open_shard(path: Path, specs: Specs, get_metadata: MetadataGetter) -> Iterator[TensorWriter]:
    offsets, data_bytes = {}, 0
    for key in sorted(specs, key=lambda key: -specs[key].itemsize):  # aligns every tensor
        offsets[key], data_bytes = data_bytes, data_bytes + specs[key].nbytes
    entries = {key: _create_entry(specs[key], offset) for key, offset in offsets.items()}
    header_bytes = get_empty_shard_bytes(get_metadata()) + get_added_bytes(specs) - data_bytes - 8
    lock, written_slices = Lock(), defaultdict[str, set[int]](set)
    with path.open("wb") as file:

        def write_tensor(key: str, tensor: Tensor, index: int | None = None) -> None:
            spec = specs[key] if index is None else specs[key][index]
            if (tensor.dtype, tensor.shape) != (spec.dtype, spec.shape):
                raise ValueError(f"{key} must be {spec.dtype} {spec.shape}.")
            data = view_as_bytes(tensor)
            with lock:
                file.seek(8 + header_bytes + offsets[key] + (index or 0) * spec.nbytes)
                file.write(data)
                if index is not None:
                    written_slices[key].add(index)
                if index is None or len(written_slices[key]) == len(specs[key]):
                    del offsets[key]

        yield write_tensor
        if offsets:
            raise ValueError(f"These tensors were never written: {', '.join(offsets)}")
        header = _encode_json({"__metadata__": get_metadata()} | entries)
        file.seek(0)
        file.write(header_bytes.to_bytes(8, "little") + header.ljust(header_bytes))


def _create_entry(spec: Tensor, offset: int) -> dict[str, Any]:
    offsets = [offset, min(offset + spec.nbytes, _MAX_OFFSET)]
    return {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": offsets}


def _get_reserved_bytes(entry: Mapping[str, Any]) -> int:
    return _ALIGNMENT * ceil_div(len(_encode_json(entry)), _ALIGNMENT)


def _encode_json(entries: Mapping[str, Any]) -> bytes:
    return json.dumps(entries, separators=(",", ":")).encode()
