"""The parts of config.json that are specific to vLLM, in a form that transformers also reads."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import compressed_tensors
from compressed_tensors.quantization import QuantizationConfig
from transformers import AutoConfig

from menobit.models.loading.files import CONFIG_FILE
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.vllm.schemes import Scheme, create_kv_cache_arguments
from menobit.targets.vllm.tensor_parallel import get_experts_module
from menobit.targets.vllm.transformers_support import should_dequantize

type _Keys = Mapping[str, str]  # each tensor's key in the shards

_PREFIX = re.compile(r"^(\w+\.)*?(?=\w+\.\d+\.|\w+$)")  # up to the list of blocks, if any
_STACK_PREFIX = re.compile(r"^model\.")  # an encoder and a decoder have blocks of the same names
_BLOCK_INDEX = re.compile(r"(?<=\.)(\d+)(?=\.)")
# vLLM's model classes wrap the language model in these, whatever prefix its keys have.
_VLLM_PREFIXES = ("model", "language_model", "language")
# Likewise for a model that does not generate. Some names there start with a dot.
_ENCODER_PREFIXES = ("bert", "modernbert", "encoder_layer", "")
# vLLM's name for a fused layer, by one of its parts. Not every model class lists the parts.
_FUSED_NAMES = {
    "k_proj": "qkv_proj",
    "key": "qkv_proj",
    "up_proj": "gate_up_proj",
    "w3": "w13",
    "kv_a_proj_with_mqa": "fused_qkv_a_proj",
    "in_proj_z": "in_proj_qkvz",
}
# By family, how vLLM's names for looking up schemes differ from those of the modules.
_RENAMED_MODULES = {
    "falcon_h1": {".self_attn.": "."},
    "whisper": {
        ".fc": ".mlp.fc",
        ".encoder_attn.k_proj": ".encoder_attn.kv_proj",
        **{f".{name}.": f".layers.{name}." for name in ("self_attn", "encoder_attn", "mlp")},
    },
    **{name: {".self.": ".output."} for name in ("bert", "roberta", "xlm-roberta")},
}
# Settings that describe the original's storage or code instead of the model.
_EXCLUDED = ("auto_map", "compression_config", "quantization", "quantization_config", "torch_dtype")


def create_quantization_config(
    source: PretrainedModelReader, keys: _Keys, schemes: Mapping[str, Scheme], has_kv_scales: bool
) -> dict[str, Any] | None:
    """Return the `quantization_config`, given the scheme of each quantized matrix.

    Every quantized module is named. Under the class target "Linear", vLLM would also quantize a
    float layer that it names differently from `ignore`, and leave its scales uninitialized.
    """
    if not schemes and not has_kv_scales:
        return None
    members: dict[Scheme, list[str]] = defaultdict(list)
    # transformers reads all experts by the first group that names any. If some have fewer bits it
    # fails, but if some had more it would misread them.
    order = {n: (not get_experts_module(n), -s.weights.bits_per_weight) for n, s in schemes.items()}
    for name in sorted(order, key=order.__getitem__):
        members[schemes[name]].append(name)
    # This includes routers, which are linear layers in vLLM whatever their class in transformers.
    float_names = [
        name
        for name in (*source.aliases, *source.shapes)
        if name.endswith(".weight") and name not in schemes and name != source.embedding
        if len(source.shapes[source.aliases.get(name, name)]) > 1
    ]
    groups = [s.create_config_group(_create_patterns(members[s], keys, source)) for s in members]
    storages = {scheme.storage for scheme in members} or {"dense"}
    config = QuantizationConfig(
        config_groups={f"group_{index}": group for index, group in enumerate(groups)},
        format=storages.pop() if len(storages) == 1 else "mixed-precision",
        quantization_status="compressed",
        kv_cache_scheme=create_kv_cache_arguments() if has_kv_scales else None,
        ignore=_create_patterns(float_names, keys, source) + _create_tower_patterns(source, keys),
    )
    record = config.model_dump(mode="json") | {"version": compressed_tensors.__version__}
    return record | ({"dequantize": True} if should_dequantize(source, schemes) else {})


def restore_legacy_settings(original_directory: Path, output_directory: Path) -> None:
    """Copy the settings that transformers converts on loading and does not save.

    Some of vLLM's own config classes read them, with silent defaults. Nothing is copied if that
    would change what transformers reads.
    """

    def read_config() -> dict[str, Any]:
        return dict(AutoConfig.from_pretrained(output_directory, trust_remote_code=False).to_dict())

    path = output_directory / CONFIG_FILE
    saved = path.read_text()
    original = json.loads((original_directory / CONFIG_FILE).read_bytes())
    if original.get("model_type") == "xlm-roberta":  # vLLM has no default for it
        original.setdefault("position_embedding_type", "absolute")
    if (merged := _merge_configs(json.loads(saved), original)) != json.loads(saved):
        expected = read_config()
        path.write_text(json.dumps(merged, indent=2, sort_keys=True) + "\n")
        actual = read_config()
        if _merge_configs(expected, actual) != _merge_configs(actual, expected):
            path.write_text(saved)


def _merge_configs(config: dict[str, Any], additions: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with the settings that only `additions` has, in sub-configs too."""
    merged = dict(config)
    for key, value in additions.items():
        if key.startswith("_") or key in _EXCLUDED:
            continue
        if key not in config:
            merged[key] = value
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(config[key], dict):
            merged[key] = _merge_configs(config[key], value)
    return merged


def _create_patterns(names: Iterable[str], keys: _Keys, source: PretrainedModelReader) -> list[str]:
    """Return a regex for each kind of module, with its aliases and block indices as options."""
    prefixes = dict.fromkeys(_VLLM_PREFIXES + _ENCODER_PREFIXES * (not source.task.is_generation))
    prefix_pattern = _STACK_PREFIX if source.config.is_encoder_decoder else _PREFIX
    # The block indices, by kind of module and by the patterns before and after the index.
    kinds: dict[str, dict[tuple[str, str], dict[str, None]]] = defaultdict(dict)
    for name in names:
        end = r"\.\d+\..*" if get_experts_module(name) else "$"
        aliases = kinds[_BLOCK_INDEX.sub("", get_experts_module(name) or name, count=1)]
        for module in _list_module_names(source, name, keys[name]):
            suffix = prefix_pattern.sub("", module, count=1)
            prefixes |= dict.fromkeys(module.removesuffix(suffix).split(".")[:-1])
            before, index, after = [*_BLOCK_INDEX.split(suffix, maxsplit=1), "", ""][:3]
            aliases.setdefault((re.escape(before), re.escape(after) + end), {})[index] = None
    # Only known prefixes match: a tower has blocks of the same names, and vLLM may rename it.
    start = rf"re:({_join_alternatives(prefixes)}\.)*"
    return [
        start + _join_alternatives([a + _join_alternatives(i) + b for (a, b), i in kind.items()])
        for kind in kinds.values()
    ]


def _join_alternatives(patterns: Collection[str]) -> str:
    return f"({'|'.join(patterns)})" if len(patterns) > 1 else "".join(patterns)


def _list_module_names(source: PretrainedModelReader, name: str, key: str) -> list[str]:
    """Return a matrix's module name in the file, in transformers, and in vLLM's model class.

    The file's is first, since vLLM renames only the first occurrence of a literal in a pattern.
    """
    aliases = (key, name, source.get_full_name(name))
    modules = [get_experts_module(alias) or alias.removesuffix(".weight") for alias in aliases]
    splits = [module.rpartition(".") for module in modules]
    modules += [f"{parent}.{fused}" for parent, _, k in splits if (fused := _FUSED_NAMES.get(k))]
    for renaming in _RENAMED_MODULES.get(source.config.model_type, {}).items():
        modules += [module.replace(*renaming) for module in modules]
    # Mistral's class gives its embedding no name, so vLLM matches the layer's class name instead.
    return modules + ["VocabParallelEmbedding"] * (name == source.embedding)


def _create_tower_patterns(source: PretrainedModelReader, keys: _Keys) -> list[str]:
    """Return a regex for each outermost module that contains no part of the language model."""
    if not source.multimodal:
        return []
    names = (*source.shapes, *source.aliases)
    aliases = [alias for name in names for alias in (source.get_full_name(name), keys[name])]
    language_parts = {part for alias in aliases for part in alias.split(".")}
    towers = (
        next((part for part in alias.split(".") if part not in language_parts), alias)
        for name in source.multimodal.passthrough_shapes
        for alias in (name.removesuffix(".weight"), keys.get(name, name).removesuffix(".weight"))
    )
    return [rf"re:(.*\.)?{re.escape(tower)}(\..*)?$" for tower in dict.fromkeys(towers)]
