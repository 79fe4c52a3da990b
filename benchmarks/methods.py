"""Measure each method's KL on a language model, at W8A8, W4A16 and W3A16."""

import argparse
import copy

import torch
from scoring import KlScorer, add_text_option, load_scoring_texts, print_row, select_sequences
from transformers import AutoModelForCausalLM, AutoTokenizer

import menobit
from menobit.data.bundled import iterate_bundled_calibration

SETTINGS = {"W8A8": ("int8-row", "int8"), "W4A16": ("int4-g64", None), "W3A16": ("int3-g64", None)}
METHODS = {
    "Round to nearest": {},
    "Searched scales": {"method": "search"},
    "Clipping, searched": {"clip": "search"},
    "Clipping, ACIQ Gaussian": {"clip": "gaussian"},
    "Clipping, ACIQ Laplace": {"clip": "laplace"},
    "256 FP16 outliers per matrix": {"suffix": "-keep256"},
    "Zero point": {"suffix": "-asym"},
    "LLM.int8": {"activations": "llm.int8"},
    "SmoothQuant": {"transform": "smoothquant"},
    "AWQ": {"transform": "awq"},
    "Hadamard": {"transform": "hadamard"},
    "GPTQ": {"method": "gptq"},
    "GPTQ, corrected": {"method": "gptq-corrected"},
    "AWQ, Hadamard and GPTQ, corrected": {
        "method": "gptq-corrected",
        "transform": ["awq", "hadamard"],
    },
}


def create_calibration_batches(model, sequence_count):
    text = "\n\n".join(
        sample for sample in iterate_bundled_calibration() if isinstance(sample, str)
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    return torch.cat(select_sequences(tokenizer, text, sequence_count)).split(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS)
    add_text_option(parser)
    options = parser.parse_args()
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    scorer = KlScorer(options.model, load_scoring_texts(options.text))
    batches = create_calibration_batches(options.model, 16)
    print_row("Method", *SETTINGS, is_header=True)
    for label in options.only:
        cells = []
        for format, activations in SETTINGS.values():
            if "activations" in METHODS[label] and not activations:
                cells.append("")
                continue
            settings = {"method": "nearest", "activations": activations} | METHODS[label]
            name, model = format + settings.pop("suffix", ""), copy.deepcopy(original)
            menobit.quantize(
                model, name, calibration=batches, evaluation=batches[0][:1, :8], **settings
            )
            cells.append(" / ".join(f"{kl:.4f}" for kl in scorer.compute_kl(model).values()))
        print_row(label, *cells)


if __name__ == "__main__":
    main()
