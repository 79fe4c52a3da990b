"""A GGUF file of rotated weights, for builds of llama.cpp that rotate the inputs to match."""

import math
from collections.abc import Mapping

from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.formats.rotated import RotatedFormat
from menobit.targets.gguf.hadamard import get_hadamard_metadata
from menobit.targets.gguf.header import encode_entries
from menobit.targets.gguf.target import FileLayout, GgufTarget

_MAX_BLOCK_SIZE = 256  # the largest superblock of any GGUF format
_MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen3", "qwen3_moe")  # llama.cpp rotates these


class HadamardTarget(GgufTarget):
    """Every matrix is rotated, even in a float format, so the header's size is constant."""

    runtime = "llama.cpp-hadamard"
    accepts_template = runs_in_ollama = False

    def _create_layout(self) -> FileLayout:
        if (model_type := self.source.config.model_type) not in _MODEL_TYPES:
            raise MenobitError(
                f"A model of type {model_type!r} cannot be stored rotated. Supported types: "
                f"{', '.join(_MODEL_TYPES)}. Use --for llama.cpp."
            )
        mappings = (layout := super()._create_layout()).mappings
        matrices = [mappings[name] for name in mappings if name in self._quantizable]
        widths = {segment.tensor: m.columns for m in matrices for segment in m.segments}
        self._block_size = math.gcd(_MAX_BLOCK_SIZE, *widths.values())
        transforms = {n: self.parse_format("f32").create_transform(w) for n, w in widths.items()}
        layout.entries.update(encode_entries(get_hadamard_metadata(transforms)))
        return layout

    def parse_format(self, name: str) -> RotatedFormat:
        return RotatedFormat.from_format(super().parse_format(name), self._block_size)

    def get_embedding_format(self, block_format: Format) -> Format:
        format = super().get_embedding_format(block_format)
        return RotatedFormat.from_format(format, self._block_size)

    def list_formats(self, name: str) -> list[Format]:
        return [RotatedFormat.from_format(f, self._block_size) for f in super().list_formats(name)]

    def get_warnings(self, formats: Mapping[str, Format]) -> list[str]:
        return [
            "The file needs a llama.cpp that supports the prism.hadamard settings. An older one, "
            "or transformers, will load it without an error and generate garbage."
        ]
