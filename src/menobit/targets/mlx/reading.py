"""Reading any MLX directory's parameters as transformers' float32 tensors."""

from pathlib import Path

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.models.loading.config import read_stored_config
from menobit.models.loading.files import list_weight_files
from menobit.models.loading.lazy_tensors import ALL_ROWS, list_tensors
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.safetensors_header import read_headers
from menobit.targets.mlx.headers import SCALE_SUFFIXES, Scheme, resolve_scheme
from menobit.targets.mlx.layout import Placement, get_placements
from menobit.targets.mlx.packing import dequantize_matrix
from menobit.targets.mlx.translation import find_rope_mismatch

# For latent attention, mlx-lm splits this layer by head into `embed_q` and `unembed_out`.
LATENT_PROJECTION = "kv_b_proj.weight"
# Gemma's head is tied in mlx-lm unless it is stored, whatever config.json says.
_STORED_HEAD_TYPES = ("gemma3_text", "recurrent_gemma")
# mlx-lm's `sanitize` step rescales these types' weights, and keeps their keys and shapes.
_RESCALED_TYPES = ("falcon_h1",)


class DirectoryReader:
    """The constructor reads only headers, and checks them against `source`."""

    def __init__(self, source: PretrainedModelReader, directory: Path) -> None:
        self._directory, config = directory, read_stored_config(directory)
        if config.get("quantize_activations"):
            raise self._create_error("quantize_activations=true is not simulated")
        if (model_type := source.config.model_type) in _RESCALED_TYPES:
            raise self._create_error(f"mlx-lm folds multipliers into the weights of {model_type!r}")
        if reason := find_rope_mismatch(source.config, config.get("text_config") or config):
            raise self._create_error(reason)
        paths = [directory / name for name in list_weight_files(directory)]
        self._entries = read_headers(paths)[0]
        self._tensors, self._settings = list_tensors(paths), config.get("quantization") or {}
        has_stored_head = any(key.endswith("lm_head.weight") for key in self._tensors)
        if has_stored_head and model_type in _STORED_HEAD_TYPES:
            source = source.with_untied_head()
        self.source, self._placements = source, get_placements(source)
        self._schemes: dict[str, Scheme] = {}  # by the key of each packed weight
        shapes = {
            k: s for p in self._placements.values() for k, s in self._get_stored_shapes(p).items()
        }
        for key, shape in shapes.items():
            self._check_tensor(key, shape)
        for key in self._entries.keys() - shapes.keys():
            module, _, suffix = key.rpartition(".")
            if f"{module}.weight" in shapes and suffix not in SCALE_SUFFIXES:
                raise self._create_error(f"it has {key}, which the original lacks")

    def read_weight(self, name: str) -> Tensor:
        placement = self._placements[name]
        keys = self._get_stored_shapes(placement)
        parts = [self._read_tensor(key, placement.expert_index) for key in keys]
        if self._is_split_by_head(placement):
            return torch.cat([parts[0].mT, parts[1]], dim=1).flatten(0, 1)
        return placement.convert_from_mlx(torch.cat(parts) if parts[1:] else parts[0]).contiguous()

    def _is_split_by_head(self, placement: Placement) -> bool:
        return placement.keys[0].endswith(LATENT_PROJECTION) and (
            placement.keys[0] not in self._tensors
        )

    def _get_stored_shapes(self, placement: Placement) -> dict[str, tuple[int, ...]]:
        """Return the dequantized shape under each key."""
        if self._is_split_by_head(placement):
            config, prefix = self.source.config, placement.keys[0].removesuffix(LATENT_PROJECTION)
            head_count, rank = config.num_attention_heads, config.kv_lora_rank
            return {
                f"{prefix}embed_q.weight": (head_count, rank, config.qk_nope_head_dim),
                f"{prefix}unembed_out.weight": (head_count, config.v_head_dim, rank),
            }
        return dict.fromkeys(placement.keys, placement.stored_shape)

    def _check_tensor(self, key: str, expected_shape: tuple[int, ...]) -> None:
        if key not in self._entries:
            raise self._create_error(f"it lacks {key}")
        shape, module = self._entries[key].shape, key.removesuffix(".weight")
        if f"{module}.scales" in self._entries:
            try:
                scheme = resolve_scheme(self._settings, module, self._entries, expected_shape[-1])
            except ValueError as error:
                raise self._create_error(str(error)) from None
            self._schemes[key], shape = scheme, (*shape[:-1], expected_shape[-1])
            if biases := self._tensors.get(f"{module}.biases"):
                biases.check_shape(self._entries[f"{module}.scales"].shape)
        if shape != expected_shape:
            raise self._create_error(f"{key} has shape {shape}, not {expected_shape}")

    def _read_tensor(self, key: str, expert_index: int | None) -> Tensor:
        def read_stored(key: str) -> Tensor:
            stored = self._tensors[key].read_rows(ALL_ROWS)  # memory-mapped, so nothing is read yet
            return stored if expert_index is None else stored[expert_index]

        if key not in self._schemes:
            values = read_stored(key)
            return values.to(torch.float32, copy=True) if values.is_floating_point() else values
        keys = {part: key.removesuffix("weight") + part for part in ("weight", *SCALE_SUFFIXES)}
        parts = {part: read_stored(key) for part, key in keys.items() if key in self._tensors}
        return dequantize_matrix(self._schemes[key], parts)

    def _create_error(self, reason: str) -> MenobitError:
        return MenobitError(f"{self._directory} cannot be read as an MLX model: {reason}.")
