"""Sampling of tokens from a model's output distribution, by inverse transform."""

import torch
from torch import Tensor

_BUCKET_SIZE = 256


def sample_categorical(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Sample an index from each row of `[rows, vocabulary]`, using `uniforms`, `[rows, 2]`.

    It samples a bucket and then an index in it, since a cumsum over the vocabulary is slow.
    """
    if padding := -probabilities.shape[1] % _BUCKET_SIZE:
        probabilities = torch.nn.functional.pad(probabilities, (0, padding))
    buckets = probabilities.unflatten(1, (-1, _BUCKET_SIZE))
    bucket = _invert_cdf(buckets.sum(-1), uniforms[:, 0])
    offset = _invert_cdf(buckets[torch.arange(len(buckets)), bucket], uniforms[:, 1])
    return bucket * _BUCKET_SIZE + offset


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    sums = weights.cpu().cumsum(1, dtype=torch.float64)
    return (sums[:, :-1] <= uniforms[:, None] * sums[:, -1:]).sum(1)


def sample_logit_gradient(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return the cross-entropy gradient for labels sampled from `logits`. Its second moment is
    the Fisher information, which is the Hessian of KL.
    """
    gradient = logits.detach().reshape(-1, logits.shape[-1]).softmax(-1, dtype=torch.float32)
    labels = sample_categorical(gradient, torch.rand(len(gradient), 2, generator=generator))
    gradient[torch.arange(len(gradient)), labels] -= 1
    return gradient.to(logits.dtype).view(logits.shape)
