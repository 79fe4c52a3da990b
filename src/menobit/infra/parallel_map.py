"""A lazy `map` on a bounded thread pool, for file access and NumPy, which release the GIL."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context

import torch

_is_in_pool = ContextVar("is_in_pool", default=False)


def parallel_map[T, R](
    function: Callable[[T], R], items: Sequence[T], max_threads: float = math.inf
) -> Iterator[R]:
    """Yield the results in order, from at most `max_threads` and `torch.get_num_threads()` threads.

    With n threads, 2n − 1 items are computed ahead of the consumer, so `max_threads=1` is a
    look-ahead of one item, and 0 is a plain `map`. Each thread has the caller's context variables
    and gradient mode. Inside a pool of several threads it is a plain `map` too.
    """
    thread_count = int(min(torch.get_num_threads(), len(items), max_threads))
    is_look_ahead = max_threads == 1 < len(items)
    if _is_in_pool.get() or not (thread_count > 1 or is_look_ahead):
        yield from map(function, items)
        return
    context, is_grad_enabled = copy_context(), torch.is_grad_enabled()
    context.run(_is_in_pool.set, thread_count > 1)

    def run_task(item: T) -> R:
        with torch.set_grad_enabled(is_grad_enabled):
            return context.copy().run(function, item)

    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(run_task, items, buffersize=2 * thread_count - 1)


def parallel_for_each[T](
    function: Callable[[T], None], items: Sequence[T], max_threads: float = math.inf
) -> None:
    """Call `function` on every item, on the threads of `parallel_map`."""
    for _ in parallel_map(function, items, max_threads):
        pass
