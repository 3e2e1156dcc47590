"""The cases too large for the tests: budgets measured from outside, and data larger than RAM."""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bench.data import BenchmarkInputs, generate_blobs
from bench.timing import (
    URBANCHUNKS,
    evict_page_cache,
    print_table,
    run_in_subprocess,
    time_call,
    time_command,
)
from urbanchunks.formatting import format_size

_BLOCK_ROWS = 10_000


def _write_matrix(path: Path, rows: int, dtype: str) -> None:
    blocks = (
        generate_blobs(10 * _BLOCK_ROWS, 1000, 40, 0, 0.15)
        .astype(dtype)
        .reshape(10, _BLOCK_ROWS, -1)
    )
    with path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (rows, 1000)}
        np.lib.format.write_array_header_1_0(file, header)
        for block_index in range(rows // _BLOCK_ROWS):
            file.write((blocks[block_index % 10] + block_index * 1e-4).data)


def _write_cloud(path: Path, points: int) -> None:
    import laspy

    header, rng = laspy.LasHeader(point_format=1), np.random.default_rng(0)
    with laspy.open(path, "w", header=header) as writer:
        for strip in range(points // 1_000_000):
            batch = laspy.ScaleAwarePointRecord.zeros(1_000_000, header=header)
            batch.x, batch.y = (
                rng.uniform(0, 3000, len(batch)),
                rng.uniform(0, 30, len(batch)) + 30 * strip,
            )
            batch.z = rng.uniform(10, 20, len(batch))
            writer.write_points(batch)


def _iter_budget_rows(inputs: BenchmarkInputs, size_divisor: int) -> Iterator[list[Any]]:
    directory = inputs.directory
    matrix, store, cloud = (
        directory / "large.npy",
        directory / "large.zarr",
        directory / "large.las",
    )

    def build_row(job: str, *arguments: Any) -> list[Any]:
        measurement = time_command(*URBANCHUNKS, *arguments, "--force", "-q")
        return [job, measurement.seconds, measurement.formatted_peak]

    def iter_cluster_rows(
        name: str, ks: tuple[int, ...], *extra_arguments: Any
    ) -> Iterator[list[Any]]:
        for method in ("kmeans", "fcm", "minibatch-fcm"):
            for k in ks:
                arguments = (
                    "cluster",
                    store,
                    "-o",
                    directory / "result",
                    "--method",
                    method,
                    "-k",
                    k,
                )
                yield build_row(f"{name}: {method}, k = {k}", *arguments, *extra_arguments)

    area = f"528000,{187_000 - 2 * inputs.side_cells},{528_000 + 2 * inputs.side_cells},187000"
    yield build_row(
        "neighbourhood:1000: ingest",
        "ingest",
        inputs.tiles,
        "--features",
        "neighbourhood:1000",
        "--area",
        area,
        "-o",
        store,
    )
    yield from iter_cluster_rows("neighbourhood:1000", (5, 25))
    run_in_subprocess(_write_matrix, matrix, 1_000_000 // size_divisor, "f8")
    for workers in (2, 8):
        name, limits = (
            f"float64, 1 GB, {workers} workers",
            ("--memory", "1GB", "--workers", workers),
        )
        yield build_row(f"{name}: ingest", "ingest", matrix, "-o", store, *limits)
        yield from iter_cluster_rows(name, (5,) if workers == 2 else (25,), *limits)
    matrix.unlink()
    run_in_subprocess(_write_cloud, cloud, 100_000_000 // size_divisor)
    yield build_row(
        f"{100 // size_divisor} million points, 1 GB: ingest",
        "ingest",
        cloud,
        "-o",
        store,
        "--memory",
        "1GB",
        "--workers",
        8,
    )
    cloud.unlink()
    shutil.rmtree(store)


def _report_beyond_ram(directory: Path, size_divisor: int) -> None:
    rows = (
        int(1.3 * psutil.virtual_memory().total / size_divisor / 4000 / _BLOCK_ROWS) * _BLOCK_ROWS
    )
    matrix, store = directory / "beyond.npy", directory / "beyond.zarr"
    run_in_subprocess(_write_matrix, matrix, rows, "f4")
    time_command(*URBANCHUNKS, "ingest", matrix, "-o", store, "--force", "-q")
    matrix.unlink()

    def read_all() -> None:
        buffer = bytearray(32 << 20)
        for path in (store / "features").iterdir():
            with path.open("rb", buffering=0) as file:
                file.readinto(buffer)

    evict_page_cache(store)
    disk = rows * 4000 / time_call(read_all).seconds
    evict_page_cache(store)
    measurement = time_command(
        *URBANCHUNKS, "cluster", store, "-o", directory / "result", "--force", "-q", "--json"
    )
    passes = json.loads(measurement.value)["passes"]
    print_table(
        "A store larger than RAM",
        "size | plain read, per second | cluster, s | passes | per second, in each pass | memory",
        [
            [
                format_size(rows * 4000),
                format_size(disk),
                measurement.seconds,
                passes,
                format_size(rows * 4000 * passes / measurement.seconds),
                measurement.formatted_peak,
            ]
        ],
    )
    shutil.rmtree(store)


def _measure_lazy_pass(size_divisor: int) -> list[Any]:
    """Run one pass over a generated matrix, with the scheduler in this process."""
    import dask.array as da
    import distributed
    from distributed.diagnostics.plugin import SchedulerPlugin

    from urbanchunks import KMeans
    from urbanchunks.engine.runtime.monitor import Monitor

    class FirstResult(SchedulerPlugin):
        time_s = 0.0

        def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
            FirstResult.time_s = FirstResult.time_s or (finish == "memory") * time.perf_counter()

    def generate_block(block_id: tuple[int, int]) -> np.ndarray:
        row = np.random.default_rng(block_id[0]).random(1000, np.float32)
        return np.broadcast_to(row, (31_250, 1000))

    x = da.map_blocks(
        generate_block,
        chunks=((31_250,) * (4000 // size_divisor), (1000,)),
        meta=np.empty((0, 0), "f4"),
    )
    model = KMeans(5).fit(generate_blobs(100, 1000, 5, 0))
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster),
    ):
        cluster.scheduler.add_plugin(FirstResult())
        monitor = Monitor()
        model.score(x)
        memory = [point["memory_bytes"] for point in monitor.trace]
        memory_samples = [
            format_size(memory[len(memory) * percent // 100]) for percent in (25, 50, 99)
        ]
        return [
            format_size(x.nbytes),
            FirstResult.time_s - monitor.start_time,
            monitor.elapsed_s,
            *memory_samples,
        ]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Run the large cases. They need free disk of three times the machine's RAM."""
    size_divisor = 10 if inputs.quick else 1
    print_table(
        "Memory, measured from outside",
        "job | seconds | peak",
        _iter_budget_rows(inputs, size_divisor),
    )
    _report_beyond_ram(inputs.directory, size_divisor**2)
    print_table(
        "One pass over a lazily generated matrix, and the memory of the client with the scheduler",
        "size | to the first result, s | the pass, s | a quarter in | half way | at the end",
        [run_in_subprocess(_measure_lazy_pass, size_divisor)],
    )
