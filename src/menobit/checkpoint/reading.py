"""Reading a checkpoint's tensors into private memory, and validating them."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from menobit.checkpoint.manifest import CHECKSUM_KEY, Manifest, compute_tensor_checksum
from menobit.errors import MenobitError
from menobit.formats.layout import Layout, allocate_aligned
from menobit.formats.tiers import TieredLayout
from menobit.infra.offload import view_as_bytes
from menobit.models.loading.files import INDEX_FILE, WEIGHTS_FILE
from menobit.models.loading.lazy_tensors import DTYPES
from menobit.models.loading.safetensors_header import HeaderEntry, read_header

SHARD_PATTERN = "model-*-of-*.safetensors"


class CheckpointReader:
    """The constructor checks the files' headers against `manifest`, and reads no tensor."""

    def __init__(self, paths: list[Path], manifest: Manifest) -> None:
        self.manifest, self.directory = manifest, (directory := paths[0].parent)
        has_shards = (directory / INDEX_FILE).exists() and any(directory.glob(SHARD_PATTERN))
        if paths[0].name == WEIGHTS_FILE and has_shards:  # save_pretrained leaves the old file
            raise MenobitError(
                f"{directory} holds two saves: {WEIGHTS_FILE}, and the shards that {INDEX_FILE} "
                "lists. Remove the older one."
            )
        self._entries: dict[str, HeaderEntry] = {}
        self.specs: dict[str, Tensor] = {}  # on the meta device
        self._checksums = {self._index_file(path) for path in paths}
        self.checksum = min(self._checksums)  # unverified until `iterate_tensors` finishes
        for name in (*manifest.packings, *manifest.tied.values()):
            if name not in self.specs:
                raise MenobitError(f"The checkpoint in {directory} lacks {name}.")
        for name, packing in manifest.packings.items():
            spec, nbytes = self.specs[name], packing.layout.nbytes
            if (spec.dtype, spec.shape) != (torch.uint8, (nbytes,)):
                raise MenobitError(
                    f"config.json in {directory} specifies {nbytes:,} packed bytes for {name}, "
                    f"which is {spec.dtype} with shape {tuple(spec.shape)}."
                )

    def iterate_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor. One checksum covers them all, so it is verified after the last."""
        checksums = []
        for name in self._entries:
            tensor = self.read_unverified(name)
            checksums.append(compute_tensor_checksum(name, tensor))
            yield name, tensor
        if self._checksums != {self.manifest.create_metadata(checksums)[CHECKSUM_KEY]}:
            raise MenobitError(
                f"The checkpoint in {self.directory} fails its checksum: it is damaged or "
                "incomplete, or its files come from different saves."
            )

    def read_unverified(self, name: str) -> Tensor:
        """Read one tensor without verifying the checksum, which only `iterate_tensors` does."""
        entry, spec = self._entries[name], self.specs[name]
        packing = self.manifest.packings.get(name)
        tensor = allocate_aligned(spec.nbytes) if packing else torch.empty_like(spec, device="cpu")
        # With mmap, the file's pages would count as resident too, and could change while in use.
        with entry.path.open("rb") as file:
            file.seek(entry.start)
            file.readinto(view_as_bytes(tensor))
        if packing and (section := _find_invalid_section(packing.layout, tensor)):
            raise MenobitError(f"{name} in {entry.path} is damaged: its {section} are invalid.")
        return tensor

    def _index_file(self, path: Path) -> str:
        """Add the file's tensors to `_entries` and `specs`, and return its stored checksum."""
        entries, metadata = read_header(path)
        if CHECKSUM_KEY not in metadata:
            raise MenobitError(f"{path} has no checksum: it was edited, or is not from menobit.")
        for name, entry in entries.items():
            if entry.dtype not in DTYPES:
                raise MenobitError(f"{name} in {path} has the unsupported dtype {entry.dtype}.")
            self.specs[name] = torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta")
        self._entries |= entries
        return metadata[CHECKSUM_KEY]


def _find_invalid_section(layout: Layout, data: Tensor) -> str | None:
    """Check the indices that kernels use unchecked. A checksum does not detect a faulty writer."""
    if isinstance(layout, TieredLayout):
        if data[: layout.rows].bincount().tolist() != layout.format.get_row_counts(layout.rows):
            return "tier indices"
        sections = map(_find_invalid_section, layout.tiers, layout.split_tiers(data), strict=True)
        return next(filter(None, sections), None)
    if (stored := layout.read_section(data, "outlier_indices")) is None:
        return None
    indices = stored.long()
    is_valid = indices[-1] < layout.rows * layout.columns and (indices.diff() > 0).all()
    return None if is_valid else "outlier indices"
