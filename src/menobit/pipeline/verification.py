"""Writing the output, reloading it, checking its tensors and scoring it against the original."""

import math
from functools import cache, partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from menobit.calibration.blockwise.store import ParameterStore
from menobit.data.batching import TokenIds
from menobit.data.dataset import USER_DOMAIN
from menobit.errors import MenobitError
from menobit.evaluation.behavior import GREEDY_LENGTH, list_answer_sequences, summarize_behavior
from menobit.evaluation.bfloat16_floor import measure_bfloat16_kl, select_bfloat16_sample
from menobit.evaluation.kl_evaluator import (
    CandidateScores,
    ForwardOutput,
    KlEvaluator,
    cache_head_weight,
)
from menobit.evaluation.metrics import EvaluationResult, summarize_scores
from menobit.evaluation.scoring_dtype import needs_rescoring, select_scoring_dtype
from menobit.infra.parallel_map import parallel_for_each
from menobit.infra.progress import Progress
from menobit.infra.resume_store import compute_digest
from menobit.infra.workspace import Workspace
from menobit.models.execution.blockwise_model import WeightReader
from menobit.models.tracing.generation_support import get_answer_length
from menobit.pipeline.plan import Plan


def write_and_verify(
    plan: Plan,
    store: ParameterStore,
    path: Path,
    workspace: Workspace,
    progress: Progress,
    matmul_kl: float,
    estimated_kl: float,
) -> EvaluationResult:
    """Write the output and score it. Unless the effort is fast, also on the original's answers."""
    source, held_out, process_group = plan.source, plan.dataset.held_out, plan.process_group
    length = get_answer_length(source, plan.config.max_answer_tokens, plan.device)
    is_thorough = plan.config.max_answer_tokens >= GREEDY_LENGTH
    write_once = cache(partial(write_output, plan, store, path))

    def score_output(
        stage: str, sequences: dict[str, list[TokenIds]], length: int, dtype: torch.dtype
    ) -> CandidateScores:
        """Write and run the output on rank 0, while another rank, if any, runs the original."""
        offload_store, key = workspace.offload_store, (sequences, length, dtype, is_thorough)
        options = length, offload_store, dtype, is_thorough
        evaluator = KlEvaluator(source, sequences, plan.device, *options)
        step_count = evaluator.count_steps(1, with_reference=process_group.size == 1)
        advance = progress(stage, step_count)
        models = [evaluator.create_reference()]

        def run_quantized() -> ForwardOutput:
            write_once()
            model, read = plan.target.open_output(path).open_blockwise(plan.device, dtype)
            if sequences is held_out:  # the first pass
                read = store.wrap_with_checks(read, plan.target.approximated)
            models.append(cache_head_weight(model, read))
            namespace = store.resume_store.rank_local.create_namespace("verifying", *key)
            return evaluator.run_forward(models[1], advance, namespace)

        def run_reference() -> ForwardOutput:
            namespace = workspace.resume_store.rank_local.create_namespace("original", *key)
            task = partial(evaluator.run_forward, models[0], advance, namespace)
            return namespace.get_or_compute("pass", task)

        quantized, reference = process_group.distribute_tasks([run_quantized, run_reference])
        score_outputs = partial(evaluator.score_outputs, models, [reference, quantized], advance)
        if _should_broadcast_head(plan):
            model, read = models.pop() if models[1:] else (evaluator.create_model(), None)
            models.append((model, partial(_broadcast_parameter, plan, read)))
            [scores] = score_outputs(process_group)
        else:
            [scores] = process_group.run_on_rank_zero(score_outputs)
        if not scores.is_finite:
            raise MenobitError("The written file's logits are not finite, so it was discarded.")
        return scores

    token_count = sum(map(len, chain.from_iterable(held_out.values())))
    dtype = select_scoring_dtype(plan.device, matmul_kl, estimated_kl, token_count)
    scores, answer_scores = score_output("Verifying", held_out, length, dtype), None
    if needs_rescoring(dtype, matmul_kl, scores.mean_kl, token_count):
        scores = score_output("Verifying", held_out, length, torch.float32)
    if is_thorough and (sequences := list_answer_sequences(scores)):
        answer_scores = score_output("Scoring answers", sequences, 0, torch.float32)
    bfloat16_kl = _load_or_measure_bfloat16_kl(plan, workspace, progress) if is_thorough else None
    behavior = summarize_behavior(scores, length, answer_scores, bfloat16_kl)
    return summarize_scores(scores, behavior, source.tokenizer, private_prefix=USER_DOMAIN)


def write_output(plan: Plan, store: ParameterStore, path: Path) -> None:
    """Pack and write in threads, which together hold the embedding and head, or as much."""
    source = plan.source
    sizes = {name: math.prod(shape) for name, shape in source.shapes.items()}
    block_sizes = {name: size for name, size in sizes.items() if source.get_block(name)}
    max_weights = sizes.get(source.embedding, 0) + sum(block_sizes.values()) // (
        len(source.blocks) or 1
    )
    with plan.target.open_writer(path, store.formats) as writer:

        def write_parameter(name: str) -> None:
            writer.write(name, store.read_parameter(name))

        store.set_writer_ranges(writer, source.blocks if plan.target.settings.kv_cache else ())
        parallel_for_each(write_parameter, [name for name in sizes if name not in block_sizes])
        thread_count = max(1, max_weights // max(block_sizes.values(), default=1))
        parallel_for_each(write_parameter, [*block_sizes], thread_count)


def _load_or_measure_bfloat16_kl(plan: Plan, workspace: Workspace, progress: Progress) -> float:
    sample = select_bfloat16_sample(plan.dataset.held_out)
    measure_kl = partial(measure_bfloat16_kl, plan.source, sample, plan.device, progress)
    task = partial(plan.process_group.run_on_rank_zero, measure_kl)
    return workspace.resume_store.get_or_compute(f"bfloat16 KL of {compute_digest(sample)}", task)


def _should_broadcast_head(plan: Plan) -> bool:
    """A GPU scores faster than it sends a head, and a directory's head needs its files to run."""
    return plan.device.type == "cpu" and not plan.target.writes_directory


def _broadcast_parameter(plan: Plan, read: WeightReader | None, name: str) -> Tensor:
    """Return the values from rank 0, which alone has `read`. A reduction makes no copies."""
    values = read(name) if read else plan.source.read_tensor(name).zero_()
    return plan.process_group.all_reduce(values)
