"""The loss and optimizer that tune norm weights and biases on KL, with codes and scales fixed.

The mean squared gradient approximates the curvature times the model's KL. Dividing by it, where
Adam divides by its square root, gives a fraction of a Newton step, so one rate suits every vector.
"""

import torch
from torch import Tensor

_LOGIT_CHUNK_SIZE = 1 << 20  # a chunk of this size fits in the CPU cache
_LEARNING_RATE = 0.0025
_RATE_STEP_COUNT = 32  # the learning rate is reduced for runs with more steps
_MOMENTUM = 0.6
_FIRST_UPDATE_STEP, _WARMUP_STEP_COUNT = 2, 4
_DAMPING = 0.2


def compute_kl_and_gradient(reference: Tensor, quantized: Tensor) -> tuple[float, Tensor]:
    """Return KL(reference ‖ quantized) summed over tokens, and its gradient for the `quantized`
    logits. All three tensors are `[..., vocabulary]`.
    """
    gradient, kl = quantized.new_empty(quantized.shape), 0.0
    rows = max(1, _LOGIT_CHUNK_SIZE // quantized.shape[-1])
    chunks = (tensor.flatten(0, -2).split(rows) for tensor in (reference, quantized, gradient))
    for *logit_chunks, gradient_chunk in zip(*chunks, strict=True):
        p, q = (logits.log_softmax(-1, torch.float32) for logits in logit_chunks)
        log_ratio = p - q
        kl += float(log_ratio.mul_(p.exp_()).nansum())  # a token with probability 0 adds 0
        torch.sub(q.exp_(), p, out=gradient_chunk)
    return kl, gradient


def create_optimizer_state(values: Tensor) -> Tensor:
    """Return `[3, size]`: a vector's values, momentum and mean squared gradient."""
    return torch.stack([values, torch.zeros_like(values), torch.zeros_like(values)])


def apply_optimizer_step(
    state: Tensor, gradient: Tensor, kl: float, step: int, step_count: int
) -> Tensor:
    values, momentum, mean_square = state
    momentum = gradient.lerp(momentum, _MOMENTUM)
    mean_square = mean_square.lerp(gradient.square(), 1 / (step + 1))
    if step >= _FIRST_UPDATE_STEP:
        rate = _LEARNING_RATE * min(1, _RATE_STEP_COUNT / step_count) ** 0.5
        rate *= min((step + 1) / _WARMUP_STEP_COUNT, 1 - step / step_count)
        update = momentum / (mean_square + _DAMPING * mean_square.median())
        values = values - rate * kl * update.nan_to_num(0, 0, 0)
    return torch.stack([values, momentum, mean_square])
