"""Derives each parameter's rows in the GGUF tensors from the converter's expressions."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

import numpy as np
from gguf import GGMLQuantizationType

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.converter.conversion import Conversion
from menobit.targets.gguf.converter.expression import Expression, Leaf, NotInvertibleError
from menobit.targets.gguf.mapping import (
    Mappings,
    RowSegment,
    TensorMapping,
    compact_rows,
    group_parameters,
)

_MIN_BLOCK_SIZE = 32  # of any quantized format
_MAX_PROBED_ROWS = 4096
_MAX_ELEMENTWISE_SIZE = 1 << 20  # values in a tensor that is mapped one by one


def list_leaves(expression: Expression) -> list[str]:
    return [node.name for node in expression.iterate_nodes() if isinstance(node, Leaf)]


def map_converted_parameters(
    source: PretrainedModelReader, conversion: Conversion, matrices: Collection[str]
) -> Mappings:
    """Map the parameters that are stored as whole rows. The others get no segments.

    Parameters that share a tensor are mapped together or not at all.
    """
    leaves = {name: list_leaves(x) for name, x in conversion.expressions.items()}
    tensors_by_leaf = defaultdict[str, list[str]](list)
    for tensor, names in leaves.items():
        for name in names:
            tensors_by_leaf[name].append(tensor)
    mappings = {name: TensorMapping(shape, ()) for name, shape in source.shapes.items()}
    for group in group_parameters(filter(None, leaves.values())):
        tensors = dict.fromkeys(tensor for name in group for tensor in tensors_by_leaf[name])
        if not all(name in mappings for name in group):
            continue
        expressions = {tensor: conversion.expressions[tensor] for tensor in tensors}
        is_float32 = all(conversion.types[t] == GGMLQuantizationType.F32 for t in tensors)
        if all(name in matrices for name in group):
            group_mappings = _map_rows(expressions, mappings, is_matrix=True)
        elif is_float32 and not any(name in matrices for name in group):
            group_mappings = _map_rows(expressions, mappings) or _map_rows(
                expressions, mappings, width=1
            )
        else:
            continue
        if group_mappings.keys() == {*group}:
            mappings |= group_mappings
    return mappings


def _map_rows(
    expressions: dict[str, Expression],
    empty_mappings: Mappings,
    width: int = 0,
    is_matrix: bool = False,
) -> Mappings:
    """Return the mappings of all parameters in `expressions`, or none if any has no exact one."""
    group_mappings: Mappings = {}
    for tensor, expression in expressions.items():
        if not expression.shape or (width and math.prod(expression.shape) > _MAX_ELEMENTWISE_SIZE):
            return {}
        try:
            parts = _find_segments(tensor, expression, empty_mappings, width)
        except NotInvertibleError:
            return {}
        for name, part in parts:
            known = group_mappings.setdefault(name, replace(part, segments=()))
            is_order_equal = np.array_equal(known.column_order, part.column_order)  # type: ignore[arg-type]
            if known.value_offset != part.value_offset or not is_order_equal:
                return {}
            group_mappings[name] = replace(known, segments=known.segments + part.segments)
    for mapping in group_mappings.values():
        is_packable = not mapping.value_offset and mapping.moves_whole_blocks(_MIN_BLOCK_SIZE)
        if not mapping.get_row_mask().all() or (is_matrix and not is_packable):
            return {}
    return group_mappings


def _find_segments(
    tensor: str, expression: Expression, empty_mappings: Mappings, width: int
) -> list[tuple[str, TensorMapping]]:
    """Raise `NotInvertibleError` unless each row is a parameter's, in one order of columns."""
    columns = width or expression.shape[-1]
    row_count = math.prod(expression.shape) // columns
    origins, ids, starts = expression.locate_elements(np.arange(row_count) * columns)
    rows, is_stored = starts // columns, np.array([bool(name) for name, _ in origins])[ids]
    if any(
        name and not width and empty_mappings[name].shape[-1:] != (columns,) for name, _ in origins
    ):
        raise NotInvertibleError
    # All columns of one row give the order, which random columns of other rows must confirm.
    random = np.random.default_rng(0)
    probed_rows = random.integers(row_count, size=min(4 * row_count, _MAX_PROBED_ROWS))
    probed_columns = np.append(np.arange(columns), random.integers(columns, size=len(probed_rows)))
    probed_rows = np.append(np.full(columns, is_stored.argmax()), probed_rows)
    probe = expression.locate_elements(probed_rows * columns + probed_columns)
    order = probe.indices[:columns] % columns
    known_ids = {origin: index for index, origin in enumerate(origins)}
    probed_ids = np.array([known_ids.get(origin, -1) for origin in probe.origins])[probe.origin_ids]
    is_misplaced = probe.indices != rows[probed_rows] * columns + order[probed_columns]
    if (
        (probed_ids != ids[probed_rows]).any()
        or (is_misplaced & is_stored[probed_rows]).any()
        or len(np.unique(order)) < columns
    ):
        raise NotInvertibleError
    column_order, parts = None if (np.diff(order) == 1).all() else order, []
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(ids)) + 1).tolist(), row_count]):
        name, offset = origins[ids[start]]
        if name:
            segment = RowSegment(tensor, expression.shape, start, compact_rows(rows[start:stop]))
            shape = empty_mappings[name].shape
            parts.append((name, TensorMapping(shape, (segment,), offset, width, column_order)))
    return parts
