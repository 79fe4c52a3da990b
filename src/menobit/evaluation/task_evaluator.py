"""Scoring a model that is not a causal language model against its original."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from menobit.data.task_dataset import Domains
from menobit.errors import MenobitError
from menobit.evaluation import task_metrics
from menobit.evaluation.metrics import EvaluationResult
from menobit.infra.progress import Advance
from menobit.models.execution.stored_model import load_module
from menobit.models.execution.task_runner import ClassLogits, TaskRunner
from menobit.models.loading.task_detection import TaskKind
from menobit.sizes import ceil_div

_MAX_KEPT_VALUES = 100_000_000  # of all outputs. Above it, each sample keeps fewer positions.
_COMPARISONS = {
    TaskKind.EMBEDDING: task_metrics.compare_embeddings,
    TaskKind.SCORING: task_metrics.compare_scores,
}


class TaskEvaluator:
    """Keeps the original's outputs, so that only one model at a time need be in memory."""

    def __init__(
        self, runner: TaskRunner, domains: Domains, device: torch.device, advance: Advance
    ) -> None:
        """`advance` counts the samples of the original, and then of each candidate."""
        self._runner, self._device, self._advance = runner, device, advance
        source = runner.source
        original = load_module(source, source.read_tensor, device)
        self._domains = {d: runner.add_decoder_inputs(original, domains[d]) for d in domains}
        self._expected = self._compute_outputs(original, source.name)

    def score_model(self, model: Any, name: str) -> EvaluationResult:
        compare = _COMPARISONS.get(self._runner.kind, task_metrics.compare_classes)
        actual = self._compute_outputs(model, name)
        observations = {d: [*compare(self._expected[d], actual[d])] for d in self._domains}
        domains = {d: task_metrics.summarize_observations(observations[d]) for d in observations}
        score = task_metrics.summarize_observations([*chain.from_iterable(observations.values())])
        return EvaluationResult(score, domains, changes=[], answers=[])

    def _compute_outputs(self, model: Any, name: str) -> dict[str, list[Tensor]]:
        """Return each sample's outputs as `[positions, width]`."""
        max_size = _MAX_KEPT_VALUES // sum(map(len, self._domains.values()))
        outputs = {}
        for domain, samples in self._domains.items():
            by_index = {}
            for indices, features in self._runner.iterate_batches(samples, self._device):
                output = self._runner.run_model(model, **features)
                values = output.logits if isinstance(output, ClassLogits) else output
                if not values.isfinite().all():
                    raise MenobitError(f"The outputs of {name} are not finite.")
                for index, sample in zip(indices, values.cpu(), strict=True):
                    rows = sample.reshape(-1, sample.shape[-1])
                    by_index[index] = rows[:: ceil_div(rows.numel(), max_size)].clone()
                self._advance(len(indices))
            outputs[domain] = [by_index[index] for index in range(len(samples))]
        return outputs
