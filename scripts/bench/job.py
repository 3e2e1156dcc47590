"""The whole job, from four tiles to labels, beside a script; and how its cost scales."""

import json
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.data import BenchmarkInputs
from bench.timing import (
    URBANCHUNKS,
    Measurement,
    evict_page_cache,
    format_speedup,
    print_table,
    select_median,
    time_command,
)
from urbanchunks.formatting import format_size

_K, _REPEATS = 25, 3
_SCRIPT = Path(__file__).with_name("in_memory_job.py")


def _measure_command(output: Path, *arguments: Any) -> Measurement:
    shutil.rmtree(output, ignore_errors=True)
    evict_page_cache(output)  # this flushes what earlier runs wrote
    return time_command(*URBANCHUNKS, *arguments, "-o", output, "-q", "--json")


def _measure_ingest(tiles: list[Path], store: Path, *options: Any) -> Measurement:
    return _measure_command(store, "ingest", *tiles, "--features", "neighbourhood:1000", *options)


def _measure_cluster(store: Path, *options: Any) -> Measurement:
    return _measure_command(store.with_name("result"), "cluster", store, "-k", _K, *options)


def _iter_job_rows(tiles: list[Path], store: Path) -> Iterator[list[Any]]:
    def measure_job() -> Measurement:
        steps = _measure_ingest(tiles, store), _measure_cluster(store)
        return Measurement(sum(s.seconds for s in steps), max(s.peak_bytes for s in steps), steps)

    def measure_script(library: str) -> Measurement:
        return time_command(sys.executable, _SCRIPT, library, _K, store.with_name("a.tif"), *tiles)

    measure_job()  # compiles the kernels
    pairs = [(measure_job(), measure_script("faiss")) for _ in range(_REPEATS)]
    job, script = map(select_median, zip(*pairs, strict=True))
    for name, step in zip(("ingest", "cluster"), job.value, strict=True):
        yield [name, *step.time_and_memory, None]
    yield ["urbanchunks, both", *job.time_and_memory, None]
    yield ["NumPy and faiss", *script.time_and_memory, format_speedup(script.seconds, job.seconds)]
    if find_spec("sklearnex"):
        script = measure_script("intelex")
        speedup = format_speedup(script.seconds, job.seconds)
        yield ["NumPy and intelex, once", *script.time_and_memory, speedup]


def _iter_worker_rows(tiles: list[Path], store: Path) -> Iterator[list[Any]]:
    for name, measure in {
        "ingest": lambda count: _measure_ingest(tiles, store, "--workers", count),
        "cluster": lambda count: _measure_cluster(store, "--workers", count),
    }.items():
        pairs = [(measure(1), measure(2)) for _ in range(_REPEATS)]
        one, two = (select_median(runs).seconds for runs in zip(*pairs, strict=True))
        yield [name, one, two, 2 * two - one]


def _iter_growth_rows(inputs: BenchmarkInputs, store: Path) -> Iterator[list[Any]]:
    for tile_count in (1, 4) if inputs.quick else (4, 40):
        tiles = inputs.write_shifted_tiles(tile_count)
        evict_page_cache(tiles)
        ingest = _measure_ingest([tiles], store, "--memory", "1GB")
        evict_page_cache(store)
        cluster = _measure_cluster(store, "--memory", "1GB")
        summary = json.loads(ingest.value)
        size = f"{summary['n_samples']:,}", format_size(summary["size_bytes"])
        yield [*size, *ingest.time_and_memory, *cluster.time_and_memory]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time `ingest --features neighbourhood:1000` and `cluster`, as whole commands."""
    pattern = "tq2[89]8[56]*.asc" if inputs.is_real_data else "synthetic_[01]_[01].asc"
    tiles = sorted(inputs.tiles.glob(pattern))[: 1 if inputs.quick else None]
    store = inputs.directory / "job.zarr"
    title = f"From tiles to labels, k = {_K}, the median of {_REPEATS}"
    print_table(title, "job | s | memory | our speed-up", _iter_job_rows(tiles, store))
    header = "command | 1 worker, s | 2 workers, s | serial, s"
    print_table("Serial time, by Amdahl's law", header, _iter_worker_rows(tiles, store))
    print_table(
        "Growth under --memory 1GB, with a cold page cache",
        "rows | store | ingest, s | memory | cluster, s | memory",
        _iter_growth_rows(inputs, store),
    )
    shutil.rmtree(store)
