"""Greedy decoding of a batch of prompts, and detection of repetition loops."""

from collections.abc import Callable, Container
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from menobit.models.execution.blockwise_model import BlockwiseModel

_MIN_REPEATS, _MIN_LOOP_TOKENS = 3, 24


def generate_greedy(
    model: BlockwiseModel, prompts: list[list[int]], length: int, stop_ids: Container[int]
) -> list[list[int]]:
    """Return up to `length` new tokens for each prompt. All of `model` must be loaded."""
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence([*map(torch.ones_like, rows)], batch_first=True, padding_side="left")
    cache, vocab_size = DynamicCache(config=model.model.config), len(model.source.tokenizer)
    forward = partial(model.model, cache=cache, use_cache=True, logits_to_keep=1)
    completions: list[list[int]] = [[] for _ in prompts]
    for step in range(length):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        logits = forward(input_ids=ids, attention_mask=mask, position_ids=positions).logits
        ids = logits[..., :vocab_size].argmax(-1)
        mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
        for completion, [token] in zip(completions, ids.tolist(), strict=True):
            if len(completion) == step and token not in stop_ids:
                completion.append(token)
        if all(len(completion) <= step for completion in completions):
            break
    return completions


def generate_sequence(
    forward: Callable[[list[int], int], Tensor],
    prompt: list[int],
    length: int,
    stop_ids: Container[int],
    vocab_size: int,
) -> list[int]:
    """Return up to `length` new tokens. `forward(ids, start)` has its own KV cache."""
    ids, start = [*prompt], 0
    for _ in range(length):
        if (token := int(forward(ids[start:], start)[-1, :vocab_size].argmax())) in stop_ids:
            break
        start = len(ids)
        ids.append(token)
    return ids[len(prompt) :]


def ends_in_loop(ids: list[int]) -> bool:
    for period in range(1, len(ids) // _MIN_REPEATS + 1):
        tail = ids[-max(_MIN_REPEATS * period, _MIN_LOOP_TOKENS) :]
        if len(tail) >= _MIN_LOOP_TOKENS and tail[period:] == tail[:-period]:
            return True
    return False
