"""Fisher information: how much an error in each output of each matrix raises the KL.

With labels sampled from the model itself, the mean squared gradient is the KL's curvature, so an
error e in an output whose gradient is g costs g²e²/2.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from menobit.algorithms.hessian import HessianAccumulator
from menobit.algorithms.output_hessian import OutputHessianAccumulator
from menobit.algorithms.overflow import check_all_finite
from menobit.algorithms.upstream_error import compute_token_weights
from menobit.calibration.interfaces import (
    BackwardStage,
    Executor,
    Logits,
    LookupGradient,
    OutputGradient,
)
from menobit.calibration.records import AnalysisRecords, EmbeddingFisher, HeadFisher, LayerFisher
from menobit.infra.transfers import move_to_device, move_to_host
from menobit.nn.experts import ExpertSlice

_OUTPUT_FACTOR_BYTES = 500e6  # for the whole model, so more rows mean smaller diagonal blocks
_MAX_BLOCK_SIZE = 2048
_RESIDUAL_BLOCK_MULTIPLE = 4  # any two residual channels correlate, unlike two attention heads
_MIN_OUTPUT_HESSIAN_TOKENS = 4096  # with fewer, feedback across rows does not repay its time
_UNIFORM_ROUTING = 0.1  # the fraction of future tokens that are assumed to pick experts uniformly


def select_block_size(total_row_count: float, token_count: float, writes_residual: bool) -> int:
    """Return the size of an output Hessian's diagonal blocks, or 0 to do without one."""
    if token_count < _MIN_OUTPUT_HESSIAN_TOKENS:
        return 0
    size = int(2 ** math.floor(math.log2(_OUTPUT_FACTOR_BYTES / max(1, total_row_count))))
    return min(_MAX_BLOCK_SIZE, size * _RESIDUAL_BLOCK_MULTIPLE if writes_residual else size)


def collect_fisher(stage: BackwardStage, executor: Executor, records: AnalysisRecords) -> None:
    """Reduce a stage's gradients to row costs, output Hessians and embedding Hessians."""
    process_group, head = executor.workspace.process_group, executor.head
    norms = {name: move_to_device(rows, executor.device) for name, rows in stage.row_norms.items()}
    squares = {name: torch.zeros_like(norms[name]) for name in norms}  # sums over tokens
    sink_squares = {name: torch.zeros_like(norms[name]) for name in norms}
    output_hessians = {
        name: OutputHessianAccumulator(norms[name], size)
        for name, size in stage.block_sizes.items()
        if size and executor.config.use_output_hessian
    }
    lookups: dict[str, tuple[HessianAccumulator, Tensor]] = {}
    probabilities = torch.zeros(())
    for event in stage.events:
        match event:
            case OutputGradient(name, gradient, inputs, has_attention_sink):
                if has_attention_sink and inputs is not None:
                    # GPTQ weighs the sink by its own cost, so the estimate leaves it out.
                    sink_squares[name] += _sum_squares(gradient[:, :1].flatten(0, 1))
                    gradient, inputs = gradient[:, 1:], inputs[:, 1:]
                gradient = gradient.flatten(0, 1)
                if name in output_hessians:
                    output_hessians[name].add_batch(gradient)
                if inputs is not None:
                    gradient = gradient * _compute_relative_norms(inputs).to(gradient.dtype)
                squares[name] = squares.get(name, 0) + _sum_squares(gradient)
            case LookupGradient(name, gradient, ids):
                row_count, width = executor.target.matrices[name]
                if name not in lookups:
                    counts = torch.zeros(row_count, dtype=torch.long)
                    lookups[name] = HessianAccumulator(width, gradient.device), counts
                lookups[name][0].add_batch(gradient)
                lookups[name][1].add_(ids.cpu().bincount(minlength=row_count))
            case Logits(values):
                probabilities = probabilities + values.softmax(-1, torch.float32).sum(0).cpu()

    squares, sink_squares, norms = move_to_host((squares, sink_squares, norms))
    check_all_finite({name: total + sink_squares.get(name, 0) for name, total in squares.items()})

    def compute_mean(total: Tensor) -> Tensor:
        return process_group.all_reduce(total) / stage.token_count

    if head and head in squares:
        shares = compute_mean(probabilities) if probabilities.ndim else None
        records.head_fisher[head] = HeadFisher(compute_mean(squares[head]), shares)
    for name, (accumulator, counts) in lookups.items():
        hessian = accumulator.compute_hessian(process_group), accumulator.token_count
        records.embedding_fisher[name] = EmbeddingFisher(*hessian, compute_mean(counts))
    costs, sink_costs = {}, {}
    for name in norms:
        sink = process_group.all_reduce(sink_squares.pop(name)) / stage.sequence_count
        costs[name] = compute_mean(squares.pop(name))
        sink_costs[name] = torch.stack([sink, costs[name]]) @ norms[name] ** 2
        output_hessian = output_hessians.pop(name, None)
        if output_hessian and (factor := output_hessian.compute_factor(process_group)):
            records.output_factors[name] = factor
            costs[name] *= factor.loss_fractions
    _smooth_across_experts(costs, stage.expert_slices)
    fisher = {name: LayerFisher(costs[name], sink_costs[name]) for name in norms}
    records.layer_fisher.update_stage(stage.name, fisher)


def _smooth_across_experts(costs: dict[str, Tensor], slices: Mapping[str, ExpertSlice]) -> None:
    """Other text will pick the experts that these tokens did not, so none may have zero cost."""
    names_by_projection = defaultdict(list)
    for name in filter(slices.__contains__, costs):
        names_by_projection[slices[name].fused_name, slices[name].row_range].append(name)
    for names in names_by_projection.values():
        mean = torch.stack([costs[name].mean() for name in names]).mean()
        costs |= {name: costs[name].lerp(mean, _UNIFORM_ROUTING) for name in names}


def _compute_relative_norms(inputs: Tensor) -> Tensor:
    """Return `[tokens, 1]` with unit RMS: a token's output error grows with its input norm."""
    norms = inputs.norm(dim=-1).float().flatten()[:, None]
    norms = norms * compute_token_weights(inputs, max_norm_ratio=3.0)
    return (norms / norms.square().mean().sqrt()).nan_to_num(1)


def _sum_squares(gradients: Tensor) -> Tensor:
    return gradients.square().sum(0, dtype=torch.float32)
