"""Running a transformers model one block at a time, with only that block in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from menobit.algorithms.overflow import check_finite_activations
from menobit.infra.offload import ActivationCache
from menobit.infra.transfers import move_to_device
from menobit.kernels.dense.matmul import compute_int16_linear, fast_linear
from menobit.models.execution.split_forward import SplitForward
from menobit.models.loading.meta_model import is_linear
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.dummy_weights import build_dummy_model
from menobit.models.tracing.model_trace import CPU, trace_model
from menobit.nn.hooks import get_tensor_owner, set_tied_tensors

type WeightReader = Callable[[str], Tensor]
type BlockWeights = dict[str, Tensor]  # a block's parameters, by their names relative to the block


def _forward_linear(linear: Callable[..., Tensor], module: Any, inputs: Tensor) -> Tensor:
    linear = linear if inputs.numel() else nn.functional.linear
    return linear(inputs.to(module.weight.dtype), module.weight, module.bias)


def _forward_head(linear: Callable[..., Tensor], head: Any, inputs: Tensor) -> Tensor:
    """Never multiply in bfloat16, which has a step of 0.5 near GPT-2's logits of −100."""
    with torch.autocast(inputs.device.type, enabled=False):
        return _forward_linear(linear, head, inputs)


class BlockwiseModel(SplitForward):
    """A model whose parameters and stored buffers are on the meta device until they are loaded."""

    def __init__(
        self,
        source: PretrainedModelReader,
        device: torch.device,
        dtype: torch.dtype,
        model: Any = None,
    ) -> None:
        trace = trace_model(source)
        linear = compute_int16_linear if dtype == torch.int16 else fast_linear
        dtype = dtype if trace.supports_bfloat16 and dtype == torch.bfloat16 else torch.float32
        super().__init__(model or source.build_model(), trace.dataflow, device, dtype)
        self.source, self.blocks = source, source.blocks
        self.read_weight: WeightReader = source.read_tensor  # reads its unquantized weights
        self.native_attention: str = self.model.config._attn_implementation
        self.model.config._attn_implementation = trace.attention
        self.head: nn.Module = self.model.get_output_embeddings()
        self.matrices = frozenset(trace.matrices)  # the blocks' weights that are quantized
        self._linear_layers = {self.get_module(name) for name in self.matrices | source.transposed}
        if is_linear(self.head):
            vars(self.head).setdefault("forward", partial(_forward_head, linear, self.head))
        for module in self._linear_layers:
            vars(module).setdefault("forward", partial(_forward_linear, linear, module))
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self._block_names: dict[str, list[str]] = {block: [] for block in self.blocks}
        self.outer_names: list[str] = []  # the tensors outside the blocks
        for name in source.shapes:
            self._block_names.get(source.get_block(name), self.outer_names).append(name)

    @classmethod
    def from_dummy_weights(cls, source: PretrainedModelReader, with_blocks: bool) -> BlockwiseModel:
        return cls(source, CPU, torch.float32, build_dummy_model(source, with_blocks))

    def get_module(self, parameter: str) -> Any:
        return get_tensor_owner(self.model, parameter)[0]

    def get_parameter_names(self, block: str) -> list[str]:
        return self._block_names[block]

    def set_parameter(self, name: str, value: Tensor) -> None:
        """Set a parameter or buffer, and its aliases. A matrix is `[out_features, in_features]`."""
        value = value if value.is_meta else move_to_device(value, self.device)
        if name in self.source.buffers:
            value = value.to(self.source.buffers[name])
        elif name.endswith(".weight") and self.get_module(name) in self._linear_layers:
            value = value.to(self.dtype)
        for alias in self.source.list_tied_names(name):  # blocks are paged out separately
            set_tied_tensors(self.model, [alias], value)

    @contextmanager
    def load_parameters(self, names: Iterable[str], read: WeightReader) -> Iterator[None]:
        names = list(names)
        try:
            for name in names:
                self.set_parameter(name, read(name))
            yield
        finally:
            for name in names:
                self.set_parameter(name, torch.empty(self.source.shapes[name], device="meta"))

    def read_block(self, block: str) -> BlockWeights:
        names = self.get_parameter_names(block)
        return {name.removeprefix(f"{block}."): self.read_weight(name) for name in names}

    def load_block(self, block: str, weights: BlockWeights) -> AbstractContextManager[None]:
        named = {f"{block}.{name}": values for name, values in weights.items()}
        return self.load_parameters(named, named.__getitem__)

    def run_batches(
        self,
        block: str,
        states: ActivationCache | list[Tensor],
        batch_context: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Replace each batch's state in `states` by the block's output."""
        for batch in range(len(states)):
            with batch_context(batch):
                states[batch] = output = self.run_block(block, states[batch])
            check_finite_activations(output, block)
