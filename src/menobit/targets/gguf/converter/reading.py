"""Reads the parameters back from a file in the converter's layout, whoever quantized it."""

import math
from pathlib import Path

from gguf import Keys
from torch import Tensor

from menobit.errors import MenobitError
from menobit.inspection.gguf import GgufFile, get_block_index
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.candidates import MismatchError, check_setting
from menobit.targets.gguf.converter.checkpoint_view import create_leaf_reader
from menobit.targets.gguf.converter.compatibility import check_config
from menobit.targets.gguf.converter.computed import (
    ComputedTensor,
    group_by_leaf,
    list_computed_tensors,
)
from menobit.targets.gguf.converter.conversion import convert_model
from menobit.targets.gguf.converter.layout import map_converted_parameters
from menobit.targets.gguf.converter.tasks import (
    DENSE_TENSORS,
    check_any_vocabulary,
    list_gguf_matrices,
)
from menobit.targets.gguf.mapping import Mappings, count_rows
from menobit.targets.gguf.reader import GgufReader

# They differ with the presence of multi-token prediction blocks, or change no logits.
_IGNORED_KEYS = (Keys.LLM.BLOCK_COUNT, Keys.LLM.NEXTN_PREDICT_LAYERS, Keys.LLM.CONTEXT_LENGTH)


def open_converted_file(
    file: GgufFile,
    source: PretrainedModelReader,
    mappings: Mappings,
    computed: list[ComputedTensor],
) -> GgufReader:
    """A parameter that cannot be recovered is read from `source`, if its tensors agree with it."""
    tensors_by_leaf = group_by_leaf(computed)

    def read_unmapped(name: str) -> Tensor:
        values = source.read_tensor(name)
        for tensor in tensors_by_leaf.get(name, ()):
            if tensor.is_invertible and values.is_floating_point():
                tensor.restore_leaf(file.tensors[tensor.name], name, values)
            elif not tensor.is_stored_in(file.tensors[tensor.name], create_leaf_reader(source)):
                raise MenobitError(
                    f"{tensor.name} in {file.path.name} differs from the original's, and "
                    f"{name} cannot be recovered from it."
                )
        return values

    return GgufReader(file, mappings, read_unmapped)


def open_converted_candidate(
    file: GgufFile, source: PretrainedModelReader, llama_cpp: Path | None
) -> GgufReader:
    """The file will run with the config of `source`, so its metadata must be the converter's."""
    conversion = convert_model(source, llama_cpp)
    expected, architecture = conversion.header, conversion.header.architecture
    check_setting("architecture", file.architecture, architecture)
    check_config(source.config, conversion)
    ignored = {key.format(arch=architecture) for key in _IGNORED_KEYS}
    for key in sorted(file.metadata.keys() & expected.metadata.keys() - ignored):
        if key.startswith(f"{architecture}.") and not isinstance(expected.metadata[key], list):
            check_setting(key, file.metadata[key], expected.metadata[key])
    check_any_vocabulary(file, source.tokenizer)
    matrices = list_gguf_matrices(source)
    mappings = map_converted_parameters(source, conversion, matrices)
    computed = list_computed_tensors(conversion, mappings).values()
    used = [tensor for tensor in computed if not source.shapes.keys().isdisjoint(tensor.leaves)]
    advice = "If an older converter made it, pass that converter's 16-bit file as --template"
    for name in (*count_rows(mappings), *(tensor.name for tensor in used)):
        size = math.prod(conversion.expressions[name].shape)
        if name not in file.tensors or math.prod(file.tensors[name].info.shape) != size:
            raise MismatchError(f"it has no tensor {name} of {size:,} values. {advice}")
    for name in file.tensors.keys() - conversion.expressions.keys():
        if (
            get_block_index(name) < len(source.blocks)
            and name.partition(".")[0] not in DENSE_TENSORS
        ):
            raise MismatchError(f"it has a tensor {name}, which the original lacks. {advice}")
    for tensor in (tensor for tensor in computed if not tensor.leaves):  # such as RoPE's factors
        location = file.tensors.get(tensor.name)
        if not (location and tensor.is_stored_in(location, source.read_tensor)):
            raise MismatchError(f"its {tensor.name} differs from what the original's config gives")
    return open_converted_file(file, source, mappings, used)
