"""Scoring the candidates of `menobit.compare` for a causal language model."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain

import torch

from menobit.data.batching import TokenIds
from menobit.data.dataset import USER_DOMAIN
from menobit.errors import MenobitError
from menobit.evaluation.behavior import list_answer_sequences, summarize_behavior
from menobit.evaluation.bfloat16_floor import measure_bfloat16_kl, select_bfloat16_sample
from menobit.evaluation.divergence import Divergence
from menobit.evaluation.kl_evaluator import CandidateScores, KlEvaluator, ScoredSequence
from menobit.evaluation.llama_cpp_process import open_llama_cpp
from menobit.evaluation.metrics import EvaluationResult, summarize_scores
from menobit.evaluation.scoring_dtype import (
    measure_matmul_kl,
    needs_rescoring,
    select_scoring_dtype,
)
from menobit.infra.memory import get_available_memory
from menobit.infra.progress import Progress
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.generation_support import can_generate
from menobit.sizes import format_bytes
from menobit.targets.candidates import CandidateModel

type _Scores = dict[CandidateModel, CandidateScores]

_ANSWER_TOKENS = 64
_MAX_GENERATION_PARAMETERS = 2e9
_MAX_RESIDENT_HEAD_WEIGHTS = 3e8  # in total, for candidates that are scored together
# A guess of a candidate's KL from its size. It affects only which dtype is tried first.
_KL_AT_FIVE_BITS, _KL_RATIO_PER_BIT = 0.05, 1 / 3
# The error of int16 is measured only if that may pay off: for enough tokens in all passes, and if
# an error this small would be negligible.
_MIN_INT16_TOKENS, _MIN_MATMUL_KL = 4096, 2e-6


@dataclass(frozen=True, kw_only=True)
class CausalComparison:
    source: PretrainedModelReader
    sequences: dict[str, list[TokenIds]]
    with_answers: bool
    is_thorough: bool
    uses_llama_cpp: bool
    device: torch.device
    progress: Progress

    def score_models(self, models: list[CandidateModel]) -> list[EvaluationResult]:
        dtype, matmul_kl = self._select_dtype(models)
        bfloat16_kl = self._measure_bfloat16_kl()
        results = self._evaluate_models(models, dtype, bfloat16_kl)
        imprecise = [
            model
            for model, result in results.items()
            if needs_rescoring(dtype, matmul_kl, result.score.kl, result.score.tokens)
        ]
        if imprecise:
            results |= self._evaluate_models(imprecise, torch.float32, bfloat16_kl)
        return [*results.values()]

    def _evaluate_models(
        self, models: list[CandidateModel], dtype: torch.dtype, bfloat16_kl: float | None
    ) -> dict[CandidateModel, EvaluationResult]:
        source, length = self.source, _ANSWER_TOKENS * self.with_answers
        create_evaluator = partial(KlEvaluator, source, device=self.device)
        evaluator = create_evaluator(
            self.sequences, max_new_tokens=length, dtype=dtype, with_tool_call=self.is_thorough
        )
        text_scores, answer_scores = self._run_models(evaluator, models, "Scoring"), {}
        if self.is_thorough and (sequences := list_answer_sequences(text_scores[models[0]])):
            answer_scores = self._run_models(create_evaluator(sequences), models, "Scoring answers")
        results = {}
        for model, scores in text_scores.items():
            scores = _drop_last_tokens(scores)
            behavior = summarize_behavior(scores, length, answer_scores.get(model), bfloat16_kl)
            results[model] = summarize_scores(scores, behavior, source.tokenizer, USER_DOMAIN)
        return results

    def _run_models(
        self, evaluator: KlEvaluator, models: list[CandidateModel], stage: str
    ) -> _Scores:
        head_shape, results = self.source.shapes[self.source.head], {}
        max_count = (
            1 if self.uses_llama_cpp else _MAX_RESIDENT_HEAD_WEIGHTS // math.prod(head_shape)
        )
        for chunk in batched(models, max(1, int(max_count)), strict=False):
            loaded = [model.open_blockwise(self.device, evaluator.dtype) for model in chunk]
            if self.uses_llama_cpp:
                loaded.pop()[1](self.source.embedding)  # reading it detects unrelated weights
                advance = self.progress(stage, evaluator.count_steps(0))
                with open_llama_cpp(chunk[0].path, evaluator.max_length, head_shape[0]) as forward:
                    results[chunk[0]] = evaluator.score_runtime(forward, advance)
            else:
                advance = self.progress(stage, evaluator.count_steps(len(chunk)))
                results |= zip(chunk, evaluator.score_candidates(loaded, advance), strict=True)
        for model, scores in results.items():
            if not scores.is_finite:
                raise MenobitError(f"The logits of {model.path} are not finite.")
        return results

    def _measure_bfloat16_kl(self) -> float | None:
        if not self.is_thorough:
            return None
        sample = select_bfloat16_sample(self.sequences)
        return measure_bfloat16_kl(self.source, sample, self.device, self.progress)

    def _select_dtype(self, models: list[CandidateModel]) -> tuple[torch.dtype, float]:
        """Return the dtype to score in first, and the original's KL between float32 and int16."""
        source, device = self.source, self.device
        all_ids = [*chain.from_iterable(self.sequences.values())]
        bits = max(8 * model.size_bytes / source.parameter_count for model in models)
        estimate, matmul_kl = _KL_AT_FIVE_BITS * _KL_RATIO_PER_BIT ** (bits - 5), math.inf
        token_count = sum(map(len, all_ids))
        select = partial(select_scoring_dtype, device, estimate=estimate, token_count=token_count)
        is_long = token_count * (1 + len(models)) >= _MIN_INT16_TOKENS
        if is_long and select(_MIN_MATMUL_KL) == torch.int16:
            matmul_kl = measure_matmul_kl(source, all_ids[0], device, self.progress)
        return select(matmul_kl), matmul_kl


def should_generate_answers(
    source: PretrainedModelReader, requested: bool | None, is_thorough: bool, device: torch.device
) -> bool:
    """Generation keeps one whole model in memory in float32, along with the other model's head."""
    required_bytes = 4 * (source.parameter_count + math.prod(source.shapes[source.head]))
    free_bytes = get_available_memory(device)
    if requested is None:
        is_small = source.parameter_count <= _MAX_GENERATION_PARAMETERS
        return (is_small or is_thorough) and required_bytes <= free_bytes and can_generate(source)
    if requested and required_bytes > free_bytes:
        required, free = format_bytes(required_bytes), format_bytes(free_bytes)
        raise MenobitError(f"--answers needs {required} of memory, and {free} is free.")
    if requested and not can_generate(source):
        raise MenobitError(
            f"--answers does not apply to {source.name}: with a KV cache and padding, it does not "
            "reproduce its own forward pass."
        )
    return requested


def _drop_last_tokens(scores: CandidateScores) -> CandidateScores:
    """As for perplexity, only the tokens that have a successor count."""
    sequences = [
        ScoredSequence(
            domain, ids, Divergence(*(field[:-1] for field in divergence)), is_scored[:-1]
        )
        for domain, ids, divergence, is_scored in scores.sequences
    ]
    return scores._replace(sequences=sequences)
