"""The tensors that flow into and out of each block, inferred from the model's own forward pass.

Every tensor that depends on the tokens is concatenated into one state, `[sequences, tokens,
width]`. Usually that is just the residual stream. Some models add further streams, token ids, or
keys that later blocks share. A block's other arguments depend only on the batch's shape.
"""

import math
from collections import UserDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_map

HIDDEN_SLOT = "hidden"

type BlockCalls = dict[str, tuple[FlatTree, FlatTree]]  # arguments and outputs, in execution order


class TracingError(Exception):
    """The reason why a model cannot be run block by block."""


class FlatTree(NamedTuple):
    """A pytree of tuples and dictionaries, flattened to its leaves by path."""

    leaves: dict[str, Any]
    spec: TreeSpec

    @classmethod
    def from_nested(cls, nested: Any) -> FlatTree:
        plain = tree_map(lambda leaf: dict(leaf) if isinstance(leaf, UserDict) else leaf, nested)
        leaves, spec = tree_flatten_with_path(plain)
        return cls({keystr(path): leaf for path, leaf in leaves}, spec)

    @classmethod
    def from_outputs(cls, returned: Any, kwargs: dict[str, Any]) -> FlatTree:
        """Flatten a block's return value, with the dict arguments that it may have mutated."""
        dicts = {key: v for key, v in kwargs.items() if isinstance(v, dict | UserDict)}
        return cls.from_nested((returned, dicts))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    def without_values(self) -> FlatTree:
        return FlatTree(dict.fromkeys(self.leaves), self.spec)

    def unflatten(self, values: dict[str, Any]) -> Any:
        return self.spec.unflatten([values.get(path) for path in self.leaves])


@dataclass(frozen=True)
class StateSlot:
    """The layout of one tensor within the state."""

    axes: tuple[int, int]  # the tensor's sequence and token axes
    feature_shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def from_tensor(cls, example: Tensor, sequence_count: int, token_count: int) -> StateSlot:
        shape = list(example.shape)
        if sequence_count not in shape or token_count not in shape:
            raise TracingError("a tensor between its blocks does not have one row for each token")
        axes = shape.index(sequence_count), shape.index(token_count)
        return cls(axes, tuple(example.movedim(axes, (0, 1)).shape[2:]), example.dtype)

    @property
    def width(self) -> int:
        return math.prod(self.feature_shape)

    def flatten(self, values: Tensor) -> Tensor:
        values = values.movedim(self.axes, (0, 1))
        return values.reshape(*values.shape[:2], self.width).float()

    def unflatten(self, flat: Tensor) -> Tensor:
        """Return a copy, since some blocks add to their input in place."""
        values = flat.reshape(*flat.shape[:2], *self.feature_shape).movedim((0, 1), self.axes)
        return values.to(self.dtype, copy=True, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class BlockSignature:
    """How one block is called. The trees hold only structure, without values."""

    arguments: FlatTree
    outputs: FlatTree
    reads: dict[str, str]  # from an argument's path to its slot
    writes: dict[str, str]  # from an output's path to its slot


@dataclass(frozen=True)
class BlockDataflow:
    signatures: dict[str, BlockSignature]  # omits the blocks that do not run on text
    slots: dict[str, StateSlot]
    # For each slot that is set before any block runs, the block and argument path that receive it.
    initial_slots: dict[str, tuple[str, str]]

    @property
    def width(self) -> int:
        return sum(slot.width for slot in self.slots.values())

    def pack_state(self, values: dict[str, Tensor]) -> Tensor:
        """Concatenate `values` by slot name. Slots that no block has written yet hold zeros."""
        flat = {n: slot.flatten(values[n]) for n, slot in self.slots.items() if n in values}
        hidden = flat[HIDDEN_SLOT]
        if len(self.slots) == 1:
            return hidden
        for name in self.slots.keys() - flat.keys():
            flat[name] = hidden.new_zeros(*hidden.shape[:2], self.slots[name].width)
        return torch.cat([flat[name] for name in self.slots], dim=-1)

    def unpack_state(self, state: Tensor) -> dict[str, Tensor]:
        parts = state.split([slot.width for slot in self.slots.values()], dim=-1)
        return {n: self.slots[n].unflatten(part) for n, part in zip(self.slots, parts, strict=True)}


def infer_dataflow(
    calls: BlockCalls, ids_shape: Any, stubbed: dict[str, FlatTree], other: dict[str, FlatTree]
) -> BlockDataflow:
    """Infer the dataflow from the `calls` of one forward pass.

    `stubbed` and `other` are the blocks' arguments in passes where each block returns its input:
    on the same tokens, and on other tokens.
    """
    slots: dict[str, StateSlot] = {}
    initial_slots: dict[str, tuple[str, str]] = {}
    slot_names: dict[Any, str] = {}  # by each tensor's view key
    signatures = {}
    for block, (arguments, outputs) in calls.items():
        reads = {}
        for index, (path, tensor) in enumerate(arguments.tensors.items()):
            if (key := _get_view_key(tensor)) not in slot_names:
                if not _is_equal(tensor, stubbed[block].leaves.get(path)):
                    raise TracingError(f"it computes an input of {block} between the blocks")
                if index and _is_equal(tensor, other[block].leaves.get(path)):
                    continue
                slot_names[key] = name = f"{block}{path}" if slots else HIDDEN_SLOT
                initial_slots[name] = block, path
            reads[path] = slot_names[key]
            slots.setdefault(reads[path], StateSlot.from_tensor(tensor, *ids_shape))
        if other[block].tensors.keys() - arguments.tensors.keys():
            raise TracingError(f"the arguments of {block} change with the tokens")
        input_keys = {*map(_get_view_key, arguments.tensors.values())}
        writes = {
            path: path if index else HIDDEN_SLOT
            for index, (path, tensor) in enumerate(outputs.tensors.items())
            if not index or _get_view_key(tensor) not in input_keys
        }
        slot_names = {key: name for key, name in slot_names.items() if name not in writes.values()}
        slot_names |= {_get_view_key(outputs.leaves[p]): n for p, n in reversed(writes.items())}
        trees = arguments.without_values(), outputs.without_values()
        signatures[block] = BlockSignature(*trees, reads, writes)
    for signature in signatures.values():
        for path in [path for path, name in signature.writes.items() if name not in slots]:
            del signature.writes[path]
    return BlockDataflow(signatures, slots, initial_slots)


def _is_equal(first: Tensor, second: Any) -> bool:
    return isinstance(second, Tensor) and torch.equal(first, second)


def _get_view_key(tensor: Tensor) -> Any:
    """Return a key that is equal for a tensor and a full slice of it."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()
