"""Reading a directory of images or of audio."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

import numpy as np
lazy import av
lazy from PIL import Image, ImageOps

from menobit.errors import MenobitError
from menobit.sizes import ceil_div

IMAGE_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm"
AUDIO_SUFFIXES = ".wav .flac .mp3 .ogg .oga .opus .m4a .aac .aif .aiff .wma .webm .mp4 .sph .au"
_CLIP_SECONDS, _MIN_CLIP_SECONDS = 30, 0.1
_MAX_FILE_COUNT = 20_000_000


def list_media_files(location: Path, suffixes: str) -> list[Path]:
    """Return the files in any subdirectory, in a stable order. Hidden ones are skipped."""
    accepted, paths = tuple(suffixes.split()), list[str]()
    if not location.exists():
        raise MenobitError(f"{location} does not exist.")
    for directory, subdirectories, names in os.walk(location):
        subdirectories[:] = [n for n in subdirectories if not n.startswith((".", "__MACOSX"))]
        visible = (name for name in names if not name.startswith("."))
        paths += (f"{directory}/{name}" for name in visible if name.lower().endswith(accepted))
        if len(paths) > _MAX_FILE_COUNT:
            raise MenobitError(f"{location} has over {_MAX_FILE_COUNT:,} files. Name a part of it.")
    if location.is_file() and location.name.lower().endswith(accepted):
        return [location]
    if not paths:
        raise MenobitError(f"{location} has no file whose name ends in any of: {suffixes}.")
    return [*map(Path, sorted(paths))]


def read_image(path: Path) -> Image.Image:
    """Return RGB, upright as a viewer shows it."""
    with _translate_errors(path), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # `convert` would clip it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")


def iterate_audio_clips(
    paths: Sequence[Path], sampling_rate: int, count: int
) -> Iterator[np.ndarray]:
    """Yield up to `count` mono clips of at most 30 seconds, from the start of each file."""
    for index, path in enumerate(paths):
        for clip in islice(_decode_clips(path, sampling_rate), ceil_div(count, len(paths) - index)):
            count -= 1
            yield clip


def _decode_clips(path: Path, sampling_rate: int) -> Iterator[np.ndarray]:
    clip_length, buffer = _CLIP_SECONDS * sampling_rate, av.AudioFifo()
    # The resampler's own downmix would raise the level of stereo by 3 dB.
    resampler = av.AudioResampler("fltp", rate=sampling_rate)
    # With a file object, the name is never taken for a URL, and a playlist may open nothing else.
    options = {"protocol_whitelist": "none"}
    with (
        _translate_errors(path),
        path.open("rb") as file,
        av.open(file, "r", options=options) as media,
    ):
        for frame in chain(media.decode(audio=0), [None]):
            for resampled in resampler.resample(frame):
                resampled.pts = None
                buffer.write(resampled)
            while clip := buffer.read(clip_length, partial=frame is None):
                if clip.samples >= _MIN_CLIP_SECONDS * sampling_rate:
                    yield clip.to_ndarray().mean(0)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Decoders raise many types for a damaged file.
        raise MenobitError(f"{path} cannot be decoded: {error!s:.200}") from error
