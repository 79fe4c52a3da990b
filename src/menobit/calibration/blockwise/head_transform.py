"""With `reparameterize`, the LM head is centred and gets channel scales, so it quantizes better.

Subtracting one vector from all rows shifts every logit equally. The final norm undoes the scales.
"""

from dataclasses import replace
from statistics import mean

import torch
from torch import Tensor

from menobit.algorithms.channel_scales import compute_channel_scales
from menobit.algorithms.hessian import factor_for_formats
from menobit.algorithms.tied_head import compute_tied_transform, search_tied_scales
from menobit.calibration.vocabulary_matrices import VocabularyMatrices
from menobit.formats import Format
from menobit.formats.tiers import flatten_formats
from menobit.infra.process_group import ProcessGroup
from menobit.models.tracing.head_structure import probe_head_structure
from menobit.targets.base import Target

_MIN_CENTRE_FRACTION = 0.05  # of the rows' squared norm: for less, the logits are left unshifted
_ROW_CHUNK_SIZE = 1024


def reparameterize_head(
    vocabulary: VocabularyMatrices, target: Target, format: Format, process_group: ProcessGroup
) -> VocabularyMatrices:
    """Return `vocabulary` with the head, which is to be in `format`, and its neighbours changed."""
    source, read, formats = target.source, vocabulary.read_original, flatten_formats([format])
    if not (target.settings.reparameterize and all(part.codebook for part in formats)):
        return vocabulary
    head, is_tied, records = source.head, source.head == source.embedding, vocabulary.records
    inputs, fisher = records.head_inputs.get(head), records.head_fisher.get(head)
    lookups = records.embedding_fisher.get(source.embedding)
    assert inputs and fisher and lookups

    def compute_moments() -> tuple[Tensor, Tensor]:
        """Return each column's mean and mean square, with the rows weighted by their costs."""
        shares, weight = (fisher.row_costs / fisher.row_costs.sum()).nan_to_num(0), read(head)
        return shares @ weight, shares @ weight.square()

    def select_scales(channels: Tensor) -> Tensor:
        if is_tied:
            head_hessian = inputs.hessian * fisher.row_costs.sum()
            bits = mean(part.bits_per_weight for part in formats)
            return search_tied_scales(power, head_hessian, lookups.hessian, bits)
        factor = factor_for_formats([], inputs.hessian, inputs.token_count)
        return compute_channel_scales((power / power.mean()).nan_to_num(0), factor, channels)

    structure, changed = probe_head_structure(source), dict[str, Tensor]()
    centre, power = process_group.run_on_rank_zero(compute_moments)
    positions, scales = structure.position_embedding, torch.ones_like(centre)
    if (
        structure.is_shift_invariant
        and (positions or not is_tied)  # which can add the centre back to a tied embedding
        and positions not in target.frozen
        and source.generation_config.repetition_penalty in (None, 1)  # it multiplies logits
        and centre.square().sum() > _MIN_CENTRE_FRACTION * power.sum()
    ):
        power = (power - centre.square()).clamp(min=0)
        changed |= {positions: read(positions) + centre} if positions else {}
    else:
        centre = torch.zeros_like(centre)
    if (norm := structure.norm_mapping) and target.frozen.isdisjoint(norm.parameter_names):
        changed |= {name: read(name) for name in norm.parameter_names if name in source.shapes}
        scales = process_group.run_on_rank_zero(lambda: select_scales(norm.channels))
        scales = norm.round_scales(changed, scales, target.dtype)
        norm.fold_scales(changed, scales)

    def read_weight(name: str) -> Tensor:
        if name in changed:
            return changed[name].clone()
        if name != head or not (centre.any() or scales.ne(1).any()):
            return read(name)
        weight = read(name) - centre
        if not is_tied:
            return weight.mul_(scales)
        hessian = scaled.get_hessian(head)
        assert hessian
        transform = compute_tied_transform(scales, hessian[0], lookups.hessian)
        for rows in weight.split(_ROW_CHUNK_SIZE):
            rows.copy_(rows @ transform)
        return weight

    return (scaled := replace(vocabulary, read_weight=read_weight, head_scales=scales))
