"""Estimates of a run's time, memory and disk, from tensor shapes and a matmul benchmark."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import chain
from timeit import Timer

import torch

from menobit.calibration.blockwise.backward import count_dense_rows
from menobit.calibration.expert_batches import count_working_bytes, get_batch_bytes
from menobit.calibration.fisher import select_block_size
from menobit.data.batching import BATCH_TOKENS, SEQUENCE_LENGTH
from menobit.formats.rotated import RotatedFormat
from menobit.formats.tiers import flatten_formats
from menobit.infra.offload import HEAP_SLACK_BYTES
from menobit.infra.precision import get_compute_dtype, get_matmul_dtype
from menobit.models.execution.attention import CHUNKED_ATTENTION
from menobit.models.loading.expert_usage import compute_active_fraction, count_active_weights
from menobit.models.tracing.generation_support import get_answer_length
from menobit.models.tracing.model_trace import trace_model
from menobit.pipeline.recipe import ROTATED
lazy from menobit.pipeline.plan import BlockwisePlan, Plan

_PROCESS_BYTES = 1050e6  # the libraries, and kernel compilation on a first run
# On a GPU, the solver stacks matrices and keeps several float32 buffers for a chunk of them.
_GPU_SOLVER_BYTES_PER_WEIGHT, _GPU_SOLVER_WEIGHTS = 24, 1 << 27
_STORED_BYTES_PER_CODE = 1.15  # with its share of the scales
_USABLE_FRACTION = 0.8  # of spare memory; the rest is lost to heap fragmentation
# Each stage's cost per token, in forward passes at the machine's peak matmul rate.
_SENSITIVITY_COST = _COST_PER_STREAM = 2.0
_TUNING_COST, _VERIFICATION_COST, _GRADIENT_COST = 3.0, 2.5, 4.5
_ATTENTION_COST = 2.0  # of its multiplications: they are small matmuls around a softmax
_INT16_SPEEDUP = 1.5  # over float32
_ROTATION_COUNT = 4  # times that each weight is read and rotated
# Seconds per weight, on one core. The first is for reading, factorizing, packing and checking.
_BASE_SECONDS, _SCALE_CANDIDATE_SECONDS, _SWEEP_SECONDS, _TRELLIS_SECONDS = 1e-7, 2e-9, 5e-9, 3e-7
_STARTUP_SECONDS, _BLOCK_CALL_SECONDS = 8.0, 1e-3


@dataclass(frozen=True)
class Estimates:
    """Estimates for each process."""

    seconds: float
    memory_bytes: int
    disk_bytes: int  # an upper bound on the output and the work directory together
    least_memory_bytes: int  # with everything offloaded that can be
    spare_bytes: int  # the memory that is left for tensors that could be offloaded


@dataclass(frozen=True)
class Footprint:
    """The bytes that one stage needs."""

    resident: float  # in memory, whatever the limit
    offloadable: float  # in memory up to the limit, and otherwise on disk
    stored: float  # on disk at the end of the stage, including the earlier stages' records


class Workload(ABC):
    """The token counts and dimensions that determine a plan's costs on each rank."""

    def __init__(self, plan: Plan, lengths: list[int], held_out_tokens: int) -> None:
        """`lengths` are the token counts of the calibration sequences."""
        self._plan, self._held_out_tokens = plan, held_out_tokens
        config, rank_count = plan.config, plan.process_group.size
        self._rotated_width = (plan.recipe.stream == ROTATED) * plan.source.hidden_size
        formats = [*chain.from_iterable(map(flatten_formats, plan.candidate_formats.values()))]
        self._has_trellis = any(format.has_own_rotation for format in formats)
        self._has_hadamard = any(isinstance(format, RotatedFormat) for format in formats)
        self._tokens = sum(lengths) / rank_count
        self._sensitivity_tokens = sum(lengths[: config.sensitivity_sequence_count]) / rank_count
        self._gradient_tokens = sum(lengths[: config.gradient_sequence_count]) / rank_count
        self._length = max(lengths, default=0)
        self._batch_tokens = max(BATCH_TOKENS[plan.device.type], self._length)
        self._tuning_tokens = SEQUENCE_LENGTH * config.tuning_sequence_count

    def compute_estimates(self, output_bytes: int) -> Estimates:
        stages = self._estimate_footprints(output_bytes)
        base = _PROCESS_BYTES + 4 * self._rotated_width**2
        minimum = base + max(stage.resident for stage in stages)
        spare = max(0, self._plan.memory - minimum - HEAP_SLACK_BYTES) * _USABLE_FRACTION
        peak = base + max(stage.resident + min(spare, stage.offloadable) for stage in stages)
        disk = max(stage.stored + max(0, stage.offloadable - spare) for stage in stages)
        disk += self._plan.target.projector_bytes
        return Estimates(self._estimate_seconds(), *map(int, (peak, disk, minimum, spare)))

    @abstractmethod
    def _estimate_footprints(self, output_bytes: int) -> list[Footprint]:
        """Return those of the stages."""

    def _count_stored_bytes(self, output_bytes: int) -> float:
        """A code takes a byte in the work directory, and an unquantized parameter float32."""
        total = self._plan.source.stored_parameter_count
        quantized = sum(map(math.prod, self._plan.target.matrices.values()))
        in_float_formats = max(0, output_bytes - total)
        return _STORED_BYTES_PER_CODE * quantized + in_float_formats + 4 * (total - quantized)

    def _estimate_seconds(self) -> float:
        source, device, config = self._plan.source, self._plan.device, self._plan.config
        passes = self._tokens * _COST_PER_STREAM * (1 + config.correct_upstream_error)
        passes += self._sensitivity_tokens * _SENSITIVITY_COST
        passes += self._gradient_tokens * _GRADIENT_COST
        # The costs per token include attention at the default length, which tuning keeps.
        extra_keys = max(0, self._length - SEQUENCE_LENGTH) * len(source.blocks)
        attention_macs = passes * extra_keys * source.hidden_size * _ATTENTION_COST
        passes += self._tuning_tokens * _TUNING_COST
        float32_passes = self._held_out_tokens * _VERIFICATION_COST
        float32_passes += self._rotated_width * _ROTATION_COUNT
        search = _SCALE_CANDIDATE_SECONDS * config.scale_candidate_count
        search += _SWEEP_SECONDS * config.annealing_sweep_count
        search = _TRELLIS_SECONDS if self._has_trellis else search
        search *= device.type != "cuda"  # CUDA searches while the host reads and packs
        # Python's overhead for each call of a block does not depend on the block's size.
        calls = passes / self._batch_tokens
        overhead = _STARTUP_SECONDS + _BLOCK_CALL_SECONDS * calls * len(source.blocks)
        rate = _measure_macs_per_second(device, get_compute_dtype(device))
        attention_seconds = attention_macs / rate
        rate *= _INT16_SPEEDUP if get_matmul_dtype(device) == torch.int16 else 1
        per_token = passes / rate + float32_passes / _measure_macs_per_second(device, torch.float32)
        per_weight = (_BASE_SECONDS + search) / torch.get_num_threads()
        return (
            overhead
            + attention_seconds
            + self._count_active_weights() * per_token
            + source.stored_parameter_count * per_weight
        )

    def _count_active_weights(self) -> float:
        """Return the weights that multiply a token, which reaches only some of the experts."""
        return count_active_weights(self._plan.source)


class BlockwiseWorkload(Workload):
    def __init__(self, plan: BlockwisePlan) -> None:
        held_out_tokens = sum(map(len, chain.from_iterable(plan.dataset.held_out.values())))
        super().__init__(plan, [*map(len, plan.dataset.sequences)], held_out_tokens)

    def _estimate_footprints(self, output_bytes: int) -> list[Footprint]:
        """Estimate sensitivity analysis, quantization, tuning and verification."""
        source, device, config = self._plan.source, self._plan.device, self._plan.config
        # Element counts. float32 is assumed, since only the real weights show if bfloat16 works.
        depth, width = len(source.blocks), trace_model(source).dataflow.width
        vocabulary_size, embedding_width = source.shapes[source.embedding]
        embedding = vocabulary_size * embedding_width
        shapes = [source.shapes[name] for name in source.matrices]
        max_columns, max_matrix = max(shape[1] for shape in shapes), max(map(math.prod, shapes))
        block_sizes = Counter[str]()
        for name, shape in source.shapes.items():
            block_sizes[source.get_block(name)] += math.prod(shape)
        block = max(block_sizes[name] for name in source.blocks)
        dense_rows, rows = count_dense_rows(source), sum(rows for rows, _ in shapes)
        block_rows = (dense_rows + compute_active_fraction(source) * (rows - dense_rows)) / depth
        stream_count = 1 + config.correct_upstream_error

        # Everything below is in bytes.
        batch = 4 * self._batch_tokens * (block_rows + 4 * width)
        forward_scores, backward_scores = self._count_attention_bytes()
        output_factors = self._count_output_factor_bytes(width)
        attempt_count = 2 if self._plan.max_kl else 1  # a search keeps its best attempt
        stored = attempt_count * self._count_stored_bytes(output_bytes) + output_factors
        stored += 3 * 4 * embedding_width**2  # the Hessians of the embedding and the head
        # A Hessian and its Cholesky factor, and both again in a rotated basis.
        hessians: float = max_columns**2 * (9 + 9 * self._has_trellis + 16 * self._has_hadamard)
        hessians += 8 * max_matrix * self._has_hadamard
        expert_batch, expert_states = self._count_expert_bytes()
        hessians += expert_batch
        resident_states = 0 if device.type == "cpu" else expert_states  # a GPU cannot offload them
        if device.type != "cpu":
            hessians += _GPU_SOLVER_BYTES_PER_WEIGHT * min(block, _GPU_SOLVER_WEIGHTS)

        states = 4 * width * self._sensitivity_tokens
        block_inputs = 2 * width * self._gradient_tokens * (depth + 1)
        backward = 6 * block + (8 * output_factors + block_inputs) / depth + 4 * batch
        forward = 8 * block + hessians + 8 * max_matrix + forward_scores
        forward += resident_states * self._sensitivity_tokens / (self._tokens or 1)
        resident = max(forward, backward + backward_scores)
        sensitivity = Footprint(resident, states, block_inputs + output_factors + 2 * states)

        states = 4 * width * self._tokens * stream_count
        branches = 4 * self._tokens * (2 * width * stream_count + max_columns)
        branches += expert_states - resident_states
        weights = (2 + 4 * stream_count) * block + (10 + 7 * stream_count) * max_matrix
        resident = weights + hessians + resident_states + batch + forward_scores
        quantization = Footprint(resident, states + branches, stored + 2 * states)

        tuning = Footprint(0, 0, stored)
        if states := 2 * 4 * width * self._tuning_tokens:  # an upper bound: a low KL skips tuning
            offloadable = 4 * (source.stored_parameter_count + embedding) + states
            resident = max(12 * embedding, 8 * block + 4 * batch)
            tuning = Footprint(resident, offloadable, stored + states)

        heads = embedding * (8 + 8 * self._has_hadamard + 4 * len({source.embedding, source.head}))
        resident = max(heads + 12 * SEQUENCE_LENGTH * vocabulary_size, 8 * (block + embedding))
        answer_length = get_answer_length(source, config.max_answer_tokens, device)
        all_blocks = 4 * block * depth if answer_length else 0
        # Each model's hidden states have a snapshot and its successor, and the original's are kept.
        states = attempt_count * 5 * 4 * width * self._held_out_tokens
        verification = Footprint(resident, all_blocks, stored + output_bytes + states)
        return [sensitivity, quantization, tuning, verification]

    def _count_attention_bytes(self) -> tuple[float, float]:
        """Return what longer sequences add to a block's attention scores: forward, and backward."""
        source = self._plan.source
        head_count = getattr(source.config, "num_attention_heads", None) or 0
        scores = 4 * head_count * max(0, self._length**2 - SEQUENCE_LENGTH**2)
        if trace_model(source).attention == CHUNKED_ATTENTION:
            return 0, scores  # autograd keeps the causal half, and the heap as much again
        return 3 * scores, 4 * scores  # eager attention has whole matrices

    def _count_expert_bytes(self) -> tuple[float, float]:
        """Return a batch of experts' working memory, and the activations that are cached for it.

        Those are each stream's inputs to the mixture, its outputs, and the batch's hidden units.
        """
        source, depth = self._plan.source, len(self._plan.source.blocks)
        shapes = [source.shapes[name] for name in source.matrices if name in source.expert_parts]
        if not shapes:
            return 0, 0
        total = sum(count_working_bytes([shape]) for shape in shapes) / depth
        batch = min(total, get_batch_bytes(self._plan.device))
        unit_count = sum(columns for rows, columns in shapes if rows == source.hidden_size) / depth
        # Only the larger of an expert's two layer groups counts against a batch's limit.
        unit_count *= compute_active_fraction(source) * min(1, 2 * batch / total)
        width_count = 2 + self._plan.config.correct_upstream_error
        return batch, 4 * self._tokens * (width_count * source.hidden_size + unit_count)

    def _count_output_factor_bytes(self, width: int) -> int:
        """Return an upper bound: not every matrix of `width` rows writes to the residual stream."""
        source, tokens = self._plan.source, self._gradient_tokens * self._plan.process_group.size
        names = (name for name in source.matrices if name not in source.expert_parts)
        counts, total = Counter(source.shapes[name][0] for name in names), count_dense_rows(source)
        sizes = {
            rows: min(rows, select_block_size(total, tokens, rows == width)) for rows in counts
        }
        return sum(count * rows * sizes[rows] for rows, count in counts.items())


@cache
def _measure_macs_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    timer = Timer(lambda: (matrix @ matrix.T)[0, 0].item())  # item() waits for a GPU
    return size**3 / min(timer.repeat(repeat=4, number=1))
