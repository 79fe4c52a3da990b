"""Quantization of single weight and activation tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.method import Clip, MethodConfig, check_finite, check_representable
from menobit.algorithms.statistics import ActivationBatch, StatisticsRequest, collect_statistics
from menobit.algorithms.transforms import InputStatistics, select_transform
from menobit.errors import MenobitError
from menobit.formats import Format, QuantizedTensor, parse_format
from menobit.infra.precision import use_default_torch_modes


def quantize_tensor(
    weights: Any,
    format: str | Format,
    *,
    method: str | None = None,
    clip: Clip = None,
    transform: str | Sequence[str] | None = None,
    inputs: Any = None,
    seed: int = 0,
) -> QuantizedTensor:
    """Quantize a tensor, array or list of shape `[..., columns]`, with groups along its last axis.

    `method` defaults to "gptq" given calibration `inputs`, `[..., columns]`, or else to "nearest".
    """
    format, values = parse_format(format), to_float_tensor(weights, "weights")
    method = method or ("nearest" if inputs is None else "gptq")
    config = MethodConfig.from_arguments(method, clip, transform)
    config.check_inputs(inputs is not None, "inputs")
    matrix, columns = flatten_to_rows(values), values.shape[-1]
    config.check_format(format, (len(matrix), columns), "`weights`")
    with use_default_torch_modes(matrix.device):
        rows = summary = statistics = None
        if inputs is not None:
            rows = flatten_to_rows(parse_inputs(inputs, columns, "inputs").to(matrix.device))
            if config.has_channel_scales:
                (summary := InputStatistics()).add_batch(rows)
        if config.transforms:
            check_finite(matrix, "`weights`")
        basis = select_transform(config, [(matrix, format)], summary, torch.arange(columns), seed)
        matrix = basis.transform_weights(matrix)
        check_representable(matrix, format, "`weights`")
        if rows is not None:
            batch = ActivationBatch(basis.transform_inputs(rows))
            request = StatisticsRequest("`inputs`", [matrix], [format], [batch])
            statistics = collect_statistics([request]).get(request.name)
        quantized = config.quantize_matrix(matrix, format, statistics)
        return QuantizedTensor.pack(quantized.to(matrix.device), values.shape, -1, basis)


def quantize_activations(
    inputs: Any, activations: str, *, threshold: float | None = None, calibration: Any = None
) -> Tensor:
    """Fake-quantize `inputs`, `[..., channels]`, except for the channels that reach `threshold`."""
    quantizer = ActivationQuantizer.from_name(activations, threshold)
    check_finite(values := to_float_tensor(inputs, "inputs"), "`inputs`")
    if quantizer.is_static:
        if calibration is None:
            raise MenobitError(f"activations={activations!r} is static: pass `calibration`.")
        samples = parse_inputs(calibration, values.shape[-1], "calibration")
        quantizer = quantizer.observe_range(samples)
    return quantizer.fake_quantize(flatten_to_rows(values)).view(values.shape)


def linear(
    inputs: Any,
    weights: QuantizedTensor,
    *,
    activations: str | None = None,
    calibration: Any = None,
) -> Tensor:
    """Return `inputs @ weights.T` in float32. `activations` applies after the input transform."""
    transform_inputs, columns = weights.transform.transform_inputs, weights.columns
    values = transform_inputs(parse_inputs(inputs, columns, "inputs"))
    if activations:
        if calibration is not None:
            calibration = transform_inputs(parse_inputs(calibration, columns, "calibration"))
        values = quantize_activations(values, activations, calibration=calibration)
    return values @ weights.unpack().dequantize().to(values.device).T


def to_float_tensor(values: Any, name: str) -> Tensor:
    try:
        tensor = torch.as_tensor(values).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise MenobitError(f"`{name}` must be a tensor or sequence of numbers: {error}") from None
    is_dense = tensor.layout == torch.strided and not tensor.is_meta
    if not is_dense or tensor.is_complex() or not tensor.numel():
        raise MenobitError(f"`{name}` must be dense, real and not empty.")
    return torch.atleast_1d(tensor).float()


def flatten_to_rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])


def parse_inputs(inputs: Any, columns: int, name: str) -> Tensor:
    values = to_float_tensor(inputs, name)
    if (width := values.shape[-1]) != columns:
        raise MenobitError(f"The last axis of `{name}` must be {columns} long, not {width}.")
    check_finite(values, f"`{name}`")
    return values
