"""`BlockwiseExecutor`: resumable passes over a model's decoder blocks, read from disk."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from menobit.calibration.blockwise.backward import BackwardPass
from menobit.calibration.blockwise.forward import ForwardPass
from menobit.calibration.blockwise.head_transform import reparameterize_head
from menobit.calibration.blockwise.quantization import iterate_quantization_stages
from menobit.calibration.blockwise.store import ParameterStore
from menobit.calibration.blockwise.tuning import BlockwiseTuningModel
from menobit.calibration.config import CalibrationConfig
from menobit.calibration.expert_batches import iterate_group_batches
from menobit.calibration.interfaces import (
    BackwardStage,
    FoldScales,
    Formats,
    ForwardStage,
    QuantizationStage,
)
from menobit.calibration.records import AnalysisRecords
from menobit.calibration.vocabulary_matrices import VocabularyMatrices
from menobit.data.batching import BATCH_TOKENS, TokenIds, shard_batches
from menobit.formats import FORMATS
from menobit.infra.precision import get_matmul_dtype
from menobit.infra.process_group import ProcessGroup
from menobit.infra.progress import Progress
from menobit.infra.workspace import Workspace
from menobit.models.execution.activation_stream import ActivationStream
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.execution.prefetch import PrefetchingReader
from menobit.models.tracing.residual_rotation import ResidualRotation
from menobit.targets.base import Target


@dataclass(frozen=True, kw_only=True)
class BlockwiseExecutor:
    """Its results go to a `ParameterStore` in the `workspace`."""

    target: Target
    config: CalibrationConfig
    workspace: Workspace
    progress: Progress
    device: torch.device
    sequences: list[TokenIds]
    seed: int
    rotation: ResidualRotation | None = None
    tuning_sequences: list[TokenIds] | None = None  # if they differ from `sequences`

    @property
    def stage_names(self) -> Sequence[str]:
        return self.target.source.blocks

    @property
    def head(self) -> str:
        return self.target.source.head

    def load_vocabulary(
        self, records: AnalysisRecords, formats: Formats, process_group: ProcessGroup
    ) -> VocabularyMatrices:
        source, read = self.target.source, self._create_model().read_weight
        embeddings, special_ids = [source.embedding], source.tokenizer.added_tokens_decoder
        vocabulary = VocabularyMatrices(records, read, read, embeddings, self.head, special_ids)
        # Before allocation, one format's head scales stand for every format's.
        head_format = formats.get(self.head, FORMATS["q5_k"])
        return reparameterize_head(vocabulary, self.target, head_format, process_group)

    def iterate_forward_stages(self) -> Iterator[ForwardStage]:
        gradient_batches, other_batches = self._create_analysis_batches()
        stream = self._create_stream(gradient_batches + other_batches)
        batch_groups = partial(iterate_group_batches, self)
        forward = ForwardPass(stream, self.workspace, bool(self.target.activations), batch_groups)
        return forward.iterate_stages(len(gradient_batches), self.progress)

    def iterate_backward_stages(self, fold: FoldScales) -> Iterator[BackwardStage]:
        batches, _ = self._create_analysis_batches()
        # A stream embeds the batches, which records each block's arguments.
        model = self._create_stream(batches, is_reversed=True).model
        backward = BackwardPass(model, batches, self.workspace)
        return backward.iterate_stages(fold, self.seed, self.progress)

    def iterate_quantization_stages(
        self, formats: Formats, vocabulary: VocabularyMatrices, fold: FoldScales
    ) -> Iterator[QuantizationStage]:
        batches, count = self._shard(self.sequences), 1 + self.config.correct_upstream_error
        streams = [self._create_stream(batches) for _ in range(count)]
        store = ParameterStore(self.workspace.resume_store, formats)
        arguments = self.target, store, vocabulary.read_weight, fold, self.progress
        return iterate_quantization_stages(streams, *arguments)

    def count_tuning_batches(self) -> int:
        return len(self.tuning_sequences or self.sequences)

    def create_tuning_model(
        self, formats: Formats, limit: int, workspace: Workspace
    ) -> BlockwiseTuningModel:
        batches = [torch.tensor([ids]) for ids in (self.tuning_sequences or self.sequences)[:limit]]
        store = ParameterStore(self.workspace.resume_store, formats)
        # The stored weights are already rotated, and a rotation does not change the logits.
        quantized, reference = (self._create_model(is_rotated=False) for _ in range(2))
        model = BlockwiseTuningModel(quantized, reference, store, batches, workspace)
        model.run_reference(self.progress)
        model.select_vectors(self.target.frozen)
        return model

    def set_vectors(self, vectors: Mapping[str, Tensor]) -> None:
        ParameterStore(self.workspace.resume_store, {}).save_tensors(vectors)

    def _create_analysis_batches(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the batches that are differentiated, and the others that give Hessians."""
        count = max(self.config.gradient_sequence_count, 2 * self.workspace.process_group.size)
        others = self.sequences[count : self.config.sensitivity_sequence_count]
        return self._shard(self.sequences[:count]), self._shard(others)

    def _shard(self, sequences: list[TokenIds]) -> list[Tensor]:
        batch_tokens = BATCH_TOKENS[self.device.type]
        return shard_batches(sequences, batch_tokens, self.workspace.process_group)

    def _create_stream(self, batches: list[Tensor], is_reversed: bool = False) -> ActivationStream:
        model = self._create_model(is_reversed=is_reversed)
        stream = ActivationStream(model, batches, self.workspace.offload_store)
        stream.embed_batches(stream.model.read_weight)
        return stream

    def _create_model(self, is_rotated: bool = True, is_reversed: bool = False) -> BlockwiseModel:
        model = BlockwiseModel(self.target.source, self.device, get_matmul_dtype(self.device))
        if self.device.type != "cpu":
            model.read_weight = PrefetchingReader(model, is_reversed)
        return self.rotation.apply_to(model) if self.rotation and is_rotated else model
