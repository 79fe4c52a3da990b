"""Stacking token sequences into unpadded batches, and sharding them across processes."""

from itertools import groupby

import torch
from torch import Tensor

from menobit.infra.process_group import ProcessGroup

SEQUENCE_LENGTH = 512  # tokens, unless the model has a shorter context
BATCH_TOKENS = {"cpu": 1024, "cuda": 2048, "mps": 2048}

type TokenIds = list[int]


def shard_batches(
    sequences: list[TokenIds], batch_tokens: int, process_group: ProcessGroup
) -> list[Tensor]:
    """Return this rank's batches, in pairs: split-half estimates compare even and odd batches."""
    rank, size = process_group.rank, process_group.size
    batches = create_batches(sequences, min(batch_tokens, sum(map(len, sequences)) // (2 * size)))
    return [batch for index, batch in enumerate(batches) if index // 2 % size == rank]


def create_batches(sequences: list[TokenIds], batch_tokens: int) -> list[Tensor]:
    """Stack consecutive sequences of equal length into unpadded `[count, length]` batches."""
    return [
        batch
        for length, group in groupby(sequences, len)
        for batch in torch.tensor(list(group)).split(max(1, batch_tokens // length))
    ]
