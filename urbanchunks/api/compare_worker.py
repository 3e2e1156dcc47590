"""Comparison steps, each run in its own process to isolate its CPU and memory measurements."""

import pickle
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from urbanchunks.api import compare_dask_ml
from urbanchunks.api.summaries import TrialOutcome, TrialSummary
from urbanchunks.engine.clustering.coreset import draw_uniform_sample
from urbanchunks.engine.clustering.fit import fit_model
from urbanchunks.engine.clustering.init.kmeans_plusplus import select_seeds_with_swaps
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.memory_estimates import estimate_clustering_memory
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.parameters import ModelParameters
from urbanchunks.engine.clustering.passes import reduce_statistics
from urbanchunks.engine.clustering.preparation import open_fit_samples
from urbanchunks.engine.clustering.sampler import Sampler
from urbanchunks.engine.clustering.selection import KRange, KSelection
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Samples
from urbanchunks.engine.limits import get_pilot_row_count
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.runtime.monitor import Monitor
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage.source import SampleSource, open_source
from urbanchunks.errors import UserError

# Seeds are compared on about 16,000 rows, which gives the adjusted Rand index to about 0.01.
_PILOT_SAMPLE_MULTIPLE, _DRAWS_PER_ROW = 4, 16
Fitter = Callable[[FitOptions], tuple[FitResult[ModelParameters], int]]  # result and pass count


@dataclass(frozen=True)
class ComparisonContext:
    """The state shared by all trials of a comparison."""

    location: str
    resources: Resources
    scratch_directory: str


@dataclass(frozen=True)
class ComparisonSetup:
    """The values computed once, before any trial is timed."""

    k_selection: KSelection
    initial_centres: dict[int, np.ndarray]  # by k: centres that every method can share
    dask_ml_chunks: list[compare_dask_ml.CleanChunk]


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One method's metrics at one k: a row of the comparison."""

    method: str
    k: int
    m: float | None
    n_samples: int
    n_features: int
    objective: float
    converged: bool
    collapsed: bool
    iterations: int
    passes: int
    seconds: float
    cpu_percent: float
    peak_memory_bytes: int
    quality: dict[str, float | None]
    seed_agreement: float | None  # the mean adjusted Rand index between pairs of seeds
    min_seed_agreement: float | None
    repeat_seconds: tuple[float, ...] = ()  # of every repeat, of which `seconds` is the median

    def to_json(self, outcome: TrialOutcome) -> TrialSummary:
        """Return the entry of `compare.json`. Its keys are also the columns of `compare.csv`."""
        return {
            "method": self.method,
            "k": self.k,
            "m": self.m,
            "n_samples": self.n_samples,
            "n_features": self.n_features,
            "objective": self.objective,
            "converged": self.converged,
            "collapsed": self.collapsed,
            "iterations": self.iterations,
            "passes": self.passes,
            "seconds": self.seconds,
            "cpu_percent": self.cpu_percent,
            "peak_memory_bytes": self.peak_memory_bytes,
            "quality": self.quality,
            "seed_agreement": self.seed_agreement,
            "least_seed_agreement": self.min_seed_agreement,
            "outcome": outcome,
        }


def estimate_trial_memory(source: SampleSource, method: str | None, k: int) -> MemoryEstimate:
    """Estimate the memory of one trial, or of `prepare_comparison` if `method` is None."""
    if method is None:
        cleaning = replace(
            source, chunk_copy_count=source.chunk_copy_count + compare_dask_ml.CLEANING_COPIES
        )
        return estimate_clustering_memory(cleaning, METHODS["kmeans"], k, is_selecting_k=True)
    return (
        compare_dask_ml.estimate_fit_memory(source, k)
        if method == compare_dask_ml.METHOD_NAME
        else estimate_clustering_memory(source, METHODS[method], k)
    )


def prepare_comparison(
    context: ComparisonContext, k_range: KRange, *, seed: int, includes_dask_ml: bool
) -> ComparisonSetup:
    """Suggest a k, draw starting centres, and clean the samples for dask-ml."""
    source = open_source(context.location)
    memory_estimate = estimate_trial_memory(source, None, k_range.max_k)
    with (
        Executor(context.resources) as executor,
        executor.start_scheduler(memory_estimate, [context.location]),
    ):
        sampler = Sampler(open_fit_samples(source), k_range.max_k, seed)
        initial_centres = {
            k: select_seeds_with_swaps(sampler.coreset.sample, k, np.random.default_rng(seed))
            for k in k_range.candidates
        }
        chunks = (
            compare_dask_ml.write_clean_chunks(sampler.samples, context.scratch_directory)
            if includes_dask_ml
            else []
        )
        return ComparisonSetup(k_range.select_k(sampler), initial_centres, chunks)


def run_trial(
    context: ComparisonContext,
    method: str,
    options: FitOptions,
    *,
    n_seeds: int,
    dask_ml_chunks: list[compare_dask_ml.CleanChunk],
) -> Trial:
    """Time one fit. Quality metrics and fits from other seeds are excluded from the timing."""
    source = open_source(context.location)
    samples, memory_estimate = (
        open_fit_samples(source),
        estimate_trial_memory(source, method, options.k),
    )
    if method == compare_dask_ml.METHOD_NAME:
        fitter: Fitter = compare_dask_ml.build_fitter(samples, dask_ml_chunks)
    else:
        fitter = _build_fitter(METHODS[method], samples, context.scratch_directory)
    with (
        Executor(context.resources) as executor,
        executor.start_scheduler(memory_estimate, [context.location]),
    ):
        monitor = Monitor()
        fit_result, passes = fitter(options)
        usage = monitor.measure_usage()
        monitor.stop()
        assigner = fit_result.parameters.make_assigner(samples.dtype, samples.scale)
        statistics = reduce_statistics(samples, assigner, "assess", "describe")
        other_fits = [
            fitter(replace(options, seed=options.seed + n, init=None))[0] for n in range(1, n_seeds)
        ]
        agreements = (
            _compute_seed_agreements(samples, [fit_result, *other_fits]) if other_fits else []
        )
    return Trial(
        method=method,
        k=options.k,
        m=fit_result.parameters.fuzziness,
        n_samples=statistics.sample_count,
        n_features=samples.n_features,
        objective=statistics.objective,
        converged=fit_result.is_converged,
        collapsed=fit_result.is_collapsed,
        iterations=fit_result.iteration_count,
        passes=passes,
        seconds=usage["seconds"],
        cpu_percent=usage["cpu_percent"],
        peak_memory_bytes=usage["peak_memory_bytes"],
        quality=fit_result.parameters.compute_metrics(
            statistics, samples.dtype, samples.scale_factors
        ).validity_indices,
        seed_agreement=float(np.mean(agreements)) if agreements else None,
        min_seed_agreement=min(agreements, default=None),
    )


def _build_fitter(method: ClusteringMethod, samples: Samples, scratch_directory: str) -> Fitter:
    """Return a function that fits an urbanchunks method, with code preloaded as for dask-ml."""
    import dask.array  # noqa: F401

    warmup_sample = WeightedSample(
        np.arange(8, dtype=samples.dtype).reshape(4, 2), np.ones(4, samples.dtype)
    )
    fit_model(method, warmup_sample.as_single_chunk, FitOptions(k=2))

    def run(options: FitOptions) -> tuple[FitResult[ModelParameters], int]:
        summary = fit_model(
            method, samples, options, scratch_location=f"{scratch_directory}/sketch"
        )
        return summary.fit_result, summary.pass_count

    return run


def _compute_seed_agreements(
    samples: Samples, fit_results: list[FitResult[ModelParameters]]
) -> list[float]:
    """Return the adjusted Rand index of each pair of fits, on one uniform sample."""
    from sklearn.metrics import adjusted_rand_score

    rng = np.random.default_rng(0)
    sample = draw_uniform_sample(
        samples,
        _PILOT_SAMPLE_MULTIPLE * get_pilot_row_count(samples.n_features, samples.dtype),
        rng,
    ).sample
    rows = np.arange(len(sample.weights))
    # The adjusted Rand index is unweighted, so rows are repeated according to their weights.
    if np.ptp(sample.weights):
        probabilities = sample.weights.astype(float) / sample.weights.sum(dtype=float)
        rows = rng.choice(rows, _DRAWS_PER_ROW * len(rows), p=probabilities)
    assigners = (
        fit_result.parameters.make_assigner(samples.dtype, samples.scale)
        for fit_result in fit_results
    )
    labels = [assign(sample.values, labels=True).labels[rows] for assign in assigners]
    return [float(adjusted_rand_score(*pair)) for pair in combinations(labels, 2)]


def _run_pickled_call() -> None:
    """Run the pickled call on standard input, and write its pickled value or `UserError`."""
    call: partial[object] = pickle.load(sys.stdin.buffer)
    try:
        with redirect_stdout(sys.stderr):
            result = call()
    except UserError as error:
        result = UserError(error.message)
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _run_pickled_call()
