"""A multimodal model's encoders and projector, as the `mmproj` file that llama.cpp loads."""

from pathlib import Path

from menobit.inspection.gguf import align_size
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.converter.checkpoint_view import create_leaf_reader
from menobit.targets.gguf.converter.computed import ComputedTensor
from menobit.targets.gguf.converter.conversion import convert_model
from menobit.targets.gguf.header import assign_offsets, encode_entries, encode_header
from menobit.targets.gguf.identity import get_identity_metadata
from menobit.targets.gguf.writer import GgufWriter


class Projector:
    """It is not quantized: its types are those of the converter's `--outtype f16`."""

    def __init__(self, source: PretrainedModelReader, llama_cpp: Path | None) -> None:
        if source.is_downloaded:
            source.get_passthrough_tensors()  # a fine-tune may have been saved without them
        self._source, conversion = source, convert_model(source, llama_cpp, is_projector=True)
        types, expressions = conversion.types, conversion.expressions
        self._tensors = [ComputedTensor(name, x, types[name]) for name, x in expressions.items()]
        self._infos = assign_offsets(conversion.descriptors)
        identity = get_identity_metadata(source, source.config.model_type)
        self._header = encode_header(conversion.entries | encode_entries(identity), self._infos)
        self.nbytes = len(self._header) + sum(align_size(i.nbytes) for i in self._infos.values())

    def write_file(self, path: Path) -> None:
        read = create_leaf_reader(self._source)
        with GgufWriter(path, self._header, self._infos, {}, {}) as writer:
            for tensor in self._tensors:
                writer.write_chunks(tensor.name, tensor.encode_chunks(read, tensor.float_type))
