"""The KL that running the unquantized model in bfloat16 causes, as a floor for a candidate's.

bfloat16 is emulated, since most CPUs multiply it very slowly: the weights and each module's inputs
and outputs are rounded. Temporaries inside a module, as in RoPE and attention, are not.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from menobit.data.batching import TokenIds
from menobit.evaluation.kl_evaluator import KlEvaluator
from menobit.infra.progress import Progress
from menobit.models.loading.reader import PretrainedModelReader
from menobit.sizes import ceil_div

_SAMPLE_COUNT, _SAMPLE_LENGTH = 4, 64


def select_bfloat16_sample(sequences: dict[str, list[TokenIds]]) -> list[TokenIds]:
    all_ids = [*chain.from_iterable(sequences.values())]
    return [ids[:_SAMPLE_LENGTH] for ids in all_ids[:: ceil_div(len(all_ids), _SAMPLE_COUNT)]]


def measure_bfloat16_kl(
    source: PretrainedModelReader, sample: list[TokenIds], device: torch.device, progress: Progress
) -> float:
    """Return the mean KL(float32 ‖ bfloat16) of the original on `sample`."""
    evaluator = KlEvaluator(source, {"": sample}, device)
    model = evaluator.create_model()

    def read_rounded(name: str) -> Tensor:
        values = source.read_tensor(name)
        return values.copy_(values.bfloat16()) if values.is_floating_point() else values

    model.read_weight = read_rounded
    for module in model.model.modules():
        module.register_forward_pre_hook(lambda _, inputs: _round_activations(inputs))
        module.register_forward_hook(lambda _, __, outputs: _round_activations(outputs))
    advance = progress("Checking bfloat16", evaluator.count_steps(1))
    [scores] = evaluator.score_candidates([(model, read_rounded)], advance)
    return max(scores.mean_kl, 0.0)


def _round_activations(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_round_activations, value))
    is_float32 = isinstance(value, Tensor) and value.dtype == torch.float32
    return value.bfloat16().float() if is_float32 else value
