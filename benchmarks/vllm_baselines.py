"""Write a baseline checkpoint for vLLM with AutoRound or llm-compressor.

vllm_baselines.py RECIPE MODEL IDS.pt [OUTPUT_DIRECTORY]

Both tools pin their own dependencies, so run this in their environment. It prints the
quantization time in seconds, excluding loading and saving. The recipes `auto-round-default` and
`w4a16` are the tools' defaults: symmetric int4 in groups of 128. `auto-round` is int4-g64 and
`auto-round-3bit` int3-g64, each with 200 steps in float32.
"""

import sys
import time

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer


def run_auto_round(recipe, model_name, ids, output_directory):
    from auto_round import AutoRound

    tuned = {"group_size": 64, "sym": True, "batch_size": 4, "iters": 200}
    dtype, scheme = {
        "auto-round": (torch.float32, tuned),
        "auto-round-3bit": (torch.float32, tuned | {"scheme": "W3A16"}),
        "auto-round-default": ("auto", {}),
    }[recipe]
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    options = {"scheme": "W4A16", "nsamples": len(ids), "seqlen": ids.shape[1], **scheme}
    tokenizer, start = AutoTokenizer.from_pretrained(model_name), time.perf_counter()
    quantizer = AutoRound(model, tokenizer, dataset=list(ids.split(1)), **options)
    quantizer.quantize()
    seconds = time.perf_counter() - start
    if output_directory:
        quantizer.save_quantized(output_directory, format="llm_compressor")
    return seconds


def run_llm_compressor(recipe, model_name, ids, output_directory):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    int4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
    layers = {"targets": "Linear", "ignore": ["lm_head"]}
    modifiers = {
        "int4": lambda: GPTQModifier(
            config_groups={"all": {"targets": ["Linear"], "weights": int4}}, ignore=["lm_head"]
        ),
        "w4a16": lambda: GPTQModifier(
            scheme="W4A16", targets="Linear", ignore=["lm_head", r"re:.*mlp\.gate$"]
        ),
        "int8": lambda: [
            SmoothQuantModifier(smoothing_strength=0.8),
            GPTQModifier(scheme="W8A8", **layers),
        ],
        "fp8": lambda: QuantizationModifier(scheme="FP8_DYNAMIC", **layers),
        "nvfp4": lambda: QuantizationModifier(scheme="NVFP4", **layers),
    }[recipe]()
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="auto")
    data = DataLoader([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids])
    start = time.perf_counter()
    oneshot(model=model, dataset=data, recipe=modifiers, num_calibration_samples=len(ids))
    seconds = time.perf_counter() - start
    if output_directory:
        model.save_pretrained(output_directory, save_compressed=True)
    return seconds


def run_recipe(recipe, model_name, ids_path, output_directory=None):
    run_tool = run_auto_round if recipe.startswith("auto-round") else run_llm_compressor
    return run_tool(recipe, model_name, torch.load(ids_path), output_directory)


if __name__ == "__main__":
    print(run_recipe(*sys.argv[1:]))
