import pytest
import torch

from menobit.algorithms.clipping import find_clip_bounds
from menobit.algorithms.rtn import quantize_nearest
from menobit.formats import parse_format


@pytest.mark.parametrize("name", ["int2-row-asym", "int3-row", "int4-row-asym", "int6-row"])
def test_search_on_long_rows_is_as_good_as_a_full_grid(name, monkeypatch):
    format, matrix = parse_format(name), torch.distributions.StudentT(6).sample((64, 576))

    def compute_error():
        bounds = find_clip_bounds(matrix, format, "search")
        return (quantize_nearest(matrix, format, bounds).dequantize() - matrix).square().sum()

    bisected = compute_error()
    monkeypatch.setattr("menobit.algorithms.clipping._MIN_BISECTED_SIZE", matrix.numel())
    assert bisected < 1.002 * compute_error()
