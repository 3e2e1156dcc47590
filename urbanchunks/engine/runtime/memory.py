"""The memory model, which estimates how many concurrent tasks fit in a budget."""

from dataclasses import dataclass

from urbanchunks.errors import UserError
from urbanchunks.formatting import format_size
from urbanchunks.messages import Option

MB = 10**6
# The interpreter, the libraries, the dashboard, and numba's compiler when its cache is cold.
BASE_BYTES = 480 * MB
WORKER_BASE_BYTES = 350 * MB  # the same, for a worker of the user's cluster


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a job uses in addition to `BASE_BYTES`."""

    task_bytes: int  # in each running task
    driver_bytes: int = 0  # in the driver process

    def combine_sequential(self, other: MemoryEstimate) -> MemoryEstimate:
        """Return the estimate for running this job and `other` in sequence."""
        task_bytes = max(self.task_bytes, other.task_bytes)
        return MemoryEstimate(
            task_bytes,
            max(self.compute_peak_bytes(1), other.compute_peak_bytes(1)) - BASE_BYTES - task_bytes,
        )

    def compute_peak_bytes(self, thread_count: int) -> int:
        """Return the estimated peak memory of the job with `thread_count` concurrent tasks."""
        return BASE_BYTES + self.driver_bytes + thread_count * self.task_bytes

    def plan_thread_count(self, budget_bytes: int, requested_threads: int) -> int:
        """Return how many of `requested_threads` (0 for remote work) fit in `budget_bytes`."""
        min_bytes = self.compute_peak_bytes(min(requested_threads, 1))
        if budget_bytes < min_bytes:
            min_budget = f"{-(-min_bytes // (10 * MB)) * 10}MB"
            raise UserError(
                t"A memory budget of {format_size(budget_bytes)} is too small for this job. "
                t"The minimum is {Option('memory', min_budget)}."
            )
        return min(
            requested_threads, (budget_bytes - self.compute_peak_bytes(0)) // self.task_bytes
        )
