"""Running a user's model on a user's batches."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import call, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from menobit.data.batching import SEQUENCE_LENGTH
from menobit.errors import MenobitError
from menobit.nn.attention import expose_attention_inputs, list_input_modules
from menobit.nn.input_quantization import make_input_positional
from menobit.nn.matrices import find_matrices

MAX_BATCH_COUNT = 4096


@dataclass(frozen=True, eq=False)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    call_model: Callable[..., Any] = call  # takes the model and the arguments

    @property
    def sample_count(self) -> int:
        return next((len(values) for values in self._tensors if values.ndim), 1)

    @property
    def token_count(self) -> int:
        """The unpadded tokens of the first matrix of ids, or 0 if there is none."""
        ids = (x for x in self._tensors if x.ndim == 2 and not x.is_floating_point())
        return next((self.remove_padding(values[..., None]).numel() for values in ids), 0)

    @property
    def _tensors(self) -> Iterator[Tensor]:
        return _iterate_tensors([self.args, self.kwargs])

    def split(self, max_tokens: int) -> list[Batch]:
        """Split a batch of token ids by samples, unless its tensors disagree on their count."""
        count = self.sample_count
        if not self.token_count or any(values.shape[:1] != (count,) for values in self._tensors):
            return [self]
        step = max(1, max_tokens * count // self.token_count)
        getters = (itemgetter(slice(start, start + step)) for start in range(0, count, step))
        parts = (tree_map_only(Tensor, get, (self.args, self.kwargs)) for get in getters)
        return [Batch(args, kwargs, self.call_model) for args, kwargs in parts]

    def run_forward(self, model: nn.Module) -> Any:
        try:
            # The model gets copies, since it may change its inputs in place.
            kwargs = {key: _clone_if_tensor(value) for key, value in self.kwargs.items()}
            return self.call_model(model, *map(_clone_if_tensor, self.args), **kwargs)
        except MenobitError:
            raise
        except Exception as error:
            is_text = all(isinstance(x, str | list) for x in (*self.args, *self.kwargs.values()))
            advice = ". For text, pass a `tokenizer` too." if is_text else ""
            raise MenobitError(
                f"The model fails on one of the batches: {error!r}{advice}"
            ) from error

    def remove_padding(self, values: Tensor) -> Tensor:
        """Return the `[tokens, width]` that the attention mask keeps, if `values` fit the mask."""
        mask = self.kwargs.get("attention_mask")
        # A decoder's tokens could not be told from an encoder's of the same shape.
        decoder_shape = getattr(self.kwargs.get("decoder_input_ids"), "shape", None)
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape == decoder_shape:
            return values
        fits = values.shape[:-1] in (mask.shape, (mask.numel(),)) and not mask.all()
        return values[mask.bool().reshape(values.shape[:-1])] if fits else values


def parse_batches(model: nn.Module, data: Any, argument: str) -> list[Batch]:
    """A batch is a tensor, a mapping of keywords, or a sequence of arguments."""
    if data is None:
        return []
    if isinstance(data, str) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        raise MenobitError(f"`{argument}` must be batches of the model's inputs, not {data!r:.60}.")
    is_single = isinstance(data, Tensor | np.ndarray | Mapping)
    items = [data] if is_single else list(islice(data, MAX_BATCH_COUNT + 1))
    if not 0 < len(items) <= MAX_BATCH_COUNT:
        raise MenobitError(f"`{argument}` must have from 1 to {MAX_BATCH_COUNT} batches.")
    device = next(model.parameters()).device
    kinds = [parameter.kind for parameter in inspect.signature(model.forward).parameters.values()]
    positional_count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    limit = None if inspect.Parameter.VAR_POSITIONAL in kinds else positional_count

    def move(value: Any) -> Any:
        is_array = isinstance(value, Tensor | np.ndarray)
        return torch.as_tensor(value, device=device) if is_array else value

    def create_batch(item: Any) -> Batch:
        if isinstance(item, Mapping):
            return Batch((), {key: move(value) for key, value in item.items()})
        # A data loader's labels, for which the model has no parameter, are dropped.
        args = item[:limit] if isinstance(item, list | tuple) else [item]
        return Batch(tuple(map(move, args)), {})

    batches = [*map(create_batch, items)]
    for index, batch in enumerate(batches):
        if any(values.isnan().any() for values in batch._tensors):
            raise MenobitError(f"Batch {index} of `{argument}` holds NaN.")
    return batches


def take_batches(batches: list[Batch], sequence_count: int) -> list[Batch]:
    """Return at least two batches, with the tokens of `sequence_count` full sequences.

    A batch without tokens, such as one of images, counts as two sequences.
    """
    totals = accumulate(batch.token_count / SEQUENCE_LENGTH or 2 for batch in batches)
    return batches[: max(2, 1 + sum(total < sequence_count for total in totals))]


def compute_outputs(model: nn.Module, batch: Batch) -> tuple[list[Tensor], bool]:
    """Return the logits, or else every float tensor; and whether it is the logits."""
    output = batch.run_forward(model)
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.ndim and logits.shape[-1] > 1:
        return [batch.remove_padding(logits)], True
    return [batch.remove_padding(values) for values in find_float_tensors(output)], False


def find_float_tensors(output: Any) -> list[Tensor]:
    """Scalars, such as a loss, count only if there is nothing else."""
    tensors = [x for x in _iterate_tensors(output) if x.is_floating_point() and x.numel()]
    return [values for values in tensors if values.ndim] or [values[None] for values in tensors]


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode, without a KV cache."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        if getattr(config := getattr(model, "config", None), "use_cache", False):
            stack.callback(setattr, config, "use_cache", True)
            config.use_cache = False  # type: ignore[union-attr]
        yield


@contextmanager
def expose_layer_inputs(model: nn.Module) -> Iterator[None]:
    """Use evaluation mode, and make every matrix's input the first argument of some module."""
    with use_eval_mode(model), expose_attention_inputs(model), ExitStack() as stack:
        for matrix in find_matrices(model).values():
            for module in list_input_modules(matrix):
                stack.enter_context(make_input_positional(module))
        yield


def _clone_if_tensor(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _iterate_tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _iterate_tensors(part)
