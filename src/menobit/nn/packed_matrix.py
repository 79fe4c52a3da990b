"""Packed matrices, their configuration, and the plain-torch reference for the matmul kernels."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from menobit.algorithms.activations import ActivationQuantizer
from menobit.errors import MenobitError
from menobit.formats import InputTransform, QuantizedMatrix, QuantizedTensor
from menobit.formats.layout import BAND_ROWS, CHUNK_COLUMNS, Layout, allocate_aligned
from menobit.formats.tiers import TieredMatrix, TieredTensor, get_layout_class, parse_tiered_format

ARITHMETICS = ("int8", "float", "exact")


def parse_arithmetic(name: str) -> str:
    if (arithmetic := str(name).strip().lower()) in ARITHMETICS:
        return arithmetic
    raise MenobitError(f"There is no arithmetic {name!r}. Choose from: {', '.join(ARITHMETICS)}.")


@dataclass(frozen=True)
class PackingConfig:
    """A matrix's byte layout, the format of its input activations, and the matmul arithmetic."""

    layout: Layout
    activations: str | None = None
    arithmetic: str = "int8"
    # The config as JSON: custom operators accept no objects, and caches need a fast hash.
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:  # torch.compile cannot trace a cached property
        object.__setattr__(self, "key", json.dumps(self.to_dict()))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON representation, omitting values that are False or None."""
        layout = self.layout
        record = {
            "format": layout.format.name,
            "shape": list(layout.shape),
            "channel_scales": layout.has_channel_scales,
            "rotation": layout.has_signs,
            "activations": self.activations,
            "arithmetic": self.arithmetic,
            # Never stored: only a `weight_only` config has an input range that it does not use.
            "unused_range": layout.has_input_range and not self.activations,
        }
        return {key: value for key, value in record.items() if value}

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> PackingConfig:
        activations = record.get("activations")
        format, shape = parse_tiered_format(record["format"]), tuple(record["shape"])
        has_scales, has_signs = record.get("channel_scales", False), record.get("rotation", False)
        quantizer = ActivationQuantizer.from_name(activations) if activations else None
        has_range = quantizer.is_static if quantizer else "unused_range" in record
        layout = get_layout_class(format)(format, shape, has_scales, has_signs, has_range)
        return cls(layout, activations, parse_arithmetic(record["arithmetic"]))

    @cached_property
    def weight_only(self) -> PackingConfig:
        """The config for inputs that are already quantized, or that must not be quantized."""
        return self if self.activations is None else self.with_float_inputs

    @cached_property
    def with_float_inputs(self) -> PackingConfig:
        """The config that quantizes no inputs, not even for int8 arithmetic."""
        arithmetic = "exact" if self.arithmetic == "exact" else "float"
        return replace(self, activations=None, arithmetic=arithmetic)

    @cached_property
    def activation_config(self) -> ActivationQuantizer | None:
        return ActivationQuantizer.from_name(self.activations) if self.activations else None

    def read_activation_config(self, data: Tensor) -> ActivationQuantizer | None:
        """Return `activation_config` with the static input range that `data` holds, if any."""
        quantizer, bounds = self.activation_config, self.layout.read_section(data, "input_range")
        if quantizer is None or bounds is None:
            return quantizer
        return replace(quantizer, bounds=(bounds[0].view(1, 1), bounds[1].view(1, 1)))

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_packing, (self.key,)


@cache
def parse_packing(key: str) -> PackingConfig:
    return PackingConfig.from_dict(json.loads(key))


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    packing: PackingConfig
    data: Tensor  # uint8, in `packing.layout`

    @classmethod
    def pack(
        cls,
        matrix: QuantizedMatrix,
        shape: tuple[int, ...] | None = None,
        transform: InputTransform = InputTransform(),  # noqa: B008 (it is frozen)
        activations: ActivationQuantizer | None = None,
        arithmetic: str = "int8",
    ) -> PackedMatrix:
        bounds = activations and activations.bounds
        flags = (section is not None for section in (transform.scales, transform.signs, bounds))
        format, shape = matrix.format, tuple(shape or matrix.codes.shape)
        layout = get_layout_class(format)(format, shape, *flags)
        data = layout.pack(matrix, transform, torch.cat(bounds) if bounds else None)
        packing = PackingConfig(layout, activations.name if activations else None, arithmetic)
        return cls(packing, data)

    @classmethod
    def concatenate(cls, parts: Iterable[PackedMatrix], row_count: int) -> PackedMatrix:
        """Join matrices whose rows share no scale or transform, holding one part at a time.

        Every part but the last must have a multiple of `BAND_ROWS` rows.
        """
        first, first_row = next(parts := iter(parts)), 0
        layout = replace(first.packing.layout, shape=(row_count, *first.packing.layout.shape[1:]))
        data = allocate_aligned(layout.nbytes).zero_()
        for part in chain([first], parts):
            part_layout = part.packing.layout
            for name, section in part_layout.sections.items():
                width = layout.chunk_count * CHUNK_COLUMNS if name == "codes" else section.shape[1]
                size = part_layout.band_count * BAND_ROWS * width * section.bits // 8
                start = layout.sections[name].start + first_row * width * section.bits // 8
                data[start : start + size] = part.data[section.start : section.start + size]
            first_row += part_layout.rows
        return cls(replace(first.packing, layout=layout), data)

    def to_quantized_tensor(self) -> QuantizedTensor:
        layout, data = self.packing.layout, self.data.cpu()
        matrix, transform = layout.read_matrix(data), layout.read_transform(data)
        shape = torch.Size(layout.shape)
        if not isinstance(matrix, TieredMatrix):
            return QuantizedTensor.pack(matrix, shape, 1, transform)
        tiers = tuple(QuantizedTensor.pack(t, t.codes.shape, 1, transform) for t in matrix.tiers)
        return TieredTensor(shape, 1, matrix.codes, transform, replace(matrix, tiers=()), tiers)


def prepare_inputs(packing: PackingConfig, data: Tensor, inputs: Tensor) -> Tensor:
    """Transform and fake-quantize `[tokens, columns]` inputs as `packing` specifies, in float32."""
    values = packing.layout.read_transform(data).transform_inputs(inputs.float())
    quantizer = packing.read_activation_config(data)
    return quantizer.fake_quantize(values) if quantizer else values


def prepare_kernel_inputs(packing: PackingConfig, data: Tensor, inputs: Tensor) -> Tensor:
    """Apply `prepare_inputs` and then the format's own rotation, since kernels multiply codes."""
    layout, values = packing.layout, prepare_inputs(packing, data, inputs)
    if layout.format.has_own_rotation:
        return layout.read_code_transform(data).transform_inputs(values)
    return values


def multiply_reference(
    packing: PackingConfig, data: Tensor, inputs: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Dequantize the matrix and return `inputs @ weight.T + bias`, on any device."""
    with torch.autocast(inputs.device.type, enabled=False):
        weight = packing.layout.read_matrix(data).dequantize()
        outputs = prepare_inputs(packing, data, inputs) @ weight.T
    return outputs if bias is None else outputs + bias
