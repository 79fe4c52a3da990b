"""The input quantization that a runtime applies to the layers of a decoded checkpoint.

GPTQ, AWQ, MXFP4 and 4-bit bitsandbytes checkpoints have none.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from menobit.algorithms.activations import OUTLIER_THRESHOLD, ActivationQuantizer
from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader

type InputQuantizer = Callable[[Tensor], Tensor]  # fake-quantizes `[tokens, channels]`

_STATIC_SCALE_NAMES = ("input_scale", "activation_scale")  # vLLM's and transformers'
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_FBGEMM_INPUT_LIMIT = 1200.0  # the default of `activation_scale_ub`


def create_input_quantizers(
    model: PretrainedModelReader, method: str, settings: Mapping[str, Any]
) -> dict[str, InputQuantizer]:
    """Return a function for each quantized matrix of `model`, given its `quantization_config`."""
    quantize: InputQuantizer
    if method == "bitsandbytes" and settings.get("load_in_8bit"):
        threshold = float(settings.get("llm_int8_threshold", OUTLIER_THRESHOLD))
        quantizer = ActivationQuantizer.from_name("int8", threshold or None)  # 0 disables it
        quantize = partial(_quantize_as_bitsandbytes, quantizer)
    elif method == "fbgemm_fp8":
        limit = float(settings.get("activation_scale_ub", _FBGEMM_INPUT_LIMIT))
        quantize = partial(_quantize_with_limit, ActivationQuantizer.from_name("fp8-e4m3"), limit)
    elif method != "fp8":
        return {}
    elif settings.get("activation_scheme") == "static":
        return {name: _read_static_quantizer(model, name) for name in model.list_decoded_matrices()}
    else:
        block_shape = settings.get("weight_block_size")
        name = f"fp8-e4m3-g{block_shape[1]}" if block_shape else "fp8-e4m3"
        quantize = ActivationQuantizer.from_name(name).fake_quantize
    return dict.fromkeys(model.list_decoded_matrices(), quantize)


def quantize_layer_inputs(
    quantize: InputQuantizer, _: torch.nn.Module, arguments: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """A forward pre-hook. Sequences are quantized apart, so that no score depends on the batch."""
    inputs, *others = arguments
    if not inputs.numel():
        return arguments
    sequences = torch.atleast_2d(inputs)[None].flatten(0, -3)
    return torch.stack([*map(quantize, sequences)]).view(inputs.shape), *others


def _quantize_as_bitsandbytes(quantizer: ActivationQuantizer, inputs: Tensor) -> Tensor:
    """Unlike in the paper, a token's scale also covers its small values in outlier channels."""
    is_outlier = inputs.abs() >= (quantizer.threshold or torch.inf)
    inliers = inputs.masked_fill(is_outlier, 0).half().to(inputs.dtype)
    absmax = inliers.abs().amax(1, keepdim=True)
    quantizer = replace(quantizer, bounds=(-absmax, absmax))
    return quantizer.fake_quantize(inputs.where(is_outlier, inliers))


def _quantize_with_limit(quantizer: ActivationQuantizer, limit: float, inputs: Tensor) -> Tensor:
    return quantizer.fake_quantize(inputs.clamp(-limit, limit))


def _read_static_quantizer(model: PretrainedModelReader, name: str) -> InputQuantizer:
    stored, module = model.fetch_weights().stored, model.get_full_name(name).rpartition(".")[0]
    keys = [f"{module}.{attribute}" for attribute in _STATIC_SCALE_NAMES]
    scale = next((stored[key].read_rows() for key in keys if key in stored), torch.empty(0))
    if scale.numel() != 1 or not 0 < scale.float() < torch.inf:
        raise MenobitError(f"{model.name} has static activations, but no positive {keys[0]}.")
    absmax = _FP8_MAX * scale.float().view(1, 1)
    quantizer = ActivationQuantizer.from_name("fp8-e4m3-static")
    return replace(quantizer, bounds=(-absmax, absmax)).fake_quantize
