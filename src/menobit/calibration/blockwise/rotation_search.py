"""Selecting a rotation of the residual stream, before the sensitivity analysis."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from menobit.algorithms.hessian import HessianAccumulator
from menobit.algorithms.rotation import (
    ResidualMapping,
    ResidualScaling,
    compute_principal_rotation,
    equalize_gains,
)
from menobit.algorithms.rotation_trial import RotationTrial
from menobit.data.batching import BATCH_TOKENS, TokenIds, create_batches
from menobit.evaluation.kl_evaluator import KlEvaluator
from menobit.infra.offload import OffloadStore
from menobit.infra.progress import Progress
from menobit.infra.workspace import Workspace
from menobit.models.execution.activation_stream import ActivationStream
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.tracing.residual_rotation import (
    OUTSIDE_BLOCKS,
    ResidualRotation,
    find_residual_mappings,
)
from menobit.nn.hooks import record_calls

_MIN_SEQUENCE_COUNT, _CHANNELS_PER_SEQUENCE = 8, 128
_TRIAL_BLOCK_COUNT = 3
_MAX_LOSS_RATIO = 0.98  # to the loss without a rotation
# Outlier channels are not rotated: their bfloat16 and quantization errors would reach all others.
_ACTIVATION_OUTLIER_SHARE = 0.05  # of the residual stream's squared norm
_WEIGHT_OUTLIER_RATIO = 4.0  # to the median channel's squared weights
# With a tied head, a channel is rotated only if its final norm gain is this close to the median.
_GAIN_RATIOS = (1.5, 1.25, 1.1)
_MAX_KL, _SCORED_LENGTH = 5e-4, 128  # of the rotated float model, and tokens of each sequence


def select_rotation(
    model: BlockwiseModel, data: list[TokenIds], seed: int, workspace: Workspace, progress: Progress
) -> ResidualRotation | None:
    """Return None unless the architecture allows one that lowers the loss and keeps the logits."""
    if not (mappings := find_residual_mappings(model)):
        return None
    count = max(_MIN_SEQUENCE_COUNT, model.source.hidden_size // _CHANNELS_PER_SEQUENCE)
    scored = {"": [ids[:_SCORED_LENGTH] for ids in data[:_MIN_SEQUENCE_COUNT]]}

    def search_rotation() -> dict[str, Any] | None:
        search = _RotationSearch(model, mappings)
        search.collect_statistics(data[:count], workspace.offload_store, progress)
        evaluator = KlEvaluator(model.source, scored, model.device)
        for rotation in search.iterate_rotations(seed):
            if rotation.scaling:
                advance = progress("Checking the rotation", evaluator.count_steps(1))
                rotated = rotation.apply_to(evaluator.create_model())
                if not evaluator.measure_kl(rotated, advance) <= _MAX_KL:
                    continue
            return rotation.to_record()
        return None

    task = partial(workspace.process_group.run_on_rank_zero, search_rotation)
    record = workspace.resume_store.get_or_compute("rotation", task)
    return ResidualRotation.from_record(mappings, record) if record else None


class _RotationSearch:
    """Statistics of the weights that read the residual stream, and of the stream itself."""

    def __init__(self, model: BlockwiseModel, mappings: Mapping[str, ResidualMapping]) -> None:
        self._model, self._mappings = model, mappings
        width = model.source.shapes[model.source.embedding][1]
        self._row_covariance = HessianAccumulator(width, model.device)
        self._max_shares = torch.zeros(width)  # of the stream's squared norm, at any depth
        self._trials: list[RotationTrial] = []
        self._first_inputs: dict[str, Tensor] = {}  # of the first block's norms

    def collect_statistics(
        self, sequences: list[TokenIds], store: OffloadStore, progress: Progress
    ) -> None:
        model, depth, count = self._model, len(self._model.blocks), _TRIAL_BLOCK_COUNT
        # A trial needs one batch for its Hessian, and another to measure the loss on.
        batch_tokens = min(BATCH_TOKENS[model.device.type], sum(map(len, sequences)) // 2)
        stream = ActivationStream(model, create_batches(sequences, batch_tokens), store)
        stream.embed_batches(model.read_weight)
        trial_indices = {depth * (2 * index + 1) // (2 * count) for index in range(count)}
        advance = progress("Selecting a rotation", depth)
        for index, block in enumerate(model.blocks):
            self._run_block(block, stream, index in trial_indices)
            advance(1)
        self._record_activations(stream.hidden[0])
        stream.hidden.clear()

    def iterate_rotations(self, seed: int) -> Iterator[ResidualRotation]:
        """Yield useful rotations of ever fewer channels, down to half of them."""
        covariance, source = self._row_covariance.compute_hessian(), self._model.source
        powers = covariance.diagonal().cpu()
        is_inlier = self._max_shares < _ACTIVATION_OUTLIER_SHARE
        is_inlier &= powers < _WEIGHT_OUTLIER_RATIO * powers.median()
        [norm], is_tied = self._mappings[OUTSIDE_BLOCKS].norms, source.head == source.embedding
        weight, masks = source.read_tensor(norm.weight_name), [is_inlier]
        if is_tied:
            ratios = (gains := weight + norm.gain_offset) / gains.median()
            masks = [is_inlier & (ratios < limit) & (ratios > 1 / limit) for limit in _GAIN_RATIOS]
        for mask in masks:
            if mask.float().mean() < 0.5:
                return
            rotation = compute_principal_rotation(covariance, mask.nonzero()[:, 0], seed)
            losses = torch.tensor([trial.compute_loss_ratio(rotation) for trial in self._trials])
            if not losses.nanmean() < _MAX_LOSS_RATIO:
                return
            scaling, inputs = None, self._first_inputs
            if is_tied:
                _, scales = equalize_gains(norm, weight, rotation.channels)
                norms = {n: float((x * scales).norm(dim=1).median()) for n, x in inputs.items()}
                scaling = ResidualScaling(scales, norms)
            yield ResidualRotation(self._mappings, rotation, scaling)

    def _run_block(self, block: str, stream: ActivationStream, has_trials: bool) -> None:
        model, norms = self._model, self._mappings[block].norms
        weights, trials = model.read_block(block), {}
        for norm in norms:
            gains = weights[norm.weight_name] + norm.gain_offset
            matrices = [weights[name] for name in norm.matrices]
            for matrix in matrices:
                self._row_covariance.add_batch(normalize(matrix * gains).to(model.device))
            if has_trials:
                trials[norm.producer] = RotationTrial(matrices, gains, model.device)
        modules = {n.producer: model.get_module(f"{block}.{n.weight_name}") for n in norms}

        @contextmanager
        def record_norm_inputs(batch: int) -> Iterator[None]:
            with record_calls(modules) as calls:
                yield
            for name, trial in trials.items():
                trial.add_batch(_normalize_rows(calls[name][0]))
            if not batch:
                inputs = {name: self._record_activations(calls[name][0]) for name in calls}
                self._first_inputs = self._first_inputs or inputs

        with model.load_block(block, weights):
            model.run_batches(block, stream.hidden, record_norm_inputs)
        self._trials += trials.values()

    def _record_activations(self, states: Tensor) -> Tensor:
        directions = _normalize_rows(states).cpu()
        self._max_shares = self._max_shares.maximum(directions.square().mean(0))
        return directions


def _normalize_rows(states: Tensor) -> Tensor:
    return normalize(states.flatten(0, -2).float())
