"""Time packed embedding lookups and ResNet-50 on a CPU, beside float32, with random weights."""

import copy
import time

import torch
from scoring import print_row
from torch import nn
from transformers import ResNetConfig, ResNetModel

import menobit

VOCABULARY_SIZE, WIDTH = 8192, 2048


def print_times(operation, layers, create_inputs, repeat_count):
    """Print each layer's minimum time. They take turns, since a shared machine's speed drifts."""
    times = {name: [] for name in layers}
    for _ in range(repeat_count):
        for name, layer in layers.items():
            batches, start = create_inputs(), time.perf_counter()
            for inputs in batches:
                layer(inputs)
            times[name].append((time.perf_counter() - start) / len(batches))
    float_seconds = min(times.pop("float32"))
    for name, seconds in times.items():
        cells = (f"{1e6 * value:,.1f}" for value in (min(seconds), float_seconds))
        print_row(operation, f"`{name}`", *cells)


def create_layers(layer, formats):
    layers = {"float32": layer}
    for name in formats:
        overrides = {"*": name} if isinstance(layer, nn.Embedding) else {}  # or it gets 8 bits
        layers[name] = menobit.quantize(
            copy.deepcopy(layer), name, method="nearest", overrides=overrides
        )
    return layers


@torch.no_grad()
def main():
    print_row("Operation", "Format", "Packed, µs", "float32, µs", is_header=True)
    embeddings = create_layers(nn.Embedding(VOCABULARY_SIZE, WIDTH), ["int4-g64", "trellis4-mean"])
    for shape in [(50, 1), (1, 512)]:
        operation = f"Lookup of {shape[1]} × {WIDTH:,}"
        print_times(
            operation, embeddings, lambda s=shape: torch.randint(VOCABULARY_SIZE, s).unbind(), 50
        )
    resnets = create_layers(ResNetModel(ResNetConfig()).eval(), ["int4-g64"])
    print_times("ResNet-50 on one image", resnets, lambda: [torch.randn(1, 3, 224, 224)], 15)


if __name__ == "__main__":
    main()
