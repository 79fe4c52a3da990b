"""menobit.quantize on PyTorch modules."""

import copy
import gc
import io
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
from jobs import load_original
from networks import AttentionModel, create_conv_model
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.modeling_outputs import SequenceClassifierOutput

import menobit
from menobit import MenobitError
from menobit.nn.matrices import find_matrices
from menobit.nn.packed_layers import find_packed_matrices


def sample_correlated(*shape):
    return torch.randn(*shape).cumsum(-1) / shape[-1] ** 0.5


@pytest.fixture(params=["attention", "convolutions", "llama", "gpt2"])
def model_and_batches(request, tiny_model):
    """Return a model and nine calibration batches."""
    if request.param == "attention":
        return AttentionModel().eval(), list(sample_correlated(9, 8, 32, 64))
    if request.param == "convolutions":
        return create_conv_model().eval(), list(sample_correlated(9, 8, 3, 24, 24))
    batches = (torch.rand(9, 4, 64) ** 3 * 200).long()
    return load_original(tiny_model(request.param)), [{"input_ids": ids} for ids in batches]


def quantize_copy(model, *format, **options):
    """Quantize a copy of `model` and return its report."""
    return menobit.quantize(copy.deepcopy(model), *format, **options).quantization_report


@torch.no_grad()
def compute_output(model, batch):
    return model(**batch).logits if isinstance(batch, dict) else model(batch)


def test_gptq_and_upstream_correction_each_lower_the_reported_error(model_and_batches):
    model, batches = model_and_batches
    errors = []
    for method in ("nearest", "gptq", "gptq-corrected"):
        quantized = menobit.quantize(
            copy.deepcopy(model), "int3", calibration=batches, method=method
        )
        change, reference = quantized.quantization_report.output, compute_output(model, batches[-1])
        errors.append(
            float((compute_output(quantized, batches[-1]) - reference).norm() / reference.norm())
        )
        assert change.held_out and change.error == pytest.approx(errors[-1], rel=1e-3)
    assert errors[2] < errors[1] < 0.8 * errors[0]
    menobit.dequantize(quantized)
    assert [type(m) for m in quantized.modules()] == [type(m) for m in model.modules()]
    assert not any(
        module._forward_pre_hooks or "forward" in vars(module) for module in quantized.modules()
    )


@pytest.mark.parametrize("transform", ["smoothquant", "awq", ("smoothquant", "hadamard")])
def test_transforms_preserve_float_outputs(model_and_batches, transform):
    model, batches = model_and_batches
    report = quantize_copy(model, "f32", calibration=batches, method="nearest", transform=transform)
    assert report.output.error < 1e-5


@pytest.mark.sampled(3)
@pytest.mark.parametrize("activations", ["int8", "int8-static", "llm.int8", "fp8-e4m3-g128"])
def test_activation_quantization_composes_with_transforms_and_survives_copying(
    model_and_batches, activations
):
    model, batches = model_and_batches
    options = {"calibration": batches, "transform": ["awq", "hadamard"]}
    weights_only = quantize_copy(model, "int8", arithmetic="exact", **options).output.error
    menobit.quantize(model, "int8", activations=activations, **options)
    assert 1.1 * weights_only < model.quantization_report.output.error < 0.12
    torch.save(model, buffer := io.BytesIO())
    for model_copy in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
    ):
        assert torch.equal(
            compute_output(model_copy, batches[0]), compute_output(model, batches[0])
        )


def test_report_accounts_for_every_parameter(model_and_batches):
    model, batches = model_and_batches
    report = menobit.quantize(
        model, "int4", calibration=batches, transform="hadamard"
    ).quantization_report
    resident_bytes = sum(parameter.nbytes for parameter in model.parameters())
    resident_bytes += sum(matrix.data.nbytes for matrix in find_packed_matrices(model).values())
    menobit.dequantize(model)
    assert sorted([*report.layers, *report.unquantized]) == sorted(dict(model.named_parameters()))
    for name, matrix in find_matrices(model).items():
        tensor = report.layers[name].tensor
        torch.testing.assert_close(tensor.dequantize(), matrix.orient_weight(matrix.parameter))
        assert tensor.format.name == (
            "int8-g32" if re.search("wte|wpe|embed|head", name) else "int4-g64"
        )
    assert report.bytes == resident_bytes


def test_report_lists_fallback_methods_and_unquantized_parameters():
    report = quantize_copy(
        AttentionModel(),
        "int4",
        calibration=sample_correlated(8, 32, 64),
        overrides={"cross.out_proj": None},
    )
    assert report.layers["unused.weight"].method == "search"
    assert report.layers["cross.in_proj_weight"].method == "gptq-corrected"
    assert "'bare'" in str(report) and "as asked: 'cross.out_proj.weight'" in str(report)
    assert not report.output.held_out


def test_gpt2_square_matrices_are_grouped_along_input_channels(tiny_model):
    model = load_original(tiny_model("gpt2"))
    layer = model.transformer.h[0].attn.c_proj
    expected = menobit.quantize_tensor(layer.weight.T, "int4-g16").dequantize().T
    menobit.quantize(model, "int4-g16", method="nearest")
    assert torch.equal(layer.weight, expected)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_data_free_convolution_errors_cancel_on_positive_inputs():
    layer, images = nn.Conv2d(64, 64, 3), torch.rand(2, 64, 9, 9) + 1
    rtn_error, default_error = (
        quantize_copy(layer, evaluation=images, method=m).output.error for m in ("nearest", None)
    )
    assert default_error < 0.25 * rtn_error


def test_unfolded_inputs_reproduce_the_convolution():
    model, inputs = create_conv_model(), torch.randn(2, 3, 24, 24)
    for index in (0, 3, 6):
        layer, matrix = model[index], find_matrices(model)[f"{index}.weight"]
        layer_inputs = model[:index](inputs)
        actual = matrix.unfold_inputs(layer_inputs) @ matrix.read_weight().T + layer.bias
        torch.testing.assert_close(actual, layer(layer_inputs).movedim(1, -1).flatten(0, -2))


BASE_SETTINGS = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}
LLAMA_SETTINGS = BASE_SETTINGS | {
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "pad_token_id": 0,
}


@pytest.mark.parametrize(
    ("family", "settings", "folded", "unfolded"),
    [
        ("llama", LLAMA_SETTINGS, ["q_proj", "o_proj", "up_proj", "down_proj"], []),
        (
            "gemma2",
            LLAMA_SETTINGS | {"head_dim": 8},
            ["q_proj", "o_proj", "up_proj", "down_proj"],
            [],
        ),
        ("phi3", LLAMA_SETTINGS, ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"], []),
        ("olmo2", LLAMA_SETTINGS, [], ["q_proj", "up_proj"]),
        ("bloom", BASE_SETTINGS, ["dense_h_to_4h"], []),
        (
            "bloom",
            BASE_SETTINGS | {"apply_residual_connection_post_layernorm": True},
            [],
            ["dense_h_to_4h"],
        ),
        # The router reads the same norm as the shared expert, and is not a linear layer.
        (
            "qwen2_moe",
            LLAMA_SETTINGS
            | {
                "num_experts": 4,
                "moe_intermediate_size": 32,
                "shared_expert_intermediate_size": 32,
            },
            ["q_proj"],
            ["shared_expert.up_proj"],
        ),
    ],
)
def test_scales_are_folded_only_where_outputs_are_preserved(family, settings, folded, unfolded):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0, 0.5 if parameter.ndim == 1 else 0.15)
    batches = list(torch.randint(256, (2, 2, 32)))
    options = {"method": "nearest", "transform": "smoothquant", "reparameterize": True}
    report = quantize_copy(model, "f32", calibration=batches, **options)
    assert report.output.error < 1e-5
    for layer_name in (*folded, *unfolded):
        layers = [layer for name, layer in report.layers.items() if f".{layer_name}." in name]
        assert [layer.folded_into is not None for layer in layers] == [layer_name in folded] * 2
        assert [layer.tensor.transform.scales is None for layer in layers] == [
            layer_name in folded
        ] * 2


def test_calibration_ignores_padding_tokens():
    model = AutoModel.from_config(
        AutoConfig.for_model("bert", **BASE_SETTINGS, intermediate_size=64)
    )
    ids, mask = torch.randint(256, (4, 32)), torch.arange(32).expand(4, -1) < 20
    first, second = (
        quantize_copy(
            model, "int3", calibration={"input_ids": ids.where(mask, pad), "attention_mask": mask}
        )
        for pad in (0, 77)
    )
    name = "encoder.layer.1.output.dense.weight"
    assert torch.equal(first.layers[name].tensor.packed, second.layers[name].tensor.packed)
    assert first.output == second.output


@pytest.mark.sampled(3)
def test_budget_is_met_with_error_near_or_below_uniform(model_and_batches, small_presets):
    model, batches = model_and_batches
    uniform = quantize_copy(model, "int3-g64-asym", calibration=batches)
    budgeted = quantize_copy(model, size=uniform.bytes, calibration=batches)
    assert 0.95 * uniform.bytes < budgeted.bytes <= uniform.bytes
    assert budgeted.output.error < 1.05 * uniform.output.error
    assert quantize_copy(model, bits=7, calibration=batches, transform="awq").bits_per_weight <= 7
    assert 6.7 < quantize_copy(model, bits=7).bits_per_weight <= 7


def test_data_free_budget_does_not_starve_a_large_embedding():
    layers = [nn.Embedding(1024, 64), *(nn.Linear(64, 64, bias=False) for _ in range(16))]
    report = quantize_copy(nn.Sequential(*layers), bits=5.3)
    embedding_bytes, *others = (layer.packed.data.nbytes for layer in report.layers.values())
    assert embedding_bytes > 0.85 * sum(others)


def test_budget_gives_fewer_bits_to_an_insensitive_layer():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.dominant, self.negligible = nn.Linear(128, 128), nn.Linear(128, 128)

        def forward(self, x):
            return self.dominant(x) + 0.01 * self.negligible(x)

    layers = quantize_copy(Branches(), bits=5.5, calibration=torch.randn(256, 128)).layers
    dominant, negligible = (layer.tensor.format.codebook.bits for layer in layers.values())
    assert dominant >= negligible + 4


class CustomForwardModel(nn.Module):
    """A norm and three linear layers, connected by `forward_function(module, x, task)`."""

    def __init__(self, forward_function):
        super().__init__()
        self.norm, self.forward_function = nn.LayerNorm(64), forward_function
        self.a, self.b, self.c = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x, task=0):
        return self.forward_function(self, x, task)


@pytest.mark.parametrize(
    "forward_function",
    [
        lambda m, x, _: (m.a(h := m.norm(x)), h),
        lambda m, x, task: (m.a, m.b)[task](m.norm(x)),
        lambda m, x, _: m.b(nn.functional.relu6(m.a(x))),
        lambda m, x, _: x + 1e-6 * m.b(nn.functional.gelu(m.a(x))),
    ],
    ids=["second output", "head by batch", "saturation", "low-gain branch"],
)
def test_invalid_scale_mappings_are_rejected(forward_function):
    batches = [(torch.randn(32, 64), task) for task in (0, 1, 0)]
    options = {"transform": "smoothquant", "reparameterize": True}
    report = quantize_copy(
        CustomForwardModel(forward_function), "f32", calibration=batches, **options
    )
    assert not any(layer.folded_into for layer in report.layers.values())


@pytest.mark.parametrize(
    "forward_function",
    [
        lambda m, x, _: (m.a(x), 1e-3 * m.b(x), m.c(x)),
        lambda m, x, _: SequenceClassifierOutput(logits=m.c(m.b(m.a(x))).sum(-1, True)),
    ],
    ids=["three outputs", "one logit"],
)
def test_budget_supports_tuple_outputs_and_single_logits(forward_function):
    with torch.inference_mode():
        batch = torch.randn(256, 64)
    report = quantize_copy(CustomForwardModel(forward_function), bits=7.5, calibration=batch)
    assert report.output.worst_error < 0.06 and report.output.kl is None


def test_static_ranges_cover_repeated_calls_and_exclude_padding():
    def call_repeatedly(m, x, step_count):
        return sum(m.a(x * 5**step) for step in range(step_count))

    options = {"activations": "int8-static", "evaluation": [(torch.randn(99, 64), 3)]}
    batches = [(torch.randn(99, 64), step_count) for step_count in (1, 3, 1)]
    assert (
        quantize_copy(
            CustomForwardModel(call_repeatedly), calibration=batches, **options
        ).output.error
        < 0.05
    )

    class MaskedSequential(nn.Sequential):
        def forward(self, x, attention_mask):
            return self[0](x)

    mask = torch.arange(32).expand(4, -1) < 20
    batch = {"x": torch.randn(4, 32, 64).where(mask[..., None], 1e3), "attention_mask": mask}
    model = MaskedSequential(nn.Linear(64, 64))
    assert quantize_copy(model, calibration=batch, activations="int8-static").output.error < 0.05


def test_quantize_supports_keyword_calls_tied_weights_and_in_place_inputs():
    model = CustomForwardModel(lambda m, x, _: m.b(input=m.a(input=x.add_(1))))
    model.b.weight, batch = model.a.weight, torch.randn(256, 64)
    before = batch.clone()
    menobit.quantize(
        model, calibration=batch, activations="int3", arithmetic="exact", method="gptq-corrected"
    )
    assert torch.equal(batch, before)
    assert model.quantization_report.layers["a.weight"].method == "gptq-corrected"
    rounded = menobit.quantize_activations(batch, "int3")
    for layer in (model.a, model.b):
        assert torch.equal(
            layer(input=batch), nn.functional.linear(rounded, layer.weight, layer.bias)
        )


def test_rotated_inputs_stay_contiguous_and_unhookable_inputs_stay_float():
    model = menobit.quantize(create_conv_model(), transform="hadamard", activations="int8")
    assert model[0](torch.randn(2, 3, 8, 8)).is_contiguous()

    class CustomAttention(nn.MultiheadAttention):
        pass

    report = quantize_copy(CustomAttention(8, 2), activations="int8")
    assert [layer.activations for layer in report.layers.values()] == [None] * 2


def test_model_without_float_output_is_calibrated_but_not_measured():
    report = quantize_copy(
        CustomForwardModel(lambda m, x, _: m.a(x).argmax(-1)),
        calibration=torch.randn(256, 64).numpy(),
    )
    assert (report.layers["a.weight"].method, report.output) == ("gptq-corrected", None)


def test_quantize_accepts_labelled_data_loader_and_keeps_training_mode():
    model = create_conv_model().train()
    data = torch.utils.data.TensorDataset(torch.randn(16, 3, 24, 24), torch.arange(16))
    menobit.quantize(model, calibration=torch.utils.data.DataLoader(data, 4))
    assert model[1].training and not model[1].running_mean.any()
    assert model.quantization_report.output.error < 0.02


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_quantize_preserves_parameter_dtype(tiny_model, dtype):
    model = load_original(tiny_model()).to(dtype)
    options = {"transform": ["awq", "hadamard"], "activations": "int8"}
    menobit.quantize(model, "int8", calibration=list(torch.randint(256, (2, 4, 64))), **options)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert model.quantization_report.output.kl < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int4", "bits": 4}, "only one of"),
        ({"bits": 1}, "smallest possible"),
        ({"format": "int1"}, "only the level zero"),
        ({"format": "q4_k"}, r"0\.weight.*whole blocks"),
        ({"format": "nf4", "clip": "laplace"}, "ACIQ"),
        ({"method": "gptq"}, "calibration inputs"),
        ({"transform": "smoothquant"}, "calibration inputs"),
        ({"transform": "spin"}, "no transform"),
        ({"activations": "int8-static"}, "calibration inputs"),
        ({"activations": "int8-g32-static"}, "one, fixed scale"),
        ({"activations": "q4_0"}, "cannot be"),
        ({"overrides": {"absent": "int8"}}, "matches no matrix"),
        ({"calibration": []}, "from 1 to"),
        ({"calibration": "text.txt"}, "must be batches"),
        ({"calibration": [torch.ones(1, 5)]}, "fails on one of the batches"),
        (
            {"calibration": [torch.ones(1, 3, 24, 24), torch.ones(1, 5), torch.ones(1, 3, 24, 24)]},
            "fails on one",
        ),
        ({"calibration": [torch.full((1, 3, 24, 24), torch.nan), torch.ones(1, 3, 24, 24)]}, "NaN"),
    ],
)
def test_invalid_arguments_raise_and_leave_the_model_unchanged(options, message):
    model = create_conv_model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(MenobitError, match=message):
        menobit.quantize(model, **options)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_interrupt_during_calibration_restores_the_model():
    model = create_conv_model()
    before = copy.deepcopy(model.state_dict())

    def interrupt_once_quantized(*_):
        if not torch.equal(model[0].weight, before["0.weight"]):
            raise KeyboardInterrupt

    model[4].register_forward_hook(interrupt_once_quantized)
    with pytest.raises(KeyboardInterrupt):
        menobit.quantize(model, "int4", calibration=torch.randn(2, 3, 24, 24))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_failure_after_packing_restores_the_model(model_and_batches, error):
    def fail_once_packed(module, *_):
        if find_packed_matrices(module):
            raise error

    def describe_model():
        hooks = [(*m._forward_pre_hooks, *vars(m)) for m in model.modules()]
        return repr(model), hooks, [id(parameter) for parameter in model.parameters()]

    model, batches = model_and_batches
    model.register_forward_pre_hook(fail_once_packed)
    expected, before = compute_output(model, batches[0]), describe_model()
    options = {"transform": "smoothquant", "activations": "int8", "method": "nearest"}
    with pytest.raises((error, MenobitError)):
        menobit.quantize(model, calibration=batches[0], **options)
    assert describe_model() == before and torch.equal(compute_output(model, batches[0]), expected)


@pytest.mark.parametrize("options", [{"bits": 8}, {"transform": "awq", "activations": "int8"}])
def test_quantize_frees_float_weights(model_and_batches, options):
    model, batches = model_and_batches
    matrices = [matrix.parameter for matrix in find_matrices(model).values()]
    storage_refs = [StorageWeakRef(matrix.untyped_storage()) for matrix in matrices]
    parameter_refs = list(map(weakref.ref, matrices))
    del matrices
    gc.disable()  # The memory must be freed without waiting for the cycle collector.
    try:
        menobit.quantize(model, calibration=batches[:2], **options)
        assert all(storage.expired() for storage in storage_refs)
        assert all(parameter() is None for parameter in parameter_refs)
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_quantize_unmaps_the_float_checkpoint(mutable_model):
    model, maps = load_original(mutable_model), Path("/proc/self/maps")
    assert str(mutable_model) in maps.read_text()
    menobit.quantize(model, method="nearest")
    assert str(mutable_model) not in maps.read_text()


def test_quantize_rejects_quantized_model_and_nan_weight():
    model = menobit.quantize(create_conv_model())
    with pytest.raises(MenobitError, match="already"):
        menobit.quantize(model)
    model = create_conv_model()
    model[6].weight.data[0, 0, 0] = torch.nan
    with pytest.raises(MenobitError, match=r"6\.weight holds NaN"):
        menobit.quantize(model)
