"""The formats, sizes and input quantization of a module's packed layers."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.method import MethodConfig
from menobit.formats import Format, parse_format
from menobit.formats.tiers import get_layout_class
from menobit.nn.matrices import WeightMatrix
from menobit.targets.pytorch.formats import list_packed_formats
from menobit.targets.settings import Settings

_WIDE_RANGE_FORMAT = parse_format("int8-row-f32")  # its float32 scales hold any weights


@dataclass(kw_only=True)
class ModuleTarget:
    """The `TargetConstraints` of `menobit.quantize`."""

    supports_tiers: ClassVar[bool] = True
    layers: dict[str, WeightMatrix]  # those to quantize
    outer_names: set[str]  # embeddings and the LM head, which keep plain float inputs
    method: MethodConfig
    activations: ActivationQuantizer | None
    smooths_inputs: bool  # whether the engine selects smoothing scales for quantized activations
    settings: Settings
    fixed_bytes: int
    dtypes: dict[str, torch.dtype]  # of every parameter
    fused_groups: list[tuple[str, ...]] = field(default_factory=list)
    allocates_one_format: bool = False
    frozen: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.matrices = {name: matrix.shape for name, matrix in self.layers.items()}

    def list_formats(self, name: str) -> list[Format]:
        matrix, method, is_outer = self.layers[name], self.method, name in self.outer_names
        # A trellis is a search with its own transform, and has kernels only for linear layers.
        is_searched = method.rounding != "nearest" and not (method.clip or method.transforms)
        has_kernel = matrix.kind != "convolution" and (is_outer or not self.activations)
        formats = [*list_packed_formats(is_searched and has_kernel, is_outer), _WIDE_RANGE_FORMAT]
        return [f for f in formats if not method.get_incompatibility(f, matrix.shape)]

    def get_tensor_bytes(self, name: str, format: Format) -> int:
        """Return an upper bound: channel scales that are folded away take no bytes."""
        matrix, quantizer = self.layers[name], self.get_input_quantization(name, format)
        has_transform = self.has_transform(name)
        return get_layout_class(format)(
            format,
            matrix.orient_weight(matrix.parameter).shape,
            (has_transform and self.method.has_channel_scales)
            or self.has_input_scales(name, format),
            has_transform and "hadamard" in self.method.transforms,
            bool(quantizer and quantizer.is_static),
        ).nbytes

    def get_dtype(self, name: str) -> torch.dtype:
        return self.dtypes[name]

    def get_input_quantization(self, name: str, format: Format) -> ActivationQuantizer | None:
        is_reachable = name not in self.outer_names and not self.layers[name].is_unhookable
        return self.activations if is_reachable else None

    def has_input_scales(self, name: str, format: Format) -> bool:
        is_plain = self.layers[name].kind == "linear" and not format.has_own_rotation
        is_quantized = bool(format.codebook and self.get_input_quantization(name, format))
        return self.smooths_inputs and is_plain and is_quantized

    def has_transform(self, name: str) -> bool:
        """Return whether the method's transforms, if it has any, apply to a matrix."""
        return self.layers[name].has_shared_inputs and name not in self.outer_names
