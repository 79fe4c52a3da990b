import threading

import pytest

from menobit.kernels.threads import run_parallel


def test_run_parallel_visits_each_index_once_on_torch_threads(three_threads):
    visits = []
    run_parallel(
        lambda begin, end: visits.extend(
            (index, threading.get_ident()) for index in range(begin, end)
        ),
        10,
    )
    assert sorted(index for index, _ in visits) == list(range(10))
    assert len({thread for _, thread in visits}) == 3


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_run_parallel_propagates_worker_exception(three_threads, error):
    def kernel(begin, end):
        if end == 10:
            raise error

    with pytest.raises(error):
        run_parallel(kernel, 10)
