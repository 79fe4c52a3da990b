"""Attaching the plugin to the transformers models in a module.

For a module that contains none, transformers is never imported.
"""

from typing import Any

from torch import nn

from menobit.checkpoint.manifest import QUANT_METHOD, Manifest
from menobit.checkpoint.reading import CheckpointReader
from menobit.checkpoint.replacing import record_checkpoint
from menobit.models.loading.reparameterization import CONFIG_KEY, NOTICE, is_reparameterized
from menobit.nn.packed_layers import PackedLayer
lazy from menobit.checkpoint.config import MenobitConfig
lazy from menobit.checkpoint.plugin import MenobitHfQuantizer


def is_pretrained(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def attach_hf_quantizer(model: nn.Module) -> None:
    """Mark each model that has packed layers as `from_pretrained` marks a quantized one.

    Its `save_pretrained` then writes a menobit checkpoint.
    """
    for submodel in filter(is_pretrained, model.modules()):
        if any(isinstance(layer, PackedLayer) for layer in submodel.modules()):
            config = MenobitConfig.from_dict(Manifest({}).to_dict())  # each save derives its own
            vars(submodel).update(
                hf_quantizer=MenobitHfQuantizer(config),
                is_quantized=True,
                quantization_method=QUANT_METHOD,
            )
            vars(submodel.config)["_is_quantized"] = True  # Jamba then calls its `dt_proj`


def finish_loading(model: nn.Module, reader: CheckpointReader) -> None:
    """Prepare a model that was loaded from `reader` to be saved again."""
    attach_hf_quantizer(model)
    record_checkpoint(model, reader.checksum)
    # A model built from another config, or from a sub-config, lacks the marker.
    if is_pretrained(model) and is_reparameterized(reader.directory):
        vars(model.config).setdefault(CONFIG_KEY, NOTICE)


def detach_hf_quantizer(model: nn.Module) -> None:
    for submodel in filter(is_pretrained, model.modules()):
        quantizer: Any = getattr(submodel, "hf_quantizer", None)
        if quantizer and quantizer.quantization_config.quant_method == QUANT_METHOD:
            quantizer.remove_quantization_config(submodel)
