"""Benchmarks Lloyd's iterations, with every implementation starting from the same centres."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import dask.array
import numpy as np

import urbanchunks
from bench import peers
from bench.data import BenchmarkInputs, load_samples
from bench.timing import (
    format_relative_difference,
    format_speedup,
    print_table,
    run_in_subprocess,
    time_call,
    time_extra_iteration,
)

InitialCentres = dict[int, np.ndarray]
_BRIEF_STRIDE = 4  # an iteration takes time in proportion to the rows, once past the cache
_TIMED_ITERATIONS = 8


def draw_initial_centres(store: str, ks: tuple[int, ...]) -> InitialCentres:
    """Return k rows at random, for each k."""
    x = load_samples(store)
    return {k: x[np.random.default_rng(0).choice(len(x), k, False)].astype(float) for k in ks}


def fit_exact(store: str, start: np.ndarray, iterations: int) -> peers.CentresAndIterations:
    """Run `iterations` exact Lloyd iterations on `store`, and label every sample."""
    model = urbanchunks.KMeans(
        len(start), init=start, algorithm="exact", max_iter=iterations, tol=0
    )
    model.fit(urbanchunks.open_store(store)).labels_.compute()
    return model.cluster_centers_, model.n_iter_


def _measure_urbanchunks(
    store: str, starts: InitialCentres, count: int
) -> dict[int, tuple[float, np.ndarray]]:
    fit_exact(store, next(iter(starts.values())), 2)
    runs = {k: time_call(fit_exact, store, start, count) for k, start in starts.items()}
    return {
        k: (measurement.seconds * count / measurement.value[1], measurement.value[0])
        for k, measurement in runs.items()
    }


def _measure_peer(
    implementation: str, store: str, starts: InitialCentres, stride: int
) -> dict[int, float]:
    """Return the seconds for one iteration, excluding the peer's set-up."""
    if implementation == "dask-ml":
        x = dask.array.from_zarr(store, "features")
    else:
        x = np.ascontiguousarray(load_samples(store)[::stride])
    return {
        k: stride
        * time_extra_iteration(
            partial(peers.run_lloyd, implementation, x, start), _TIMED_ITERATIONS
        )
        for k, start in starts.items()
    }


def _compare_with_sklearn(
    store: str, start: np.ndarray, fitted: np.ndarray, count: int
) -> str | None:
    x = load_samples(store)
    peer_results = peers.run_lloyd("sklearn", x, start, count)[0]
    return format_relative_difference(
        *peers.compute_objectives(x, [fitted.astype(float), peer_results.astype(float)])
    )


def _iter_rows(inputs: BenchmarkInputs, name: str, count: int) -> Iterator[list[Any]]:
    store, stride = (
        run_in_subprocess(inputs.prepare_store, name),
        _BRIEF_STRIDE if inputs.brief else 1,
    )
    starts = run_in_subprocess(draw_initial_centres, store, inputs.ks)
    fitted = run_in_subprocess(_measure_urbanchunks, store, starts, count)
    peer_names = ["sklearn", "intelex"] + ["faiss"] * (not inputs.brief)
    peer_results = {
        implementation: run_in_subprocess(_measure_peer, implementation, store, starts, stride)
        for implementation in peer_names
    }
    is_matrix = not urbanchunks.info(store).get("extent")
    streamed = (
        run_in_subprocess(_measure_peer, "dask-ml", store, starts, 1)
        if is_matrix and not inputs.brief
        else None
    )
    for k, (seconds, centres) in fitted.items():
        durations = {
            implementation: count * results[k]
            for implementation, results in peer_results.items()
            if results
        }
        row = [name, k, seconds, durations.get("sklearn"), durations.get("intelex")]
        row.append(format_speedup(min(durations.values()), seconds))
        if not inputs.brief:
            row += [durations.get("faiss"), streamed and count * streamed[k]]
            row.append(run_in_subprocess(_compare_with_sklearn, store, starts[k], centres, count))
        yield row


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time our whole `exact` fit against the peers' iterations alone."""
    count = 10 if inputs.quick else 50
    header = "data | k | ours, s | scikit-learn, s | intelex, s | against the fastest in memory"
    print_table(
        f"{count} Lloyd iterations",
        header + " | faiss, s | dask-ml, s | objective against scikit-learn" * (not inputs.brief),
        (
            row
            for name in inputs.stores
            if name != "elevation"
            for row in _iter_rows(inputs, name, count)
        ),
    )
    rows = f" on 1/{_BRIEF_STRIDE} of the rows" * inputs.brief
    print(f"\nThe peers' times are scaled up from {_TIMED_ITERATIONS} iterations{rows}.")
