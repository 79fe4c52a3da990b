"""Small test models: attention, convolutions, encoder-decoders and unusual decoders."""

import torch
import transformers
from torch import nn


class AttentionModel(nn.Module):
    """Self-attention, cross-attention with and without kdim and vdim, and a bare parameter."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.cross = nn.MultiheadAttention(64, 4, batch_first=True, bias=False)
        self.narrow = nn.MultiheadAttention(64, 4, batch_first=True, kdim=32, vdim=16)
        self.bare = nn.Parameter(torch.eye(64))
        self.unused = nn.Linear(8, 8)

    def forward(self, x):
        padding = torch.arange(x.shape[1]).expand(len(x), -1) > 28
        memory = self.encoder(x, src_key_padding_mask=padding)[:, :28]
        attended = self.cross(query=x, key=memory, value=memory)[0]
        return self.narrow(attended, x[..., :32], x[..., :16])[0] @ self.bare + attended


def create_conv_model():
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 32, (3, 2), dilation=(2, 1), padding="same"),
        nn.Conv2d(32, 32, 3, groups=32),
        nn.Flatten(2),
        nn.Conv1d(32, 16, 5, stride=3),
    )


_BASE_SETTINGS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_DECODER_SETTINGS = _BASE_SETTINGS | {"intermediate_size": 64, "num_key_value_heads": 2}
_ENCODER_DECODER_SETTINGS = {"d_model": 32, "decoder_start_token_id": 1} | {
    f"{stack}_{setting}": value
    for stack in ("encoder", "decoder")
    for setting, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 64}.items()
}
_T5_SETTINGS = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 1}
_AUDIO_SETTINGS = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
_FAMILIES = {
    "t5": ("Seq2SeqLM", _T5_SETTINGS),
    "whisper": ("SpeechSeq2Seq", _ENCODER_DECODER_SETTINGS | _AUDIO_SETTINGS),
    "marian": ("Seq2SeqLM", _ENCODER_DECODER_SETTINGS | {"decoder_vocab_size": 96}),
    "bert": ("MaskedLM", _BASE_SETTINGS | {"intermediate_size": 64}),
    "mixtral": ("CausalLM", _DECODER_SETTINGS),
    "gemma3_text": ("CausalLM", _DECODER_SETTINGS | {"head_dim": 8}),
    "gpt2": ("CausalLM", _BASE_SETTINGS),
    "olmo": ("CausalLM", _DECODER_SETTINGS),  # its only parameters are matrices
}


def create_model_and_batch(family):
    """Return a random transformers model of `family` and a batch of its inputs."""
    task, settings = _FAMILIES[family]
    token_settings = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **token_settings, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    ids = torch.randint(3, 96, (2, 6))
    batch = {"input_features": torch.randn(2, 8, 20)} if family == "whisper" else {"input_ids": ids}
    return model, batch | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})
