"""`InMemoryExecutor`: calibration of any `nn.Module`, whose structure is found by running it."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.calibration.config import CalibrationConfig
from menobit.calibration.fisher import select_block_size
from menobit.calibration.in_memory.activations import ActivationReader
from menobit.calibration.in_memory.batches import Batch, take_batches
from menobit.calibration.in_memory.gradients import compute_backward_events
from menobit.calibration.in_memory.parameters import ModuleWeights
from menobit.calibration.in_memory.quantization import InMemoryStage, LayerSink
from menobit.calibration.in_memory.scale_folding import find_scale_mappings
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.calibration.in_memory.target import ModuleTarget
from menobit.calibration.in_memory.transforms import select_transforms
from menobit.calibration.in_memory.tuning import InMemoryTuningModel
from menobit.calibration.interfaces import (
    BackwardEvent,
    BackwardStage,
    FoldScales,
    Formats,
    ForwardStage,
    QuantizationStage,
    TargetConstraints,
)
from menobit.calibration.records import AnalysisRecords
from menobit.calibration.vocabulary_matrices import VocabularyMatrices
from menobit.formats import InputTransform
from menobit.infra.memory_store import create_memory_workspace
from menobit.infra.process_group import ProcessGroup
from menobit.infra.progress import Progress
from menobit.infra.workspace import Workspace
from menobit.models.layer_group import LayerGroup

_logger = logging.getLogger(__name__)
_GRADIENT_BATCH_TOKENS = 1024
# All output Hessians are accumulated at once, so their blocks are sized for a larger model.
_ROW_COUNT_MULTIPLE = 2


@dataclass(kw_only=True)
class InMemoryExecutor:
    """Overwrites the model's weights with dequantized ones, and passes their codes to `sink`.

    The whole model is one stage, whose name is empty.
    """

    structure: ModuleStructure
    target: TargetConstraints
    config: CalibrationConfig
    progress: Progress
    seed: int
    sink: LayerSink = lambda groups, layers: None  # the analysis needs none
    special_ids: Collection[int] = ()
    workspace: Workspace = field(default_factory=create_memory_workspace)
    stage_names: Sequence[str] = ("",)
    # For each matrix whose channel scales were folded, the layer that absorbed them.
    folded_into: dict[str, str] = field(default_factory=dict)
    _is_differentiable: bool = True

    def __post_init__(self) -> None:
        self._model, self._batches = self.structure.model, self.structure.batches
        self.device, self.head = self.structure.device, self.structure.head
        self._weights = ModuleWeights(self._model, self.device)
        self._originals: dict[Tensor, Tensor] = {}

    def load_vocabulary(
        self, records: AnalysisRecords, formats: Formats, process_group: ProcessGroup
    ) -> VocabularyMatrices:
        read, embeddings = self._weights.__getitem__, self.structure.embeddings
        return VocabularyMatrices(records, read, read, embeddings, self.head, self.special_ids)

    def iterate_forward_stages(self) -> Iterator[ForwardStage]:
        batches = take_batches(self._batches, self.config.sensitivity_sequence_count)
        mappings = {} if self.config.method.transforms else self._scale_mappings
        advance = self.progress("Collecting Hessians", len(self.structure.groups))
        with (reader := ActivationReader(self.structure)).start(batches, has_reference=False):
            for group in self.structure.groups:
                inputs = ((group, rows) for rows in reader.iterate_analysis_rows(group))
                yield ForwardStage("", self._weights, mappings, [inputs])
                advance(1)

    def iterate_backward_stages(self, fold: FoldScales) -> Iterator[BackwardStage]:
        """Each matrix was tried before later scales reached its rows, so none is folded here."""
        structure = self.structure
        # A backward pass keeps every layer's activations, so batches of tokens are split for it.
        batches = [part for batch in self._batches for part in batch.split(_GRADIENT_BATCH_TOKENS)]
        batches = take_batches(batches, self.config.gradient_sequence_count)
        if not (batches and structure.matrices):
            return
        names = [name for name in structure.matrices if name != self.head]

        yield BackwardStage(
            name="",
            events=self._iterate_backward_events(batches),
            sequence_count=sum(batch.sample_count for batch in batches),
            token_count=sum(batch.token_count or batch.sample_count for batch in batches),
            row_norms={name: self._weights[name].norm(dim=1) for name in names},
            block_sizes=self._select_block_sizes(batches),
            expert_slices=structure.expert_slices,
        )

    def iterate_quantization_stages(
        self, formats: Formats, vocabulary: VocabularyMatrices, fold: FoldScales
    ) -> Iterator[QuantizationStage]:
        structure, method = self.structure, self.config.method
        self.folded_into, transforms = dict(fold("", self._weights)), dict[str, InputTransform]()
        has_gradients = method.uses_gptq and self.head and vocabulary.get_hessian(self.head)
        groups = structure.order_groups(is_head_lookup=bool(has_gradients))
        if method.transforms:
            assert isinstance(self.target, ModuleTarget)  # only the library has such methods
            mappings = self._scale_mappings if method.has_channel_scales else {}
            inner = [group for group in groups if self.target.has_transform(group.name)]
            arguments = formats, method, mappings, self.seed
            transforms, self.folded_into = select_transforms(structure, inner, *arguments)
        advance = self.progress("Quantizing", len(groups))
        stage = InMemoryStage(structure, self.sink, advance)
        stage.layer_groups, stage.input_transforms = groups, transforms
        with stage.start(self._batches, self.config.correct_upstream_error):
            yield stage
        self._originals = stage.originals

    def count_tuning_batches(self) -> int:
        """Tuning was developed on causal language models, and only they get it."""
        return len(self._samples) if self.structure.is_causal and self._is_differentiable else 0

    def create_tuning_model(
        self, formats: Formats, limit: int, workspace: Workspace
    ) -> InMemoryTuningModel:
        return InMemoryTuningModel(self._model, self._originals, self._samples[:limit])

    def set_vectors(self, vectors: Mapping[str, Tensor]) -> None:
        self._weights.update(vectors)

    def _iterate_backward_events(self, batches: list[Batch]) -> Iterator[BackwardEvent]:
        generator = torch.Generator().manual_seed(self.seed)
        advance = self.progress("Computing gradients", len(batches))
        for index, batch in enumerate(batches):
            try:
                events = compute_backward_events(self.structure, batch, generator)
            except Exception as error:  # Inference-only code can raise anything.
                _logger.warning("Calibration continues without gradients: %s", ascii(error)[:300])
                self._is_differentiable = False
                advance(len(batches) - index)
                return
            yield from events
            del events
            advance(1)

    def _select_block_sizes(self, batches: list[Batch]) -> dict[str, int]:
        """Return the block size of each output Hessian whose gradients a hook can see."""
        dense = [traced for group, traced in self.structure.groups.items() if not group.is_routed]
        pairs = [(m, traced) for traced in dense for m in traced.matrices if m.name != self.head]
        sample_count = sum(batch.sample_count for batch in batches)
        row_count, sizes = _ROW_COUNT_MULTIPLE * sum(m.shape[0] for m, _ in pairs), {}
        for matrix, traced in pairs:
            if matrix.attribute == "weight" and matrix.has_shared_inputs:
                traced_rows = traced.input_size / matrix.in_channels
                token_count = traced_rows * sample_count / traced.first_batch.sample_count
                is_writer = bool(traced.residual_source)
                sizes[matrix.name] = select_block_size(row_count, token_count, is_writer)
        return sizes

    @cached_property
    def _samples(self) -> list[Batch]:
        return [sample for batch in self._batches for sample in batch.split(1)]

    @cached_property
    def _scale_mappings(self) -> dict[LayerGroup, ScaleMapping]:
        return find_scale_mappings(self.structure) if self.target.settings.reparameterize else {}
