"""GPTQ and annealing for one stack: matrices of one format that share every kernel call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from menobit.algorithms.annealing import Annealer
from menobit.algorithms.clipping import find_clip_bounds
from menobit.algorithms.error_feedback import ErrorFeedback
from menobit.algorithms.problem import Problem, Solution
from menobit.algorithms.row_batches import Fields, quantize_row_batches
from menobit.algorithms.rtn import (
    Range,
    compute_tensor_scale,
    fit_scales,
    round_up_to_power_of_two,
)
from menobit.algorithms.scale_search import create_kernel_format
from menobit.algorithms.stacking import concatenate_tensors, gather_columns
from menobit.formats import QuantizedMatrix
from menobit.formats.tiles import expand_tiles, to_tiles
from menobit.infra.transfers import move_to_device
from menobit.kernels.quantize.arguments import GptqState, LatticeFormat
from menobit.kernels.quantize.backends import select_gptq_kernel
from menobit.sizes import ceil_div


class StackQuantizer:
    """`problems` have one `stacking_key`, and fill an equal number of rows for each factor."""

    def __init__(
        self,
        problems: Sequence[Problem],
        feedback: ErrorFeedback,
        candidate_count: int,
        sweep_count: int,
    ) -> None:
        self._problems, self._feedback, self._format = problems, feedback, problems[0].format
        self._row_counts = [len(problem.weight) for problem in problems]
        self._weights = self._targets = self._stack_rows([problem.weight for problem in problems])
        if any(problem.correction is not None for problem in problems):
            self._targets = self._stack_rows([problem.compute_target() for problem in problems])
        self._is_fixed, device = problems[0].has_fixed_scales, self._weights.device
        self._metadata = self._fit_fixed_scales() if self._is_fixed else self._fit_tensor_scales()
        self._tensor_scales = self._weights.new_ones(*self._weights.shape[:2], 1)
        if self._is_fixed:
            self._fixed_scales = self._expand_fixed_scales()
        elif self._format.has_tensor_scale:
            pairs = zip(self._metadata, self._row_counts, strict=True)
            scales = [m.tensor_scale.expand(n, 1) for m, n in pairs if m.tensor_scale is not None]
            self._tensor_scales = self._stack_rows(scales)
        candidate_count = 0 if self._is_fixed else candidate_count
        self._spec = spec = create_kernel_format(self._format, candidate_count, device)
        self._kernel = select_gptq_kernel(spec, device)
        point_dim = spec.dimension if isinstance(spec, LatticeFormat) else 1
        self._metric = feedback.compute_metric(point_dim)
        should_anneal = feedback.factors and sweep_count
        self._annealer = Annealer(spec, feedback, sweep_count) if should_anneal else None
        # The indices of the groups in the order of quantization, and their inverse.
        self._group_size = size = 1 if self._is_fixed else spec.group_size
        self._groups = feedback.permutation[:, ::size] // size
        self._inverse_groups = self._groups.argsort()

    def run(self) -> list[Solution]:
        fields = quantize_row_batches(self._problems, self._targets, self._quantize_rows)
        losses = fields.pop("losses")[..., 0] * self._feedback.max_importance
        if not self._is_fixed:
            fields = {"codes": fields["codes"], **self._encode_scales(fields)}
        solutions, parts = [], map(self._split_rows, (losses, *fields.values()))
        for metadata, loss, *problem_fields in zip(self._metadata, *parts, strict=True):
            stored: dict[str, Any] = dict(zip(fields, problem_fields, strict=True))
            solutions.append(Solution(replace(metadata, **stored), loss))
        return solutions

    def _stack_rows(self, matrices: Sequence[Tensor]) -> Tensor:
        return concatenate_tensors(matrices).unflatten(0, (len(self._feedback.permutation), -1))

    def _split_rows(self, stack: Tensor) -> Sequence[Tensor]:
        """Return each problem's rows as a copy, since `torch.save` stores a view's whole base."""
        parts = stack.flatten(0, 1).split(self._row_counts)
        return parts if len(parts) == 1 else [part.clone() for part in parts]

    def _quantize_rows(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Fields]:
        """Return the values, if a later step needs them, and the kernel's float32 scales."""
        feedback, state = self._feedback, self._create_state(rows, targets)
        feedback.quantize_blocks(self._kernel, state)
        codes, values = gather_columns(state.codes, feedback.inverse_permutation), torch.empty(0)
        if self._annealer or self._problems[0].output_factor:
            values = gather_columns(state.values, feedback.inverse_permutation)
        if self._annealer:
            steps = gather_columns(state.scales, self._inverse_groups)[..., None]
            steps = steps.expand(-1, -1, -1, self._group_size).flatten(2)[..., : codes.shape[2]]
            self._annealer.refine_codes(targets, codes, steps.contiguous(), values)
        names = () if self._is_fixed else ("scales", "offsets", "block_scales", "block_offsets")
        return values, {
            "codes": codes,
            **{name: getattr(state, name) for name in ("losses", *names)},
        }

    def _create_state(self, rows: Tensor, targets: Tensor) -> GptqState:
        values = gather_columns(targets, self._feedback.permutation).float()
        *shape, column_count = values.shape
        if self._is_fixed:
            masks = values.new_ones(*shape, 1)  # the kernel ignores them
            scales, offsets = (gather_columns(p[:, rows], self._groups) for p in self._fixed_scales)
        else:
            tiles = to_tiles(
                self._weights.index_select(1, rows).flatten(0, 1), self._format, fill=0
            )
            masks = gather_columns(tiles.norm(1, 3).sign_().view(*shape, -1).float(), self._groups)
            scales, offsets = torch.zeros_like(masks), torch.zeros_like(masks)
        block_count = ceil_div(column_count, self._spec.superblock_size)
        return GptqState(
            values=values,
            codes=torch.empty_like(values, dtype=torch.uint8),
            masks=masks,
            scales=scales,
            offsets=offsets,
            block_scales=values.new_zeros(*shape, block_count),
            block_offsets=values.new_zeros(*shape, block_count),
            tensor_scales=self._tensor_scales.index_select(1, rows).float(),
            losses=values.new_zeros(*shape, 1),
            importance=self._feedback.importance,
            metric=self._metric,
        )

    def _encode_scales(self, state: Fields) -> Fields:
        """Convert the kernel's float32 scales and offsets to the fields and dtypes in storage."""
        format, fields = self._format, {}
        for name in ("scales", "offsets") if format.offset == "float" else ("scales",):
            values = gather_columns(state[name], self._inverse_groups)
            if format.sub_scales:
                order = self._feedback.permutation[:, :: format.superblock_size].argsort()
                block_scales = gather_columns(state[f"block_{name}"], order)
                fields[f"sub_{name}"] = _round_ratio(values, block_scales).to(torch.int8)
                values = block_scales
            fields[name] = (values / self._tensor_scales).to(format.dtype)
        if format.offset == "zero point":
            offsets = gather_columns(state["offsets"], self._inverse_groups)
            fields["zero_points"] = _round_ratio(-offsets, fields["scales"]).to(torch.uint8)
        return fields

    def _fit_tensor_scales(self) -> list[QuantizedMatrix]:
        format, empty = self._format, QuantizedMatrix(self._format, torch.empty(0))
        if not format.has_tensor_scale:
            return [empty] * len(self._problems)
        scales = (
            compute_tensor_scale(problem.weight.abs().max(), format)
            if problem.tensor_scale is None
            else move_to_device(problem.tensor_scale, problem.weight.device)
            for problem in self._problems
        )
        return [replace(empty, tensor_scale=scale) for scale in scales]

    def _fit_fixed_scales(self) -> list[QuantizedMatrix]:
        """Fit scales before the feedback: to the bounds, or by search if the kernel cannot."""
        format, given = self._format, [p.bounds for p in self._problems if p.bounds]
        fitted = [fit_scales(*bounds, format) for bounds in given or self._search_bounds()]
        if format.name != "fp8-e4m3-b128" or given:
            return fitted
        # DeepGEMM requantizes weights under any other scale, and FP8 loses no precision by it.
        return [
            replace(m, scales=round_up_to_power_of_two(m.step_sizes).to(format.dtype))
            for m in fitted
        ]

    def _search_bounds(self) -> list[Range]:
        format, feedback, counts = self._format, self._feedback, self._row_counts
        importance = feedback.importance.gather(1, feedback.inverse_permutation)
        targets = self._targets.flatten(0, 1)
        importance = importance[:, None].expand_as(self._targets).flatten(0, 1)
        height = format.tile_rows
        if (
            targets.is_cpu
            or not height
            or format.has_tensor_scale
            or any(n % height for n in counts)
        ):
            pairs = zip(targets.split(counts), importance.split(counts), strict=True)
            return [find_clip_bounds(target, format, "search", part) for target, part in pairs]
        # No tile spans two matrices, so one search saves launches.
        bounds = find_clip_bounds(targets, format, "search", importance)
        low, high = (bound.split([count // height for count in counts]) for bound in bounds)
        return [*zip(low, high, strict=True)]

    def _expand_fixed_scales(self) -> list[Tensor]:
        """Return each weight's scale and offset."""
        scales, offsets = [], []
        for problem, metadata in zip(self._problems, self._metadata, strict=True):
            steps = metadata.step_sizes
            shifts = (
                torch.zeros_like(steps) if metadata.offsets is None else metadata.offsets.float()
            )
            if metadata.zero_points is not None:
                shifts = -steps * metadata.zero_points
            scales.append(expand_tiles(steps, self._format, problem.weight))
            offsets.append(expand_tiles(shifts, self._format, problem.weight))
        return [self._stack_rows(scales), self._stack_rows(offsets)]


def _round_ratio(values: Tensor, block_scales: Tensor) -> Tensor:
    ratios = values.unflatten(2, (block_scales.shape[2], -1)) / block_scales[..., None]
    return ratios.nan_to_num(0).round().flatten(2)
