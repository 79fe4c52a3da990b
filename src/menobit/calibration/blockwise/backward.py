"""The float model's backward pass, from labels that it samples itself, one block at a time."""

import zlib
from collections.abc import Generator, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.autograd import grad

from menobit.algorithms.overflow import check_finite_activations
from menobit.algorithms.sampling import sample_logit_gradient
from menobit.calibration.blockwise import structure
from menobit.calibration.blockwise.forward import get_inputs_key
from menobit.calibration.fisher import select_block_size
from menobit.calibration.interfaces import (
    BackwardEvent,
    BackwardStage,
    FoldScales,
    Logits,
    LookupGradient,
    OutputGradient,
)
from menobit.data.batching import SEQUENCE_LENGTH
from menobit.infra.progress import Progress
from menobit.infra.transfers import move_to_device
from menobit.infra.workspace import Workspace
from menobit.models.execution.activation_stream import list_input_parameters
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.layer_groups import get_output_groups, split_by_sequence
from menobit.nn.hooks import record_calls


def count_dense_rows(source: PretrainedModelReader) -> int:
    """Count the rows that may have an output Hessian. An expert sees too few tokens for one."""
    return sum(source.shapes[n][0] for n in source.matrices if n not in source.expert_parts)


class BackwardPass:
    def __init__(self, model: BlockwiseModel, batches: list[Tensor], workspace: Workspace) -> None:
        self._model, self._batches, self._store = model, batches, workspace.resume_store
        self._gradients = workspace.offload_store.create_cache()  # at the current step's output
        counts = torch.tensor([[len(ids), ids.numel()] for ids in batches]).sum(0)
        sequence_count, token_count = workspace.process_group.all_reduce(counts).tolist()
        self._counts: tuple[int, int] = sequence_count, token_count

    def iterate_stages(
        self, fold: FoldScales, seed: int, progress: Progress
    ) -> Iterator[BackwardStage]:
        source, counts = self._model.source, self._counts

        steps = ["head", *reversed(source.blocks), "embedding"]
        advance = progress("Computing gradients", len(steps))
        for step in self._store.iterate_steps("backward", steps, [self._gradients], advance):
            if step == "head":
                yield BackwardStage(step, self._differentiate_head(seed), *counts)
            elif step == "embedding":
                yield BackwardStage(step, self._differentiate_embedding(), *counts)
            else:
                fold(step, weights := structure.read_block_weights(self._model, step))
                norms = {n: w.norm(dim=1) for n, w in weights.items() if n in self._model.matrices}
                dense = [name for name in norms if name not in source.expert_parts]
                groups = get_output_groups(structure.list_layer_groups(self._model, step))
                writers, row_count = {group.name for group in groups}, count_dense_rows(source)
                sizes = {n: select_block_size(row_count, counts[1], n in writers) for n in dense}
                events = self._differentiate_block(step, weights)
                yield BackwardStage(step, events, *counts, norms, sizes, source.expert_parts)
                weights.clear()
        for step in (*source.blocks, source.head):
            del self._store[get_inputs_key(step)]

    def _differentiate_head(self, seed: int) -> Iterator[BackwardEvent]:
        model, head = self._model, self._model.source.head
        with model.load_parameters(model.outer_names, model.read_weight):
            for ids, states in zip(self._batches, self._store[get_inputs_key(head)], strict=True):
                generator = torch.Generator().manual_seed(seed ^ zlib.crc32(ids.numpy().tobytes()))
                gradients = []
                # Logits are large, so a longer sequence is differentiated in parts.
                parts = (p for row in states.split(1) for p in row.split(SEQUENCE_LENGTH, dim=1))
                for state in parts:
                    state = self._create_leaf(state)
                    with torch.enable_grad(), record_calls({head: model.head}) as calls:
                        logits = model.compute_logits(state)
                    check_finite_activations(logits, head)
                    yield Logits(logits.detach().flatten(0, 1))
                    logit_gradient = sample_logit_gradient(logits, generator)
                    leaves = calls[head][1], state
                    head_gradient, state_gradient = grad(logits, leaves, logit_gradient)
                    yield OutputGradient(head, split_by_sequence(head_gradient, 1))
                    gradients.append(state_gradient)
                    del logits, calls, leaves, logit_gradient, head_gradient
                self._gradients.append(torch.cat(gradients, dim=1).view(states.shape))

    def _differentiate_block(
        self, block: str, weights: Mapping[str, Tensor]
    ) -> Iterator[BackwardEvent]:
        model = self._model
        layers = {name: model.get_module(name) for name in weights if name in model.matrices}
        with model.load_parameters(weights, weights.__getitem__):
            for batch, state in enumerate(self._store[get_inputs_key(block)]):
                self._gradients[batch] = yield from self._run_block(block, layers, state, batch)

    def _run_block(
        self, block: str, layers: dict[str, nn.Module], state: Tensor, batch: int
    ) -> Generator[BackwardEvent, None, Tensor]:
        """Yield the gradients at the `layers`, and return the gradient at `state`."""
        state = self._create_leaf(state)
        with torch.enable_grad(), record_calls(layers) as calls:
            output = self._model.run_block(block, state)
        leaves = [*(result for _, result in calls.values()), state]
        *gradients, state_gradient = grad(
            output, leaves, self._gradients[batch], materialize_grads=True
        )
        for (name, (inputs, _)), gradient in zip(calls.items(), gradients, strict=True):
            gradient = split_by_sequence(gradient, len(state))
            if name in self._model.source.expert_parts:
                yield OutputGradient(name, gradient)
            else:
                inputs = split_by_sequence(inputs.detach(), len(state))
                yield OutputGradient(name, gradient, inputs, has_attention_sink=True)
        return state_gradient

    def _differentiate_embedding(self) -> Iterator[BackwardEvent]:
        """Continue through any norm or projection between the embedding and the first block."""
        model, name, lookups = self._model, self._model.source.embedding, list[Tensor]()
        embedding, all_ids = model.get_module(name), torch.cat([b.flatten() for b in self._batches])

        def record_lookup(_: object, __: object, rows: Tensor) -> Tensor:
            lookups.append(rows.requires_grad_())
            return rows.clone()

        with model.load_parameters(list_input_parameters(model), model.read_weight):
            all_ids = all_ids.to(model.device)
            gain = embedding(all_ids).norm() / embedding.weight[all_ids].norm()  # Gemma's is not 1
            for ids, state_gradient in zip(self._batches, self._gradients, strict=True):
                with torch.enable_grad(), embedding.register_forward_hook(record_lookup):
                    state = model.embed_tokens(ids)
                [gradient] = grad(state, lookups[0], state_gradient)
                lookups.clear()
                gradient = gradient.flatten(0, -2) * gain.nan_to_num(1)
                yield LookupGradient(name, gradient, ids.flatten())
        self._gradients.clear()

    def _create_leaf(self, state: Tensor) -> Tensor:
        return move_to_device(state, self._model.device).float().detach().requires_grad_()
