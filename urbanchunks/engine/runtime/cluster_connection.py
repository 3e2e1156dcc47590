"""Connecting to the user's dask cluster, and querying its workers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import distributed

from urbanchunks.engine.runtime.distributed_logging import suppress_distributed_log
from urbanchunks.engine.runtime.resource_usage import WorkerInfo
from urbanchunks.errors import Interruption, UserError
from urbanchunks.messages import Option


@contextmanager
def connect_to_scheduler(location: str, timeout_s: float) -> Iterator[distributed.Client]:
    """Yield a client of the scheduler at `location`, which is an address or a scheduler file."""
    is_file = "://" not in location and (Path(location).exists() or location.endswith(".json"))
    if is_file:
        _wait_for_scheduler_file(location, timeout_s)
    target = {"scheduler_file" if is_file else "address": location}
    try:
        client = distributed.Client(**target, timeout=max(timeout_s, 2), set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Cannot reach a dask scheduler at {location}: {error}") from error
    with suppress_distributed_log(), client:
        yield client


def _wait_for_scheduler_file(location: str, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not Path(location).exists():
        if time.monotonic() > deadline:
            raise UserError(
                t"The scheduler file {location} did not appear in {timeout_s:g} s. "
                t"Start the scheduler, or increase {Option('wait')}."
            )
        time.sleep(0.1)


def get_workers(client: distributed.Client) -> dict[str, WorkerInfo]:
    """Return each worker's latest state by address, or {} if the scheduler is unreachable."""
    with suppress(Exception):  # the next computation reports a lost scheduler
        return dict(client.scheduler_info(n_workers=-1)["workers"])
    return {}


def wait_for_workers(client: distributed.Client, timeout_s: float) -> None:
    """Raise `Interruption` unless the cluster has a worker within `timeout_s`."""
    try:
        client.wait_for_workers(1, timeout=max(timeout_s, 0.1))
    except TimeoutError:
        raise Interruption(
            t"The scheduler has had no workers for {timeout_s:g} s. "
            t"Start a worker, or increase {Option('wait')}."
        ) from None
