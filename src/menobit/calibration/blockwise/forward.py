"""The float model's forward pass: each block's layer inputs, for the sensitivity analysis."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from torch import Tensor

from menobit.algorithms.overflow import check_all_finite
from menobit.algorithms.upstream_error import compute_token_weights
from menobit.calibration.blockwise import structure
from menobit.calibration.interfaces import ForwardStage, GroupInputs
from menobit.infra.progress import Progress
from menobit.infra.transfers import move_to_host
from menobit.infra.workspace import Workspace
from menobit.models.execution.activation_stream import ActivationStream
from menobit.models.layer_group import LayerGroup
from menobit.nn.hooks import record_calls


def get_inputs_key(step: str) -> str:
    """Return the key of a block's or the head's inputs, which the backward pass starts from."""
    return f"inputs of {step}"


@dataclass(frozen=True)
class ForwardPass:
    stream: ActivationStream
    workspace: Workspace
    needs_samples: bool  # whether every process needs some inputs of every expert
    batch_groups: Callable[[list[LayerGroup]], Iterator[list[LayerGroup]]]

    def iterate_stages(self, saved_batch_count: int, progress: Progress) -> Iterator[ForwardStage]:
        model, hidden, store = self.stream.model, self.stream.hidden, self.workspace.resume_store
        steps = [*model.blocks, head := model.source.head]
        advance = progress("Collecting Hessians", len(steps))
        for step in store.iterate_steps("forward", steps, [hidden], advance):
            saved = (hidden[batch] for batch in range(saved_batch_count))
            store[get_inputs_key(step)] = move_to_host([*map(model.compress_state, saved)])
            if step == head:
                self.stream.advance_to_head(model.read_weight)
                inputs = ((LayerGroup((head,), head), state.flatten(0, 1)) for state in hidden)
                yield ForwardStage(step, {}, {}, [inputs])
                hidden.clear()
                continue
            weights = structure.read_block_weights(model, step)
            mappings = structure.get_scale_mappings(model, step)
            yield ForwardStage(step, weights, mappings, self._iterate_block(step, weights))
            weights.clear()

    def _iterate_block(self, block: str, weights: dict[str, Tensor]) -> Iterator[GroupInputs]:
        """Yield the inputs of the dense groups together, and then of each batch of experts."""
        groups = structure.list_layer_groups(self.stream.model, block)
        routed = [group for group in groups if group.expert is not None]
        names = dict.fromkeys(group.input_module for group in routed)
        with ExitStack() as loaded:
            loaded.enter_context(self.stream.model.load_parameters(weights, weights.__getitem__))
            experts = {name: self.stream.create_expert_inputs(name) for name in names}

            def iterate_dense() -> GroupInputs:
                with ExitStack() as hooks:
                    for inputs in experts.values():
                        hooks.enter_context(inputs.capture_inputs())
                    yield from self._run_block(block, [g for g in groups if g.expert is None])
                if not routed:
                    loaded.close()
                self.workspace.offload_store.release_memory()

            yield iterate_dense()
            options = self.workspace.process_group, self.needs_samples
            for expert_groups in self.batch_groups(routed):
                yield (
                    (group, rows)
                    for group in expert_groups
                    for rows in experts[group.input_module].iterate_analysis_rows(group, *options)
                )

    def _run_block(self, block: str, groups: list[LayerGroup]) -> GroupInputs:
        model, hidden = self.stream.model, self.stream.hidden
        names = {group: structure.get_observed_module(group) for group in groups}
        modules = {name: model.model.get_submodule(name) for name in names.values()}
        for batch, state in enumerate(hidden):
            with record_calls(modules) as calls:
                hidden[batch] = output = model.run_block(block, state)
            inputs = {group: calls[name][0].flatten(0, -2) for group, name in names.items()}
            check_all_finite({group.name: inputs[group] for group in groups} | {block: output})
            weights = compute_token_weights(state, output)
            for group, rows in inputs.items():
                yield group, rows * weights.to(rows.dtype) if group.branch else rows
