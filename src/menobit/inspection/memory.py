"""The KV cache and working memory that a model needs at a given context length."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from operator import mul
from typing import Any, NamedTuple

from gguf import Keys

from menobit.errors import MenobitError
from menobit.inspection.gguf import GgufFile, align_size

_DEFAULT_CONTEXT = 4096
_MAX_LAYERS = 10_000
_BATCH_TOKENS = 512  # llama.cpp's micro-batch size
_CACHE_ALIGNMENT = 256  # its KV cache holds a multiple of this many tokens
# Families whose sliding-window layers runtimes are known to evict from. Every nth layer is global.
_GLOBAL_LAYER_PERIODS = {"gemma2": 2, "gemma3": 6}


class MissingSettingError(MenobitError, LookupError):
    """A config lacks a setting that the size of the KV cache depends on."""


class RuntimeMemory(NamedTuple):
    context: int
    kv_cache_bytes: int
    working_bytes: int  # an estimate: one batch's logits and hidden states, in float32

    @property
    def total_bytes(self) -> int:
        return self.kv_cache_bytes + self.working_bytes


@dataclass(frozen=True)
class AttentionShape:
    family: str
    kv_sizes: list[int]  # for each layer, the number of elements in one token's keys and values
    sliding_window: int | None
    is_sliding: list[bool] | None  # for each layer, or None for the family's default pattern
    max_context: int
    hidden_size: int
    vocab_size: int

    def __post_init__(self) -> None:
        scalars = self.sliding_window or 0, self.max_context, self.hidden_size, self.vocab_size
        if not all(isinstance(n, int) and 0 <= n < 2**32 for n in (*self.kv_sizes, *scalars)):
            raise ValueError("attention sizes must be integers in [0, 2**32)")
        if not self.kv_sizes or len(self.is_sliding or self.kv_sizes) != len(self.kv_sizes):
            raise ValueError("the layer count is zero, or differs from that of the layer types")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> AttentionShape:
        def get_size(name: str, gpt2_name: str) -> int:
            if not (size := config.get(name) or config.get(gpt2_name)):
                raise MissingSettingError(
                    f"The KV cache of model type {config.get('model_type')!r} cannot be sized, "
                    f"since its config lacks {name}. Use --size instead of --fit."
                )
            return int(size)

        heads, width = get_size("num_attention_heads", "n_head"), get_size("hidden_size", "n_embd")
        kv_heads = int(config.get("num_key_value_heads") or heads)
        key_size = kv_heads * int(config.get("head_dim") or width // heads)
        if (layer_count := get_size("num_hidden_layers", "n_layer")) > _MAX_LAYERS:
            raise ValueError(f"it has {layer_count:,} layers")
        layer_types = config.get("layer_types")
        return cls(
            str(config["model_type"]).removesuffix("_text"),
            [2 * key_size] * layer_count,
            config.get("sliding_window"),
            layer_types and [layer_type == "sliding_attention" for layer_type in layer_types],
            get_size("max_position_embeddings", "n_positions"),
            width,
            int(config["vocab_size"]),
        )

    @classmethod
    def from_gguf(cls, file: GgufFile) -> AttentionShape:
        def expand_per_layer(value: Any) -> list[int]:
            count = file.get_setting(Keys.LLM.BLOCK_COUNT)
            return value if isinstance(value, list) else [value] * min(count, len(file.tensors))

        heads = file.get_setting(Keys.Attention.HEAD_COUNT)
        kv_heads = expand_per_layer(file.get_setting(Keys.Attention.HEAD_COUNT_KV, heads))
        width = file.get_setting(Keys.LLM.EMBEDDING_LENGTH)
        lengths = map(file.get_setting, (Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH))
        head_size = sum(length or width // max(expand_per_layer(heads)) for length in lengths)
        pattern = file.get_setting(Keys.Attention.SLIDING_WINDOW_PATTERN)
        return cls(
            file.architecture,
            [head_size * int(count) for count in kv_heads],
            file.get_setting(Keys.Attention.SLIDING_WINDOW),
            pattern if isinstance(pattern, list) else None,
            int(file.get_setting(Keys.LLM.CONTEXT_LENGTH)),
            width,
            len(file.metadata[Keys.Tokenizer.LIST]),
        )

    def estimate_memory(self, context: int | str | None, element_bytes: int) -> RuntimeMemory:
        default = min(self.max_context, _DEFAULT_CONTEXT)
        tokens = default if context is None else parse_context(context)
        lengths = [tokens] * len(self.kv_sizes)
        if self.sliding_window and (period := _GLOBAL_LAYER_PERIODS.get(self.family)):
            flags = self.is_sliding or [(layer + 1) % period > 0 for layer in range(len(lengths))]
            window = min(tokens, self.sliding_window + _BATCH_TOKENS)
            lengths = [window if is_sliding else tokens for is_sliding in flags]
        cells = [align_size(length, _CACHE_ALIGNMENT) for length in lengths]
        cache_bytes = element_bytes * sum(map(mul, self.kv_sizes, cells, strict=True))
        working_bytes = 4 * min(tokens, _BATCH_TOKENS) * (self.vocab_size + 2 * self.hidden_size)
        return RuntimeMemory(tokens, cache_bytes, working_bytes)

    def get_warnings(self, memory: RuntimeMemory) -> list[str]:
        warning = f"The model was made for contexts of up to {self.max_context:,} tokens."
        return [warning] if memory.context > self.max_context else []


def parse_context(context: int | str) -> int:
    match = re.fullmatch(r"([1-9]\d{0,8})\s*([km]?)", str(context).strip().lower())
    if not match:
        raise MenobitError(f"context={context!r} is unclear. Give a token count: 8192 or 32k.")
    return int(match[1]) * {"": 1, "k": 1024, "m": 1024**2}[match[2]]
