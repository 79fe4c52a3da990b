"""Tensors as expressions of a model's parameters, which can be evaluated or traced by element.

Indices are flat and row-major. Every node but `Operation` only moves values, or adds a constant.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

type Shape = tuple[int, ...]
type LeafReader = Callable[[str], Tensor]
# The positions of some of the requested elements, their leaf, and their indices in it.
type _Located = Iterator[tuple[np.ndarray, Origin, np.ndarray]]


class NotInvertibleError(Exception):
    """An element is computed from parameters, and is no copy of one."""


class Origin(NamedTuple):
    name: str  # of a leaf, or "" for padding with zeros
    value_offset: float = 0.0


class Elements(NamedTuple):
    """For each requested element, an index into `origins` and its index in that leaf."""

    origins: list[Origin]
    origin_ids: np.ndarray
    indices: np.ndarray


@dataclass(frozen=True, eq=False)
class Expression(ABC):
    shape: Shape

    @property
    def inputs(self) -> list[Expression]:
        return []

    @abstractmethod
    def evaluate(self, read: LeafReader) -> Tensor:
        """Return the values, in any dtype that holds them exactly."""

    @abstractmethod
    def _locate(self, positions: np.ndarray, indices: np.ndarray) -> _Located: ...

    def locate_elements(self, indices: np.ndarray) -> Elements:
        """Return where the elements at `indices` come from, or raise `NotInvertibleError`."""
        ids, origin_ids, found = dict[Origin, int](), np.empty_like(indices), np.empty_like(indices)
        for positions, origin, leaf_indices in self._locate(np.arange(len(indices)), indices):
            origin_ids[positions], found[positions] = ids.setdefault(origin, len(ids)), leaf_indices
        return Elements([*ids], origin_ids, found)

    def iterate_nodes(self) -> Iterator[Expression]:
        pending, visited = [self], {self}
        for node in pending:
            yield node
            pending += (unseen := [each for each in node.inputs if each not in visited])
            visited.update(unseen)


@dataclass(frozen=True, eq=False)
class Leaf(Expression):
    name: str

    def evaluate(self, read: LeafReader) -> Tensor:
        return read(self.name)

    def _locate(self, positions: np.ndarray, indices: np.ndarray) -> _Located:
        yield positions, Origin(self.name), indices


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    values: np.ndarray

    def evaluate(self, read: LeafReader) -> Tensor:
        return torch.tensor(self.values)

    def _locate(self, positions: np.ndarray, indices: np.ndarray) -> _Located:
        if self.values.any():
            raise NotInvertibleError
        yield positions, Origin(""), indices


@dataclass(frozen=True, eq=False)
class _Unary(Expression):
    base: Expression

    @property
    def inputs(self) -> list[Expression]:
        return [self.base]


@dataclass(frozen=True, eq=False)
class View(_Unary):
    """`as_strided` of the contiguous `base`."""

    strides: Shape
    offset: int

    @cached_property
    def is_contiguous(self) -> bool:
        axes = enumerate(zip(self.shape, self.strides, strict=True))
        return all(size == 1 or step == math.prod(self.shape[i + 1 :]) for i, (size, step) in axes)

    def evaluate(self, read: LeafReader) -> Tensor:
        values = self.base.evaluate(read).contiguous()
        return values.as_strided(self.shape, self.strides, values.storage_offset() + self.offset)

    def _locate(self, positions: np.ndarray, indices: np.ndarray) -> _Located:
        if not self.is_contiguous:
            coordinates = np.unravel_index(indices, self.shape)
            indices = np.array(self.strides) @ np.stack(coordinates)
        return self.base._locate(positions, indices + self.offset)


@dataclass(frozen=True, eq=False)
class Selection(_Unary):
    """`index_select` of `base`."""

    axis: int
    selected: np.ndarray

    def evaluate(self, read: LeafReader) -> Tensor:
        return self.base.evaluate(read).index_select(self.axis, torch.tensor(self.selected))

    def _locate(self, positions: np.ndarray, indices: np.ndarray) -> _Located:
        coordinates = [*np.unravel_index(indices, self.shape)]
        coordinates[self.axis] = self.selected[coordinates[self.axis]]
        return self.base._locate(positions, np.ravel_multi_index(coordinates, self.base.shape))


@dataclass(frozen=True, eq=False)
class Shift(_Unary):
    """`base` + `amount`, as for a norm that multiplies by 1 + its weight."""

    amount: float

    def evaluate(self, read: LeafReader) -> Tensor:
        return self.base.evaluate(read).float() + self.amount

    def _locate(self, positions: np.ndarray, indices: np.ndarray) -> _Located:
        for found, (name, offset), leaf_indices in self.base._locate(positions, indices):
            if not name:
                raise NotInvertibleError
            yield found, Origin(name, offset + self.amount), leaf_indices


@dataclass(frozen=True, eq=False)
class Concatenation(Expression):
    parts: list[Expression]
    axis: int

    @property
    def inputs(self) -> list[Expression]:
        return self.parts

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each part starts and the last ends, in a slice from `axis` on."""
        return np.cumsum([0, *(math.prod(part.shape[self.axis :]) for part in self.parts)])

    def evaluate(self, read: LeafReader) -> Tensor:
        return torch.cat([part.evaluate(read) for part in self.parts], self.axis)

    def _locate(self, positions: np.ndarray, indices: np.ndarray) -> _Located:
        bounds = self.bounds
        outer, inner = np.divmod(indices, bounds[-1])
        part_ids = bounds.searchsorted(inner, "right") - 1
        order = part_ids.argsort(kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(part_ids[order])) + 1):
            start, stop = bounds[(index := part_ids[members[0]]) :][:2]
            part_indices = outer[members] * (stop - start) + inner[members] - start
            yield from self.parts[index]._locate(positions[members], part_indices)


@dataclass(frozen=True, eq=False)
class Operation(Expression):
    """Any other ATen operator, such as "exp.default". It computes in float32."""

    operator: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Expression]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Expression)]

    def evaluate(self, read: LeafReader) -> Tensor:
        def evaluate_input(expression: Expression) -> Tensor:
            values = expression.evaluate(read)
            return values.float() if values.is_floating_point() else values

        args, kwargs = tree_map_only(Expression, evaluate_input, (self.args, self.kwargs))
        result: Tensor = attrgetter(self.operator)(torch.ops.aten)(*args, **kwargs)
        return result

    def _locate(self, positions: np.ndarray, indices: np.ndarray) -> _Located:
        raise NotInvertibleError
