"""The extremes, on synthetic groups: many clusters, and fits that take milliseconds."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import urbanchunks
from bench import peers
from bench.data import BenchmarkInputs, generate_blobs
from bench.timing import (
    Measurement,
    format_relative_difference,
    format_speedup,
    print_table,
    run_in_subprocess,
    select_median,
    time_call,
)
from urbanchunks.engine.clustering.memory_estimates import estimate_clustering_memory
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.storage.source import open_source
from urbanchunks.formatting import format_size

# Rows, features and k.
LARGE_K = ((100_000, 256, 1000), (100_000, 768, 1000))
SMALL = (
    (150, 4, 3),
    (2000, 2, 5),
    (10_000, 10, 8),
    (5000, 50, 10),
    (50_000, 3, 4),
    (20_000, 8, 20),
)
_SMALL_SEEDS = range(15)


def _generate_data(rows: int, features: int, k: int) -> np.ndarray:
    return generate_blobs(rows, features, 2 * k, 1, 6 / features**0.5)


def _fit_centres(implementation: str, x: np.ndarray, k: int, seed: int) -> np.ndarray:
    if implementation == "ours":
        return urbanchunks.KMeans(k, random_state=seed).fit(x).cluster_centers_
    return peers.fit_with_defaults(implementation, x, k, seed)


def _measure_case(implementation: str, case: tuple[int, int, int], seeds: range) -> Measurement:
    """Return the median time and the mean objective."""
    x, k = _generate_data(*case), case[2]
    _fit_centres(implementation, x[: 40 * min(k, 200)], min(k, 200), 0)
    runs = [time_call(_fit_centres, implementation, x, k, seed) for seed in seeds]
    scores = peers.compute_objectives(x, [measurement.value.astype(float) for measurement in runs])
    return Measurement(select_median(runs).seconds, runs[-1].peak_bytes, mean(scores))


def _measure_small_cases(implementation: str) -> list[Measurement]:
    """Return each case at the faster of one thread and all: threads can slow tiny fits."""
    with_all = [_measure_case(implementation, case, _SMALL_SEEDS) for case in SMALL]
    if implementation == "ours":
        return with_all
    with threadpool_limits(1):
        with_one = [_measure_case(implementation, case, _SMALL_SEEDS) for case in SMALL]
    return [
        min(pair, key=lambda measurement: measurement.seconds)
        for pair in zip(with_all, with_one, strict=True)
    ]


def _format_comparison(measured: Measurement, peer_measured: Measurement | None) -> list[Any]:
    if peer_measured is None:
        return [None] * 3
    return [
        peer_measured.seconds,
        format_speedup(peer_measured.seconds, measured.seconds),
        format_relative_difference(measured.value, peer_measured.value),
    ]


def _iter_large_k_rows(inputs: BenchmarkInputs) -> Iterator[list[Any]]:
    for case_index, (rows, features, k) in enumerate(LARGE_K):
        case = (rows // 10, features, k // 5) if inputs.quick else (rows, features, k)
        measured, faiss = (
            run_in_subprocess(_measure_case, implementation, case, range(1))
            for implementation in ("ours", "faiss")
        )
        sklearn = (
            None
            if inputs.brief and case_index
            else run_in_subprocess(_measure_case, "sklearn", case, range(1))
        )
        shape = f"{case[0]:,} x {features}"
        yield [
            shape,
            case[2],
            measured.seconds,
            *_format_comparison(measured, faiss),
            *_format_comparison(measured, sklearn),
        ]


def _format_minimum_budget(rows: int, features: int, k: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "x.npy")
        np.lib.format.open_memmap(path, "w+", "f4", (rows, features))
        return format_size(
            estimate_clustering_memory(open_source(path), METHODS["kmeans"], k).compute_peak_bytes(
                1
            )
        )


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time default fits with labels, on arrays in memory."""
    print_table(
        "Small fits, as the median time and the mean objective of 15 seeds",
        "data | k | ours, s | scikit-learn, s | speed-up | our objective against it",
        (
            [
                f"{case[0]:,} x {case[1]}",
                case[2],
                measured.seconds,
                *_format_comparison(measured, peer_measured),
            ]
            for case, measured, peer_measured in zip(
                SMALL,
                run_in_subprocess(_measure_small_cases, "ours"),
                run_in_subprocess(_measure_small_cases, "sklearn"),
                strict=True,
            )
        ),
    )
    print_table(
        "Many clusters, one seed",
        "data | k | ours, s | faiss, s | speed-up | our objective against it | "
        "scikit-learn, s | speed-up | our objective against it",
        _iter_large_k_rows(inputs),
    )
    minimum_budget = _format_minimum_budget(100_000, 768, 4096)
    print(f"\nThe minimum budget for 100,000 x 768 at k = 4096 is {minimum_budget}.")
