"""What the engine needs from a target and an executor, and the records that they exchange.

Names are full parameter names. A stage's weights are float32 on the executor's device, and a matrix
is `[rows, columns]` with a row for each output, however its layer stores it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.algorithms.statistics import ActivationBatch
from menobit.calibration.config import CalibrationConfig
from menobit.calibration.records import AnalysisRecords
from menobit.calibration.vocabulary_matrices import VocabularyMatrices
from menobit.formats import Format, InputTransform, QuantizedMatrix
from menobit.infra.process_group import ProcessGroup
from menobit.infra.progress import Progress
from menobit.infra.workspace import Workspace
from menobit.models.layer_group import LayerGroup
from menobit.nn.experts import ExpertSlice
from menobit.targets.settings import Settings

type Weights = MutableMapping[str, Tensor]
type Losses = dict[str, dict[Format, float]]  # the estimated KL of each matrix in each format
type Formats = Mapping[str, Format]
type CandidateFormats = Mapping[str, Sequence[Format]]
# Folds a stage's selected channel scales into its weights. Returns where each matrix's went.
type FoldScales = Callable[[str, Weights], Mapping[str, str]]
type GroupInputs = Iterator[tuple[LayerGroup, Tensor]]  # batches of weighted `[tokens, columns]`


class TargetConstraints(Protocol):
    """The members of `targets.base.Target` that do not concern files. See there for their docs."""

    supports_tiers: ClassVar[bool]
    settings: Settings
    matrices: dict[str, tuple[int, int]]
    fused_groups: list[tuple[str, ...]]
    allocates_one_format: bool
    frozen: frozenset[str]
    fixed_bytes: int
    activations: ActivationQuantizer | None

    def list_formats(self, name: str) -> list[Format]: ...
    def get_tensor_bytes(self, name: str, format: Format) -> int: ...
    def get_dtype(self, name: str) -> torch.dtype: ...
    def get_input_quantization(self, name: str, format: Format) -> ActivationQuantizer | None: ...
    def has_input_scales(self, name: str, format: Format) -> bool: ...


class ForwardStage(NamedTuple):
    """Part of the float model, and the inputs of its layer groups."""

    name: str
    weights: Weights
    scale_mappings: Mapping[LayerGroup, ScaleMapping]
    inputs: Iterable[GroupInputs]  # the Hessians of one `GroupInputs` are in memory together


class OutputGradient(NamedTuple):
    """One batch of the loss's gradient at a matrix's outputs."""

    name: str
    gradient: Tensor  # [sequences, tokens, rows]
    inputs: Tensor | None = None  # [sequences, tokens, columns]
    has_attention_sink: bool = False  # whether each sequence's first token is one


class LookupGradient(NamedTuple):
    """One batch of the loss's gradient at the rows that an embedding looked up."""

    name: str
    gradient: Tensor  # [tokens, columns]
    ids: Tensor  # [tokens]


class Logits(NamedTuple):
    values: Tensor  # [tokens, vocabulary]


type BackwardEvent = OutputGradient | LookupGradient | Logits


class BackwardStage(NamedTuple):
    """Part of the float model, and the gradients that flow through it."""

    name: str
    events: Iterable[BackwardEvent]
    sequence_count: int  # this and `token_count` are sums over all processes
    token_count: int
    row_norms: Mapping[str, Tensor] = {}  # of each matrix but the LM head
    block_sizes: Mapping[str, int] = {}  # of each matrix's output Hessian; 0 for none
    expert_slices: Mapping[str, ExpertSlice] = {}


class QuantizedLayer(NamedTuple):
    matrix: QuantizedMatrix  # of the transformed weight
    transform: InputTransform
    method: str  # as applied: a matrix that no token reached gets "search" in place of GPTQ
    damping: float | None
    input_quantizer: ActivationQuantizer | None = None
    input_range: Tensor | None = None  # [minimum, maximum], if the runtime needs a fixed scale


class QuantizationStage(Protocol):
    """Part of a model whose earlier parts are quantized. Its groups are in execution order."""

    name: str
    layer_groups: Sequence[LayerGroup]
    input_transforms: Mapping[str, InputTransform]  # any that the user asked for

    def pop_weight(self, name: str) -> Tensor:
        """Return a float matrix, once. The stage may then drop its own reference."""

    def iterate_inputs(self, group: LayerGroup) -> Iterator[Tensor]:
        """Yield `[tokens, columns]` of all that a static activation range must cover."""

    def quantize_inputs(
        self, names: list[str], quantizer: ActivationQuantizer, transform: InputTransform
    ) -> None:
        """Make these matrices of the quantized model read quantized inputs from now on."""

    def iterate_activations(
        self, group: LayerGroup, sink_weight: float
    ) -> Iterator[ActivationBatch]:
        """Yield the group's inputs and, if the config corrects it, their upstream error."""

    def set_layers(
        self, groups: list[LayerGroup], layers: dict[str, QuantizedLayer]
    ) -> dict[str, Tensor]:
        """Keep the groups' results, make later groups see them, and return them dequantized."""


class TuningModel(Protocol):
    """The quantized model beside the original. `read` gives each vector's current values."""

    batch_count: int
    vectors: Mapping[str, Tensor]  # the norms and biases that may change

    def compute_kl(self, batch: int, read: Callable[[str], Tensor]) -> tuple[float, int]:
        """Return the KL summed over the batch's tokens, and the token count."""

    def iterate_gradients(
        self, batch: int, read: Callable[[str], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield that sum's gradient for each vector."""


class Executor(Protocol):
    """Runs a model on calibration data. A resumed run's iterators skip the finished stages."""

    @property
    def target(self) -> TargetConstraints: ...
    @property
    def config(self) -> CalibrationConfig: ...
    @property
    def workspace(self) -> Workspace: ...
    @property
    def progress(self) -> Progress: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def stage_names(self) -> Sequence[str]: ...
    @property
    def head(self) -> str | None: ...

    def load_vocabulary(
        self, records: AnalysisRecords, formats: Formats, process_group: ProcessGroup
    ) -> VocabularyMatrices:
        """Return the embeddings and the LM head as they are to be quantized."""

    def iterate_forward_stages(self) -> Iterator[ForwardStage]: ...
    def iterate_backward_stages(self, fold: FoldScales) -> Iterator[BackwardStage]: ...
    def iterate_quantization_stages(
        self, formats: Formats, vocabulary: VocabularyMatrices, fold: FoldScales
    ) -> Iterator[QuantizationStage]: ...

    def count_tuning_batches(self) -> int: ...
    def create_tuning_model(
        self, formats: Formats, limit: int, workspace: Workspace
    ) -> TuningModel: ...
    def set_vectors(self, vectors: Mapping[str, Tensor]) -> None: ...
