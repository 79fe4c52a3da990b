"""Packed layers, compared with float layers that hold the dequantized weights."""

import copy
import io
import pickle
from dataclasses import replace

import pytest
import torch
from networks import AttentionModel, create_conv_model, create_model_and_batch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)
from transformers.pytorch_utils import Conv1D

import menobit
from menobit import MenobitError
from menobit.nn.packed_layers import find_packed_matrices
from menobit.nn.weight_view import WeightView

IDS = torch.arange(18).view(2, 9)


class DoubledLinear(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class MixedModel(nn.Module):
    """A tied head, GPT-2's Conv1D, a subclass, a convolution and a layer that is never called."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(40, 64), nn.Linear(64, 40, bias=False)
        self.head.weight = self.embedding.weight
        self.linear, self.doubled, self.uncalled = (
            nn.Linear(64, 64),
            DoubledLinear(64, 64),
            nn.Linear(64, 64),
        )
        self.transposed, self.conv = Conv1D(64, 64), nn.Conv1d(64, 64, 1)

    def forward(self, ids):
        x = self.embedding(ids)
        x = x + self.transposed(self.doubled(self.linear(x.to(self.linear.weight.dtype))))
        return self.head(self.conv(x.mT).mT + x @ self.uncalled.weight.T)


def pack_model(model, **options):
    return menobit.quantize(model, "int8", method="nearest", **options)


def create_float_copy(model):
    return menobit.dequantize(copy.deepcopy(model))


def assert_close(actual, expected, tolerance=0.02):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).float().norm() <= tolerance * expected.float().norm()


@pytest.fixture
def model():
    return pack_model(MixedModel())


@pytest.fixture
def decoded_shapes(monkeypatch):
    """Record the shape of module `WeightView` that is decoded in full."""
    shapes, materialize = [], WeightView.materialize
    monkeypatch.setattr(
        WeightView, "materialize", lambda view: shapes.append(view.shape) or materialize(view)
    )
    return shapes


@pytest.mark.parametrize(
    ("arithmetic", "tolerance"), [("int8", 0.02), ("float", 1e-5), ("exact", 0)]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("create_model", "shape"),
    [(MixedModel, None), (AttentionModel, (2, 32, 64)), (create_conv_model, (2, 3, 24, 24))],
)
def test_packed_layers_match_dequantized_layers(create_model, shape, mode, arithmetic, tolerance):
    model = pack_model(create_model().eval(), arithmetic=arithmetic)
    inputs = torch.randn(shape) if shape else IDS
    reference = create_float_copy(model.requires_grad_(False))
    with mode():
        is_fused = (
            create_model is AttentionModel
        )  # torch has a fast path for frozen float attention
        assert_close(model(inputs), reference(inputs), tolerance + 1e-5 * is_fused)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_matmuls_do_not_decode_and_convolutions_save_no_decoded_weight(model, mode, decoded_shapes):
    with mode():
        outputs = model(IDS)
        functional.linear(functional.embedding(IDS, model.head.weight), model.embedding.weight)
        strided = torch.randn(2, 64, 5).mT
        assert_close(
            strided @ model.uncalled.weight.T, strided.contiguous() @ model.uncalled.weight.T
        )
    assert decoded_shapes == [(64, 64, 1)] * outputs.requires_grad
    if outputs.requires_grad:
        outputs.sum().backward()
        assert (64, 64, 1) in decoded_shapes[1:]


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda m: m.to(torch.bfloat16), torch.bfloat16),
        (lambda m: m.half(), torch.float16),
        (lambda m: m.type(torch.float16), torch.float16),
        (lambda m: m.to("cpu", torch.float64), torch.float64),
        (lambda m: m.double().float().cpu().share_memory(), torch.float32),
    ],
)
def test_dtype_conversion_preserves_packed_bytes_and_ties(model, convert, dtype):
    before, reference = (
        model.state_dict()["embedding.weight"].clone(),
        convert(create_float_copy(model)),
    )
    convert(model)
    assert model.head.weight is model.embedding.weight and model.head.weight.dtype == dtype
    assert torch.equal(model.state_dict()["embedding.weight"], before)
    assert_close(model(IDS), reference(IDS))


@pytest.mark.parametrize("assign", [False, True])
def test_meta_model_infers_shapes_and_reloads_from_state_dict(model, assign):
    expected = model(IDS)
    torch.save(model.state_dict(), file := io.BytesIO())
    assert model.state_dict().keys() == MixedModel().state_dict().keys()
    outputs = model.to("meta")(IDS.to("meta"))
    assert outputs.is_meta and outputs.shape == expected.shape and model.linear.weight.is_meta
    model = model if assign else model.to_empty(device="cpu")
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert torch.equal(model(IDS), expected)


def test_load_state_dict_updates_scales_and_rejects_other_formats():
    def create_calibrated_layer(scale):
        inputs = scale * torch.randn(2, 64, 9)
        options = {"activations": "int8-static", "transform": "smoothquant"}
        return pack_model(nn.Conv1d(64, 8, 1), calibration=inputs, **options), inputs

    (first, _), (second, inputs) = create_calibrated_layer(1), create_calibrated_layer(50)
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(inputs), second(inputs))
    first, second = (menobit.quantize(nn.Linear(64, 8), f) for f in ("int4-g64", "int4-g64-bf16"))
    with pytest.raises(MenobitError, match="was saved as"):
        first.load_state_dict(second.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        first.load_state_dict(nn.Linear(64, 8).state_dict())


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_has_equal_outputs_and_shares_no_memory(copy_model):
    model = pack_model(MixedModel(), activations="int8")
    expected, clone = model(IDS), copy_model(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert torch.equal(clone(IDS), expected) and clone.head.weight is clone.embedding.weight
    assert isinstance(clone.doubled, DoubledLinear) and isinstance(clone.transposed, Conv1D)


@pytest.mark.parametrize(
    "options",
    [{}, {"arithmetic": "exact"}, {"activations": "int8", "transform": "hadamard"}],
    ids=str,
)
def test_compile_fullgraph_matches_eager_outputs_and_gradients(options):
    torch.compiler.reset()
    model = pack_model(MixedModel(), **options)
    actual = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS)
    expected = model(IDS)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), model.linear.bias)[0] for y in (actual, expected)))


@pytest.mark.parametrize("activations", [None, "int8"])
def test_attention_compiles_with_fullgraph(activations):
    torch.compiler.reset()
    model = pack_model(nn.TransformerEncoderLayer(64, 4, 64).eval(), activations=activations)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(inputs := torch.randn(5, 2, 64)), model(inputs))


def test_custom_operators_pass_opcheck(model):
    matrix, operators = model.linear.get_packed_matrix("weight"), torch.ops.menobit
    inputs = torch.randn(2, 3, 64, requires_grad=True)
    key = replace(matrix.packing, activations="int8").key
    for operator, *arguments in (
        (operators.linear, inputs, model.linear.bias),
        (operators.linear, inputs.detach().bfloat16().transpose(0, 1), None),
        (operators.linear_gradient, inputs.detach()),
        (operators.decode, IDS),
        (operators.decode, None),
        (operators.round_inputs, inputs),
    ):
        axis = [-1] if operator is operators.round_inputs else []
        results = torch.library.opcheck(operator, (matrix.data, *arguments, key, *axis))
        assert set(results.values()) == {"SUCCESS"}


def test_model_packed_in_inference_mode_works_outside_it():
    model = MixedModel()
    with torch.inference_mode():
        expected, weight = pack_model(model)(IDS), model.uncalled.weight
    (outputs := model(IDS)).sum().backward()
    assert torch.equal(outputs, expected) and model.linear.bias.grad.any()
    with torch.inference_mode():
        assert weight.T.shape == (64, 64)


def test_autocast_dtypes_match_float_layers(model):
    reference, inputs = create_float_copy(model), torch.randn(3, 64)
    with torch.autocast("cpu"):
        for name in ("linear", "transposed", "head"):
            assert_close(model.get_submodule(name)(inputs), reference.get_submodule(name)(inputs))
        actual, expected = model(IDS), reference(IDS)
    assert_close(actual, expected)
    actual.sum().backward()
    expected.sum().backward()
    assert_close(model.linear.bias.grad, reference.linear.bias.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"transform": "hadamard", "activations": "int8"}], ids=str)
def test_gradients_reach_inputs_and_biases(dtype, options):
    for layer in (nn.Linear(64, 24), Conv1D(24, 64)):
        pack_model(layer.to(dtype), **options)
        inputs, gradient = torch.randn(2, 5, 64).to(dtype), torch.randn(2, 5, 24).to(dtype)
        actual, expected = (
            torch.autograd.grad(module(inputs.requires_grad_()), (inputs, module.bias), gradient)
            for module in (layer, create_float_copy(layer))
        )
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, 1e-5 if dtype == torch.float32 else 0.01)


def test_forward_mode_tangent_is_rejected(model):
    inputs = torch.randn(2, 64)
    with torch.no_grad(), forward_ad.dual_level():
        model.linear(inputs)
        with pytest.raises(MenobitError, match="dequantize"):
            model.linear(forward_ad.make_dual(inputs, inputs))


def test_embedding_preserves_options_and_checks_indices():
    embedding = pack_model(nn.Embedding(40, 64, padding_idx=3, max_norm=2.0))
    assert_close(embedding(IDS), create_float_copy(embedding)(IDS), 1e-6)
    assert not embedding(torch.tensor(3)).any() and embedding(IDS[:0]).shape == (0, 9, 64)
    for index in (40, -1):
        with pytest.raises((IndexError, MenobitError)):
            embedding(torch.tensor([index]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["linear", "transposed"])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w[3:40:2, 5],
        lambda w: w.T.reshape(-1)[70:99],
        lambda w: w.chunk(4, 1)[2].contiguous(),
        lambda w: w[IDS],
        lambda w: torch.eye(64) @ w[:, :8],
        lambda w: torch.cat([w, w.half().float()]),
        lambda w: torch.tensor(w[2].tolist()) + torch.tensor(w.numpy()),
        lambda w: copy.deepcopy(w).mul_(2),
    ],
)
def test_weight_view_reads_match_the_float_weight(model, name, read, mode):
    weight, reference = (
        model.get_parameter(f"{name}.weight"),
        getattr(create_float_copy(model), name).weight.data,
    )
    with mode():
        assert torch.equal(read(weight), read(reference))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.weight.mul_(2),
        lambda m: m.weight.data[3].zero_(),
        lambda m: m.weight.reshape(-1).chunk(2)[0].zero_(),
        lambda m: m.weight.__setitem__(IDS, 0),
        lambda m: m.weight.requires_grad_(),
        lambda m: m.reset_parameters(),
        lambda m: torch.neg(torch.eye(64), out=m.weight),
        lambda m: torch._foreach_zero_([m.weight]),
        lambda m: setattr(m.weight, "data", torch.eye(64)),
        lambda m: setattr(m, "weight", nn.Parameter(torch.eye(64))),
        lambda m: setattr(m, "weight", m.weight.T),
    ],
)
def test_weight_view_rejects_writes(model, write, mode):
    with mode(), pytest.raises(MenobitError, match="dequantize"):
        write(model.linear)


@pytest.mark.parametrize("family", ["t5", "whisper", "gemma3_text", "gpt2", "olmo"])
def test_generate_matches_the_dequantized_model(family, decoded_shapes):
    model, batch = create_model_and_batch(family)
    pack_model(model, arithmetic="float").tie_weights()
    reference, options = create_float_copy(model), {"max_new_tokens": 4, "do_sample": False}
    assert_close(model(**batch).logits, reference(**batch).logits, 1e-5)
    batch.pop("decoder_input_ids", None)
    decoded_shapes.clear()
    assert torch.equal(model.generate(**batch, **options), reference.generate(**batch, **options))
    assert family == "whisper" or not decoded_shapes
    with pytest.raises(MenobitError, match="dequantize"):
        model.resize_token_embeddings(128)


def test_dequantize_restores_classes_names_ties_and_requires_grad():
    for requires_grad in (True, False):
        original = MixedModel().requires_grad_(requires_grad)
        model = menobit.dequantize(pack_model(copy.deepcopy(original)))
        assert repr(model) == repr(original) and model.head.weight is model.embedding.weight
        for new, old in zip(model.named_parameters(), original.named_parameters(), strict=True):
            assert new[0] == old[0] and new[1].requires_grad == requires_grad
            assert_close(new[1], old[1], 0.01)
    with pytest.raises(MenobitError, match="no packed layers"):
        menobit.dequantize(model)


@pytest.mark.parametrize(
    ("family", "layers"), [("llama", ["q_proj", "down_proj"]), ("gpt2", ["c_attn", "c_proj"])]
)
def test_lora_trains_saves_and_merges_only_after_dequantize(tiny_model, tmp_path, family, layers):
    base = menobit.quantize(AutoModelForCausalLM.from_pretrained(tiny_model(family)), "int4")
    menobit.save(base, tmp_path / "base")
    config = LoraConfig(target_modules=layers, lora_alpha=32, fan_in_fan_out=family == "gpt2")
    model = get_peft_model(menobit.load(tmp_path / "base"), config)
    settings = {"max_steps": 10, "learning_rate": 1e-2, "gradient_checkpointing": True}
    arguments = TrainingArguments(tmp_path, use_cpu=True, save_steps=10, **settings)
    Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in IDS]).train()
    trained = model.eval()(IDS, labels=IDS)
    assert trained.loss < 0.7 * base(IDS, labels=IDS).loss
    after, before = (find_packed_matrices(module).values() for module in (model, base))
    assert all(torch.equal(new.data, old.data) for new, old in zip(after, before, strict=True))

    reloaded = PeftModel.from_pretrained(base, tmp_path / "checkpoint-10")
    for safe_merge in (False, True):
        with pytest.raises(MenobitError, match="dequantize"):
            reloaded.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(reloaded(IDS).logits, trained.logits)
    assert_close(menobit.dequantize(reloaded).merge_and_unload()(IDS).logits, trained.logits, 0.05)


@pytest.mark.parametrize(
    ("model_class", "name", "settings"),
    [
        (AutoModelForSequenceClassification, "score", {"task_type": "SEQ_CLS"}),
        (AutoModelForCausalLM, "lm_head", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_peft_modules_to_save_train_and_reload(tiny_model, tmp_path, model_class, name, settings):
    base = pack_model(model_class.from_pretrained(tiny_model("llama"), pad_token_id=0))
    assert f"{name}.weight" in base.state_dict() and base.get_submodule(name).packings
    model = get_peft_model(copy.deepcopy(base), LoraConfig(target_modules=["q_proj"], **settings))
    assert_close(model(IDS).logits, base(IDS).logits)
    model(IDS).logits.square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not torch.allclose(getattr(model, name).weight, getattr(base, name).weight, atol=1e-3)
    model.save_pretrained(tmp_path)
    assert torch.equal(PeftModel.from_pretrained(base, tmp_path)(IDS).logits, model(IDS).logits)
