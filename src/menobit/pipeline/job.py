"""The stages of one plan. Each resumes from the workspace, and sets what later stages need."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from menobit.calibration import engine
from menobit.calibration.blockwise.store import ParameterStore
from menobit.calibration.interfaces import Formats
from menobit.evaluation.metrics import EvaluationResult
from menobit.infra.progress import Progress, add_step_callback
from menobit.infra.resume_store import compute_digest
from menobit.infra.workspace import Workspace
from menobit.pipeline.cache_keys import check_ranks_agree, get_model_key, get_sensitivity_key
from menobit.pipeline.card import render_model_card
from menobit.pipeline.coverage import get_coverage, get_coverage_notes
from menobit.pipeline.kl_search import search_smallest_allocation
from menobit.pipeline.plan import Plan
from menobit.pipeline.recipe import ORIGINAL, ROTATED
from menobit.pipeline.result import Result
from menobit.targets.base import Output

_ROTATION_NOTE = "The residual stream is rotated. --keep-stream turns that off."


class Job(ABC):
    formats: Formats
    _analysis: engine.SensitivityAnalysis
    _evaluation: EvaluationResult
    _is_rotated = False

    def __init__(self, plan: Plan, path: Path, workspace: Workspace, progress: Progress) -> None:
        self.plan, self.staging_path, self._root = plan, path, workspace
        self._progress = add_step_callback(progress, plan.source.check_unchanged)

    def check_inputs(self) -> None:
        self.plan.source.check_unchanged()
        self.plan.source.fetch_weights()
        self.plan.target.check_inputs_unchanged()
        check_ranks_agree(self.plan)
        if projector := self.plan.target.projector:
            stage = partial(self.plan.destination.stage_projector, self.staging_path, projector)
            self.plan.process_group.run_on_rank_zero(stage)
        self._workspace = self._root.create_namespace("model", *get_model_key(self.plan))

    @property
    @abstractmethod
    def held_out_key(self) -> object:
        """It is equal for two jobs that are scored on the same data."""

    @abstractmethod
    def analyze_sensitivity(self) -> None:
        """Set `_analysis`, with its records in the workspace of `_open_analysis`."""

    @abstractmethod
    def quantize_and_verify(self, formats: Formats) -> EvaluationResult:
        """Quantize the model, write it to the staging path, reload it and set `_evaluation`."""

    def allocate_formats(self) -> None:
        """With `max_kl`, this quantizes the model a few times, to measure the real KL."""
        plan = self.plan
        self._allocator = allocator = engine.Allocator(plan.target, self._analysis.losses)
        if plan.budget is not None:
            self.formats = allocator.minimize_loss(plan.budget)
        else:
            assert plan.max_kl is not None
            callbacks = self._measure_kl, self.discard_parameters
            self.formats = search_smallest_allocation(plan.max_kl, allocator, *callbacks)
        stream = ROTATED if self._is_rotated else ORIGINAL
        names = {name: format.name for name, format in self.formats.items()}
        self._recipe = replace(plan.recipe, stream=stream, formats=names)

    def create_result(self) -> Result:
        """`seconds` and `sha256` are set once the output is committed."""
        plan, formats, evaluation = self.plan, self.formats, self._evaluation
        summaries = plan.process_group.run_on_rank_zero(self._open_store(formats).read_summaries)
        unreached = dict.fromkeys(summary.unreached_expert for summary in summaries.values())
        notes = list(dict.fromkeys([*plan.notes, *plan.target.get_warnings(formats)]))
        notes += plan.target.list_requirements(formats.items())
        notes += [_ROTATION_NOTE] if self._is_rotated else []
        notes += get_coverage_notes(plan.target, [*filter(None, unreached)])
        size, losses = self._allocator.count_bytes(formats), self._analysis.losses
        scale = evaluation.score.kl / (self._analysis.estimate_kl(formats) or 1.0)
        output = Output(plan.destination.path, formats.values(), plan.destination.projector_path)
        return Result(
            path=plan.destination.path,
            recipe_path=plan.destination.recipe_path,
            bytes=size,
            bits_per_weight=8 * size / plan.target.parameter_count,
            score=evaluation.score,
            domains=evaluation.domains,
            formats=self._recipe.formats,
            coverage=get_coverage(plan.target, self._recipe.formats),
            damping={name: summary.damping for name, summary in summaries.items()},
            calibration=plan.dataset.description,
            usage=plan.target.get_usage(output),
            notes=notes,
            seconds=0.0,
            model=plan.recipe.model,
            task=plan.source.task.kind.value,
            parameters=plan.source.parameter_count,
            changes=evaluation.changes,
            answers=evaluation.answers,
            behavior=evaluation.behavior,
            damage={name: scale * losses[name][format] for name, format in formats.items()},
            other_sizes=[(other, scale * kl) for other, kl in self._allocator.compute_frontier()],
            max_kl=plan.kl_limit,
            meets_max_kl=evaluation.score.is_within(plan.kl_limit),
            sha256={},
            revision=plan.recipe.revision or None,
            settings=plan.settings,
        )

    def finalize_staging(self, result: Result, all_sizes: Sequence[Result]) -> None:
        card = render_model_card(self.plan, self._recipe, self.formats, result, all_sizes)
        self.plan.destination.finalize_staging(self.staging_path, self._recipe, card)

    def discard_parameters(self, formats: Formats) -> None:
        self._open_store(formats).resume_store.discard()

    def _measure_kl(self, formats: Formats) -> float:
        key = compute_digest([f.name for f in formats.values()], self.held_out_key)
        get_or_compute = self._analysis_workspace.resume_store.get_or_compute
        return get_or_compute(f"KL of {key}", lambda: self.quantize_and_verify(formats).score.kl)

    def _open_analysis(self, data_key: object) -> Workspace:
        key_parts = data_key, *get_sensitivity_key(self.plan)
        self._analysis_workspace = self._workspace.create_namespace("analysis", *key_parts)
        return self._analysis_workspace

    def _open_store(self, formats: Formats) -> ParameterStore:
        names = [format.name for format in formats.values()]
        store = self._analysis_workspace.resume_store.create_namespace("quantized", names)
        return ParameterStore(store, formats)
