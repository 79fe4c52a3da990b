"""A tokenizer's tokens and merges, under llama.cpp's keys."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys, TokenType
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece import sentencepiece_model_pb2
from transformers import PreTrainedTokenizerBase

from menobit.errors import MenobitError
from menobit.inspection.gguf import GgufFile
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.tekken import get_repair_state
from menobit.targets.candidates import check_tokens
from menobit.targets.gguf import pre_tokenizers
from menobit.targets.gguf.families import UnsupportedTokenizerError
from menobit.targets.gguf.header import Metadata

_SPACE = "▁"
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def get_vocabulary_metadata(source: PretrainedModelReader, token_count: int = 0) -> Metadata:
    """Return `token_count` tokens, or by default one for each row of the embedding."""
    tokenizer_json = _read_tokenizer_json(source)
    model = tokenizer_json["model"]
    if "merges" not in model:
        raise UnsupportedTokenizerError(
            f"its tokenizer's type is {model.get('type', 'unknown')}, not BPE"
        )
    for setting in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise UnsupportedTokenizerError(f"its tokenizer sets {setting}")
    tokens, types = _list_tokens(source, model, token_count or source.shapes[source.embedding][0])
    # Older files hold each merge as one string.
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    metadata: Metadata
    if pre_tokenizers.is_byte_level(tokenizer_json):
        metadata = {
            Keys.Tokenizer.MODEL: "gpt2",
            Keys.Tokenizer.PRE: pre_tokenizers.get_pre_tokenizer_name(tokenizer_json),
            Keys.Tokenizer.MERGES: [" ".join(pair) for pair in merges],
        }
    else:
        pre_tokenizers.check_sentencepiece_steps(tokenizer_json)
        scores = _get_merge_scores(source.tokenizer_directory / "tokenizer.model", merges)
        min_score = min(scores.values(), default=0.0)
        _mark_sentencepiece(source.tokenizer.unk_token, model, tokens, types, merged=scores)
        metadata = {
            Keys.Tokenizer.MODEL: "llama",
            Keys.Tokenizer.SCORES: np.array([scores.get(t, min_score) for t in tokens], np.float32),
            Keys.Tokenizer.ADD_PREFIX: source.tokenizer.tokenize("a")[0].startswith(_SPACE),
        }
    if len(set(tokens)) < len(tokens):
        raise UnsupportedTokenizerError("its tokenizer has two ids for one token")
    return metadata | {Keys.Tokenizer.LIST: tokens, Keys.Tokenizer.TOKEN_TYPE: types}


def check_vocabulary(file: GgufFile, tokenizer: PreTrainedTokenizerBase) -> None:
    if tokens := file.metadata.get(Keys.Tokenizer.LIST):
        if not isinstance(tokens, list) or not isinstance(tokens[0], bytes):
            raise MenobitError(f"{file.path} is corrupt: its tokens are not a list of strings.")
        check_tokens([token.decode(errors="replace") for token in tokens], tokenizer)


def _read_tokenizer_json(source: PretrainedModelReader) -> dict[str, Any]:
    # The file is what the model was trained with. transformers rebuilds some tokenizers from
    # their class alone, and drops steps such as SmolLM2's splitting of digits.
    file = source.tokenizer_directory / "tokenizer.json"
    if file.is_file() and not get_repair_state(source.tokenizer):
        return json.loads(file.read_bytes())
    if not source.tokenizer.is_fast:
        raise UnsupportedTokenizerError(
            f"{type(source.tokenizer).__name__} is not a fast tokenizer"
        )
    return json.loads(source.tokenizer.backend_tokenizer.to_str())


def _list_tokens(
    source: PretrainedModelReader, model: Any, rows: int
) -> tuple[list[str], np.ndarray]:
    """Return a token and its type for each row of the embedding."""
    ids = model["vocab"]
    if (count := max(ids.values()) + 1) > rows:
        raise UnsupportedTokenizerError(
            f"its tokenizer has {count} tokens, but its embedding {rows} rows"
        )
    texts = {index: token for token, index in ids.items()}
    types = np.full(rows, TokenType.UNUSED, np.int32)
    types[list(texts)] = TokenType.NORMAL
    for index, added in source.tokenizer.added_tokens_decoder.items():
        # Text-only models can inherit an image token that they have no row for.
        if index < rows:
            texts[index] = added.content
            types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    return [texts.get(row, f"[PAD{row}]") for row in range(rows)], types


def _get_merge_scores(path: Path, merges: list[list[str]]) -> dict[str, float]:
    """Return a score for each merged token. llama.cpp applies the highest-scoring merge first."""
    scores: dict[str, float] = {}
    for rank, (left, right) in enumerate(merges):
        scores.setdefault(left + right, -rank)
    if not path.is_file():
        return scores
    # The original scores are better where they cover every merge: transformers can order merges
    # by id, which joins runs of spaces first where Llama's tokenizer joins them last.
    try:
        original = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise MenobitError(f"{path} is not a SentencePiece model: {error}") from error
    if original.trainer_spec.model_type != original.trainer_spec.BPE:
        raise UnsupportedTokenizerError("its tokenizer.model is not BPE")
    if (normalizer := original.normalizer_spec).precompiled_charsmap:
        raise UnsupportedTokenizerError(f"its tokenizer.model has a normalizer, {normalizer.name}")
    piece_scores = {piece.piece: piece.score for piece in original.pieces if piece.piece in scores}
    return piece_scores if len(piece_scores) == len(scores) else scores


def _mark_sentencepiece(
    unk_token: str | None, model: Any, tokens: list[str], types: np.ndarray, merged: Container[str]
) -> None:
    """Update `tokens` and `types` in place to SentencePiece's conventions."""
    ids = model["vocab"]
    # Gemma has no byte token for a tab, which is an ordinary token.
    missing = [b for b, token in enumerate(_BYTE_TOKENS) if token not in ids]
    if not model.get("byte_fallback") or any(b > 127 or chr(b) not in ids for b in missing):
        raise UnsupportedTokenizerError("its SentencePiece tokenizer has no byte fallback")
    types[[ids[token] for token in _BYTE_TOKENS if token in ids]] = TokenType.BYTE
    if unk_token in ids:
        types[ids[unk_token]] = TokenType.UNKNOWN
    # llama.cpp matches and prints a user-defined token literally, including any space markers.
    for index in np.flatnonzero(types == TokenType.USER_DEFINED):
        if _SPACE in tokens[index] and tokens[index] in merged:
            types[index] = TokenType.NORMAL
        else:
            tokens[index] = tokens[index].replace(_SPACE, " ")
