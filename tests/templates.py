"""Tiny models with templates, which the `gguf` package writes."""

import gguf
import numpy as np
import torch
from architectures import create_tiny_model
from tiny import compute_llama_cpp_logits, save_tokenizer

from menobit.algorithms.rtn import quantize_nearest
from menobit.formats import FORMATS, QuantizedMatrix
from menobit.models.loading.reader import PretrainedModelReader
from menobit.nn.experts import split_experts
from menobit.targets.gguf import TemplateTarget
from menobit.targets.gguf.vocabulary import get_vocabulary_metadata

IDS = torch.arange(24) * 7 + 3
ATTENTION = {"feed_forward_length": 128, "attention.head_count": 4}
RMS = {"attention.layer_norm_rms_epsilon": 1e-6}
# For each model type: llama.cpp's name for it, and its required metadata.
FAMILIES = {
    "qwen2_moe": ("qwen2moe", ATTENTION | RMS | {
        "attention.head_count_kv": 2, "expert_count": 4, "expert_used_count": 2,
        "expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 32,
    }),
    "gpt_neox": ("gptneox", ATTENTION | {
        "attention.layer_norm_epsilon": 1e-5, "rope.dimension_count": 4,
        "use_parallel_residual": True,
    }),
    "mamba": ("mamba", {
        "attention.layer_norm_rms_epsilon": 1e-5, "feed_forward_length": 0,
        "attention.head_count": 0, "ssm.conv_kernel": 4, "ssm.inner_size": 128,
        "ssm.state_size": 16, "ssm.time_step_rank": 8,
    }),
    "nemotron": ("nemotron", ATTENTION | {
        "attention.head_count_kv": 2, "attention.layer_norm_epsilon": 1e-5,
        "rope.dimension_count": 8,
    }),
}  # fmt: skip
SQUEEZED = ("conv1d.weight", "shared_expert_gate.weight")
IN_F32 = ("gate_inp.weight", "conv1d.weight", "ssm_a", "ssm_x.weight")


def convert_tensors(model):
    """Yield the tensors as llama.cpp's converter transforms them for these families."""
    for name, values in model.state_dict().items():
        if name.endswith("experts.gate_up_proj"):
            yield name.replace("gate_up_proj", "gate_proj.weight"), values.chunk(2, 1)[0]
            yield name.replace("gate_up_proj", "up_proj.weight"), values.chunk(2, 1)[1]
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", values
        elif "query_key_value" in name:
            yield name, values.unflatten(0, (4, 3, -1)).transpose(0, 1).flatten(0, 2)
        elif name.endswith("A_log"):
            yield name, -values.exp()
        elif name.endswith("norm.weight") and model.config.model_type == "nemotron":
            yield name, values + 1
        elif not (name == "lm_head.weight" and model.config.tie_word_embeddings):
            yield name, values.squeeze() if name.endswith(SQUEEZED) else values


class Case:
    def __init__(self, directory, model_type="nemotron", edit=None, **overrides):
        overrides |= {"layer_types": None} if model_type == "qwen2_moe" else {}
        self.model = create_tiny_model(model_type, num_hidden_layers=2, **overrides)
        if edit:
            edit(self.model.state_dict())
        self.model.save_pretrained(directory / "model")
        save_tokenizer(directory / "model", "gpt2")
        self.source, self.template = (
            PretrainedModelReader(directory / "model"),
            directory / "template.gguf",
        )
        self.architecture, sizes = FAMILIES[model_type]
        sizes = {"block_count": 2, "context_length": 256, "embedding_length": 64} | sizes
        self.metadata = {f"{self.architecture}.{key}": value for key, value in sizes.items()}
        self.metadata |= get_vocabulary_metadata(self.source)
        [family] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture]
        names = gguf.TensorNameMap(family, 2)
        self.tensors = {
            names.get_name(name, (".weight", ".bias")): values.clone()
            for name, values in convert_tensors(self.model)
        }

    def target(self, kind="F16", **options):
        writer = gguf.GGUFWriter(self.template, self.architecture, **options)
        for key, value in self.metadata.items():
            value = value.tolist() if isinstance(value, np.ndarray) else value
            add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
            (add | {str: writer.add_string, list: writer.add_array})[type(value)](key, value)
        for name, values in self.tensors.items():
            is_matrix = values.ndim > 1 and not name.endswith(IN_F32)
            ggml_type = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            writer.add_tensor(
                name, gguf.quantize(values.contiguous().numpy(), ggml_type), raw_dtype=ggml_type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return TemplateTarget(self.source, None, writer.format_shard_names(writer.path)[0])

    def measure_logit_error(self, target, format="f32"):
        """Perturb every unfrozen parameter, so that a misplaced row changes llama.cpp's logits."""
        split_experts(self.model)
        state, path = self.model.state_dict(), self.template.with_name("output.gguf")
        formats = {
            name: target.list_formats(name)[-1]
            if target.get_incompatibility(name, FORMATS[format])
            else FORMATS[format]
            for name in target.matrices
        }
        with target.open_writer(path, formats) as writer:
            for name in self.source.shapes:
                if name not in target.frozen:
                    state[name].mul_(1 + 0.3 * torch.randn_like(state[name]))
                value = state[name]
                if name in formats:
                    value = quantize_matrix(value, formats[name])
                    state[name].copy_(value.dequantize())
                writer.write(name, value)
        sizes = [target.get_tensor_bytes(*choice) for choice in formats.items()]
        assert path.stat().st_size == target.fixed_bytes + sum(sizes)
        reader = target.open_reader(path)
        for name in self.source.shapes:
            torch.testing.assert_close(reader.read(name), state[name], atol=3e-7, rtol=0)
        self.output = path
        return (compute_llama_cpp_logits(path, IDS) - self.model(IDS[None]).logits[0]).abs().mean()


def quantize_matrix(values, format):
    if format.codebook:
        return quantize_nearest(values, format)
    return QuantizedMatrix(
        format, values.to({"f32": torch.float32, "f16": torch.half}[format.name])
    )
