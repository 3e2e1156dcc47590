"""The assignment of a pass's chunks to workers.

Each worker gets consecutive chunks, in proportion to its threads. So every pass over the same data
returns a chunk to the worker that has it cached, and neighbouring chunks mostly share a worker.
Without it, dask would keep a pass on the worker that holds the node that its tasks share.
"""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate

import dask
from dask.typing import Key


class Placement:
    """Divides the indices of `chunk_count` chunks among the workers in `thread_counts`."""

    def __init__(self, chunk_count: int, thread_counts: Mapping[str, int]) -> None:
        thread_counts = thread_counts or {"pending": 1}  # the scheduler then waits for a worker
        self.thread_count = sum(thread_counts.values())
        self._addresses = sorted(thread_counts)
        self._stop_indices = [
            chunk_count * cumulative_count // self.thread_count
            for cumulative_count in accumulate(thread_counts[name] for name in self._addresses)
        ]

    def get_worker(self, chunk_index: int) -> str:
        """Return the address of the worker that `chunk_index` is assigned to."""
        return self._addresses[bisect_right(self._stop_indices, chunk_index)]

    def annotate_tasks(self, chunk_indices: Mapping[Key, int]) -> AbstractContextManager[None]:
        """Return a context in which each task key prefers the worker of its chunk index.

        Another worker runs the task if that one is lost, paused or far behind.
        """
        if len(self._addresses) == 1:
            return nullcontext()
        workers = {key: [self.get_worker(index)] for key, index in chunk_indices.items()}
        return dask.annotate(workers=partial(_get_task_workers, workers), allow_other_workers=True)


def _get_task_workers(workers: Mapping[Key, list[str]], key: Key) -> list[str]:
    return workers.get(key, [])
