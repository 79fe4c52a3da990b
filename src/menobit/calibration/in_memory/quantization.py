"""The one stage of sequential quantization for a module in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from menobit.calibration.in_memory.activations import ActivationReader
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.calibration.interfaces import QuantizedLayer
from menobit.formats import InputTransform, QuantizedTensor
from menobit.infra.progress import Advance
from menobit.models.layer_group import LayerGroup
from menobit.nn.matrices import WeightMatrix, overwrite_parameter
from menobit.nn.packed_matrix import PackedMatrix


@dataclass(frozen=True)
class LayerReport:
    packed: PackedMatrix  # the layer's own bytes, and not a copy
    method: str  # as applied: a matrix without calibration inputs gets no GPTQ
    error: float  # of the weights, relative
    folded_into: str | None = None  # the layer that absorbed its channel scales, if any did
    damping: float | None = None

    @property
    def tensor(self) -> QuantizedTensor:
        """The weights as `[outputs, inputs]`."""
        return self.packed.to_quantized_tensor()

    @property
    def activations(self) -> str | None:
        return self.packed.packing.activations


# Keeps the results of some layer groups, while the model still has their float weights.
type LayerSink = Callable[[list[LayerGroup], dict[str, QuantizedLayer]], object]


def pack_layer(matrix: WeightMatrix, layer: QuantizedLayer, arithmetic: str) -> LayerReport:
    original, shape = matrix.read_weight(), matrix.orient_weight(matrix.parameter).shape
    error = float(((_dequantize(matrix, layer) - original).norm() / original.norm()).nan_to_num(0))
    transform, quantizer = layer.transform, layer.input_quantizer
    packed = PackedMatrix.pack(layer.matrix, shape, transform, quantizer, arithmetic)
    packed = replace(packed, data=packed.data.to(original.device))
    return LayerReport(packed, layer.method, error, damping=layer.damping)


def overwrite_weight(matrix: WeightMatrix, layer: QuantizedLayer) -> None:
    """Put the dequantized weights into the parameter, for later layers."""
    overwrite_parameter(matrix.parameter, matrix.to_parameter_layout(_dequantize(matrix, layer)))


def _dequantize(matrix: WeightMatrix, layer: QuantizedLayer) -> Tensor:
    values = layer.matrix.dequantize().to(matrix.parameter.device, torch.float32)
    by_channel = values.unflatten(1, (matrix.in_channels, -1))
    return layer.transform.restore_weights(by_channel, 1).flatten(1)


class InMemoryStage(ActivationReader):
    """A `QuantizationStage`: the reader's methods, and those for the weights."""

    name = ""
    layer_groups: Sequence[LayerGroup] = ()
    input_transforms: Mapping[str, InputTransform]

    def __init__(self, structure: ModuleStructure, sink: LayerSink, advance: Advance) -> None:
        super().__init__(structure)
        self._sink, self._advance = sink, advance

    def pop_weight(self, name: str) -> Tensor:
        return self.structure.matrices[name].read_weight()

    def set_layers(
        self, groups: list[LayerGroup], layers: dict[str, QuantizedLayer]
    ) -> dict[str, Tensor]:
        self._sink(groups, layers)
        for name, layer in layers.items():
            matrix = self.structure.matrices[name]
            self.originals[matrix.parameter] = matrix.parameter.data
            overwrite_weight(matrix, layer)
        self._advance(len(groups))
        return {name: self.pop_weight(name) for name in layers}
