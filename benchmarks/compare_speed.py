"""Time `menobit compare` and `llama-perplexity --kl-divergence` on equally many sequences."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from llama_cpp_tools import THREAD_COUNT, time_command


def measure_cpu_time(*command):
    start = os.times()
    time_command(*command)
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("f16", help="the original as a GGUF file, for llama.cpp's base run")
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--text", required=True)
    default_program = Path("~/.cache/menobit-benchmark/build/bin/llama-perplexity").expanduser()
    parser.add_argument("--llama-perplexity", default=default_program)
    parser.add_argument("--sequences", type=int, default=24)
    parser.add_argument("--context", type=int, default=512, help="tokens in each sequence")
    parser.add_argument(
        "--cpu-time", action="store_true", help="instead of wall time, for a shared machine"
    )
    options = parser.parse_args()
    measure_seconds = measure_cpu_time if options.cpu_time else time_command

    with tempfile.TemporaryDirectory() as directory:
        common = [options.llama_perplexity, "-t", THREAD_COUNT, "-f", options.text]
        common += ["-c", options.context, "--chunks", options.sequences]
        common += ["--kl-divergence-base", Path(directory, "base")]
        baseline_seconds = measure_seconds(*common, "-m", options.f16)
        baseline_seconds += sum(
            measure_seconds(*common, "-m", path, "--kl-divergence") for path in options.candidates
        )
    command = [sys.executable, "-m", "menobit", "compare", options.model, *options.candidates]
    command += ["--windows", options.sequences, "--context", options.context]
    menobit_seconds = measure_seconds(*command, "--text", options.text, "--no-answers")
    print("| Tool | Seconds | Tokens scored for each candidate |\n|---|---|---|")
    # llama-perplexity scores only the second half of each sequence.
    for tool, seconds, length in (
        ("llama-perplexity", baseline_seconds, options.context // 2),
        ("menobit compare", menobit_seconds, options.context),
    ):
        print(f"| {tool} | {seconds:.1f} | {options.sequences * (length - 1):,} |")


if __name__ == "__main__":
    main()
