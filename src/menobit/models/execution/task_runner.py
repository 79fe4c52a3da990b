"""Encoding samples for a model that is not a causal language model, and reading its outputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoFeatureExtractor, AutoImageProcessor

from menobit.errors import MenobitError
from menobit.models.loading.error_translation import translate_errors
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.task_detection import (
    MASKED_LM,
    QUESTION_ANSWERING,
    SEQUENCE_CLASSIFICATION,
    TaskKind,
)
lazy from menobit.models.execution.sentence_runner import SentenceRunner

type Features = dict[str, Any]  # keyword arguments; each tensor has a row for each sample

MAX_SAMPLE_TOKENS = 512
RANKED_SAMPLE_COUNT = 8  # consecutive held-out samples whose scores are ranked together
# The positions that a backbone processes: ViT's patches, and Whisper's frames, approximately.
_IMAGE_TOKENS, _AUDIO_TOKENS = 256, 1500
_BATCH_TOKENS = 1024
_CROSS_ENCODER_SETTINGS = ("sbert_ce_default_activation_function", "sentence_transformers")
_MASKED_POSITIONS = slice(1, None, 7)  # about BERT's 15%
_MAX_TRANSCRIPT_TOKENS, _MAX_TARGET_TOKENS = 96, 32


class Modality(StrEnum):
    TEXT = "text"
    IMAGES = "images"
    AUDIO = "audio"


_MODALITIES = {
    "input_ids": Modality.TEXT,
    "pixel_values": Modality.IMAGES,
    "input_features": Modality.AUDIO,
    "input_values": Modality.AUDIO,
}


class ClassLogits(NamedTuple):
    logits: Tensor  # [samples, ..., classes]


def create_task_runner(source: PretrainedModelReader) -> TaskRunner:
    modules = source.sentence_modules
    return SentenceRunner(source, modules) if modules else TaskRunner(source)


class TaskRunner:
    """Samples are never padded. A batch has samples of one length."""

    def __init__(self, source: PretrainedModelReader) -> None:
        self.source, self.kind = source, source.task.kind
        self.later_modules: Any = torch.nn.Sequential()  # such as pooling, outside the model
        # CLIP and its successors embed an image and a text together.
        self.is_contrastive = "vision_config" in vars(source.config) and bool(source.embedding)
        self.is_contrastive &= self.kind == TaskKind.EMBEDDING and not source.sentence_modules
        modality = (
            Modality.IMAGES if self.is_contrastive else _MODALITIES.get(source.main_input_name)
        )
        if modality is None:
            raise MenobitError(
                f"{source.name} takes {source.main_input_name}, and only text, images and audio "
                "can be read. Load it yourself, and pass it and some batches to menobit.quantize."
            )
        self.modality = modality

    @property
    def takes_chats(self) -> bool:
        """A reward model scores a conversation, and a reranker a pair of texts."""
        is_classifier = self.source.task.auto_class_name == SEQUENCE_CLASSIFICATION.auto_class_name
        return is_classifier and bool(self.source.tokenizer.chat_template)

    @property
    def needs_pairs(self) -> bool:
        """Whether the model is known to take two texts, as for reranking or entailment."""
        config, modules = self.source.config, self.source.sentence_modules
        labels = map(str, config.id2label.values())
        return (
            self.source.task == QUESTION_ANSWERING
            or any("entail" in label.lower() for label in labels)
            or bool(modules and modules.model_type == "CrossEncoder")
            or any(name in vars(config) for name in _CROSS_ENCODER_SETTINGS)
        )

    @property
    def takes_pairs(self) -> bool:
        """Most scorers do, but not those that `Trainer` has marked as regression."""
        is_scorer = self.kind == TaskKind.SCORING
        is_regressor = self.source.config.problem_type == "regression" and not self.takes_chats
        return self.needs_pairs or (is_scorer and not is_regressor)

    @property
    def min_scored_count(self) -> int:
        """The fewest samples that a loss can be measured on. A ranking needs several."""
        return 3 if self.kind in (TaskKind.EMBEDDING, TaskKind.SCORING) else 1

    @property
    def sampling_rate(self) -> int:
        return int(self._processor.sampling_rate)

    def encode_text(self, *texts: str, is_chat: bool = False) -> Features:
        """Encode a text or a pair. A rendered chat already has its special tokens."""
        tokenizer = self.source.tokenizer
        options = {"truncation": True, "max_length": self._max_length, "return_tensors": "pt"}
        features = dict(tokenizer(*texts, add_special_tokens=not is_chat, **options))
        if self.source.task == MASKED_LM:
            features["input_ids"][:, _MASKED_POSITIONS] = tokenizer.mask_token_id
        return features

    def encode_image(self, image: Any, caption: str) -> Features:
        """Only a contrastive model takes the `caption`, which need not describe the image."""
        features = dict(self._processor(images=image, return_tensors="pt"))
        if self.is_contrastive:  # SigLIP pools its last position, and was trained with padding
            options = {"truncation": True, "max_length": self._max_length, "return_tensors": "pt"}
            features |= self.source.tokenizer(caption, padding="max_length", **options)
        return features

    def encode_audio(self, waveform: np.ndarray) -> Features:
        options = {"sampling_rate": self.sampling_rate, "return_tensors": "pt"}
        return dict(self._processor(waveform, **options))

    def count_tokens(self, sample: Features) -> int:
        if self.modality == Modality.TEXT:
            return int(sample["input_ids"].numel())
        return _IMAGE_TOKENS if self.modality == Modality.IMAGES else _AUDIO_TOKENS

    def iterate_batches(
        self, samples: Sequence[Features], device: torch.device
    ) -> Iterator[tuple[tuple[int, ...], Features]]:
        """Yield the indices of some samples, and their concatenated features."""
        groups = defaultdict[object, list[int]](list)
        for index, sample in enumerate(samples):
            shapes = ((k, v.shape if torch.is_tensor(v) else repr(v)) for k, v in sample.items())
            groups[*shapes].append(index)
        # Without a padding token, a classifier on a decoder refuses more than one sample.
        is_unbatched = getattr(self.source.config, "pad_token_id", 0) is None
        is_unbatched &= self.source.architecture.endswith("ForSequenceClassification")
        for group in groups.values():
            first = samples[group[0]]
            size = 1 if is_unbatched else max(1, _BATCH_TOKENS // self.count_tokens(first))
            for indices in batched(group, size, strict=False):
                tensors = {
                    key: torch.cat([samples[index][key] for index in indices]).to(device)
                    for key, value in first.items()
                    if torch.is_tensor(value)
                }
                yield indices, first | tensors

    def add_decoder_inputs(self, model: Any, samples: Sequence[Features]) -> list[Features]:
        """Give an encoder-decoder's samples the tokens that `model` generates for them."""
        completed = [*samples]
        if not (self.source.config.is_encoder_decoder and self.kind == TaskKind.TOKEN_PREDICTION):
            return completed
        model.generation_config = config = self.source.generation_config
        stop_ids = torch.tensor(config.eos_token_id if config.eos_token_id is not None else [])
        limit = _MAX_TRANSCRIPT_TOKENS if self.modality == Modality.AUDIO else _MAX_TARGET_TOKENS
        options = {"num_beams": 1, "do_sample": False, "return_dict_in_generate": True}
        limit = min(limit, self.source.context_length // 2)
        for indices, features in self.iterate_batches(samples, model.device):
            sequences = model.generate(**features, max_new_tokens=limit, **options).sequences.cpu()
            for index, ids in zip(indices, sequences, strict=True):
                stops = torch.isin(ids[1:], stop_ids).nonzero()  # BART also starts with one
                length = int(stops[0]) + 1 if len(stops) else len(ids) - 1
                completed[index] = samples[index] | {"decoder_input_ids": ids[None, :length]}
        return completed

    def run_model(self, model: Any, **features: Any) -> ClassLogits | Tensor:
        """Return logits, scores `[samples, count]` or embeddings `[samples, ..., width]`."""
        output = model(**features)
        if self.is_contrastive:
            return torch.stack([output.image_embeds, output.text_embeds], 1)
        if self.kind == TaskKind.EMBEDDING:
            return _join_features(output)
        if self.source.task == QUESTION_ANSWERING:
            return ClassLogits(torch.stack([output.start_logits, output.end_logits], 1))
        if self.source.task == MASKED_LM:
            return ClassLogits(output.logits[:, _MASKED_POSITIONS])
        return self._interpret_logits(output.logits)

    def _interpret_logits(self, logits: Tensor) -> ClassLogits | Tensor:
        if self.kind == TaskKind.SCORING:
            return logits.reshape(len(logits), -1)
        if self.source.config.problem_type == "multi_label_classification" or logits.shape[-1] == 1:
            return ClassLogits(torch.stack([torch.zeros_like(logits), logits], -1))
        return ClassLogits(logits)

    @property
    def _max_length(self) -> int:
        limits = self.source.tokenizer.model_max_length, self.source.context_length
        return int(min(MAX_SAMPLE_TOKENS, *limits))

    @cached_property
    def _processor(self) -> Any:
        auto_class = (
            AutoImageProcessor if self.modality == Modality.IMAGES else AutoFeatureExtractor
        )
        with translate_errors("preprocessor_config.json", self.source.name):
            return auto_class.from_pretrained(
                self.source.processor_directory, trust_remote_code=False
            )


def _join_features(output: Any) -> Tensor:
    """It is unknown which output will be used, so every position counts, and a pooler as much."""
    states: Tensor = output.last_hidden_state
    states = functional.normalize(states.flatten(2).mT if states.ndim == 4 else states, dim=-1)
    pooled = output.get("pooler_output")
    # A pooler that was not saved gives zeros.
    if pooled is None or pooled[0].numel() != states.shape[-1] or not pooled.any():
        return states
    return torch.cat(
        [states, functional.normalize(pooled.flatten(1))[:, None].expand_as(states)], 1
    )
