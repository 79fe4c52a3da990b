"""Quantization-aware training with the straight-through estimator, and simulated FP8 training."""

from torch import nn

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.method import Clip, MethodConfig, check_representable
from menobit.api import module_formats
from menobit.api.report import create_report
from menobit.calibration.in_memory.quantization import overwrite_weight, pack_layer
from menobit.calibration.interfaces import QuantizedLayer
from menobit.checkpoint.transformers_models import attach_hf_quantizer
from menobit.errors import MenobitError
from menobit.formats import Format, InputTransform
from menobit.nn.fake_quantization import FakeQuantizer
from menobit.nn.fp8_linear import FP8_RECIPES, Fp8Linear
from menobit.nn.input_quantization import InputQuantizer, make_input_positional
from menobit.nn.matrices import (
    WeightMatrix,
    copy_mapped_tensors,
    find_matrices,
    restore_modules_on_error,
    snapshot_parameters,
)
from menobit.nn.packed_layers import pack_layers
from menobit.nn.packed_matrix import parse_arithmetic


def prepare_qat[Model: nn.Module](
    model: Model,
    format: str | Format,
    *,
    clip: Clip = "auto",
    activations: str | None = None,
    overrides: module_formats.Overrides | None = None,
) -> Model:
    """Fake-quantize `model`'s weights in its forward pass, in place. Train it, then `convert` it.

    `clip="auto"` selects Gaussian ACIQ for integers of up to four bits, and otherwise no clipping.
    """
    matrices = module_formats.get_quantizable_matrices(model)
    quantizer = ActivationQuantizer.from_name(activations) if activations else None
    if quantizer and quantizer.is_static:
        raise MenobitError(f"activations={activations!r} is static, but training shifts ranges.")
    formats = module_formats.resolve_formats(model, matrices, format, overrides, bool(quantizer))
    configs = {m: (f, _resolve_clip(m, f, clip)) for m, f in formats.items() if f}
    excluded = module_formats.get_embeddings_and_head(model, matrices)
    input_quantizers = {
        matrix: InputQuantizer(quantizer, InputTransform(), matrix.channel_axis)
        for matrix in configs
        if quantizer and matrix not in excluded and not matrix.is_unhookable
    }
    fake_quantizer = vars(model)["fake_quantizer"] = FakeQuantizer(configs, input_quantizers)
    fake_quantizer.attach_hooks(model)
    return model


def _resolve_clip(matrix: WeightMatrix, format: Format, clip: Clip) -> Clip:
    """Return the clipping method for `matrix`, after checking that it can train in `format`."""
    if clip == "auto":
        is_low_bit = format.codebook and format.codebook.is_uniform and format.codebook.bits <= 4
        clip = "gaussian" if is_low_bit and not format.sub_scales else None
    config = MethodConfig.from_arguments("nearest", clip, None)
    module_formats.check_formats({matrix: format}, config)
    if format.outlier_count:
        raise MenobitError(f"{format.name} cannot be trained: its outliers change at each step.")
    if format.has_own_rotation:
        raise MenobitError(f"{format.name} cannot be trained: quantizing each step is too slow.")
    return config.clip


def convert[Model: nn.Module](model: Model, *, arithmetic: str = "exact") -> Model:
    """Pack a model from `prepare_qat` in place. "exact" arithmetic keeps its outputs unchanged."""
    arithmetic = parse_arithmetic(arithmetic)
    fake_quantizer = getattr(model, "fake_quantizer", None)
    if not isinstance(fake_quantizer, FakeQuantizer):
        raise MenobitError("`model` must be a model that prepare_qat returned.")
    for matrix, (format, _) in fake_quantizer.weight_configs.items():
        # load_state_dict(assign=True) may have replaced the parameter.
        matrix.parameter = dict(matrix.layer._parameters.items())[matrix.attribute]
        check_representable(matrix.parameter, format, matrix.name)
    with snapshot_parameters(model), restore_modules_on_error(model):
        fake_quantizer.remove_hooks()
        del model.fake_quantizer
        layers = {}
        for matrix in fake_quantizer.weight_configs:
            quantized, _ = fake_quantizer.quantize_weight(matrix, matrix.parameter)
            hook = fake_quantizer.input_quantizers.get(matrix)
            activations = hook.activations if hook else None
            layer = QuantizedLayer(quantized, InputTransform(), "training", None, activations)
            layers[matrix] = pack_layer(matrix, layer, arithmetic)
            overwrite_weight(matrix, layer)
        by_name = {matrix.name: layer for matrix, layer in layers.items()}
        vars(model)["quantization_report"] = create_report(model, by_name, find_matrices(model))
        copy_mapped_tensors(model)
        pack_layers(model, {matrix: layer.packed for matrix, layer in layers.items()})
        attach_hf_quantizer(model)
    return model


def prepare_fp8[Model: nn.Module](model: Model, *, gradients: str = "e5m2") -> Model:
    """Make every nn.Linear except the LM head train in FP8, in place.

    "e5m2" has one scale for each tensor. "block" has E4M3 throughout, in 1×128 and 128×128 tiles.
    """
    if gradients not in FP8_RECIPES:
        raise MenobitError(f"gradients must be {' or '.join(FP8_RECIPES)}, not {gradients!r}.")
    matrices = module_formats.get_quantizable_matrices(model)
    excluded = module_formats.get_embeddings_and_head(model, matrices)
    layers = [matrix.layer for matrix in matrices.values() if matrix not in excluded]
    if not (layers := [layer for layer in layers if type(layer) is nn.Linear]):
        raise MenobitError("The model has no nn.Linear to train in FP8.")
    for layer in layers:
        layer.__class__ = Fp8Linear
        make_input_positional(layer)  # A hook also disables torch's fused encoder fast path.
        vars(layer)["recipe"] = FP8_RECIPES[gradients]
    return model
