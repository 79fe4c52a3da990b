"""Compare the throughput and memory of `generate` with float32 and native llama.cpp at Q4_0."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from llama_cpp_tools import THREAD_COUNT, LlamaCpp, add_llama_cpp_option
from scoring import print_row
from transformers import AutoModelForCausalLM

import menobit

NEW_TOKEN_COUNT, PROMPT_TOKEN_COUNT, REPEAT_COUNT = 64, 512, 3

# Each measurement runs in a new process, so that its peak RSS is its own.
GENERATION_SCRIPT = """
import json, sys, time
import torch, menobit
from transformers import AutoConfig, AutoModelForCausalLM

def get_peak_rss():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

def time_generation(prompt, new):
    ids, start = torch.randint(100, 1000, (1, prompt)), time.perf_counter()
    model.generate(ids, min_new_tokens=new, max_new_tokens=new, do_sample=False)
    return time.perf_counter() - start

name, new, prompt = sys.argv[1], *map(int, sys.argv[2:])
with torch.device("meta"):
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
initial_rss = get_peak_rss()
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
time_generation(1, 2)
decode_rate, memory = new / time_generation(1, new), get_peak_rss() - initial_rss
time_generation(64, 1)
print(json.dumps([decode_rate, prompt / time_generation(prompt, 1), memory]))
"""


def run_json_command(*command):
    return json.loads(subprocess.check_output(list(map(str, command))))


def measure_transformers(model, new_token_count=NEW_TOKEN_COUNT):
    return run_json_command(
        sys.executable, "-c", GENERATION_SCRIPT, model, new_token_count, PROMPT_TOKEN_COUNT
    )


def measure_llama_cpp(llama_cpp, path):
    sizes = "-n", NEW_TOKEN_COUNT, "-p", PROMPT_TOKEN_COUNT, "-t", THREAD_COUNT, "-r", 1
    runs = run_json_command(
        llama_cpp.build_directory / "bin/llama-bench", "-m", path, *sizes, "-o", "json"
    )
    prefill_rate, decode_rate = (run["avg_ts"] for run in runs)
    return decode_rate, prefill_rate, 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--format", default="int4-g64")
    add_llama_cpp_option(parser)
    options = parser.parse_args()
    llama_cpp = LlamaCpp(options.llama_cpp)
    work_directory = options.llama_cpp / Path(options.model).name
    checkpoint, gguf_path = work_directory / options.format, work_directory / "q4_0.gguf"
    if not gguf_path.exists():
        llama_cpp.convert_model(options.model, work_directory)
        llama_cpp.quantize_model("Q4_0", gguf_path)
    if not checkpoint.exists():
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        menobit.save(menobit.quantize(model, options.format, method="nearest"), checkpoint)
        del model
        measure_transformers(checkpoint, 1)  # compiles the kernels

    # Alternate the runtimes, since a shared machine's speed drifts.
    repeats = [
        (measure_transformers(checkpoint), measure_llama_cpp(llama_cpp, gguf_path))
        for _ in range(REPEAT_COUNT)
    ]
    packed, native = (
        [*map(statistics.median, zip(*runs, strict=True))] for runs in zip(*repeats, strict=True)
    )
    print_row(
        "Runtime", "Bytes", "Decode, tokens/s", "Prefill, tokens/s", "Memory / file", is_header=True
    )
    for name, path, (decode_rate, prefill_rate, memory) in [
        ("transformers, float32", None, measure_transformers(options.model, 16)),
        ("llama.cpp, Q4_0", gguf_path, native),
        (f"menobit, `{options.format}`", checkpoint / "model.safetensors", packed),
    ]:
        size = path.stat().st_size if path else 0
        memory_ratio = f"{memory / size:.2f}" if memory and size else ""
        rates = f"{decode_rate:.1f}", f"{prefill_rate:.0f}"
        print_row(name, f"{size:,}" if size else "", *rates, memory_ratio)


if __name__ == "__main__":
    main()
