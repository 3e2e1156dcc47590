"""The job's stage, iteration, objective and memory, as a bar on the pages of dask's dashboard.

dask has no API for adding a panel. So a scheduler plugin appends the bar to the dashboard's pages
with a tornado transform, and serves the statuses that the clients log as events.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any, TypedDict, override
from uuid import uuid4

import distributed
from tornado import httputil, web

from urbanchunks.engine.runtime.monitor import Monitor
from urbanchunks.engine.runtime.periodic import call_periodically
from urbanchunks.engine.runtime.progress import Progress
from urbanchunks.formatting import format_size

_TOPIC = "urbanchunks-job"
_PUBLISH_INTERVAL_S = 0.5
_STATUS_TIMEOUT_S = 30.0  # then the client is assumed to have been killed
_PAGE_MARKER = b'class="navbar"'  # which the dashboard's single, embeddable plots do not have


class Gauge(TypedDict):
    """A labelled meter."""

    text: str
    fraction: float


class JobStatus(TypedDict):
    """The contents of one job's bar."""

    stage: str
    activity: str  # such as the iteration and the objective
    gauges: list[Gauge]


def describe_job(progress: Progress, monitor: Monitor, budget_bytes: int) -> JobStatus:
    """Return the status of a job whose client may use `budget_bytes`."""
    completed_count, task_count = progress.task_counts
    gauges = []
    if task_count:
        text = f"{completed_count:,} of {task_count:,} tasks"
        gauges.append(Gauge(text=text, fraction=completed_count / task_count))
    workers = monitor.get_workers().values() if monitor.get_workers else ()
    name = "client memory" if workers else "memory"
    gauges.append(_build_memory_gauge(name, monitor.memory_bytes, budget_bytes))
    if limit_bytes := sum(worker["memory_limit"] or 0 for worker in workers):
        used_bytes = sum(int(worker["metrics"]["memory"]) for worker in workers)
        gauges.append(_build_memory_gauge("worker memory", used_bytes, limit_bytes))
    return JobStatus(stage=progress.stage, activity=progress.activity, gauges=gauges)


def _build_memory_gauge(name: str, used_bytes: int, limit_bytes: int) -> Gauge:
    text = f"{name} {format_size(used_bytes)} of {format_size(limit_bytes)}"
    return Gauge(text=text, fraction=used_bytes / limit_bytes)


@contextmanager
def publish_status(
    client: distributed.Client, get_status: Callable[[], JobStatus]
) -> Iterator[None]:
    """Show `get_status()` on the dashboard of `client`, until the context exits."""
    job_id = uuid4().hex

    def log_status(status: JobStatus | None) -> None:
        with suppress(Exception):  # the next computation reports a lost scheduler
            if client.status == "running":
                client.log_event(_TOPIC, {"job_id": job_id, "status": status})

    client.register_plugin(_StatusPlugin())
    try:
        with call_periodically(lambda: log_status(get_status()), _PUBLISH_INTERVAL_S):
            yield
    finally:
        log_status(None)


class _StatusPlugin(distributed.SchedulerPlugin):
    """Holds each running job's latest status. A scheduler keeps the first one registered."""

    name = _TOPIC
    idempotent = True

    def __init__(self) -> None:
        self._statuses: dict[str, tuple[float, JobStatus]] = {}  # with the expiry time, by job ID

    @override
    async def start(self, scheduler: distributed.Scheduler) -> None:
        route = (r".*/urbanchunks\.json", _StatusHandler, {"get_statuses": self._get_statuses})
        scheduler.http_application.add_handlers(".*", [route])
        for application in scheduler.http_application.applications:
            application.add_transform(_AppendStatusBar)

    @override
    def log_event(self, topic: str, msg: Any) -> None:
        if topic == _TOPIC and msg["status"]:
            self._statuses[msg["job_id"]] = (time.monotonic() + _STATUS_TIMEOUT_S, msg["status"])
        elif topic == _TOPIC:
            self._statuses.pop(msg["job_id"], None)

    def _get_statuses(self) -> list[JobStatus]:
        now = time.monotonic()
        return [status for expiry_time, status in self._statuses.values() if expiry_time > now]


class _StatusHandler(web.RequestHandler):
    """Serves the statuses as JSON."""

    @override
    def initialize(self, get_statuses: Callable[[], list[JobStatus]]) -> None:
        self._get_statuses = get_statuses

    @override
    def get(self) -> None:
        self.write({"jobs": self._get_statuses()})


class _AppendStatusBar(web.OutputTransform):
    """Inserts the bar's markup at the end of each page's body."""

    @override
    def transform_first_chunk(
        self, status_code: int, headers: httputil.HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, httputil.HTTPHeaders, bytes]:
        if finishing and "text/html" in headers.get("Content-Type", "") and _PAGE_MARKER in chunk:
            markup = files(__package__).joinpath("job_status.html").read_bytes()
            head, end_tag, tail = chunk.rpartition(b"</body>")
            chunk = head + markup + end_tag + tail
            headers["Content-Length"] = str(len(chunk))
        return status_code, headers, chunk
