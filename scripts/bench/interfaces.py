"""Every command and estimator method, on a small and a large input, locally and on a cluster."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import distributed

import urbanchunks
from bench.data import BenchmarkInputs
from bench.timing import URBANCHUNKS, print_table, run_in_subprocess, time_call, time_command


def _measure_commands(
    tiles: Path, directory: Path, scheduler_options: tuple[str, ...]
) -> dict[str, float]:
    store, result, other_output = (directory / name for name in ("cells.zarr", "result", "other"))
    cover, classes = directory / "cover", ("open=0,1", "raised=2,3,4")
    fcm, batched = ("--method", "fcm", "--memberships"), ("--method", "minibatch-fcm")
    jobs = {
        "ingest": ("ingest", tiles, "-o", store),
        "cluster": ("cluster", store, "-o", result),
        "cluster -k auto": ("cluster", store, "-k", "auto", "-o", other_output),
        "cluster --method fcm --memberships": ("cluster", store, *fcm, "-o", other_output),
        "cluster --method minibatch-fcm": ("cluster", store, *batched, "-o", other_output),
        "cluster --method gmm": ("cluster", store, "--method", "gmm", "-o", other_output),
        "cover": ("cover", store, "-o", cover),
        "label": ("label", result, *classes, "-o", other_output),
        "label --from": ("label", result, "--from", cover, "-o", other_output),
        "export": ("export", cover, "--min-area", 100, "-o", directory / "cover.gpkg"),
        "predict": ("predict", result, store, "-o", other_output),
        "compare -k 5 --methods kmeans,fcm": (
            "compare",
            store,
            "-k",
            5,
            "--methods",
            "kmeans,fcm",
            "-o",
            directory / "comparison",
        ),
    }
    seconds = {
        name: time_command(*URBANCHUNKS, *arguments, *scheduler_options, "--force", "-q").seconds
        for name, arguments in jobs.items()
    }
    assess = ("assess", cover, "--truth", cover, *scheduler_options, "-q")
    seconds["assess"] = time_command(*URBANCHUNKS, *assess).seconds
    for options in (), ("--verify",):
        arguments = (*URBANCHUNKS, "info", store, *options, "-q")
        seconds[" ".join(("info", *options))] = time_command(*arguments).seconds
    return seconds


def _measure_methods(store: Path) -> dict[str, float]:
    """Time each estimator method. A lazy output is summed, to compute it without storing it."""
    data, seconds = urbanchunks.open_store(store, scaled=True), {}
    for title in "KMeans", "FuzzyCMeans", "MiniBatchFuzzyCMeans", "GaussianMixture":
        estimator_class = getattr(urbanchunks, title)
        model = estimator_class(5, random_state=0).fit(data)
        for name in "fit", "partial_fit", "predict", "predict_proba", "transform", "score":
            if hasattr(model, name):
                call = time_call(partial(_compute_output, getattr(model, name), data))
                seconds[f"{estimator_class.__name__}.{name}"] = call.seconds
    return seconds


def _compute_output(method: Any, data: Any) -> None:
    output = method(data)
    if hasattr(output, "compute"):
        output.data.sum().compute()


def _iter_columns(inputs: BenchmarkInputs, large_tile_count: int) -> Iterator[dict[str, float]]:
    store = inputs.directory / "cells.zarr"
    for count in 1, large_tile_count:
        yield _measure_commands(
            inputs.write_shifted_tiles(count), inputs.directory, ()
        ) | run_in_subprocess(_measure_methods, store)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        distributed.Client(cluster),
    ):
        scheduler_options = ("--scheduler", cluster.scheduler_address)
        yield _measure_commands(
            inputs.write_shifted_tiles(large_tile_count), inputs.directory, scheduler_options
        ) | _measure_methods(store)


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time the default `terrain` features of one tile, and of many."""
    large_tile_count = 16 if inputs.quick else 400
    columns = list(_iter_columns(inputs, large_tile_count))
    print_table(
        "Each command and method, in seconds",
        f"job | 1 tile | {large_tile_count} tiles | "
        f"{large_tile_count} tiles on two worker processes",
        ([job, *(column[job] for column in columns)] for job in columns[0]),
    )
