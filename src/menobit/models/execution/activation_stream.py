"""Batches of hidden states that advance through a `BlockwiseModel`, one layer group at a time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from menobit.infra.offload import ActivationCache, OffloadStore
from menobit.models.execution.blockwise_model import BlockwiseModel, WeightReader
from menobit.models.execution.expert_inputs import ExpertInputs
from menobit.models.execution.split_forward import capture_arguments, capture_input
from menobit.models.layer_group import LayerGroup
from menobit.models.tracing.layer_groups import split_by_sequence


def list_input_parameters(model: BlockwiseModel) -> list[str]:
    """Return the parameters outside the blocks, except for an untied LM head."""
    source = model.source
    return [name for name in model.outer_names if name == source.embedding or name != source.head]


def list_output_parameters(model: BlockwiseModel) -> list[str]:
    """Return the parameters outside the blocks, except for an untied embedding."""
    source = model.source
    return [name for name in model.outer_names if name == source.head or name != source.embedding]


class ActivationStream:
    """Reaches each group by rerunning its block, with the finished branches' outputs cached."""

    def __init__(self, model: BlockwiseModel, batches: list[Tensor], store: OffloadStore) -> None:
        self.model, self.offload_store, self._batches = model, store, batches
        self.hidden = store.create_cache()  # the current block's input, for each batch
        self._branch_outputs: dict[LayerGroup, ActivationCache] = defaultdict(store.create_cache)
        self._expert_inputs: dict[str, ExpertInputs] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def embed_batches(self, read: WeightReader) -> None:
        """No block can run before this call, even if `hidden` is then restored from disk."""
        self.hidden.clear()
        with self.model.load_parameters(list_input_parameters(self.model), read):
            for ids in self._batches:
                self.hidden.append(self.model.embed_tokens(ids))

    def get_input(self, block: str, module_name: str, batch: int) -> Tensor:
        """Return a module's input as `[sequences, tokens, width]`."""
        module = self.model.model.get_submodule(module_name)
        inputs = capture_input(module, partial(self._run_block, block, batch))
        return split_by_sequence(inputs, len(self._batches[batch]))

    def create_expert_inputs(self, module_name: str) -> ExpertInputs:
        experts = self.model.model.get_submodule(module_name)
        return ExpertInputs(experts, self.offload_store, self.model.device, self.model.autocast)

    def get_expert_inputs(self, block: str, module_name: str) -> ExpertInputs:
        if module_name not in self._expert_inputs:
            inputs = self._expert_inputs[module_name] = self.create_expert_inputs(module_name)
            for batch in range(len(self)):
                run = partial(self._run_block, block, batch)
                args, kwargs = capture_arguments(inputs.experts, run)
                inputs.add_batch(inputs.experts.get_routing(*args, **kwargs))
        return self._expert_inputs[module_name]

    def advance_to_head(self, read: WeightReader) -> None:
        """Replace the last block's outputs by the LM head's inputs."""
        model, skipped = self.model, (self.model.source.embedding, self.model.source.head)
        with model.load_parameters([n for n in model.outer_names if n not in skipped], read):
            for batch, state in enumerate(self.hidden):
                self.hidden[batch] = capture_input(model.head, partial(model.compute_logits, state))

    def get_residual(self, batch: int) -> Tensor:
        """Return the residual stream after the branches that are finished so far."""
        residual = self.hidden[batch]
        for group, output in self._get_branch_outputs(batch).items():
            if group.residual_gain:
                residual = residual.add(output, alpha=group.residual_gain)
        return residual

    def finish_branch(self, group: LayerGroup, inputs: Tensor) -> Tensor:
        """Apply a branch's last matrix to the next batch, without hooks, and cache the output."""
        with self.model.autocast():
            output = self.model.get_module(group.name).forward(inputs)
        self._branch_outputs[group].append(output)
        return output

    def finish_block(self, block: str) -> None:
        self.model.run_batches(block, self.hidden, self._skip_finished_branches)
        self._branch_outputs.clear()
        self._expert_inputs.clear()

    def _get_branch_outputs(self, batch: int) -> dict[LayerGroup, Tensor]:
        caches = self._branch_outputs.items()
        return {group: cache[batch] for group, cache in caches if batch < len(cache)}

    def _run_block(self, block: str, batch: int) -> Tensor:
        with self._skip_finished_branches(batch):
            return self.model.run_block(block, self.hidden[batch])

    @contextmanager
    def _skip_finished_branches(self, batch: int) -> Iterator[None]:
        with ExitStack() as stack:
            for group, output in self._get_branch_outputs(batch).items():
                stack.enter_context(group.skip_branch(self.model.model, output))
            for inputs in self._expert_inputs.values():
                stack.enter_context(inputs.use_accumulated_outputs(batch))
            yield
