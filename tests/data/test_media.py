import av
import numpy as np
import pytest
from PIL import Image
from tiny_tasks import save_wave

from menobit.data import media
from menobit.errors import MenobitError


def test_listing_skips_hidden_and_other_files(tmp_path):
    names = ["b/2.JPG", "a/1.png", "a/._1.png", ".cache/3.png", "__MACOSX/4.png", "labels.csv"]
    for path in map(tmp_path.joinpath, names):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    found = media.list_media_files(tmp_path, media.IMAGE_SUFFIXES)
    assert found == [tmp_path / "a/1.png", tmp_path / "b/2.JPG"]
    with pytest.raises(MenobitError, match=r"no file whose name ends in.*\.wav"):
        media.list_media_files(tmp_path, media.AUDIO_SUFFIXES)


def test_image_is_upright_rgb(tmp_path):
    pixels = np.arange(0, 240, 40, np.uint8).reshape(2, 3)
    (exif := Image.Exif())[0x0112] = 6  # the camera was turned clockwise
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for name in ("turned.png", "deep.png"):
        assert np.array_equal(media.read_image(tmp_path / name), np.dstack([pixels] * 3))


def test_audio_is_mono_resampled_and_split(tmp_path):
    def compute_tone(sampling_rate):
        return np.sin(np.arange(40 * sampling_rate) * 2 * np.pi * 220 / sampling_rate) / 2

    save_wave(tmp_path / "a:b.wav", np.stack([compute_tone(22_050)] * 2, 1), 22_050)
    clips = [*media.iterate_audio_clips([tmp_path / "a:b.wav"], 16_000, 5)]
    assert [*map(len, clips)] == [30 * 16_000, 10 * 16_000]
    assert np.abs(np.concatenate(clips) - compute_tone(16_000))[50:-50].max() < 0.01


def test_compressed_audio_is_decoded(tmp_path):
    waveform = (np.random.default_rng(0).normal(size=(1, 8000)) * 3000).astype(np.int16)
    frame = av.AudioFrame.from_ndarray(waveform, "s16", "mono")
    frame.sample_rate = 16_000
    with av.open(tmp_path / "a.flac", "w") as container:
        stream = container.add_stream("flac", 16_000, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    [clip] = media.iterate_audio_clips([tmp_path / "a.flac"], 16_000, 5)
    assert np.array_equal(clip * 32768, waveform[0])


def test_damaged_file_is_named(tmp_path):
    (path := tmp_path / "damaged").write_bytes(b"not media")
    with pytest.raises(MenobitError, match="damaged cannot be decoded"):
        media.read_image(path)
    with pytest.raises(MenobitError, match="damaged cannot be decoded"):
        next(media.iterate_audio_clips([path], 16_000, 1))
