"""Determining, before any weight is read, whether and how a model can be run block by block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from menobit.errors import MenobitError
from menobit.infra.precision import use_default_torch_modes
from menobit.models.execution.attention import CHUNKED_ATTENTION
from menobit.models.execution.split_forward import SplitForward, capture_block_arguments
from menobit.models.loading.meta_model import MetaModel
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.dataflow import BlockDataflow, FlatTree, TracingError, infer_dataflow
from menobit.models.tracing.dummy_weights import build_dummy_model
from menobit.nn.experts import Experts
from menobit.nn.hooks import record_calls

CPU = torch.device("cpu")
_TRACE_SHAPE = (3, 11)  # sequences and tokens, in sizes that no other axis is likely to have


@dataclass(frozen=True)
class ModelTrace:
    dataflow: BlockDataflow
    # The weights to quantize. A matrix that is read directly, is never used or only selects among
    # tokens has no measurable loss, and stays unquantized.
    matrices: list[str]
    attention: str  # `CHUNKED_ATTENTION` if that matches the model's own implementation
    supports_bfloat16: bool


def cache_per_source[T](function: Callable[..., T]) -> Callable[..., T]:
    """Memoize `function(source, *args)` until `source` is garbage-collected."""
    caches: WeakKeyDictionary[PretrainedModelReader, dict[Any, T]] = WeakKeyDictionary()

    @wraps(function)
    def get_or_compute(source: PretrainedModelReader, *args: Any) -> T:
        cache = caches.setdefault(source, {})
        if args not in cache:
            with use_default_torch_modes(CPU), torch.random.fork_rng(devices=[]):
                cache[args] = function(source, *args)
        return cache[args]

    return get_or_compute


@cache_per_source
def trace_model(source: PretrainedModelReader) -> ModelTrace:
    """Trace on dummy weights. Reject a model whose blockwise pass differs from its own pass."""
    try:
        return _trace_dummy_model(source)
    except Exception as error:  # A model's code can raise anything.
        reason = " ".join(str(error).split())[:200].rstrip(".")
        if not isinstance(error, TracingError):
            reason = f"a trial run fails ({type(error).__name__}: {reason})"
        raise MenobitError(
            f"{source.name} is of type {source.config.model_type!r}, which menobit cannot run one "
            f"block at a time: {reason}."
        ) from error


def create_random_ids(source: MetaModel, shape: tuple[int, int] = (2, 7), seed: int = 0) -> Tensor:
    end = min(source.shapes[source.embedding][0], 256)
    shape = shape[0], min(shape[1], source.context_length)
    return torch.randint(end // 2, end, shape, generator=torch.Generator().manual_seed(seed))


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether the shapes match and the relative L2 error is at most 0.001."""
    is_same_shape = actual.shape == expected.shape
    return is_same_shape and bool((actual - expected).norm() <= 1e-3 * expected.norm())


def try_check(check: Callable[[], bool]) -> bool:
    with suppress(Exception):  # A model's code can raise anything.
        return check()
    return False


def _trace_dummy_model(source: PretrainedModelReader) -> ModelTrace:
    if shared := [name for name in source.aliases if source.get_block(name)]:
        raise TracingError(f"its blocks share weights, such as {shared[0]}")
    model = build_dummy_model(source)
    dataflow, config = _trace_dataflow(source, model), model.config
    ids = create_random_ids(source)
    ids[1, :-1], ids[1, -1] = ids[0, :-1], ids[0, -1] - 1
    outer = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    with record_calls(outer) as calls:
        expected = model(input_ids=ids, use_cache=False).logits
    if unused := sorted(outer.keys() - calls.keys()):
        raise TracingError(f"its {unused[0]} is not called as a layer")
    if not is_close(expected[0, :-1], expected[1, :-1]):
        raise TracingError("its attention is bidirectional, so it does not predict the next token")

    def run_blockwise(dtype: torch.dtype) -> tuple[Tensor, set[str]]:
        return _run_blockwise(SplitForward(model, dataflow, CPU, dtype), source.blocks, ids)

    logits, reached = run_blockwise(torch.float32)
    if not is_close(logits, expected):
        raise TracingError("its blockwise logits differ from those of its forward pass")
    # A weight belongs to a layer, or to one projection of one expert in an `Experts` module.
    matrices = [n for n in source.matrices if reached & {n.rsplit(".", 1)[0], n.rsplit(".", 3)[0]}]
    if not matrices:
        raise TracingError("its blocks have no linear layers")
    native, config._attn_implementation = config._attn_implementation, CHUNKED_ATTENTION
    if not try_check(lambda: is_close(model(input_ids=ids, use_cache=False).logits, expected)):
        config._attn_implementation = native
    supports_bfloat16 = try_check(lambda: bool(run_blockwise(torch.bfloat16)[0].isfinite().all()))
    return ModelTrace(dataflow, matrices, config._attn_implementation, supports_bfloat16)


def _trace_dataflow(source: PretrainedModelReader, model: Any) -> BlockDataflow:
    ids, other_ids = (create_random_ids(source, _TRACE_SHAPE, seed) for seed in (1, 2))
    # Some models derive masks or positions from these tokens.
    for index, name in enumerate(("pad_token_id", "bos_token_id", "eos_token_id")):
        token_id = getattr(source.config, name, None)
        if isinstance(token_id, int) and 0 <= token_id < source.shapes[source.embedding][0]:
            other_ids[0, 1 + 2 * index] = token_id
    arguments: dict[str, FlatTree] = {}
    outputs: dict[str, FlatTree] = {}

    def record_arguments(block: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if block in arguments:
            raise TracingError(f"it runs {block} more than once")
        arguments[block] = FlatTree.from_nested((args, kwargs))

    def record_outputs(block: str, _: nn.Module, __: Any, kwargs: Any, returned: Any) -> None:
        outputs[block] = FlatTree.from_outputs(returned, kwargs)

    with ExitStack() as hooks:
        for block in source.blocks:
            module = model.get_submodule(block)
            pre_hook, hook = partial(record_arguments, block), partial(record_outputs, block)
            hooks.enter_context(module.register_forward_pre_hook(pre_hook, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        model(input_ids=ids, use_cache=False)
    stubbed = (capture_block_arguments(model, outputs, tokens) for tokens in (ids, other_ids))
    calls = {block: (arguments[block], outputs[block]) for block in outputs}
    return infer_dataflow(calls, ids.shape, *stubbed)


def _run_blockwise(split: SplitForward, blocks: list[str], ids: Tensor) -> tuple[Tensor, set[str]]:
    """Return the logits, and the names of the layers whose outputs receive a gradient."""
    state, reached = split.embed_tokens(ids), set[str]()
    for block in blocks:
        layers = dict(_iterate_layers(split.model.get_submodule(block), block))
        with torch.enable_grad(), record_calls(layers) as calls:
            output = split.run_block(block, state := state.detach().requires_grad_())
        results = {n: r for n, (_, r) in calls.items() if getattr(r, "requires_grad", False)}
        *gradients, _ = torch.autograd.grad(
            output, [*results.values(), state], torch.ones_like(output), allow_unused=True
        )
        reached |= {n for n, g in zip(results, gradients, strict=True) if g is not None}
        state = output
    with torch.enable_grad():
        logits = split.compute_logits(state := state.detach().requires_grad_())
    torch.autograd.grad(logits, state, torch.ones_like(logits))
    return logits.detach(), reached


def _iterate_layers(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, Experts) or getattr(getattr(module, "weight", None), "ndim", 0) == 2:
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _iterate_layers(child, f"{path}.{name}")


def list_quantizable(source: PretrainedModelReader) -> set[str]:
    """Tracing refuses a causal language model that would be computed incorrectly by block."""
    matrices = trace_model(source).matrices if source.task.is_generation else source.matrices
    return {*matrices, *source.tables}
