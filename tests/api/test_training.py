"""Quantization-aware training and FP8 training."""

import copy

import pytest
import torch
from jobs import load_original
from sklearn.datasets import load_digits
from torch import nn
from transformers import Trainer, TrainingArguments

import menobit
from menobit import MenobitError


def load_digit_splits():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    permutation = torch.randperm(len(labels))
    return [
        (images[indices].float() / 16, labels[indices])
        for indices in (permutation[:1300], permutation[1300:])
    ]


def create_classifier():
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    )


def train_classifier(model, images, labels, step_count=300):
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(step_count):
        batch = torch.randint(len(labels), (128,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model


def compute_accuracy(model, images, labels):
    return float((model(images).argmax(1) == labels).float().mean())


def test_int2_qat_recovers_most_accuracy_lost_by_rtn():
    train_set, test_set = load_digit_splits()
    model = train_classifier(create_classifier(), *train_set)
    original = compute_accuracy(model, *test_set)
    rtn = compute_accuracy(
        menobit.quantize(copy.deepcopy(model), "int2", method="nearest"), *test_set
    )
    trained_outputs = train_classifier(menobit.prepare_qat(model, "int2"), *train_set)(test_set[0])
    menobit.convert(model)
    assert rtn < original - 0.05
    assert compute_accuracy(model, *test_set) - rtn > 0.8 * (original - rtn)
    assert torch.equal(model(test_set[0]), trained_outputs)
    assert len(model[0].weight[0].unique()) == 3


class TiedHeadModel(nn.Module):
    """Attention, a convolution, and a head that reads the embedding's weight directly."""

    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(50, 32), nn.Conv1d(32, 32, 1)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)

    def forward(self, ids):
        return self.layer(self.conv(self.embedding(ids).mT).mT) @ self.embedding.weight.T


@pytest.mark.parametrize(
    "format", ["int3-g20-asym", "int4-offset-away", "nvfp4", "fp8-e4m3", "q4_0"]
)
@pytest.mark.parametrize("activations", [None, "int8"])
def test_converted_model_matches_qat_forward(format, activations):
    original, ids = TiedHeadModel(), torch.randint(50, (4, 9))
    model = copy.deepcopy(
        menobit.prepare_qat(copy.deepcopy(original), format, activations=activations)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model(ids).square().mean().backward()
    optimizer.step()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert model.state_dict().keys() == original.state_dict().keys()
    trained = model(ids)
    assert torch.equal(menobit.convert(model)(ids), trained)
    tensor = model.quantization_report.layers["layer.self_attn.out_proj.weight"].tensor
    assert torch.equal(tensor.dequantize(), model.layer.self_attn.out_proj.weight)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_convert_preserves_inference_outputs_exactly(grad_mode, dtype, batch_size):
    model, ids = (
        menobit.prepare_qat(TiedHeadModel().to(dtype), "int3"),
        torch.randint(50, (batch_size, 9)),
    )
    with grad_mode():
        expected = model(ids)
    menobit.convert(model)
    with grad_mode():
        assert torch.equal(model(ids), expected)


def test_gradient_passes_straight_through_except_where_clipped():
    layer, inputs = nn.Linear(64, 1, bias=False), torch.randn(64)
    layer.weight.data[0, 7] = 5
    master_weight = layer.weight.detach().clone()
    menobit.prepare_qat(layer, "int4")(inputs).backward()
    assert torch.equal(layer.weight.grad[0], inputs.index_fill(0, torch.tensor(7), 0))
    assert torch.equal(layer.weight, master_weight)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_qat_trains_and_resumes_with_transformers_trainer(tiny_model, tmp_path, family):
    model, ids = load_original(tiny_model(family)).requires_grad_(), torch.randint(256, (8, 32))
    menobit.prepare_qat(model, "int4-g32")
    before = model(ids, labels=ids).loss
    arguments = TrainingArguments(
        tmp_path,
        max_steps=10,
        learning_rate=1e-3,
        gradient_checkpointing=True,
        use_cpu=True,
        save_steps=10,
    )
    dataset = [{"input_ids": row, "labels": row} for row in ids]
    Trainer(model, arguments, train_dataset=dataset).train()
    trained = model.eval()(ids, labels=ids)
    resumed = menobit.prepare_qat(load_original(tmp_path / "checkpoint-10"), "int4-g32")
    assert trained.loss < 0.8 * before
    assert torch.equal(resumed(ids).logits, trained.logits)
    assert torch.equal(menobit.convert(model)(ids).logits, trained.logits)


def test_convert_uses_weights_loaded_after_prepare_qat():
    model, inputs = menobit.prepare_qat(create_classifier(), "int3"), torch.randn(5, 64)
    model.load_state_dict(create_classifier().state_dict(), assign=True)
    expected = model(inputs)
    assert torch.equal(menobit.convert(model)(inputs), expected)


@torch.no_grad()
def test_interrupted_convert_can_be_retried(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    model, ids = (
        menobit.prepare_qat(TiedHeadModel(), "int3", activations="int8"),
        torch.arange(9)[None],
    )
    expected, master_weights = model(ids), copy.deepcopy(model.state_dict())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("menobit.api.training.attach_hf_quantizer", interrupt)
        menobit.convert(model)
    torch.testing.assert_close(model.state_dict(), master_weights, atol=0, rtol=0)
    assert torch.equal(model(ids), expected) and torch.equal(menobit.convert(model)(ids), expected)


def test_fp8_layers_are_not_bypassed_by_fused_encoder():
    layer = menobit.prepare_fp8(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval())
    expected = layer(inputs := torch.randn(2, 5, 32))
    with torch.no_grad():
        torch.testing.assert_close(layer(inputs), expected, atol=2e-3, rtol=0)


def test_fp8_training_matches_torch_casts():
    def cast_to_fp8(values, dtype):
        scale = values.abs().max() / torch.finfo(dtype).max
        return (values.detach() / scale).to(dtype).float() * scale

    layer = menobit.prepare_fp8(nn.Linear(48, 24))
    inputs, gradient = torch.randn(10, 48, requires_grad=True), torch.randn(10, 24)
    outputs = layer(inputs)
    outputs.backward(gradient)
    x, w = (cast_to_fp8(values, torch.float8_e4m3fn) for values in (inputs, layer.weight))
    g = cast_to_fp8(gradient, torch.float8_e5m2)
    torch.testing.assert_close(
        [outputs, inputs.grad, layer.weight.grad], [x @ w.T + layer.bias, g @ w, g.T @ x]
    )


def test_block_scales_preserve_small_gradients():
    errors = {}
    for recipe in ("e5m2", "block"):
        torch.manual_seed(0)
        layer, inputs = nn.Linear(256, 256), torch.randn(4, 256, requires_grad=True)
        gradient = torch.randn(4, 256) * torch.tensor([[1e10], [1], [1], [1]])
        menobit.prepare_fp8(layer, gradients=recipe)(inputs).backward(gradient)
        reference = gradient[1:] @ layer.weight
        errors[recipe] = (inputs.grad[1:] - reference).norm() / reference.norm()
    assert errors["block"] < 0.05 < 0.5 < errors["e5m2"]


@pytest.mark.parametrize("gradients", ["e5m2", "block"])
def test_fp8_training_converges(gradients):
    train_set, test_set = load_digit_splits()
    model = train_classifier(
        menobit.prepare_fp8(create_classifier(), gradients=gradients), *train_set
    )
    assert compute_accuracy(model, *test_set) > 0.94


def test_training_rejects_invalid_arguments():
    for call, message in (
        (lambda m: menobit.prepare_qat(m, "int4-keep2"), "outliers"),
        (lambda m: menobit.prepare_qat(m, "int4", activations="int8-static"), "static"),
        (lambda m: menobit.quantize(menobit.prepare_qat(m, "int4")), "already"),
        (lambda m: menobit.prepare_fp8(m, gradients="e4m3"), "e5m2 or block"),
        (menobit.convert, "prepare_qat"),
    ):
        with pytest.raises(MenobitError, match=message):
            call(create_classifier())
