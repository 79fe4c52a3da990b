"""The bundled mixed corpus. A model generated it: see corpus/README.md."""

import json
from collections.abc import Iterator
from pathlib import Path

from menobit.data.chats import parse_chat
from menobit.data.samples import Sample

CORPUS_DIRECTORY = Path(__file__).parent / "corpus"


def iterate_bundled_calibration() -> Iterator[Sample]:
    return _iterate_corpus_file("calibration.jsonl")


def read_bundled_held_out() -> dict[str, list[Sample]]:
    return {
        domain: [*_iterate_corpus_file(f"held-out-{domain.replace(' ', '-')}.jsonl")]
        for domain in ("prose", "code", "chat", "other languages")
    }


def _iterate_corpus_file(name: str) -> Iterator[Sample]:
    with (CORPUS_DIRECTORY / name).open(encoding="utf-8") as file:
        for record in map(json.loads, file):
            yield record["text"] if "text" in record else parse_chat(record)
