"""Benchmarks the commands that write stores and results, on 100 million cells."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.data import BenchmarkInputs
from bench.timing import (
    URBANCHUNKS,
    Measurement,
    evict_page_cache,
    print_table,
    select_median,
    time_command,
)


def _iter_rows(inputs: BenchmarkInputs, copies: int) -> Iterator[list[Any]]:
    store, result, cover, other_output = (
        inputs.directory / name for name in ("cells.zarr", "result", "cover", "other")
    )
    fcm, form = ("cluster", store, "--method", "fcm"), inputs.directory / "form.zarr"
    for name, (*arguments, output) in {
        "ingest": ("ingest", inputs.write_mirrored_geotiff(copies), store),
        "cluster": ("cluster", store, result),
        "cluster --method fcm": (*fcm, other_output),
        "cluster --method fcm --memberships": (*fcm, "--memberships", other_output),
        "cover": ("cover", store, cover),
        "ingest --features form": ("ingest", cover, "--features", "form", form),
        "label": ("label", result, "open=0,1", "raised=2,3,4", other_output),
        "label --min-area 40": ("label", result, "--min-area", 40, other_output),
    }.items():
        yield [
            name,
            *select_median(
                [_measure_first_run(arguments, output) for _ in range(3)]
            ).time_and_memory,
        ]


def _measure_first_run(arguments: list[Any], output: Path) -> Measurement:
    """Time a first run. Replacing an output would also wait for the disk."""
    shutil.rmtree(output, ignore_errors=True)
    evict_page_cache(output)  # this flushes what earlier runs wrote
    return time_command(*URBANCHUNKS, *arguments, "-o", output, "-q")


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time each command with its defaults."""
    copies = 1 if inputs.quick else 4
    title = f"Whole commands on {(2500 * copies) ** 2:,} cells, the median of three"
    print_table(title, "command | s | memory", _iter_rows(inputs, copies))
