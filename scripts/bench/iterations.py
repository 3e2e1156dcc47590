"""FCM's iterations, default FCM against exact, and scaling over threads."""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import dask.array
import numpy as np

import urbanchunks
from bench import peers
from bench.data import BenchmarkInputs, load_samples
from bench.fits import fit_with_labels
from bench.lloyd import InitialCentres, draw_initial_centres
from bench.timing import (
    format_relative_difference,
    format_speedup,
    print_table,
    run_in_subprocess,
    start_distributed_client,
    time_call,
    time_extra_iteration,
)

KS = (5, 25)


def _fit_exact(
    store: str, start: np.ndarray, m: float, iterations: int
) -> peers.CentresAndIterations:
    model = urbanchunks.KMeans(tol=0) if m == 1 else urbanchunks.FuzzyCMeans(m=m, tol=1e-30)
    model.set_params(n_clusters=len(start), init=start, algorithm="exact", max_iter=iterations)
    with warnings.catch_warnings(action="ignore"):  # an iteration costs the same if it collapses
        model.fit(urbanchunks.open_store(store))
    return model.cluster_centers_, model.n_iter_


def _measure_fcm_iteration(
    implementation: str, store: str, starts: InitialCentres, m: float
) -> dict[int, float]:
    if implementation in ("ours", "distributed"):
        with start_distributed_client() if implementation == "distributed" else dask.config.set():
            return {
                k: time_extra_iteration(partial(_fit_exact, store, starts[k], m), 10) for k in KS
            }
    x = load_samples(store)
    if implementation == "numpy":
        return {
            k: time_extra_iteration(partial(peers.run_numpy_fcm, x, starts[k], m), 4) for k in KS
        }
    part = x[::10].astype(float)  # the whole would not fit in memory
    return {k: 10 * time_extra_iteration(partial(peers.run_skfuzzy_fcm, part, k, m), 3) for k in KS}


def _compute_store_objectives(store: str, fits: list[np.ndarray], m: float = 1) -> list[float]:
    return peers.compute_objectives(
        load_samples(store), [centres.astype(float) for centres in fits], m
    )


def _compare_fcm_fits(store: str, k: int) -> list[Any]:
    data = urbanchunks.open_store(store)
    urbanchunks.FuzzyCMeans(2).fit(data)
    default_fit = time_call(urbanchunks.FuzzyCMeans(k, random_state=0).fit, data)
    # Each algorithm finds its own minimum, so its centres may collapse at another m.
    # They are compared at the highest m at which neither collapses.
    exact_m = urbanchunks.FuzzyCMeans(k, algorithm="exact", random_state=0).fit(data).m_
    shared = {"n_clusters": k, "m": min(default_fit.value.m_, exact_m), "random_state": 0}
    if exact_m < default_fit.value.m_:
        default_fit = time_call(urbanchunks.FuzzyCMeans(**shared).fit, data)
    minibatch_fit = time_call(urbanchunks.MiniBatchFuzzyCMeans(**shared).fit, data)
    exact = time_call(urbanchunks.FuzzyCMeans(algorithm="exact", **shared).fit, data)
    with start_distributed_client():
        distributed_fit = time_call(urbanchunks.FuzzyCMeans(k, random_state=0).fit, data)
    default_objective, minibatch_objective, exact_objective = _compute_store_objectives(
        store,
        [measurement.value.cluster_centers_ for measurement in (default_fit, minibatch_fit, exact)],
        shared["m"],
    )
    return [
        shared["m"],
        default_fit.seconds,
        distributed_fit.seconds,
        exact.seconds,
        exact.value.n_iter_,
        format_speedup(exact.seconds, default_fit.seconds),
        format_relative_difference(default_objective, exact_objective),
        minibatch_fit.seconds,
        format_relative_difference(minibatch_objective, default_objective),
    ]


def _iter_thread_rows(store: str, start: np.ndarray) -> Iterator[list[Any]]:
    jobs = {
        "default fit": partial(fit_with_labels, store, len(start)),
        "10 iterations": partial(_fit_exact, store, start, 1, 10),
    }
    for job, function in jobs.items():
        seconds = []
        for count in (1, 2):
            with dask.config.set(num_workers=count):
                seconds.append(time_call(function, repeats=3).seconds)
        serial = max(0.0, 2 * seconds[1] / seconds[0] - 1)
        yield [
            job,
            *seconds,
            f"{seconds[0] / seconds[1]:.2f}x",
            f"{serial:.0%}",
            format_speedup(1, serial + (1 - serial) / 8),
        ]


def _list_thread_rows(store: str, start: np.ndarray) -> list[list[Any]]:
    return list(_iter_thread_rows(store, start))


def _measure_hardware() -> tuple[float, float]:
    """Return the machine's float32 multiply-adds and bytes read, per second, on all cores."""
    from concurrent.futures import ThreadPoolExecutor

    from dask.system import CPU_COUNT

    square, parts = np.ones((4000, 4000), "f4"), np.ones((CPU_COUNT, 2**28 // CPU_COUNT), "f4")
    products = 4000**3 / time_call(np.matmul, square, square, repeats=3).seconds
    time.sleep(0.5)  # until BLAS's threads stop spinning
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return products, parts.nbytes / time_call(
            lambda: list(pool.map(np.max, parts)), repeats=3
        ).seconds


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time iterations on Wide and Tall."""
    stores = {name: run_in_subprocess(inputs.prepare_store, name) for name in ("wide", "tall")}
    starts = {
        name: run_in_subprocess(draw_initial_centres, store, KS) for name, store in stores.items()
    }
    products, bandwidth = run_in_subprocess(_measure_hardware)
    print(
        f"\nThis machine does {2e-9 * products:.0f} GFLOP/s in sgemm, "
        f"and reads {1e-9 * bandwidth:.0f} GB/s."
    )

    def iter_fcm_rows() -> Iterator[list[Any]]:
        for name, store in stores.items():
            cases = (("ours", 2), ("distributed", 2), ("ours", 1.37), ("numpy", 2), ("skfuzzy", 2))
            runs = [
                run_in_subprocess(_measure_fcm_iteration, implementation, store, starts[name], m)
                for implementation, m in cases
            ]
            for k in KS:
                durations = [results and results[k] for results in runs]
                yield [
                    name,
                    k,
                    *durations,
                    format_speedup(durations[3], durations[0]),
                    format_speedup(durations[4], durations[0]),
                ]

    print_table(
        "One FCM iteration, in seconds",
        "data | k | ours | distributed | ours, m = 1.37 | NumPy | scikit-fuzzy | "
        "against NumPy | against scikit-fuzzy",
        iter_fcm_rows(),
    )
    print_table(
        "Default and mini-batch FCM against exact, at the same m",
        "data | k | m | default, s | distributed | exact, s | its iterations | speed-up | "
        "objective against exact | mini-batch, s | its objective against default",
        (
            [name, k, *run_in_subprocess(_compare_fcm_fits, store, k)]
            for name, store in stores.items()
            for k in KS
        ),
    )
    print_table(
        "One and two threads, k = 25",
        "data | job | 1 thread, s | 2 threads, s | speed-up | serial fraction | "
        "predicted on 8 cores",
        (
            [name, *row]
            for name, store in stores.items()
            for row in run_in_subprocess(_list_thread_rows, store, starts[name][25])
        ),
    )
