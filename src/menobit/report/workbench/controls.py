"""Parsing and validating the values of a page's form controls."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from menobit.errors import MenobitError
from menobit.formats import StorageBreakdown

NUMBER_TYPES = {"int": "Integers", "fp8-e4m3": "FP8 E4M3", "fp8-e5m2": "FP8 E5M2"}


class ControlError(MenobitError):
    """An invalid value. The page shows the message beside the control named `control_name`."""

    def __init__(self, control_name: str, message: str) -> None:
        super().__init__(message)
        self.control_name = control_name


class Controls(NamedTuple):
    values: Mapping[str, object]

    def get_text(self, name: str) -> str:
        if not isinstance(value := self.values.get(name, ""), str):
            raise ControlError(name, f"The setting {name} must be text.")
        return value

    def get_choice(self, name: str, choices: Collection[str]) -> str:
        if (value := self.get_text(name)) not in choices:
            raise ControlError(name, f"The setting {name} cannot be “{value[:40]}”.")
        return value

    def get_number(
        self, name: str, label: str, low: int, high: int, integer: bool = False
    ) -> float:
        text, expected = self.get_text(name), "an integer" if integer else "a number"
        with suppress(ValueError):
            if low <= (value := float(text)) <= high and not (integer and value % 1):
                return value
        raise ControlError(name, f"{label} must be {expected} from {low:,} to {high:,}.")

    def get_integer(self, name: str, label: str, low: int, high: int) -> int:
        return int(self.get_number(name, label, low, high, integer=True))


class FormatSettings(NamedTuple):
    """The format controls, which both views have."""

    element_type: str  # as in int4 or fp8-e4m3
    group_size: int
    is_asymmetric: bool

    @classmethod
    def from_controls(cls, controls: Controls) -> FormatSettings:
        number_type = controls.get_choice("kind", NUMBER_TYPES)
        group_size = controls.get_integer("group", "The group size", 1, 65536)
        if number_type != "int":
            return cls(number_type, group_size, is_asymmetric=False)
        is_asymmetric = controls.get_choice("scheme", ("symmetric", "asymmetric")) == "asymmetric"
        return cls(f"int{controls.get_integer('bits', 'Bits', 1, 8)}", group_size, is_asymmetric)

    @property
    def name(self) -> str:
        return f"{self.element_type}-g{self.group_size}" + "-offset" * self.is_asymmetric

    @property
    def is_all_zero(self) -> bool:
        return self.element_type == "int1" and not self.is_asymmetric

    def get_warnings(self, storage: StorageBreakdown) -> list[str]:
        """Warn if `storage` is larger than FP16, or if every weight decodes to zero."""
        warnings = []
        if storage.ratio < 1:
            warnings.append(
                f"This is larger than the original: {storage.bytes:,} bytes against "
                f"{2 * storage.weights:,} in FP16. The format's overhead exceeds the saving."
            )
        if self.is_all_zero:
            warnings.append(
                "With round-to-nearest, symmetric 1-bit uses only code 0, so every quantized "
                "weight decodes to zero. Asymmetric 1-bit uses two codes."
            )
        return warnings
