"""The dask array reduction that runs every pass over the samples.

Results merge in adjacent pairs, level by level, so the summation order depends only on the chunk
count. Each task evaluates an aligned subtree, of a power of two of chunks. The workers and their
threads determine that size, which changes no result.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from dask.core import get_dependencies
from dask.task_spec import Alias, DataNode, Task
from dask.typing import Key
from dask.utils import key_split

from urbanchunks.engine.runtime import scheduling
from urbanchunks.engine.runtime.placement import Placement
from urbanchunks.engine.runtime.tasks import create_graph_key

if TYPE_CHECKING:
    import dask.array as da

_TASKS_PER_THREAD = 3  # so that the threads finish together
# Few threads would otherwise get long tasks, which report progress rarely and are costly to rerun.
_PROGRESS_STEP_COUNT = 24
_TASK_BYTES_RANGE = (8 << 20, 256 << 20)
_DEFAULT_FAN_IN = 8
# With this many features, partial results may be large, so they merge in pairs and few are pending.
_MIN_PAIRWISE_MERGE_FEATURES = 512


def get_fan_in(n_features: int) -> int:
    """Return how many partial results one task merges, for samples with `n_features` features."""
    return 2 if n_features >= _MIN_PAIRWISE_MERGE_FEATURES else _DEFAULT_FAN_IN


def count_pending_results(n_chunks: int, fan_in: int) -> int:
    """Return the maximum number of partial results that await merging during a pass."""
    return min(n_chunks, (fan_in - 1) * math.ceil(math.log(max(n_chunks, 1), fan_in)) + 1)


def count_task_results(n_chunks: int, chunk_bytes: int) -> int:
    """Return the maximum number of partial results that await merging within one task."""
    return count_pending_results(_get_max_task_chunks(n_chunks, chunk_bytes, 1), 2)


def reduce_chunks[T](
    name: str,
    chunk_ids: Sequence[int],
    chunk_function: Callable[[int], T],
    merge: Callable[[T, T], T],
    *,
    chunk_bytes: int,
    is_in_memory: bool = False,
    is_lightweight: bool = False,
    fan_in: int = _DEFAULT_FAN_IN,
) -> T:
    """Merge `chunk_function(chunk_id)` over the non-empty `chunk_ids`, in a deterministic order.

    `chunk_function` is sent to each worker once, and reads its own chunk. With `is_in_memory`, it
    runs in this process. With `is_lightweight`, each thread gets one task, for passes so fast that
    the overhead of more would dominate: 0.25 ms each on threads, and 3 ms under distributed.
    """
    if is_in_memory and len(chunk_ids) == 1:
        return chunk_function(chunk_ids[0])
    scheduler = scheduling.get_local_scheduler() if is_in_memory else scheduling.get_scheduler()
    placement = Placement(len(chunk_ids), scheduler.get_thread_counts())
    max_chunks = (
        math.ceil(len(chunk_ids) / placement.thread_count)
        if is_lightweight
        else _get_max_task_chunks(len(chunk_ids), chunk_bytes, placement.thread_count)
    )

    batch_size = 1 << (max_chunks.bit_length() - 1)
    starts = range(0, len(chunk_ids), batch_size)

    key = create_graph_key(name)
    shared_node = DataNode(f"share-{key}", partial(_reduce_subtree, chunk_function, merge))
    graph: dict[Key, object] = {shared_node.key: shared_node}
    start_by_key: dict[Key, int] = {(key, i, 0): start for i, start in enumerate(starts)}
    for leaf_key, start in start_by_key.items():
        batch = chunk_ids[start : start + batch_size]
        graph[leaf_key] = Task(leaf_key, operator.call, shared_node.ref(), batch)
    with placement.annotate_tasks(start_by_key):
        return _compute_reduction(scheduler, graph, key, len(starts), merge, fan_in)


def reduce_blocks[T](
    name: str,
    arrays: Sequence[da.Array],
    chunk_function: Callable[..., T],
    merge: Callable[[T, T], T],
) -> T:
    """Merge `chunk_function(chunk_id, *blocks)` over the block rows of 2-D `arrays`, in order."""
    import dask.array as da
    from dask.delayed import delayed

    key = create_graph_key(name)
    shared_node = delayed(chunk_function, name=f"share-{key}", traverse=False)
    partials = da.map_blocks(
        _call_with_blocks, shared_node, *arrays, chunks=(1, 1), meta=np.empty((0, 0)), name=key
    )
    leaves = partials.to_delayed()[:, 0]
    graph = dict(leaves[0].dask)
    scheduler = scheduling.get_scheduler()
    placement = Placement(len(leaves), scheduler.get_thread_counts())
    with placement.annotate_tasks(_find_source_tasks(graph, [leaf.key for leaf in leaves])):
        fan_in = get_fan_in(arrays[0].shape[1])
        return _compute_reduction(scheduler, graph, key, len(leaves), merge, fan_in)


def _compute_reduction[T](
    scheduler: scheduling.Scheduler,
    graph: Mapping[Key, object],
    name: str,
    block_count: int,
    merge: Callable[[T, T], T],
    fan_in: int,
) -> T:
    """Merge the results of the tasks `(name, i, 0)` in `graph`, as the blocks of a dask array."""
    root_key: Key = (name, 0, 0)
    if block_count > 1:  # otherwise, importing dask.array could take longer than the pass
        import dask.array as da

        meta = np.empty((0, 0), object)
        total = da.reduction(
            da.Array(graph, name, ((1,) * block_count, (1,)), meta=meta),
            _return_unchanged,
            _MergeFunction(merge),
            axis=0,
            keepdims=True,
            concatenate=False,
            split_every=fan_in,
            name=f"merge-{key_split(name)}",
            dtype=object,
            meta=meta,
        )
        # The blocks are already reduced, so aliases replace the tasks that would reduce each.
        (layer,) = total.dask.dependents[name]
        aliases = {(layer, i, 0): Alias((layer, i, 0), (name, i, 0)) for i in range(block_count)}
        graph, root_key = dict(total.dask) | aliases, (total.name, 0, 0)
    (result,) = scheduler.compute_graph(graph, [root_key])
    return result


def _get_max_task_chunks(chunk_count: int, chunk_bytes: int, thread_count: int) -> int:
    task_bytes = np.clip(chunk_count * chunk_bytes // _PROGRESS_STEP_COUNT, *_TASK_BYTES_RANGE)
    balanced_count = math.ceil(chunk_count / (_TASKS_PER_THREAD * thread_count))
    return max(1, min(balanced_count, int(task_bytes) // max(chunk_bytes, 1)))


def _reduce_subtree[I, T](
    compute: Callable[[I], T], merge: Callable[[T, T], T], items: Sequence[I]
) -> T:
    if len(items) == 1:
        return compute(items[0])
    middle = 1 << ((len(items) - 1).bit_length() - 1)
    left = _reduce_subtree(compute, merge, items[:middle])
    return merge(left, _reduce_subtree(compute, merge, items[middle:]))


def _call_with_blocks[T](
    chunk_function: Callable[..., T], *blocks: object, block_id: tuple[int, int]
) -> T:
    return chunk_function(block_id[0], *blocks)


def _find_source_tasks(graph: Mapping[Key, object], keys: Sequence[Key]) -> dict[Key, int]:
    """Return the index in `keys` of each task that depends only on nodes that they all share.

    Those tasks read their own blocks. dask sends any other to the worker that holds its block.
    """
    dependencies = [get_dependencies(graph, key) for key in keys]
    shared_keys = set.intersection(*dependencies) if len(keys) > 1 else set()
    return {key: index for index, key in enumerate(keys) if dependencies[index] == shared_keys}


def _return_unchanged[T](partial_result: T, **_: object) -> T:
    return partial_result


class _MergeFunction[T]:
    """Merges the results of adjacent tasks. Its token saves dask from hashing `merge`."""

    def __init__(self, merge: Callable[[T, T], T]) -> None:
        self.merge, self.token = merge, create_graph_key("merge")

    def __dask_tokenize__(self) -> str:
        return self.token

    def __call__(self, partials: list[T] | T, **_: object) -> T:
        if not isinstance(partials, list):
            return partials
        return _reduce_subtree(_return_unchanged, self.merge, partials)
