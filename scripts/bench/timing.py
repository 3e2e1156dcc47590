"""Measures calls and commands, and prints the results as Markdown tables."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from urbanchunks.engine.runtime.monitor import Monitor
from urbanchunks.formatting import format_size

URBANCHUNKS = (sys.executable, "-m", "urbanchunks")


@dataclass(frozen=True)
class Measurement:
    """One measurement."""

    seconds: float
    peak_bytes: int
    value: Any = None

    @property
    def formatted_peak(self) -> str:
        """The peak resident memory, as text."""
        return format_size(self.peak_bytes)

    @property
    def time_and_memory(self) -> tuple[float, str]:
        """The time and the memory, as two cells of a table."""
        return self.seconds, self.formatted_peak


def time_call(function: Callable[..., Any], *arguments: Any, repeats: int = 1) -> Measurement:
    """Return the median run of a call in this process."""
    runs = []
    for _ in range(repeats):
        monitor, started = Monitor(), time.perf_counter()
        value = function(*arguments)
        seconds = time.perf_counter() - started
        usage = monitor.measure_usage()
        monitor.stop()
        runs.append(Measurement(seconds, usage["peak_memory_bytes"], value))
    return select_median(runs)


def time_extra_iteration(function: Callable[[int], Any], extra_iterations: int) -> float:
    """Return the seconds that one more iteration takes, excluding set-up."""
    function(1)
    return (
        time_call(function, 1 + extra_iterations).seconds - time_call(function, 1).seconds
    ) / extra_iterations


def select_median(runs: Sequence[Measurement]) -> Measurement:
    """Return the run with the median time."""
    return sorted(runs, key=lambda measurement: measurement.seconds)[len(runs) // 2]


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process. A peer that is not installed is reported, as None."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except ImportError as error:
            print(f"\nNOT TIMED, as it is not installed: {error}\n", flush=True)
            return None


def time_command(*arguments: Any, repeats: int = 1) -> Measurement:
    """Return a command's median run, with the summed RSS of its process tree seen from outside."""
    return select_median([_measure_command(arguments) for _ in range(repeats)])


def _measure_command(arguments: Sequence[Any]) -> Measurement:
    started, peak_bytes = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE, text=True) as process:
        root, tree, tree_time = psutil.Process(process.pid), [], 0.0
        while True:
            with suppress(psutil.Error):
                if time.perf_counter() - tree_time > 0.5:
                    tree, tree_time = [root, *root.children(recursive=True)], time.perf_counter()
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
            with suppress(subprocess.TimeoutExpired):
                stdout = process.communicate(timeout=0.02)[0]
                break
    if process.returncode:
        raise RuntimeError(f"{arguments} exited with code {process.returncode}")
    return Measurement(time.perf_counter() - started, peak_bytes, stdout)


def evict_page_cache(directory: str | Path) -> bool:
    """Drop the files in `directory` from the page cache, where the system can."""
    if not hasattr(os, "posix_fadvise"):
        return False
    os.sync()
    for path in filter(Path.is_file, Path(directory).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


@contextmanager
def start_distributed_client() -> Iterator[Any]:
    """Start the local `distributed` cluster that commands use, as dask's current scheduler."""
    import dask
    from dask.system import CPU_COUNT

    from urbanchunks.engine.runtime.local_cluster import start_local_cluster

    with start_local_cluster(CPU_COUNT, "127.0.0.1:0") as client, dask.config.set(scheduler=client):
        yield client


def print_table(title: str, header: str, rows: Iterable[Iterable[Any]]) -> None:
    """Print a Markdown table, a row at a time as it is measured. `header` is split at `|`."""
    print(f"\n### {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}", flush=True)
    for row in rows:
        cells = ("-" if c is None else f"{c:.3g}" if isinstance(c, float) else str(c) for c in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def format_speedup(peer_seconds: float | None, seconds: float) -> str | None:
    """Format `peer_seconds / seconds`."""
    return None if peer_seconds is None else f"{peer_seconds / seconds:.1f}x"


def format_relative_difference(objective: float, reference: float | None) -> str | None:
    """Format the difference of `objective` from `reference`. Below 0 is better."""
    return None if reference is None else f"{objective / reference - 1:+.3%}"
