"""Quantizing matrices, split by rows across processes where rows are independent."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from menobit.algorithms.output_hessian import OutputHessianFactor
from menobit.algorithms.problem import Problem
from menobit.algorithms.statistics import CalibrationStatistics
from menobit.calibration.config import CalibrationConfig
from menobit.formats import Format, InputTransform, QuantizedMatrix
from menobit.formats.tiers import TieredFormat, TieredMatrix
from menobit.infra.process_group import ProcessGroup
from menobit.infra.transfers import move_to_device
from menobit.kernels.simd import LANES
from menobit.sizes import ceil_div


@dataclass(frozen=True, kw_only=True)
class QuantizationTask:
    """A matrix or some of its rows, with the fields of an `algorithms.problem.Problem`."""

    weight: Tensor
    format: Format
    statistics: CalibrationStatistics | None
    correction: Tensor | None = None
    tensor_scale: Tensor | None = None
    output_factor: OutputHessianFactor | None = None
    row_ranking: Tensor | None = None  # for a tiered format
    full_weight: Tensor | None = None  # of which `weight` is some rows

    def list_problems(self) -> tuple[list[Problem], Tensor | None]:
        """Return a problem for each tier, and each row's tier index if the format has tiers."""
        if not isinstance(self.format, TieredFormat):
            fields = vars(self).copy()
            del fields["statistics"], fields["row_ranking"]
            return [Problem(**fields)], None
        assert self.row_ranking is not None
        row_tiers = self.format.assign_tiers(move_to_device(self.row_ranking, self.weight.device))
        tiers = zip(self.format.list_tier_rows(row_tiers), self.format.tiers, strict=True)
        tasks = (replace(self._select_rows(rows), format=format) for rows, format in tiers)
        return [task.list_problems()[0][0] for task in tasks], row_tiers

    def remove_smoothing(self, weight: Tensor, transform: InputTransform) -> QuantizationTask:
        """Return the task for the original `weight`, whose format cannot store `transform`."""
        if not self.statistics or transform.scales is None:
            return replace(self, weight=weight)
        # `rescale_inputs` works in place, and the group's other matrices share the factor.
        factor = replace(self.statistics.factor, upper=self.statistics.factor.upper.clone())
        factor = factor.rescale_inputs(1 / transform.scales.float())
        correction = None if self.correction is None else transform.restore_weights(self.correction)
        statistics = self.statistics._replace(factor=factor)
        return replace(self, weight=weight, statistics=statistics, correction=correction)

    def split(self, count: int) -> list[QuantizationTask]:
        """Split into at most `count` sets of rows that share no scale and no feedback."""
        format, factor = self.format, self.output_factor
        needs_absmax = format.has_tensor_scale and self.tensor_scale is None
        if count == 1 or format.tile_rows != 1 or needs_absmax or format.outlier_count:
            return [self]
        block_size = factor.permutation.shape[1] if factor else LANES
        block_count, tasks = ceil_div(len(self.weight), block_size * count), []
        for index, start in enumerate(range(0, len(self.weight), block_size * block_count)):
            rows = slice(start, start + block_size * block_count)
            blocks = slice(index * block_count, (index + 1) * block_count)
            part = factor and OutputHessianFactor(
                factor.permutation[blocks] - start,
                [update[blocks] for update in factor.batch_updates],
                factor.loss_fractions[rows],
            )
            task = self._select_rows(rows)
            tasks.append(replace(task, output_factor=part, full_weight=self.weight))
        return tasks

    def _select_rows(self, rows: slice | Tensor) -> QuantizationTask:
        correction = None if self.correction is None else self.correction[rows]
        return replace(self, weight=self.weight[rows], correction=correction)


def run_tasks(
    tasks: Mapping[str, QuantizationTask], config: CalibrationConfig, process_group: ProcessGroup
) -> dict[str, QuantizedMatrix]:
    """Return each task's matrix, on its weight's device. Each rank stacks the shards it gets."""
    splits = {name: task.split(process_group.size) for name, task in tasks.items()}
    shards = [shard for split in splits.values() for shard in split]
    indices = process_group.select_local_indices([shard.weight.numel() for shard in shards])
    local = dict(zip(indices, _run_shards([shards[i] for i in indices], config), strict=True))
    by_index = ChainMap(*process_group.all_gather_object(local))
    results, matrices = (by_index[index] for index in range(len(shards))), {}
    for name, split in splits.items():
        tensors, *rest = islice(results, len(split))
        for key, first in tensors.items():
            if rest and first.ndim == 2 and key != "tensor_scale":
                tensors[key] = torch.cat([first, *(shard[key] for shard in rest)])
        matrices[name] = unflatten_matrix(tasks[name].format, tensors)
    return matrices


def _run_shards(
    shards: list[QuantizationTask], config: CalibrationConfig
) -> list[dict[str, Tensor]]:
    expanded = [(shard, *shard.list_problems()) for shard in shards]
    problems = [problem for _, parts, _ in expanded for problem in parts]
    statistics = [shard.statistics for shard, parts, _ in expanded for _ in parts]
    counts = config.scale_candidate_count, config.annealing_sweep_count
    matrices, results = iter(config.method.quantize_matrices(problems, statistics, *counts)), []
    for shard, parts, row_tiers in expanded:
        tiers = tuple(islice(matrices, len(parts)))
        matrix = (
            tiers[0] if row_tiers is None else TieredMatrix(shard.format, row_tiers, tiers=tiers)
        )
        results.append(flatten_matrix(matrix))
    return results


def flatten_matrix(matrix: QuantizedMatrix) -> dict[str, Tensor]:
    """Return the matrix as plain tensors, which can be stored or sent to another process."""
    tensors = {key: value for key, value in vars(matrix).items() if isinstance(value, Tensor)}
    for index, tier in enumerate(matrix.tiers if isinstance(matrix, TieredMatrix) else ()):
        tensors |= {f"{index}.{key}": value for key, value in flatten_matrix(tier).items()}
    return tensors


def unflatten_matrix(
    format: Format, tensors: Mapping[str, Tensor], prefix: str = ""
) -> QuantizedMatrix:
    if isinstance(format, TieredFormat):
        tiers = (unflatten_matrix(tier, tensors, str(i)) for i, tier in enumerate(format.tiers))
        return TieredMatrix(format, tensors["codes"], tiers=tuple(tiers))
    keys = (key for key in tensors if key.rpartition(".")[0] == prefix)
    return QuantizedMatrix(format, **{key.rpartition(".")[2]: tensors[key] for key in keys})
