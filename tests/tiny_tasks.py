"""Tiny random embedders, scorers and classifiers, and their outputs in other libraries."""

import json
import string
import wave
from dataclasses import replace

import numpy as np
import torch
import transformers
from PIL import Image
from tiny import (
    CORPUS,
    VOCAB_SIZE,
    get_size_settings,
    open_in_llama_cpp,
    randomize_parameters,
    save_tokenizer,
)
from tokenizers import processors

import menobit

TEXTS = [line.strip() for line in CORPUS if len(line) > 40][:5]
WIDTH = 64
_SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}
_SEQUENCE_SIZES = {"d_model": WIDTH, "vocab_size": VOCAB_SIZE} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 128))
}
_IMAGE_SIZES = _SIZES | {"image_size": 32, "patch_size": 8}
_SETTINGS = {
    "bart": _SEQUENCE_SIZES,
    "clip": {"text_config": _SIZES | {"vocab_size": VOCAB_SIZE}, "vision_config": _IMAGE_SIZES},
    "distilbert": {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 128},
    "modernbert": _SIZES | {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 0},
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
    "t5": {
        "d_model": WIDTH,
        "d_kv": 16,
        "d_ff": 128,
        "num_layers": 1,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "vit": _IMAGE_SIZES,
    "wav2vec2": _SIZES | {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16},
    "whisper": _SEQUENCE_SIZES
    | {
        "num_mel_bins": 16,
        "max_source_positions": 50,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    },
}
# For each decoder, its family in tiny.py and its tokenizer.
_DECODERS = {
    "gemma2": ("gemma2", "gemma"),
    "gemma3_text": ("gemma3", "gemma"),
    "llama": ("llama", "llama3"),
    "mistral": ("mistral", "sentencepiece"),
    "qwen2": ("qwen2", "qwen2"),
    "qwen3": ("qwen3", "qwen2"),
}


def save_task_model(directory, architecture, pooling=None, dense_sizes=(), **overrides):
    """With `pooling`, it is a sentence-transformers model, with a Dense for each further size."""
    directory.mkdir(parents=True)
    model_class = getattr(transformers, architecture)
    model_type = model_class.config_class.model_type
    is_chat = model_type in _DECODERS and not pooling
    settings = _SETTINGS.get(model_type, _SIZES) | _save_preprocessors(
        directory, model_type, is_chat
    )
    if model_type in _DECODERS:
        settings |= get_size_settings(_DECODERS[model_type][0], WIDTH, 2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings | overrides))
        randomize_parameters(model, WIDTH, norm_mean=0.0 if "gemma" in model_type else 1.0)
        model.save_pretrained(directory)
        if pooling:
            _save_sentence_modules(directory, pooling, dense_sizes)
    return directory


def _save_preprocessors(directory, model_type, is_chat):
    """Return the settings that the config shares with them."""
    if model_type in ("clip", "resnet", "vit"):
        processor = {"image_processor_type": "ViTImageProcessor", "size": 32}
        (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    if model_type == "whisper":
        extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
        extractor.save_pretrained(directory)
    if model_type == "wav2vec2":
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    if model_type in ("resnet", "vit", "wav2vec2"):
        return {}
    if model_type in ("bert", "distilbert"):
        letters = string.ascii_letters + string.digits
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation]
        words += ["the", "The", "river", "##er", *(f"##{letter}" for letter in letters)]
        vocabulary = {word: index for index, word in enumerate(words)}
        tokenizer_class = getattr(
            transformers, {"bert": "Bert", "distilbert": "DistilBert"}[model_type] + "Tokenizer"
        )
        tokenizer = tokenizer_class(vocabulary, do_lower_case=model_type == "bert")
    else:
        tokenizer = save_tokenizer(directory, _DECODERS.get(model_type, ("", "gpt2"))[1])
        tokenizer.pad_token = tokenizer.pad_token or "<think>"
        end = "<|endoftext|>", 0
        if model_type == "qwen3":  # as Qwen3-Embedding's does
            template = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[end])
            tokenizer.backend_tokenizer.post_processor = template
        elif model_type not in _DECODERS:
            template = processors.RobertaProcessing(
                end, ("<|begin_of_text|>", 1), add_prefix_space=False
            )
            tokenizer.backend_tokenizer.post_processor = template
            tokenizer.add_special_tokens({"pad_token": "<pad>", "mask_token": "<mask>"})
    tokenizer.save_pretrained(directory)
    if not is_chat:
        (directory / "chat_template.jinja").unlink(missing_ok=True)
    ids = {
        f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")
    }
    if "roberta" in model_type:  # its positions start after the padding token's id
        ids["max_position_embeddings"] = 1024
    return ids | {"vocab_size": VOCAB_SIZE}


def _save_sentence_modules(directory, pooling, dense_sizes):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    sizes = [WIDTH, *dense_sizes]
    dense = [modules.Dense(*pair, False, None) for pair in zip(sizes, dense_sizes, strict=False)]
    first = modules.Transformer(str(directory)), modules.Pooling(WIDTH, pooling)
    model = SentenceTransformer(modules=[*first, *dense, modules.Normalize()], device="cpu")
    model.save(str(directory), create_model_card=False)


def save_images(directory, count=12):
    directory.mkdir(parents=True)
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 8, 8, 3))):
        Image.fromarray(pixels.astype("u1")).resize((40, 48)).save(directory / f"{index}.png")
    return directory


def save_wave(path, waveform, sampling_rate=16_000):
    """`waveform` is `[samples, channels]`, from -1 to 1."""
    with wave.open(str(path), "wb") as file:
        file.setparams((waveform.shape[1], 2, sampling_rate, 0, "NONE", ""))
        file.writeframes((waveform * 32767).astype("<i2").tobytes())


def save_audio(directory, count=5):
    directory.mkdir(parents=True)
    for index in range(count):
        times = np.linspace(0, 1, 16_000)[:, None]
        save_wave(directory / f"{index}.wav", np.sin(1000 * (index + 1) * times**2) / 2)
    return directory


def plan_briefly(model, output, sample_count=12, effort="fast", **options):
    """Keep every stage, but calibrate on a few samples, and score one domain."""
    plan = menobit.plan(model, output, effort=effort, **options)
    domain, held_out = next(iter(plan.dataset.held_out.items()))
    samples = plan.dataset.samples[:sample_count]
    dataset = replace(plan.dataset, samples=samples, held_out={domain: held_out[:16]})
    return replace(plan, dataset=dataset)


def compute_original_outputs(directory):
    """Return each of `TEXTS`' embedding, from sentence-transformers, or else its logits."""
    if (directory / "modules.json").exists():
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(str(directory), device="cpu")
        return model.encode(TEXTS, batch_size=1, convert_to_tensor=True).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    with torch.no_grad():
        return torch.cat([model(**tokenizer(t, return_tensors="pt")).logits for t in TEXTS]).float()


def compute_llama_cpp_outputs(path, width):
    """Return the pooled outputs for `TEXTS`, which llama.cpp tokenizes itself."""
    with open_in_llama_cpp(path, embedding=True, n_ctx=512, n_threads_batch=1) as model:
        return torch.tensor([model.embed(text)[:width] for text in TEXTS])


def compute_relative_error(actual, expected):
    """Relative to the differences between samples, which a constant output would not have."""
    return float((actual - expected).norm() / (expected - expected.mean(0)).norm())
