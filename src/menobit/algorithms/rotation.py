"""Rotation of the residual stream, as in QuaRot (Ashkboos et al., 2024).

RMSNorm with equal gains commutes with an orthogonal Q, `[channels, channels]`. So the gains are
folded into the matrices that read the stream, which become W·Q, and those that write it become
Qᵀ·W. QuaRot's Q is a random Hadamard matrix; here it holds the weights' principal axes, mixed
within blocks, and may cover only a subset of the channels.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.infra.transfers import move_to_device
from menobit.kernels.dense.matmul import fast_linear
from menobit.sizes import ceil_div

_BLOCK_SIZE = 64
_ROW_CHUNK_SIZE = 2048


@dataclass(frozen=True)
class ResidualMapping:
    """The parameters that read and write the residual stream."""

    norms: tuple[ScaleMapping, ...]  # in execution order, each with the matrices that read it
    # Matrices and biases that add to the stream, and whether any of `norms` runs afterwards.
    writers: Mapping[str, bool]
    embedding: str | None = None  # only if it is not tied to the LM head


@dataclass(frozen=True)
class ResidualScaling:
    scales: Tensor  # [hidden_size]: multiplies the residual stream
    rms_ratios: Mapping[str, float]  # by norm: its input's RMS with `scales`, over that without


@dataclass(frozen=True)
class Rotation:
    channels: Tensor  # the indices of the rotated channels
    axes: Tensor  # Q, with one column for each new axis

    def rotate_rows(self, rows: Tensor) -> Tensor:
        """Rotate `rows`, `[..., hidden_size]`, in place."""
        channels, device = move_to_device(self.channels, rows.device), self.axes.device
        for chunk in rows.view(-1, rows.shape[-1]).split(_ROW_CHUNK_SIZE):
            rotated = fast_linear(move_to_device(chunk[:, channels], device), self.axes.T, None)
            chunk[:, channels] = move_to_device(rotated, chunk.device)
        return rows

    def transform_parameter(
        self,
        name: str,
        read_parameter: Callable[[str], Tensor],
        mapping: ResidualMapping,
        scaling: ResidualScaling | None = None,
    ) -> Tensor:
        """Return parameter `name` for the rotated stream, overwriting `read_parameter`'s result.

        With `scaling`, the stream is scaled on entry and until the last of `mapping.norms` has run.
        """
        values = read_parameter(name)
        if name == mapping.embedding:
            return self.rotate_rows(values)
        if name in mapping.writers:
            columns = values.t().contiguous()
            if scaling and mapping.writers[name]:
                columns *= move_to_device(scaling.scales, values.device)
            return self.rotate_rows(columns).t().contiguous()
        for norm in mapping.norms:
            if name == norm.weight_name:
                return equalize_gains(norm, values, self.channels)[0]
            if name in norm.matrices:
                scales = equalize_gains(norm, read_parameter(norm.weight_name), self.channels)[1]
                if scaling:
                    factors = scaling.rms_ratios[norm.producer] / scaling.scales
                    scales *= move_to_device(factors, scales.device)
                return self.rotate_rows(values.mul_(scales))
        return values


def equalize_gains(norm: ScaleMapping, weight: Tensor, channels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the norm's `weight` with one gain on all `channels`, and the compensating scales."""
    gains, channels = weight + norm.gain_offset, move_to_device(channels, weight.device)
    equalized, rms = gains.clone(), gains[channels].square().mean().sqrt()
    equalized[channels] = rms.where(rms > 0, 1.0)
    return equalized - norm.gain_offset, (gains / equalized).nan_to_num(1)


def compute_principal_rotation(gram: Tensor, channels: Tensor, seed: int) -> Rotation:
    """Rotate to the eigenvectors of `gram`, the mean w·wᵀ of the weight rows that read the stream.

    Column norms differ most along those axes, which channel scales and GPTQ exploit. A random
    rotation within each block makes a group's weights Gaussian, so no outlier inflates its scale.
    """
    axes = torch.linalg.eigh(gram[channels][:, channels]).eigenvectors.flip(1)
    generator = torch.Generator().manual_seed(seed)
    mixed = [
        block @ sample_orthogonal_matrix(block.shape[1], generator).to(block.device)
        for block in axes.tensor_split(ceil_div(len(axes), _BLOCK_SIZE), 1)
    ]
    return Rotation(channels, torch.cat(mixed, 1))


def sample_orthogonal_matrix(size: int, generator: torch.Generator) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, generator=generator)).Q


def create_probe_rotation(states: Tensor, generator: torch.Generator) -> Rotation:
    """Rotate a few channels, for speed, and amplify them in `states` so that any error shows."""
    width = states.shape[-1]
    channels = torch.arange(0, width, ceil_div(width, _BLOCK_SIZE))
    states[..., channels] = (states[..., channels] + states.std()) * (width / len(channels)) ** 0.5
    return Rotation(channels, sample_orthogonal_matrix(len(channels), generator))
