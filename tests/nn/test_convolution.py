"""Packed convolutions, compared with torch's on the dequantized weights."""

import copy

import pytest
import torch
from torch import nn

import menobit
from menobit.nn import convolution

GEOMETRIES = [
    (nn.Conv2d, (5, 4), {"kernel_size": 1}),
    (nn.Conv2d, (5, 4), {"kernel_size": (3, 2), "padding": 1, "stride": 2, "bias": False}),
    (nn.Conv2d, (4, 5), {"kernel_size": 3, "padding": "same", "padding_mode": "reflect"}),
    (nn.Conv2d, (12, 6), {"kernel_size": 6, "stride": 6}),
    (nn.Conv1d, (11,), {"kernel_size": 3, "dilation": 2}),
]


@pytest.fixture
def decode_calls(monkeypatch):
    calls, decode_weight = [], convolution.decode_weight
    monkeypatch.setattr(
        convolution, "decode_weight", lambda *args: calls.append(args) or decode_weight(*args)
    )
    return calls


def create_layers(layer, format="int4-g64", **options):
    packed = menobit.quantize(layer, format, method="nearest", **options).requires_grad_(False)
    return packed, menobit.dequantize(copy.deepcopy(packed))


def assert_same_outputs(packed, reference, images):
    actual, expected = packed(images), reference(images)
    torch.testing.assert_close(actual, expected, check_stride=bool(expected.numel()))


@pytest.mark.parametrize(("layer_class", "size", "geometry"), GEOMETRIES)
def test_few_patches_multiply_the_packed_weight(layer_class, size, geometry, decode_calls):
    layers, images = create_layers(layer_class(64, 330, **geometry)), torch.randn(2, 64, *size)
    assert_same_outputs(*layers, images)
    if layer_class is nn.Conv2d:
        assert_same_outputs(*layers, images.contiguous(memory_format=torch.channels_last))
    assert not decode_calls
    for other in (images[0], images[:0], images.repeat(20, *[1] * (images.ndim - 1))):
        assert_same_outputs(*layers, other)
    assert len(decode_calls) == 3


@pytest.mark.parametrize(
    ("groups", "options", "decode_count"),
    [
        (2, {}, 1),
        (1, {"arithmetic": "exact"}, 1),
        (1, {"transform": "hadamard"}, 1),
        (1, {"activations": "int8"}, 0),
        (1, {"format": "trellis3-mean"}, 0),
    ],
)
def test_convolution_options_match_torch(groups, options, decode_count, decode_calls):
    layers = create_layers(nn.Conv1d(64, 32, 3, groups=groups), **options)
    assert_same_outputs(*layers, torch.randn(1, 64, 4))
    assert len(decode_calls) == decode_count
    with pytest.raises(RuntimeError):
        layers[0](torch.randn(1, 64, 2))


@pytest.mark.parametrize(
    "settings",
    [
        {"dilation": (2, 2), "padding": (2, 1)},
        {"stride": 2},
        {"padding": "same", "dilation": 3},
        {"padding": "valid"},
    ],
    ids=str,
)
def test_geometry_can_be_edited_after_construction(settings, decode_calls):
    layers = create_layers(nn.Conv2d(64, 330, (3, 2), padding=1))
    for layer in layers:
        vars(layer).update(settings)
    assert_same_outputs(*layers, torch.randn(1, 64, 6, 6))
    assert not decode_calls


def test_convolution_runs_under_vmap():
    layers, images = create_layers(nn.Conv2d(64, 330, 3)), torch.randn(2, 1, 64, 4, 4)
    torch.testing.assert_close(*(torch.vmap(layer)(images) for layer in layers))
