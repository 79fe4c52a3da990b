"""Quantizing one vector with float32 scales and ties away from zero, as hand calculations do."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from menobit.algorithms.method import Clip
from menobit.api.analysis import bill
from menobit.api.tensors import quantize_tensor
from menobit.errors import MenobitError
from menobit.formats import StorageBreakdown
from menobit.report.workbench.controls import ControlError, Controls, FormatSettings
from menobit.report.workbench.pasted.commas import COMMA_MODES
from menobit.report.workbench.pasted.reader import MAX_WEIGHT_COUNT, read_numbers
from menobit.report.workbench.presets import FORMULA_NOTE, PRESETS

CLIPS: dict[str, Clip] = {"none": None, "search": "search"}
CLIPS |= {f"{sigmas}σ": sigmas for sigmas in (4, 3, 2.5, 2, 1.5)}
MAX_INJECTED_COUNT = 8
_INJECTED_MAGNITUDE = 8  # relative to the largest weight
_FLOAT32_TOLERANCE = 1e-6  # a smaller relative error is reported as 0


@dataclass(frozen=True, eq=False)  # hashed by identity, so that it is a fast cache key
class Vector:
    values: Tensor
    description: str


def _parse_vector(controls: Controls) -> Vector:
    source = controls.get_choice("source", [*PRESETS, "pasted"])
    injected_count = controls.get_integer("planted", "The outlier count", 0, MAX_INJECTED_COUNT)
    if source == "pasted":
        comma_mode = controls.get_choice("commas", COMMA_MODES)
        return _create_pasted_vector(controls.get_text("numbers"), comma_mode, injected_count)
    length = controls.get_integer("count", "The length", 8, MAX_WEIGHT_COUNT)
    return _create_preset_vector(source, length, injected_count)


@lru_cache(8)
def _create_pasted_vector(text: str, comma_mode: str, injected_count: int) -> Vector:
    try:
        return _inject_outliers(*read_numbers(text, comma_mode), injected_count)
    except MenobitError as error:
        raise ControlError("numbers", str(error)) from None


@lru_cache(8)
def _create_preset_vector(name: str, length: int, injected_count: int) -> Vector:
    description = f"{PRESETS[name].formula}, {FORMULA_NOTE}."
    return _inject_outliers(PRESETS[name].create_values(length), description, injected_count)


def _inject_outliers(values: list[float], description: str, count: int) -> Vector:
    magnitude = _INJECTED_MAGNITUDE * (max(map(abs, values)) or 1)
    for step in range(count):
        index = (21 + 37 * step) % len(values)
        replaced, values[index] = values[index], magnitude * (-1) ** step
        description += f" Injected {values[index]:.4g} at {index}, in place of {replaced:.4g}."
    return Vector(torch.tensor(values, dtype=torch.float32), description)


class VectorConfig(NamedTuple):
    vector: Vector
    format: FormatSettings
    outlier_count: int  # the number of largest weights that stay in FP16
    clip: Clip
    is_rotated: bool

    @classmethod
    def from_controls(cls, controls: Controls) -> VectorConfig:
        vector, format = _parse_vector(controls), FormatSettings.from_controls(controls)
        length = len(vector.values)
        outlier_count = controls.get_integer("keep", "The number of FP16 outliers", 0, length - 1)
        format = format._replace(group_size=min(format.group_size, length))
        clip = CLIPS[controls.get_choice("clip", CLIPS)]
        return cls(vector, format, outlier_count, clip, bool(controls.get_text("rotate")))

    def replace_format(self, **changes: Any) -> VectorConfig:
        return self._replace(format=self.format._replace(**changes))

    @property
    def name(self) -> str:
        return self.format.name + f"-keep{self.outlier_count}" * bool(self.outlier_count)


class VectorMetrics(NamedTuple):
    group_size: int
    storage: StorageBreakdown
    mse: float


class GroupStatistics(NamedTuple):
    indices: range
    value_range: tuple[float, float] | None  # of the inliers; None if there are none
    scale: float
    offset: float
    outlier_indices: list[int]
    mse: float
    max_error: float


class QuantizedVector:
    """`errors` come from float32 scales, but `storage` counts each scale as 16 bits."""

    def __init__(self, config: VectorConfig) -> None:
        self.config, self.weights = config, config.vector.values
        name, transform = f"{config.name}-f32-away", "hadamard" if config.is_rotated else None
        try:
            self.tensor = quantize_tensor(self.weights, name, clip=config.clip, transform=transform)
        except MenobitError as error:  # its advice is about format names, which the page lacks
            raise MenobitError(str(error).partition(" Use ")[0]) from None
        storage = bill(len(self.weights), f"{config.name}-f16")
        self.storage = replace(storage, items=storage.items | self.tensor.transform.storage_items)
        self.decoded = self.tensor.dequantize()
        errors, magnitudes = self.decoded.double() - self.weights, self.weights.abs()
        tolerance = _FLOAT32_TOLERANCE * (magnitudes + magnitudes.median())
        self.errors = errors.masked_fill(errors.abs() < tolerance, 0)
        self.mse = float(self.errors.square().mean())
        assert self.tensor.format.codebook
        self.codebook = self.tensor.format.codebook

    @property
    def max_error(self) -> float:
        return float(self.errors.abs().max())

    @cached_property
    def transformed(self) -> Tensor:
        """The weights after any rotation, which are the values that get codes."""
        return self.tensor.transform.transform_weights(self.weights)

    @cached_property
    def is_outlier(self) -> Tensor:
        mask = torch.zeros(len(self.weights), dtype=torch.bool)
        if (indices := self.tensor.parts.outlier_indices) is not None:
            mask[indices] = True
        return mask

    def describe_group(self, index: int) -> GroupStatistics:
        group_size, offsets = self.config.format.group_size, self.tensor.parts.offsets
        group = slice(index * group_size, (index + 1) * group_size)
        is_outlier, errors = self.is_outlier[group], self.errors[group]
        inliers = self.transformed[group][~is_outlier].tolist()
        return GroupStatistics(
            indices=range(len(self.weights))[group],
            value_range=(min(inliers), max(inliers)) if inliers else None,
            scale=float(self.tensor.scales[0, index]),
            offset=0.0 if offsets is None else float(offsets[0, index]),
            outlier_indices=(group.start + is_outlier.nonzero()[:, 0]).tolist(),
            mse=float(errors.square().mean()),
            max_error=float(errors.abs().max()),
        )


@lru_cache(4096)
def evaluate_config(config: VectorConfig) -> VectorMetrics:
    quantized = QuantizedVector(config)
    return VectorMetrics(config.format.group_size, quantized.storage, quantized.mse)
