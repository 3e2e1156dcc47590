"""Records of CPU and memory use. Their keys are JSON keys of run.json, or distributed's own."""

from typing import TypedDict


class WorkerInfo(TypedDict):
    """The fields of a worker in `Client.scheduler_info()` that this package reads."""

    nthreads: int
    memory_limit: int | None
    metrics: dict[str, float]


class WorkerUsage(TypedDict, total=False):
    """The remote workers' count, total memory and mean CPU use. It is empty for a local job."""

    workers: int
    worker_memory_bytes: int
    worker_cpu_percent: float


class TracePoint(WorkerUsage):
    """Peak memory and mean CPU use in the interval that ends at `seconds`."""

    seconds: float
    stage: str
    memory_bytes: int
    cpu_percent: float


class ProcessUsage(TypedDict):
    """The totals and the trace of a `Monitor`."""

    seconds: float
    peak_memory_bytes: int
    cpu_percent: float
    worker_peak_memory_bytes: dict[str, int]
    trace: list[TracePoint]


class JobUsage(ProcessUsage):
    """A job's usage, with its limits and its dashboard URL."""

    memory_budget_bytes: int
    threads: int
    dashboard: str | None
