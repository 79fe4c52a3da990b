"""Time quantization on a GPU beside llm-compressor's GPTQ and AutoRound, without a network.

Each tool quantizes random models of two depths to int4 in groups of 128, after a first run that
compiles its kernels. The difference is its time per block, which is extrapolated to the real depth.
menobit's time includes reading, writing and verifying. The other tools' times exclude those.
"""

import argparse
import cProfile
import math
import os
import pstats
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from random_models import CONFIGS, read_corpus, save_random_models
from scoring import print_row
from transformers import AutoTokenizer

import menobit
from menobit.infra.devices import parse_device
from menobit.infra.progress import ignore_progress


class Peer(NamedTuple):
    module: str
    recipe: str  # of vllm_baselines.py
    sequence_count: int  # the tool's default


PEERS = {
    "llm-compressor": Peer("llmcompressor", "w4a16", 512),
    "auto-round": Peer("auto_round", "auto-round-default", 128),
}
PEER_LENGTH = 2048  # tokens in a sequence: AutoRound's default, since llm-compressor has none
PEER_SCRIPT = """
import sys
from vllm_baselines import run_recipe

recipe, ids_path, *models = sys.argv[1:]
print("\\n", *[run_recipe(recipe, model, ids_path) for model in models])
"""


class StageTimer:
    """Attributes the time until the next stage's start to the current stage."""

    def __init__(self, device):
        self.seconds, self._device = Counter(), device
        self._stage, self._start = "Planning", time.perf_counter()

    def start_stage(self, stage, step_count=0):
        torch.get_device_module(self._device).synchronize(self._device)
        now = time.perf_counter()
        self.seconds[self._stage] += now - self._start
        self._stage, self._start = stage, now
        return ignore_progress(stage, step_count)


def time_menobit(model, effort, options):
    """Return the seconds of each stage and their total, and the KL."""
    goal = {"bits": options.bits} if options.bits else {"format": options.format}
    with tempfile.TemporaryDirectory(dir=model.parent) as directory:
        output = Path(directory, "m.gguf" if options.runtime.startswith("llama.cpp") else "m")
        timer, settings = StageTimer(options.device), {"effort": effort, "device": options.device}
        plan = menobit.plan(model, output, runtime=options.runtime, **settings, **goal)
        sequences = [ids[: math.ceil(len(ids) * options.scale)] for ids in plan.dataset.sequences]
        plan = replace(plan, dataset=replace(plan.dataset, sequences=sequences))
        result = menobit.run(plan, timer.start_stage)
        timer.start_stage("Finished")
    return {**timer.seconds, "total": timer.seconds.total()}, result.score.kl


def time_peer(models, peer, options):
    """Return the seconds for each model directory in `models`, which run in one subprocess."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(models[0])("\n".join(read_corpus())).input_ids)
    shape = [math.ceil(size * options.scale) for size in (peer.sequence_count, PEER_LENGTH)]
    with tempfile.TemporaryDirectory() as directory:
        ids_path = Path(directory, "ids.pt")
        torch.save(ids[torch.arange(math.prod(shape)).view(shape) % len(ids)], ids_path)
        process = subprocess.run(
            [options.peer_python, "-c", PEER_SCRIPT, peer.recipe, ids_path, *models],
            cwd=Path(__file__).parent,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "AR_WORK_SPACE": directory},
            capture_output=True,
            text=True,
            check=True,
        )
    return [*map(float, process.stdout.split()[-len(models) :])]


def print_times(label, seconds_by_depth, full_depth):
    (shallow_depth, shallow), (depth, deep) = seconds_by_depth.items()
    per_block = (deep - shallow) / (depth - shallow_depth)
    full = f"{deep + per_block * (full_depth - depth):.0f}" if per_block >= 0 else "n/a"
    print_row(label, f"{shallow:.1f}", f"{deep:.1f}", f"{per_block:.2f}", full)


def benchmark_menobit(name, models, effort, options):
    """Print a row for each stage, and return a note on the first run, which compiles kernels."""
    first_seconds, _ = time_menobit(models[min(models)], effort, options)
    runs = {depth: time_menobit(model, effort, options) for depth, model in models.items()}
    deep_seconds, kl = runs[max(models)]
    for stage in sorted(first_seconds | deep_seconds, key=lambda stage: stage == "total"):
        seconds = {depth: stages.get(stage, 0) for depth, (stages, _) in runs.items()}
        print_times(f"menobit `{effort}`: {stage}", seconds, CONFIGS[name]["num_hidden_layers"])
    if options.profile:  # in a separate run, since profiling slows Python down
        with cProfile.Profile() as profile:
            time_menobit(models[min(models)], effort, options)
        with options.profile.open("a") as file:
            print(f"{name}, {effort}, depth {min(models)}", file=file)
            statistics = pstats.Stats(profile, stream=file)
            statistics.sort_stats("cumulative").print_stats("menobit", 70)
            statistics.sort_stats("tottime").print_stats(30)
    return f"menobit `{effort}`: KL {kl:.4f}. Its first run took {first_seconds['total']:.1f} s."


def benchmark_peer(name, models, tool, options):
    """Print the tool's row, and return a note on its first run, or on why it could not run."""
    peer = PEERS[tool]
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({peer.module!r}))"
    if subprocess.run([options.peer_python, "-c", probe]).returncode:
        return f"{tool} is not installed for {options.peer_python}."
    try:
        first_seconds, *seconds = time_peer([models[min(models)], *models.values()], peer, options)
    except subprocess.CalledProcessError as error:
        return f"{tool} failed with status {error.returncode}:\n{error.stderr[-1500:]}"
    seconds_by_depth = dict(zip(models, seconds, strict=True))
    print_times(f"{tool}: total", seconds_by_depth, CONFIGS[name]["num_hidden_layers"])
    return f"{tool}: its first run took {first_seconds:.1f} s."


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add_option = parser.add_argument
    add_option("--models", nargs="+", choices=CONFIGS, default=[*CONFIGS])
    add_option("--efforts", nargs="*", default=["fast", "default"])
    add_option("--peers", nargs="*", choices=PEERS, default=[*PEERS])
    add_option("--peer-python", default=sys.executable, help="the interpreter of the other tools")
    add_option("--depths", nargs=2, type=int, default=[1, 3], help="the two numbers of blocks")
    add_option("--for", dest="runtime", default="vllm", help="menobit's target")
    add_option("--format", default="int4-g128", help="menobit's format")
    add_option("--bits", type=float, help="a budget for menobit, instead of --format")
    add_option("--device", type=parse_device, default=parse_device(None), help="menobit's device")
    add_option("--scale", type=float, default=1, help="shrinks shapes and text, for a smoke test")
    add_option("--profile", type=Path, help="a file to append menobit's cProfile summaries to")
    options = parser.parse_args()
    if not 0 < options.depths[0] < options.depths[1] or not 0 < options.scale <= 1:
        parser.error("--depths must be positive and ascending, and --scale in (0, 1].")
    return options


def main():
    options = parse_arguments()
    device = options.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"Seconds on {hardware}, with torch {torch.__version__}, at scale {options.scale:g}.")
    for name in options.models:
        depths = [f"Depth {depth}" for depth in options.depths]
        full = f"Depth {CONFIGS[name]['num_hidden_layers']}, extrapolated"
        with tempfile.TemporaryDirectory() as directory:
            models = save_random_models(
                Path(directory), name, options.depths, options.scale, device
            )
            print_row(name, *depths, "Per block", full, is_header=True)
            notes = [benchmark_menobit(name, models, effort, options) for effort in options.efforts]
            torch.cuda.empty_cache()  # for the other tools' processes
            notes += [benchmark_peer(name, models, tool, options) for tool in options.peers]
        print("", *notes, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
