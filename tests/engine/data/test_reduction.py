"""The merge tree and the placement of a pass, for any workers."""

import operator
from collections import Counter
from itertools import batched

import dask
import dask.array as da
import pytest
from hypothesis import given
from hypothesis import strategies as st

from urbanchunks.engine.data import reduction
from urbanchunks.engine.runtime import scheduling


def build_pair(left, right):
    return left, right


def build_expected_tree(items):
    while len(items) > 1:
        items = [pair if len(pair) == 2 else pair[0] for pair in batched(items, 2, strict=False)]
    return items[0]


def use_workers(thread_counts, compute_graph=dask.get):
    workers = {f"tcp://127.0.0.1:{port}": count for port, count in enumerate(thread_counts)}
    scheduler = scheduling.Scheduler(compute_graph, lambda: workers)
    return scheduling.use_schedulers(scheduler, scheduler)


@given(
    chunk_count=st.integers(1, 150),
    thread_counts=st.lists(st.integers(1, 8), max_size=7),
    chunk_bytes=st.sampled_from([0, 1 << 20, 50 << 20, 1 << 30]),
    fan_in=st.sampled_from([2, 8]),
    is_lightweight=st.booleans(),
)
def test_reduce_chunks_merges_in_one_tree_for_any_workers(chunk_count, thread_counts, **options):
    chunk_ids = range(5, 5 + 2 * chunk_count, 2)
    with use_workers(thread_counts):
        tree = reduction.reduce_chunks("pair", chunk_ids, int, build_pair, **options)
    assert tree == build_expected_tree(chunk_ids)


@pytest.mark.parametrize("block_count", [1, 2, 19])
def test_reduce_blocks_merges_in_same_tree_as_reduce_chunks(block_count):
    array = da.arange(block_count, chunks=1)[:, None]
    with use_workers([2, 2]):
        tree = reduction.reduce_blocks("pair", [array], lambda _, block: block.item(), build_pair)
    assert tree == build_expected_tree(range(block_count))


@pytest.mark.parametrize("is_lightweight", [False, True])
def test_reduce_chunks_gives_each_thread_a_task(is_lightweight):
    task_counts = Counter()

    def count_and_compute(graph, keys):
        get_workers = dask.get_annotations()["workers"]
        task_counts.update(address for key in graph for address in get_workers(key))
        return dask.get(graph, keys)

    with use_workers([2, 4, 8], count_and_compute):
        reduction.reduce_chunks(
            "sum", range(140), int, operator.add, chunk_bytes=1, is_lightweight=is_lightweight
        )
    counts = [task_counts[address] for address in sorted(task_counts)]
    assert all(count >= threads for count, threads in zip(counts, [2, 4, 8], strict=True))
    assert sum(counts) < 14 * (2 if is_lightweight else 6)
