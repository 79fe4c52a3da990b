"""A checkpoint's `quantization_config`, and the checksum that binds its tensors to it."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from menobit.errors import MenobitError
from menobit.formats.tiers import TieredLayout
from menobit.infra.offload import view_as_bytes
from menobit.nn.experts import SplitModule
from menobit.nn.packed_layers import find_packed_matrices
from menobit.nn.packed_matrix import PackingConfig

QUANT_METHOD, VERSION = "menobit", 3
GUARDED_VERSION = 3  # the version of a transformers model, whose config has the import guard
CHECKSUM_KEY = "menobit_checksum"
# The keys of an entry in `matrices`.
_KEYS = {"format", "shape", "channel_scales", "rotation", "activations", "arithmetic", "names"}


@dataclass(frozen=True)
class Manifest:
    packings: Mapping[str, PackingConfig]  # by the name of the tensor that holds the bytes
    tied: Mapping[str, str] = field(default_factory=dict)  # maps an alias to the stored name
    splits_experts: bool = False

    @property
    def version(self) -> int:
        """The oldest checkpoint version that can represent these tensors."""
        layouts = (packing.layout for packing in self.packings.values())
        needs_v2 = any(isinstance(x, TieredLayout) or x.format.has_own_rotation for x in layouts)
        return 2 if self.splits_experts or needs_v2 else 1

    def to_dict(self) -> dict[str, Any]:
        groups = defaultdict(list)
        for name, packing in self.packings.items():
            groups[packing.key].append(name)
        return {
            "quant_method": QUANT_METHOD,
            "version": self.version,
            "matrices": [json.loads(key) | {"names": names} for key, names in groups.items()],
            "tied": {**self.tied},
            **({"split_experts": True} if self.splits_experts else {}),
        }

    def rename_tensors(self, names: Mapping[str, str]) -> Manifest:
        """Return a copy with the new `names`, omitting the tensors that `names` lacks."""
        return Manifest(
            {names[name]: packing for name, packing in self.packings.items() if name in names},
            {names[a]: names[n] for a, n in self.tied.items() if a in names and n in names},
            self.splits_experts,
        )

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Manifest:
        version = record.get("version")
        if isinstance(version, int) and version > VERSION:
            raise MenobitError(
                f"Checkpoint version {version} is newer than version {VERSION}. Upgrade menobit."
            )
        try:
            if version not in range(1, VERSION + 1):
                raise ValueError(f"its version is {version!r}")
            groups, tied = record["matrices"], {**record["tied"]}
            packings = {name: _parse_group(group) for group in groups for name in group["names"]}
            if not all(isinstance(name, str) for name in (*packings, *tied.values())):
                raise ValueError("a tensor name is not a string")
        except (MenobitError, KeyError, TypeError, ValueError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise MenobitError(
                f"The quantization_config is damaged, or from a newer menobit: {reason}"
            ) from error
        return cls(packings, tied, record.get("split_experts") is True)

    def create_metadata(self, checksums: Iterable[int]) -> dict[str, str]:
        """Return fixed-length safetensors metadata, given each `compute_tensor_checksum`."""
        lines = [f"{alias} = {name}" for alias, name in self.tied.items()]
        for name, packing in self.packings.items():
            layout, activations = packing.layout, packing.activations or "-"
            flags = f"{layout.has_channel_scales:d} {layout.has_signs:d} {activations}"
            lines.append(f"{name} {layout.format.name} {json.dumps(layout.shape)} {flags}")
        total = sum(checksums) + sum(zlib.crc32(line.encode()) for line in lines)
        return {"format": "pt", CHECKSUM_KEY: f"{total % 2**32:08x}"}


def compute_tensor_checksum(name: str, tensor: Tensor) -> int:
    label = f"{name} {str(tensor.dtype).removeprefix('torch.')} {json.dumps(tensor.shape)}"
    return zlib.crc32(view_as_bytes(tensor), zlib.crc32(label.encode()))


def collect_checkpoint(
    model: nn.Module, overrides: Mapping[str, Tensor] | None = None
) -> tuple[Manifest, dict[str, Tensor], dict[str, str]]:
    """Return the manifest, tensors and metadata to store. A tied tensor keeps only its first name.

    `overrides` adds or replaces tensors. A float tensor that replaces a packed one stays float.
    """
    packed = {get_tensor_identity(m.data): m.packing for m in find_packed_matrices(model).values()}
    if not packed:
        raise MenobitError("The model has no packed layers. Call menobit.quantize first.")
    tensors, packings, tied, storages = {}, {}, {}, set()
    first_names: dict[object, str] = {}
    state = model.state_dict()
    for name, tensor in {**state, **(overrides or {})}.items():
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta:
            raise MenobitError(f"{name} cannot be saved: it is not a plain tensor in memory.")
        identity = get_tensor_identity(state.get(name, tensor))
        storage = tensor.untyped_storage().data_ptr()
        if tensor.numel() and (first := first_names.setdefault(identity, name)) != name:
            tied[name] = first
            continue
        if identity in packed and tensor.dtype == torch.uint8:
            packings[name] = packed[identity]
        # safetensors rejects tensors that share memory.
        is_overlapping = storage in storages and (name not in packings or name in (overrides or ()))
        tensors[name] = (tensor.clone() if is_overlapping else tensor).contiguous()
        storages.add(storage)
    is_split = any(isinstance(module, SplitModule) for module in model.modules())
    manifest = Manifest(packings, tied, is_split)
    checksums = (compute_tensor_checksum(name, tensor) for name, tensor in tensors.items())
    return manifest, tensors, manifest.create_metadata(checksums)


def find_nonpersistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    state, buffers = model.state_dict(), model.named_buffers(remove_duplicate=False)
    return {name: buffer.detach() for name, buffer in buffers if name not in state}


def get_tensor_identity(tensor: Tensor) -> object:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _parse_group(group: dict[str, Any]) -> PackingConfig:
    if unknown := group.keys() - _KEYS:
        raise ValueError(f"it has the unknown key {min(unknown)!r}")
    packing = PackingConfig.from_dict(group)
    layout = packing.layout
    has_transform = layout.has_channel_scales or layout.has_signs
    is_valid = (
        len(layout.shape) >= 2
        and all(type(size) is int and 0 < size < 2**31 for size in layout.shape)
        and layout.format.supports_width(layout.columns)
        and type(layout.has_channel_scales) is type(layout.has_signs) is bool
        and not (layout.format.has_own_rotation and has_transform)
    )
    if is_valid and isinstance(layout, TieredLayout):
        is_valid = not (packing.activations or has_transform) and layout.tiers[-1].rows > 0
    if not is_valid:
        raise ValueError(f"it describes an invalid matrix, {packing.key}")
    return packing
