"""Models with the shapes of published ones, random weights and a locally trained tokenizer."""

import json
import math

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend

from menobit.data.bundled import iterate_bundled_calibration

CONFIGS = {
    "llama-3-8b": {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
}
_SHARED_SETTINGS = {
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_TRAINED_TOKEN_COUNT = 16_384  # more than the width, so that the first Hessians have full rank


def read_corpus():
    return [sample for sample in iterate_bundled_calibration() if isinstance(sample, str)]


def save_random_models(directory, name, depths, scale, device):
    """Save a bfloat16 model of each depth, with sizes × `scale`. Return their directories."""
    sizes = {key: _scale_setting(key, value, scale) for key, value in CONFIGS[name].items()}
    tokenizer, directories = _train_tokenizer(sizes["vocab_size"]), {}
    for depth in depths:
        config = AutoConfig.for_model(**_SHARED_SETTINGS | sizes | {"num_hidden_layers": depth})
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        _randomize_parameters(model.to_empty(device=device))
        directories[depth] = directory / f"{name}-{depth}"
        model.save_pretrained(directories[depth])
        tokenizer.save_pretrained(directories[depth])
    return directories


def _scale_setting(key, value, scale):
    if key.endswith("_size"):  # a multiple of the default group size
        return 128 * math.ceil(value * scale / 128)
    return value if key == "model_type" else max(2, round(value * scale))


@torch.no_grad()
def _randomize_parameters(model):
    """Preserve variance, and give channels log-normal gains, since real Hessians are uneven."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter is model.get_input_embeddings().weight:
            parameter.normal_()  # dominates the residual stream, so tokens reach every expert
        elif parameter.ndim == 1:
            parameter.log_normal_(-0.25, 0.5)
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)


def _train_tokenizer(vocab_size):
    """Train byte-level BPE on the bundled text, and pad it with unused tokens to `vocab_size`."""
    backend, end_token = Tokenizer(BPE()), "<|endoftext|>"
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(
        vocab_size=min(vocab_size, _TRAINED_TOKEN_COUNT),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[end_token],
        show_progress=False,
    )
    backend.train_from_iterator(read_corpus(), trainer)
    state = json.loads(backend.to_str())
    vocabulary = state["model"]["vocab"]
    vocabulary |= {f"<unused{index}>": index for index in range(len(vocabulary), vocab_size)}
    backend = Tokenizer.from_str(json.dumps(state))
    return TokenizersBackend(tokenizer_object=backend, bos_token=end_token, eos_token=end_token)
