"""Which embedders and classifiers llama.cpp runs as transformers does, and their converter's view.

Each entry was checked against llama.cpp's own output.
"""

from gguf import Keys
from tokenizers.models import WordPiece
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from menobit.inspection.gguf import GgufFile
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.task_detection import SEQUENCE_CLASSIFICATION, TaskKind
from menobit.models.tracing.model_trace import list_quantizable
from menobit.targets.candidates import check_tokens
from menobit.targets.gguf.families import UnsupportedError
from menobit.targets.gguf.vocabulary import check_vocabulary

DENSE_TENSORS = ("dense_2", "dense_3")  # EmbeddingGemma's modules after its pooling
_CLASSIFIER_TYPES = ("bert", "modernbert", "roberta", "xlm-roberta")
_DECODER_TYPES = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")
_EMBEDDER_TYPES = (*_CLASSIFIER_TYPES, "distilbert", *_DECODER_TYPES)
_WORD_START = "▁"  # llama.cpp marks where a WordPiece word starts, and not where it continues


def check_task(source: PretrainedModelReader) -> None:
    config, kind = source.config, source.task.kind
    is_classifier = source.task.auto_class_name == SEQUENCE_CLASSIFICATION.auto_class_name
    is_embedder = kind == TaskKind.EMBEDDING and source.task.auto_class_name == "AutoModel"
    model_types = _EMBEDDER_TYPES if is_embedder else _CLASSIFIER_TYPES * is_classifier
    if config.model_type not in model_types or source.uses_remote_code:
        raise UnsupportedError(
            f"it is not known to run {source.architecture} for {kind}. Try --for torch or vllm"
        )
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        raise UnsupportedError(f"position_embedding_type={config.position_embedding_type!r}")
    if getattr(config, "is_decoder", False) and config.model_type not in _DECODER_TYPES:
        raise UnsupportedError("is_decoder=True, but it attends in both directions")


def get_converter_architecture(source: PretrainedModelReader) -> str:
    """The converter knows a decoder that embeds by the name of its language model."""
    model_type = source.config.model_type
    is_bidirectional = getattr(source.config, "use_bidirectional_attention", False)
    if model_type in _DECODER_TYPES and not (is_bidirectional or source.task.is_generation):
        return str(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    return (source.multimodal or source).architecture


def get_key_corrections(source: PretrainedModelReader) -> dict[str, str]:
    """Return regex replacements. The converter would drop the pooler of BERT's classifier."""
    if source.config.model_type in _DECODER_TYPES:
        return {r"^(?!model\.)": "model."}
    return {
        r"^classifier\.(?=weight|bias)": "classifier.out_proj.",
        r"^bert\.pooler\.": "classifier.",
    }


def list_gguf_matrices(source: PretrainedModelReader) -> set[str]:
    """llama.cpp reads position embeddings and task heads only as floats."""
    names = list_quantizable(source)
    return {
        name for name in names if source.get_block(name) or name in (source.embedding, source.head)
    }


def is_wordpiece(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.is_fast) and isinstance(tokenizer.backend_tokenizer.model, WordPiece)


def check_any_vocabulary(file: GgufFile, tokenizer: PreTrainedTokenizerBase) -> None:
    """Like `check_vocabulary`, but also for WordPiece."""
    if file.metadata.get(Keys.Tokenizer.MODEL) != "bert":
        check_vocabulary(file, tokenizer)
        return
    vocabulary, tokens = tokenizer.get_vocab(), []
    for stored in file.metadata.get(Keys.Tokenizer.LIST, ()):
        token = bytes(stored).decode(errors="replace")
        restored = token[1:] if token.startswith(_WORD_START) else f"##{token}"
        tokens.append(restored if restored in vocabulary else token)
    check_tokens(tokens, tokenizer)
