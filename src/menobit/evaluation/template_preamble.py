"""Excluding a chat template's default system prompt from the scores.

It starts every chat, yet is never sampled. A model need not be trained to predict it, so its KL
can exceed that of all the other tokens together.
"""

from contextlib import suppress

import torch
from torch import Tensor

from menobit.data.batching import TokenIds
from menobit.data.chats import create_user_chat
from menobit.data.tokenization import TextEncoder
from menobit.errors import MenobitError

_MIN_MATCH_LENGTH = 12  # tokens; more than the header of any turn


def encode_preamble(encoder: TextEncoder) -> TokenIds:
    """Return the ids that the chat template puts before the content of a first user message."""
    with suppress(MenobitError):  # the template has tokens that the embedding lacks
        first, second = (encoder.encode(create_user_chat(content)) for content in "a1")
        return first[: count_common_prefix(first, second)]
    return []


def create_scoring_mask(ids: TokenIds, preamble: TokenIds) -> Tensor:
    """Return False at each position whose target continues `preamble`, whole or truncated.

    Position 0 is always scored, so that no sequence is empty.
    """
    is_scored = torch.ones(len(ids), dtype=torch.bool)
    for start in (index for index, token in enumerate(ids) if [token] == preamble[:1]):
        length = count_common_prefix(ids[start : start + len(preamble)], preamble)
        if length >= _MIN_MATCH_LENGTH:
            is_scored[max(start, 1) : start + length - 1] = False
    for start in (0, 1):  # after any BOS, the rest of one that the previous sequence began
        tail_lengths = range(_MIN_MATCH_LENGTH, len(preamble))
        matches = (n for n in tail_lengths if ids[start : start + n] == preamble[-n:])
        is_scored[1 : max(1, start + max(matches, default=0) - 1)] = False
    return is_scored


def count_common_prefix(first: TokenIds, second: TokenIds) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
