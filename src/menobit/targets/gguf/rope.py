"""Rotary position settings, which llama.cpp takes partly as keys and partly as tensors."""

import math

import numpy as np
from gguf import Keys
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from menobit.targets.gguf.families import Family, UnsupportedError, get_head_dim
from menobit.targets.gguf.header import Metadata

# llama.cpp reads none of these from a file.
_YARN_CONSTANTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}

_CONVERTER_YARN_SETTINGS = ("attn_factor", "extrapolation_factor")


def check_yarn_settings(config: PreTrainedConfig) -> None:
    """Reject the settings that llama.cpp's converter applies, and transformers and vLLM ignore."""
    settings = vars(config).get("rope_parameters") or {}
    settings = settings.get("full_attention") or settings
    for name in _CONVERTER_YARN_SETTINGS if settings.get("rope_type") == "yarn" else ():
        is_overridden = name == "attn_factor" and "attention_factor" in settings
        if (value := settings.get(name)) not in (None, 1) and not is_overridden:
            raise UnsupportedError(
                f"its YaRN has {name}={value}, which llama.cpp's converter applies, and "
                "transformers and vLLM ignore. Remove it from config.json, in a local copy. "
                "attention_factor is the setting that scales attention in transformers and vLLM"
            )


class RopeSettings:
    """The keys of `metadata` still contain `{arch}`. `tensors` divide the base frequencies."""

    def __init__(self, config: PreTrainedConfig, family: Family) -> None:
        self.metadata: Metadata = {}
        self.tensors: dict[str, np.ndarray] = {}
        if not family.rope_types:
            return
        settings = config.rope_parameters
        if "full_attention" in settings:
            sliding, settings = settings["sliding_attention"], settings["full_attention"]
            if sliding["rope_type"] != "default":
                raise UnsupportedError(f"its sliding layers use RoPE type {sliding['rope_type']!r}")
            self.metadata[Keys.Rope.FREQ_BASE_SWA] = float(sliding["rope_theta"])
        self._config, self._settings, self._type = config, settings, settings["rope_type"]
        if self._type not in family.rope_types:
            raise UnsupportedError(f"{family.name} has no RoPE of type {self._type!r}")
        fraction = settings.get("partial_rotary_factor", 1.0)
        if fraction != 1 and not family.partial_rotary:
            raise UnsupportedError(f"partial_rotary_factor={fraction}, but {family.name} needs 1")
        self._dim = int(get_head_dim(config) * fraction)
        self.metadata[Keys.Rope.DIMENSION_COUNT] = self._dim
        self.metadata[Keys.Rope.FREQ_BASE] = float(settings["rope_theta"])
        if self._type != "default":
            getattr(self, f"_add_{self._type}")()  # each type of scaling has a method below

    def _add_linear(self) -> None:
        self.metadata[Keys.Rope.SCALING_TYPE] = self._type
        self.metadata[Keys.Rope.SCALING_FACTOR] = float(self._settings["factor"])

    def _add_llama3(self) -> None:
        base = float(self._settings["rope_theta"]) ** -(np.arange(0, self._dim, 2) / self._dim)
        scaled, _ = ROPE_INIT_FUNCTIONS[self._type](self._config)
        self.tensors["rope_freqs.weight"] = base / scaled.numpy()

    def _add_yarn(self) -> None:
        for name, constant in _YARN_CONSTANTS.items():
            if (value := self._settings.get(name)) not in (None, constant):
                raise UnsupportedError(f"YaRN has {name}={value}, but it would use {constant}")
        check_yarn_settings(self._config)
        original_length = self._settings["original_max_position_embeddings"]
        factor = self._settings["factor"] or self._config.max_position_embeddings / original_length
        self.metadata[Keys.Rope.SCALING_FACTOR] = float(factor)
        self._extend_context(built_in_gain=1 + 0.1 * math.log(max(factor, 1)))

    def _add_longrope(self) -> None:
        for length in ("long", "short"):
            factors = np.array(self._settings[f"{length}_factor"])
            if len(factors) != self._dim // 2:
                raise UnsupportedError(f"{length}_factor needs {self._dim // 2} entries")
            self.tensors[f"rope_factors_{length}.weight"] = factors
        self._extend_context(built_in_gain=1.0)

    def _extend_context(self, built_in_gain: float) -> None:
        """llama.cpp multiplies queries and keys by the file's gain and by `built_in_gain`."""
        _, gain = ROPE_INIT_FUNCTIONS[self._type](self._config)
        self.metadata |= {
            Keys.Rope.SCALING_TYPE: self._type,
            Keys.Rope.SCALING_ORIG_CTX_LEN: self._settings["original_max_position_embeddings"],
            Keys.Rope.SCALING_ATTN_FACTOR: float(gain / built_in_gain),
        }
