"""The shapes that vLLM's kernels receive, after layer fusion and tensor-parallel sharding."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from menobit.errors import MenobitError
from menobit.formats.format import Shape
from menobit.models.loading.reader import PretrainedModelReader
from menobit.sizes import WORD_BITS
from menobit.targets.vllm.schemes import Scheme

# The layers that vLLM can load quantized. Column-parallel ones are split by output feature, which
# is by row of the `[rows, columns]` matrix, and row-parallel ones by input feature.
_COLUMN_PARALLEL = {
    "q_proj", "k_proj", "v_proj", "qkv_proj", "query_key_value", "q_b_proj", "kv_b_proj",
    "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "q_gate_proj",
    "gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "c_fc", "fc1", "fc_in", "dense_h_to_4h",
    "query", "key", "value", "intermediate.dense", "Wqkv", "Wi",
}  # fmt: skip
_ROW_PARALLEL = {
    "o_proj", "out_proj", "dense", "down_proj", "w2", "c_proj", "fc2", "fc_out", "dense_4h_to_h",
    "Wo",
}  # fmt: skip
_REPLICATED = {"q_a_proj", "kv_a_proj_with_mqa"}
_STATE_SPACES = ("mixer", "mamba")
# Sibling layers that at least one of vLLM's model classes fuses.
_FUSED_LAYERS = (
    ("q_proj", "k_proj", "v_proj", "gate_proj", "g_proj", "b_proj", "f_a_proj",
     "q_gate_proj", "indexer.index_qk_proj"),
    ("gate_proj", "up_proj"),
    ("query", "key", "value"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj", "g_proj"),
    ("kv_proj", "gate_proj"),
    ("in_proj_qkv", "in_proj_z"),
)  # fmt: skip
_MIN_TILE_SIZE = 16  # CUTLASS uses a slow kernel for other shapes, and packing needs 8
_VOCABULARY_PADDING = 64
_MIN_ZERO_POINT_ROWS = 8
# vLLM splits these by head, at rows that are known only to be multiples of `_MIN_ZERO_POINT_ROWS`.
_SPLIT_BY_HEAD = ("query_key_value", "Wqkv", "in_proj_qkv", "in_proj_qkvz")


class TensorParallelLayout:
    def __init__(
        self, source: PretrainedModelReader, matrices: Mapping[str, Shape], gpus: int
    ) -> None:
        if type(gpus) is not int or gpus < 1:
            raise MenobitError(f"--tensor-parallel must be a positive integer, not {gpus!r}.")
        heads = getattr(source.config, "num_attention_heads", None) or gpus
        kv_heads = getattr(source.config, "num_key_value_heads", None) or heads
        if heads % gpus or (kv_heads % gpus and gpus % kv_heads):
            raise MenobitError(
                f"vLLM cannot split {heads} heads and {kv_heads} KV heads between {gpus} GPUs."
            )
        self._gpu_count = gpus
        # Each matrix's shape on one GPU: the rows of each separately loaded part, and the columns.
        self._parts: dict[str, tuple[list[int], int]] = {}
        kv_gpus = min(gpus, kv_heads)  # further GPUs replicate the KV heads
        for name, (rows, columns) in matrices.items():
            parent, kind = _split_name(name)
            is_state_space = kind == "out_proj" and parent.endswith(_STATE_SPACES)
            kind = "intermediate.dense" if name.endswith(".intermediate.dense.weight") else kind
            if not source.task.is_generation and source.is_outside_blocks(name):
                continue  # vLLM builds these without its quantization config
            if name in (source.embedding, source.head):
                parts = [(rows + -rows % _VOCABULARY_PADDING) // gpus]
            elif kind in _ROW_PARALLEL and not is_state_space:
                if columns % gpus:
                    raise MenobitError(
                        f"vLLM cannot split the {columns} inputs of {name} between {gpus} GPUs."
                    )
                parts, columns = [rows], columns // gpus
            elif kind == "qkv_proj":
                head_dim = rows // (heads + 2 * kv_heads)
                parts = [head_dim * heads // gpus, *[head_dim * kv_heads // kv_gpus] * 2]
            elif kind in ("gate_up_proj", "Wi"):
                parts = [rows // 2 // gpus] * 2
            elif kind in _COLUMN_PARALLEL:
                parts = [rows // (kv_gpus if kind in ("k_proj", "v_proj") else gpus)]
            elif kind in _REPLICATED:
                parts = [rows]
            else:
                continue
            self._parts[name] = parts, columns
        self.fused_groups = []  # the matrices that must share a format
        for group in _find_fused_groups(source.shapes):
            if all(name in self._parts for name in group):
                parts = [rows for name in group for rows in self._parts[name][0]]
                self._parts |= dict.fromkeys(group, (parts, self._parts[group[0]][1]))
                if not get_experts_module(group[0]):
                    self.fused_groups.append(group)
            else:  # one member stays unquantized, so all must
                for name in group:
                    self._parts.pop(name, None)
        experts = defaultdict(list)  # one kernel runs all of a layer's experts
        for name in filter(get_experts_module, matrices):
            experts[get_experts_module(name)].append(name)
        self.fused_groups += map(tuple, experts.values())

    def is_quantizable(self, name: str) -> bool:
        return name in self._parts

    def get_incompatibility(self, name: str, scheme: Scheme, tile_shape: Shape) -> str | None:
        """`tile_shape` is a further multiple that the kernel needs of each GPU's matrix."""
        format = scheme.weights
        if not self.is_quantizable(name):
            return f"vLLM is not known to read a quantized {'.'.join(name.split('.')[-3:-1])}"
        parts, columns = self._parts[name]
        per_gpu = f" on each of {self._gpu_count} GPUs" if self._gpu_count > 1 else ""
        if columns % (group_size := max(format.group_size, _MIN_TILE_SIZE)):
            return f"rows of {columns} weights{per_gpu} are not whole groups of {group_size}"
        row_counts = " + ".join(map(str, parts))
        # Only the last part of an unsharded matrix may end in a partial block.
        if any(rows % format.tile_rows for rows in (parts if self._gpu_count > 1 else parts[:-1])):
            return f"{row_counts} rows{per_gpu} are not whole blocks of {format.tile_rows}"
        # Shards are sliced at word boundaries: codes by column, and zero points by row.
        period = WORD_BITS // math.gcd(WORD_BITS, scheme.bits)
        if columns % (multiple := max(period, tile_shape[1])):
            return f"rows of {columns} weights{per_gpu} are not a multiple of {multiple}"
        part_multiple = max(period, _MIN_ZERO_POINT_ROWS) if format.offset else 1
        has_partial_word = any(rows % part_multiple for rows in parts)
        if has_partial_word or sum(parts) % max(_MIN_TILE_SIZE, tile_shape[0]):
            return f"{row_counts} rows{per_gpu} do not fill vLLM's tiles"
        if part_multiple > _MIN_ZERO_POINT_ROWS and _split_name(name)[1] in _SPLIT_BY_HEAD:
            return f"vLLM may split this layer within a word of {scheme.bits}-bit zero points"
        return None

    def is_padded(self, name: str) -> bool:
        """Whether Marlin pads the matrix, because none of its tile shapes divides it."""
        parts, columns = self._parts[name]
        return all(sum(parts) % m or columns % n for m, n in ((64, 128), (128, 64)))


def get_experts_module(name: str) -> str | None:
    """Return the module that contains the layer's experts, if `name` belongs to an expert."""
    layer, separator, rest = name.partition(".experts.")
    return f"{layer}.experts" if separator and rest[0].isdigit() else None


def _split_name(name: str) -> tuple[str, str]:
    parent, _, kind = name.removesuffix(".weight").rpartition(".")
    return parent, kind


def _find_fused_groups(matrices: Collection[str]) -> list[tuple[str, ...]]:
    groups = (
        tuple(name for kind in kinds if (name := f"{parent}.{kind}.weight") in matrices)
        for parent in dict.fromkeys(_split_name(name)[0] for name in matrices)
        for kinds in _FUSED_LAYERS
    )
    return [group for group in groups if group[1:]]
