"""The records that `conversion` and the `driver` subprocess exchange, as pickles."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from menobit.targets.gguf.converter.expression import Expression

REQUEST_FILE, RESPONSE_FILE, HEADER_FILE = "request.pickle", "response.pickle", "header.gguf"


@dataclass(frozen=True, kw_only=True)
class Request:
    checkout: Path
    model_directory: Path  # with the config and the tokenizer, but no weights
    default_hparams: dict[str, Any]  # for the settings that `AutoConfig` lacks
    hparam_overrides: dict[str, Any]  # of the language model
    leaf_values: dict[str, Tensor]  # the values of any `Response.metadata_leaves`
    tensors: dict[str, Expression]  # by checkpoint key
    is_projector: bool
    has_mtp: bool
    is_wordpiece: bool  # such a tokenizer has no pre-tokenizer for the converter to recognize
    trust_remote_code: bool


class ConvertedTensor(NamedTuple):
    expression: Expression
    type_id: int  # of a `GGMLQuantizationType`, whose class differs between the two processes


@dataclass(frozen=True, kw_only=True)
class Response:
    """The metadata is in `HEADER_FILE`, a GGUF file without tensors."""

    tensors: dict[str, ConvertedTensor]
    metadata_leaves: set[str]  # whose values go into the metadata, as 1 unless the request has them
    vocabulary_error: str  # why the metadata has no vocabulary, or ""
    is_tokenizer_recognized: bool  # whether the converter knew the hash of a BPE tokenizer's ids
