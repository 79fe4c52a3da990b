"""Folding of per-channel scales into the preceding layer, as AWQ and SmoothQuant require.

Their implementations list the mappings for each architecture. Here candidates are enumerated by
shape, and a probe with random scales keeps those that leave the outputs unchanged.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from menobit.infra.transfers import move_to_device


@dataclass(frozen=True)
class ScaleMapping:
    """Multiplies the columns of `matrices` by scales, and divides `producer`'s outputs by them."""

    matrices: tuple[str, ...]
    producer: str  # a norm, or a linear layer whose last rows produce the channels
    channels: Tensor  # [columns]: an index into those rows; grouped-query attention repeats some
    gain_offset: float = 0.0  # 1 for a norm that multiplies by 1 + weight

    @property
    def weight_name(self) -> str:
        return f"{self.producer}.weight"

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The parameters that `fold_scales` may change."""
        return (*self.matrices, self.weight_name, f"{self.producer}.bias")

    def expand_scales(self, scales: Tensor) -> Tensor:
        """Return each column's scale."""
        return scales[move_to_device(self.channels, scales.device)]

    def fold_scales(self, weights: MutableMapping[str, Tensor], scales: Tensor) -> None:
        scales = move_to_device(scales, weights[self.weight_name].device)
        column_scales = self.expand_scales(scales)
        for matrix in self.matrices:
            weights[matrix] = weights[matrix] * column_scales
        for name, offset in ((self.weight_name, self.gain_offset), (f"{self.producer}.bias", 0.0)):
            if name in weights:
                values = weights[name].clone()
                rows = values.view(len(values), -1)[-len(scales) :]
                rows.add_(offset).div_(scales[:, None]).sub_(offset)
                weights[name] = values

    def round_scales(
        self, weights: Mapping[str, Tensor], scales: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Return the nearest scales for which a norm's folded weight is exact in `dtype`."""
        weight, offset = weights[self.weight_name], self.gain_offset
        if weight.ndim > 1 or dtype == torch.float32:
            return scales
        gains = weight + offset
        rounded = gains / ((gains / scales - offset).to(dtype).float() + offset)
        return rounded.where(rounded.isfinite() & (rounded > 0), 1.0)

    def sample_probe_scales(self, generator: torch.Generator) -> Tensor:
        """Sample scales far enough from 1 to expose a saturating activation, such as ReLU6."""
        return 2.0 ** torch.randint(-6, 7, (int(self.channels[-1]) + 1,), generator=generator)


def iterate_candidate_mappings(
    matrices: tuple[str, ...],
    channel_count: int,
    producer_shapes: Mapping[str, Sequence[int]],
    config: object,
    kernel_size: int = 1,
) -> Iterator[ScaleMapping]:
    """Yield each mapping whose shapes match. Each channel has `kernel_size` columns."""
    identity = torch.arange(channel_count)
    layouts = [identity]
    head_count = getattr(config, "num_attention_heads", None) or 1
    repeats = head_count // (getattr(config, "num_key_value_heads", None) or head_count)
    if repeats > 1 and channel_count % head_count == 0:
        kv_heads = identity[: channel_count // repeats].view(head_count // repeats, -1)
        layouts.append(kv_heads.repeat_interleave(repeats, 0).flatten())
    layouts = [layout.repeat_interleave(kernel_size) for layout in layouts]
    for name, shape in producer_shapes.items():
        producer = name.removesuffix(".weight")
        if tuple(shape) == (channel_count,):
            yield from (ScaleMapping(matrices, producer, layouts[0], offset) for offset in (0, 1))
        elif len(shape) == 2:
            matching = (channels for channels in layouts if channels[-1] < shape[0])
            yield from (ScaleMapping(matrices, producer, channels) for channels in matching)
