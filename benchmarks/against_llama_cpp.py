"""Compare menobit with llama-imatrix and llama-quantize at equal file size."""

import argparse
import sys
import tempfile
from pathlib import Path

from llama_cpp_tools import LlamaCpp, add_llama_cpp_option, time_command
from scoring import KlScorer, add_text_option, load_scoring_texts, print_row

from menobit.data.bundled import iterate_bundled_calibration

BASELINE_TOOL = "llama-quantize"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--presets", nargs="+", default=["IQ4_XS", "Q4_K_M"], help="llama-quantize presets")
    add("--efforts", nargs="+", default=["fast", "default"], help="menobit --effort levels")
    add("--peer-calibration", type=Path, help="text for llama-imatrix (default: bundled text)")
    add_text_option(parser)
    add("--keep", type=Path, help="directory in which to keep the GGUF files")
    add_llama_cpp_option(parser)
    return parser.parse_args()


def create_gguf_files(options, directory):
    """Yield (preset, tool, path, seconds). Nothing else runs while a tool is timed."""
    calibration = options.peer_calibration
    if calibration is None:
        calibration = directory / "calibration.txt"
        texts = [sample for sample in iterate_bundled_calibration() if isinstance(sample, str)]
        calibration.write_text("\n\n".join(texts), "utf-8")
    llama_cpp = LlamaCpp(options.llama_cpp)
    imatrix_seconds = llama_cpp.compute_imatrix(options.model, calibration, directory)
    for preset in options.presets:
        path = directory / f"{preset}.gguf"
        yield preset, BASELINE_TOOL, path, imatrix_seconds + llama_cpp.quantize_model(preset, path)
        size = path.stat().st_size
        for effort in options.efforts:
            path = directory / f"{preset}-{effort}.gguf"
            command = (sys.executable, "-m", "menobit", "quantize", options.model, "--overwrite")
            seconds = time_command(*command, "--size", size, "--effort", effort, "-o", path)
            yield preset, f"menobit, {effort}", path, seconds


def main():
    options = parse_arguments()
    texts = load_scoring_texts(options.text)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        files = list(create_gguf_files(options, directory))
        scorer = KlScorer(options.model, texts)
        header = ["Size of", "Tool", "Bytes", "Seconds", *(f"KL, {name}" for name in texts)]
        print_row(*header, is_header=True)
        for preset, tool, path, seconds in files:
            losses, size = list(scorer.compute_gguf_kl(path).values()), path.stat().st_size
            cells = [f"{seconds:.0f}", *map(str, losses)]
            if tool == BASELINE_TOOL:
                baseline = [seconds, *losses]
            else:
                pairs = zip(cells, [seconds, *losses], baseline, strict=True)
                cells = [f"{cell} ({value / base:.2f}×)" for cell, value, base in pairs]
            print_row(preset, tool, f"{size:,}", *cells)


if __name__ == "__main__":
    main()
