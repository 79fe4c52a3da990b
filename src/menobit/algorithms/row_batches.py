"""The loop over a stack's rows: in chunks, or in the batches of output-Hessian feedback."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from menobit.algorithms.output_hessian import RowFeedback
from menobit.algorithms.problem import Problem
from menobit.algorithms.stacking import concatenate_tensors
from menobit.sizes import ceil_div

# Rows are independent, so a large embedding is quantized in chunks of this many weights.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 19, 1 << 27
_MIN_CHUNK_ROWS = 1024

type Fields = dict[str, Tensor]  # each `[batch, rows, ...]`
type RowQuantizer = Callable[[Tensor, Tensor], tuple[Tensor, Fields]]


def quantize_row_batches(
    problems: Sequence[Problem], targets: Tensor, quantize_rows: RowQuantizer
) -> Fields:
    """Return the fields of all `targets`, `[batch, rows, columns]`, which stack `problems`.

    `quantize_rows` maps row indices and their targets to dequantized values and fields. It must
    not change the targets.
    """
    batch_size, row_count, column_count = targets.shape
    if not problems[0].output_factor:
        size = _CPU_CHUNK_SIZE if targets.is_cpu else _GPU_CHUNK_SIZE
        size = ceil_div(max(_MIN_CHUNK_ROWS, size // column_count), batch_size)
        indices = torch.arange(row_count, device=targets.device)
        chunks = zip(indices.split(size), targets.split(size, 1), strict=True)
        return _join_fields(quantize_rows(*chunk)[1] for chunk in chunks)
    row_counts = [len(problem.weight) for problem in problems]
    pairs = zip(problems, targets[0].split(row_counts), strict=True)
    feedbacks = [RowFeedback(p.output_factor, target) for p, target in pairs if p.output_factor]
    sources, destinations = defaultdict(list), defaultdict(list)  # by batch, for each problem
    for feedback, count, stop in zip(feedbacks, row_counts, accumulate(row_counts), strict=True):
        rows = torch.cat(feedback.batch_rows) + (stop - count)
        sizes = [len(batch) for batch in feedback.batch_rows]
        parts = rows.clamp(max=stop - 1), rows.masked_fill(rows >= stop, row_count)
        for by_batch, part in zip((sources, destinations), parts, strict=True):
            for index, batch in enumerate(part.split(sizes)):
                by_batch[index].append(batch)

    def iterate_batches() -> Iterator[Fields]:
        """All problems advance in lockstep."""
        for index, rows in sources.items():
            active = [feedback for feedback in feedbacks if index < len(feedback.batch_rows)]
            updated = concatenate_tensors([feedback.compute_targets(index) for feedback in active])
            values, fields = quantize_rows(concatenate_tensors(rows), updated[None])
            for feedback, part in zip(active, values[0].split([*map(len, rows)]), strict=True):
                feedback.record_values(index, part)
            yield fields

    order = torch.cat([rows for batch in destinations.values() for rows in batch]).argsort()
    fields = _join_fields(iterate_batches())
    return {name: field.index_select(1, order[:row_count]) for name, field in fields.items()}


def _join_fields(batches: Iterable[Fields]) -> Fields:
    parts = [*batches]
    return {
        name: concatenate_tensors([part.pop(name) for part in parts], 1) for name in [*parts[0]]
    }
