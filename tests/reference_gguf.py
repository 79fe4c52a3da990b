"""Reference GGUF files: unquantized, quantized by llama.cpp, or rewritten by the gguf package."""

import ctypes

import gguf
import llama_cpp

from menobit.formats import FORMATS, QuantizedMatrix
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf import GgufTarget


def write_f32_gguf(model, path):
    source = PretrainedModelReader(model)
    target, f32 = GgufTarget(source), FORMATS["f32"]
    with target.open_writer(path, dict.fromkeys(target.matrices, f32)) as writer:
        for name in source.shapes:
            values = source.read_tensor(name)
            writer.write(name, QuantizedMatrix(f32, values) if name in target.matrices else values)
    return path


def quantize_file(float_path, path, preset):
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread = gguf.LlamaFileType[f"MOSTLY_{preset}"], 1
    status = llama_cpp.llama_model_quantize(
        bytes(float_path), bytes(path), ctypes.byref(parameters)
    )
    assert status == 0
    return path


def quantize_with_llama_cpp(model, path, preset):
    return quantize_file(write_f32_gguf(model, path.with_suffix(".f32.gguf")), path, preset)


def rewrite_gguf(path, output_path, metadata=None, tensors=None, **options):
    """Copy `path` with the gguf package, and return the path of the first shard.

    `metadata` overrides values and `tensors` are appended. `options` go to the writer; without
    any, the copy has a non-default alignment.
    """
    reader, metadata = gguf.GGUFReader(path), metadata or {}
    writer = gguf.GGUFWriter(
        output_path, reader.fields["general.architecture"].contents(), **options
    )
    if not options:
        writer.add_custom_alignment(256)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = metadata.get(key, field.contents())
            element_type = None if key in metadata else (field.types[1:] or [None])[0]
            writer.add_key_value(key, value, field.types[0], element_type)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(output_path)[0]
