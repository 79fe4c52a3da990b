"""Stored tensors are returned unchanged, from RAM or disk, and heap fragmentation is bounded."""

import gc
import weakref

import pytest
import torch

from menobit.infra.offload import HEAP_SLACK_BYTES, OffloadStore


@pytest.mark.parametrize("budget_bytes", [0, 100, 1e9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.bool])
def test_cache_returns_equal_contiguous_tensors(tmp_path, budget_bytes, dtype):
    values = (torch.rand(6, 5) * 9 - 1).clamp(min=0).to(dtype)
    tensors = [values, values.T, values[2:4], values[0, 0], values[:0]]
    for actual, expected in zip(
        OffloadStore(tmp_path, budget_bytes).create_cache(tensors), tensors, strict=True
    ):
        assert actual.is_contiguous()
        assert torch.equal(actual, expected)


def test_only_tensors_over_budget_are_on_disk_until_released(tmp_path):
    store = OffloadStore(tmp_path, budget_bytes=900)
    cache = store.create_cache(torch.zeros(100) for _ in range(5))
    assert (store.resident_bytes, len([*tmp_path.iterdir()])) == (800, 3)
    for index in range(5):
        cache[index] = cache[index] + 1
        cache[index].add_(index)
    assert [int(tensor[0]) for tensor in cache] == [1, 2, 3, 4, 5]
    assert cache.nbytes == 2000
    assert (store.resident_bytes, len([*tmp_path.iterdir()])) == (800, 3)
    del cache
    assert (store.resident_bytes, [*tmp_path.iterdir()]) == (0, [])


def test_release_memory_collects_garbage_only_when_rss_is_high(monkeypatch):
    rss = [0]
    monkeypatch.setattr("menobit.infra.offload.get_process_rss", lambda: rss[0])
    store = OffloadStore(budget_bytes=0)
    store.release_memory()
    cycle = [torch.ones(3)]
    cycle.append(cycle)
    tensor = weakref.ref(cycle[0])
    gc.disable()
    try:
        del cycle
        store.release_memory()
        assert tensor() is not None
        rss[0] = 2 * HEAP_SLACK_BYTES
        store.release_memory()
        assert tensor() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("budget_bytes", "should_trim"), [(4e9, True), (40e9, False)])
def test_free_heap_is_tolerated_only_within_budget(monkeypatch, budget_bytes, should_trim):
    rss, trim_calls = [1e9], []
    monkeypatch.setattr("menobit.infra.offload.get_process_rss", lambda: rss[0])
    monkeypatch.setattr("menobit.infra.offload.trim_heap", lambda: trim_calls.append(1))
    store = OffloadStore(budget_bytes=budget_bytes)
    store.peak_resident_bytes = store.resident_bytes = 4e9
    rss[0] += store.resident_bytes + 1.5e9  # in the middle of a block, with its Hessians in use
    store.release_memory()
    trim_calls.clear()
    store.resident_bytes = 1e9  # everything that the block used is now free heap
    store.release_memory()
    assert bool(trim_calls) == should_trim


@pytest.mark.parametrize("budget_bytes", [0, 400e6])
def test_free_heap_is_bounded_while_cache_fills(tmp_path, monkeypatch, budget_bytes):
    store, free_sizes, peak_rss = OffloadStore(), [], 0
    monkeypatch.setattr(
        "menobit.infra.offload.get_process_rss", lambda: store.resident_bytes + sum(free_sizes)
    )
    monkeypatch.setattr("menobit.infra.offload.trim_heap", free_sizes.clear)
    store, tensor = OffloadStore(tmp_path, budget_bytes), torch.zeros(1_000_000)
    cache = store.create_cache()
    for _ in range(100):
        free_sizes.append(tensor.nbytes)
        cache.append(tensor)
        peak_rss = max(peak_rss, store.resident_bytes + sum(free_sizes))
    assert peak_rss < budget_bytes + 1.5 * HEAP_SLACK_BYTES


def test_memory_in_use_while_cache_filled_is_released_afterwards(tmp_path, monkeypatch):
    live_sizes, free_sizes = [], []
    monkeypatch.setattr(
        "menobit.infra.offload.get_process_rss", lambda: sum(live_sizes + free_sizes)
    )
    monkeypatch.setattr("menobit.infra.offload.trim_heap", free_sizes.clear)
    store = OffloadStore(tmp_path, budget_bytes=0)
    live_sizes.append(3 * HEAP_SLACK_BYTES)
    store.create_cache([torch.zeros(10_000_000)])
    free_sizes.append(live_sizes.pop())
    store.release_memory()
    assert not free_sizes
