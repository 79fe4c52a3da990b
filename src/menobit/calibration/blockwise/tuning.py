"""The KL's gradient for a quantized model's vectors, with one block in memory at a time."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from menobit.algorithms.norm_tuning import compute_kl_and_gradient
from menobit.calibration.blockwise.store import ParameterStore
from menobit.infra.progress import Progress
from menobit.infra.transfers import move_to_device, move_to_host
from menobit.infra.workspace import Workspace
from menobit.models.execution.activation_stream import ActivationStream, list_output_parameters
from menobit.models.execution.blockwise_model import BlockwiseModel, WeightReader


class BlockwiseTuningModel:
    def __init__(
        self,
        quantized: BlockwiseModel,
        reference: BlockwiseModel,
        store: ParameterStore,
        batches: list[Tensor],
        workspace: Workspace,
    ) -> None:
        def dequantize(name: str) -> Tensor:
            stored = store.read_parameter(name)
            return (
                stored if isinstance(stored, Tensor) else stored.to(quantized.device).dequantize()
            )

        self._model, self._workspace, self.batch_count = quantized, workspace, len(batches)
        self._inputs = ActivationStream(quantized, batches, workspace.offload_store)
        self._reference = ActivationStream(reference, batches, workspace.offload_store)
        self._inputs.embed_batches(dequantize)
        self._reference.embed_batches(reference.read_weight)
        self._output_names = list_output_parameters(quantized)
        inner = [name for b in quantized.blocks for name in quantized.get_parameter_names(b)]
        self._names = inner + self._output_names
        self._read_reference = self._cache_weights(self._output_names, reference.read_weight)
        self._read_quantized = self._cache_weights(self._names, dequantize)
        self.vectors: Mapping[str, Tensor] = {}

    def run_reference(self, progress: Progress) -> None:
        model, hidden = self._reference.model, self._reference.hidden
        store = self._workspace.resume_store
        advance = progress("Running the original", len(model.blocks))
        for block in store.iterate_steps("original", model.blocks, [hidden], advance):
            with model.load_parameters(model.get_parameter_names(block), model.read_weight):
                self._reference.finish_block(block)

    def select_vectors(self, frozen: Container[str]) -> None:
        source = self._model.source
        fixed = source.buffers.keys() | source.expert_parts.keys()  # an expert sees too few tokens
        names = (name for name in self._names if len(source.shapes[name]) == 1)
        self.vectors = {
            n: self._read_quantized(n) for n in names if not (n in fixed or n in frozen)
        }

    def compute_kl(self, batch: int, read: WeightReader) -> tuple[float, int]:
        state = self._inputs.hidden[batch]
        for block in self._model.blocks:
            state = self._run_block(block, state, read)
        with self._load(self._output_names, read):
            logits = self._compute_reference_logits(batch), self._model.compute_logits(state)
        return compute_kl_and_gradient(*logits)[0], state.shape[1]

    def iterate_gradients(self, batch: int, read: WeightReader) -> Iterator[tuple[str, Tensor]]:
        """Each block runs twice, so that only its input is kept for the backward pass."""
        model, gradients = self._model, dict[str, Tensor]()
        states = self._workspace.offload_store.create_cache([self._inputs.hidden[batch]])
        for block in model.blocks:
            states.append(self._run_block(block, states[-1], read))
        expected, state = self._compute_reference_logits(batch), states[-1].detach()
        with self._load(self._output_names, read, gradients):
            logits = model.compute_logits(state.requires_grad_())
            logits.backward(compute_kl_and_gradient(expected, logits.detach())[1])
        del expected, logits
        for index, block in reversed([*enumerate(model.blocks)]):
            output_gradient, state = state.grad, states[index].detach().requires_grad_()
            with self._load(model.get_parameter_names(block), read, gradients):
                model.run_block(block, state).backward(output_gradient)
            while gradients:
                yield gradients.popitem()

    def _cache_weights(self, names: list[str], read: WeightReader) -> WeightReader:
        model, indices = self._model, {name: index for index, name in enumerate(names)}
        cache = self._workspace.offload_store.create_cache()
        for name in names:
            values = read(name).to(model.dtype) if name in model.matrices else read(name)
            cache.append(move_to_device(values, model.device) if values.ndim > 1 else values)
        return lambda name: cache[indices[name]]

    def _run_block(self, block: str, state: Tensor, read: WeightReader) -> Tensor:
        with self._load(self._model.get_parameter_names(block), read):
            return self._model.run_block(block, state)

    def _compute_reference_logits(self, batch: int) -> Tensor:
        with self._reference.model.load_parameters(self._output_names, self._read_reference):
            return self._reference.model.compute_logits(self._reference.hidden[batch])

    @contextmanager
    def _load(
        self, names: list[str], read: WeightReader, gradients: dict[str, Tensor] | None = None
    ) -> Iterator[None]:
        """Load parameters. If `gradients` is given, it receives those of the vectors."""

        def read_current(name: str) -> Tensor:
            return read(name) if name in self.vectors else self._read_quantized(name)

        model, needs_grad = self._model, gradients is not None
        with model.load_parameters(names, read_current), torch.set_grad_enabled(needs_grad):
            vectors = (name for name in names if needs_grad and name in self.vectors)
            leaves = {name: model.model.get_parameter(name).requires_grad_() for name in vectors}
            yield
        if gradients is not None:
            gradients |= move_to_host({n: x.grad for n, x in leaves.items() if x.grad is not None})
