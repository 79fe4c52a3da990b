"""Probing which transforms of the embedding, final norm and LM head preserve the predictions."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from menobit.algorithms.rotation import ResidualMapping, create_probe_rotation, equalize_gains
from menobit.algorithms.scale_mapping import ScaleMapping, iterate_candidate_mappings
from menobit.models.execution.blockwise_model import BlockWeights, BlockwiseModel
from menobit.models.execution.split_forward import capture_input
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.model_trace import cache_per_source, create_random_ids, is_close
from menobit.nn.hooks import patch_forward


@dataclass(frozen=True)
class HeadStructure:
    norm_mapping: ScaleMapping | None  # for the norm that scales only the head's inputs
    is_shift_invariant: bool  # whether one vector may be subtracted from all the head's rows
    position_embedding: str | None  # for a tied head, the table that must add that vector back
    residual_mapping: ResidualMapping | None  # if the residual stream may be rotated


@cache_per_source
def probe_head_structure(source: PretrainedModelReader) -> HeadStructure:
    probe, tables = _HeadProbe(source), (source.embedding, source.head)
    others = {name: source.shapes[name] for name in probe.model.outer_names if name not in tables}
    vectors = {n: shape for n, shape in others.items() if n.endswith(".weight") and not shape[1:]}
    candidates = iterate_candidate_mappings((), source.shapes[source.head][1], vectors, None)
    norm = next(filter(probe.is_head_norm, candidates), None)
    is_tied = source.head == source.embedding
    positions = next(filter(probe.is_added_to_embedding, others), None) if is_tied else None
    mapping, bias = None, source.head.removesuffix("weight") + "bias"
    # Any other parameter, such as an encoder's for another modality, may write to the stream too.
    if norm and others.keys() - {bias} == {norm.weight_name} and probe.is_rotatable(norm):
        embedding = None if is_tied else source.embedding
        mapping = ResidualMapping((replace(norm, matrices=(source.head,)),), {}, embedding)
    return HeadStructure(norm, probe.is_shift_invariant(), positions, mapping)


class _HeadProbe:
    """The modules outside the blocks, with random weights."""

    def __init__(self, source: PretrainedModelReader) -> None:
        self._source = source
        self.model = BlockwiseModel.from_dummy_weights(source, with_blocks=False)
        # The probes assign only the embedding's first rows, which need not include this one.
        self.model.get_module(source.embedding).padding_idx = None
        self._generator = torch.Generator().manual_seed(0)
        self._ids = create_random_ids(source)
        self._state = self.model.embed_tokens(self._ids)
        self._weights = dict(self.model.model.named_parameters())

    def is_head_norm(self, mapping: ScaleMapping) -> bool:
        scales = mapping.sample_probe_scales(self._generator)
        changed = {n: self._weights[n] for n in mapping.parameter_names if n in self._weights}
        mapping.fold_scales(changed, scales)
        (state, inputs), (_, expected) = self._run(changed), self._run({})
        return is_close(state, self._state) and is_close(inputs * scales, expected)

    def is_added_to_embedding(self, name: str) -> bool:
        rows = self._copy_used_rows()
        is_embedding = isinstance(self.model.get_module(name), nn.Embedding)
        if not is_embedding or self._weights[name][0].shape != rows[0].shape:
            return False
        shift = torch.randn(rows.shape[1], generator=self._generator)
        changed = {self._source.embedding: rows - shift, name: self._weights[name] + shift}
        return is_close(self._run(changed)[0], self._state)

    def is_rotatable(self, norm: ScaleMapping) -> bool:
        """Whether the residual stream starts as the embedding alone, and ends in an RMS norm."""
        rows, final = self._copy_used_rows(), self._state.clone()
        weight = self._weights[norm.weight_name]
        if not (self.model.is_residual_only and rows.shape[1] == len(weight) == final.shape[-1]):
            return False
        rotation = create_probe_rotation(final, self._generator)
        rotate = rotation.rotate_rows
        gains, scales = equalize_gains(norm, weight, rotation.channels)
        expected = rotate(self._run({}, final)[1] / scales)
        changed = {self._source.embedding: rotate(rows), norm.weight_name: gains}
        initial, inputs = self._run(changed, rotate(final))
        return is_close(initial, rotate(self._state.clone())) and is_close(inputs, expected)

    def is_shift_invariant(self) -> bool:
        """A softmax is invariant to a shift of the logits, but not after a soft cap."""
        vocab_size = self._source.shapes[self._source.head][0]
        head_outputs = torch.randn(*self._ids.shape, vocab_size, generator=self._generator)

        def compute_relative_logits(shift: float) -> Tensor:
            with patch_forward(self.model.head, lambda _: head_outputs + shift):
                logits = self.model.compute_logits(self._state)
            return (logits - logits[..., :1]).nan_to_num(0, 0, 0)

        return is_close(compute_relative_logits(30.0), compute_relative_logits(0.0))

    def _copy_used_rows(self) -> Tensor:
        embedding = self._weights[self._source.embedding]
        return embedding[: int(self._ids.max()) + 1].clone(memory_format=torch.contiguous_format)

    def _run(self, changed: BlockWeights, final: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the initial state and the head's inputs for `final`, using `changed` weights."""
        model, final = self.model, self._state if final is None else final
        for name, values in changed.items():
            model.set_parameter(name, values)
        initial = model.embed_tokens(self._ids)
        inputs = capture_input(model.head, partial(model.compute_logits, final))
        for name in changed:
            model.set_parameter(name, self._weights[name])
        return initial, inputs
