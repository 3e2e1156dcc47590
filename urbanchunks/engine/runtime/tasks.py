"""Ordered maps over independent local tasks. See `Executor.run_tasks` for remote workers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from uuid import uuid4

from urbanchunks.engine.runtime import scheduling

type Task[T] = Callable[[], T]


def create_graph_key(name: str) -> str:
    """Return a unique dask key, which the dashboard displays as `name`."""
    return f"{name}-{uuid4().hex}"


def compute_tasks[T](
    get: scheduling.SchedulerFunction, name: str, tasks: Sequence[Task[T]]
) -> list[T]:
    """Return the results of `tasks` in order, computed as one graph by the scheduler `get`."""
    key = create_graph_key(name)
    graph = {(key, index): (task,) for index, task in enumerate(tasks)}
    return list(get(graph, list(graph))) if graph else []


def run_local_tasks[T](tasks: Sequence[Task[T]]) -> list[T]:
    """Return the results of `tasks` in order, computed on this process's threads.

    The tasks are not pickled, so they can share large arrays.
    """
    if len(tasks) <= 1:
        return [task() for task in tasks]
    return compute_tasks(scheduling.get_local_scheduler().compute_graph, "local-task", tasks)


def iter_prefetched[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int
) -> Iterator[R]:
    """Yield `function(item)` in order, computing at most `thread_count` results in advance."""
    futures: deque[Future[R]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


@contextmanager
def import_in_background(module_names: Iterable[str]) -> Iterator[None]:
    """Import modules that are needed after the block, while its kernels run without the GIL."""
    with ThreadPoolExecutor(1) as pool:
        for name in module_names:
            pool.submit(import_module, name)  # an error is raised again by the later import
        yield
