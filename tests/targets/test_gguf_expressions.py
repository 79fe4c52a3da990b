"""Traced tensors, checked against the same operators on real ones."""

import pickle
import random

import numpy as np
import pytest
import torch

from menobit.targets.gguf.converter.expression import Leaf, NotInvertibleError
from menobit.targets.gguf.converter.tracing import get_expression, trace_expression

SHAPE = (4, 6, 8)
MOVES = [
    lambda x, _: x.transpose(0, -1),
    lambda x, _: x.reshape(2, -1) if x.numel() % 2 == 0 else x.flatten()[None],
    lambda x, _: x[..., 1:] if x.shape[-1] > 1 else x,
    lambda x, _: x[::2],
    lambda x, _: x.chunk(2, -1)[-1].contiguous().half(),
    lambda x, _: x[[-1, 0]],
    lambda x, _: x.index_select(-1, torch.arange(x.shape[-1]).flip(0)),
    lambda x, _: torch.nn.functional.pad(x, (1, 2)),
    lambda x, _: torch.stack([x, x.clone()], 1).flatten(0, 1),
    lambda x, other: torch.cat([x.flatten(), other.flatten().to(x.dtype)])[None],
    lambda x, other: torch.cat([other[1:], other[:1]])[2] if x.numel() < 8 else x,
]


def create_leaves():
    """Every value is unique, and exact in float16."""
    values = torch.arange(1.0, 1 + 2 * np.prod(SHAPE)).view(2, *SHAPE)
    real = dict(zip("ab", values, strict=True))
    return real, [trace_expression(Leaf(SHAPE, name)) for name in real]


@pytest.mark.parametrize("seed", range(40))
def test_moves_evaluate_and_locate_as_on_real_tensors(seed):
    real, (traced, traced_other) = create_leaves()
    expected = real["a"]
    for move in random.Random(seed).choices(MOVES, k=6):
        expected, traced = move(expected, real["b"]), move(traced, traced_other)
    expression = pickle.loads(pickle.dumps(get_expression(traced)))
    assert torch.equal(expression.evaluate(real.__getitem__).float(), expected.float())
    origins, ids, indices = expression.locate_elements(np.arange(expected.numel()))
    names = [origins[index].name for index in ids]
    located = [float(real[n].flatten()[i]) if n else 0 for n, i in zip(names, indices, strict=True)]
    assert located == expected.flatten().tolist()


def test_added_constant_is_an_offset_and_other_arithmetic_is_only_evaluated():
    real, (traced, other) = create_leaves()
    [origin] = get_expression(traced + 1).locate_elements(np.arange(3)).origins
    assert origin == ("a", 1.0)
    traced *= 0.01
    expression = get_expression(-traced.exp() + other.mean())
    expected = -(real["a"] * 0.01).exp() + real["b"].mean()
    torch.testing.assert_close(expression.evaluate(real.__getitem__), expected)
    with pytest.raises(NotInvertibleError):
        expression.locate_elements(np.arange(3))
