"""Rotating a model's residual stream, as in QuaRot (Ashkboos et al., 2024).

The rotation is fused into each parameter as it is read, so nothing is rotated at run time.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from menobit.algorithms.rotation import ResidualMapping, ResidualScaling, Rotation
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.tracing.block_structure import probe_residual_mapping
from menobit.models.tracing.head_structure import probe_head_structure

OUTSIDE_BLOCKS = ""  # what `get_block` returns for the embedding, final norm and LM head


def find_residual_mappings(model: BlockwiseModel) -> dict[str, ResidualMapping] | None:
    """Return the mappings of each block and `OUTSIDE_BLOCKS`, if all of them allow a rotation."""
    probed = {OUTSIDE_BLOCKS: probe_head_structure(model.source).residual_mapping}
    probed |= {block: probe_residual_mapping(model, block) for block in model.blocks}
    mappings = {block: mapping for block, mapping in probed.items() if mapping}
    return mappings if len(mappings) == len(probed) else None


@dataclass(frozen=True)
class ResidualRotation:
    """A rotation that leaves the predictions unchanged, unless the head is tied.

    A tied embedding must fit the head, so it scales the stream's channels by `scaling`. The first
    block compensates for that, except for each token's norm, and then outweighs the embedding.
    """

    mappings: Mapping[str, ResidualMapping]
    rotation: Rotation
    scaling: ResidualScaling | None = None

    def to_record(self) -> dict[str, Any]:
        return {"rotation": vars(self.rotation), "scaling": self.scaling and vars(self.scaling)}

    @classmethod
    def from_record(cls, mappings: Mapping[str, ResidualMapping], record: dict[str, Any]) -> Self:
        scaling = record["scaling"] and ResidualScaling(**record["scaling"])
        return cls(mappings, Rotation(**record["rotation"]), scaling)

    def apply_to(self, model: BlockwiseModel) -> BlockwiseModel:
        source, read = model.source, model.read_weight

        def read_rotated(name: str) -> Tensor:
            block = source.get_block(name)
            prefix = block and f"{block}."
            return self.rotation.transform_parameter(
                name.removeprefix(prefix),
                lambda relative_name: read(prefix + relative_name),
                self.mappings[block],
                self.scaling if block == source.blocks[0] else None,
            )

        model.read_weight = read_rotated
        return model
