"""Selecting the calibration sequences, and the held-out sequences for verification."""

import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from menobit.data.batching import SEQUENCE_LENGTH, TokenIds
from menobit.data.bundled import iterate_bundled_calibration, read_bundled_held_out
from menobit.data.sources import TextSource
from menobit.data.subsampling import divide_budget, sample_evenly
from menobit.data.text_subsample import SEGMENT_LENGTH, TextSubsample, subsample_sources
from menobit.data.tokenization import TextEncoder
from menobit.errors import MenobitError
from menobit.sizes import ceil_div

USER_DOMAIN = "your text"
_HELD_OUT_COUNT = 4  # sequences for each domain
_MIN_SEQUENCE_COUNT = 16
CHARACTERS_PER_TOKEN = 12  # well above any tokenizer's average
_HELD_OUT_DIVISOR = 8  # at most one in this many of a file's sequences is held out


@dataclass(frozen=True)
class CalibrationDataset:
    description: str
    sequences: list[TokenIds]
    held_out: dict[str, list[TokenIds]]


class Selection(NamedTuple):
    sequences: list[TokenIds]
    held_out: list[TokenIds]
    description: str  # stored with the output, so it has no file name, path or excerpt


def select_text(
    encoder: TextEncoder,
    sources: Sequence[TextSource],
    sequence_count: int,
    held_out_length: int,
    sequence_length: int = 0,
    min_count: int = 0,
) -> CalibrationDataset:
    """Select from the user's `sources`, or from the bundled text if there are none.

    A `sequence_length` replaces the encoder's, except for the held-out sequences, so that scores
    stay comparable. Bundled text fills the user's up to `min_count` sequences.
    """
    default_length = encoder.sequence_length
    packer = encoder.with_length(sequence_length or default_length)

    def convert_count(default_count: int) -> int:
        return ceil_div(default_count * default_length, packer.sequence_length)

    def read_bundled(count: int) -> tuple[list[TokenIds], str]:
        sequences = packer.pack_samples(iterate_bundled_calibration(), count)
        token_count = sum(map(len, sequences))
        suffix = f", in sequences of {sequence_length}" if sequence_length else ""
        return (
            sequences,
            f"{token_count:,} tokens of the mixed text that comes with menobit{suffix}",
        )

    bundled = read_bundled_held_out()
    held_out = {
        domain: encoder.pack_samples(bundled[domain], _HELD_OUT_COUNT) for domain in bundled
    }
    if sources:
        selection = select_sequences(
            packer, sources, sequence_count, convert_count(_HELD_OUT_COUNT)
        )
        sequences, description = _shuffle_sequences(selection.sequences), selection.description
        if own := selection.held_out:
            own = encoder.repack_sequences(own) if sequence_length else own
            held_out[USER_DOMAIN] = own[:_HELD_OUT_COUNT]
        full_count = ceil_div(sum(map(len, sequences)), default_length)
        missing = max(convert_count(_MIN_SEQUENCE_COUNT - full_count), min_count - len(sequences))
        if missing > 0:
            extra, extra_description = read_bundled(missing)
            sequences = _shuffle_sequences(sequences + extra)
            description += f". That is too little alone, so it is joined by {extra_description}"
    else:
        sequences, description = read_bundled(sequence_count)
    truncated = {domain: [ids[:held_out_length] for ids in held_out[domain]] for domain in held_out}
    return CalibrationDataset(description, sequences, truncated)


def _shuffle_sequences(sequences: list[TokenIds]) -> list[TokenIds]:
    """Return a shuffled copy, since the sensitivity analysis uses only the first few."""
    return random.Random(0).sample(sequences, len(sequences))


def select_sequences(
    encoder: TextEncoder, sources: Sequence[TextSource], sequence_count: int, held_out_count: int
) -> Selection:
    """Take equal shares of the sequences from `sources`. The others make up for a short one."""
    length = encoder.sequence_length
    if len(sources) > sequence_count:
        raise MenobitError(
            f"{len(sources)} calibration files cannot share {sequence_count} sequences. Give their "
            "directory or a quoted pattern, or raise --effort."
            + " A shorter --calibration-length gives more sequences."
            * (length > SEQUENCE_LENGTH)
        )
    character_budget = (sequence_count + held_out_count) * length * CHARACTERS_PER_TOKEN
    # A long document is sampled in segments, which must be long enough to fill a sequence.
    segment_length = max(SEGMENT_LENGTH, length * CHARACTERS_PER_TOKEN)
    subsamples = subsample_sources(sources, encoder, character_budget, segment_length)
    quotas = divide_budget(character_budget, [subsample.cost for subsample in subsamples])
    tokenized = []
    for source, subsample, quota in zip(sources, subsamples, quotas, strict=True):
        subsample.shrink_to(quota)
        documents = map(encoder.iterate_tokens, subsample.render_texts())
        tokenized.append([array("i", ids) for ids in encoder.pack_sequences(documents)])
        if not tokenized[-1]:
            raise MenobitError(f"{source} has no text that the model's tokenizer keeps.")

    limits = [len(sequences) // _HELD_OUT_DIVISOR for sequences in tokenized]
    held_out = [
        ids
        for sequences, count in zip(tokenized, divide_budget(held_out_count, limits), strict=True)
        for ids in sample_evenly(sequences[1:], count)
    ]
    pools = [[ids for ids in sequences if ids not in held_out] for sequences in tokenized]
    if not all(pools):  # a file repeats one passage, so all of it equals the held-out sequences
        held_out, pools = [], tokenized
    counts = divide_budget(sequence_count, [*map(len, pools)])
    selected = [*map(sample_evenly, pools, counts, strict=True)]
    used_characters = sum(
        _count_tokens(used) / _count_tokens(available) * subsample.retained_source_length
        for subsample, used, available in zip(subsamples, selected, tokenized, strict=True)
    )
    share = min(1, used_characters / sum(each.scan.character_count for each in subsamples))
    description = (
        f"{sum(map(_count_tokens, selected)):,} tokens from --calibration "
        f"({_describe_counts(subsamples)}), split and packed into sequences of {length}: "
        f"{100 * share:.3g}% of its text, with {len(held_out)} more sequences held out"
    )
    if fields := ", ".join(sorted({name for each in subsamples for name in each.inlined_fields})):
        description += f" (the chat template ignores {fields}, so they are inlined as text)"
    calibration = [ids.tolist() for sequences in selected for ids in sequences]
    return Selection(calibration, [ids.tolist() for ids in held_out], description)


def _describe_counts(subsamples: list[TextSubsample]) -> str:
    scans = [subsample.scan for subsample in subsamples]
    sample_count = sum(scan.sample_count for scan in scans)
    are_files = all(len(scan.source.files) == 1 for scan in scans)
    parts = [f"{len(scans)} {'files' if are_files else 'sources'}"] if len(scans) > 1 else []
    count_text = f"{sample_count:,} samples" if sample_count > 1 else "1 sample"
    parts.append(count_text + " streamed" * any(scan.is_truncated for scan in scans))
    if empty_count := round(sum(scan.empty_count for scan in scans)):
        is_exact = all(scan.is_exhaustive for scan in scans)
        parts.append(f"{'' if is_exact else 'about '}{empty_count:,} of them empty")
    if rejected_count := sum(subsample.rejected_count for subsample in subsamples):
        parts.append(f"{rejected_count:,} skipped because the chat template rejects them")
    return ", ".join(parts)


def _count_tokens(sequences: list[array[int]]) -> int:
    return sum(map(len, sequences))
