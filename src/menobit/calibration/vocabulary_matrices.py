"""Embeddings and the LM head: the Hessian that each is quantized against, and its rows' costs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.calibration.records import AnalysisRecords

# The fractions of token importance that follow the token id and that are uniform. The rest is
# measured. Ids in the first `_FLAT_PREFIX` of the vocabulary count about equally.
_ID_PRIOR, _UNIFORM_PRIOR, _FLAT_PREFIX = 0.3, 0.2, 0.01


@dataclass
class VocabularyMatrices:
    records: AnalysisRecords
    read_original: Callable[[str], Tensor]  # any parameter of the float model
    read_weight: Callable[[str], Tensor]  # the same, as it is to be quantized
    embeddings: Sequence[str]  # the token embedding comes first
    head: str | None  # one of `embeddings`, if it is tied
    special_ids: Collection[int] = ()
    head_scales: Tensor | None = None  # by which a reparameterized head's inputs are divided

    def get_hessian(self, name: str) -> tuple[Tensor, int] | None:
        """Return `[columns, columns]` and its token count, or None without gradients for `name`."""
        lookups = self.records.embedding_fisher.get(name)
        inputs, fisher = self.records.head_inputs.get(name), self.records.head_fisher.get(name)
        if not (inputs and fisher):
            return (lookups.hessian, lookups.token_count) if lookups else None
        hessian = inputs.hessian
        if (scales := self.head_scales) is not None:
            hessian = hessian / scales.outer(scales).to(hessian.device)
        if not lookups:
            return hessian, inputs.token_count
        # A frequent token matters as an input and as an output alike, so the two Hessians add.
        return lookups.hessian + hessian * fisher.row_costs.sum(), lookups.token_count

    def get_row_costs(self, name: str) -> Tensor:
        """Return each row's weight in the loss that `get_hessian` defines."""
        if lookups := self.records.embedding_fisher.get(name):
            return lookups.token_probabilities
        fisher = self.records.head_fisher.get(name)
        assert fisher
        return fisher.row_costs

    def estimate_token_probabilities(self, name: str, row_count: int) -> Tensor:
        """Estimate each token's share of future text, from lookups, predictions and a prior.

        A tokenizer lists bytes first, and then words by their frequency in its own training text,
        which covers the languages that calibration lacks.
        """
        is_token = name in (self.head, *self.embeddings[:1])
        embedding = next(iter(self.embeddings), name) if is_token else name
        lookups = self.records.embedding_fisher.get(embedding)
        head = self.records.head_fisher.get(self.head) if is_token else None
        measured = [
            pad(shares, (0, row_count - len(shares)))  # the two may differ in unused rows
            for record in (lookups, head)
            if record and (shares := record.token_probabilities) is not None
        ]
        ranks = torch.arange(row_count)
        ranks[[token for token in self.special_ids if is_token and token < row_count]] = 0
        prior = 1 / (ranks + _FLAT_PREFIX * row_count)
        observed = (1 - _ID_PRIOR - _UNIFORM_PRIOR) * sum(measured) / max(1, len(measured))
        return observed + _ID_PRIOR * prior / prior.sum() + _UNIFORM_PRIOR / row_count
