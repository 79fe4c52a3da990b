"""Compare GPTQ at int4-g64 with llm-compressor's: same tokens, unquantized embedding."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from scoring import KlScorer, add_text_option, load_scoring_texts, print_row, select_sequences
from transformers import AutoModelForCausalLM, AutoTokenizer

import menobit

# llm-compressor pins its own versions of transformers and torch, so it runs in another environment.
BASELINE_SCRIPT = """
import sys, time, torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM

name, directory = sys.argv[1:]
ids = torch.load(f"{directory}/ids.pt")
model = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
groups = {"all": {"targets": ["Linear"], "weights": weights}}
data = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": (ids >= 0).int().tolist()})
start = time.perf_counter()
recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])
oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(ids))
seconds = time.perf_counter() - start
torch.save((seconds, {n: p.data for n, p in model.named_parameters()}), f"{directory}/result.pt")
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a text file of at least 32k tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer-python", default=sys.executable, help="Python with llmcompressor")
    add_text_option(parser)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = load_scoring_texts(options.text)
    ids = torch.cat(select_sequences(tokenizer, options.calibration.read_text("utf-8"), 64))
    with tempfile.TemporaryDirectory() as directory:
        torch.save(ids, f"{directory}/ids.pt")
        command = [options.peer_python, "-c", BASELINE_SCRIPT, options.model, directory]
        subprocess.run(command, check=True, stdout=sys.stderr)
        baseline_seconds, weights = torch.load(f"{directory}/result.pt")

    def load_model(dtype):
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)

    def print_result(tool, seconds, model):
        scores = scorer.compute_kl(model.float()).values()
        print_row(tool, f"{seconds:.0f}", *(f"{kl:.4f}" for kl in scores))

    scorer, model = KlScorer(options.model, texts), load_model(torch.float32)
    print_row("Tool", "Seconds", *(f"KL, {name}" for name in texts), is_header=True)
    model.load_state_dict(weights, strict=False)
    print_result("llm-compressor", baseline_seconds, model)
    settings = {"calibration": ids.split(2), "evaluation": ids[:1], "overrides": {"lm_head": None}}
    for method in ("gptq", "gptq-corrected"):
        model, start = load_model("auto"), time.perf_counter()
        menobit.quantize(model, "int4-g64", method=method, **settings)
        print_result(f"menobit, `{method}`", time.perf_counter() - start, model)


if __name__ == "__main__":
    main()
