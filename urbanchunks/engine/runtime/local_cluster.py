"""A dask.distributed cluster inside this process, which exists to serve the dashboard."""

import errno
import logging
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import dask.config
import distributed
from distributed.comm import inproc

from urbanchunks.engine.runtime.distributed_logging import suppress_distributed_log
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

_LOOPBACK_HOST = "127.0.0.1"
_LOCAL_SETTINGS = {
    "distributed.worker.profile.enabled": False,  # it acquires the GIL 100 times per second
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.worker-saturation": "inf",  # avoids idle worker threads
    "distributed.comm.require-encryption": False,  # a setting meant for remote clusters
    # Read-only routes: no proxy, and no API that the user's dask configuration enables.
    "distributed.scheduler.http.routes": [
        "distributed.http.scheduler.json",
        "distributed.http.health",
        "distributed.http.statics",
    ],
    "distributed.worker.http.routes": [],
}
_START_LOCK = threading.Lock()  # dask's settings are global, so starts must not overlap


@contextmanager
def start_local_cluster(
    thread_count: int, dashboard_address: str, pool: ThreadPoolExecutor | None = None
) -> Iterator[distributed.Client]:
    """Run a scheduler, a worker and a dashboard in this process, and yield their client.

    They communicate through in-memory queues, so no port accepts tasks. The worker runs its tasks
    on `pool`, if one is given, and shuts it down on exit.
    """
    _set_inproc_host()
    with ExitStack() as stack:
        stack.enter_context(suppress_distributed_log())
        with _START_LOCK, dask.config.set(_LOCAL_SETTINGS):
            cluster = stack.enter_context(_create_cluster(thread_count, dashboard_address, pool))
            client = distributed.Client(cluster, set_as_default=False, direct_to_workers=True)
        with client:
            yield client


def _set_inproc_host() -> None:
    """Stop distributed from connecting a UDP socket to a public address to label inproc:// URLs.

    This is a private attribute, because no public API does it. Every inproc connection reads the
    label, even with an explicit address. A backend registered under another scheme still reports
    inproc:// peers, which the worker resolves with the default backend. Replacing that backend
    would disconnect the user's own in-process clusters, and TCP would open a port for tasks.
    """
    inproc.global_manager._ip = inproc.global_manager._ip or _LOOPBACK_HOST


def _create_cluster(
    thread_count: int, dashboard_address: str, pool: ThreadPoolExecutor | None
) -> distributed.LocalCluster:
    try:
        return distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=thread_count,
            executor=pool,
            processes=False,
            protocol="inproc://",
            dashboard_address=_resolve_dashboard_address(dashboard_address),
            worker_dashboard_address=f"{_LOOPBACK_HOST}:0",
            silence_logs=logging.CRITICAL,
            memory_limit=0,  # tasks already fit the budget; pausing could only hang the run
        )
    except (OSError, RuntimeError) as error:
        raise UserError(
            t"Cannot serve the dashboard at {dashboard_address}: {error.__cause__ or error}. "
            t"Set {Option('dashboard')} to another address, or use {Option('dashboard', 'off')}."
        ) from error


def _resolve_dashboard_address(address: str) -> str:
    """Return `address` as HOST:PORT, with port 0 (any free port) if its port is in use.

    distributed makes the same substitution, but with a warning, and a filter for that warning
    would also apply to the user's own clusters.
    """
    host, _, port = address.removeprefix("http://").rpartition(":")
    host = host or _LOOPBACK_HOST
    try:
        socket.create_server((host, int(port))).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # distributed reports any other failure
            return f"{host}:0"
    return f"{host}:{port}"
