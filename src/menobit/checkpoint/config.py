"""`MenobitConfig`: the options for quantizing in `from_pretrained`, or a checkpoint's manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from menobit.checkpoint.manifest import QUANT_METHOD
from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.formats.names import parse_model_format
from menobit.nn.packed_matrix import parse_arithmetic
from menobit.sizes import check_single_goal, parse_size
lazy from menobit.algorithms.activations import ActivationQuantizer
lazy from menobit.algorithms.method import MethodConfig

_CALIBRATION_OPTIONS = {"calibration", "dataset", "effort", "evaluation", "reparameterize"}
_MANIFEST_KEYS = {"version", "matrices", "tied"}


@dataclass(frozen=True, kw_only=True)
class DataFreeOptions:
    """The parsed options of a `MenobitConfig`. `format` is None if there is a budget."""

    format: Format | None
    bits: float | None
    size: int | None
    overrides: dict[str, Format | None]
    method: MethodConfig
    activations: ActivationQuantizer | None
    arithmetic: str
    seed: int

    @property
    def has_budget(self) -> bool:
        return self.format is None


class MenobitConfig(QuantizationConfigMixin):
    """Pass it to `from_pretrained` as `quantization_config`, to quantize each matrix as it loads.

    The options are those of `menobit.quantize` that need no calibration data.
    `modules_to_not_convert` names modules whose matrices, at any depth, stay unquantized.
    """

    def __init__(
        self,
        format: str | Format | None = None,
        *,
        bits: float | None = None,
        size: int | str | None = None,
        overrides: Mapping[str, str | Format | None] | None = None,
        modules_to_not_convert: str | Sequence[str] | None = None,
        method: str = "search",
        clip: str | float | None = None,
        transform: str | Sequence[str] | None = None,
        activations: str | None = None,
        arithmetic: str = "int8",
        seed: int = 0,
        **unknown_options: Any,
    ) -> None:
        if names := unknown_options.keys() & _CALIBRATION_OPTIONS:
            raise _create_calibration_error(min(names))
        self.quant_method, self.format, self.bits, self.size = QUANT_METHOD, format, bits, size
        self.overrides, self.modules_to_not_convert = overrides, modules_to_not_convert
        self.method, self.clip, self.transform, self.seed = method, clip, transform, seed
        self.activations, self.arithmetic = activations, arithmetic
        if unknown_options:
            raise MenobitError(
                f"MenobitConfig has no option {min(unknown_options)!r}. Its options are: "
                f"{', '.join(sorted(vars(self).keys() - {'quant_method'}))}."
            )
        options = self.parse_options()
        # transformers serializes the attributes as JSON.
        self.format = options.format and options.format.name
        self.overrides = overrides and {k: getattr(v, "name", v) for k, v in overrides.items()}

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """Accept options or a manifest. `Manifest.from_dict` validates the latter on loading."""
        if _MANIFEST_KEYS.isdisjoint(config_dict):
            config = cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        else:
            config = object.__new__(cls)
            config.__dict__ = {**config_dict, "quant_method": QUANT_METHOD}
        unused_kwargs = config.update(**kwargs)
        return (config, unused_kwargs) if return_unused_kwargs else config

    @property
    def is_manifest(self) -> bool:
        return not _MANIFEST_KEYS.isdisjoint(vars(self))

    def get(self, key: str, default: Any = None) -> Any:
        """`from_pretrained(config=model.config)` reads this object as if it were a dict."""
        return vars(self).get(key, default)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MenobitConfig) and vars(self) == vars(other)

    def parse_options(self) -> DataFreeOptions:
        """Validate the attributes, which may have been assigned since construction."""
        check_single_goal(format=self.format, bits=self.bits, size=self.size)
        method = MethodConfig.from_arguments(self.method or "search", self.clip, self.transform)
        activations = ActivationQuantizer.from_name(self.activations) if self.activations else None
        for name, needs_calibration in (
            ("method", method.uses_gptq),
            ("transform", method.has_channel_scales),
            ("activations", activations and activations.is_static),
        ):
            if needs_calibration:
                raise _create_calibration_error(f"{name}={getattr(self, name)!r}")
        if type(self.seed) is not int:
            raise MenobitError(f"seed must be an integer, not {self.seed!r}.")

        def parse_format(name: str | Format) -> Format:
            format = parse_model_format(name, quantizes_activations=bool(activations))
            # This shape suits every format, so only a conflict with the method is reported.
            method.check_format(format, (2**20, 2**20), "With these options, a matrix")
            return format

        has_budget = self.bits is not None or self.size is not None
        format = "int8" if self.format is None else self.format
        overrides = self._merge_overrides().items()
        return DataFreeOptions(
            format=None if has_budget else parse_format(format),
            bits=self.bits,
            size=None if self.size is None else parse_size(self.size),
            overrides={
                key: None if name is None else parse_format(name) for key, name in overrides
            },
            method=method,
            activations=activations,
            arithmetic=parse_arithmetic(self.arithmetic),
            seed=self.seed,
        )

    def _merge_overrides(self) -> dict[str, str | Format | None]:
        """Return `overrides`, followed by a pattern for each of `modules_to_not_convert`."""
        overrides, modules = self.overrides or {}, self.modules_to_not_convert or []
        modules = [modules] if isinstance(modules, str) else modules
        if not (isinstance(overrides, Mapping) and all(isinstance(key, str) for key in overrides)):
            raise MenobitError(f"overrides must map name patterns to formats: got {overrides!r}.")
        if not (isinstance(modules, Sequence) and all(isinstance(name, str) for name in modules)):
            raise MenobitError(f"modules_to_not_convert must be a list of names, not {modules!r}.")
        return {**overrides, **{f"{name.removesuffix('.weight')}.*": None for name in modules}}


def _create_calibration_error(option: str) -> MenobitError:
    return MenobitError(
        f"MenobitConfig cannot take {option}: calibration runs the float model, which "
        "from_pretrained never holds. Pass it to menobit.quantize(model, ...). For a model larger "
        "than memory, run `menobit quantize --for pytorch`, and menobit.load its output."
    )
