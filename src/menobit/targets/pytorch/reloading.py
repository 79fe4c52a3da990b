"""Reads a checkpoint into the packed layers that `menobit.load` creates."""

from collections import deque
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from menobit.checkpoint.manifest import Manifest
from menobit.checkpoint.meta_model import check_keys_match, map_checkpoint_names, pack_meta_model
from menobit.checkpoint.reading import CheckpointReader
from menobit.models.execution.directory_loader import DirectoryLoader
from menobit.models.loading.files import ModelFiles
from menobit.models.loading.reader import PretrainedModelReader
from menobit.nn.hooks import get_tensor_owner
from menobit.nn.packed_layers import PackedLayer
from menobit.nn.packed_matrix import PackedMatrix


class CheckpointLoader(DirectoryLoader):
    def __init__(
        self,
        source: PretrainedModelReader,
        path: Path,
        quantization_config: Any,
        device: torch.device,
        dtype: torch.dtype,
        model: Any,
    ) -> None:
        super().__init__(source, model, device)
        manifest = Manifest.from_dict(quantization_config)
        self._reader = reader = CheckpointReader(ModelFiles(str(path)).fetch_weights(), manifest)
        stored_keys = {*reader.specs, *manifest.tied}
        if multimodal := self.source.multimodal:
            stored_keys -= multimodal.passthrough_shapes.keys()
            model_names = {multimodal.get_full_name(name): name for name in self.model.state_dict()}
            names = {key: model_names[key] for key in stored_keys & model_names.keys()}
        else:
            names = map_checkpoint_names(self.model, stored_keys)
        missing = self.model.state_dict().keys() - names.values()
        check_keys_match(self.model, missing, stored_keys - names.keys())
        specs = {name: reader.specs[key] for key, name in names.items() if key in reader.specs}
        pack_meta_model(self.model, manifest.rename_tensors(names), specs)
        self._keys = {name: manifest.tied.get(key, key) for key, name in names.items()}
        deque(reader.iterate_tensors(), maxlen=0)  # reading verifies the checksum

    def install_parameter(self, name: str) -> None:
        values = self._reader.read_unverified(self._keys[name])
        self.set_tensor(name, values.float() if values.is_floating_point() else values)

    def get_stored_tensor(self, name: str) -> Tensor:
        matrix = self._find_packed_matrix(name)
        return super().get_stored_tensor(name) if matrix is None else matrix.data

    def decode_parameter(self, name: str, stored: Tensor) -> Tensor:
        if (matrix := self._find_packed_matrix(name)) is None:
            return super().decode_parameter(name, stored)
        layout = matrix.packing.layout
        values = layout.read_matrix(stored).dequantize().view(layout.shape)
        return layout.read_transform(stored).restore_weights(values, 1)

    def _find_packed_matrix(self, name: str) -> PackedMatrix | None:
        module, attribute = get_tensor_owner(self.model, name)
        if isinstance(module, PackedLayer) and attribute in module.packings:
            return module.get_packed_matrix(attribute)
        return None
