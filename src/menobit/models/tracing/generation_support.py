"""Whether greedy generation reproduces a model's forward pass, and how many tokens it may take."""

import torch

from menobit.infra.memory import get_gpu_memory
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.execution.greedy_generation import generate_greedy
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.model_trace import cache_per_source, create_random_ids, try_check

_COMPUTE_BUDGET = {"cpu": 9e9, "mps": 6e10, "cuda": 4e11}  # parameters × tokens, for a few seconds
_MAX_PARAMETERS = {"cpu": 8e8, "mps": 1e10, "cuda": 1e10}
_MIN_ANSWER_TOKENS = 16
_GPU_BYTES_PER_PARAMETER = 5  # float32 weights, with room for the KV cache and activations


def get_answer_length(source: PretrainedModelReader, limit: int, device: torch.device) -> int:
    """Return how many tokens of each sample answer to generate, or 0 for none."""
    count, max_count = source.parameter_count, _MAX_PARAMETERS[device.type]
    if device.type != "cpu":  # total memory, not free memory, so that a run is reproducible
        max_count = min(max_count, get_gpu_memory(device) / _GPU_BYTES_PER_PARAMETER)
    length = int(_COMPUTE_BUDGET[device.type] / count)
    fits = length >= _MIN_ANSWER_TOKENS and count <= max_count
    return min(length, limit) if fits and can_generate(source) else 0


@cache_per_source
def can_generate(source: PretrainedModelReader) -> bool:
    model = BlockwiseModel.from_dummy_weights(source, with_blocks=True)
    model.model.config._attn_implementation = model.native_attention
    return try_check(lambda: _is_generation_exact(model))


def _is_generation_exact(model: BlockwiseModel) -> bool:
    """Whether greedy generation is unaffected by left padding and the KV cache."""
    first, second = create_random_ids(model.source, (2, 6)).tolist()
    prompts, vocab_size = [first, second[:2]], len(model.source.tokenizer)
    for prompt, new_ids in zip(prompts, generate_greedy(model, prompts, 3, ()), strict=True):
        logits = model.model(input_ids=torch.tensor([prompt + new_ids]), use_cache=False).logits
        logits = logits[0, len(prompt) - 1 : -1, :vocab_size]
        if not torch.allclose(logits[range(3), new_ids], logits.amax(-1), rtol=1e-3):
            return False
    return True
