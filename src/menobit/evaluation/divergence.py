"""Per-token KL divergence between reference and quantized logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from menobit.infra.transfers import move_to_host
from menobit.kernels.scoring.softmax import reduce_logits

_LOGITS_CHUNK_SIZE = 1 << 24  # bounds the temporaries of `_reduce_logits_in_torch`


class Divergence(NamedTuple):
    """Per-token statistics. Each field has shape `[tokens]`."""

    kl: Tensor  # KL(reference ‖ quantized), in nats
    reference_top: Tensor  # the argmax token
    quantized_top: Tensor
    reference_nll: Tensor  # the negative log-probability of the target token
    quantized_nll: Tensor
    reference_top_probability: Tensor
    reference_stop_probability: Tensor  # summed over the stop tokens
    quantized_stop_probability: Tensor

    @classmethod
    def concatenate(cls, parts: Sequence[Divergence]) -> Divergence:
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def top1_agreement(self) -> float:
        """The fraction of tokens at which both models have the same argmax."""
        return int((self.reference_top == self.quantized_top).sum()) / len(self.kl)


def compute_divergence(
    reference: Tensor, quantized: Tensor, targets: Tensor, stop_ids: Tensor | None = None
) -> Divergence:
    """Compare two models' logits `[tokens, vocabulary]`."""
    if reference.is_mps:  # it has no float64
        return compute_divergence(*move_to_host((reference, quantized, targets, stop_ids)))
    is_supported = reference.is_cpu and reference.dtype == quantized.dtype == torch.float32
    reduce = reduce_logits if is_supported else _reduce_logits_in_torch
    p_top, p_normalizer, difference = reduce(reference, quantized)
    q_top, q_normalizer, _ = reduce(quantized, reference)
    p_nll = p_normalizer - reference.gather(1, targets[:, None])[:, 0]
    q_nll = q_normalizer - quantized.gather(1, targets[:, None])[:, 0]
    kl = difference + (q_normalizer - p_normalizer)
    stop_ids = targets[:0] if stop_ids is None else stop_ids
    confidence = (reference.gather(1, p_top[:, None])[:, 0] - p_normalizer).exp()
    p_stop = (reference[:, stop_ids] - p_normalizer[:, None]).exp().sum(1)
    q_stop = (quantized[:, stop_ids] - q_normalizer[:, None]).exp().sum(1)
    statistics = (values.float() for values in (p_nll, q_nll, confidence, p_stop, q_stop))
    return Divergence(kl.float(), p_top, q_top, *statistics)


def compute_kl_and_agreement(reference: Tensor, quantized: Tensor) -> tuple[float, float]:
    """Return KL(reference ‖ quantized) summed over rows, and the count with the same argmax."""
    targets = reference.new_zeros(len(reference), dtype=torch.long)
    rows = compute_divergence(reference, quantized, targets)
    return max(float(rows.kl.sum()), 0.0), float((rows.reference_top == rows.quantized_top).sum())


def _reduce_logits_in_torch(logits: Tensor, others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reduce_logits` on any device. Its sums are float64, since the KL is a difference."""
    row_count, chunks = max(1, _LOGITS_CHUNK_SIZE // logits.shape[1]), []
    for rows, other_rows in zip(logits.split(row_count), others.split(row_count), strict=True):
        maximum, top = rows.max(-1)
        weights = (rows - maximum[:, None]).exp_()
        total = weights.sum(-1, dtype=torch.float64)
        difference = weights.mul_(rows - other_rows).sum(-1, dtype=torch.float64)
        chunks.append((top, maximum + total.log(), difference / total))
    top, normalizer, difference = map(torch.cat, zip(*chunks, strict=True))
    return top, normalizer, difference
