"""What quantizing a module cost, in bytes and in error."""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass

from torch import nn

from menobit.calibration.in_memory.output_change import OutputChange
from menobit.calibration.in_memory.quantization import LayerReport
from menobit.models.loading.reparameterization import NOTICE
from menobit.nn.matrices import describe_non_matrix, find_router_layers
from menobit.sizes import format_bytes


@dataclass(frozen=True)
class Report:
    layers: dict[str, LayerReport]
    unquantized: dict[str, str]  # every other parameter, and why
    bytes: int  # of all parameters, once packed
    original_bytes: int
    bits_per_weight: float
    output: OutputChange | None

    @property
    def is_reparameterized(self) -> bool:
        return any(layer.folded_into for layer in self.layers.values())

    def __str__(self) -> str:
        lines = [
            f"{format_bytes(self.original_bytes)} packs into {format_bytes(self.bytes)}, "
            f"{self.bits_per_weight:.2f} bits per weight."
        ]
        kinds = Counter(
            (layer.packed.packing.layout.format.name, layer.method, layer.activations)
            for layer in self.layers.values()
        )
        for (format, method, activations), count in kinds.most_common():
            inputs = f", with {activations} activations" if activations else ""
            lines.append(f"  {count} in {format} by {method}{inputs}")
        reasons = defaultdict(list)
        for name, reason in self.unquantized.items():
            reasons[reason].append(name)
        for reason, names in reasons.items():
            listed = "" if reason == "a vector" else f": {', '.join(map(ascii, names))}"
            lines.append(f"  {len(names)} unquantized, each {reason}{listed}")
        if change := self.output:
            kl = "" if change.kl is None else f", KL {change.kl:.4f}"
            has_worse = change.worst_error > change.error
            worst = f" Another moved by {change.worst_error:.2%}." if has_worse else ""
            lines.append(
                f"On {'held-out' if change.held_out else 'the calibration'} batches, outputs moved "
                f"by {change.error:.2%}: cosine {change.cosine:.5f}, same top entry "
                f"{change.agreement:.1%}{kl}.{worst}"
            )
        else:
            lines.append(
                "The change in outputs is unmeasured: that takes batches and a float output."
            )
        if self.is_reparameterized:
            lines.append(NOTICE)
        return "\n".join(lines)


def create_report(
    model: nn.Module, layers: dict[str, LayerReport], matrices: Container[str]
) -> Report:
    """The model must still have all its parameters. The report's `output` is left as None."""
    parameters = dict(model.named_parameters())
    routers = {parameter for layer in find_router_layers(model) for parameter in layer.parameters()}

    def get_reason(name: str) -> str:
        if parameters[name] in routers:
            return "part of a router"
        return "left alone, as asked" if name in matrices else describe_non_matrix(model, name)

    unquantized = {name: get_reason(name) for name in parameters if name not in layers}
    size = sum(parameters[name].nbytes for name in unquantized)
    size += sum(layer.packed.data.nbytes for layer in layers.values())
    return Report(
        layers={name: layers[name] for name in parameters if name in layers},
        unquantized=unquantized,
        bytes=size,
        original_bytes=sum(parameter.nbytes for parameter in parameters.values()),
        bits_per_weight=8 * size / sum(parameter.numel() for parameter in parameters.values()),
        output=None,
    )
