"""The inputs of a mixture of experts, cached once for all of its experts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from menobit.algorithms.statistics import ActivationBatch
from menobit.algorithms.upstream_error import compute_token_weights
from menobit.infra.offload import ActivationCache, OffloadStore
from menobit.infra.process_group import ProcessGroup
from menobit.models.layer_group import LayerGroup
from menobit.nn.experts import Experts, Routing
from menobit.nn.hooks import patch_forward

_SAMPLE_TOKEN_COUNT = 256
_MAX_NORM_RATIO = 10.0  # to the median: a larger token's error is normalized away downstream


class ExpertInputs:
    """Each expert's rows are selected on demand, so the model need not run again for each."""

    def __init__(
        self,
        experts: Any,
        store: OffloadStore,
        device: torch.device,
        autocast: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.experts: Experts = experts
        self._device, self._autocast = device, autocast
        # Each expert indexes every batch, which a GPU would have to upload again if offloaded.
        self._store = store if device.type == "cpu" else OffloadStore()
        self._inputs, self._outputs = self._store.create_cache(), self._store.create_cache()
        self._activations: dict[
            int, ActivationCache
        ] = {}  # the inputs of each expert's last matrix
        self._accumulated_count = self._top_k = 0
        self._selections: list[dict[int, tuple[Tensor, Tensor]]] = []  # by batch and expert

    def add_batch(self, routing: Routing) -> None:
        routing = Routing(*(part.to(self._device, copy=True) for part in routing))
        self._inputs.append(routing.inputs)
        self._selections.append(routing.split_by_expert(self.experts.num_experts))
        self._top_k = routing.expert_indices.shape[1]

    def capture_inputs(self) -> RemovableHandle:
        """Add a batch at each call of the experts."""
        return self.experts.register_forward_pre_hook(
            lambda _, args, kwargs: self.add_batch(self.experts.get_routing(*args, **kwargs)),
            with_kwargs=True,
        )

    def iterate_activations(
        self,
        group: LayerGroup,
        reference_rows: Iterator[tuple[Tensor, Tensor]] | None,
        should_cache_inputs: bool = False,
    ) -> Iterator[ActivationBatch]:
        """Yield an expert's weighted inputs, and their difference from the `reference_rows`."""
        for inputs, weights in self.iterate_rows(group):
            if should_cache_inputs and group.is_expert_output:
                cache = self._activations.setdefault(group.expert or 0, self._store.create_cache())
                cache.append(inputs)
            errors = [next(reference_rows)[0] - inputs] if reference_rows else []
            yield ActivationBatch.from_tensors(inputs, *errors, token_weights=weights)

    def accumulate_expert_output(self, group: LayerGroup) -> None:
        """Apply an expert's last matrix to the inputs that `iterate_activations` has kept."""
        if not (cache := self._activations.pop(index := group.expert or 0, None)):
            return
        while len(self._outputs) < len(self._inputs):
            self._outputs.append(torch.zeros_like(self._inputs[len(self._outputs)]))
        for batches, activations in zip(self._list_chunks(), cache, strict=True):
            selected = [self._select_tokens(batch, group) for batch in batches]
            with self._autocast():
                outputs = self.experts.compute_outputs(index, activations)
            parts = outputs.split([len(tokens) for tokens, _ in selected])
            for batch, (tokens, weights), part in zip(batches, selected, parts, strict=True):
                mixed = self._outputs[batch]
                mixed.index_add_(0, tokens, (part * weights[:, None]).to(mixed.dtype))
        self._accumulated_count += 1

    def use_accumulated_outputs(self, batch: int) -> AbstractContextManager[None]:
        """Once every expert is finished, make the mixture return its outputs without running."""
        if self._accumulated_count < self.experts.num_experts:
            return nullcontext()
        return patch_forward(self.experts, lambda _: self._outputs[batch].clone(), "mix_outputs")

    def iterate_analysis_rows(
        self, group: LayerGroup, process_group: ProcessGroup, needs_local_rows: bool
    ) -> Iterator[Tensor]:
        """Yield an expert's weighted inputs, or a sample of any tokens if none was routed to it.

        The gradients carry the magnitude of the routing weights, so here these have unit RMS.
        """
        local = self._select_weights(range(len(self._selections)), group)
        count = sum(process_group.all_gather_object(len(local)))
        rms = (process_group.all_reduce(local.square().sum()) / max(count, 1)).sqrt()
        for inputs, weights in self.iterate_rows(group):
            yield inputs * (weights / rms.where(rms > 0, 1)).to(inputs.dtype)
        if not count or (needs_local_rows and not len(local)):
            yield self._sample_inputs(group)

    def iterate_possible_rows(self, group: LayerGroup) -> Iterator[Tensor]:
        """Yield an expert's inputs, and a sample of other tokens, since it may have had few."""
        yield self._sample_inputs(group)
        yield from (rows for rows, _ in self.iterate_rows(group) if len(rows))

    def iterate_rows(
        self, group: LayerGroup, routing: ExpertInputs | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `[tokens, columns]` of an expert's inputs, and `[tokens, 1]` of routing weights.

        The tokens are those that another model's `routing` sent to the expert, if that is given.
        There are at least two chunks, each of about one batch of tokens, but they may be empty.
        """
        routing = routing or self
        source = self if self.experts.has_row_per_token else routing
        for batches in routing._list_chunks():
            parts = [
                source._inputs[batch].index_select(0, routing._select_tokens(batch, group)[0])
                for batch in batches
            ]
            inputs = self._compute_group_inputs(group, torch.cat(parts))
            weights = routing._select_weights(batches, group)
            if group.is_expert_output:
                weights *= compute_token_weights(inputs.float(), max_norm_ratio=_MAX_NORM_RATIO)
            yield inputs, weights

    def _list_chunks(self) -> list[range]:
        batch_count = len(self._selections)
        count = min(batch_count, max(2, batch_count * self._top_k // self.experts.num_experts))
        return [range(start, batch_count, count) for start in range(count)]

    def _select_tokens(self, batch: int, group: LayerGroup) -> tuple[Tensor, Tensor]:
        if selected := self._selections[batch].get(group.expert or 0):
            return selected
        indices = torch.empty(0, dtype=torch.long, device=self._device)
        return indices, indices.float()

    def _select_weights(self, batches: range, group: LayerGroup) -> Tensor:
        return torch.cat([self._select_tokens(i, group)[1].float() for i in batches])[:, None]

    def _sample_inputs(self, group: LayerGroup) -> Tensor:
        return self._compute_group_inputs(group, self._inputs[0][-_SAMPLE_TOKEN_COUNT:])

    def _compute_group_inputs(self, group: LayerGroup, inputs: Tensor) -> Tensor:
        if not group.is_expert_output:
            return inputs
        with self._autocast():
            return self.experts.compute_activations(group.expert or 0, inputs)
