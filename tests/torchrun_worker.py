"""The script that each rank runs under torchrun: torchrun_worker.py MODEL DIRECTORY"""

import json
import os
import sys
from pathlib import Path

from jobs import shrink_plan

import menobit
from menobit.calibration import fisher

PLAN_OPTIONS = {
    "uninterrupted.gguf": {"format": "q4_0"},
    "static": {"format": "int4-g32", "activations": "int8-static"},
    "mixed": {"bits": 5},
    "vllm": {"format": "int4-g32", "runtime": "vllm"},  # only rank 0 loads it
    "killed.gguf": {"format": "q4_0"},
}


def create_plan(model, directory, name, distributed):
    plan = menobit.plan(
        model, Path(directory) / name, distributed=distributed, **PLAN_OPTIONS[name]
    )
    return shrink_plan(plan, sequence_count=16, length=128)


def force_block_diagonal_factors(patch):
    patch(fisher, "_MIN_OUTPUT_HESSIAN_TOKENS", 0)
    patch(fisher, "_MAX_BLOCK_SIZE", 32)


if __name__ == "__main__":
    force_block_diagonal_factors(setattr)
    model, directory = sys.argv[1:]
    is_rank_one, marker = os.environ["RANK"] == "1", Path(directory) / "died"

    def exit_once(stage, step_count):
        def advance(finished_count):
            if is_rank_one and stage == "Quantizing" and not marker.exists():
                marker.touch()
                os._exit(9)

        return advance

    if marker.exists():
        stages = []
        plan = create_plan(model, directory, "killed.gguf", True)
        menobit.run(plan, lambda stage, step_count: stages.append(stage) or int)
        assert stages[0] == "Quantizing"
    else:
        plans = [create_plan(model, directory, name, True) for name in [*PLAN_OPTIONS][:-1]]
        kls = [result.score.kl for result in menobit.run_all(plans)]
        (Path(directory) / f"kl-{os.environ['RANK']}.json").write_text(json.dumps(kls))
        menobit.run(create_plan(model, directory, "killed.gguf", True), exit_once)
