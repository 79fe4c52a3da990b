"""Registers menobit's config and quantizers with transformers.

transformers imports this during its own import, so the quantizers are imported on first use.
"""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from menobit.checkpoint.config import MenobitConfig
from menobit.checkpoint.manifest import QUANT_METHOD
lazy from menobit.api.streaming_quantizer import StreamingHfQuantizer
lazy from menobit.checkpoint.plugin import MenobitHfQuantizer

register_quantization_config(QUANT_METHOD)(MenobitConfig)


@register_quantizer(QUANT_METHOD)
class HfQuantizerFactory(HfQuantizer):
    """transformers takes one class for each method, for both packed and float weights."""

    def __new__(cls, config: MenobitConfig, **kwargs: Any) -> Any:
        if config.is_manifest:
            return MenobitHfQuantizer(config, **kwargs)
        return StreamingHfQuantizer(config)
