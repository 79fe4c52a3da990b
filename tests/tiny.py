"""Tiny random models of every family, with real tokenizers, and llama.cpp's outputs."""

import functools
import io
import json
import math
from contextlib import closing
from pathlib import Path

import sentencepiece
import torch
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GemmaTokenizer,
    GenerationConfig,
    LlamaTokenizer,
    TokenizersBackend,
)
from transformers.pytorch_utils import Conv1D

VOCAB_SIZE = 512  # a few more rows than tokens, as in real models
TRAINED_TOKEN_COUNT = 496
SLIDING_WINDOW = 16
TURN_START, TURN_END = "<|turn|>", "<|over|>"
CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "<|turn|>{{ message['role'] }}\n{{ message['content'] }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CORPUS = """\
The river rises in the northern hills, and it's there that the first mill was built in 1848.
They'll tell you the water isn't what it was; we've measured 12345 litres, then 2024, then 100.
def total(values):\n    result = 0\n    for value in values:\n        result += value\n
    return result  # (the sum)\n\n\nprint(total([10, 200, 3000]))\t// DON'T shout, camelCase!\r
Der Fluss entspringt über den Hügeln. La rivière naît près du café. El niño está aquí.
Река начинается на севере. 河流发源于北方的山。 川は北から流れる。 user assistant system
""".splitlines(keepends=True)

# For each family: its model type, its tokenizer type, and whether its head is tied by default.
_FAMILIES = {
    "llama": ("llama", "llama3", False),
    "mistral": ("mistral", "sentencepiece", False),
    "qwen2": ("qwen2", "qwen2", False),
    "qwen3": ("qwen3", "qwen2", True),
    "gemma2": ("gemma2", "gemma", True),
    "gemma3": ("gemma3_text", "gemma", True),
    "phi3": ("phi3", "sentencepiece", False),
    "gpt2": ("gpt2", "gpt2", True),
}
GGUF_FAMILIES = tuple(_FAMILIES)  # The GGUF target supports these.
_FAMILIES |= {
    "gemma": ("gemma", "gemma", True),
    **{name: (name, "gpt2", False) for name in ("granite", "olmo2", "smollm3", "starcoder2")},
}
ALL_FAMILIES = tuple(_FAMILIES)


def save_tiny_model(directory, family="llama", width=64, layers=2, tied=None, seed=0, **overrides):
    """Save a random float32 model. `tied=None` follows the family; overrides go to its config."""
    directory = Path(directory)
    model_type, tokenizer_type, is_tied_by_default = _FAMILIES[family]
    tokenizer = save_tokenizer(directory, tokenizer_type)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    settings = get_size_settings(family, width, layers) | ids | {"pad_token_id": None}
    settings["tie_word_embeddings"] = is_tied_by_default if tied is None else tied
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(model_type, **(settings | overrides))
        model = AutoModelForCausalLM.from_config(config)
        randomize_parameters(model, width, norm_mean=0.0 if "gemma" in family else 1.0)
    ids["eos_token_id"] = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(TURN_END)]
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.7, top_k=20, top_p=0.9, repetition_penalty=1.05, **ids
    )
    model.save_pretrained(directory)
    return directory


def get_size_settings(family, width, layers):
    if family == "gpt2":
        sizes = {"n_embd": width, "n_inner": 2 * width, "n_layer": layers, "n_head": 8}
        return sizes | {"vocab_size": VOCAB_SIZE, "n_positions": 1024}
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
    }
    gemma = {
        "head_dim": width // 4,
        "query_pre_attn_scalar": width // 4,
        "sliding_window": SLIDING_WINDOW,
        "layer_types": [("sliding_attention", "full_attention")[i % 2] for i in range(layers)],
    }
    family_settings = {
        "mistral": {"sliding_window": None},
        "qwen3": {"head_dim": width // 4},
        # The soft caps are low enough to change the logits.
        "gemma2": gemma | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 10.0},
        "gemma3": gemma,
        "gemma": {"head_dim": width // 4},
        "granite": {"residual_multiplier": 0.5, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
        "smollm3": {"no_rope_layer_interval": 2},
        "starcoder2": {"sliding_window": SLIDING_WINDOW},
        "phi3": {"original_max_position_embeddings": 1024},
    }
    return sizes | family_settings.get(family, {})


@torch.no_grad()
def randomize_parameters(model, width, norm_mean):
    """Use variance-preserving matrices, so that attention and logits are far from uniform."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if name.endswith("bias"):
            parameter.normal_(0, 0.2)
        elif parameter.ndim <= 1:
            parameter.normal_(norm_mean, 0.2)
        elif parameter is head or isinstance(owner, torch.nn.Embedding):
            parameter.normal_(0, 2 / math.sqrt(width))
        else:
            fan_in = len(parameter) if isinstance(owner, Conv1D) else parameter[0].numel()
            parameter.normal_(0, fan_in**-0.5)


def save_tokenizer(directory, tokenizer_type):
    directory.mkdir(parents=True, exist_ok=True)
    if tokenizer_type in ("sentencepiece", "gemma"):
        is_gemma = tokenizer_type == "gemma"
        (directory / "tokenizer.model").write_bytes(_train_sentencepiece(is_gemma))
        tokenizer_class = GemmaTokenizer if is_gemma else LlamaTokenizer
        tokenizer = tokenizer_class.from_pretrained(directory, add_bos_token=True)
    else:
        tokenizer = _train_byte_level_tokenizer(tokenizer_type)
    tokenizer.add_tokens([AddedToken(t, special=True) for t in (TURN_START, TURN_END)])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    return tokenizer


@functools.cache
def _train_sentencepiece(is_gemma):
    names = {"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    gemma = names | {"add_dummy_prefix": False, "user_defined_symbols": ["<mask>"]}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=TRAINED_TOKEN_COUNT,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **(gemma if is_gemma else {}),
    )
    return model.getvalue()


def _train_byte_level_tokenizer(tokenizer_type):
    backend = Tokenizer(BPE(ignore_merges=tokenizer_type == "llama3"))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = byte_level, decoders.ByteLevel()
    # Trained on whole lines, merges cross words, so that a wrong pre-tokenizer changes the ids.
    trainer = BpeTrainer(
        vocab_size=TRAINED_TOKEN_COUNT,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|begin_of_text|>"],
        max_token_length=5,
        show_progress=False,
    )
    backend.train_from_iterator([*CORPUS, "12345 2024 100"], trainer)
    if tokenizer_type == "gpt2":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        digits = r"\p{N}{1,3}" if tokenizer_type == "llama3" else r"\p{N}"
        words = pre_tokenizers.Split(Regex(WORD_PATTERN % digits), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, byte_level])
    bos = {"gpt2": "<|endoftext|>", "llama3": "<|begin_of_text|>", "qwen2": None}[tokenizer_type]
    if tokenizer_type == "qwen2":
        backend.normalizer = normalizers.NFC()
    if tokenizer_type == "llama3":
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return TokenizersBackend(tokenizer_object=backend, bos_token=bos, eos_token="<|endoftext|>")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def open_in_llama_cpp(path, **options):
    import llama_cpp

    return closing(llama_cpp.Llama(str(path), verbose=False, n_threads=1, **options))


def tokenize_with_llama_cpp(path, texts):
    """Return llama.cpp's token ids for each text, with BOS and EOS as the metadata specifies."""
    with open_in_llama_cpp(path, vocab_only=True) as model:
        return [model.tokenize(text.encode(), add_bos=True, special=True) for text in texts]


def compute_llama_cpp_logits(path, ids, context_length=256):
    """Return llama.cpp's logits, `[tokens, vocab_size]`, computed with a float32 KV cache."""
    options = {"n_ctx": context_length, "n_threads_batch": 1, "type_k": 0, "type_v": 0}
    with open_in_llama_cpp(path, logits_all=True, **options) as model:
        model.eval([int(token) for token in ids])
        return torch.tensor(model.scores[: len(ids)])
