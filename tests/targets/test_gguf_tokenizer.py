"""Real llama.cpp tokenizes, prints and stops as the source does."""

import json

import llama_cpp
import pytest
import sentencepiece
from gguf import GGUFReader, TokenType
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tiny import (
    CHAT_TEMPLATE,
    CORPUS,
    GGUF_FAMILIES,
    TURN_END,
    TURN_START,
    VOCAB_SIZE,
    WORD_PATTERN,
    edit_json,
    open_in_llama_cpp,
    save_tiny_model,
    tokenize_with_llama_cpp,
)
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf import GgufTarget, pre_tokenizers

TEXTS = [
    *(line.lstrip(" ") for line in CORPUS),
    "",
    "it's THEY'LL we'Ve don't camelCaseWord's",
    "1 12 123 1234 12345 3.14   2024\n\n100 ٣½",
    "a  b   c    d     e\t\tf \n \n\n\r\n  ",
    "🦙 👩‍🔬 naïve ñ Ελληνικά नमस्ते 漢字\u00a0\u200b!",
    "x = f(a[0], {'k': 1})  # ...!!!\n/path//to\n",
    "<0x41> [PAD500] <|not a token|>",
]
SPACED = " the  river"
CHAT = f"{TURN_START}user\nthe river<think> rises{TURN_END}\n{TURN_START}assistant\n"

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+END|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*END|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def create_split_steps(pattern, behavior="Isolated", invert=False):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}
    return [step, BYTES]


PRE_TOKENIZERS = {
    "smollm": [{"type": "Digits", "individual_digits": True}, BYTES | {"use_regex": True}],
    "dbrx": create_split_steps(WORD_PATTERN % r"\p{N}{1,3}", "Removed", invert=True),
    "tekken": create_split_steps(CASED.replace("END", "").replace("DIGITS", r"\p{N}")),
    "gpt-4o": create_split_steps(
        CASED.replace("END", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}")
    ),
}


def tokenize_with_transformers(directory, texts):
    return AutoTokenizer.from_pretrained(directory)(texts).input_ids


def read_metadata(path):
    return {key: field.contents() for key, field in GGUFReader(path).fields.items()}


def edit_tokenizer(directory, steps=None, **model_changes):
    path = directory / "tokenizer.json"
    edit_json(path, model=json.loads(path.read_text())["model"] | model_changes)
    if steps:
        edit_json(path, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})


def get_stop_ids(path):
    with open_in_llama_cpp(path, vocab_only=True) as model:
        vocab = llama_cpp.llama_model_get_vocab(model.model)
        return {i for i in range(VOCAB_SIZE) if llama_cpp.llama_vocab_is_eog(vocab, i)}


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_token_ids_match_transformers(tmp_path, convert, family):
    directory = save_tiny_model(tmp_path / "model", family)
    prefixes_a_space = family in ("mistral", "phi3")
    texts = TEXTS if prefixes_a_space else [*TEXTS, SPACED, CHAT]
    assert tokenize_with_llama_cpp(convert(directory), texts) == tokenize_with_transformers(
        directory, texts
    )


def test_space_prefix_matches_sentencepiece(tmp_path, convert):
    """transformers leaves it out before a space and after a special token."""
    directory = save_tiny_model(tmp_path / "model", "mistral")
    original = sentencepiece.SentencePieceProcessor(str(directory / "tokenizer.model"))
    end = AutoTokenizer.from_pretrained(directory).convert_tokens_to_ids(TURN_END)
    assert tokenize_with_llama_cpp(convert(directory), [SPACED, f"the{TURN_END}river"]) == [
        [1, *original.encode(SPACED)],
        [1, *original.encode("the"), end, *original.encode("river")],
    ]


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
@pytest.mark.parametrize("removed", ["tokenizer.json", "tokenizer.model"])
def test_vocabulary_reads_either_sentencepiece_file(tmp_path, convert, family, removed):
    directory = save_tiny_model(tmp_path / "model", family)
    expected = tokenize_with_transformers(directory, TEXTS)
    (directory / removed).unlink()
    edit_json(directory / "tokenizer_config.json", add_bos_token=True)
    assert tokenize_with_llama_cpp(convert(directory), TEXTS) == expected


def test_sentencepiece_scores_override_id_order(tmp_path, convert):
    """Llama's runs of spaces have the first ids and the lowest scores."""
    directory = save_tiny_model(tmp_path / "model", "mistral")
    model = ModelProto.FromString((directory / "tokenizer.model").read_bytes())
    for piece in model.pieces:
        if set(piece.piece) == {"▁"}:
            piece.score = -1e9
    (directory / "tokenizer.model").write_bytes(model.SerializeToString())
    original = sentencepiece.SentencePieceProcessor(str(directory / "tokenizer.model"))
    expected = [[1, *original.encode(text)] for text in TEXTS]
    assert (
        tokenize_with_llama_cpp(convert(directory), TEXTS)
        == expected
        != tokenize_with_transformers(directory, TEXTS)
    )


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_pre_tokenizer_name_is_derived_from_steps(tmp_path, convert, name):
    directory = save_tiny_model(tmp_path / "model", "gpt2")
    edit_tokenizer(directory, PRE_TOKENIZERS[name], ignore_merges=name == "tekken")
    # This class makes transformers replace the file's pre-tokenizer with GPT-2's.
    edit_json(directory / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    path = convert(directory)
    original = Tokenizer.from_file(str(directory / "tokenizer.json"))
    assert read_metadata(path)["tokenizer.ggml.pre"] == name
    assert tokenize_with_llama_cpp(path, TEXTS) == [original.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("wrong_name", ["gpt-2", "qwen2", "smollm"])
def test_wrong_pre_tokenizer_changes_token_ids(tmp_path, convert, monkeypatch, wrong_name):
    monkeypatch.setattr(
        pre_tokenizers,
        "_PRE_TOKENIZER_NAMES",
        dict.fromkeys(pre_tokenizers._PRE_TOKENIZER_NAMES, wrong_name),
    )
    directory = save_tiny_model(tmp_path / "model", "llama")
    assert tokenize_with_llama_cpp(convert(directory), TEXTS) != tokenize_with_transformers(
        directory, TEXTS
    )


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_detokenization_restores_text(tmp_path, convert, family):
    directory = save_tiny_model(tmp_path / "model", family)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    # Gemma lists runs of spaces among its added tokens.
    tokenizer.add_tokens([AddedToken("▁▁" if family == "gemma2" else "   ", normalized=False)])
    tokenizer.save_pretrained(directory)
    text = "a    b 🦙<think>\n"
    path = convert(directory)
    [ids] = tokenize_with_llama_cpp(path, [text + TURN_END])
    assert [ids] == tokenize_with_transformers(directory, [text + TURN_END])
    with open_in_llama_cpp(path, vocab_only=True) as model:
        assert model.detokenize(ids).decode() == text


def test_phi3_drops_whitespace_after_special_tokens(tmp_path, convert):
    directory = save_tiny_model(tmp_path / "model", "phi3")
    texts = [f"{TURN_END}\n the", f"{TURN_END}the"]
    first, second = tokenize_with_llama_cpp(convert(directory), texts)
    assert first != second
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens([AddedToken(t, special=True, rstrip=True) for t in ("<|end|>", TURN_END)])
    tokenizer.add_tokens([AddedToken("<|endoftext|>", special=True)])
    tokenizer.save_pretrained(directory)
    first, second = tokenize_with_llama_cpp(convert(directory), texts)
    assert first == second


@pytest.mark.parametrize("family", ["gemma2", "mistral"])
def test_add_eos_token_does_not_end_a_prompt(tmp_path, convert, family):
    directory = save_tiny_model(tmp_path / "model", family)
    expected = tokenize_with_transformers(directory, ["river"])
    options = {"add_bos_token": True, "add_eos_token": True}
    AutoTokenizer.from_pretrained(directory, **options).save_pretrained(directory)
    assert tokenize_with_transformers(directory, ["river"]) == [[*expected[0], 2]]
    path = convert(directory)
    assert tokenize_with_llama_cpp(path, ["river"]) == expected and 2 in get_stop_ids(path)
    assert "add_eos_token" in GgufTarget(PretrainedModelReader(directory)).notes[0]


def test_rows_without_tokens_are_padded_and_tokens_without_rows_dropped(tmp_path, convert):
    types = read_metadata(convert(save_tiny_model(tmp_path / "padded")))[
        "tokenizer.ggml.token_type"
    ]
    count = len(AutoTokenizer.from_pretrained(tmp_path / "padded"))
    assert types[count:] == [TokenType.UNUSED] * (VOCAB_SIZE - count)
    short = read_metadata(convert(save_tiny_model(tmp_path / "short", vocab_size=count - 1)))
    assert short["tokenizer.ggml.tokens"][-1] == TURN_END


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_chat_template_sampling_and_stop_tokens_are_written(tmp_path, convert, family):
    directory = save_tiny_model(tmp_path / "model", family)
    path = convert(directory)
    metadata = read_metadata(path)
    assert metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
    sampling = {k.rpartition(".")[2]: v for k, v in metadata.items() if ".sampling." in k}
    assert sampling == pytest.approx(
        {"temp": 0.7, "top_k": 20, "top_p": 0.9, "penalty_repeat": 1.05}
    )
    assert get_stop_ids(path) == set(
        PretrainedModelReader(directory).generation_config.eos_token_id
    )


def test_named_chat_templates_are_written_sorted(tmp_path, convert):
    directory = save_tiny_model(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.chat_template = {"tool_use": "T", "default": "D", "rag": "R"}
    tokenizer.save_pretrained(directory)
    assert {k: v for k, v in read_metadata(convert(directory)).items() if "chat_template" in k} == {
        "tokenizer.chat_template": "D",
        "tokenizer.chat_templates": ["rag", "tool_use"],
        "tokenizer.chat_template.rag": "R",
        "tokenizer.chat_template.tool_use": "T",
    }


def test_stop_tokens_are_limited_to_six(mutable_model, convert):
    expected = [0, *range(300, 305)]
    edit_json(mutable_model / "generation_config.json", eos_token_id=expected)
    assert get_stop_ids(convert(mutable_model)) == set(expected)
    edit_json(mutable_model / "generation_config.json", stop_strings=[TURN_END])
    with pytest.raises(MenobitError, match=r"would not stop at <\|over\|>"):
        GgufTarget(PretrainedModelReader(mutable_model))


def test_generation_settings_are_written_or_reported(mutable_model, convert):
    settings = {"do_sample": False, "suppress_tokens": [7], "bad_words_ids": [[9], [0], [3, 4]]}
    settings |= {"stop_strings": ["<think>", "\nUser:"], "no_repeat_ngram_size": 3, "num_beams": 1}
    edit_json(mutable_model / "generation_config.json", **settings)
    source, path = PretrainedModelReader(mutable_model), convert(mutable_model)
    assert read_metadata(path)["general.sampling.temp"] == 0
    assert read_metadata(path)["tokenizer.ggml.suppress_tokens"] == [7, 9]
    assert source.tokenizer.convert_tokens_to_ids("<think>") in get_stop_ids(path)
    [note] = GgufTarget(source).notes
    assert note.endswith(
        r": no_repeat_ngram_size=3, bad_words_ids=[[3, 4]], stop_strings=['\nUser:']."
    )


def test_generation_settings_in_config_json_are_written(mutable_model, convert):
    (mutable_model / "generation_config.json").unlink()
    edit_json(mutable_model / "config.json", do_sample=True, temperature=0.25)
    assert read_metadata(convert(mutable_model))["general.sampling.temp"] == 0.25


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"steps": create_split_steps(r"\w+")}, "no pre-tokenizer"),
        ("llama", {"steps": [BYTES | {"add_prefix_space": True}]}, "add_prefix_space"),
        ("llama", {"steps": [{"type": "Whitespace"}, BYTES]}, "Whitespace"),
        ("gpt2", {"ignore_merges": True}, "ignore_merges"),
        ("mistral", {"byte_fallback": False}, "byte fallback"),
        ("mistral", {"steps": [{"type": "Digits", "individual_digits": True}]}, "Digits"),
        ("mistral", {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
    ],
)
def test_target_rejects_unsupported_tokenizers(tmp_path, family, change, message):
    directory = save_tiny_model(tmp_path, family)
    edit_tokenizer(directory, **change)
    with pytest.raises(MenobitError, match=message):
        GgufTarget(PretrainedModelReader(directory))


def test_target_rejects_normalizer(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(MenobitError, match="Lowercase"):
        GgufTarget(PretrainedModelReader(tmp_path))
