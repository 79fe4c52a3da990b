"""Count the answers that GGUF files finish in llama.cpp, with thinking on.

python benchmarks/finished_answers.py MODEL ORIGINAL.gguf QUANTIZED.gguf [--questions FILE]

Quantization can make a model think forever at an unchanged mean KL. Each file samples an answer to
each question, with the same seeds and MODEL's chat template and sampling settings.
"""

import argparse
import random
import statistics
from itertools import islice
from pathlib import Path

from llama_cpp import Llama, llama_vocab_is_eog
from scoring import print_row
from transformers import AutoTokenizer, GenerationConfig

QUESTION_TEMPLATES = (
    "How many integers from 1 to {0} are divisible by {1} or by {2}?",
    "What is the remainder when {1} to the power of {0} is divided by {2}?",
    "One pump fills a tank in {1} hours, and another in {2}. How long do both take for {0} tanks?",
    "How many pairs of positive integers x and y satisfy {1}x + {2}y = {0}?",
)


def create_questions(count):
    generator = random.Random(0)
    return [
        QUESTION_TEMPLATES[index % len(QUESTION_TEMPLATES)].format(
            generator.randrange(100, 1000), *generator.sample(range(3, 20), 2)
        )
        for index in range(count)
    ]


def encode_question(tokenizer, question):
    options = {"add_generation_prompt": True, "enable_thinking": True, "thinking": True}
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, **options).input_ids


def measure_answer_lengths(path, prompts, sampling, max_tokens):
    """Return the token count of each answer that ends within `max_tokens`."""
    context = max(map(len, prompts)) + max_tokens
    model, lengths = Llama(str(path), n_ctx=context, n_gpu_layers=-1, verbose=False), []
    for seed, prompt in enumerate(prompts):
        model.set_seed(seed)
        for length, token in enumerate(islice(model.generate(prompt, **sampling), max_tokens)):
            if llama_vocab_is_eog(model._model.vocab, token):
                lengths.append(length)
                break
    model.close()
    return lengths


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model")
    add("files", nargs="+", type=Path, help="GGUF files, such as an unquantized one and ours")
    add("--questions", type=Path, help="one on each line (default: arithmetic problems)")
    add("--count", type=int, default=100, help="the most questions to ask")
    add("--max-tokens", type=int, default=4096, help="of an answer")
    return parser.parse_args()


def main():
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    config = GenerationConfig.from_pretrained(options.model)
    sampling = {
        "temp": (config.temperature or 1.0) if config.do_sample else 0.0,
        "top_k": config.top_k or 0,
        "top_p": config.top_p or 1.0,
        "min_p": config.min_p or 0.0,
    }
    questions = create_questions(options.count)
    if options.questions:
        lines = options.questions.read_text("utf-8").splitlines()
        questions = [*filter(str.strip, lines)][: options.count]
    prompts = [encode_question(tokenizer, question) for question in questions]
    print_row("File", "Finished", "Median tokens of those", is_header=True)
    for path in options.files:
        lengths = measure_answer_lengths(path, prompts, sampling, options.max_tokens)
        median = f"{statistics.median(lengths):,.0f}" if lengths else ""
        print_row(path.name, f"{len(lengths)} of {len(prompts)}", median)


if __name__ == "__main__":
    main()
