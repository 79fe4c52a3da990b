"""KL divergence from the original model, computed by transformers without any menobit code."""

import inspect
import statistics
import tarfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT_LENGTH = 512


def add_text_option(parser):
    parser.add_argument(
        "--text",
        nargs=3,
        action="append",
        metavar=("NAME", "FILE", "SEQUENCES"),
        help="a text to score on; may be repeated (default: Python's manual and source)",
    )


def load_scoring_texts(text_options):
    """Map each text's name to its contents and the number of sequences to score."""
    if text_options:
        return {
            name: (Path(file).read_text("utf-8"), int(sequence_count))
            for name, file, sequence_count in text_options
        }
    code = "".join(map(inspect.getsource, (statistics, tarfile)))
    return {"manual": ("".join(topics.values()), 12), "code": (code, 6)}


def print_row(*cells, is_header=False):
    print("|", " | ".join(cells), "|", flush=True)
    if is_header:
        print("|---" * len(cells) + "|")


class KlScore(float):
    """The mean of the sequences' KL, which prints with its relative standard error."""

    def __new__(cls, terms):
        score = super().__new__(cls, terms.mean())
        score.standard_error = float(terms.std()) / len(terms) ** 0.5
        return score

    def __str__(self):
        return f"{self:.4f} ± {self.standard_error / self:.1%}"


class KlScorer:
    @torch.no_grad()
    def __init__(self, model, texts):
        """`texts` maps a name to a text and the number of sequences to take from it."""
        tokenizer = AutoTokenizer.from_pretrained(model)
        original = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.sequences = {name: select_sequences(tokenizer, *text) for name, text in texts.items()}
        self.reference_log_probabilities = {
            name: [_compute_log_probabilities(original, sequence) for sequence in sequences]
            for name, sequences in self.sequences.items()
        }

    def compute_gguf_kl(self, path):
        options = {"gguf_file": path.name, "dtype": torch.float32}
        return self.compute_kl(AutoModelForCausalLM.from_pretrained(path.parent, **options))

    @torch.no_grad()
    def compute_kl(self, model):
        scores = {}
        for name, sequences in self.sequences.items():
            pairs = zip(self.reference_log_probabilities[name], sequences, strict=True)
            terms = [
                (p.exp() * (p - _compute_log_probabilities(model, ids))).sum(-1).mean()
                for p, ids in pairs
            ]
            scores[name] = KlScore(torch.stack(terms))
        return scores


def select_sequences(tokenizer, text, sequence_count):
    """Return up to `sequence_count` evenly spaced sequences, each `[1, CONTEXT_LENGTH]`."""
    prefix = [tokenizer.bos_token_id] * (tokenizer("a").input_ids[0] == tokenizer.bos_token_id)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    length = CONTEXT_LENGTH - len(prefix)
    available_count = len(ids) // length
    indices = torch.linspace(0, available_count - 1, min(sequence_count, available_count)).long()
    starts = (indices * length).tolist()
    return [torch.tensor([prefix + ids[start : start + length]]) for start in starts]


def _compute_log_probabilities(model, sequence):
    return model(sequence, use_cache=False).logits[0, :-1].log_softmax(-1)
