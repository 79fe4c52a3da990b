"""The quantization schemes that vLLM has kernels for, and their compressed-tensors arguments."""

from dataclasses import dataclass, replace

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

from menobit.algorithms.activations import ActivationQuantizer
from menobit.errors import MenobitError
from menobit.formats import ALL, Format, parse_format

_INTEGER_FORMATS = [
    f"int{bits}-{group}{suffix}"
    for bits in range(2, 9)
    for group in ("row", "g128", "g64", "g32")
    for suffix in ("", "-asym")
]
_WEIGHT_FORMATS = [*_INTEGER_FORMATS, "fp8-e4m3-row", "fp8-e4m3-b128", "nvfp4", "mxfp4"]
_FP8 = {"fp8-e4m3-row": "fp8-e4m3"}
# Beside int8 inputs, Humming rounds group scales to 11 bits, too few for 8-bit codes to gain.
_INT8_WEIGHTS = ["int8-row", *(name for name in _INTEGER_FORMATS if not name.startswith("int8"))]
# For each value of --activations: the compatible weight formats, each with its input format.
_INPUT_FORMATS = {
    "int8": dict.fromkeys(_INT8_WEIGHTS, "int8"),
    "int8-static": {"int8-row": "int8-static"},
    "fp8": _FP8 | {"fp8-e4m3-b128": "fp8-e4m3-g128", "int4-g128": "fp8-e4m3"},
    "fp8-static": {"fp8-e4m3-row": "fp8-e4m3-static"},
    "nvfp4": {"nvfp4": "nvfp4"} | _FP8,
    "mxfp4": {"mxfp4": "mxfp4"} | _FP8,
}
FLOAT_FORMATS = {torch.bfloat16: "bf16", torch.float16: "f16"}


@dataclass(frozen=True)
class Scheme:
    weights: Format
    inputs: ActivationQuantizer | None = None

    @property
    def is_integer(self) -> bool:
        return bool(self.weights.codebook and self.weights.codebook.is_uniform)

    @property
    def bits(self) -> int:
        """The bits of each code, or of each weight if it is unquantized."""
        codebook = self.weights.codebook
        return codebook.bits if codebook else 8 * self.weights.dtype.itemsize

    @property
    def is_packed_integer(self) -> bool:
        """Whether the codes are a bit stream in int32 words. Those of W8A8 are plain int8."""
        return self.is_integer and not (self.inputs and self.bits == 8)

    @property
    def supports_experts(self) -> bool:
        if self.inputs:  # packed experts take int8 inputs only on Arm CPUs
            return not (self.is_packed_integer and self.inputs.name == "int8")
        # With unquantized inputs, every MoE backend but Marlin requires group scales.
        is_grouped = self.weights.group_size != ALL and self.weights.tile_rows == 1
        return is_grouped and not (self.weights.offset and self.bits == 8)

    @property
    def supports_transformers_experts(self) -> bool:
        """transformers reads no zero points, int8 rows or FP8 blocks for experts."""
        is_readable = self.is_packed or not self.is_integer
        return is_readable and not self.weights.offset and self.weights.tile_rows == 1

    @property
    def is_packed(self) -> bool:
        """Whether the codes are stored as `weight_packed` instead of `weight`."""
        return self.storage.endswith("pack-quantized")

    @property
    def storage(self) -> str:
        if self.weights.name in ("nvfp4", "mxfp4"):
            return f"{self.weights.name}-pack-quantized"
        if not self.is_integer:
            return "float-quantized"
        return "pack-quantized" if self.is_packed_integer else "int-quantized"

    def create_config_group(self, modules: list[str]) -> QuantizationScheme:
        inputs = None
        if self.inputs:
            format = self.inputs.format
            dynamic = "local" if format.has_tensor_scale else not self.inputs.is_static
            inputs = _create_arguments(format, "token", dynamic)
        weights = _create_arguments(self.weights, "channel", False)
        return QuantizationScheme(
            targets=modules, weights=weights, input_activations=inputs, format=self.storage
        )


def create_schemes(activations: str, dtype: torch.dtype, has_experts: bool) -> dict[str, Scheme]:
    """Return the schemes by weight format. Scales are in `dtype`, to which vLLM casts them."""
    if activations and activations not in _INPUT_FORMATS:
        choices = ", ".join(_INPUT_FORMATS)
        raise MenobitError(f"vLLM has no activations {activations!r}. Choose from: {choices}.")
    schemes = {}
    for name, inputs in _INPUT_FORMATS.get(activations, dict.fromkeys(_WEIGHT_FORMATS, "")).items():
        format = parse_format(name)
        format = replace(format, dtype=dtype) if format.dtype.itemsize > 1 else format
        # Blackwell's FlashInfer kernel for these experts is made for positive scales, and so are
        # the lookup tables of CUTLASS's W4A8.
        is_flashinfer = has_experts and name == "int4-g32" and not inputs
        if is_flashinfer or (name, inputs) == ("int4-g128", "fp8-e4m3"):
            format = replace(format, has_positive_scales=True)
        schemes[name] = Scheme(format, ActivationQuantizer.from_name(inputs) if inputs else None)
    return schemes | {FLOAT_FORMATS[dtype]: Scheme(parse_format(FLOAT_FORMATS[dtype]))}


def create_kv_cache_arguments() -> QuantizationArgs:
    return _create_arguments(parse_format("fp8-e4m3-tensor"), "", False)


def _create_arguments(format: Format, row_strategy: str, dynamic: bool | str) -> QuantizationArgs:
    codebook = format.codebook
    assert codebook
    arguments: dict[str, object]
    if format.group_size == ALL:
        arguments = {"strategy": "tensor" if format.tile_rows == ALL else row_strategy}
    elif format.tile_rows > 1:
        arguments = {"strategy": "block", "block_structure": [format.tile_rows, format.group_size]}
    else:
        strategy = "tensor_group" if format.has_tensor_scale else "group"
        arguments = {"strategy": strategy, "group_size": format.group_size}
    if format.dtype.itemsize == 1:
        arguments["scale_dtype"] = format.dtype if format.has_tensor_scale else torch.uint8
    arguments |= {"num_bits": codebook.bits, "type": "int" if codebook.is_uniform else "float"}
    return QuantizationArgs(**arguments, symmetric=not format.offset, dynamic=dynamic)
