"""The ordered maps over tasks in this process."""

from functools import partial

import pytest

from urbanchunks.engine.runtime.tasks import iter_prefetched, run_local_tasks


@pytest.mark.parametrize("task_count", [0, 1, 20])
def test_run_local_tasks_keeps_order_and_does_not_copy_arguments(task_count):
    values = [object() for _ in range(task_count)]
    assert run_local_tasks([partial(lambda value: value, value) for value in values]) == values


def test_iter_prefetched_keeps_order_and_bounds_consumed_items():
    items = iter(range(10))
    results = iter_prefetched(str, items, thread_count=2)
    assert next(results) == "0"
    assert next(items) == 3
    assert "".join(results) == "12456789"
