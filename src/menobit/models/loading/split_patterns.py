"""The regular expressions by which well-known byte-level tokenizers split text."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT_PATTERN, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _create_word_pattern(digits: str) -> str:
    symbols = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", digits, symbols, _SPACES])


def _create_cased_pattern(digits: str, suffix: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


def escape_newlines(pattern: str) -> str:
    """Some tokenizer.json files have the control characters themselves in a pattern."""
    return pattern.replace("\r", r"\r").replace("\n", r"\n")


QWEN2_PATTERN = _create_word_pattern(DIGIT_PATTERN)
LLAMA3_PATTERN = _create_word_pattern(_THREE_DIGITS)
TEKKEN_PATTERN = _create_cased_pattern(DIGIT_PATTERN)
GPT4O_PATTERN = _create_cased_pattern(_THREE_DIGITS, f"{_CONTRACTION}?")
