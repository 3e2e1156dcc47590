"""The scheduler of a local job: plain threads, then the dashboard's cluster once it has started.

dask.distributed takes most of a second to start, which is longer than many jobs. Tasks that have
not started by then run on the cluster, so that the dashboard shows them.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from dask.local import get_async
from dask.task_spec import DataNode
from dask.utils import key_split

from urbanchunks.engine.runtime.progress import Progress
from urbanchunks.engine.runtime.scheduling import Graph, GraphKeys
from urbanchunks.engine.runtime.tasks import Task

if TYPE_CHECKING:
    from urbanchunks.engine.runtime.cluster_scheduler import ClusterScheduler


class _GraphTracker:
    """Reports a graph's progress, and holds the key of the task that is about to start."""

    def __init__(self, progress: Progress) -> None:
        self.latest_key: object = None
        # dask's tuple of (start, start_state, pretask, posttask, finish).
        self.callbacks = (self._count_tasks, None, self._record_start, self._report_end, None)
        self._progress = progress
        self._completed_count = self._task_count = 0

    def _count_tasks(self, nodes: Mapping[object, object]) -> None:
        self._task_count = sum(not isinstance(node, DataNode) for node in nodes.values())

    def _record_start(self, key: object, *_: object) -> None:
        self.latest_key = key

    def _report_end(self, *_: object) -> None:
        self._completed_count += 1
        self._progress.update(self._completed_count, self._task_count)


@dataclass(frozen=True)
class ThreadScheduler:
    """Computes on `pool`. It neither calls nor changes dask's global callbacks.

    `poll_dashboard` starts the dashboard if it is due, and returns its scheduler once it runs.
    """

    pool: ThreadPoolExecutor
    thread_count: int
    progress: Progress
    poll_dashboard: Callable[[], ClusterScheduler | None]

    def get_thread_counts(self) -> dict[str, int]:
        """Return the thread count of the only worker, which is this process."""
        return {"local": self.thread_count}

    def compute_graph(self, graph: Graph, keys: GraphKeys, **_: object) -> object:
        """Compute `keys`, on the dashboard's cluster if it is running."""
        if cluster_scheduler := self.poll_dashboard():
            return cluster_scheduler.compute_graph(graph, keys)
        tracker = _GraphTracker(self.progress)

        def submit_task[T](function: Callable[..., T], *arguments: object) -> Future[T]:
            if cluster_scheduler := self.poll_dashboard():
                task = partial(function, *arguments)
                return cluster_scheduler.submit_local_task(key_split(tracker.latest_key), task)
            return self.pool.submit(function, *arguments)

        self.progress.update(0, 0)
        return get_async(submit_task, self.thread_count, graph, keys, callbacks=[tracker.callbacks])

    def compute_local_graph(self, graph: Graph, keys: GraphKeys, **_: object) -> object:
        """Compute `keys` on threads, so that the data never passes through a cluster."""
        polling = (None, None, None, lambda *_: self.poll_dashboard(), None)
        return get_async(self.pool.submit, self.thread_count, graph, keys, callbacks=[polling])

    def run_tasks[T](self, name: str, tasks: Sequence[Task[T]]) -> list[T]:
        """Return the results of `tasks` in order."""
        if cluster_scheduler := self.poll_dashboard():
            return cluster_scheduler.run_tasks(name, tasks)
        self.progress.update(0, len(tasks))
        futures: list[Future[T]] = []
        try:
            futures.extend(map(self.pool.submit, tasks))
            cluster_scheduler = self._wait_for_tasks_or_dashboard(futures)
        finally:
            cancelled_indices = [index for index, future in enumerate(futures) if future.cancel()]
        results: dict[int, T] = {}
        if cluster_scheduler:
            # The cluster's worker shares `pool`, so it reuses each thread once its task ends.
            started_futures = [future for future in futures if not future.cancelled()]
            remaining_tasks = [tasks[index] for index in cancelled_indices]
            remaining_results = cluster_scheduler.run_tasks(name, remaining_tasks, started_futures)
            results = dict(zip(cancelled_indices, remaining_results, strict=True))
        return [
            results[index] if future.cancelled() else future.result()
            for index, future in enumerate(futures)
        ]

    def _wait_for_tasks_or_dashboard[T](self, futures: list[Future[T]]) -> ClusterScheduler | None:
        for completed_count, future in enumerate(as_completed(futures), 1):
            future.result()
            self.progress.update(completed_count, len(futures))
            if completed_count < len(futures) and (cluster_scheduler := self.poll_dashboard()):
                return cluster_scheduler
        return None
