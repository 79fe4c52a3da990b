import pytest
import torch

from menobit.infra.precision import use_matmul_dtype
from menobit.kernels.dense import int16
from menobit.kernels.dense.int16 import multiply_int16
from menobit.kernels.dense.matmul import add_lower_gram, compute_int16_linear, mirror_lower_triangle

needs_avx2 = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")


def compute_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def multiply(left, right):
    multiply_int16(left, right, product := torch.full((len(left), right.shape[1]), torch.nan))
    return product


@needs_avx2
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 17), (101, 1001, 277), (300, 1283, 70)])
def test_int16_product_matches_float64_in_every_layout(shape, monkeypatch):
    monkeypatch.setattr(int16, "_MAX_PACKED_ELEMENTS", 100_000)
    left, right = torch.randn(shape[:2]), torch.randn(shape[1:])
    expected = left.double() @ right.double()

    def list_layouts(matrix):
        padded = torch.full((len(matrix) + 2, 2 * matrix.shape[1] + 3), torch.nan)
        sliced, strided = padded.clone()[1:-1, 3 : 3 + matrix.shape[1]], padded[1:-1, 2:-1:2]
        return matrix, matrix.T.contiguous().T, sliced.copy_(matrix), strided.copy_(matrix)

    for first in list_layouts(left):
        for second in list_layouts(right):
            assert compute_error(multiply(first, second), expected) < 1e-3


@needs_avx2
@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
def test_parallel_vectors_do_not_overflow(scale):
    vectors = torch.cat([torch.ones(1, 640), torch.eye(640)[:4], -torch.eye(640)[:4]])
    for left in (vectors, vectors.T.contiguous().T):
        product = multiply(left * scale, left.T) / scale
        assert torch.allclose(product, vectors @ vectors.T, rtol=2e-3)


@needs_avx2
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_value_reaches_only_its_own_row(value):
    left, right = torch.randn(9, 50), torch.randn(50, 20)
    left[3, 7], left[5] = value, 0
    for product in (multiply(left, right), multiply(left.T.contiguous().T, right)):
        assert product.isfinite().sum(1).tolist() == [20, 20, 20, 0, 20, 20, 20, 20, 20]
        assert not product[5].any()


@needs_avx2
def test_int16_product_is_independent_of_thread_count(request):
    left, right = torch.randn(200, 700), torch.randn(700, 600)
    expected = multiply(left, right)
    request.getfixturevalue("three_threads")
    assert torch.equal(multiply(left, right), expected)


@needs_avx2
def test_int16_linear_has_the_gradient_of_linear():
    inputs = torch.randn(2, 200, 300, requires_grad=True)
    weight, bias, gradient = torch.randn(400, 300), torch.randn(400), torch.randn(2, 200, 400)
    outputs = compute_int16_linear(inputs, weight, bias)
    assert 1e-5 < compute_error(outputs.detach(), inputs.detach() @ weight.T + bias) < 1e-3
    assert (
        1e-5
        < compute_error(*torch.autograd.grad(outputs, inputs, gradient), gradient @ weight)
        < 1e-3
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (torch.float32, 1e-6),
        (torch.bfloat16, 5e-3),
        pytest.param(torch.int16, 1e-3, marks=needs_avx2),
    ],
)
def test_gram_matrix_sums_batches(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(int16, "_MAX_PACKED_ELEMENTS", 50_000)
    rows, total = torch.randn(800, 333), torch.zeros(333, 333)
    with use_matmul_dtype(dtype):
        for batch in rows.chunk(2):
            add_lower_gram(total, batch)
    assert compute_error(mirror_lower_triangle(total), rows.T @ rows) < tolerance
    assert torch.equal(total, total.T)
