"""Keys of the resume store, which prevent the reuse of results from a different run."""

import zlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

from menobit.errors import ResumableError
from menobit.infra.offload import view_as_bytes
from menobit.infra.precision import get_matmul_dtype
from menobit.infra.resume_store import compute_digest
from menobit.pipeline.plan import Plan


def get_model_key(plan: Plan) -> tuple[object, ...]:
    """Return the inputs that every stage depends on."""
    return *_get_environment_key(plan), plan.source.get_fingerprint()


def get_sensitivity_key(plan: Plan) -> tuple[object, ...]:
    """Return the inputs of the sensitivity analysis, other than the model and the text.

    The budget is not one, so sizes share an analysis if they agree on the residual rotation.
    """
    candidates = plan.candidate_formats
    names = {name: [format.name for format in candidates[name]] for name in candidates}
    return plan.recipe, plan.config, plan.target.fixed_bytes, names, sorted(plan.target.frozen)


def check_ranks_agree(plan: Plan) -> None:
    """Compare the ranks' inputs, since each machine has its own model, text and command line."""
    if plan.process_group.size == 1:
        return
    first_rows = (plan.source.read_tensor(name, slice(1)) for name in plan.candidate_formats)
    checksums = [zlib.crc32(view_as_bytes(row)) for row in first_rows]
    inputs = plan.budget, plan.max_kl, plan.dataset.sequences, plan.dataset.held_out, checksums
    digest = compute_digest(_get_environment_key(plan), inputs, get_sensitivity_key(plan))
    digests = plan.process_group.all_gather_object(digest)
    for rank, rank_digest in enumerate(digests):
        if rank_digest != digests[0]:
            causes = "model, text, options, libraries or device"
            raise ResumableError(f"Processes 0 and {rank} differ in their {causes}.")


def _get_environment_key(plan: Plan) -> tuple[object, ...]:
    hardware = plan.device.type, get_matmul_dtype(plan.device), plan.process_group.size
    return _compute_program_digest(), hardware


@cache
def _compute_program_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_digest(version("torch"), version("transformers"), *map(Path.read_bytes, sources))
