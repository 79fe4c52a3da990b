"""A transformers model's forward pass in three parts: before its blocks, each block, and after."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from menobit.models.tracing.dataflow import HIDDEN_SLOT, BlockDataflow, FlatTree
from menobit.nn.hooks import patch_forward


class _EarlyExitError(Exception):
    """Aborts a forward pass once the values that it was run for are captured."""


def capture_arguments(module: nn.Module, run: Callable[[], object]) -> tuple[Any, Any]:
    """Call `run` until it calls `module`, and return that call's `args` and `kwargs`."""
    captured = []

    def record_call(_: nn.Module, args: Any, kwargs: Any) -> None:
        captured.append((args, kwargs))
        raise _EarlyExitError

    with module.register_forward_pre_hook(record_call, with_kwargs=True), suppress(_EarlyExitError):
        run()
    return captured[0]


def capture_input(module: nn.Module, run: Callable[[], object]) -> Tensor:
    return capture_arguments(module, run)[0][0]


def _run_with_stubs(model: nn.Module, blocks: Iterable[str], stub: Any, ids: Tensor) -> Tensor:
    """Return the logits of a pass in which each block runs `stub(block, *args, **kwargs)`."""
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(patch_forward(model.get_submodule(block), partial(stub, block)))
        return model(input_ids=ids, use_cache=False).logits


def capture_block_arguments(
    model: nn.Module, outputs: dict[str, FlatTree], ids: Tensor
) -> dict[str, FlatTree]:
    """Return each block's arguments in a pass where it returns its input, nested like `outputs`."""
    arguments: dict[str, FlatTree] = {}

    def record_call(block: str, *args: Any, **kwargs: Any) -> Any:
        arguments[block] = FlatTree.from_nested((args, kwargs))
        if len(arguments) == len(outputs):
            raise _EarlyExitError
        hidden = next(iter(arguments[block].tensors.values()))
        return outputs[block].unflatten({next(iter(outputs[block].leaves)): hidden})[0]

    with suppress(_EarlyExitError):
        _run_with_stubs(model, outputs, record_call, ids)
    return arguments


class SplitForward:
    """The blocks' matmuls run in `dtype`; the state and everything else stay in float32."""

    def __init__(
        self, model: Any, dataflow: BlockDataflow, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self.dataflow, self.device, self.dtype = model, dataflow, device, dtype
        self._constants: dict[torch.Size, dict[str, dict[str, Any]]] = {}

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Return the initial state, and record each block's mask and positions for `run_block`."""
        signatures, initial_slots = self.dataflow.signatures, self.dataflow.initial_slots
        outputs = {block: signature.outputs for block, signature in signatures.items()}
        arguments = capture_block_arguments(self.model, outputs, ids.to(self.device))
        # Sequences are never padded, so these arguments depend on the batch's shape alone.
        self._constants[ids.shape] = {
            block: {p: v for p, v in arguments[block].leaves.items() if p not in signature.reads}
            for block, signature in signatures.items()
        }
        values = {slot: arguments[block].leaves[p] for slot, (block, p) in initial_slots.items()}
        return self.dataflow.pack_state(values)

    def run_block(self, block: str, hidden: Tensor) -> Tensor:
        """Return the state after `block`. Only that block's parameters need to be loaded."""
        if not (signature := self.dataflow.signatures.get(block)):
            return hidden
        values = self.dataflow.unpack_state(hidden)
        inputs = {path: values[slot] for path, slot in signature.reads.items()}
        constants = self._constants[hidden.shape[:-1]][block]
        args, kwargs = signature.arguments.unflatten(constants | inputs)
        with self.autocast():
            returned = self.model.get_submodule(block)(*args, **kwargs)
        outputs = FlatTree.from_outputs(returned, kwargs).leaves
        values |= {slot: outputs[path] for path, slot in signature.writes.items()}
        return self.dataflow.pack_state(values)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Apply the final norm, the LM head and any soft cap to the last state, in float32."""
        values, signatures = self.dataflow.unpack_state(hidden), self.dataflow.signatures

        def return_state(block: str, *_: Any, **__: Any) -> Any:
            leaves = {path: values[slot] for path, slot in signatures[block].writes.items()}
            return signatures[block].outputs.unflatten(leaves)[0]

        ids = torch.zeros(hidden.shape[:-1], dtype=torch.long, device=self.device)
        embedding = self.model.get_input_embeddings()
        zeros = hidden.new_zeros(*ids.shape, embedding.embedding_dim)
        with patch_forward(embedding, lambda _: zeros):  # so its weight need not be loaded
            return _run_with_stubs(self.model, signatures, return_state, ids)

    @property
    def is_residual_only(self) -> bool:
        """Whether the state is a single residual stream."""
        slots = self.dataflow.slots
        return list(slots) == [HIDDEN_SLOT] and len(slots[HIDDEN_SLOT].feature_shape) == 1

    def compress_state(self, state: Tensor) -> Tensor:
        """Convert `state` to bfloat16, unless one of its slots holds integers."""
        is_float = all(slot.dtype.is_floating_point for slot in self.dataflow.slots.values())
        return state.to(torch.bfloat16) if is_float else state
