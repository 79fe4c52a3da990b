"""Which of a directory's files hold the weights, in transformers' order of precedence."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from menobit.errors import MenobitError


@dataclass(frozen=True)
class WeightLayout:
    """The names that `save_pretrained` gives the files of one serialization."""

    single_file: str
    index_file: str
    shard_pattern: re.Pattern[str]

    def is_present(self, file_names: Collection[str]) -> bool:
        return self.single_file in file_names or self.index_file in file_names

    def list_weight_files(self, directory: Path, file_names: Collection[str]) -> list[str]:
        if self.single_file not in file_names and (directory / self.index_file).is_file():
            return sorted({*self.read_weight_map(directory).values()})
        indexed = self._find_indexed_files(directory, file_names)
        return sorted(indexed) if self.single_file in indexed else [self.single_file]

    def list_clashing_shards(self, directory: Path, file_names: Collection[str]) -> list[str]:
        """Return the shards of another save than that of the single file, if there is one."""
        if self.single_file not in file_names:
            return []
        shards = {*filter(self.shard_pattern.fullmatch, file_names)}
        shards |= self._find_indexed_files(directory, file_names)
        return sorted(shards - {*self.list_weight_files(directory, file_names)})

    def read_weight_map(self, directory: Path) -> dict[str, str]:
        """Return the index's file name for each tensor key."""
        index = self.index_file
        try:
            weight_map = dict(json.loads((directory / index).read_bytes())["weight_map"].items())
            names = sorted(set(weight_map.values()))
            external = [name for name in names if Path(name).anchor or ".." in Path(name).parts]
            if not names:
                raise ValueError("it lists no files")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise MenobitError(f"{directory} has a damaged {index}: {error!r}") from error
        if external:
            raise MenobitError(f"{index} of {directory} points outside the model: {external[0]}")
        return weight_map

    def _find_indexed_files(self, directory: Path, file_names: Collection[str]) -> set[str]:
        """Return those of `file_names` that a valid index lists."""
        with suppress(MenobitError, OSError):
            return {*self.read_weight_map(directory).values()}.intersection(file_names)
        return set()


SAFETENSORS = WeightLayout(
    single_file="model.safetensors",
    index_file="model.safetensors.index.json",
    shard_pattern=re.compile(r"model-\d+-of-\d+\.safetensors"),
)
PICKLES = WeightLayout(
    single_file="pytorch_model.bin",
    index_file="pytorch_model.bin.index.json",
    shard_pattern=re.compile(r"pytorch_model-\d+-of-\d+\.bin"),
)


def select_layout(file_names: Collection[str]) -> WeightLayout:
    has_only_pickles = PICKLES.is_present(file_names) and not SAFETENSORS.is_present(file_names)
    return PICKLES if has_only_pickles else SAFETENSORS
