"""The source as the converter expects it: a checkpoint's keys, and a directory without weights.

Tensors are rebuilt from the parameters, so adapters, FP8 and training wrappers need no support.
"""

import json
import re
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from menobit.models.loading.files import CONFIG_FILE
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.tokenizer import get_chat_templates
from menobit.targets.gguf.converter import tasks
from menobit.targets.gguf.converter.expression import Concatenation, Expression, Leaf, LeafReader
from menobit.targets.gguf.converter.hparams import get_default_hparams
from menobit.targets.gguf.converter.tracing import get_expression, trace_expression

# Leaves that are not parameters of the language model have one of these before their name.
MTP_PREFIX, PASSTHROUGH_PREFIX = "mtp:", "passthrough:"
# By model type, regex replacements for the keys that transformers saves unlike the release.
_EXPERT_BIAS = {r"\.expert_bias$": ".e_score_correction_bias"}
_KEY_CORRECTIONS = {
    "hy_v4": {
        r"\.hc_pre(\.hc_head\.)": r"\1",
        r"\.hc_pre(\.hc_\w+_layer\.)": r"\1hc_pre.",
        r"(?<!self_attn)\.linear_gate\.": ".gate_proj.",
    },
    "kimi_linear": {r"\.block_sparse_moe(?=\.(gate|up|down)_proj)": ".mlp"},
    "param2moe": _EXPERT_BIAS,
    "sarvam_moe": _EXPERT_BIAS,
}


def list_checkpoint_tensors(source: PretrainedModelReader) -> dict[str, Expression]:
    """Return what `save_pretrained` would store, and any multi-token prediction tensors."""
    state: dict[str, Tensor] = {}
    fused_parts = defaultdict[str, list[str]](list)
    for name, shape in source.shapes.items():
        if part := source.expert_parts.get(name):
            fused_parts[part.fused_name].append(name)
        else:
            tensor = trace_expression(Leaf(shape, name))
            state[name] = tensor.T.contiguous() if name in source.transposed else tensor
    state |= {name: _fuse_experts(source, names) for name, names in fused_parts.items()}
    state = {source.get_full_name(name): tensor for name, tensor in state.items()}
    for name, shape in source.multimodal.passthrough_shapes.items() if source.multimodal else ():
        state[name] = trace_expression(Leaf(shape, PASSTHROUGH_PREFIX + name))
    state = revert_weight_conversion(source.build_full_model(), state)
    corrections = _KEY_CORRECTIONS.get(source.config.model_type, {})
    corrections = corrections if source.task.is_generation else tasks.get_key_corrections(source)
    for pattern, replacement in corrections.items():
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    tensors = {key: get_expression(tensor) for key, tensor in state.items()}
    mtp_tensors = source.get_mtp_tensors().items()
    return {key: Leaf(stored.shape, MTP_PREFIX + key) for key, stored in mtp_tensors} | tensors


def create_leaf_reader(source: PretrainedModelReader) -> LeafReader:
    """Return the reader for `list_checkpoint_tensors`."""
    get_mtp, get_passthrough = map(cache, (source.get_mtp_tensors, source.get_passthrough_tensors))

    def read_leaf(name: str) -> Tensor:
        for prefix, get_tensors in ((MTP_PREFIX, get_mtp), (PASSTHROUGH_PREFIX, get_passthrough)):
            if name.startswith(prefix):
                return get_tensors()[name.removeprefix(prefix)].read_rows()
        return source.read_tensor(name)

    return read_leaf


def write_model_directory(source: PretrainedModelReader, directory: Path) -> dict[str, Any]:
    """Copy all but the weights, and return the settings that transformers 4 would have given."""
    directory.mkdir()
    for path in source.list_metadata_paths():
        if not path.name.startswith("chat_template."):
            shutil.copyfile(path, directory / path.name)
    _write_chat_templates(source, directory / "tokenizer_config.json")
    config = (source.multimodal or source).config
    stored = json.loads((source.base_directory / CONFIG_FILE).read_bytes())
    stored.pop("quantization_config", None)
    settings = config.to_dict()
    settings["architectures"] = [tasks.get_converter_architecture(source)]
    (directory / CONFIG_FILE).write_text(json.dumps(stored | settings))
    return get_default_hparams(config, stored)


def _write_chat_templates(source: PretrainedModelReader, path: Path) -> None:
    """Give the converter only the templates that calibration uses, wherever they were stored."""
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    settings.pop("chat_template", None)
    if templates := get_chat_templates(source.tokenizer):
        named = [{"name": name, "template": template} for name, template in templates.items()]
        settings["chat_template"] = templates["default"] if [*templates] == ["default"] else named
    path.write_text(json.dumps(settings))


def _fuse_experts(source: PretrainedModelReader, names: list[str]) -> Tensor:
    """Invert `ExpertSlice.get_view`, given the names of all slices of one fused parameter."""
    parts = source.expert_parts
    names = sorted(names, key=lambda name: (parts[name].expert_index, parts[name].row_range[0]))
    first, (row_count, *rest) = parts[names[0]], source.shapes[names[0]]
    leaves: list[Expression] = [Leaf(source.shapes[name], name) for name in names]
    fused: Tensor = trace_expression(Concatenation((len(names) * row_count, *rest), leaves, 0))
    fused = fused.view(first.expert_count, -1, row_count, *rest)
    if first.row_range[2] > 1:  # the gate's and the up projection's rows alternate
        fused = fused.transpose(1, 2)
    fused = fused.flatten(1, 2)
    fused = torch.transpose(fused, 1, 2) if first.is_transposed else fused
    return fused.reshape(first.fused_shape)
