"""Wrappers for the methods of `PreTrainedModel` that misjudge packed layers, and have no hook.

Other models are unaffected. Instance attributes would put each model in a reference cycle, which
delays the release of its memory.
"""

from functools import wraps
from typing import Any

from torch import nn

from menobit.checkpoint.manifest import QUANT_METHOD
from menobit.nn.hooks import get_tensor_owner
from menobit.nn.packed_layers import find_packed_matrices


def wrap_model_methods(modeling_utils: Any) -> None:
    model_class = modeling_utils.PreTrainedModel
    count_parameters, count_bytes = model_class.num_parameters, model_class.get_memory_footprint

    @wraps(count_parameters)
    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        count = count_parameters(self, only_trainable, exclude_embeddings)
        for name, matrix in {} if only_trainable else find_packed_matrices(self).items():
            if not (
                exclude_embeddings and isinstance(get_tensor_owner(self, name)[0], nn.Embedding)
            ):
                count += matrix.packing.layout.rows * matrix.packing.layout.columns
        return count

    @wraps(count_bytes)
    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        matrices = {} if return_buffers else find_packed_matrices(self)  # they are buffers
        return count_bytes(self, return_buffers) + sum(m.data.nbytes for m in matrices.values())

    model_class.num_parameters = num_parameters
    model_class.get_memory_footprint = get_memory_footprint
    for name in ("half", "float"):
        _allow_dtype_conversion(model_class, name)


def _allow_dtype_conversion(model_class: Any, name: str) -> None:
    """transformers refuses the method `name` on every quantized model."""
    original_method = getattr(model_class, name)

    @wraps(original_method)
    def convert_dtype(self: Any, *args: Any) -> Any:
        is_packed = getattr(self, "quantization_method", None) == QUANT_METHOD
        return (getattr(nn.Module, name) if is_packed else original_method)(self, *args)

    setattr(model_class, name, convert_dtype)
