"""llm-compressor's checkpoints: FP8, int8, packed integers, NVFP4 and MXFP4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.models.loading.decoders.fp8 import FP8_DTYPES
from menobit.models.loading.decoders.scaling import (
    apply_scales,
    decode_e2m1,
    parse_block_shapes,
    pop_companion,
    unpack_rows,
)
from menobit.models.loading.lazy_tensors import (
    LazyTensor,
    RowIndex,
    create_quantized_error,
    transpose_matrix,
)
from menobit.sizes import WORD_BITS, ceil_div

_FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized", "pack-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized",
)  # fmt: skip


class CompressedTensorsDecoder:
    """Each module's scheme follows from its tensors' shapes, given those that the config has."""

    transposes_conv1d = False

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if settings.get("transform_config"):
            raise NotImplementedError("with transforms")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise NotImplementedError(sparsity)
        schemes = []
        for group in (settings.get("config_groups") or {}).values():
            if weights := group.get("weights"):
                if (layout := group.get("format") or settings["format"]) not in _FORMATS:
                    raise NotImplementedError(layout)
                schemes.append(weights)
        self._bit_widths = {scheme["num_bits"] for scheme in schemes if scheme["type"] == "int"}
        self._block_shapes = parse_block_shapes(
            [
                (1, size)
                if (size := scheme.get("group_size") or 0) > 0
                else scheme.get("block_structure")
                for scheme in schemes
            ]
        )

    def decode_tensors(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        tensors = dict(stored)
        for key in stored:
            name = key.removesuffix("_scale")
            if name != key and (name in stored or f"{name}_packed" in stored):
                tensors[name] = self._decode_weight(tensors, name, tensors.pop(key))
        return tensors

    def _decode_weight(
        self, tensors: dict[str, LazyTensor], name: str, scales: LazyTensor
    ) -> LazyTensor:
        zero_points = tensors.pop(f"{name}_zero_point", None)
        if not (packed := tensors.pop(f"{name}_packed", None)):
            if (codes := tensors[name]).dtype not in (*FP8_DTYPES, torch.int8):
                raise create_quantized_error(f"{codes.label} has scales but is not 8-bit, so it")
        elif packed.dtype == torch.uint8:
            shape = *packed.shape[:-1], 2 * packed.shape[-1]
            codes = LazyTensor(
                packed.label, shape, torch.float32, lambda r: decode_e2m1(packed.read_rows(r))
            )
        else:
            row_length = int(pop_companion(tensors, f"{name}_shape", packed).read_rows()[-1])
            bits = self._infer_bit_width(packed, row_length)
            codes = _unpack_integers(packed, bits, row_length)
            if zero_points and zero_points.dtype == torch.int32:  # packed along the outputs
                columns = _unpack_integers(transpose_matrix(zero_points), bits, packed.shape[0])
                zero_points = transpose_matrix(columns)
        if divisor := tensors.pop(f"{name}_global_scale", None):
            scales = _divide_scales(scales, divisor)
        group_indices = tensors.pop(f"{name}_g_idx", None)
        if group_indices and (group_indices.read_rows() == -1).all():  # never initialized
            group_indices = None
        return apply_scales(codes, scales, self._block_shapes, zero_points, group_indices)

    def _infer_bit_width(self, packed: LazyTensor, row_length: int) -> int:
        widths = [
            bits
            for bits in self._bit_widths
            if packed.shape[-1:] == (ceil_div(row_length * bits, WORD_BITS),)
        ]
        if len(widths) != 1 or packed.dtype != torch.int32:
            raise MenobitError(
                f"{packed.label}, {packed.dtype} of shape {packed.shape}, cannot hold rows of "
                f"{row_length} codes with the num_bits in config.json."
            )
        return widths[0]


def _unpack_integers(packed: LazyTensor, bits: int, row_length: int) -> LazyTensor:
    def read_rows(rows: RowIndex) -> Tensor:
        return unpack_rows(packed.read_rows(rows), bits)[..., :row_length].short() - 2 ** (bits - 1)

    return LazyTensor(packed.label, (*packed.shape[:-1], row_length), torch.int16, read_rows)


def _divide_scales(scales: LazyTensor, divisor: LazyTensor) -> LazyTensor:
    if divisor.nbytes != divisor.dtype.itemsize:
        divisor.check_shape((1,))
    return LazyTensor(
        scales.label,
        scales.shape,
        torch.float32,
        lambda rows: scales.read_rows(rows).float() / divisor.read_rows().float(),
    )
