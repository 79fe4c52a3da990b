"""Fake quantization of a matmul's inputs, `[tokens, channels]`, with dynamic or static scales.

With a `threshold`, outlier channels stay in floating point: LLM.int8() (Dettmers et al., 2022).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from menobit.algorithms.rtn import Range, quantize_nearest, supports_activations
from menobit.errors import MenobitError
from menobit.formats import ALL, Format, parse_format

OUTLIER_THRESHOLD = 6.0


@dataclass(frozen=True)
class ActivationQuantizer:
    name: str
    format: Format
    is_static: bool = False  # the scale comes from `bounds` instead of each input
    threshold: float | None = None  # a channel whose absmax reaches it is not quantized
    bounds: Range | None = None

    @classmethod
    def from_name(cls, name: str, threshold: float | None = None) -> ActivationQuantizer:
        parts = str(name).strip().lower().split("-")
        if parts[0] == "llm.int8":
            parts[0], threshold = "int8", OUTLIER_THRESHOLD if threshold is None else threshold
        is_static = "static" in parts
        format_name = "-".join(part for part in parts if part not in ("static", "dynamic"))
        format = parse_format(format_name, lambda _: "tensor" if is_static else "row")
        if not (format.codebook and format.codebook.levels[-1] and supports_activations(format)):
            raise MenobitError(f"Activations cannot be {name}. Use int8, fp8-e4m3 or llm.int8.")
        is_per_tensor = format.tile_rows == format.group_size == ALL
        if is_static and (not is_per_tensor or threshold is not None):
            raise MenobitError(f"{name} is invalid: static activations have one, fixed scale.")
        if format.dtype == torch.float16:  # these scales are never stored, and may overflow FP16
            format = replace(format, dtype=torch.float32)
        return cls(str(name), format, is_static, threshold)

    def observe_range(self, inputs: Tensor) -> ActivationQuantizer:
        """Return a copy whose static `bounds` also cover `inputs`."""
        minimum, maximum = (extreme.float().view(1, 1) for extreme in inputs.aminmax())
        if self.bounds:
            minimum, maximum = minimum.minimum(self.bounds[0]), maximum.maximum(self.bounds[1])
        return replace(self, bounds=(minimum, maximum))

    def fake_quantize(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs
        is_outlier = None if self.threshold is None else inputs.abs().amax(0) >= self.threshold
        inliers = inputs.float()
        inliers = inliers if is_outlier is None else inliers.masked_fill(is_outlier, 0)
        bounds = self.bounds and (self.bounds[0].to(inliers), self.bounds[1].to(inliers))
        quantized = quantize_nearest(inliers, self.format, bounds).dequantize().to(inputs.dtype)
        return quantized if is_outlier is None else inputs.where(is_outlier, quantized)
