"""Synthetic inputs unlike the four stores: other shapes, hard minima and small jobs."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr

import urbanchunks
from bench import peers
from bench.data import BenchmarkInputs, generate_blobs
from bench.timing import (
    URBANCHUNKS,
    format_relative_difference,
    format_speedup,
    print_table,
    run_in_subprocess,
    time_call,
    time_command,
)

# Rows, features, k, and the variant.
CASES = (
    (10_000, 10, 8, "small"),
    (4_000_000, 2, 2, ""),
    (300_000, 2, 300, ""),
    (2_000_000, 7, 12, "float64"),
    (1_000_000, 16, 40, "half NaN"),
    (1_000_000, 16, 8, "dask"),
    (500_000, 33, 100, ""),
    (500_000, 33, 10, "compressed zarr"),
    (200_000, 128, 3, ""),
    (100_000, 128, 300, ""),
    (100_000, 128, 20, "pure noise"),
    (40_000, 3000, 10, ""),
    (20_000, 3000, 10, "pure noise"),
)
_REPEATS = 5  # of each command
_SCRIPT = """
import sys, numpy, sklearn.cluster
model = sklearn.cluster.KMeans(int(sys.argv[2]), random_state=0).fit(numpy.load(sys.argv[1]))
numpy.savez(sys.argv[3], labels=model.labels_, centres=model.cluster_centers_)
"""


def _measure_case(rows: int, features: int, k: int, variant: str, directory: Path) -> list[Any]:
    x = generate_blobs(
        rows, features, 2 * k, 1, 0.0 if variant == "pure noise" else 6 / features**0.5
    )
    x = x.astype("f8") if variant == "float64" else x
    if variant == "half NaN":
        x[np.random.default_rng(0).random(rows) < 0.5, 3] = np.nan
    data: Any = da.from_array(x, (rows // 16, -1)) if variant == "dask" else x
    if variant == "compressed zarr":
        data = zarr.create_array(
            directory / "x.zarr", data=x, chunks=(rows // 16, features), overwrite=True
        )

    def load_matrix() -> np.ndarray:
        return x[~np.isnan(x).any(axis=1)] if variant == "half NaN" else np.asarray(data)

    model, peer_model = (
        urbanchunks.KMeans(k, random_state=0),
        peers.import_estimator("sklearn")(k, random_state=0),
    )
    urbanchunks.KMeans(2).fit(data)
    repeats = 5 if variant == "small" else 1
    durations = [
        time_call(function, repeats=count).seconds
        for function, count in (
            (lambda: np.asarray(model.fit(data).labels_), repeats),
            (lambda: np.asarray(model.predict(data)), 5),
            (lambda: peer_model.fit(load_matrix()), repeats),
            (lambda: peer_model.predict(load_matrix()), 5),
        )
    ]
    scores = peers.compute_objectives(
        load_matrix(), [model.cluster_centers_, peer_model.cluster_centers_]
    )
    return [
        durations[0],
        durations[2],
        format_speedup(durations[2], durations[0]),
        format_relative_difference(*scores),
        durations[1],
        format_speedup(durations[3], durations[1]),
    ]


def _count_recoveries(sizes: list[int], features: int) -> str:
    groups, recovery_count = np.repeat(np.arange(len(sizes)), sizes), 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        # Corners of a grid, so that every pair of groups is well apart.
        corners = rng.choice(6**features, len(sizes), replace=False)
        centres = 100.0 * np.column_stack(np.unravel_index(corners, (6,) * features))
        x = (centres[groups] + rng.standard_normal((len(groups), features))).astype("f4")
        labels = urbanchunks.KMeans(len(sizes), random_state=seed).fit(x).labels_
        recovery_count += (
            len(np.unique(labels * len(sizes) + groups)) == len(np.unique(labels)) == len(sizes)
        )
    return f"{recovery_count} of 20"


def _iter_command_rows(directory: Path, size_divisor: int) -> Iterator[list[Any]]:
    for rows, features, k in (
        (10_000, 10, 8),
        (4_000_000 // size_divisor, 7, 12),
        (400_000 // size_divisor, 128, 50),
    ):
        np.save(directory / "x.npy", generate_blobs(rows, features, 2 * k, 1, 6 / features**0.5))
        job = ("cluster", directory / "x.npy", "-k", k, "-o", directory / "result", "--force", "-q")
        script = (sys.executable, "-c", _SCRIPT, directory / "x.npy", k, directory / "x.npz")
        model, without_dashboard, peer_model = (
            time_command(*arguments, repeats=_REPEATS).seconds
            for arguments in (
                (*URBANCHUNKS, *job),
                (*URBANCHUNKS, *job, "--dashboard", "off"),
                script,
            )
        )
        yield [
            f"{rows:,} x {features}",
            k,
            model,
            without_dashboard,
            peer_model,
            format_speedup(peer_model, model),
            format_speedup(peer_model, without_dashboard),
        ]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time the cases that nothing was tuned for."""
    size_divisor = 10 if inputs.quick else 1
    cases = [(max(rows // size_divisor, 10_000), *rest) for rows, *rest in CASES]
    print_table(
        "Other shapes, against scikit-learn",
        "data | k | fit, s | theirs, s | speed-up | objective | predict, s | speed-up",
        (
            [
                f"{c[0]:,} x {c[1]} {c[3]}",
                c[2],
                *run_in_subprocess(_measure_case, *c, inputs.directory),
            ]
            for c in cases
        ),
    )
    print_table(
        "The command, against a scikit-learn script that imports, loads, fits and saves",
        "data | k | command, s | without the dashboard | script, s | "
        "speed-up | without the dashboard",
        _iter_command_rows(inputs.directory, size_divisor),
    )
    print(f"\n`--help` takes {time_command(*URBANCHUNKS, '--help').seconds:.2f} s.")
    hard_cases = {
        "50 groups of 2,000 in 3 features": ([2000 // size_divisor] * 50, 3),
        "100 groups of 2,000 in 8 features": ([2000 // size_divisor] * 100, 8),
        "12 groups, from 100,000 down to 48": ([100_000 >> halvings for halvings in range(12)], 4),
    }
    print_table(
        "Hard minima",
        "data | seeds that find every group",
        ([name, run_in_subprocess(_count_recoveries, *case)] for name, case in hard_cases.items()),
    )
