"""The job for an embedder, a scorer or a classifier, which is calibrated and scored whole."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from menobit.calibration import engine
from menobit.calibration.blockwise.store import ParameterStore
from menobit.calibration.in_memory.batches import Batch, expose_layer_inputs
from menobit.calibration.in_memory.executor import InMemoryExecutor
from menobit.calibration.in_memory.fast_matmul import use_fastest_matmul
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.calibration.interfaces import Formats
from menobit.evaluation.metrics import EvaluationResult
from menobit.evaluation.task_evaluator import TaskEvaluator
from menobit.models.execution.stored_model import load_module
from menobit.models.execution.task_runner import Features
from menobit.nn.matrices import find_matrices
from menobit.pipeline.job import Job
from menobit.pipeline.plan import TaskPlan
from menobit.pipeline.verification import write_output

_FINISHED_RECORD = "finished"


class TaskJob(Job):
    """Each stage loads the model afresh, and a resumed run repeats an unfinished stage."""

    plan: TaskPlan
    _samples: list[Features] | None = None  # with any decoder's inputs

    @property
    def held_out_key(self) -> object:
        return self.plan.dataset.checksums[1:]

    def analyze_sensitivity(self) -> None:
        self._open_analysis(self.plan.dataset.checksums[0])
        with self._open_executor() as executor:
            self._analysis = engine.analyze_sensitivity(executor, self.plan.candidate_formats)

    def quantize_and_verify(self, formats: Formats) -> EvaluationResult:
        plan, store = self.plan, self._open_store(formats)
        if _FINISHED_RECORD not in store.resume_store:
            self._quantize_model(store)
            store.resume_store[_FINISHED_RECORD] = True
        write_output(plan, store, self.staging_path)
        advance = self._progress("Verifying", 2 * sum(map(len, plan.dataset.held_out.values())))
        evaluator = TaskEvaluator(plan.encoder, plan.dataset.held_out, plan.device, advance)
        add_checks = partial(store.wrap_with_checks, approximated=plan.target.approximated)
        output = plan.target.open_output(self.staging_path)
        with output.open_module(plan.device, add_checks) as model:
            self._evaluation = evaluator.score_model(model, "the written model")
        return self._evaluation

    def _quantize_model(self, store: ParameterStore) -> None:
        source, target = self.plan.source, self.plan.target
        with self._open_executor() as executor:
            workspace = replace(executor.workspace, resume_store=store.resume_store)
            executor = replace(executor, sink=store.save_layers, workspace=workspace)
            engine.quantize_model(executor, store.formats, self._analysis)
        state = executor.structure.model.state_dict()
        for name in source.shapes.keys() - store.formats.keys():
            values = state[name].T if name in source.transposed else state[name]
            stored = values.to(target.get_dtype(name)).to(values.dtype).contiguous()
            store.save_tensors({name: stored})

    @contextmanager
    def _open_executor(self) -> Iterator[InMemoryExecutor]:
        plan, runner, source = self.plan, self.plan.encoder, self.plan.source
        model: Any = load_module(source, source.read_tensor, plan.device)
        self._samples = self._samples or runner.add_decoder_inputs(model, plan.dataset.samples)
        groups = runner.iterate_batches(self._samples, plan.device)
        batches = [Batch((), features, runner.run_model) for _, features in groups]
        random.Random(0).shuffle(batches)  # the analysis takes only the first ones
        matrices = {
            name: m for name, m in find_matrices(model).items() if name in plan.target.matrices
        }
        has_ranges = bool(plan.target.activations and plan.target.activations.is_static)
        with expose_layer_inputs(model), use_fastest_matmul(model, batches):
            yield InMemoryExecutor(
                structure=ModuleStructure(model, matrices, batches, has_ranges),
                target=plan.target,
                config=plan.config,
                progress=self._progress,
                seed=plan.recipe.seed,
                special_ids=frozenset(getattr(source.tokenizer, "added_tokens_decoder", ())),
                workspace=self._analysis_workspace,
            )
