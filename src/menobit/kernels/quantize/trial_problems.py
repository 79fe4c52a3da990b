"""Small seeded problems, on which a solver kernel is compared with its reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from menobit.kernels.quantize.arguments import (
    BLOCK_SIZE,
    AnnealingState,
    GptqState,
    KernelFormat,
    LatticeFormat,
    Spec,
)
from menobit.sizes import ceil_div

_BATCH_SIZE = 2
_SWEEP_CURVATURES = 0.95, 1.0  # relative to diag(H)


def run_gptq_trial(
    quantize_block: Callable[..., None],
    device: torch.device,
    spec: Spec,
    row_count: int = 8,
    block_count: int = 2,
) -> list[Tensor]:
    """Quantize the last of `block_count` blocks, and return the outputs as `[rows, ...]`."""
    generator = torch.Generator().manual_seed(0)

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(_BATCH_SIZE, *shape, generator=generator, device="cpu")

    is_fixed = isinstance(spec, KernelFormat) and not len(spec.candidate_ranges)
    start = (block_count - 1) * BLOCK_SIZE
    # Without sub-scales, the last group is short.
    columns = start + min(2 * spec.superblock_size, BLOCK_SIZE) - (not spec.max_sub_scale)
    values = 0.02 * torch.special.ndtri(0.001 + 0.998 * sample_uniform(row_count, columns))
    masks = (sample_uniform(row_count, ceil_div(columns, spec.group_size)) > 0.1).float()
    scales = (0.5 + sample_uniform(row_count, columns)) * 0.1 / len(spec.levels)
    block_scales = values.new_zeros(*values.shape[:2], ceil_div(columns, spec.superblock_size))
    importance = 0.1 + sample_uniform(columns)
    tensors = (
        *(values, torch.zeros_like(values, dtype=torch.uint8), masks),
        *((scales, -2 * scales) if is_fixed else (0 * masks, 0 * masks)),
        *(block_scales, block_scales, torch.full_like(values[..., :1], 0.25)),
        *(1e-3 * sample_uniform(row_count, 1), importance, importance + sample_uniform(columns)),
    )
    state = GptqState(*(tensor.contiguous().to(device, copy=True) for tensor in tensors))
    feedback = 0.2 * (sample_uniform(BLOCK_SIZE, BLOCK_SIZE) - 0.5).tril(-1)
    feedback.diagonal(0, 1, 2).fill_(1)
    quantize_block(spec, state, feedback.to(device), start)
    outputs = state.values, state.codes, state.scales, state.offsets, state.block_scales
    if isinstance(spec, KernelFormat) and spec.has_offset:
        outputs += (state.block_offsets,)
    return [output.flatten(0, 1) for output in (*outputs, 1e3 * state.losses)]


def run_annealing_trial(
    anneal_block: Callable[..., None],
    device: torch.device,
    spec: Spec,
    width: int = 296,
    row_count: int = 8,
) -> list[Tensor]:
    """Anneal the last `width` columns, and return the values and codes as `[rows, columns]`."""
    generator, start = torch.Generator().manual_seed(0), 8

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(_BATCH_SIZE, *shape, generator=generator, device="cpu")

    columns, levels = start + width, spec.levels.cpu()
    mixing = (sample_uniform(columns, 4) - 0.5).double()
    hessian = (mixing @ mixing.mT).float() + (0.5 + sample_uniform(columns)).diag_embed()
    codes = (sample_uniform(row_count, columns) * len(spec.levels)).byte()
    steps = (0.5 + sample_uniform(row_count, columns)) / len(spec.levels)
    if isinstance(spec, LatticeFormat):
        choices = sample_uniform(row_count, columns // spec.dimension) * spec.points.shape[1]
        codes = torch.bucketize(spec.points.cpu().T[choices.long()].flatten(2), levels).byte()
    else:
        steps *= (sample_uniform(row_count, columns) - 0.2).sign()
    spacing = 2 * levels.diff().median()
    gradients = spacing * steps[..., start:] * (sample_uniform(row_count, width) - 0.5)
    curvatures = torch.stack([hessian.diagonal(0, 1, 2) * ratio for ratio in _SWEEP_CURVATURES], 1)
    tensors = levels[codes.long()] * steps, codes, steps, hessian, curvatures
    state = AnnealingState(*(tensor.to(device) for tensor in tensors))
    anneal_block(spec, state, gradients.to(device), start)
    return [state.values.flatten(0, 1), state.codes.flatten(0, 1)]
