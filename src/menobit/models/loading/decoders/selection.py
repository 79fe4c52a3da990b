"""Selecting the decoder that a checkpoint's `quantization_config` describes."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from transformers import PreTrainedConfig

from menobit.models.loading.decoders.auto_round import create_auto_round_decoder
from menobit.models.loading.decoders.bitsandbytes import BitsandbytesDecoder
from menobit.models.loading.decoders.compressed_tensors import CompressedTensorsDecoder
from menobit.models.loading.decoders.fp8 import Fp8Decoder
from menobit.models.loading.decoders.gptq import AwqDecoder, GptqDecoder
from menobit.models.loading.decoders.mxfp4 import Mxfp4Decoder
from menobit.models.loading.files import ModelFiles
from menobit.models.loading.lazy_tensors import LazyTensor, create_quantized_error
from menobit.models.loading.quantization_settings import (
    QUANTIZATION_KEYS,
    find_quantization_settings,
    get_quantization_method,
)


class WeightDecoder(Protocol):
    """Its constructor raises NotImplementedError with the name of a variant that it cannot read."""

    transposes_conv1d: bool  # whether GPT-2's matrices are stored as `[outputs, inputs]`

    def decode_tensors(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Return `stored` with each weight's codes and scales replaced by one float tensor."""


_DECODERS: dict[str, Callable[[Mapping[str, Any]], WeightDecoder]] = {
    "auto-round": create_auto_round_decoder,
    "awq": AwqDecoder,
    "bitsandbytes": BitsandbytesDecoder,
    "compressed-tensors": CompressedTensorsDecoder,
    "fbgemm_fp8": Fp8Decoder,
    "fp8": Fp8Decoder,
    "gptq": GptqDecoder,
    "mxfp4": Mxfp4Decoder,
}


def extract_decoder(files: ModelFiles, config: PreTrainedConfig) -> WeightDecoder | None:
    """Remove the quantization settings from `config`, and return their decoder, if any."""
    method = get_quantization_method(settings := pop_quantization_settings(config))
    if not method:
        return None
    if method not in _DECODERS:
        raise create_quantized_error(files.name, method)
    try:
        return _DECODERS[method](settings)
    except NotImplementedError as variant:
        raise create_quantized_error(files.name, f"{method}, {variant}") from None


def get_quantization_settings(config: PreTrainedConfig) -> Mapping[str, Any]:
    return find_quantization_settings(vars(config), vars(config.get_text_config()))


def pop_quantization_settings(config: PreTrainedConfig) -> Mapping[str, Any]:
    settings = get_quantization_settings(config)
    for entry in (config, config.get_text_config()):
        for key in QUANTIZATION_KEYS:
            vars(entry).pop(key, None)
    return settings
