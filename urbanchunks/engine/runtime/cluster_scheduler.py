"""Computing on a dask.distributed cluster, with progress and detection of lost nodes."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import uuid4

import distributed
from dask.core import flatten

from urbanchunks.engine.kernels.compilation import compilation
from urbanchunks.engine.runtime.cluster_connection import get_workers, wait_for_workers
from urbanchunks.engine.runtime.cluster_validation import COMPILING_METRIC, check_python_versions
from urbanchunks.engine.runtime.progress import Progress
from urbanchunks.engine.runtime.resource_usage import WorkerInfo
from urbanchunks.engine.runtime.scheduling import Graph, GraphKeys
from urbanchunks.engine.runtime.tasks import Task, compute_tasks, create_graph_key
from urbanchunks.engine.runtime.worker_sessions import WorkerSessions
from urbanchunks.errors import Interruption

_POLL_INTERVAL_S = 0.5

_local_tasks: dict[str, tuple[Task[Any], Future[Any]]] = {}  # submitted and not yet started


class ClusterScheduler:
    """Computes through `client`, and fails if the cluster has no workers for `timeout_s`.

    `sessions` is None for the dashboard's cluster, whose worker is this process.
    """

    def __init__(
        self,
        client: distributed.Client,
        timeout_s: float,
        progress: Progress,
        sessions: WorkerSessions | None,
    ) -> None:
        self._client = client
        self._timeout_s = timeout_s
        self._progress = progress
        self._sessions = sessions
        self._checked_addresses = set(get_workers(client))

    def get_thread_counts(self) -> dict[str, int]:
        """Return each worker's thread count, by address."""
        return {address: worker["nthreads"] for address, worker in self._poll_workers().items()}

    def submit_local_task[T](self, name: str, task: Task[T]) -> Future[T]:
        """Run `task` on the dashboard's cluster, without pickling it or its result."""
        task_id, future = uuid4().hex, Future[T]()
        _local_tasks[task_id] = task, future
        key = create_graph_key(name)
        distributed.fire_and_forget(self._client.submit(_run_local_task, task_id, key=key))
        return future

    def run_tasks[T](
        self, name: str, tasks: Sequence[Task[T]], started_futures: Sequence[Future[T]] = ()
    ) -> list[T]:
        """Return the results of `tasks` in order.

        `started_futures` are tasks of the same stage that started on threads. If one of them
        fails, its exception is raised without waiting for `tasks`.
        """
        get = partial(self.compute_graph, started_futures=started_futures)
        return compute_tasks(get, name, tasks)

    def compute_graph[T](
        self, graph: Graph, keys: GraphKeys, started_futures: Sequence[Future[T]] = (), **_: object
    ) -> object:
        """Compute `keys`. Raise `Interruption` if the workers or the scheduler are lost."""
        self._progress.update(0, 0)
        try:
            futures = self._client.get(graph, keys, sync=False)
            self._wait_for_futures(list(flatten([futures])), started_futures)
            return self._client.gather(futures)
        except distributed.KilledWorker as error:
            raise Interruption(
                "Workers keep dying during a task. Give them more memory."
            ) from error
        except (distributed.CancelledError, OSError, RuntimeError) as error:
            if self._client.status == "running" and not isinstance(
                error, distributed.CancelledError | distributed.comm.CommClosedError
            ):
                raise
            raise Interruption(
                "The scheduler was lost. Run the command again to resume."
            ) from error
        finally:
            self._progress.set_compiling(compilation.is_active)

    def _wait_for_futures[T](
        self, futures: list[distributed.Future], started_futures: Sequence[Future[T]]
    ) -> None:
        task_count = len(futures)
        poll_time = time.monotonic()
        for future in futures:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=_POLL_INTERVAL_S)
                if time.monotonic() - poll_time >= _POLL_INTERVAL_S:
                    self._poll_workers()
                    _raise_task_errors(futures, started_futures)
                    pending_count = self._client.run_on_scheduler(_count_pending_tasks)
                    task_count = max(task_count, pending_count)
                    poll_time = time.monotonic()
                    self._progress.update(task_count - pending_count, task_count)
                    wait_for_workers(self._client, self._timeout_s)
            _raise_task_errors([future], ())
        self._progress.update(task_count, task_count)

    def _poll_workers(self) -> dict[str, WorkerInfo]:
        """Return the workers, after preparing any new ones, and report compilation."""
        workers = get_workers(self._client)
        if workers.keys() - self._checked_addresses:
            check_python_versions(self._client)
            self._checked_addresses.update(workers)
            if self._sessions:
                self._sessions.renew_leases()
        if self._sessions:  # local kernels notify `progress` directly
            self._progress.set_compiling(
                any(worker["metrics"].get(COMPILING_METRIC) for worker in workers.values())
            )
        return workers


def _run_local_task(task_id: str) -> None:
    task, future = _local_tasks.pop(task_id)
    try:
        future.set_result(task())
    except BaseException as error:  # noqa: BLE001  (the future raises it again)
        future.set_exception(error)


def _count_pending_tasks(dask_scheduler: distributed.Scheduler) -> int:
    return sum(task.state not in ("memory", "released") for task in dask_scheduler.tasks.values())


def _raise_task_errors[T](
    futures: Sequence[distributed.Future], thread_futures: Sequence[Future[T]]
) -> None:
    for thread_future in thread_futures:
        if thread_future.done():
            thread_future.result()
    for future in futures:
        if future.status in ("error", "cancelled"):
            future.result()
