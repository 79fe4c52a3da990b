"""A model's modules, tensor shapes and blocks, derived from its config alone."""

import copy
import threading
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from menobit.models.loading.task_detection import TEXT_GENERATION, Task
from menobit.nn.experts import list_router_names, split_experts
from menobit.nn.hooks import get_tensor_owner
from menobit.nn.matrices import find_matrices, find_router_layers

_UNLIMITED_CONTEXT = 2**20
# While it builds a model, transformers replaces `torch.nn.init`'s functions in the whole process.
# Overlapping builds would restore each other's replacements, and so leave them in place.
_BUILD_LOCK = threading.Lock()


class MetaModel:
    """The structure of a model, with one module for each expert.

    In `shapes`, a matrix is `[out_features, in_features]`, even if its module stores the transpose.
    `embedding` is "" if the model has no tokens, and `head` is `embedding` if it is tied or absent.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        trust_remote_code: bool = False,
        task: Task = TEXT_GENERATION,
    ) -> None:
        self.config, self.trust_remote_code, self.task = config, trust_remote_code, task
        model = self.build_fused_model()
        # For each weight and bias of an expert, its slice of the fused parameter.
        self.expert_parts = split_experts(model)
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        origins = type(model).__module__, type(config).__module__
        self.uses_remote_code = not all(origin.startswith("transformers.") for origin in origins)
        self.architecture, self.main_input_name = type(model).__name__, model.main_input_name
        self.transposed = frozenset(n for module, n in names.items() if isinstance(module, Conv1D))
        tensors = model.state_dict(keep_vars=True)
        first = {tensor: name for name, tensor in reversed(tensors.items())}
        if task.is_generation:
            embedding = model.get_input_embeddings()
            first[embedding.weight] = names[embedding]
        else:
            embedding = _find_token_embedding(model)
        head = model.get_output_embeddings()
        self.embedding: str = first[embedding.weight] if embedding else ""
        self.head: str = first[head.weight] if head else self.embedding
        self._untied_head = names[head] if head else self.embedding
        # Maps each further name of a tied tensor to the name under which `shapes` lists it.
        self.aliases: dict[str, str] = {n: first[t] for n, t in tensors.items() if first[t] != n}
        self.shapes: dict[str, tuple[int, ...]] = {
            name: tuple(tensor.shape)[:: -1 if name in self.transposed else 1]
            for name, tensor in tensors.items()
            if name not in self.aliases
        }
        # The dtypes of the buffers in `shapes`, such as a router's bias. Some are integers.
        self.buffers = {name: t.dtype for name, t in model.named_buffers() if name in self.shapes}
        self.blocks = _find_blocks(model)
        width = embedding.weight.shape[1] if embedding else 0
        self.hidden_size: int = getattr(config, "hidden_size", width)
        self.context_length = get_context_length(config.get_text_config(), model)
        # The quantizable matrices with a row for each token or position.
        self.tables = {self.embedding, self.head} - {""}
        if task.is_generation:  # the weights of the blocks' linear layers, except routers
            linear = (n for b in self.blocks for n in _iterate_matrices(model.get_submodule(b), b))
            self.matrices = [name for name in linear if name in self.shapes]
        else:  # every linear layer, convolution and table, except routers
            routers = find_router_layers(model)
            matrices = [m for m in find_matrices(model).values() if m.layer not in routers]
            self.matrices = [matrix.name for matrix in matrices]
            self.tables |= {matrix.name for matrix in matrices if matrix.is_embedding_table}

    def build_model(self) -> PreTrainedModel:
        """Build the model with split experts, parameters on the meta device and real buffers."""
        split_experts(model := self.build_fused_model())
        return model

    def build_fused_model(self) -> PreTrainedModel:
        """Like `build_model`, but keep the experts fused, as transformers does."""
        return build_meta_model(self.config, self.trust_remote_code, self.task.auto_class)

    def list_tied_names(self, name: str) -> list[str]:
        return [name, *(alias for alias, target in self.aliases.items() if target == name)]

    def is_outside_blocks(self, name: str) -> bool:
        """Return whether a matrix is a table, a head or a stem. Some models have no blocks."""
        return name in self.tables or bool(self.blocks and not self.get_block(name))

    def get_block(self, name: str) -> str:
        """Return the block that contains `name`, or "" if it is outside the blocks."""
        prefixes = accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        return next((prefix for prefix in prefixes if prefix in self.blocks), "")


def build_meta_model(
    config: PreTrainedConfig, trust_remote_code: bool, auto_class: Any = AutoModelForCausalLM
) -> PreTrainedModel:
    # Fused attention omits the logit soft cap.
    has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with _BUILD_LOCK:
        with torch.device("meta"):
            model = auto_class.from_config(
                copy.deepcopy(config),
                dtype=torch.float32,
                attn_implementation="eager" if has_soft_cap else None,
                trust_remote_code=trust_remote_code,
            )
        model.tie_weights()
        _initialize_buffers(model)
    return model.eval().requires_grad_(False)


def _initialize_buffers(model: Any) -> None:
    """Initialize the buffers, as `from_pretrained` does for those that it does not read."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    for name, buffer in list(model.named_buffers()):
        setattr(*get_tensor_owner(model, name), torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()


def _find_token_embedding(model: Any) -> nn.Embedding | None:
    """`get_input_embeddings` may return a convolution for images or audio, and raises for CLIP."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return next((table for table in tables if table.num_embeddings == size), None)


def get_context_length(config: PreTrainedConfig, model: nn.Module) -> int:
    """Return the maximum sequence length. Recurrent models set no limit."""
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    limits = (getattr(config, name, None) or 0 for name in names)
    limit = next((limit for limit in limits if limit > 0), _UNLIMITED_CONTEXT)
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
            return limit - table.padding_idx - 1  # RoBERTa's positions start after this
    return limit


def get_mtp_pattern(config: PreTrainedConfig) -> str:
    """Return a regex for multi-token prediction keys: `mtp*`, or a block past the last one."""
    depth = getattr(config, "num_hidden_layers", 0)
    extra = range(depth, depth + (getattr(config, "num_nextn_predict_layers", 0) or 0))
    names = [r"mtp\w*", *(rf"layers\.{index}" for index in extra)]
    return rf"((language_)?model\.)*({'|'.join(names)})\."


def _find_blocks(model: Any) -> list[str]:
    """Return the items of the ModuleLists of `_no_split_modules`, or else of the largest list."""
    lists: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        layers = module.modules() if isinstance(module, nn.ModuleList) else ()
        is_list = any(is_linear(layer) or isinstance(layer, nn.Conv2d) for layer in layers)
        if is_list and not any(name.startswith(f"{outer}.") for outer in lists):
            lists[name] = module
    no_split = model._no_split_modules or ()
    stacks = [name for name in lists if any(type(m).__name__ in no_split for m in lists[name])]
    by_size = sorted(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
    return [f"{name}.{i}" for name in stacks or by_size[-1:] for i in range(len(lists[name]))]


def _iterate_matrices(module: nn.Module, path: str) -> Iterator[str]:
    """Skip routers: they are small, and a slight error sends a token to another expert."""
    if is_linear(module):
        yield from [f"{path}.weight"] if module.get_parameter("weight").numel() else []
        return
    routers = list_router_names(module)
    for name, child in module.named_children():
        if name not in routers:
            yield from _iterate_matrices(child, f"{path}.{name}")


def is_linear(module: nn.Module) -> bool:
    """Whether the module's forward pass only multiplies by its weight and adds its bias."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    if not isinstance(module, nn.Linear):
        return False
    generator = torch.Generator().manual_seed(0)
    inputs, weight = torch.randn(2, 4, 4, generator=generator)
    probe = copy.copy(module)
    probe._parameters = {"weight": nn.Parameter(weight), "bias": None}
    try:
        return torch.allclose(type(module).forward(probe, inputs), inputs @ weight.T, atol=1e-5)
    except AttributeError, RuntimeError, TypeError:
        return False
