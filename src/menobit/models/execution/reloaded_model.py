"""Running an output directory block by block, with the layers that its runtime's loader creates."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from menobit.models.execution.blockwise_model import BlockwiseModel, WeightReader
from menobit.models.execution.directory_loader import DirectoryLoader
from menobit.models.loading.reader import PretrainedModelReader


class ReloadedModel(BlockwiseModel):
    """Built from the directory's config. Its tensors stay on disk until `load_parameters`."""

    def __init__(
        self,
        source: PretrainedModelReader,
        device: torch.device,
        dtype: torch.dtype,
        create_loader: Callable[[nn.Module], DirectoryLoader],
    ) -> None:
        super().__init__(source, device, dtype)
        self.model.config._attn_implementation = self.native_attention
        for module in self.model.modules():
            vars(module).pop("forward", None)
        self._loader = create_loader(self.model)
        self.read_weight = self._loader.read_weight

    @contextmanager
    def load_parameters(self, names: Iterable[str], read: WeightReader) -> Iterator[None]:
        with self._loader.load_parameters(names, read):
            yield
