"""The typed records of a sensitivity analysis. Large ones stay in the store until they are read."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from menobit.algorithms.output_hessian import OutputHessianFactor
from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.infra.resume_store import ResumeStore
from menobit.infra.transfers import move_to_host


@dataclass(frozen=True)
class FormatTrial:
    """A matrix's squared output error by format name, per unit of a row's squared norm."""

    squared_row_norms: Tensor
    errors: dict[str, float]
    is_partial: bool = False  # whether `extrapolate_errors` must complete it


@dataclass(frozen=True)
class ChannelScales:
    scales: Tensor


@dataclass(frozen=True)
class LayerFisher:
    row_costs: Tensor  # [rows]: the mean squared gradient; an output error e costs this × e² / 2
    sink_costs: Tensor  # [2]: the cost of a relative error at a first token, and at any other


@dataclass(frozen=True)
class HeadInputs:
    hessian: Tensor
    token_count: int


@dataclass(frozen=True)
class HeadFisher:
    row_costs: Tensor
    token_probabilities: Tensor | None  # [vocabulary]: each token's mean predicted probability


@dataclass(frozen=True)
class EmbeddingFisher:
    hessian: Tensor  # the mean of g·gᵀ, for the gradient g at a looked-up row
    token_count: int
    token_probabilities: Tensor  # [rows]: how often each row is looked up


@dataclass(frozen=True)
class RecordTable[T]:
    """Records of one dataclass by matrix name. Those of one stage are stored together."""

    store: ResumeStore
    title: str
    record_type: type[T]

    def update_stage(self, stage: str, records: Mapping[str, T]) -> None:
        """Their tensors will be read back on the host."""
        stored = self.store[key] if (key := f"{self.title} {stage}") in self.store else {}
        stored.update(move_to_host({name: vars(record) for name, record in records.items()}))
        self.store[key] = stored

    def read_stage(self, stage: str) -> dict[str, T]:
        stored = self.store[key] if (key := f"{self.title} {stage}") in self.store else {}
        return {name: self.record_type(**fields) for name, fields in stored.items()}

    def __setitem__(self, name: str, record: T) -> None:
        """Store a large record by itself. Its tensors keep their devices."""
        self.store[f"{self.title} {name}"] = {name: vars(record)}

    def get(self, name: str | None) -> T | None:
        return self.read_stage(name).get(name) if name else None


class AnalysisRecords:
    def __init__(self, store: ResumeStore) -> None:
        # By stage. A fold is filed under the first matrix that it scales.
        self.trials = RecordTable(store, "trials", FormatTrial)
        self.scale_mappings = RecordTable(store, "scale mappings", ScaleMapping)
        self.folded_scales = RecordTable(store, "folded scales", ChannelScales)
        self.input_scales = RecordTable(store, "input scales", ChannelScales)
        self.layer_fisher = RecordTable(store, "layer fisher", LayerFisher)
        # By matrix.
        self.output_factors = RecordTable(store, "output factor", OutputHessianFactor)
        self.head_inputs = RecordTable(store, "head inputs", HeadInputs)
        self.head_fisher = RecordTable(store, "head fisher", HeadFisher)
        self.embedding_fisher = RecordTable(store, "embedding fisher", EmbeddingFisher)
