"""A model's matrices and their input activations, and the error from quantizing one of them."""

import threading
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from menobit.api.tensors import linear, quantize_tensor
from menobit.data.batching import create_batches
from menobit.data.bundled import iterate_bundled_calibration, read_bundled_held_out
from menobit.data.tokenization import TextEncoder
from menobit.evaluation.divergence import Divergence
from menobit.evaluation.kl_evaluator import KlEvaluator
from menobit.formats import QuantizedTensor, StorageBreakdown
from menobit.infra.progress import Progress, ignore_progress
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.execution.split_forward import capture_input
from menobit.models.loading.reader import PretrainedModelReader

RTN = "Round-to-nearest"
METHODS: dict[str, dict[str, Any]] = {
    RTN: {"method": "nearest"},
    "Clipping": {"method": "nearest", "clip": "search"},
    "SmoothQuant": {"method": "nearest", "transform": "smoothquant"},
    "AWQ": {"method": "nearest", "transform": "awq"},
    "Rotation": {"method": "nearest", "transform": "hadamard"},
    "GPTQ": {"method": "gptq"},
}
_CALIBRATION_SEQUENCE_COUNT = 8
_HELD_OUT_LENGTH = 256  # tokens in each domain's one sequence
_KERNEL_LOCK = threading.Lock()  # not every threading layer of Numba takes calls from two threads


class LayerInputs(NamedTuple):
    calibration: Tensor  # [tokens, channels]
    held_out: Tensor  # [tokens, channels]


class LayerConfig(NamedTuple):
    layer: str
    format: str
    activations: str | None
    method: str = RTN


class LayerMetrics(NamedTuple):
    storage: StorageBreakdown
    weight_error: float  # relative
    output_error: float  # relative, on the held-out inputs


class LayerAnalyzer:
    """Each call builds its own `BlockwiseModel`, so a cancelled request corrupts no state."""

    def __init__(self, model_path: str | Path, **source_options: Any) -> None:
        self.source = source = PretrainedModelReader(model_path, **source_options)
        source.fetch_weights()
        self._create_model = partial(BlockwiseModel, source, torch.device("cpu"), torch.float32)
        model, encoder = self._create_model(), TextEncoder.from_source(source)
        head = next(name for name, module in model.model.named_modules() if module is model.head)
        # Maps a module's name to its weight's name and the number of blocks before it.
        self.matrices = {
            name.removesuffix(".weight"): (name, depth)
            for depth, block in enumerate(model.blocks)
            for name in model.get_parameter_names(block)
            if name in model.matrices and name not in source.expert_parts
        } | {head: (source.head, len(model.blocks))}
        held_out = {
            domain: [encoder.pack_samples(samples, 1)[0][:_HELD_OUT_LENGTH]]
            for domain, samples in read_bundled_held_out().items()
        }
        calibration = encoder.pack_samples(
            iterate_bundled_calibration(), _CALIBRATION_SEQUENCE_COUNT
        )
        self._batches = [*create_batches(calibration, 1024), *map(torch.tensor, held_out.values())]
        self._calibration_token_count = sum(map(len, calibration))
        self._evaluator = KlEvaluator(source, held_out, model.device)
        self._block_inputs: dict[int, list[Tensor]] = {}  # by depth, for the blocks reached so far
        self._inputs: dict[str, LayerInputs] = {}  # holds the most recent layer only
        self.model_metrics: dict[LayerConfig, tuple[float, float]] = {}  # KL and top-1 agreement
        self.read_weight = lru_cache(1)(lambda layer: source.read_tensor(self.matrices[layer][0]))
        self.quantize_layer = lru_cache(len(METHODS))(self._quantize_layer)
        self.evaluate_layer = lru_cache(4096)(self._evaluate_layer)

    def get_inputs(self, layer: str, progress: Progress = ignore_progress) -> LayerInputs:
        if cached := self._inputs.get(layer):
            return cached
        model, depth = self._create_model(), self.matrices[layer][1]
        start = max((index for index in [*self._block_inputs] if index <= depth), default=0)
        advance = progress("Running the model", depth - start + 1)
        with model.load_parameters(model.outer_names, model.read_weight):
            self._block_inputs.setdefault(0, [*map(model.embed_tokens, self._batches)])
            for index, block in islice(enumerate(model.blocks), start, depth):
                with model.load_parameters(model.get_parameter_names(block), model.read_weight):
                    model.run_batches(block, states := [*self._block_inputs[index]])
                self._block_inputs[index + 1] = states
                advance(1)
            rows = self._capture_inputs(model, layer, depth)
        inputs = LayerInputs(*rows.tensor_split([self._calibration_token_count]))
        self._inputs = {layer: inputs}
        return inputs

    def evaluate_model(self, config: LayerConfig, progress: Progress) -> None:
        """Score the model with only `config.layer` quantized, and store it in `model_metrics`."""
        weight = self.quantize_layer(config._replace(activations=None))
        model = self._evaluator.create_model()
        module = model.model.get_submodule(config.layer)

        def forward(inputs: Tensor) -> Tensor:
            outputs = linear(inputs, weight, activations=config.activations)
            return outputs if module.bias is None else outputs + module.bias

        module.forward = forward
        advance = progress(f"Measuring the KL: {config.method}", self._evaluator.count_steps(1))
        [(sequences, _)] = self._evaluator.score_candidates([(model, model.read_weight)], advance)
        divergence = Divergence.concatenate([sequence.divergence for sequence in sequences])
        kl = max(0.0, float(divergence.kl.mean()))
        self.model_metrics[config] = kl, divergence.top1_agreement

    def _capture_inputs(self, model: BlockwiseModel, layer: str, depth: int) -> Tensor:
        module, states = model.model.get_submodule(layer), self._block_inputs[depth]
        block = model.blocks[depth] if depth < len(model.blocks) else None  # None for the head
        forward = partial(model.run_block, block) if block else model.compute_logits
        names = model.get_parameter_names(block) if block else []
        with model.load_parameters(names, model.read_weight):
            inputs = [capture_input(module, partial(forward, hidden)) for hidden in states]
        return torch.cat([batch.flatten(0, -2).float() for batch in inputs])

    def _quantize_layer(self, config: LayerConfig) -> QuantizedTensor:
        weight = self.read_weight(config.layer)
        if config.method == RTN:
            return quantize_tensor(weight, config.format)
        inputs = self.get_inputs(config.layer).calibration
        with _KERNEL_LOCK:
            return quantize_tensor(weight, config.format, inputs=inputs, **METHODS[config.method])

    def _evaluate_layer(self, config: LayerConfig) -> LayerMetrics:
        weight, inputs = self.read_weight(config.layer), self.get_inputs(config.layer).held_out
        quantized = self.quantize_layer(config._replace(activations=None))
        outputs = linear(inputs, quantized, activations=config.activations)
        weight_error = _compute_error(quantized.dequantize(), weight)
        output_error = _compute_error(outputs, inputs @ weight.T)
        return LayerMetrics(quantized.bill, weight_error, output_error)


def _compute_error(quantized: Tensor, reference: Tensor) -> float:
    return float((quantized - reference).norm()) / (float(reference.norm()) or 1.0)
