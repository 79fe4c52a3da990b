"""Planning a causal language model's calibration sequences, at `--calibration-length`."""

from collections.abc import Sequence

from menobit.calibration.config import CalibrationConfig
from menobit.data.dataset import CalibrationDataset, select_text
from menobit.data.sources import TextSource
from menobit.data.tokenization import TextEncoder
from menobit.errors import MenobitError
from menobit.inspection.memory import parse_context
from menobit.models.loading.reader import PretrainedModelReader

_MIN_LENGTH = 16
_SEQUENCES_PER_RANK = 2  # split-half estimates compare even and odd batches
_NOTED_TOKEN_RATIO = 1.5  # to the effort's budget


def parse_calibration_length(
    length: int | str | None, source: PretrainedModelReader, default: int
) -> int:
    """Return the tokens in each sequence, or 0 for `default`, as a recipe stores it."""
    if length is None:
        return 0
    try:
        token_count = parse_context(length)
    except MenobitError:
        raise MenobitError(
            f"--calibration-length must be a token count, such as 2048 or 8k, not {length!r}."
        ) from None
    if not _MIN_LENGTH <= token_count <= source.context_length:
        raise MenobitError(
            f"--calibration-length must be from {_MIN_LENGTH} to {source.context_length:,} tokens, "
            f"the context of {source.name}, not {token_count:,}."
        )
    return 0 if token_count == default else token_count


def select_calibration_text(
    encoder: TextEncoder,
    sources: Sequence[TextSource],
    config: CalibrationConfig,
    length: int,
    rank_count: int,
) -> tuple[CalibrationDataset, CalibrationConfig, list[str]]:
    """Return the dataset, `config` with its counts in sequences of `length`, and any notes."""
    budget = config.sequence_count * encoder.sequence_length
    min_count = _SEQUENCES_PER_RANK * rank_count
    if length:
        config = config.scale_to_length(length / encoder.sequence_length, min_count)
    counts = config.sequence_count, config.verification_length
    dataset = select_text(encoder, sources, *counts, length, min_count if length else 0)
    if (count := len(dataset.sequences)) < min_count:
        subject = f"{rank_count} processes need" if rank_count > 1 else "A run needs"
        remedies = ["fewer processes"] * (rank_count > 1)
        remedies += ["a shorter --calibration-length" if length else "more effort"]
        raise MenobitError(
            f"{subject} {min_count} sequences of calibration text, and there are {count}. Use "
            f"{', '.join(remedies)} or more text."
        )
    notes = []
    if (token_count := sum(map(len, dataset.sequences))) > _NOTED_TOKEN_RATIO * budget:
        notes.append(
            f"Calibration takes {token_count:,} tokens instead of this effort's {budget:,}, since "
            f"it needs at least {min_count} sequences."
        )
    return dataset, config, notes
