"""Default Fuzzy c-Means, with the sketch and without it."""

from typing import Any

from bench import peers
from bench.data import BenchmarkInputs, load_samples
from bench.timing import (
    format_relative_difference,
    format_speedup,
    print_table,
    run_in_subprocess,
    time_call,
)
from urbanchunks.engine.clustering.fit import fit_with_sampler
from urbanchunks.engine.clustering.iteration import compute_statistics
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.sampler import Sampler
from urbanchunks.engine.data.source_samples import open_samples
from urbanchunks.engine.storage.source import open_source


class _UnsketchedSampler(Sampler):
    def get_sketch(self, k: int, passes_saved: float) -> None:
        return None


def _fit_and_label(sampler_class: type[Sampler], store: str, k: int) -> tuple[Any, int]:
    """Fit, and make the pass that labelling takes."""
    sampler = sampler_class(open_samples(open_source(store)), k, 0)
    parameters = fit_with_sampler(METHODS["fcm"], sampler, FitOptions(k=k)).parameters
    compute_statistics(sampler.samples, parameters)
    return parameters, sampler.pass_count + 1


def _build_rows(name: str, store: str, ks: tuple[int, ...]) -> list[list[Any]]:
    _fit_and_label(Sampler, store, 2)
    runs = {
        k: [
            time_call(_fit_and_label, sampler_class, store, k)
            for sampler_class in (Sampler, _UnsketchedSampler)
        ]
        for k in ks
    }
    x, rows = load_samples(store), []
    for k, (sketched, unsketched) in runs.items():
        (sketched_fit, reads), (unsketched_fit, unsketched_reads) = sketched.value, unsketched.value
        scores = peers.compute_objectives(
            x, [sketched_fit.centres, unsketched_fit.centres], sketched_fit.m
        )
        objective = (
            format_relative_difference(*scores)
            if sketched_fit.m == unsketched_fit.m
            else f"m = {unsketched_fit.m:.4g} without"
        )
        durations = (
            sketched.seconds,
            reads,
            unsketched.seconds,
            unsketched_reads,
            format_speedup(unsketched.seconds, sketched.seconds),
        )
        rows.append([name, k, f"{sketched_fit.m:.4g}", *durations, objective])
    return rows


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time one seed on the wide stores."""
    wide = [name for name in inputs.stores if name in ("wide", "sorted")]
    print_table(
        "Default FCM, with its labelling pass",
        "data | k | m | time, s | reads | without the sketch, s | reads | speed-up | objective",
        (
            row
            for name in wide
            for row in run_in_subprocess(
                _build_rows, name, run_in_subprocess(inputs.prepare_store, name), inputs.ks
            )
        ),
    )
