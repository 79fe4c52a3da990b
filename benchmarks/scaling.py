"""Measure how time, memory and disk use scale with depth, tokens and processes on random models."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from scoring import print_row
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from menobit.data.bundled import iterate_bundled_calibration

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from tiny import save_tiny_model

MENOBIT = ("-m", "menobit", "quantize")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")


def save_random_llama(directory, width, depth):
    """Save a random Llama with typical proportions and the tests' tokenizer."""
    save_tiny_model(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
        num_key_value_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    return directory


def write_calibration_text(path, model, token_count):
    tokenizer = AutoTokenizer.from_pretrained(model)
    corpus = "\n\n".join(
        sample for sample in iterate_bundled_calibration() if isinstance(sample, str)
    )
    ids = tokenizer(corpus, verbose=False).input_ids[:token_count]
    path.write_text(tokenizer.decode(ids), "utf-8")
    return path


def get_child_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def measure_run(label, model, *options, launcher=()):
    """Print one run's row, at one thread per process. Memory is the largest process's peak RSS."""
    with tempfile.TemporaryDirectory() as directory:
        job = [*MENOBIT, model, "--bits", "5", "-o", Path(directory, "m.gguf"), "--json", *options]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "env": environment}
        plan = subprocess.run([sys.executable, *job, "--dry-run"], check=True, **pipes)
        start, cpu_start, memory, disk = time.perf_counter(), get_child_cpu_seconds(), 0, 0
        with tempfile.TemporaryFile() as output:
            run = psutil.Popen([sys.executable, *launcher, *job], **pipes | {"stdout": output})
            while run.poll() is None:
                with suppress(OSError, psutil.Error):  # Files and processes may vanish.
                    processes = [run, *run.children(recursive=True)]
                    memory = max(memory, *(process.memory_info().rss for process in processes))
                    paths = Path(directory).rglob("*")
                    disk = max(disk, sum(path.stat().st_size for path in paths))
                time.sleep(0.25)
            seconds = time.perf_counter() - start
            output.seek(0)
            loss = json.load(output)["score"]["kl"]
    estimates = json.loads(plan.stdout)["estimates"]
    print_row(
        label,
        f"{seconds:.0f}",
        f"{get_child_cpu_seconds() - cpu_start:.0f} ({estimates['seconds']:.0f})",
        f"{memory / 1e6:.0f} ({estimates['memory_bytes'] / 1e6:.0f})",
        f"{disk / 1e6:.0f} ({estimates['disk_bytes'] / 1e6:.0f})",
        f"{loss:.5f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["depth", "tokens", "processes"])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--memory", default="1.25GB")
    options = parser.parse_args()
    print_row(
        "Run", "Seconds", "CPU seconds (estimate)", "Memory, MB", "Disk, MB", "KL", is_header=True
    )
    with tempfile.TemporaryDirectory() as directory:
        memory_limit = ("--memory", options.memory)
        models = {n: save_random_llama(Path(directory, str(n)), options.width, n) for n in (3, 30)}
        if "depth" in options.parts:
            for depth, model in models.items():
                measure_run(f"{depth} blocks", model, *memory_limit)
        if "tokens" in options.parts:
            for token_count in (10_000, 100_000):
                text = write_calibration_text(Path(directory, "text.txt"), models[3], token_count)
                flags = (*memory_limit, "--effort=max", "--calibration", text)
                measure_run(f"{token_count:,} tokens", models[3], *flags)
        if "processes" in options.parts:
            measure_run("1 process", models[30])
            measure_run("2 processes", models[30], launcher=TORCHRUN)


if __name__ == "__main__":
    main()
