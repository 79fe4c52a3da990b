"""Measure the time and extra memory of selecting calibration sequences from a large data set.

Each container is written to a temporary directory, sampled in a new process, and deleted.
"""

import argparse
import csv
import gzip
import hashlib
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from compression import zstd
from itertools import batched
from pathlib import Path

lazy import psutil
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from menobit.data.bundled import iterate_bundled_calibration
lazy from menobit.calibration.config import get_preset
lazy from menobit.data.dataset import select_sequences
lazy from menobit.data.sources import parse_text_sources
lazy from menobit.data.tokenization import TextEncoder
lazy from menobit.models.loading.reader import PretrainedModelReader

CONTAINERS = ("jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "arrow", "txt")
BATCH_CHARACTERS = 200_000_000  # in a Parquet row group


def iterate_rows(size, row_length):
    """Yield chats of bundled text that take about `size` bytes as JSON lines."""
    corpus = " ".join(s for s in iterate_bundled_calibration() if isinstance(s, str))
    generator = random.Random(0)

    def create_row(index):
        start = generator.randrange(len(corpus))
        text = (corpus[start : start + row_length] or corpus).ljust(row_length, ".")
        contents = {"user": text[: row_length // 4], "assistant": text[row_length // 4 :]}
        return {"id": index, "messages": [{"role": r, "content": c} for r, c in contents.items()]}

    row_bytes = sum(len(format_json(create_row(10**6)).encode()) for _ in range(500)) / 500
    return map(create_row, range(int(size / row_bytes)))


def format_json(value):
    return json.dumps(value, ensure_ascii=False)


def write_rows(rows, path, container, row_length):
    if container in ("parquet", "arrow"):
        count = min(200_000, BATCH_CHARACTERS // row_length) if container == "parquet" else 1000
        tables = (pa.Table.from_pylist(batch) for batch in batched(rows, count, strict=False))
        first = next(tables)
        create_writer = pq.ParquetWriter if container == "parquet" else pa.ipc.new_stream
        with create_writer(path, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
        return
    open_file, options = {
        "jsonl.gz": (gzip.open, {"compresslevel": 1}),
        "jsonl.zst": (zstd.open, {}),
    }.get(container, (open, {}))
    with open_file(path, "wt", encoding="utf-8", newline="", **options) as file:
        if container == "csv":
            writer = csv.writer(file)
            writer.writerow(["id", "messages"])
            writer.writerows([row["id"], format_json(row["messages"])] for row in rows)
        elif container == "json":
            file.writelines(f"{',' if row['id'] else '['}{format_json(row)}" for row in rows)
            file.write("]")
        elif container == "txt":
            file.writelines(f"{m['role']}: {m['content']}\n" for r in rows for m in r["messages"])
        else:
            file.writelines(f"{format_json(row)}\n" for row in rows)


def measure_sampling(model, path):
    encoder = TextEncoder.from_source(PretrainedModelReader(model))
    count = get_preset("default").sequence_count
    resident_bytes = psutil.Process().memory_info().rss
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    selection = select_sequences(encoder, parse_text_sources(path, "--calibration"), count, 4)
    wall, cpu = time.perf_counter() - wall_start, time.process_time() - cpu_start
    extra_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident_bytes
    digest = hashlib.sha256(repr(selection.sequences).encode()).hexdigest()[:8]
    print(
        f"{path.name:15} {path.stat().st_size / 1e9:.2f} GB on disk, {wall:5.1f} s, "
        f"{cpu:5.1f} CPU s, {extra_bytes / 1e6:4.0f} MB extra, sequences {digest}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("containers", nargs="*", choices=CONTAINERS, help="default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bytes", type=float, default=2e9)
    parser.add_argument("--row-length", type=int, default=1000, help="characters in each chat")
    parser.add_argument("--write", type=Path, help="only write the first container to this file")
    parser.add_argument("--measure", type=Path, help="only sample this file")
    options = parser.parse_args()
    if options.measure:
        measure_sampling(options.model, options.measure)
    elif options.write:
        rows = iterate_rows(options.bytes, options.row_length)
        write_rows(rows, options.write, options.containers[0], options.row_length)
    else:
        # A child inherits its parent's peak memory, so this process writes nothing itself.
        for container in options.containers or CONTAINERS:
            with tempfile.TemporaryDirectory() as directory:
                command = [sys.executable, __file__, container, f"--model={options.model}"]
                command += [f"--bytes={options.bytes}", f"--row-length={options.row_length}"]
                for step in ("--write", "--measure"):
                    subprocess.run([*command, step, f"{directory}/data.{container}"], check=True)


if __name__ == "__main__":
    main()
