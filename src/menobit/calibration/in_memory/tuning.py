"""The KL's gradient for the vectors of a language model in memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from menobit.algorithms.norm_tuning import compute_kl_and_gradient
from menobit.calibration.in_memory.batches import Batch, compute_outputs
from menobit.calibration.in_memory.parameters import require_gradients, swap_parameters
from menobit.nn.experts import SplitModule


class InMemoryTuningModel:
    def __init__(
        self, model: nn.Module, originals: Mapping[Tensor, Tensor], batches: list[Batch]
    ) -> None:
        self._model, self._originals, self._batches = model, originals, batches
        experts = (module for module in model.modules() if isinstance(module, SplitModule))
        fixed = {parameter for module in experts for parameter in module.parameters()}
        self._parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.ndim == 1 and parameter.is_floating_point() and parameter not in fixed
        }
        self.batch_count = len(batches)
        self.vectors: Mapping[str, Tensor] = {
            name: p.detach().float().cpu() for name, p in self._parameters.items()
        }

    def compute_kl(self, batch: int, read: Callable[[str], Tensor]) -> tuple[float, int]:
        expected = self._compute_reference_logits(batch)
        with self._use_vectors(read):
            kl, _ = compute_kl_and_gradient(expected, self._compute_logits(batch))
        return kl, expected.shape[:-1].numel()

    def iterate_gradients(
        self, batch: int, read: Callable[[str], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        expected, parameters = self._compute_reference_logits(batch), [*self._parameters.values()]
        with self._use_vectors(read), require_gradients(parameters):
            logits = self._compute_logits(batch)
            _, logit_gradient = compute_kl_and_gradient(expected, logits.detach())
            gradients = torch.autograd.grad(
                logits, parameters, logit_gradient, materialize_grads=True
            )
        return zip(self._parameters, (g.float().cpu() for g in gradients), strict=True)

    def _use_vectors(self, read: Callable[[str], Tensor]) -> AbstractContextManager[None]:
        return swap_parameters({p: read(name).to(p) for name, p in self._parameters.items()})

    def _compute_reference_logits(self, batch: int) -> Tensor:
        with swap_parameters(self._originals):
            return self._compute_logits(batch)

    def _compute_logits(self, batch: int) -> Tensor:
        return compute_outputs(self._model, self._batches[batch])[0][0]
