"""Checks that a candidate of `menobit compare`, or a template, was made from the source model."""

import math
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from menobit.errors import MenobitError
from menobit.inspection.summary import Inspection
from menobit.models.execution.blockwise_model import WeightReader
from menobit.models.execution.stored_model import LoadedModel
from menobit.models.loading.files import MODULES_FILE, ModelFiles
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.sentence_modules import SentenceModules
from menobit.models.tracing.model_trace import cache_per_source
from menobit.targets.registry import iterate_target_classes
from menobit.targets.settings import LayoutOptions
lazy from menobit.models.execution.sentence_runner import load_later_modules

_SAMPLED_TOKEN_COUNT = 256
_MAX_MODULE_ERROR = 0.01  # relative; it allows for bfloat16
_MIN_SIMILARITY = 0.3  # 2-bit embeddings score well above this


class MismatchError(Exception):
    """The message is a clause that names the difference. The handler adds the file's name."""


class CandidateModel:
    """The constructor reads only headers and the tokenizer. Opening also checks one matrix."""

    def __init__(
        self, source: PretrainedModelReader, inspection: Inspection, options: LayoutOptions
    ) -> None:
        self.path, self.size_bytes, self._source = Path(inspection.path), inspection.bytes, source
        try:
            for target_class in iterate_target_classes():
                if stored := target_class.match_candidate(source, inspection, options):
                    self._stored = stored
                    return
        except MismatchError as error:
            raise self._create_error(str(error)) from None
        raise MenobitError(f"No runtime loads {self.path}: kind={inspection.kind!r}.")

    def open_blockwise(self, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        model, read_weight = self._stored.open_blockwise(device, dtype)
        return model, self._add_checks(read_weight)

    def open_module(self, device: torch.device) -> AbstractContextManager[nn.Module]:
        return self._stored.open_module(device, self._add_checks)

    def _add_checks(self, read_weight: WeightReader) -> WeightReader:
        def read_checked_weight(name: str) -> Tensor:
            values = read_weight(name)
            if name == (self._source.embedding or self._source.matrices[0]):
                self._check_rows(name, values.flatten(1))
            return values

        return read_checked_weight

    def _check_rows(self, name: str, matrix: Tensor) -> None:
        """Compare cosines between rows, which quantization, scaling and rotation roughly keep."""
        ids = torch.linspace(0, len(matrix) - 1, _SAMPLED_TOKEN_COUNT).long().unique()
        cosines = []
        sampled = functional.embedding(ids.to(matrix.device), matrix).float().cpu()
        for rows in (sampled, self._source.read_tensor(name, ids).flatten(1)):
            unit_rows = functional.normalize(rows - rows.mean(0))
            cosines.append((unit_rows @ unit_rows.T).fill_diagonal_(0).flatten())
        if torch.cosine_similarity(cosines[0], cosines[1], dim=0) < _MIN_SIMILARITY:
            raise self._create_error("it has the same shapes, but unrelated weights")

    def _create_error(self, reason: str) -> MenobitError:
        return MenobitError(f"{self.path} is not a copy of {self._source.name}: {reason}.")


def check_setting(name: str, actual: object, expected: object) -> None:
    if isinstance(actual, int | float) and isinstance(expected, float):
        actual = expected if math.isclose(actual, expected, rel_tol=1e-4) else actual
    if actual != expected:
        raise MismatchError(f"its {name} is {actual!r:.60}, not {expected!r}")


def check_sentence_modules(source: PretrainedModelReader, directory: Path) -> None:
    """A candidate is scored with the modules of `source`, so its own must compute the same."""
    if not source.sentence_modules:
        return
    if not (files := ModelFiles(str(directory))).has_file(MODULES_FILE):
        raise MismatchError(f"it lacks {MODULES_FILE}, and so the original's pooling")
    actual = load_later_modules(str(directory), SentenceModules(files))
    expected = _load_original_modules(source)
    if repr(actual) != repr(expected):
        raise MismatchError(f"its modules after the first are {' '.join(map(repr, actual)):.300}")
    for pair in zip(actual.parameters(), expected.parameters(), strict=True):
        if pair[0].dist(pair[1]) > _MAX_MODULE_ERROR * pair[1].norm():
            raise MismatchError("the modules after its first have other weights")


@cache_per_source
def _load_original_modules(source: PretrainedModelReader) -> nn.Sequential:
    assert source.sentence_modules
    return load_later_modules(source.name, source.sentence_modules)


def check_tokens(tokens: list[str], tokenizer: PreTrainedTokenizerBase) -> None:
    """Compare `tokens` by id. Added tokens are skipped, since converters respell them."""
    added = tokenizer.added_tokens_decoder
    for expected, index in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        actual = tokens[index] if index < len(tokens) else None
        if index not in added and _normalize_token(str(actual)) != _normalize_token(expected):
            raise MismatchError(f"its tokenizer has {actual!r} at {index}, not {expected!r}")


def _normalize_token(token: str) -> str:
    """transformers renames the byte token for a tab if there is no other, as in Gemma 2."""
    return "\t" if token == "<0x09>" else token.replace("▁", " ")
