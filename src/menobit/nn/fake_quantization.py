"""Quantization-aware training: float master weights that the forward pass reads fake-quantized.

Gradients use the straight-through estimator (Bengio et al., 2013), and are zero where clipped.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from menobit.algorithms.clipping import find_clip_bounds
from menobit.algorithms.method import Clip, MethodConfig
from menobit.formats import Format, QuantizedMatrix
from menobit.formats.tiles import expand_tiles
from menobit.nn.attention import list_input_modules, make_attention_hookable
from menobit.nn.input_quantization import InputQuantizer, StraightThrough, make_input_positional
from menobit.nn.matrices import WeightMatrix


@dataclass
class FakeQuantizer:
    """Parameters keep their names and identities, so checkpoints and optimizers are unaffected."""

    weight_configs: dict[WeightMatrix, tuple[Format, Clip]]
    input_quantizers: dict[WeightMatrix, InputQuantizer]
    _depth: int = 0  # the number of nested forward calls in progress
    _hooks: list[RemovableHandle] = field(default_factory=list)

    def attach_hooks(self, model: nn.Module) -> None:
        if self.input_quantizers:
            make_attention_hookable(model)
        for matrix, hook in self.input_quantizers.items():
            for layer in list_input_modules(matrix):
                self._hooks += make_input_positional(layer), layer.register_forward_pre_hook(hook)
        for matrix in self.weight_configs:
            for module, attribute in matrix.owners:
                if not isinstance(module._parameters, _FakeQuantizedParameters):
                    module._parameters = _FakeQuantizedParameters(module._parameters, self)
                module._parameters.matrices[attribute] = matrix
        # Ancestors are hooked too: a parent may read a child's weight without calling the child.
        for module in model.modules():
            if any(isinstance(m._parameters, _FakeQuantizedParameters) for m in module.modules()):
                on_enter = partial(self._on_enter, module is model)
                self._hooks.append(module.register_forward_pre_hook(on_enter, prepend=True))
                self._hooks.append(module.register_forward_hook(self._on_exit, always_call=True))

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for matrix in self.weight_configs:
            for module, _ in matrix.owners:
                module._parameters = dict(module._parameters.items())

    def quantize_weight(
        self, matrix: WeightMatrix, weight: Tensor
    ) -> tuple[QuantizedMatrix, Tensor | None]:
        """Return the quantized matrix and, if it is clipped, the mask of unclipped weights."""
        values = matrix.orient_weight(weight.detach()).flatten(1).float().contiguous()
        format, clip = self.weight_configs[matrix]
        with torch.autocast(values.device.type, enabled=False):
            bounds = find_clip_bounds(values, format, clip) if clip else None
            quantized = MethodConfig().quantize_matrix(values, format, default_bounds=bounds)
        if bounds is None:
            return quantized, None
        lower, upper = (expand_tiles(bound, format, values) for bound in bounds)
        return quantized, (lower <= values) & (values <= upper)

    def get_forward_weight(self, matrix: WeightMatrix, weight: Tensor) -> Tensor:
        if not self._depth:
            return weight
        quantized, mask = self.quantize_weight(matrix, weight)
        mask = None if mask is None else matrix.to_parameter_layout(mask).to(weight)
        dequantized = matrix.to_parameter_layout(quantized.dequantize()).to(weight)
        return StraightThrough.apply(weight, dequantized, mask)

    def _on_enter(self, is_root: bool, *_: Any) -> None:
        # The root module resets the depth, because KeyboardInterrupt skips `_on_exit`.
        self._depth = 1 if is_root else self._depth + 1

    def _on_exit(self, *_: Any) -> None:
        self._depth -= 1


class _FakeQuantizedParameters(dict[str, Any]):
    """A module's `_parameters`. Indexing fake-quantizes, but iterating, as in saving, does not."""

    def __init__(self, parameters: dict[str, Any], quantizer: FakeQuantizer) -> None:
        super().__init__(parameters)
        self.quantizer = quantizer
        self.matrices: dict[str, WeightMatrix] = {}

    def __getitem__(self, attribute: str) -> Any:
        parameter = super().__getitem__(attribute)
        matrix = self.matrices.get(attribute)
        return self.quantizer.get_forward_weight(matrix, parameter) if matrix else parameter
