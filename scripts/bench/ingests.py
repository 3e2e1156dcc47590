"""Ingest beside rioxarray and laspy, and how time and memory grow with the number of cells."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import urbanchunks
from bench.data import BenchmarkInputs
from bench.timing import (
    URBANCHUNKS,
    format_speedup,
    print_table,
    run_in_subprocess,
    select_median,
    time_call,
    time_command,
)

_RIOXARRAY = """
import sys, glob, rioxarray, rioxarray.merge
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    read = lambda path: rioxarray.open_rasterio(path, masked=True, lock=False).load()
    georeference = lambda path: read(path).rio.write_crs(27700, inplace=True)
    tiles = list(pool.map(georeference, glob.glob(sys.argv[1] + "/*.asc")))
merged = rioxarray.merge.merge_arrays(tiles).to_dataset(name="elevation")
merged.drop_encoding().to_zarr(sys.argv[2], mode="w", zarr_format=2)
"""


def _iter_growth_rows(inputs: BenchmarkInputs) -> Iterator[list[Any]]:
    store, result = inputs.directory / "cells.zarr", inputs.directory / "result"
    for count in (4, 40) if inputs.quick else (40, 400, 4000):
        tiles = inputs.write_shifted_tiles(count)
        ingest_run = time_command(*URBANCHUNKS, "ingest", tiles, "-o", store, "--force", "-q")
        cluster_run = time_command(*URBANCHUNKS, "cluster", store, "-o", result, "--force", "-q")
        yield [f"{count * 250_000:,}", *ingest_run.time_and_memory, *cluster_run.time_and_memory]
        shutil.rmtree(store)
        shutil.rmtree(tiles)


def _measure_laz_ingest(clouds: Path, directory: Path, copies: int) -> list[Any]:
    """Time real LAZ files, repeated at shifted origins, against decoding them on all cores."""
    import laspy

    directory.mkdir(exist_ok=True)
    cloud = laspy.read(max(clouds.glob("*.laz"), key=lambda path: path.stat().st_size))
    for copy_index in range(copies):
        cloud.x += 300
        cloud.write(directory / f"{copy_index}.laz")

    def decode_clouds() -> None:
        for path in directory.glob("*.laz"):
            laspy.read(path, laz_backend=laspy.LazBackend.LazrsParallel)

    def ingest_clouds() -> None:
        urbanchunks.ingest(
            directory, directory.with_suffix(".zarr"), features="elevation", force=True
        )

    measured, peer_measured = (
        time_call(ingest_clouds, repeats=3).seconds,
        time_call(decode_clouds, repeats=3).seconds,
    )
    return [
        f"{copies * len(cloud.points):,}",
        measured,
        peer_measured,
        f"{measured / peer_measured:.2f}",
    ]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time the commands on many tiles."""
    count, store = 40 if inputs.quick else 400, inputs.directory / "cells.zarr"
    tiles = inputs.write_shifted_tiles(count)
    arguments = (
        *URBANCHUNKS,
        "ingest",
        tiles,
        "--features",
        "elevation",
        "-o",
        store,
        "--force",
        "-q",
    )
    script = (sys.executable, "-c", _RIOXARRAY, tiles, inputs.directory / "rio.zarr")
    # Interleaved, so that both see the same page cache state.
    paired_runs = [(time_command(*arguments), time_command(*script)) for _ in range(5)]
    measured, peer_measured = (select_median(runs) for runs in zip(*paired_runs, strict=True))
    print_table(
        f"Ingest of {count} .asc tiles as elevation, whole commands, the median of five",
        "ours, s | memory | rioxarray, s | memory | speed-up",
        [
            [
                *measured.time_and_memory,
                *peer_measured.time_and_memory,
                format_speedup(peer_measured.seconds, measured.seconds),
            ]
        ],
    )
    print_table(
        "Growth with default options, whole commands",
        "cells | ingest, s | memory | cluster, s | memory",
        _iter_growth_rows(inputs),
    )
    clouds = inputs.tiles.parent.parent / "clouds" / "delft"
    if inputs.is_real_data and clouds.is_dir():
        row = run_in_subprocess(
            _measure_laz_ingest, clouds, inputs.directory / "laz", 4 if inputs.quick else 40
        )
        print_table("Gridding LAZ", "points | ingest, s | laspy's decode, s | ratio", [row])
