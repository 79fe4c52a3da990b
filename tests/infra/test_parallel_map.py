"""`parallel_map`: order, concurrency, bounded look-ahead and errors."""

import threading

import pytest
import torch

from menobit.infra.parallel_map import parallel_for_each, parallel_map
from menobit.infra.precision import get_matmul_dtype, use_matmul_dtype

pytestmark = pytest.mark.usefixtures("three_threads")
TIMEOUT = 60


def test_items_run_concurrently_on_torch_thread_count_and_keep_their_order():
    barrier = threading.Barrier(3, timeout=TIMEOUT)

    def get_thread(item):
        barrier.wait()
        return item, threading.get_ident()

    items, threads = zip(*parallel_map(get_thread, range(12)), strict=True)
    assert items == tuple(range(12)) and len(set(threads)) == 3


def test_nested_call_starts_no_further_threads():
    def list_threads(_):
        return {threading.get_ident(), *parallel_map(lambda _: threading.get_ident(), range(4))}

    assert [*map(len, parallel_map(list_threads, range(4)))] == [1] * 4


@pytest.mark.parametrize("torch_threads", [1, 3])
def test_one_thread_computes_exactly_one_item_ahead(torch_threads):
    torch.set_num_threads(torch_threads)
    started = [threading.Event() for _ in range(5)]
    results = parallel_map(threading.Event.set, started, max_threads=1)
    next(results)
    assert started[1].wait(TIMEOUT)
    results.close()
    assert not any(event.is_set() for event in started[2:])


@pytest.mark.parametrize(("torch_threads", "max_threads"), [(1, 3), (3, 0)])
def test_caller_thread_is_used_without_spare_threads(torch_threads, max_threads):
    torch.set_num_threads(torch_threads)
    threads = parallel_map(lambda _: threading.get_ident(), range(4), max_threads)
    assert set(threads) == {threading.get_ident()}


def test_threads_have_the_context_and_gradient_mode_of_the_caller():
    def get_modes(_):
        return torch.is_grad_enabled(), get_matmul_dtype(torch.device("cpu"))

    with torch.no_grad(), use_matmul_dtype(torch.float64):
        assert set(parallel_map(get_modes, range(6))) == {(False, torch.float64)}


def test_error_propagates_and_cancels_the_remaining_items():
    divisors = []
    with pytest.raises(ZeroDivisionError):
        parallel_for_each(lambda item: divisors.append(item) or 1 / item, range(100))
    assert max(divisors) <= 5
