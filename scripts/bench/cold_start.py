"""The first run on a machine, which compiles kernels, beside a later run."""

import os
import shutil
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from bench.data import BenchmarkInputs
from bench.timing import URBANCHUNKS, Measurement, print_table, select_median, time_command

_REPEATS = 3


def _measure_demo(cache_directory: Path, *options: str) -> Measurement:
    with (
        TemporaryDirectory() as directory,
        chdir(directory),
        patch.dict(os.environ, NUMBA_CACHE_DIR=str(cache_directory)),
    ):
        return time_command(*URBANCHUNKS, "demo", "-q", *options)


def _iter_rows(cache_directory: Path) -> Iterator[list[Any]]:
    for options in ((), ("--workers", "1")):
        first_runs, second_runs = [], []
        for _ in range(_REPEATS):
            shutil.rmtree(cache_directory, ignore_errors=True)
            first_runs.append(_measure_demo(cache_directory, *options))
            second_runs.append(_measure_demo(cache_directory, *options))
        yield [
            " ".join(("demo", *options)),
            *select_median(first_runs).time_and_memory,
            *select_median(second_runs).time_and_memory,
        ]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time `demo` with an empty kernel cache, and again with the cache that it filled."""
    header = "command | first run, s | memory | second run, s | memory"
    rows = _iter_rows(inputs.directory / "kernel-cache")
    print_table(f"Cold start, the median of {_REPEATS}", header, rows)
