"""Formats for a runtime that applies a Hadamard rotation to the inputs, with any codebook."""

from dataclasses import dataclass, fields

from menobit.formats.format import Format
from menobit.formats.input_transform import InputTransform, sample_signs


@dataclass(frozen=True)
class RotatedFormat(Format):
    """All matrices of one width share the rotation, so it does not count towards their size."""

    rotation_size: int = 1  # the number of channels in each Hadamard block

    @classmethod
    def from_format(cls, format: Format, rotation_size: int) -> RotatedFormat:
        return cls(*(getattr(format, field.name) for field in fields(Format)), rotation_size)  # type: ignore[call-arg]

    @property
    def base_format(self) -> Format:
        return Format(*(getattr(self, field.name) for field in fields(Format)))

    def create_transform(self, columns: int) -> InputTransform:
        return InputTransform(signs=sample_signs(columns, 0), block_size=self.rotation_size)


def is_rotated(format: Format) -> bool:
    """Whether the codes represent rotated weights, by the format's rotation or the runtime's."""
    return format.has_own_rotation or isinstance(format, RotatedFormat)
