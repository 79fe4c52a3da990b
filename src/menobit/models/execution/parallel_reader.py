"""Reading each block's parameters on all cores, and for a GPU while it runs the previous block."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from menobit.infra.parallel_map import parallel_map
from menobit.models.execution.blockwise_model import BlockwiseModel, WeightReader


class ParallelReader:
    """A `WeightReader` for a pass over the blocks in order. `read` must be thread-safe."""

    def __init__(self, model: BlockwiseModel, read: WeightReader) -> None:
        self._names = [model.get_parameter_names(block) for block in model.blocks]
        self._indices = {name: index for index, names in enumerate(self._names) for name in names}
        # On a CPU, a look-ahead thread would stall the matmuls, which use every core.
        self._map = partial(parallel_map, max_threads=0 if model.device.type == "cpu" else 1)
        self._read = read
        self._blocks: Iterator[dict[str, Tensor]] = iter(())
        self._weights: dict[str, Tensor] = {}
        self._next_index: int | None = None

    def __call__(self, name: str) -> Tensor:
        if (index := self._indices.get(name)) is None:
            return self._read(name)
        if name not in self._weights:
            if index != self._next_index:
                self._blocks = self._map(partial(_read_all, self._read), self._names[index:])
            self._weights, self._next_index = next(self._blocks), index + 1
        return self._weights.pop(name)


def _read_all(read: WeightReader, names: list[str]) -> dict[str, Tensor]:
    return dict(zip(names, parallel_map(read, names), strict=True))
