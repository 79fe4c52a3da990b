"""Quantizing one matrix at a time without data. A format gives the bytes of `menobit.quantize`."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor, nn

from menobit.algorithms.method import MethodConfig, check_representable
from menobit.algorithms.statistics import create_image_prior
from menobit.algorithms.transforms import select_transform
from menobit.api import module_formats, module_target
from menobit.calibration.allocation import Allocator
from menobit.calibration.in_memory.quantization import LayerReport
from menobit.calibration.interfaces import Formats, Losses
from menobit.calibration.sensitivity import compute_prior_weights
from menobit.calibration.trials import measure_format_errors
from menobit.checkpoint.config import DataFreeOptions
from menobit.errors import MenobitError
from menobit.formats import Format, InputTransform, QuantizedMatrix
from menobit.formats.layout import BAND_ROWS
from menobit.formats.rotated import is_rotated
from menobit.nn.matrices import WeightMatrix, find_matrices
from menobit.nn.packed_matrix import PackedMatrix
from menobit.sizes import ceil_div
from menobit.targets.settings import Settings

# The weights that are quantized at a time. Each takes about 20 bytes of temporary memory.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 19, 1 << 24


class DataFreeQuantizer:
    """It reads only shapes from `model`, whose experts must be split. Weights are arguments."""

    def __init__(
        self, model: nn.Module, options: DataFreeOptions, excluded_names: Collection[str] = ()
    ) -> None:
        self._options, self.matrices = options, (matrices := find_matrices(model))
        arguments = options.format, options.overrides, bool(options.activations)
        fixed = module_formats.resolve_formats(model, matrices, *arguments)
        self.layers = {
            name: matrix
            for name, matrix in matrices.items()
            if fixed.get(matrix, True) and name not in excluded_names
        }
        if not self.layers:
            raise MenobitError(f"This {type(model).__name__} has no matrix left to quantize.")
        self.formats: Formats = {n: f for n, m in self.layers.items() if (f := fixed.get(m))}
        for name, format in self.formats.items():
            options.method.check_format(format, matrices[name].shape, name)
        settings = Settings(arithmetic=options.arithmetic)
        self._target = module_target.create_module_target(
            model, self.layers, options.method, options.activations, settings
        )
        self._budget = module_target.compute_budget(model, options.bits, options.size)

    def estimate_bytes(self) -> dict[str, float]:
        """Return each matrix's packed size. A budget's surplus is shared by weight count."""
        candidates = {name: self._list_formats(name) for name in self.layers}
        sizes = module_target.compute_minimum_sizes(self._target, candidates, self._budget)
        minimum = self._target.fixed_bytes + sum(sizes.values())
        counts = {name: matrix.parameter.numel() for name, matrix in self.layers.items()}
        surplus = max(0, (self._budget or 0) - minimum) / sum(counts.values())
        return {name: size + surplus * counts[name] for name, size in sizes.items()}

    def measure_losses(self, name: str, weight: Tensor) -> dict[Format, float]:
        """Return the relative squared error of `weight` in each format that can represent it."""
        formats = module_target.select_representable(self._list_formats(name), weight, name)
        weights = {name: replace(self.layers[name], parameter=weight).read_weight()}  # type: ignore[arg-type]
        errors = measure_format_errors(weights, weights, None, {name: formats})[name].errors
        return {format: errors[format.name] for format in formats}

    def allocate_formats(self, losses: Losses) -> Formats:
        shapes = {name: matrix.shape for name, matrix in self.layers.items()}
        weights = compute_prior_weights(shapes, self._target.outer_names)
        weighted = {n: {f: weights[n] * loss for f, loss in losses[n].items()} for n in losses}
        assert self._budget is not None
        return Allocator(self._target, weighted).minimize_loss(self._budget)

    def quantize_weight(
        self, name: str, weight: Tensor, format: Format, record_read: Callable[[int], None]
    ) -> LayerReport:
        """Pack `weight`, which has the shape of parameter `name`, on its own device.

        `record_read` gets the size in bytes of each chunk of rows, once that is packed.
        """
        matrix, method, transform = self.layers[name], self._options.method, InputTransform()
        if method.transforms and self._target.has_transform(name):
            channels = torch.arange(matrix.in_channels)
            transform = select_transform(method, [], None, channels, self._options.seed)
        activations = self._target.get_input_quantization(name, format)
        weight, norms = matrix.orient_weight(weight.detach()), []

        def pack_rows(rows: Tensor) -> PackedMatrix:
            check_representable(rows, format, name)
            quantized, row_norms = _quantize_rows(matrix, rows, format, method, transform)
            norms.append(row_norms)
            record_read(rows.nbytes)
            arguments = rows.shape, transform, activations, self._options.arithmetic
            return PackedMatrix.pack(quantized, *arguments)

        is_separable = matrix.kind != "convolution" and transform.signs is None
        if is_separable and _has_independent_rows(format):
            packed = PackedMatrix.concatenate(map(pack_rows, _split_rows(weight)), len(weight))
        else:
            packed = pack_rows(weight)
        error, norm = torch.stack(norms).norm(dim=0)
        packed = replace(packed, data=packed.data.to(weight.device))
        return LayerReport(packed, method.rounding, float((error / norm).nan_to_num(0)))

    def _list_formats(self, name: str) -> list[Format]:
        return [self.formats[name]] if name in self.formats else self._target.list_formats(name)


def _has_independent_rows(format: Format) -> bool:
    shares_state = format.has_tensor_scale or format.outlier_count or format.has_own_rotation
    return format.tile_rows == 1 and not (shares_state or is_rotated(format))


def _split_rows(weight: Tensor) -> tuple[Tensor, ...]:
    """Split into whole bands. No chunk has a single row, which would be clipped as a tensor is."""
    chunk_size = _CPU_CHUNK_SIZE if weight.is_cpu else _GPU_CHUNK_SIZE
    step = BAND_ROWS * ceil_div(chunk_size, BAND_ROWS * weight.shape[1])
    return weight.tensor_split(list(range(step, len(weight) - 1, step)))


def _quantize_rows(
    matrix: WeightMatrix,
    rows: Tensor,
    format: Format,
    method: MethodConfig,
    transform: InputTransform,
) -> tuple[QuantizedMatrix, Tensor]:
    """Quantize `[rows, channels, *kernel]`. Also return the norms of the error and of `rows`."""
    original = rows.float().contiguous().view(len(rows), matrix.in_channels, -1)
    weight, prior = transform.transform_weights(original, 1).flatten(1), None
    is_convolution = matrix.kind == "convolution" and matrix.has_shared_inputs
    if is_convolution and method == MethodConfig("search"):
        prior = create_image_prior(weight, original.shape[2], [format])
        method = MethodConfig("gptq")
    quantized = method.quantize_matrix(weight, format, prior)
    restored = transform.restore_weights(quantized.dequantize().to(original).view_as(original), 1)
    return quantized, torch.stack([(restored - original).norm(), original.norm()])
