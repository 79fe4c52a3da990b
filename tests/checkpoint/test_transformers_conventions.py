"""Parameter counts, `is_quantized`, `load`'s options, task classes and sentence-transformers."""

import pytest
import torch
import transformers
from networks import create_model_and_batch
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny import save_tokenizer
from transformers import AutoModelForCausalLM
from transformers.trainer_utils import validate_quantization_for_training

import menobit
from menobit import MenobitConfig, MenobitError
from menobit.nn.packed_layers import find_packed_matrices

ENCODER_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


@pytest.fixture(scope="module")
def checkpoint(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint") / "packed"
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    menobit.save(menobit.quantize(model, method="nearest"), directory)
    return directory


@pytest.mark.parametrize("family", ["bert", "mixtral", "whisper"])
def test_counts_and_is_quantized_are_right_from_every_source(family, tmp_path):
    original = create_model_and_batch(family)[0]
    model_class, counts = type(original), [original.num_parameters(False, x) for x in (False, True)]
    original.save_pretrained(tmp_path / "float")
    menobit.save(menobit.quantize(original, "int4", method="nearest"), tmp_path / "packed")
    config, size = MenobitConfig("int4", method="nearest"), original.quantization_report.bytes
    float_model = model_class.from_pretrained(tmp_path / "float")
    buffer_size = sum(buffer.nbytes for buffer in float_model.buffers())
    for model in (
        original,
        model_class.from_pretrained(tmp_path / "float", quantization_config=config),
        model_class.from_pretrained(tmp_path / "packed"),
        menobit.load(tmp_path / "packed"),
        menobit.load(tmp_path / "packed", into=float_model),
    ):
        assert model.is_quantized and model.quantization_method == "menobit"
        assert [model.num_parameters(), model.num_parameters(exclude_embeddings=True)] == counts
        trainable_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        assert model.num_parameters(only_trainable=True) == trainable_count
        assert model.get_memory_footprint(return_buffers=False) == size
        assert model.get_memory_footprint() == size + buffer_size
        assert model.half().dtype == torch.float16 and model.float().dtype == torch.float32
        with pytest.raises(ValueError, match="attach trainable adapters"):
            validate_quantization_for_training(model)
        model.dequantize()
        assert not model.is_quantized and not model.base_model.is_quantized
        assert model.num_parameters() == counts[0]


def test_other_quantization_methods_still_refuse_half():
    model = create_model_and_batch("gpt2")[0]
    model.is_quantized, model.quantization_method = True, "bitsandbytes"
    with pytest.raises(ValueError, match="not supported for quantized"):
        model.half()


def test_load_takes_the_options_of_from_pretrained(checkpoint):
    assert menobit.load(checkpoint, dtype="auto").config._attn_implementation == "sdpa"
    model = menobit.load(
        checkpoint.parent,
        subfolder=checkpoint.name,
        device_map="auto",
        attn_implementation="eager",
        output_attentions=True,
        torch_dtype=torch.bfloat16,
        local_files_only=True,
    )
    attention = model(torch.arange(5)[None]).attentions[0]
    assert (attention.shape, attention.dtype) == ((1, 8, 5, 5), torch.bfloat16)
    for message, options in {
        "offloaded": {"device_map": {"": "disk"}},
        "not both": {"device": "cpu", "device_map": "cpu"},
        "quick": {"attn_implementation": "quick"},
        "misspelt": {"misspelt": 1},
        "already quantized": {"quantization_config": MenobitConfig()},
        "device_map cannot be used with `into`": {"into": model, "device_map": "cpu"},
    }.items():
        with pytest.raises(MenobitError, match=message):
            menobit.load(checkpoint, **options)


def test_load_reads_a_hub_name_from_cache_dir(checkpoint, tmp_path):
    repository, commit = tmp_path / "models--owner--packed", "0" * 40
    (repository / "snapshots").mkdir(parents=True)
    checkpoint.copy(repository / "snapshots" / commit)
    options = {"cache_dir": tmp_path, "local_files_only": True, "revision": commit}
    assert menobit.load("owner/packed", **options).is_quantized
    with pytest.raises(MenobitError, match="owner/absent is neither"):
        menobit.load("owner/absent", **options)


@pytest.mark.parametrize(
    "name", ["BertModel", "BertForSequenceClassification", "ViTModel", "ViTForImageClassification"]
)
def test_load_returns_the_saved_class(name, tmp_path):
    model_class, is_text = getattr(transformers, name), name.startswith("Bert")
    sizes = {"vocab_size": 96} if is_text else {"image_size": 16, "patch_size": 8}
    model_class(model_class.config_class(**ENCODER_SIZES, **sizes)).save_pretrained(tmp_path / "a")
    model = model_class.from_pretrained(tmp_path / "a", quantization_config=MenobitConfig("int4"))
    model.save_pretrained(tmp_path / "packed")
    loaded = menobit.load(tmp_path / "packed")
    inputs = torch.arange(8)[None] if is_text else torch.randn(1, 3, 16, 16)
    assert type(loaded) is model_class and torch.equal(loaded(inputs)[0], model(inputs)[0])


@pytest.mark.parametrize("wrapper_class", [SentenceTransformer, CrossEncoder])
def test_sentence_transformers_quantizes_saves_and_loads(wrapper_class, tmp_path):
    config = transformers.BertConfig(**ENCODER_SIZES, vocab_size=512, num_labels=1)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "float")
    tokenizer = save_tokenizer(tmp_path / "float", "gpt2")
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, None
    (tmp_path / "float" / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(tmp_path / "float")

    def compute_outputs(model):
        if wrapper_class is CrossEncoder:
            return model.predict(
                [("a river", "the mill"), ("sum", "total")], convert_to_tensor=True
            )
        return model.encode(["a river", "the first mill"], convert_to_tensor=True)

    original = wrapper_class(str(tmp_path / "float"))
    options = {"quantization_config": MenobitConfig("int8")}
    model = wrapper_class(str(tmp_path / "float"), model_kwargs=options)
    model.save(str(tmp_path / "packed"), create_model_card=False)
    loaded = wrapper_class(str(tmp_path / "packed"))
    assert find_packed_matrices(loaded).keys() == find_packed_matrices(model).keys() != set()
    outputs = compute_outputs(loaded)
    assert torch.equal(outputs, compute_outputs(model))
    torch.testing.assert_close(outputs, compute_outputs(original), atol=0.02, rtol=0)
