"""The current command's dask schedulers, stored per thread to leave dask's config unchanged."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.system import CPU_COUNT

if TYPE_CHECKING:
    import distributed

SchedulerFunction = Callable[..., Any]  # dask's scheduler interface: get(graph, keys, **options)
type Graph = Any  # a mapping from keys to tasks, or a dask expression that produces one
type GraphKeys = Any  # a key, or nested lists of keys


class Scheduler(NamedTuple):
    """A dask scheduler, and the workers that run its tasks."""

    compute_graph: SchedulerFunction
    get_thread_counts: Callable[[], Mapping[str, int]]  # by worker address


_current_schedulers: ContextVar[tuple[Scheduler, Scheduler] | None] = ContextVar(
    "schedulers", default=None
)


@contextmanager
def use_schedulers(default_scheduler: Scheduler, local_scheduler: Scheduler) -> Iterator[None]:
    """Set the schedulers that `get_scheduler` and `get_local_scheduler` return in this context."""
    with _current_schedulers.set((default_scheduler, local_scheduler)):
        yield


def get_scheduler() -> Scheduler:
    """Return the command's scheduler. Outside a command, return the one that dask would use."""
    if current := _current_schedulers.get():
        return current[0]
    import dask.base

    if not (compute_graph := dask.base.get_scheduler()):
        return get_local_scheduler()
    client = get_active_client()
    return Scheduler(compute_graph, client.nthreads if client else _get_default_thread_counts)


def get_local_scheduler() -> Scheduler:
    """Return a scheduler on this process's threads, for data that is already in its memory."""
    if current := _current_schedulers.get():
        return current[1]
    import dask.threaded

    return Scheduler(dask.threaded.get, _get_default_thread_counts)


def _get_default_thread_counts() -> dict[str, int]:
    return {"local": CPU_COUNT}


def get_active_client() -> distributed.Client | None:
    """Return the user's active dask client, or None if there is none."""
    if "distributed" not in sys.modules:
        return None
    import distributed

    try:
        return distributed.get_client()
    except ValueError:
        return None
