"""Measure the KL of checkpoint directories from any tool, with activation quantization applied."""

import argparse
from pathlib import Path

import torch
from scoring import KlScorer, add_text_option, load_scoring_texts, print_row
from transformers import AutoModelForCausalLM

import menobit  # noqa: F401 (registers menobit's checkpoint format with transformers)


def load_checkpoint(directory):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    if model.config.quantization_config.quant_method == "menobit":
        return model
    # FP4 weights decompress to bfloat16 regardless of `dtype`, which makes the matmul fail.
    model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add_text_option(parser)
    options = parser.parse_args()
    texts = load_scoring_texts(options.text)
    scorer = KlScorer(options.model, texts)
    print_row("Directory", "Bytes", *(f"KL, {name}" for name in texts), is_header=True)
    for directory in options.directories:
        size = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
        scores = scorer.compute_kl(load_checkpoint(directory)).values()
        print_row(directory.name, f"{size:,}", *map(str, scores))


if __name__ == "__main__":
    main()
