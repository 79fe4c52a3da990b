"""Compare GGUF files with the best that llama-quantize does at their sizes.

llama-quantize runs with every pair of a preset and an embedding type. Its KL at another size is
interpolated, on a log scale, between the two files that give the lowest result on the scored text.
"""

import argparse
import math
import tempfile
from itertools import product
from pathlib import Path

from llama_cpp_tools import LlamaCpp, add_llama_cpp_option
from scoring import KlScorer, add_text_option, load_scoring_texts, print_row


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model")
    add("files", nargs="+", type=Path, help="the GGUF files to compare")
    add("--presets", nargs="+", default=["IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S"])
    add("--embedding-types", nargs="+", default=["q4_0", "q5_0", "q8_0"])
    add("--peer-calibration", type=Path, required=True, help="text for llama-imatrix")
    add_text_option(parser)
    add_llama_cpp_option(parser)
    return parser.parse_args()


def interpolate_lowest_kl(points, size):
    """Return the KL at `size` from pairs of bytes and KL, or NaN if every file is larger."""
    smaller = [point for point in points if point[0] <= size]
    larger = [point for point in points if point[0] > size]
    interpolated = [
        low_kl * (high_kl / low_kl) ** ((size - low_size) / (high_size - low_size))
        for (low_size, low_kl), (high_size, high_kl) in product(smaller, larger)
    ]
    return min([*interpolated, *(kl for _, kl in smaller)], default=math.nan)


def main():
    options = parse_arguments()
    texts = load_scoring_texts(options.text)
    scorer, llama_cpp = KlScorer(options.model, texts), LlamaCpp(options.llama_cpp)
    points = {name: [] for name in texts}
    print_row("File", "Bytes", *(f"KL, {name}" for name in texts), is_header=True)
    with tempfile.TemporaryDirectory() as directory:
        llama_cpp.compute_imatrix(options.model, options.peer_calibration, Path(directory))
        for preset, embedding_type in product(options.presets, options.embedding_types):
            path = Path(directory, "peer.gguf")
            llama_cpp.quantize_model(preset, path, "--token-embedding-type", embedding_type)
            size, scores = path.stat().st_size, scorer.compute_gguf_kl(path)
            for name, score in scores.items():
                points[name].append((size, score))
            label = f"{preset}, embedding {embedding_type}"
            print_row(label, f"{size:,}", *map(str, scores.values()))
    for path in options.files:
        size, scores = path.stat().st_size, scorer.compute_gguf_kl(path)
        lowest = {name: interpolate_lowest_kl(points[name], size) for name in texts}
        print_row("llama-quantize at best", f"{size:,}", *(f"{kl:.4f}" for kl in lowest.values()))
        cells = (f"{score} ({score / lowest[name]:.2f}×)" for name, score in scores.items())
        print_row(path.name, f"{size:,}", *cells)


if __name__ == "__main__":
    main()
