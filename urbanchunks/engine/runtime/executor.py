"""The resources of one run: the memory budget, scheduler, monitor and progress display."""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from dask.system import CPU_COUNT

from urbanchunks.engine.kernels.compilation import compilation
from urbanchunks.engine.runtime import progress, scheduling
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.runtime.monitor import Monitor
from urbanchunks.engine.runtime.precompilation import (
    PROCESS_BYTES,
    KernelVariant,
    precompile_in_background,
)
from urbanchunks.engine.runtime.resource_usage import JobUsage
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.runtime.scheduling import Scheduler
from urbanchunks.engine.runtime.tasks import Task, create_graph_key
from urbanchunks.engine.runtime.threaded import ThreadScheduler
from urbanchunks.engine.storage.chunk_cache import use_chunk_cache
from urbanchunks.engine.storage.read_counter import ReadCounter, count_reads
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_size
from urbanchunks.notes import NoteCollector, collect_notes, logger

if TYPE_CHECKING:
    import distributed
    from dask.delayed import Delayed

    from urbanchunks.engine.runtime.cluster_scheduler import ClusterScheduler
    from urbanchunks.engine.runtime.worker_sessions import WorkerSessions

# The automatic dashboard starts after this delay, so its startup adds at most 10% to the run time.
DASHBOARD_DELAY_S = 10.0
_MAX_EXTRA_DRIVER_BYTES = 96 << 20
_DEFAULT_DASHBOARD_ADDRESS = "127.0.0.1:8787"


class Executor:
    """Monitors a run. Within `start_scheduler`, dask computes within the limits of `resources`."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.memory_budget_bytes = resources.compute_budget_bytes()
        self.note_collector = NoteCollector(resources.option_syntax)
        self._exit_stack = ExitStack()
        self.thread_count = 0
        self.extra_driver_bytes = 0  # beyond the estimate, for larger batches in the driver
        self.dashboard_url: str | None = None
        self._read_counter = ReadCounter([])
        self._worker_sessions: WorkerSessions | None = None
        self.progress = progress.Progress(str)

    def __enter__(self) -> Executor:
        self._exit_stack.enter_context(collect_notes(self.note_collector))
        self.monitor = Monitor()
        self._compile_start_s = compilation.seconds
        if self.resources.progress:
            self.progress = (progress.ProgressBar if sys.stderr.isatty() else progress.ProgressLog)(
                lambda: (
                    f"memory {format_size(self.monitor.memory_bytes)} "
                    f"of {format_size(self.memory_budget_bytes)}"
                )
            )
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.close()
        self.monitor.stop()
        self._exit_stack.close()

    @property
    def notes(self) -> list[str]:
        """The notes that have been logged so far."""
        return self.note_collector.texts

    @property
    def is_remote(self) -> bool:
        """Whether the tasks run on the user's cluster. It is valid within `start_scheduler`."""
        return not self.thread_count

    def start_stage(self, name: str) -> None:
        """Set the current stage's `name` in the monitor and the progress display."""
        self.monitor.stage = name
        self.progress.start_stage(name)

    def measure_job_usage(self) -> JobUsage:
        """Return the job's limits, and the time, CPU and memory that it has used so far."""
        return {
            "memory_budget_bytes": self.memory_budget_bytes,
            "threads": self.thread_count,
            "dashboard": self.dashboard_url,
            **self.monitor.measure_usage(),
        }

    def measure_bytes_read(self) -> int:
        """Return the bytes of array data that all processes have read from the job's `locations`.

        Call it within `start_scheduler`.
        """
        sessions = self._worker_sessions
        return self._read_counter.byte_count + (sessions.measure_bytes_read() if sessions else 0)

    @contextmanager
    def start_scheduler(
        self,
        memory_estimate: MemoryEstimate,
        locations: Sequence[str],
        kernels: Iterable[KernelVariant] = (),
    ) -> Iterator[None]:
        """Start or join a scheduler for a job of `memory_estimate`, whose tasks use `locations`.

        `kernels` are compiled in the background, if there are idle cores and memory to spare.
        """
        resources = self.resources
        client = scheduling.get_active_client()
        is_remote = bool(resources.scheduler or client)
        self.thread_count = memory_estimate.plan_thread_count(
            self.memory_budget_bytes, 0 if is_remote else resources.workers or CPU_COUNT
        )
        logger.debug(
            "Planned %d thread(s), within %s.",
            self.thread_count,
            format_size(memory_estimate.compute_peak_bytes(self.thread_count)),
        )
        unused_bytes = self.memory_budget_bytes - memory_estimate.compute_peak_bytes(
            self.thread_count
        )
        self.extra_driver_bytes = min(unused_bytes // 4, _MAX_EXTRA_DRIVER_BYTES)
        unused_bytes -= self.extra_driver_bytes
        process_count = min(min(self.thread_count, CPU_COUNT) - 1, unused_bytes // PROCESS_BYTES)
        with ExitStack() as stack:
            stack.enter_context(
                use_chunk_cache(unused_bytes - max(process_count, 0) * PROCESS_BYTES)
            )
            self._read_counter = stack.enter_context(count_reads(locations))
            stack.enter_context(compilation.register_listener(self.progress.set_compiling))
            stack.enter_context(
                precompile_in_background(iter(kernels), process_count, self.monitor)
            )
            # Exiting the pool waits for running tasks, so that none writes after a failure.
            pool_size = self.thread_count or CPU_COUNT
            pool = stack.enter_context(ThreadPoolExecutor(pool_size))
            poll_dashboard = (lambda: None) if is_remote else self._defer_dashboard(stack, pool)
            thread_scheduler = ThreadScheduler(pool, pool_size, self.progress, poll_dashboard)
            self._scheduler: ThreadScheduler | ClusterScheduler = (
                self._join_cluster(stack, client, memory_estimate, locations)
                if is_remote
                else thread_scheduler
            )
            stack.enter_context(
                scheduling.use_schedulers(
                    Scheduler(self._scheduler.compute_graph, self._scheduler.get_thread_counts),
                    Scheduler(
                        thread_scheduler.compute_local_graph, thread_scheduler.get_thread_counts
                    ),
                )
            )
            yield

    def run_tasks[T](self, name: str, tasks: Sequence[Task[T]]) -> list[T]:
        """Return the results of independent `tasks` in order. The dashboard shows `name`."""
        # Pickling reduces the memory that queued tasks use on the scheduler and the worker.
        pickled_tasks = [partial(_run_pickled_task, pickle.dumps(task)) for task in tasks]
        return self._scheduler.run_tasks(name, pickled_tasks) if tasks else []

    def map_partitions[T](
        self, name: str, function: Callable[[int, object], T], partitions: Sequence[Delayed]
    ) -> list[T]:
        """Return `function(index, data)` for each of the `partitions` of a user's dask collection.

        A local job computes them on threads, because they may hold open files or large arrays.
        """
        key = create_graph_key(name)
        tasks = {
            (key, index): (partial(function, index), partition.key)
            for index, partition in enumerate(partitions)
        }
        scheduler = (
            scheduling.get_scheduler() if self.is_remote else scheduling.get_local_scheduler()
        )
        return list(scheduler.compute_graph({**partitions[0].dask, **tasks}, list(tasks)))

    def _join_cluster(
        self,
        stack: ExitStack,
        client: distributed.Client | None,
        memory_estimate: MemoryEstimate,
        locations: Sequence[str],
    ) -> ClusterScheduler:
        """Return the scheduler of the user's cluster, after validating its nodes."""
        from urbanchunks.engine.runtime.cluster_connection import connect_to_scheduler, get_workers
        from urbanchunks.engine.runtime.cluster_validation import validate_cluster
        from urbanchunks.engine.runtime.worker_sessions import WorkerSessions

        timeout_s = self.resources.wait
        if self.resources.scheduler or client is None:
            connection = connect_to_scheduler(str(self.resources.scheduler), timeout_s)
            client = stack.enter_context(connection)
        validate_cluster(client, timeout_s, memory_estimate, locations)
        self.monitor.get_workers = partial(get_workers, client)
        stack.callback(self.monitor.detach_workers)
        self._worker_sessions = WorkerSessions(client, memory_estimate.task_bytes, locations)
        stack.enter_context(self._worker_sessions.keep_open())
        return self._create_cluster_scheduler(stack, client)

    def _defer_dashboard(
        self, stack: ExitStack, pool: ThreadPoolExecutor
    ) -> Callable[[], ClusterScheduler | None]:
        """Return a function that starts the dashboard when it is due, and returns its scheduler."""
        if self.resources.dashboard == "off":
            return lambda: None
        start = cache(partial(self._start_dashboard, stack, pool))
        if self.resources.dashboard == "auto":
            return lambda: start() if self._measure_working_seconds() >= DASHBOARD_DELAY_S else None
        start()
        return start

    def _start_dashboard(
        self, stack: ExitStack, pool: ThreadPoolExecutor
    ) -> ClusterScheduler | None:
        from urbanchunks.engine.runtime.local_cluster import start_local_cluster

        is_automatic = self.resources.dashboard == "auto"
        address = _DEFAULT_DASHBOARD_ADDRESS if is_automatic else self.resources.dashboard
        try:
            client = stack.enter_context(start_local_cluster(self.thread_count, address, pool))
        except UserError as error:
            if not is_automatic:
                raise
            # The user did not request a dashboard, so the job continues without one.
            logger.info(error.message.render(self.resources.option_syntax))
            return None
        return self._create_cluster_scheduler(stack, client)

    def _measure_working_seconds(self) -> float:
        """Return the elapsed time excluding compilation, which a dashboard would only slow down."""
        return self.monitor.elapsed_s - (compilation.seconds - self._compile_start_s)

    def _create_cluster_scheduler(
        self, stack: ExitStack, client: distributed.Client
    ) -> ClusterScheduler:
        from urbanchunks.engine.runtime.cluster_scheduler import ClusterScheduler
        from urbanchunks.engine.runtime.job_status import describe_job, publish_status

        get_status = partial(describe_job, self.progress, self.monitor, self.memory_budget_bytes)
        stack.enter_context(publish_status(client, get_status))
        if self.resources.dashboard != "off":
            self.dashboard_url = client.dashboard_link
            logger.info("Dashboard: %s", self.dashboard_url)
        return ClusterScheduler(client, self.resources.wait, self.progress, self._worker_sessions)


def _run_pickled_task(task: bytes) -> Any:
    return pickle.loads(task)()
