"""An unpacked quantized matrix, and the reference implementation of dequantization."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from menobit.formats.format import Format
from menobit.formats.input_transform import InputTransform, map_rows_in_place
from menobit.formats.rotated import RotatedFormat, is_rotated
from menobit.formats.tiles import broadcast_tiles, from_tiles, to_tiles
from menobit.infra.transfers import move_to_device


@dataclass(frozen=True)
class QuantizedMatrix:
    """Codes and scales with exactly the values that are stored."""

    format: Format
    codes: Tensor  # [rows, columns]: uint8, or the weights themselves in a float format
    scales: Tensor | None = None  # one per tile, or per superblock if there are sub-scales
    offsets: Tensor | None = None
    zero_points: Tensor | None = None
    sub_scales: Tensor | None = None  # [rows, groups]: multipliers of the superblock's scale
    sub_offsets: Tensor | None = None
    tensor_scale: Tensor | None = None
    outlier_indices: Tensor | None = None  # into the flattened matrix; their codes are ignored
    outliers: Tensor | None = None
    channel_scales: Tensor | None = None  # these and `signs` form `transform`
    signs: Tensor | None = None
    centre: Tensor | None = None  # added to every row, in the transformed basis

    @property
    def transform(self) -> InputTransform:
        block_size = self.format.rotation_size if isinstance(self.format, RotatedFormat) else 0
        return InputTransform(self.channel_scales, self.signs, block_size)

    @property
    def has_transform(self) -> bool:
        return is_rotated(self.format) or self.channel_scales is not None

    @property
    def step_sizes(self) -> Tensor:
        """Each tile's scale × sub-scale × tensor scale, in float32."""
        assert self.scales is not None
        steps = _apply_sub_scales(self.scales, self.sub_scales)
        return steps if self.tensor_scale is None else steps * self.tensor_scale

    def to(self, device: torch.device) -> QuantizedMatrix:
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        moved = {name: move_to_device(tensor, device) for name, tensor in tensors.items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def dequantize(self) -> Tensor:
        values = self.decode_weights()
        if self.has_transform:
            values = values.clone() if values is self.codes else values
            return map_rows_in_place(values, self.restore_rows)
        return values

    def restore_rows(self, rows: Tensor) -> Tensor:
        """Add `centre` to decoded `rows`, and invert `transform`."""
        rows = rows if self.centre is None else rows + self.centre.to(rows)
        with torch.autocast(rows.device.type, enabled=False):
            return self.transform.restore_weights(rows)

    def decode_weights(self) -> Tensor:
        """Return the float32 weights before `restore_rows`."""
        if self.format.codebook is None:
            return self.codes.float()
        tiles = to_tiles(self.format.codebook.decode(self.codes), self.format, fill=0)
        if self.zero_points is not None:
            tiles -= broadcast_tiles(self.zero_points)
        tiles *= broadcast_tiles(self.step_sizes)
        if self.offsets is not None:
            tiles += broadcast_tiles(_apply_sub_scales(self.offsets, self.sub_offsets))
        values = from_tiles(tiles, self.codes).contiguous()
        if self.outliers is not None:
            values.view(-1)[self.outlier_indices] = self.outliers.float()
        return values


def _apply_sub_scales(scales: Tensor, sub_scales: Tensor | None) -> Tensor:
    if sub_scales is None:
        return scales.float()
    return (scales.float()[..., None] * sub_scales.unflatten(1, (scales.shape[1], -1))).flatten(1)
