"""The directories that transformers' Trainer, and the trainers built on it, leave behind."""

import json
import re
from contextlib import suppress
from pathlib import Path

from menobit.errors import MenobitError

_CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")
_WEIGHT_PATTERNS = ("*model*.safetensors*", "pytorch_model*.bin*", "adapter_model.bin")
# By the glob of a sharded training state, the command that consolidates it.
_CONSOLIDATION_COMMANDS = {
    "global_step*/*_states.pt": "DeepSpeed's zero_to_fp32.py",
    "pytorch_model_fsdp*": "`accelerate merge-weights`",
    "*.distcp": "`accelerate merge-weights`",
}


def select_checkpoint(directory: Path) -> Path:
    """Return `directory` or, if it has no weights of its own, its only checkpoint-N."""
    matches = (_CHECKPOINT_NAME.fullmatch(p.name) for p in directory.glob("checkpoint-*/"))
    names = [match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]
    if not names or any(any(directory.glob(pattern)) for pattern in _WEIGHT_PATTERNS):
        return directory
    if len(names) == 1:
        return directory / names[0]
    advice = f"The last is {directory / names[-1]}"
    if (best := _read_best_checkpoint(directory / names[-1])) in names:
        advice += f", and the best that trainer_state.json records is {directory / best}"
    raise MenobitError(
        f"{directory} holds no final model, but {len(names)} checkpoints, from {names[0]} to "
        f"{names[-1]}. Give one of them. {advice}."
    )


def get_consolidation_advice(directory: Path) -> str:
    """Return a sentence if the weights are only in a sharded training state, and otherwise ""."""
    for pattern, command in _CONSOLIDATION_COMMANDS.items():
        if path := next(directory.glob(pattern), None):
            name = path.relative_to(directory).parts[0]
            return f" {name} is a sharded training state: consolidate it with {command} first."
    return ""


def _read_best_checkpoint(checkpoint: Path) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError):
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        return Path(state["best_model_checkpoint"]).name
    return ""
