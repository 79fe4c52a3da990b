"""The `calibration` and `evaluation` arguments of `menobit.quantize`: batches or text."""

import logging
import os
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import batched, islice, tee
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from menobit.calibration.config import CalibrationConfig
from menobit.calibration.in_memory.batches import Batch, parse_batches
from menobit.calibration.in_memory.structure import is_causal_lm
from menobit.checkpoint.transformers_models import is_pretrained
from menobit.data.batching import BATCH_TOKENS, SEQUENCE_LENGTH, create_batches
from menobit.data.chats import Chat
from menobit.data.containers.objects import is_dataset, is_table
from menobit.data.samples import Sample, TextPair, flatten_sample
from menobit.data.sampling import sample_text
from menobit.data.sources import Columns, TextSource, parse_text_sources
from menobit.errors import MenobitError
from menobit.nn.matrices import find_matrices
lazy from menobit.data.dataset import USER_DOMAIN, select_text
lazy from menobit.data.tokenization import TextEncoder, render_chat_strictly
lazy from menobit.models.loading.meta_model import get_context_length
lazy from menobit.models.loading.tokenizer import load_pretrained_tokenizer

_logger = logging.getLogger(__name__)
_MIN_BATCH_COUNT_TO_HOLD_OUT = 8
_TEXTS_PER_BATCH = 16  # for a model that is not a causal language model
_MAX_SAMPLE_COUNT = 4096  # likewise
_EVALUATION_LENGTH = 256  # tokens of each held-out sequence, all of whose logits stay in memory
# Suspended forward passes keep every sequence's activations, so a large model gets fewer.
_ACTIVATION_BYTES, _MIN_SEQUENCE_COUNT = 6e9, 16


class CalibrationData(NamedTuple):
    batches: list[Batch]
    evaluation: list[Batch]
    is_held_out: bool  # whether `evaluation` is disjoint from `batches`
    config: CalibrationConfig  # scaled to the model's width
    special_ids: frozenset[int]


def load_calibration_data(
    model: Any,
    calibration: Any,
    evaluation: Any,
    tokenizer: Any,
    config: CalibrationConfig,
    prefers_text: bool,
    column: Columns = None,
) -> CalibrationData:
    """If it `prefers_text`, a causal language model with no `calibration` gets the bundled text."""
    is_causal, takes_text = is_causal_lm(model), tokenizer is not None or is_pretrained(model)
    texts = evaluation_texts = None
    if takes_text:
        calibration, texts = _parse_text(model, calibration, "calibration", column)
        evaluation, evaluation_texts = _parse_text(model, evaluation, "evaluation", column)
    if texts and evaluation_texts:
        evaluation_texts = [replace(source, needs_columns=False) for source in evaluation_texts]
    if column and not (texts or evaluation_texts):
        raise MenobitError("`column` selects text, and neither `calibration` nor `evaluation` is.")
    uses_bundled = calibration is None and prefers_text and is_causal
    if tokenizer is None and (texts or evaluation_texts or uses_bundled):
        try:
            tokenizer = load_pretrained_tokenizer(model)
        except MenobitError as error:
            if texts or evaluation_texts:
                raise
            _logger.warning("The model gets no calibration text. %s", error)
    if is_causal:
        config = config.scale_to_width(model.get_input_embeddings().weight.shape[1])

    held_out = None
    if is_causal and tokenizer is not None and (texts or uses_bundled):
        calibration, held_out = _pack_text(model, tokenizer, texts or [], config)
    elif texts:
        calibration = _tokenize_texts(
            model, tokenizer, texts, config.sequence_count * SEQUENCE_LENGTH
        )
    if evaluation_texts:
        evaluation = _tokenize_texts(model, tokenizer, evaluation_texts, 4 * SEQUENCE_LENGTH)
    batches = parse_batches(model, calibration, "calibration")
    evaluation = held_out if evaluation is None else evaluation
    if measured := parse_batches(model, evaluation, "evaluation"):
        is_held_out = True
    else:
        is_held_out, measured = len(batches) >= _MIN_BATCH_COUNT_TO_HOLD_OUT, batches[-1:]
        batches = batches[:-1] if is_held_out else batches
    special_ids = frozenset(getattr(tokenizer, "added_tokens_decoder", ()))
    return CalibrationData(batches, measured, is_held_out, config, special_ids)


def _parse_text(
    model: Any, data: Any, argument: str, column: Columns
) -> tuple[Any, list[TextSource] | None]:
    """Return `data`, with an iterator rewound, and its sources, or None if it is not text."""
    examined = data
    if isinstance(data, Iterator):
        data, examined = tee(data)
    if not _is_text(examined, getattr(model, "main_input_name", "input_ids")):
        return data, None
    return data, parse_text_sources(data, f"`{argument}`", column, argument == "evaluation")


def _is_text(data: Any, input_name: str) -> bool:
    """Whether `data` is text, as opposed to batches, judging by its first item."""
    if isinstance(data, str | os.PathLike) or is_dataset(
        data, "DatasetDict", "IterableDatasetDict"
    ):
        return True
    if isinstance(data, Mapping):
        return bool(data) and not _has_tensor(data)
    if is_table(data):  # a formatted data set has tensors for its labels too
        is_formatted = is_dataset(data, "Dataset", "IterableDataset")
        first_rows = islice(data, 1) if is_formatted else ()
        return not any(_has_tensor(row.get(input_name)) for row in first_rows)
    if isinstance(data, DataLoader) or _is_tensor(data):
        return False
    if not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        return False
    return any(not isinstance(item, int) and not _has_tensor(item) for item in islice(data, 1))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    )


def _has_tensor(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, Mapping) else value))
    return _is_tensor(value)


def _pack_text(
    model: Any, tokenizer: Any, texts: list[TextSource], config: CalibrationConfig
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Select and pack sequences as the command does. Return them and some held-out ones."""
    embedding = model.get_input_embeddings().weight
    row_count, width = embedding.shape
    context_length = get_context_length(model.config.get_text_config(), model)
    encoder = TextEncoder(tokenizer, model.generation_config, row_count, context_length)
    widest = max(matrix.shape[1] for matrix in find_matrices(model).values())
    stream_count = 1 + config.correct_upstream_error
    token_bytes = (widest + 6 * width) * embedding.element_size() * stream_count
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    limit = int(max(_ACTIVATION_BYTES, model_bytes / 2) / (token_bytes * encoder.sequence_length))
    count = min(config.sequence_count, max(_MIN_SEQUENCE_COUNT, limit))
    dataset = select_text(encoder, texts, count, _EVALUATION_LENGTH)
    held_out = dataset.held_out.get(USER_DOMAIN) or [ids[0] for ids in dataset.held_out.values()]
    batches = (create_batches(ids, BATCH_TOKENS["cpu"]) for ids in (dataset.sequences, held_out))
    calibration, evaluation = ([{"input_ids": ids} for ids in stream] for stream in batches)
    return calibration, evaluation


def _tokenize_texts(model: Any, tokenizer: Any, texts: list[TextSource], limit: int) -> list[Any]:
    """Return padded batches of evenly spread samples, one to a row, with about `limit` tokens."""
    config = model.config.get_text_config() if is_pretrained(model) else None
    if getattr(config, "is_encoder_decoder", False):
        raise MenobitError("An encoder-decoder needs batches with decoder_input_ids, not text.")
    samples = sample_text(texts, _MAX_SAMPLE_COUNT)
    length = min(SEQUENCE_LENGTH, tokenizer.model_max_length, get_context_length(config, model))
    encodings = {}
    for index in random.Random(0).sample(range(len(samples)), len(samples)):
        encodings[index] = _tokenize_sample(tokenizer, samples[index], length)
        if (limit := limit - len(encodings[index].input_ids)) <= 0:
            break
    rows = [encodings[index] for index in sorted(encodings)]
    chunks = batched(rows, _TEXTS_PER_BATCH if tokenizer.pad_token else 1, strict=False)
    return [tokenizer.pad([*c], padding=len(c) > 1, return_tensors="pt") for c in chunks]


def _tokenize_sample(tokenizer: Any, sample: Sample, max_length: int) -> Any:
    options = {"truncation": True, "max_length": max_length}
    if isinstance(sample, Chat) and tokenizer.chat_template:
        text = render_chat_strictly(tokenizer, sample).text
        return tokenizer(text, add_special_tokens=False, **options)
    sample = flatten_sample(sample)
    return tokenizer(*(sample if isinstance(sample, TextPair) else [sample]), **options)
