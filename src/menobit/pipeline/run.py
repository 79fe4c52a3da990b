"""A run from a model's files to verified outputs. `run_all` lists the stages in order."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import compress

import torch

from menobit.errors import MenobitError, ResumableError
from menobit.infra.memory import translate_out_of_memory
from menobit.infra.precision import use_default_torch_modes
from menobit.infra.progress import Progress, add_step_callback, ignore_progress
from menobit.infra.resume_store import compute_digest
from menobit.infra.workspace import open_workspace
from menobit.pipeline.blockwise_job import BlockwiseJob
from menobit.pipeline.job import Job
from menobit.pipeline.plan import Plan
from menobit.pipeline.provenance import compute_output_digests
from menobit.pipeline.result import Result
from menobit.pipeline.task_job import TaskJob

_MEMORY_ADVICE = "A smaller --memory puts more on disk, and --device cpu starts afresh."


def run(plan: Plan, progress: Progress = ignore_progress) -> Result:
    """Execute a plan, resuming any earlier run of it.

    The output gets its name only after it has been reloaded and scored.
    """
    return run_all([plan], progress)[0]


def run_all(plans: Sequence[Plan], progress: Progress = ignore_progress) -> list[Result]:
    """Execute plans that share their sensitivity analysis, as far as it is the same for them.

    They use the first plan's work directory and memory limit, and their outputs appear together.
    """
    first, start = plans[0], time.perf_counter()
    if len({plan.destination.path.resolve() for plan in plans}) < len(plans):
        raise MenobitError("Each plan needs an output of its own.")
    for plan in plans:
        plan.destination.check_output_available()
    with ExitStack() as stack:
        stack.enter_context(use_default_torch_modes(first.device))
        stack.enter_context(torch.accelerator.device_index(first.device.index))
        first.process_group.init_backend(first.device)
        options = first.process_group, first.estimates.spare_bytes, first.keep_work_dir
        workspace = stack.enter_context(open_workspace(first.work_dir, *options))
        progress = add_step_callback(progress, workspace.offload_store.release_memory)
        # Staging paths are created first, so that an unwritable directory fails before any work.
        tag = compute_digest(workspace.resume_store.directory.resolve())[:8]
        paths = [stack.enter_context(plan.destination.create_staging_path(tag)) for plan in plans]
        jobs: list[Job] = []
        for plan, path in zip(plans, paths, strict=True):
            job_class = BlockwiseJob if plan.source.task.is_generation else TaskJob
            jobs.append(job_class(plan, path, workspace, progress))
        memory_error = ResumableError(f"{first.device} ran out of memory. {_MEMORY_ADVICE}")
        with translate_out_of_memory(memory_error):
            for job in jobs:
                job.check_inputs()
                job.analyze_sensitivity()
                job.allocate_formats()
            for job in jobs:
                job.quantize_and_verify(job.formats)
            results = [job.create_result() for job in jobs]
        results = first.process_group.run_on_rank_zero(partial(_commit_outputs, jobs, results))
        for job in jobs:
            job.discard_parameters(job.formats)
    return [replace(result, seconds=time.perf_counter() - start) for result in results]


def _commit_outputs(jobs: list[Job], results: list[Result]) -> list[Result]:
    """Return `results` with the digests of the committed files."""
    for job, result in zip(jobs, results, strict=True):
        key = job.plan.source.directory, job.held_out_key
        is_comparable = ((j.plan.source.directory, j.held_out_key) == key for j in jobs)
        job.finalize_staging(result, [*compress(results, is_comparable)])
    for job in jobs:
        job.plan.source.check_unchanged()
    try:
        for job in jobs:
            job.plan.destination.check_output_available()
        for job in jobs:
            job.plan.destination.commit_output(job.staging_path)
    except MenobitError as error:  # something else has taken an output's path during the run
        raise ResumableError(str(error)) from error
    return [
        replace(result, sha256=compute_output_digests(job.plan.destination))
        for job, result in zip(jobs, results, strict=True)
    ]
