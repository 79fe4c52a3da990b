"""Reading an output directory's tensors into the layers that its runtime's loader creates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from menobit.infra.transfers import move_to_device, move_to_host
from menobit.models.loading.reader import PretrainedModelReader
from menobit.nn.hooks import get_tensor_owner, set_tied_tensors


class DirectoryLoader(ABC):
    """The constructor of a subclass gives `model`, which is on the meta device, those layers.

    It also takes the directory, its `quantization_config` and the dtype to multiply in.
    """

    def __init__(self, source: PretrainedModelReader, model: Any, device: torch.device) -> None:
        self.source, self.model, self.device = source, model, device
        self._installed: set[str] = set()
        self._checked: set[str] = set()
        self._host_copies: dict[str, Tensor] = {}  # a block takes one synchronization

    @abstractmethod
    def install_parameter(self, name: str) -> None:
        """Read a parameter from the directory into the modules that hold it."""

    def get_stored_tensor(self, name: str) -> Tensor:
        """Return the tensor that holds an installed parameter."""
        stored: Tensor = getattr(*get_tensor_owner(self.model, name)).data
        return stored

    def decode_parameter(self, name: str, stored: Tensor) -> Tensor:
        """Decode a CPU copy of `get_stored_tensor(name)`. A matrix becomes `[out, in]`."""
        return stored.T if name in self.source.transposed else stored

    @contextmanager
    def load_parameters(
        self, names: Iterable[str], read: Callable[[str], Tensor]
    ) -> Iterator[None]:
        """Load `names` from the directory. `read` only validates each, on its first load."""
        with ExitStack() as stack:
            for name in (names := [*names]):
                stack.enter_context(self._install_temporarily(name))
            unchecked = [name for name in names if name not in self._checked]
            in_blocks = filter(self.source.get_block, unchecked)  # a head is too large to pin
            self._host_copies = move_to_host({n: self.get_stored_tensor(n) for n in in_blocks})
            for name in unchecked:
                read(name)
                self._checked.add(name)
            self._host_copies.clear()
            yield

    def set_tensor(self, name: str, values: Tensor, keep_on_host: bool = False) -> None:
        values = values if keep_on_host else move_to_device(values, self.device)
        set_tied_tensors(self.model, self.source.list_tied_names(name), values)

    def read_weight(self, name: str) -> Tensor:
        with self._install_temporarily(name):
            stored = self._host_copies.get(name)
            stored = self.get_stored_tensor(name).cpu() if stored is None else stored
            return self.decode_parameter(name, stored)

    @contextmanager
    def _install_temporarily(self, name: str) -> Iterator[None]:
        with ExitStack() as undo:
            if name not in self._installed:
                for alias in self.source.list_tied_names(name):
                    module: Any = get_tensor_owner(self.model, alias)[0]
                    for table in (module._parameters, module._buffers):
                        undo.callback(table.update, dict(table))
                        undo.callback(table.clear)
                self.install_parameter(name)
                self._installed.add(name)
                undo.callback(self._installed.remove, name)
            yield
