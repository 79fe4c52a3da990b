"""`menobit.compare`: scoring quantized files from any tool against their original."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from menobit.api.causal_comparison import CausalComparison, should_generate_answers
from menobit.api.gguf_original import read_gguf_original
from menobit.data.scored_text import select_domain_sequences
from menobit.data.sources import Columns, TextInput, parse_text_sources
from menobit.data.task_dataset import Domains, parse_task_sources, select_scored_samples
from menobit.errors import MenobitError
from menobit.evaluation.behavior import Behavior
from menobit.evaluation.llama_cpp_process import check_llama_cpp_installed
from menobit.evaluation.metrics import Answer, Change, EvaluationResult, Score
from menobit.evaluation.task_evaluator import TaskEvaluator
from menobit.infra.devices import parse_device
from menobit.infra.memory import translate_out_of_memory
from menobit.infra.precision import use_default_torch_modes
from menobit.infra.progress import Progress, ignore_progress
from menobit.inspection.summary import compute_model_digests, inspect
from menobit.models.execution.task_runner import TaskRunner, create_task_runner
from menobit.models.loading.reader import PretrainedModelReader
from menobit.paths import expand_path
from menobit.sizes import ceil_div, check_single_goal
from menobit.targets.candidates import CandidateModel
from menobit.targets.settings import LayoutOptions

_LLAMA_CPP = "llama.cpp"
_SAMPLES_PER_WINDOW = 8  # for a model that takes one passage, pair, image or clip at a time


@dataclass(frozen=True, kw_only=True)
class Comparison(Score):
    candidate: str
    task: str  # a `TaskKind`
    bytes: int
    bits_per_weight: float  # 8 × bytes / the original's parameter count
    windows: int  # sequences scored; fewer than requested if the text is short
    context: int  # tokens in the longest sequence
    domains: dict[str, Score]
    loops: int | None  # answers that loop where the original's do not; None without answers
    changes: list[Change]
    answers: list[Answer]
    behavior: Behavior | None  # only for a causal language model
    sha256: dict[str, str]  # of the candidate's weights and config, by file name
    revision: str | None  # the original's commit, if it is from the hub
    runtime: str | None = None  # the program that ran it, if not menobit
    max_kl: float | None = None
    meets_max_kl: bool | None = None  # None without `max_kl`


def compare(
    model: str | Path,
    candidates: str | Path | Iterable[str | Path],
    *,
    text: TextInput | None = None,
    column: Columns = None,
    windows: int = 24,
    context: int | str | None = None,
    answers: bool | None = None,
    thorough: bool = False,
    runtime: str | None = None,
    max_kl: float | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    template: str | Path | None = None,
    llama_cpp: str | Path | None = None,
    trust_remote_code: bool = False,
    progress: Progress = ignore_progress,
) -> list[Comparison]:
    """Score GGUF files and directories against `model`, with the options of `menobit compare`."""
    paths = [*map(expand_path, [candidates] if isinstance(candidates, str | Path) else candidates)]
    if not paths or windows < 1:
        raise MenobitError(f"Give at least one candidate, and at least one window: {windows=}.")
    check_single_goal(max_kl=max_kl)
    _check_runtime(runtime, paths)
    device = parse_device(device)
    inspections = [*map(inspect, paths)]
    options = LayoutOptions.from_paths(template, llama_cpp)
    is_file = not isinstance(model, torch.nn.Module) and expand_path(model).is_file()
    if is_file:
        source = read_gguf_original(expand_path(model), options)
    else:
        source = PretrainedModelReader(model, revision, trust_remote_code)
    if source.task.is_generation:
        texts = parse_text_sources(text, "--text", column, is_evaluation=True)
        sequences = select_domain_sequences(source, texts, windows, context)
        comparison = CausalComparison(
            source=source,
            sequences=sequences,
            with_answers=should_generate_answers(source, answers, thorough, device),
            is_thorough=thorough,
            uses_llama_cpp=runtime is not None,
            device=device,
            progress=progress,
        )
        score = partial(_score_language_models, comparison)
    elif context is not None or answers or thorough or runtime:
        raise MenobitError(
            "--thorough, --runtime, --context and --answers apply only to a causal language model."
        )
    else:
        runner = create_task_runner(source)
        sources = parse_task_sources(runner, text, "--text", column, is_evaluation=True)
        count = ceil_div(_SAMPLES_PER_WINDOW * windows, len(sources) or 1)
        domains = select_scored_samples(runner, sources, count)
        score = partial(_score_task_models, runner, domains, device, progress)
    if not is_file:
        source.fetch_weights()
    models = [CandidateModel(source, inspection, options) for inspection in inspections]
    memory_error = MenobitError(f"{device} ran out of memory. Try --device cpu.")
    with translate_out_of_memory(memory_error), use_default_torch_modes(device):
        results = score(models)
    return [
        replace(each, runtime=runtime, max_kl=max_kl, meets_max_kl=each.is_within(max_kl))
        for each in results
    ]


def _score_task_models(
    runner: TaskRunner,
    domains: Domains,
    device: torch.device,
    progress: Progress,
    models: list[CandidateModel],
) -> list[Comparison]:
    samples, comparisons = [*chain.from_iterable(domains.values())], []
    evaluator = TaskEvaluator(
        runner, domains, device, progress("Scoring", len(samples) * (1 + len(models)))
    )
    for candidate in models:
        with candidate.open_module(device) as model:
            result = evaluator.score_model(model, str(candidate.path))
        lengths = [*map(runner.count_tokens, samples)]
        comparisons.append(_create_comparison(runner.source, candidate, result, lengths))
    return comparisons


def _score_language_models(
    comparison: CausalComparison, models: list[CandidateModel]
) -> list[Comparison]:
    lengths = [*map(len, chain.from_iterable(comparison.sequences.values()))]
    return [
        _create_comparison(comparison.source, candidate, result, lengths)
        for candidate, result in zip(models, comparison.score_models(models), strict=True)
    ]


def _check_runtime(runtime: str | None, paths: list[Path]) -> None:
    if runtime is None:
        return
    if runtime != _LLAMA_CPP:
        raise MenobitError(f"--runtime can only be {_LLAMA_CPP}, not {runtime!r}.")
    if directory := next(filter(Path.is_dir, paths), None):
        raise MenobitError(f"--runtime {runtime} takes GGUF files, and {directory} is a directory.")
    check_llama_cpp_installed()


def _create_comparison(
    source: PretrainedModelReader,
    candidate: CandidateModel,
    result: EvaluationResult,
    lengths: list[int],
) -> Comparison:
    loops = [answer.loops and not answer.original_loops for answer in result.answers]
    return Comparison(
        **asdict(result.score),
        candidate=str(candidate.path),
        task=source.task.kind.value,
        bytes=candidate.size_bytes,
        bits_per_weight=8 * candidate.size_bytes / source.parameter_count,
        windows=len(lengths),
        context=max(lengths),
        domains=result.domains,
        loops=sum(loops) if loops else None,
        changes=result.changes,
        answers=result.answers,
        behavior=result.behavior,
        sha256=compute_model_digests(candidate.path),
        revision=source.revision,
    )
