"""A tiered matrix is equivalent to quantizing each row in its own tier's format."""

import pytest
import torch
from torch import nn

import menobit
from menobit import MenobitError
from menobit.formats import InputTransform
from menobit.formats.tiers import TieredLayout, TieredMatrix, parse_tiered_format
from menobit.nn import matmul
from menobit.nn.matrices import find_matrices
from menobit.nn.packed_layers import pack_layers
from menobit.nn.packed_matrix import PackedMatrix, PackingConfig

FORMAT_NAME, ROWS = "bf16:3+int6-g32-asym:21+int3-g16", 70


def create_tied_model():
    model = nn.ModuleDict({"embedding": nn.Embedding(ROWS, 48), "head": nn.Linear(48, ROWS)})
    model.head.weight = model.embedding.weight
    return model


def pack_in_tiers(model, arithmetic="float"):
    """Pack the model in place, and return its expected dequantized weights."""
    format, weights = parse_tiered_format(FORMAT_NAME), model.embedding.weight.data
    ranking = torch.randperm(ROWS)
    expected, tiers = torch.empty_like(weights), []
    for name, rows in zip(
        ("bf16", "int6-g32-asym", "int3-g16"), ranking.split([3, 21, 46]), strict=True
    ):
        quantized = menobit.quantize_tensor(weights[rows := rows.sort().values], name)
        expected[rows] = quantized.dequantize()
        tiers.append(quantized.unpack())
    layout = TieredLayout(format, weights.shape)
    data = layout.pack(
        TieredMatrix(format, format.assign_tiers(ranking), tiers=tuple(tiers)), InputTransform()
    )
    [matrix] = find_matrices(model).values()
    pack_layers(model, {matrix: PackedMatrix(PackingConfig(layout, None, arithmetic), data)})
    return expected


@pytest.mark.parametrize(
    ("arithmetic", "tolerance"), [("exact", 1e-6), ("float", 1e-6), ("int8", 0.02)]
)
def test_tiered_matrix_matches_reference_lookups_outputs_and_gradients(arithmetic, tolerance):
    expected = pack_in_tiers(model := create_tied_model(), arithmetic)
    ids, inputs = torch.randint(ROWS, (2, 50)), torch.randn(2, 5, 48, requires_grad=True)
    torch.testing.assert_close(model.embedding(ids), expected[ids])
    outputs, expected_outputs = model.head(inputs), inputs @ expected.T + model.head.bias
    assert (outputs - expected_outputs).norm() < tolerance * expected_outputs.norm()
    gradient = torch.randn_like(expected_outputs)
    torch.testing.assert_close(
        torch.autograd.grad(outputs, inputs, gradient)[0], gradient @ expected
    )
    for row in (-1, ROWS):
        with pytest.raises(IndexError):
            model.embedding(torch.tensor([0, row]))
    torch.testing.assert_close(menobit.dequantize(model).head.weight.data, expected)


def test_static_shape_lookup_matches_and_runs_on_the_meta_device(monkeypatch):
    expected = pack_in_tiers(model := create_tied_model())
    matrix = model.embedding.get_packed_matrix("weight")

    def decode_rows(data, ids):
        return matmul._decode_tiers(data, ids, matrix.packing.key, static_shapes=True)

    ids = torch.randperm(ROWS)
    assert torch.equal(decode_rows(matrix.data, ids), expected[ids])
    # On the meta device, reading any value fails, as it would during CUDA graph capture.
    monkeypatch.setattr(matmul, "_decode_rows", matmul._decode_op)
    assert decode_rows(matrix.data.to("meta"), ids.to("meta")).shape == expected.shape


@pytest.mark.parametrize(
    "name", ["q6_k+q3_k", "q6_k:0+q3_k", "q6_k:-1+q3_k", "q6_k:16+", "x:1+q3_k"]
)
def test_parse_tiered_format_rejects_invalid_names(name):
    with pytest.raises(MenobitError):
        parse_tiered_format(name)


def test_plan_reports_why_an_unsupported_tier_is_replaced(tiny_model, output_directory):
    plan = menobit.plan(tiny_model(), output_directory, overrides={"*embed*": "q6_k:16+int4-g64"})
    [substitution] = plan.substitutions
    assert substitution.reason == "rows of 64 weights are not whole blocks of 256"
