"""Quantizes a tiny random model of each task, and checks the output in its runtime.

python benchmarks/task_architectures.py [--for torch|llama.cpp|vllm] [ARCHITECTURE ...]
"""

import argparse
import sys
import tempfile
import traceback
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny_tasks as tiny
from vllm_loading import VllmLoader

import menobit

_ENCODERS = ("Bert", "ModernBert", "Roberta", "XLMRoberta", "DistilBert")
_DECODERS = ("Gemma2", "Gemma3Text", "Llama", "Mistral", "Qwen2", "Qwen3")
_CLASSIFIER = {"num_labels": 3}
MODELS = {
    **{f"{family}Model": {"pooling": "mean"} for family in _ENCODERS},
    **{f"{family}Model": {"pooling": "lasttoken"} for family in _DECODERS},
    "Gemma3TextModel": {
        "pooling": "mean",
        "dense_sizes": (96, 64),
        "use_bidirectional_attention": True,
    },
    **{f"{family}ForSequenceClassification": _CLASSIFIER for family in _ENCODERS + _DECODERS},
    **{f"{family}ForTokenClassification": _CLASSIFIER for family in _ENCODERS},
    "T5EncoderModel": {"pooling": "mean"},
    "BertForMaskedLM": {},
    "BertForQuestionAnswering": {},
    "BartForSequenceClassification": _CLASSIFIER,
    "BartForConditionalGeneration": {},
    "T5ForConditionalGeneration": {},
    "CLIPModel": {},
    "ResNetForImageClassification": _CLASSIFIER,
    "ViTForImageClassification": _CLASSIFIER,
    "ViTModel": {},
    "Wav2Vec2ForCTC": {},
    "Wav2Vec2ForSequenceClassification": _CLASSIFIER,
    "WhisperForConditionalGeneration": {},
}
_FORMATS = {"torch": "int8-g32", "llama.cpp": "q8_0", "vllm": "int8-g32"}


def check_architecture(architecture, runtime, directory, loader):
    original = tiny.save_task_model(directory / "original", architecture, **MODELS[architecture])
    output, calibration = directory / ("out.gguf" if runtime == "llama.cpp" else "out"), None
    if architecture.startswith(("CLIP", "ResNet", "ViT")):
        calibration = tiny.save_images(directory / "images")
    elif architecture.startswith(("Wav2Vec2", "Whisper")):
        calibration = tiny.save_audio(directory / "audio")
    options = {"runtime": runtime, "format": _FORMATS[runtime], "calibration": calibration}
    result = menobit.run(tiny.plan_briefly(original, output, **options))
    [comparison] = menobit.compare(original, output, text=calibration, windows=1)
    line = f"KL {result.score.kl:.1e}, in compare {comparison.kl:.1e}"
    if loader:
        report = loader.check_directory(output)
        line += f", {report.model_class} {report.problems or 'loads completely'}"
    has_reference = MODELS[architecture].get("pooling") or "Sequence" in architecture
    if has_reference and not calibration:
        expected = tiny.compute_original_outputs(original)
        if runtime == "llama.cpp":
            actual = tiny.compute_llama_cpp_outputs(output, expected.shape[1])
            actual = torch.nn.functional.normalize(actual) if "Model" in architecture else actual
        else:
            actual = tiny.compute_original_outputs(output)
        line += f", error {tiny.compute_relative_error(actual, expected):.1%}"
    return line


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=[*MODELS])
    parser.add_argument("--for", dest="runtime", choices=_FORMATS, default="torch")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with VllmLoader() if arguments.runtime == "vllm" else nullcontext() as loader:
        for architecture in arguments.architectures:
            with tempfile.TemporaryDirectory() as directory:
                try:
                    line = check_architecture(
                        architecture, arguments.runtime, Path(directory), loader
                    )
                except menobit.MenobitError as error:
                    line = f"refused: {error}"
                except Exception as error:
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    line = f"FAILED at {frame.filename}:{frame.lineno}: {error!r}"
            print(f"{architecture}: {line}", flush=True)


if __name__ == "__main__":
    main()
