"""Selecting the sequences that `menobit.compare` scores."""

from array import array
from collections.abc import Iterable

import torch

from menobit.data.batching import TokenIds
from menobit.data.bundled import read_bundled_held_out
from menobit.data.dataset import CHARACTERS_PER_TOKEN, USER_DOMAIN
from menobit.data.sources import TextSource
from menobit.data.text_subsample import subsample_sources
from menobit.data.tokenization import TextEncoder
from menobit.errors import MenobitError
from menobit.inspection.memory import parse_context
from menobit.models.loading.reader import PretrainedModelReader
from menobit.sizes import ceil_div

_MIN_QUOTA = 2_000_000  # characters; a text of up to twice this is tokenized whole
_MIN_SEGMENT_LENGTH = 65_536  # characters; most sequences then lie within one segment


def select_domain_sequences(
    source: PretrainedModelReader,
    sources: list[TextSource],
    total_count: int,
    context: int | str | None,
) -> dict[str, list[TokenIds]]:
    """Select full-length sequences, evenly spaced through each text.

    Each source is a domain. It is numbered, since the result may be published and its name private.
    """
    encoder, max_length = TextEncoder.from_source(source), source.context_length
    if context is not None:
        encoder.sequence_length = parse_context(context)
    if not 2 <= (length := encoder.sequence_length) <= max_length:
        raise MenobitError(f"--context must be from 2 to {max_length:,} tokens, not {context}.")
    bundled = {} if sources else read_bundled_held_out()
    count = ceil_div(total_count, len(sources or bundled))

    def select_sequences(documents: Iterable[Iterable[int]], label: str) -> list[TokenIds]:
        packed = encoder.pack_sequences(documents)
        sequences = [array("i", ids) for ids in packed]  # 4 bytes per token, where a list takes 40
        if not sequences or len(sequences[0]) < 2:
            raise MenobitError(f"{label} has too little text to score.")
        full_sequences = [ids for ids in sequences if len(ids) == length]
        if not full_sequences and context is not None:
            raise MenobitError(
                f"{label} has only {len(sequences[0]):,} tokens, so it cannot test --context "
                f"{context} ({length:,} tokens). Give a longer --text, or a shorter --context."
            )
        sequences = full_sequences or sequences
        indices = torch.linspace(0, len(sequences) - 1, min(count, len(sequences))).long()
        return [sequences[index].tolist() for index in indices.tolist()]

    if not sources:
        return {
            domain: select_sequences(map(encoder.encode, samples), f"The built-in {domain} text")
            for domain, samples in bundled.items()
        }
    quota = max(_MIN_QUOTA, count * length * CHARACTERS_PER_TOKEN)
    segment_length = max(_MIN_SEGMENT_LENGTH, length * CHARACTERS_PER_TOKEN)
    domains = {}
    for number, subsample in enumerate(
        subsample_sources(sources, encoder, quota, segment_length), 1
    ):
        domain = f"{USER_DOMAIN} {number}" if len(sources) > 1 else USER_DOMAIN
        documents = map(encoder.iterate_tokens, subsample.render_texts())
        domains[domain] = select_sequences(documents, str(subsample.scan.source))
    return domains
