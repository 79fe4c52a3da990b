"""What a report records so that a run can be identified and repeated."""

from dataclasses import dataclass
from pathlib import Path

from menobit.infra.checksums import compute_sha256_digests
from menobit.pipeline.output import Destination
from menobit.targets.settings import Settings


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """The options that determine the output, each named as its keyword of `menobit.plan`.

    Reports are published, so an option that takes a path or a private name is only a flag here.
    """

    size: int | str | None  # bytes, or the name of a preset
    bits: float | None
    fit: int | None
    context: int | None
    format: str | None
    runtime: str
    effort: str
    seed: int
    overrides: list[tuple[str, str]]  # with a recipe's, unless that gives every matrix a format
    keep_stream: bool
    trust_remote_code: bool
    device: str  # its type
    calibration: bool
    calibration_length: int | None
    column: bool
    recipe: bool
    template: bool
    llama_cpp: bool


def compute_output_digests(destination: Destination) -> dict[str, str]:
    """Return the SHA-256 of each committed file, by its path from the directory that holds it."""
    path = destination.path
    if destination.is_directory:
        return compute_sha256_digests(filter(Path.is_file, path.rglob("*")), path)
    return compute_sha256_digests([path, *filter(None, [destination.projector_path])], path.parent)
