"""Selecting the calibration and held-out samples of a model that is not a causal language model."""

import os
import random
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from menobit.data import media
from menobit.data.bundled import iterate_bundled_calibration, read_bundled_held_out
from menobit.data.dataset import USER_DOMAIN
from menobit.data.sampling import sample_text
from menobit.data.sources import Columns, TextInput, parse_text_sources
from menobit.data.subsampling import divide_budget, sample_evenly
from menobit.data.task_text import MAX_SAMPLE_COUNT, TaskTextEncoder
from menobit.errors import MenobitError
from menobit.infra.offload import view_as_bytes
from menobit.models.execution.task_runner import Features, Modality, TaskRunner
from menobit.paths import expand_path

type Domains = dict[str, list[Features]]

_MIN_TOKEN_COUNT = 8192  # below this, bundled text joins the user's
_HELD_OUT_COUNTS = {Modality.TEXT: 64, Modality.IMAGES: 64, Modality.AUDIO: 16}  # for each domain
_HELD_OUT_DIVISOR = 8  # at most one in this many of the user's samples is held out
_MIN_HELD_OUT_COUNT = 8  # images or clips, if that is at most a third of them
_MEDIA_SUFFIXES = {Modality.IMAGES: media.IMAGE_SUFFIXES, Modality.AUDIO: media.AUDIO_SUFFIXES}
_SAMPLE_NOUNS = {Modality.IMAGES: "images", Modality.AUDIO: "audio clips"}


@dataclass(frozen=True)
class TaskDataset:
    description: str  # stored with the output, so it has no file name, path or excerpt
    samples: list[Features]
    held_out: Domains

    @cached_property
    def checksums(self) -> list[int]:
        """Those of the calibration samples, and then of each held-out domain."""
        return [*map(_compute_checksum, [self.samples, *self.held_out.values()])]


class MediaSource(NamedTuple):
    location: Path
    files: list[Path]

    def __str__(self) -> str:
        return str(self.location)


def parse_task_sources(
    runner: TaskRunner, value: TextInput | None, option: str, column: Columns, is_evaluation: bool
) -> list[Any]:
    """Return sources of text, or else directories of images or audio, which are required."""
    if runner.modality == Modality.TEXT:
        return parse_text_sources(value, option, column, is_evaluation)
    if isinstance(value, list) and value and all(isinstance(x, MediaSource) for x in value):
        return value
    locations = [value] if isinstance(value, str | os.PathLike) else [*(value or ())]
    if column or not locations or not all(isinstance(x, str | os.PathLike) for x in locations):
        raise MenobitError(
            f"{runner.source.name} takes {runner.modality}, so it needs {option} with a directory "
            f"of {runner.modality} like those that it will see{', and no --column' * bool(column)}."
        )
    paths, suffixes = [expand_path(Path(x)) for x in locations], _MEDIA_SUFFIXES[runner.modality]
    return [MediaSource(path, media.list_media_files(path, suffixes)) for path in paths]


def select_task_data(runner: TaskRunner, sources: list[Any], token_count: int) -> TaskDataset:
    """Select about `token_count` tokens for calibration, and hold other samples out."""
    select = _select_text if runner.modality == Modality.TEXT else _select_media
    return select(runner, sources, token_count)


def select_scored_samples(runner: TaskRunner, sources: list[Any], count: int) -> Domains:
    """Return up to `count` samples of each source, or else of each bundled held-out domain."""
    encoder, domains = TaskTextEncoder(runner), dict[str, list[Features]]()
    for domain, documents in () if sources else read_bundled_held_out().items():
        inputs = encoder.list_bundled_inputs(documents, is_held_out=True)
        domains[domain] = encoder.encode_scored(inputs, count)
    for number, source in enumerate(sources, 1):
        if runner.modality == Modality.TEXT:
            inputs = encoder.list_user_inputs(sample_text([source], count, "--text"))
            samples = encoder.encode_scored(inputs, count)
        else:
            samples = _read_media(runner, [source], count)
        if len(samples) < runner.min_scored_count:
            raise MenobitError(
                f"{source} has fewer than {runner.min_scored_count} distinct samples."
            )
        domain = _get_user_domain(runner)
        domains[f"{domain} {number}" if sources[1:] else domain] = samples
    return domains


def _select_text(runner: TaskRunner, sources: list[Any], token_count: int) -> TaskDataset:
    encoder, samples, descriptions = TaskTextEncoder(runner), list[Features](), []
    held_out = select_scored_samples(runner, [], held_out_count := _HELD_OUT_COUNTS[Modality.TEXT])

    def add_samples(added: list[Features], origin: str) -> None:
        samples.extend(added)
        total = sum(map(runner.count_tokens, added))
        descriptions.append(f"{total:,} tokens in {len(added):,} samples from {origin}")

    if sources:
        inputs = encoder.list_user_inputs(sample_text(sources, MAX_SAMPLE_COUNT))
        if (
            count := min(held_out_count, len(inputs) // _HELD_OUT_DIVISOR)
        ) >= runner.min_scored_count:
            inputs, reserved = _split_held_out(inputs, count)
            held_out[USER_DOMAIN] = encoder.encode_scored(reserved, held_out_count)
        add_samples(encoder.encode_calibration(inputs, token_count), "--calibration")
        token_count = min(token_count, _MIN_TOKEN_COUNT) - sum(map(runner.count_tokens, samples))
    if token_count > 0:
        inputs = encoder.list_bundled_inputs(iterate_bundled_calibration(), is_held_out=False)
        origin = "the mixed text that comes with menobit"
        add_samples(encoder.encode_calibration(inputs, token_count), origin)
    return TaskDataset(", and ".join(descriptions), samples, held_out)


def _select_media(runner: TaskRunner, sources: list[MediaSource], token_count: int) -> TaskDataset:
    count = max(2, token_count // runner.count_tokens({}))
    max_held_out, noun = _HELD_OUT_COUNTS[runner.modality], _SAMPLE_NOUNS[runner.modality]
    samples = _read_media(runner, sources, count + max_held_out)
    if len(samples) <= (minimum := runner.min_scored_count):
        raise MenobitError(
            f"--calibration has {len(samples)} distinct {noun}, and at least {minimum + 1} are "
            "needed, since some are held out to measure the loss."
        )
    share = max(len(samples) // _HELD_OUT_DIVISOR, min(_MIN_HELD_OUT_COUNT, len(samples) // 3))
    held_out_count = max(minimum, share, len(samples) - count)
    samples, held_out = _split_held_out(samples, min(held_out_count, max_held_out))
    description = f"{len(samples):,} {noun} from --calibration, with {len(held_out)} more held out"
    return TaskDataset(description, samples, {_get_user_domain(runner): held_out})


def _read_media(runner: TaskRunner, sources: list[MediaSource], count: int) -> list[Features]:
    """Encode up to `count` samples from evenly spaced files, without any duplicate."""
    shares = divide_budget(count, [len(source.files) for source in sources])
    paths = [
        p
        for source, share in zip(sources, shares, strict=True)
        for p in sample_evenly(source.files, share)
    ]
    if runner.modality == Modality.AUDIO:
        clips = media.iterate_audio_clips(paths, runner.sampling_rate, count)
        samples: Iterable[Features] = map(runner.encode_audio, clips)
    else:
        captions = cycle(_list_captions(runner))
        samples = map(runner.encode_image, map(media.read_image, paths), captions, strict=False)
    return [*{_compute_checksum([sample]): sample for sample in samples}.values()]


def _list_captions(runner: TaskRunner) -> list[str]:
    if not runner.is_contrastive:
        return [""]
    inputs = TaskTextEncoder(runner).list_bundled_inputs(iterate_bundled_calibration(), True)
    return random.Random(0).sample([*map(str, inputs)], len(inputs))


def _split_held_out[T](items: Sequence[T], count: int) -> tuple[list[T], list[T]]:
    """Return the other `items`, and `count` random ones. Both keep their order."""
    indices = {*random.Random(0).sample(range(len(items)), count)}
    others = [item for index, item in enumerate(items) if index not in indices]
    return others, [items[index] for index in sorted(indices)]


def _get_user_domain(runner: TaskRunner) -> str:
    return USER_DOMAIN if runner.modality == Modality.TEXT else f"your {runner.modality}"


def _compute_checksum(samples: Iterable[Features]) -> int:
    checksum = 0
    for values in (values for sample in samples for values in sample.values()):
        checksum = (
            zlib.crc32(view_as_bytes(values), checksum) if torch.is_tensor(values) else checksum
        )
    return checksum
