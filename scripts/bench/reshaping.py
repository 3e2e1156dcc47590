"""Synthetic sensor readings through --group-by and --pivot, beside pandas and DuckDB alone."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from bench.data import BenchmarkInputs
from bench.timing import URBANCHUNKS, format_speedup, print_table, time_command

_STATION_COUNT = 1000
_ROW_GROUP_ROWS = 1_000_000
_PANDAS = """
import sys, numpy, pandas
frame = pandas.read_parquet(sys.argv[1])
profiles = frame.groupby(["station", frame["time"].dt.hour])["value"].mean().unstack()
numpy.save(sys.argv[2], profiles)
"""
_DUCKDB = """
import sys, duckdb, numpy
connection = duckdb.connect(config={"memory_limit": "2GB"})
means = connection.execute(
    "SELECT avg(value) AS mean FROM read_parquet(?) GROUP BY station, hour(time) "
    "ORDER BY station, hour(time)",
    [sys.argv[1]],
).fetchnumpy()["mean"]
numpy.save(sys.argv[2], means.reshape(-1, 24))
"""


def _write_readings(path: Path, row_count: int) -> None:
    """Write a reading from each station every five minutes, in order of time."""
    rng = np.random.default_rng(0)
    names = pa.array([f"station-{index:04}" for index in range(_STATION_COUNT)])
    schema = pa.schema({"station": pa.string(), "time": pa.timestamp("us"), "value": pa.float64()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, row_count, _ROW_GROUP_ROWS):
            steps, stations = np.divmod(np.arange(start, start + _ROW_GROUP_ROWS), _STATION_COUNT)
            times = np.datetime64("2024-01-01", "us") + steps * np.timedelta64(5, "m")
            cycles = np.sin(2 * np.pi * (steps / 288 + stations % 4 / 4))
            values = (40 + 10 * cycles + rng.normal(size=len(steps))).round(2)
            writer.write_table(pa.table([names.take(stations), times, values], schema=schema))


def _measure_row(directory: Path, row_count: int, repeats: int) -> list[Any]:
    readings, store, output = (directory / n for n in ("readings.parquet", "daily.zarr", "a.npy"))
    _write_readings(readings, row_count)
    options = ("--group-by", "station", "--pivot", "time:hour", "--memory", "2GB", "--force", "-q")
    runs = [time_command(*URBANCHUNKS, "ingest", readings, "-o", store, *options, repeats=repeats)]
    profiles = zarr.open_array(store / "features", mode="r")[:]
    for script in (_PANDAS, _DUCKDB):
        runs.append(time_command(sys.executable, "-c", script, readings, output, repeats=repeats))
        np.testing.assert_allclose(profiles, np.load(output))
    readings.unlink()
    cells = [cell for run in runs for cell in run.time_and_memory]
    return [f"{row_count:,}", *cells, format_speedup(runs[1].seconds, runs[0].seconds)]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time daily profiles of 1,000 stations. The peers' profiles must equal ours."""
    row_counts, repeats = ((10**7,), 1) if inputs.quick else ((10**7, 10**8), 3)
    print_table(
        "Synthetic readings into hourly means, whole commands, with --memory 2GB",
        "readings | ours, s | memory | pandas, s | memory | DuckDB, s | memory | against pandas",
        (_measure_row(inputs.directory, row_count, repeats) for row_count in row_counts),
    )
