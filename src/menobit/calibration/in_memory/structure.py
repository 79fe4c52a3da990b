"""A module's matrices, embeddings, LM head and layer groups, as the engine names them."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import call

import torch
from torch import nn

from menobit.algorithms.transforms import InputStatistics
from menobit.calibration.in_memory.batches import Batch
from menobit.calibration.in_memory.tracing import (
    TracedGroup,
    find_residual_sources,
    summarize_inputs,
    trace_groups,
)
from menobit.models.layer_group import LayerGroup, iterate_expert_groups
from menobit.nn.experts import Experts, ExpertSlice, SplitModule
from menobit.nn.matrices import WeightMatrix

_REPEATED_SAMPLE_SIZE = 16384  # tokens


def get_head_module(model: nn.Module) -> nn.Module | None:
    """Return a language model's head, or None for any other module."""
    return getattr(model, "get_output_embeddings", lambda: None)()


def is_causal_lm(model: nn.Module) -> bool:
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    can_generate = getattr(model, "can_generate", bool)()
    return can_generate and not is_seq2seq and get_head_module(model) is not None


@dataclass(frozen=True)
class ModuleStructure:
    model: nn.Module
    matrices: dict[str, WeightMatrix]  # those to quantize
    batches: list[Batch]  # empty if the method needs no activations
    has_static_ranges: bool = False  # if so, every batch is traced

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def is_causal(self) -> bool:
        """Whether the batches' outputs are a causal language model's logits."""
        return is_causal_lm(self.model) and all(b.call_model is call for b in self.batches[:1])

    @cached_property
    def head(self) -> str | None:
        """The declared LM head, or else the first linear layer that is tied to an embedding."""
        linear = [matrix for matrix in self.matrices.values() if matrix.kind == "linear"]
        declared = [matrix for matrix in linear if matrix.layer is get_head_module(self.model)]
        return next((m.name for m in declared or [m for m in linear if m.is_embedding_table]), None)

    @cached_property
    def embeddings(self) -> list[str]:
        """The tables that are looked up by id, the largest first, as the token embedding is."""
        tables = (matrix for matrix in self.matrices.values() if matrix.is_embedding_table)
        names = [m.name for m in tables if m.kind == "embedding" or m.name == self.head]
        return sorted(names, key=lambda name: -self.matrices[name].shape[0])

    @cached_property
    def expert_slices(self) -> dict[str, ExpertSlice]:
        return {
            f"{path}.{name}": replace(part, fused_name=f"{path}.{part.fused_name}")
            for path, module in self.model.named_modules()
            if isinstance(module, SplitModule)
            for name, part in module.slices.items()
        }

    @cached_property
    def traced(self) -> list[TracedGroup]:
        arguments = self.matrices.values(), self.batches, self.head, self.has_static_ranges
        groups = trace_groups(self.model, *arguments)
        if groups:
            find_residual_sources(self.model, groups, self.batches[0])
        return groups

    @cached_property
    def groups(self) -> dict[LayerGroup, TracedGroup]:
        """The groups that the batches reach, in execution order. Experts share a traced group."""
        paths, groups = {module: path for path, module in self.model.named_modules()}, {}
        for traced in self.traced:
            if isinstance(experts := traced.hook_modules[0], Experts):
                for group in iterate_expert_groups(paths[experts], experts):
                    if names := tuple(name for name in group.matrices if name in self.matrices):
                        groups[replace(group, matrices=names)] = traced
            else:
                group = self._create_group(traced.matrices)
                groups[replace(group, residual_gain=float(bool(traced.residual_source)))] = traced
        return groups

    @cached_property
    def repeated_group_samples(self) -> dict[WeightMatrix, InputStatistics]:
        matrices = [traced.matrices[0] for traced in self.traced if not traced.runs_once]
        return summarize_inputs(self.model, matrices, self.batches, _REPEATED_SAMPLE_SIZE)

    def order_groups(self, is_head_lookup: bool) -> list[LayerGroup]:
        """Return a group for every matrix. Those with no inputs to wait for come first.

        If `is_head_lookup`, so does a tied head, and later layers then correct its lookup error.
        """
        lookups = {name for name in self.embeddings if is_head_lookup or name != self.head}
        traced = [group for group in self.groups if group.name not in lookups]
        covered = {name for group in traced for name in group.matrices}
        others = (self._create_group([m]) for m in self.matrices.values() if m.name not in covered)
        return [*(replace(group, is_lookup=group.name in lookups) for group in others), *traced]

    def _create_group(self, matrices: list[WeightMatrix]) -> LayerGroup:
        first = matrices[0]
        is_convolution = first.kind == "convolution" and first.has_shared_inputs
        return LayerGroup(
            tuple(matrix.name for matrix in matrices),
            first.name,
            is_routed=first.name in self.expert_slices,
            is_tied=first.is_embedding_table,
            kernel_size=first.shape[1] // first.in_channels if is_convolution else 0,
        )
