"""The interface between the pipeline and a runtime.

To add a runtime, subclass `Target` in a new subpackage and add an entry to `runtimes.py`. If its
output is a directory of safetensors, subclass `model_directory.DirectoryTarget` instead.
"""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from menobit.algorithms.activations import ActivationQuantizer
from menobit.errors import MenobitError
from menobit.formats import Format, QuantizedMatrix
from menobit.formats.format import Shape
from menobit.inspection.summary import Inspection
from menobit.models.execution.stored_model import StoredModel
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.head_structure import probe_head_structure
from menobit.targets.settings import LayoutOptions, Settings

type TargetFactory = Callable[[PretrainedModelReader, Settings | None], Target]


class Output(NamedTuple):
    """What the command that runs an output depends on."""

    path: Path
    formats: Collection[Format]
    projector: Path | None = None

    def quote_path(self) -> str:
        """Return `path` as a shell word that no program parses as a flag."""
        return shlex.quote(f"./{self.path}" if str(self.path).startswith("-") else str(self.path))


class Writer(Protocol):
    # Calibrated [minimum, maximum] pairs for static scales. The caller sets a matrix's input range
    # under its name before it writes the matrix, and "BLOCK.keys" and "BLOCK.values" at any time.
    ranges: dict[str, Tensor]

    def write(self, name: str, value: QuantizedMatrix | Tensor) -> None:
        """Store one of `Target.matrices` exactly as quantized, or another parameter as floats.

        Several threads may call this at once.
        """


class Projector(Protocol):
    nbytes: int

    def write_file(self, path: Path) -> None: ...


class Target(ABC):
    """One model's representation in one runtime.

    The constructor reads no weights. It raises `MenobitError` if the runtime would fail on the
    model or compute it incorrectly, and it sets `family`, `matrices` and `fixed_bytes`. The
    pipeline then picks a format for each matrix, passes every parameter to `open_writer`, and
    verifies and scores the result of `open_output`.

    Names and values follow `source.read_tensor`, where a matrix is `[outputs, inputs]`. The target
    converts them to and from the runtime's conventions.
    """

    runtime: ClassVar[str]  # the registry key, which `--for` takes
    accepted_settings: ClassVar[tuple[str, ...]] = ()  # other `Settings` must keep their defaults
    accepts_template: ClassVar[bool] = False
    supports_tiers: ClassVar[bool] = False  # whether the embedding and head take a `TieredFormat`
    writes_directory: ClassVar[bool] = True  # False if the output is one file
    file_suffix: ClassVar[str] = ""  # the suffix of that file
    # Whether the default effort calibrates briefly, since the runtime's own quantizer is fast.
    has_brief_calibration: ClassVar[bool] = False
    hub_library: ClassVar[str] = ""  # the model card's `library_name`, if it is not transformers

    family: str  # the architecture's name, for display
    matrices: dict[str, Shape]  # the quantizable parameters, including the embedding and head
    fixed_bytes: int  # the output's size is exactly this plus `get_tensor_bytes` of each matrix
    dtype = torch.float32  # the default dtype of the parameters that are not in `matrices`
    frozen: frozenset[str] = frozenset()  # parameters that scale folding and tuning must not change
    # Parameters that the writer transforms or rounds, so that they reload only approximately.
    approximated: frozenset[str] = frozenset()
    projector: Projector | None = None  # a second file, for a multimodal model's other inputs
    mtp_keys: frozenset[str] = frozenset()  # multi-token prediction tensors that are copied
    allocates_one_format = False  # whether a budget or --format keeps to one quantized format
    kv_cache_itemsize = 2  # bytes per KV cache element, unless `settings.kv_cache` is set
    evicts_outside_window = True  # whether a sliding-window layer's KV cache can stop growing
    activations: ActivationQuantizer | None = None  # the parsed `settings.activations`

    def __init__(self, source: PretrainedModelReader, settings: Settings | None = None) -> None:
        self.source, self.settings = source, settings or Settings()
        self.notes: list[str] = []  # messages for the user about what the output cannot represent
        self.fused_groups: list[tuple[str, ...]] = []  # each shares a format and a tensor scale
        self.parameter_count = source.parameter_count  # includes any copied tensors
        self._planned_head = source.head
        accepted = (*self.accepted_settings, "reparameterize")
        for field in fields(Settings):
            if field.name not in accepted and getattr(self.settings, field.name) != field.default:
                flag = field.name.replace("_", "-")
                raise MenobitError(f"--{flag} does not apply to a model for {self.runtime}.")
        if self.settings.kv_cache and not source.task.is_generation:
            raise MenobitError("--kv-cache applies only to a causal language model.")

    @classmethod
    def bind_layout(cls, options: LayoutOptions) -> tuple[TargetFactory, list[Path]]:
        """Return a constructor that follows `options`, and the files that it will read."""
        if options.template or options.llama_cpp:
            flag = "--template" if options.template else "--llama-cpp"
            raise MenobitError(f"{flag} does not apply to a model for {cls.runtime}.")
        return cls, []

    @classmethod
    def match_candidate(
        cls, source: PretrainedModelReader, candidate: Inspection, options: LayoutOptions
    ) -> StoredModel | None:
        """Return the model for `menobit compare`, or None if `candidate` is for another runtime.

        Read only headers and the tokenizer. Raise `MismatchError` if they differ from those of
        `source`.
        """
        return None

    @property
    def projector_bytes(self) -> int:
        return self.projector.nbytes if self.projector else 0

    @property
    def can_rotate_residual(self) -> bool:
        """Other modalities and multi-token prediction rely on the residual stream's basis."""
        is_basis_fixed = self.source.multimodal or self.frozen or self.activations
        is_allowed = self.settings.reparameterize and self.source.task.is_generation
        is_allowed &= not is_basis_fixed
        return is_allowed and probe_head_structure(self.source).residual_mapping is not None

    @abstractmethod
    def parse_format(self, name: str) -> Format:
        """Parse a name from `--format` or `--set`. Raise `MenobitError` if the runtime lacks it."""

    @abstractmethod
    def get_embedding_format(self, block_format: Format) -> Format:
        """Return the format of the embedding and head when `--format` is `block_format`."""

    @abstractmethod
    def list_formats(self, name: str) -> list[Format]:
        """Return the compatible formats that a budget chooses from for `name`, smallest first."""

    def adapt_to_overrides(self, overrides: Sequence[tuple[str, str]]) -> Target:
        """Return this target, or one with an equivalent `source` if `--set` or a recipe needs it.

        `overrides` pairs name patterns with the names of formats.
        """
        return self

    def suggest_savings(self) -> list[str]:
        """Return a message on each option that would leave more of a budget for the blocks."""
        return []

    def select_preset(self, name: str) -> int:
        """Return the size of the runtime's own quantizer's preset, and label the output with it."""
        raise MenobitError(
            f"{name} is a preset for llama.cpp. For {self.runtime}, give bytes or use --bits."
        )

    def record_provenance(self, provenance: Mapping[str, str]) -> None:  # noqa: B027
        """Store how the output is made, if it has no recipe inside. This changes `fixed_bytes`."""

    def is_omitted(self, name: str) -> bool:
        """Return whether the output lacks a parameter, which the model's task then never reads."""
        return False

    def get_dtype(self, name: str) -> torch.dtype:
        """Return the storage dtype of a parameter that is not in `matrices`."""
        return self.source.buffers.get(name, self.dtype)

    def get_incompatibility(self, name: str, format: Format) -> str | None:
        """Return why the matrix `name` cannot use `format`, as a clause for a message, or None."""
        if format.supports_width(columns := self.matrices[name][1]):
            return None
        return f"rows of {columns} weights are not whole blocks of {format.superblock_size}"

    def get_input_quantization(self, name: str, format: Format) -> ActivationQuantizer | None:
        """Return how the runtime quantizes the matrix's inputs, for calibration to simulate."""
        return None

    def has_input_scales(self, name: str, format: Format) -> bool:
        """Whether the matrix stores smoothing scales, by which the runtime divides its inputs."""
        return False

    def get_warnings(self, formats: Mapping[str, Format]) -> list[str]:
        """Return messages for the user about the speed or support of the chosen `formats`."""
        return []

    def list_requirements(self, formats: Iterable[tuple[str, Format]]) -> list[str]:
        """Return a sentence on each needed kernel that some installations lack.

        `formats` pairs matrix names with formats. A name repeats if it has several candidates.
        """
        return []

    @abstractmethod
    def get_tensor_bytes(self, name: str, format: Format) -> int:
        """Return the exact bytes that the matrix adds, including header entries and padding."""

    @abstractmethod
    def open_writer(
        self, path: Path, formats: Mapping[str, Format]
    ) -> AbstractContextManager[Writer]:
        """Call `check_inputs_unchanged`, then open the file or existing directory `path`.

        `formats` covers `matrices`. The writer receives each of `source.shapes` once, in any order.
        """

    @abstractmethod
    def open_output(self, path: Path) -> StoredModel:
        """Open the written output, preferably with the runtime's own decoder."""

    @abstractmethod
    def get_usage(self, output: Output) -> str:
        """Return one line of shell or Python that runs the output."""

    def list_instructions(self, output: Output) -> dict[str, list[str]]:
        """Return the lines that run the output, by a heading for the model card."""
        return {"To run it": [self.get_usage(output)]}

    def check_inputs_unchanged(self) -> None:
        """Raise `MenobitError` if the fetched weights contradict what the constructor assumed."""
        if self._planned_head != self.source.head:
            raise MenobitError(
                f"The config of {self.source.name} ties its head to its embedding, but their "
                "weights differ. They are now downloaded, so run the same command again."
            )
