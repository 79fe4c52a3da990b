"""How far a module's outputs have moved from those that it gave earlier."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from menobit.calibration.in_memory.batches import Batch, compute_outputs
from menobit.errors import MenobitError
from menobit.evaluation.divergence import compute_kl_and_agreement


@dataclass(frozen=True)
class OutputChange:
    error: float  # ‖new − old‖ / ‖old‖
    worst_error: float  # of any output; the other fields are of the first
    cosine: float  # the mean, along the last axis
    agreement: float  # how often the largest entry of the last axis is the same
    kl: float | None  # if the output is named `logits`
    held_out: bool  # or else measured on the calibration batches themselves


class ReferenceOutputs:
    """A model's outputs before it is quantized."""

    def __init__(self, model: nn.Module, batches: list[Batch], held_out: bool) -> None:
        self._model, self._batches, self._held_out = model, batches, held_out
        self._outputs = [self._compute_output_rows(batch)[0] for batch in batches]
        if not all(rows.isfinite().all() for outputs in self._outputs for rows in outputs):
            raise MenobitError("The model's outputs hold NaN or infinity before any rounding.")

    def measure_change(self) -> OutputChange | None:
        squares: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2))  # of error, and of output
        totals, row_count, is_logits = torch.zeros(3, dtype=torch.float64), 0, False
        for batch, references in zip(self._batches, self._outputs, strict=True):
            outputs, is_logits = self._compute_output_rows(batch)
            for index, (old, new) in enumerate(zip(references, outputs, strict=False)):
                if new.shape != old.shape:  # as a detector's boxes may be
                    continue
                squares[index] += torch.stack([(new - old).square().sum(), old.square().sum()])
                if index == 0:
                    cosine = float(torch.cosine_similarity(old, new, dim=1, eps=1e-30).sum())
                    totals += torch.tensor([cosine, *compute_kl_and_agreement(old, new)])
                    row_count += len(old)
        if not row_count:
            return None
        errors = {i: float((error / (size or 1)).sqrt()) for i, (error, size) in squares.items()}
        cosine, kl, agreement = (totals / row_count).tolist()
        kl = kl if is_logits else None
        return OutputChange(errors[0], max(errors.values()), cosine, agreement, kl, self._held_out)

    def _compute_output_rows(self, batch: Batch) -> tuple[list[Tensor], bool]:
        """Outputs of one number per sample are compared across the batch."""
        outputs, is_logits = compute_outputs(self._model, batch)
        rows = (x.reshape(-1, x.shape[-1] if x.shape[-1] > 1 else x.numel()) for x in outputs)
        return [values.float().cpu() for values in rows], is_logits
