"""An embedder and a reranker at 4.5 bits from the command, against RTN at no fewer bytes.

sentence-transformers runs every model. An output that is already in DIRECTORY is scored again.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from scoring import print_row
from sentence_transformers import CrossEncoder, SentenceTransformer

import menobit

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": SentenceTransformer,
    "cross-encoder/ms-marco-MiniLM-L6-v2": CrossEncoder,
}
RTN_FORMATS = ("int4-g32", "int4-g64-offset", "nf4")  # each has 4.5 bits per weight
PASSAGE_COUNT = 200


def compute_outputs(model, passages):
    if isinstance(model, SentenceTransformer):
        return model.encode(passages, convert_to_tensor=True)
    # A passage's first words are the query for the rest of it, and for the next passage.
    queries = [" ".join(passage.split()[:8]) for passage in passages]
    pairs = [*zip(queries, [" ".join(passage.split()[8:]) for passage in passages], strict=True)]
    return model.predict(
        [*pairs, *zip(queries, passages[1:], strict=False)], convert_to_tensor=True
    )


def compute_error(actual, expected):
    """Relative to the norm of embeddings, and to the standard deviation of scores."""
    scale = expected if expected.ndim > 1 else expected - expected.mean()
    return float((actual - expected).norm() / scale.norm())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--text", type=Path, help="paragraphs to score (default: Python's manual)")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8") if arguments.text else "\n\n".join(topics.values())
    paragraphs = [
        p
        for p in re.split(r"\n\s*\n" if not arguments.text else r"\n", text)
        if len(p.split()) > 20
    ]
    passages = paragraphs[:PASSAGE_COUNT]
    print_row("Model", "Output", "Bytes", "Error", is_header=True)
    for name, model_class in MODELS.items():
        if not (output := arguments.directory / name.split("/")[1]).exists():
            command = [sys.executable, "-m", "menobit", "quantize", name, "--bits", "4.5"]
            subprocess.run([*command, "-o", output], check=True)
        expected = compute_outputs(model_class(name), passages)
        for format in (*RTN_FORMATS, None):
            model = model_class(name if format else str(output))
            with tempfile.TemporaryDirectory() as directory:
                if format:
                    options = {
                        "method": "nearest",
                        "overrides": {"*": format},
                        "arithmetic": "exact",
                    }
                    menobit.save(
                        menobit.quantize(model.transformers_model, format, **options), directory
                    )
                size = menobit.inspect(directory if format else output).bytes
            error = compute_error(compute_outputs(model, passages), expected)
            print_row(
                output.name, f"RTN, {format}" if format else "menobit", f"{size:,}", f"{error:.2%}"
            )


if __name__ == "__main__":
    main()
