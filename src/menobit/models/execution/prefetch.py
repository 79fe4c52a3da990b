"""Reading the next block from disk while a GPU works on the current one."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

from torch import Tensor

from menobit.infra.transfers import move_to_device
from menobit.models.execution.blockwise_model import BlockwiseModel


class PrefetchingReader:
    """A `WeightReader` that returns a block's parameters on the device, and others on the host."""

    def __init__(self, model: BlockwiseModel, is_reversed: bool = False) -> None:
        self._source, self._device = model.source, model.device
        blocks = model.blocks[:: -1 if is_reversed else 1]
        self._next_names = {a: model.get_parameter_names(b) for a, b in pairwise(blocks)}
        self._pending: dict[str, Future[Tensor]] = {}
        self._threads = ThreadPoolExecutor(1)

    def __call__(self, name: str) -> Tensor:
        future = self._pending.pop(name, None)
        values = future.result() if future else self._source.read_tensor(name)
        if (block := self._source.get_block(name)) not in self._source.blocks:
            return values
        for next_name in self._next_names.pop(block, ()):
            self._pending[next_name] = self._threads.submit(self._source.read_tensor, next_name)
        return move_to_device(values, self._device)
