"""Channel scales for an LM head that is tied to the embedding.

The final norm compensates the scales for the head, but nothing does for the embedding. So each
scale minimizes the head's quantization loss plus the embedding's distortion. Each Hessian here is
that of KL for one row in one of its two uses, `[hidden_size, hidden_size]`.
"""

import torch
from torch import Tensor

from menobit.algorithms.hessian import factor_hessian

_SCALES = torch.logspace(0, 2.5, 61)[:, None]
_DAMPING = 0.01


def search_tied_scales(
    power: Tensor, head_hessian: Tensor, embedding_hessian: Tensor, bits: float
) -> Tensor:
    """Return the best of `_SCALES` for each column, given the columns' mean squares, `power`."""
    noise = 3 * 4**-bits  # the squared quantization error, relative to the squared weight
    # 1 / diag(H⁻¹) is the loss of an error in one column if all other columns compensate it.
    head = 1 / factor_hessian(head_hessian, None, _DAMPING).upper.inverse().square().sum(0).cpu()
    embedding, scaled = embedding_hessian.diagonal().cpu(), head / _SCALES**2
    distortion = power * (_SCALES - 1) ** 2 * embedding * scaled / (embedding + scaled)
    rounding = power.mean() * scaled + (head + embedding).median() * power * _SCALES**2
    return _SCALES[(distortion + noise * rounding).argmin(0), 0]


def compute_tied_transform(scales: Tensor, hessian: Tensor, embedding_hessian: Tensor) -> Tensor:
    """Return the T for which W·T is best for both uses. `hessian` is their sum after scaling."""
    factor, scales = factor_hessian(hessian, None, _DAMPING), scales.to(hessian.device)
    correction = factor.unwhiten_weights(factor.whiten((scales - 1)[:, None] * embedding_hessian))
    return (scales.diag() - correction).cpu()
