"""KL and CPU time of the default effort on 48 sequences, with one step changed at a time."""

import argparse
import math
import tempfile
import time
from dataclasses import replace

from scoring import KlScorer, add_text_option, load_scoring_texts, print_row

import menobit
from menobit.calibration.config import get_preset

BASELINE = replace(
    get_preset("default", is_reduced=True),
    sequence_count=48,
    sensitivity_sequence_count=16,
    min_tuning_kl=math.inf,
)
# Each variant's changes to the config, and to the arguments of `menobit.plan`.
VARIANTS = {
    "baseline": ({}, {}),
    "other-seed": ({}, {"seed": 1}),
    "no-annealing": ({"annealing_sweep_count": 0}, {}),
    "no-output-hessian": ({"use_output_hessian": False}, {}),
    "more-gradients": ({"gradient_sequence_count": 32}, {}),
    "tuning": ({"min_tuning_kl": 0}, {}),
    "reparameterized": ({}, {"reparameterize": True, "keep_stream": True}),
    "rotated": ({}, {"reparameterize": True}),
}


def measure_variant(model, format, variant, scorer):
    changes, options = VARIANTS[variant]
    with tempfile.TemporaryDirectory() as directory:
        plan = menobit.plan(model, f"{directory}/model", format=format, **options)
        config = replace(BASELINE, max_answer_tokens=0, **changes)
        dataset = replace(
            plan.dataset,
            sequences=plan.dataset.sequences[: config.sequence_count],
            held_out={"prose": [plan.dataset.held_out["prose"][0][:16]]},
        )
        start = time.process_time()
        result = menobit.run(replace(plan, config=config, dataset=dataset))
        seconds = time.process_time() - start
        return seconds, scorer.compute_kl(menobit.dequantize(menobit.load(result.path)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("format")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    add_text_option(parser)
    options = parser.parse_args()
    scorer = KlScorer(options.model, texts := load_scoring_texts(options.text))
    print_row("Variant", "CPU seconds", *(f"KL, {name}" for name in texts), is_header=True)
    for variant in options.variants:
        seconds, scores = measure_variant(options.model, options.format, variant, scorer)
        print_row(variant, f"{seconds:.0f}", *(f"{kl:.4f}" for kl in scores.values()))


if __name__ == "__main__":
    main()
