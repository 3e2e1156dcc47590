"""Runs stages of independent jobs, with checkpoints so that a rerun skips completed batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB
from urbanchunks.engine.storage import checksums, filesystem
from urbanchunks.errors import Interruption

# Enough tasks to balance the load across cores, each small enough to rerun cheaply after a crash.
_TARGET_TASK_COUNT = 64
_MAX_JOBS_PER_TASK = 16
_JOB_LIST_BYTES = 40 * MB  # the jobs and their results
_HEADER_BYTES = 8000  # per input file


def estimate_driver_bytes(n_files: int) -> int:
    """Return the driver's memory use for stages over `n_files` input files."""
    return _JOB_LIST_BYTES + _HEADER_BYTES * n_files


def batch_jobs[T](jobs: Sequence[T]) -> list[Sequence[T]]:
    """Split `jobs` into batches of consecutive jobs, one batch per task."""
    size = min(max(1, len(jobs) // _TARGET_TASK_COUNT), _MAX_JOBS_PER_TASK)
    return [jobs[start : start + size] for start in range(0, len(jobs), size)]


def run_jobs[T, R](function: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
    """Return `function(job)` for each of `jobs`."""
    return [function(job) for job in jobs]


@dataclass(frozen=True)
class StageRunner:
    """Runs the stages of one output."""

    executor: Executor
    scratch: str

    def run_stage[T](
        self, name: str, function: Callable[[T], object], jobs: Sequence[T], name_suffix: str = ""
    ) -> list[Any]:
        """Return `function(job)`, a JSON value, for each of `jobs`.

        `name_suffix` distinguishes stages with the same `name`. Jobs must write their files with
        `checksums.write_with_checksum`, as chunks do, so that a rerun can verify them.
        """
        if jobs:
            self.executor.start_stage(name.replace("-", " ").capitalize())
        checkpoint_directory, batches = f"{self.scratch}/done/{name}{name_suffix}", batch_jobs(jobs)
        checkpoint_names = filesystem.list_entry_sizes(checkpoint_directory).keys()
        tasks = [
            partial(
                _run_or_resume_batch,
                self.scratch,
                f"{checkpoint_directory}/{batch_index}",
                str(batch_index) in checkpoint_names,
                function,
                batch,
            )
            for batch_index, batch in enumerate(batches)
        ]
        return [result for results in self.executor.run_tasks(name, tasks) for result in results]


def _run_or_resume_batch[T](
    scratch: str,
    checkpoint_location: str,
    has_checkpoint: bool,
    function: Callable[[T], object],
    jobs: Sequence[T],
) -> list[Any]:
    """Run `jobs`, or return their checkpointed results if every file they wrote is intact."""
    if not filesystem.exists(f"{scratch}/plan.json"):  # a worker that joined after the first check
        raise Interruption(f"A worker cannot see {scratch}. Use a shared path or a URL.")
    checkpoint = filesystem.read_json(checkpoint_location) if has_checkpoint else None
    root = scratch.rpartition("/")[0]
    if checkpoint and all(
        checksums.is_intact(root + name, digest) for name, digest in checkpoint["files"]
    ):
        return list(checkpoint["results"])
    with checksums.record_checksums() as written:
        results = run_jobs(function, jobs)
    file_checksums = [(path.removeprefix(root), checksum) for path, checksum in written.items()]
    filesystem.write_json(checkpoint_location, {"files": file_checksums, "results": results})
    return results
