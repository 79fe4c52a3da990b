"""The job for a causal language model, which is calibrated and scored one block at a time."""

import math
from dataclasses import replace

from menobit.calibration import engine
from menobit.calibration.blockwise.executor import BlockwiseExecutor
from menobit.calibration.blockwise.rotation_search import select_rotation
from menobit.calibration.interfaces import Formats
from menobit.evaluation.metrics import EvaluationResult
from menobit.infra.precision import get_matmul_dtype, use_matmul_dtype
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.pipeline.job import Job
from menobit.pipeline.matmul_dtype import load_or_measure_matmul_kl, select_matmul_dtype
from menobit.pipeline.plan import BlockwisePlan
from menobit.pipeline.recipe import ROTATED
from menobit.pipeline.verification import write_and_verify


class BlockwiseJob(Job):
    plan: BlockwisePlan

    @property
    def held_out_key(self) -> object:
        return self.plan.dataset.held_out

    def analyze_sensitivity(self) -> None:
        self._matmul_kl = load_or_measure_matmul_kl(self.plan, self._workspace, self._progress)
        plan, sequences, seed = self.plan, self.plan.dataset.sequences, self.plan.recipe.seed
        workspace = self._open_analysis(sequences)
        # The rotation search and tuning count in sequences of the default length.
        repacked = (
            plan.encoder.repack_sequences(sequences)
            if plan.recipe.calibration_length
            else sequences
        )
        with use_matmul_dtype(select_matmul_dtype(plan.device, self._matmul_kl, math.inf)):
            rotation = None
            if plan.recipe.stream == ROTATED:
                model = BlockwiseModel(plan.source, plan.device, get_matmul_dtype(plan.device))
                rotation = select_rotation(model, repacked, seed, workspace, self._progress)
            self._is_rotated = rotation is not None
            self._executor = BlockwiseExecutor(
                target=plan.target,
                config=plan.config,
                workspace=workspace,
                progress=self._progress,
                device=plan.device,
                sequences=sequences,
                seed=seed,
                rotation=rotation,
                tuning_sequences=repacked,
            )
            self._analysis = engine.analyze_sensitivity(self._executor, plan.candidate_formats)

    def quantize_and_verify(self, formats: Formats) -> EvaluationResult:
        store, estimated_kl = self._open_store(formats), self._analysis.estimate_kl(formats)
        workspace = replace(self._workspace, resume_store=store.resume_store)
        executor = replace(self._executor, workspace=workspace)
        with use_matmul_dtype(select_matmul_dtype(self.plan.device, self._matmul_kl, estimated_kl)):
            engine.quantize_model(executor, formats, self._analysis)
        arguments = store, self.staging_path, self._workspace, self._progress
        self._evaluation = write_and_verify(self.plan, *arguments, self._matmul_kl, estimated_kl)
        return self._evaluation
