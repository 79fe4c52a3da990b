"""The token count and the costs of a model that is calibrated whole, in memory."""

import math
from itertools import chain

from menobit.calibration.config import CalibrationConfig
from menobit.calibration.fisher import select_block_size
from menobit.data.batching import SEQUENCE_LENGTH
from menobit.models.execution.task_runner import Modality, TaskRunner
from menobit.pipeline.estimates import Footprint, Workload
lazy from menobit.pipeline.plan import TaskPlan

# Suspended forward passes keep every sample's activations, so a large model gets fewer tokens.
_ACTIVATION_BYTES, _MIN_TOKEN_COUNT = 6e9, 16 * SEQUENCE_LENGTH
_STATES_PER_TOKEN = 6  # hidden states that a block keeps alive, besides its widest input
_BACKWARD_TOKENS, _BYTES_PER_GRADIENT = 1500, 16
_AUDIO_MULTIPLE = 3  # a clip has many frames, but few tokens of text


def select_token_count(runner: TaskRunner, config: CalibrationConfig) -> int:
    count = config.sequence_count * SEQUENCE_LENGTH
    count *= _AUDIO_MULTIPLE if runner.modality == Modality.AUDIO else 1
    limit = max(_ACTIVATION_BYTES, 2 * runner.source.parameter_count)
    return min(count, max(_MIN_TOKEN_COUNT, int(limit / _count_token_bytes(runner, config))))


def _count_token_bytes(runner: TaskRunner, config: CalibrationConfig) -> int:
    source = runner.source
    max_columns = max(math.prod(source.shapes[name][1:]) for name in source.matrices)
    width = source.hidden_size or max_columns
    return 4 * (max_columns + _STATES_PER_TOKEN * width) * (1 + config.correct_upstream_error)


class TaskWorkload(Workload):
    def __init__(self, plan: TaskPlan) -> None:
        count_tokens = plan.encoder.count_tokens
        sequence_count = sum(map(count_tokens, plan.dataset.samples)) // SEQUENCE_LENGTH
        held_out = sum(map(count_tokens, chain.from_iterable(plan.dataset.held_out.values())))
        super().__init__(plan, [SEQUENCE_LENGTH] * sequence_count, held_out)

    def _estimate_footprints(self, output_bytes: int) -> list[Footprint]:
        """Quantization keeps the original's weights beside the dequantized ones."""
        plan, source = self._plan, self._plan.source
        shapes = [plan.target.matrices[name] for name in plan.target.matrices]
        max_columns, max_matrix = max(shape[1] for shape in shapes), max(map(math.prod, shapes))
        row_count = sum(source.shapes[n][0] for n in source.matrices if n not in source.tables)
        solver = max_columns**2 * (9 + 9 * self._has_trellis) + 24 * max_matrix
        stored = (2 if plan.max_kl else 1) * self._count_stored_bytes(output_bytes) + output_bytes
        backward = 4 * source.parameter_count + _BACKWARD_TOKENS * _BYTES_PER_GRADIENT * row_count
        activations = self._tokens * _count_token_bytes(plan.encoder, plan.config)
        quantization = 8 * source.parameter_count + activations + solver
        stored += row_count * select_block_size(row_count, self._gradient_tokens, False)
        return [Footprint(max(backward, quantization), 0, stored)]

    def _count_active_weights(self) -> float:
        source = self._plan.source
        return super()._count_active_weights() - sum(
            math.prod(source.shapes[n]) for n in source.tables
        )
