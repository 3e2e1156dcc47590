"""Checks that a cluster has the Python version, package, data and memory that a job requires."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import distributed

from urbanchunks import __version__
from urbanchunks.engine.runtime.cluster_connection import get_workers, wait_for_workers
from urbanchunks.engine.runtime.memory import WORKER_BASE_BYTES, MemoryEstimate
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_size

COMPILING_METRIC = "urbanchunks_compiling"  # in each worker's heartbeat
_PAUSE_FRACTION = 0.8  # dask pauses a worker at this fraction of its memory limit

type _ProbeResult = tuple[str | None, list[str]]  # package version, and inaccessible locations


def validate_cluster(
    client: distributed.Client,
    timeout_s: float,
    memory_estimate: MemoryEstimate,
    locations: Sequence[str],
) -> None:
    """Wait up to `timeout_s` for a worker, and raise `UserError` if a node cannot run the job."""
    check_python_versions(client)
    if not get_workers(client):
        wait_for_workers(client, timeout_s)
        check_python_versions(client)
    _check_package_and_locations(client, locations)
    _check_memory_limits(client, memory_estimate)


def check_python_versions(client: distributed.Client) -> None:
    """Raise `UserError` if the scheduler or a worker runs another minor version of Python.

    Functions are sent as bytecode, which crashes another version. This request contains no code.
    """
    versions: Any = client.get_versions()
    nodes = {"The scheduler": versions["scheduler"]}
    nodes |= {f"The worker {address}": node for address, node in versions["workers"].items()}
    expected = f"{sys.version_info.major}.{sys.version_info.minor}"
    for name, node in nodes.items():
        if (actual := ".".join(node["host"]["python"].split(".")[:2])) != expected:
            raise UserError(
                f"{name} runs Python {actual}, but this client runs Python {expected}. "
                "Use the same version for the client, the scheduler and every worker."
            )


def _check_package_and_locations(client: distributed.Client, locations: Sequence[str]) -> None:
    probe = _create_probe(__version__, COMPILING_METRIC)
    results = {"The scheduler": client.run_on_scheduler(probe, [])}
    for address, result in client.run(probe, list(locations), on_error="ignore").items():
        results[f"The worker {address}"] = result
    for name, (version, inaccessible) in results.items():
        if version != __version__:
            problem = f"has urbanchunks {version}" if version else "cannot import urbanchunks"
            raise UserError(f"{name} {problem}, but needs version {__version__}.")
        if inaccessible:
            raise UserError(f"{name} cannot see {inaccessible[0]}. Use a shared path or a URL.")


def _create_probe(expected_version: str, metric_name: str) -> Callable[..., _ProbeResult]:
    """Return a function that inspects a node, and registers `metric_name` on a worker.

    A closure is pickled by value, so it also runs on a node that lacks this package. For that
    reason it must not refer to this module's names, even in its annotations.
    """

    def probe_node(locations: list[str], dask_worker: Any = None) -> tuple[str | None, list[str]]:
        try:
            import urbanchunks
        except ImportError:
            return None, []
        if urbanchunks.__version__ != expected_version:
            return urbanchunks.__version__, []
        from urbanchunks.engine.kernels.compilation import compilation
        from urbanchunks.engine.storage import filesystem

        if isinstance(dask_worker, distributed.Worker):  # the scheduler passes itself
            dask_worker.metrics[metric_name] = lambda _: compilation.is_active
        inaccessible = []
        for location in locations:
            try:
                inaccessible += [] if filesystem.exists(location) else [location]
            except Exception as error:  # noqa: BLE001  (each filesystem has its own errors)
                inaccessible.append(f"{location} ({error})")
        return urbanchunks.__version__, inaccessible

    return probe_node


def _check_memory_limits(client: distributed.Client, memory_estimate: MemoryEstimate) -> None:
    for address, worker in get_workers(client).items():
        task_bytes = worker["nthreads"] * memory_estimate.task_bytes
        required_bytes = (WORKER_BASE_BYTES + task_bytes) / _PAUSE_FRACTION
        limit_bytes = worker["memory_limit"] or 0
        if 0 < limit_bytes < required_bytes:
            raise UserError(
                f"The worker {address} may use {format_size(limit_bytes)}, but its "
                f"{worker['nthreads']} thread(s) need {format_size(required_bytes)}. Raise "
                "`dask worker --memory-limit`, or lower `dask worker --nthreads`."
            )
