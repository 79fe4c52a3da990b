"""Quantize a classifier, an embedder, a ResNet and Whisper (needs espeak-ng) to 8 and 4 bits."""

import copy
import io
import re
import subprocess
import sys
import warnings

import numpy as np
import skimage
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from scoring import print_row

import menobit
from menobit.data.bundled import iterate_bundled_calibration

CALIBRATION_PHOTOS = (
    "astronaut",
    "coffee",
    "hubble_deep_field",
    "camera",
    "brick",
    "grass",
    "coins",
)
HELD_OUT_PHOTOS = ("chelsea", "rocket", "immunohistochemistry", "gravel", "moon")
IMAGENET_MEAN_AND_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


warnings.simplefilter("ignore", wavfile.WavFileWarning)  # a piped file cannot state its length


def split_sentences():
    """Yield the calibration sentences and then the held-out ones, all model-written English."""
    samples = [*iterate_bundled_calibration()]
    for half in (samples[::2], samples[1::2]):
        texts = (s if isinstance(s, str) else s.messages[-1]["content"] for s in half)
        yield re.findall(r"\b[A-Z][a-z][a-zA-Z ,']{30,220}[.!?]", " ".join(texts))


def split_into_batches(items, batch_size):
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]


def load_text_case(model_class, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model_class.from_pretrained(name), *(
        [
            tokenizer(batch, padding=True, return_tensors="pt")
            for batch in split_into_batches(texts[:512], 32)
        ]
        for texts in split_sentences()
    )


def load_image_case(name):
    def sample_crop(photo):
        pixels = getattr(skimage.data, photo)()
        image = torch.tensor(pixels if pixels.ndim == 3 else skimage.color.gray2rgb(pixels)) / 255
        side = int(min(image.shape[:2]) * (0.4 + 0.6 * torch.rand(())))
        top, left = (int(torch.randint(length - side + 1, ())) for length in image.shape[:2])
        square = image[top : top + side, left : left + side].permute(2, 0, 1)[None]
        resized = torch.nn.functional.interpolate(square, 224, mode="bilinear", antialias=True)
        mean, std = IMAGENET_MEAN_AND_STD[..., None, None]
        return (resized - mean) / std

    return transformers.AutoModelForImageClassification.from_pretrained(name), *(
        [torch.cat([sample_crop(photo) for photo in photos]) for _ in range(16)]
        for photos in (CALIBRATION_PHOTOS, HELD_OUT_PHOTOS)
    )


def load_speech_case(name):
    processor = transformers.WhisperProcessor.from_pretrained(
        name, language="en", task="transcribe"
    )

    def create_batch(texts):
        speech = subprocess.run(
            ["espeak-ng", "--stdout"],
            input=" ".join(texts).encode(),
            capture_output=True,
            check=True,
        )
        rate, samples = wavfile.read(io.BytesIO(speech.stdout))
        audio = resample_poly(samples / 32768, 16000, rate).astype(np.float32)
        features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
        ids = processor.tokenizer(" " + " ".join(texts), return_tensors="pt").input_ids[:, :-1]
        return {"input_features": features, "decoder_input_ids": ids}

    return transformers.WhisperForConditionalGeneration.from_pretrained(name), *(
        [create_batch(texts) for texts in split_into_batches(part, 4)[:count]]
        for part, count in zip(split_sentences(), (24, 10), strict=True)
    )


CASES = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": lambda name: load_text_case(
        transformers.AutoModelForSequenceClassification, name
    ),
    "sentence-transformers/all-MiniLM-L6-v2": lambda name: load_text_case(
        transformers.AutoModel, name
    ),
    "microsoft/resnet-50": load_image_case,
    "openai/whisper-tiny": load_speech_case,
}


def main():
    print_row("Model", "RTN", "Calibrated", "Ratio", is_header=True)
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        model, calibration, held_out = CASES[name](name)
        rtn, calibrated = (
            menobit.quantize(
                copy.deepcopy(model), "int4", evaluation=held_out, **options
            ).quantization_report.output.error
            for options in ({"method": "nearest"}, {"calibration": calibration})
        )
        print_row(name.split("/")[1], f"{rtn:.1%}", f"{calibrated:.1%}", f"{calibrated / rtn:.2f}×")


if __name__ == "__main__":
    main()
