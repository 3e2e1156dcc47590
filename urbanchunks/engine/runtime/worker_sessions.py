"""A job's state on each worker of the user's cluster: its chunk cache and its read counter.

The client renews the sessions periodically, so those of a client that was killed expire. A worker
plugin would outlive that client, and would crash a worker that joins without this package.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import distributed
import psutil

from urbanchunks.engine.runtime.allocator import release_memory, set_worker_recycling
from urbanchunks.engine.runtime.cluster_connection import get_workers
from urbanchunks.engine.runtime.memory import WORKER_BASE_BYTES
from urbanchunks.engine.runtime.periodic import call_periodically
from urbanchunks.engine.runtime.resource_usage import WorkerInfo
from urbanchunks.engine.storage.chunk_cache import use_chunk_cache
from urbanchunks.engine.storage.read_counter import count_reads

_RENEWAL_INTERVAL_S = 5.0
_SESSION_TIMEOUT_S = 30.0
_SPILL_FRACTION = 0.7  # dask spills a worker's data, and warns, at this fraction of its limit

type _ProcessId = tuple[str, int]  # the host name and the PID


@dataclass(frozen=True)
class _SessionRequest:
    job_id: str
    locations: Sequence[str]
    timeout_s: float
    available_bytes: Mapping[str, int]  # by worker address: for the process, excluding its tasks


class WorkerSessions:
    """The client's handle on one job's sessions. Each task uses about `task_bytes`."""

    def __init__(
        self, client: distributed.Client, task_bytes: int, locations: Sequence[str]
    ) -> None:
        self._client, self._task_bytes, self._locations = client, task_bytes, locations
        self._job_id = uuid4().hex
        self._bytes_read_by_process: dict[_ProcessId, int] = {}

    def measure_bytes_read(self) -> int:
        """Return the bytes that the workers have read from `locations`, in other processes."""
        self.renew_leases()
        counts = dict(self._bytes_read_by_process)
        counts.pop(_get_process_id(), None)
        return sum(counts.values())

    @contextmanager
    def keep_open(self) -> Iterator[None]:
        """Open the sessions, and close them on exit, which releases the workers' memory."""
        try:
            self.renew_leases()
            with call_periodically(self.renew_leases, _RENEWAL_INTERVAL_S):
                yield
        finally:
            self._run_on_workers(_close_session, self._job_id)

    def renew_leases(self) -> None:
        """Extend each worker's session, and open one on each new worker."""
        available_bytes = {
            address: self._compute_available_bytes(worker)
            for address, worker in get_workers(self._client).items()
        }
        request = _SessionRequest(
            self._job_id, self._locations, _SESSION_TIMEOUT_S, available_bytes
        )
        self._bytes_read_by_process.update(self._run_on_workers(_renew_session, request).values())

    def _compute_available_bytes(self, worker: WorkerInfo) -> int:
        limit_bytes = int(_SPILL_FRACTION * (worker["memory_limit"] or 0))
        return limit_bytes - worker["nthreads"] * self._task_bytes

    def _run_on_workers(self, function: Callable[..., object], argument: object) -> dict[str, Any]:
        with suppress(Exception):  # the next computation reports a lost scheduler
            if self._client.status == "running":
                return self._client.run(function, argument, on_error="ignore")
        return {}


class _Session:
    """The resources of one job in a worker's process. It is used only on the event loop."""

    def __init__(self, request: _SessionRequest, worker: distributed.Worker) -> None:
        self.resources = ExitStack()
        self.expiry: asyncio.TimerHandle | None = None
        used_bytes = max(psutil.Process().memory_info().rss, WORKER_BASE_BYTES)
        cache_bytes = request.available_bytes.get(worker.address, 0) - used_bytes
        self.resources.enter_context(use_chunk_cache(cache_bytes, worker.local_directory))
        self.read_counter = self.resources.enter_context(count_reads(request.locations))


_sessions: dict[str, _Session] = {}  # by job ID


async def _renew_session(
    request: _SessionRequest, dask_worker: distributed.Worker
) -> tuple[_ProcessId, int]:
    """Return this process, which workers may share, and the bytes that it has read for the job."""
    if request.job_id not in _sessions:
        _sessions[request.job_id] = _Session(request, dask_worker)
        set_worker_recycling(is_enabled=True)
    session = _sessions[request.job_id]
    if session.expiry:
        session.expiry.cancel()
    session.expiry = asyncio.get_running_loop().call_later(
        request.timeout_s, _close_session, request.job_id
    )
    if dask_worker.status == distributed.Status.paused:  # it resumes only if its memory use falls
        release_memory()
    return _get_process_id(), session.read_counter.byte_count


def _close_session(job_id: str) -> None:
    if session := _sessions.pop(job_id, None):
        session.resources.close()
        set_worker_recycling(is_enabled=bool(_sessions))
        release_memory()


def _get_process_id() -> _ProcessId:
    return socket.gethostname(), os.getpid()
