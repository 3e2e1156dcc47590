"""`compare`: each method at each k, with its time, CPU, memory, quality and stability."""

import logging
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from urbanchunks.api import compare_dask_ml
from urbanchunks.api.arguments.compare import CompareArguments
from urbanchunks.api.command import command
from urbanchunks.api.compare_worker import (
    ComparisonContext,
    Trial,
    estimate_trial_memory,
    prepare_comparison,
    run_trial,
)
from urbanchunks.api.output_paths import check_output_not_nested
from urbanchunks.api.summaries import Comparison, TrialOutcome
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.selection import KRange, KSelection
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.runtime.scheduling import get_active_client
from urbanchunks.engine.storage.output_kinds import COMPARISON
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.engine.storage.source import SampleSource, open_source
from urbanchunks.errors import UserError
from urbanchunks.gis.features.compatibility import check_features_match
from urbanchunks.io import csv_writer
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.redaction import redact_all
from urbanchunks.report import pages
from urbanchunks.report.comparison_table import MIN_REPEATS_TO_RANK
from urbanchunks.results.models.registry import load_initial_centres
from urbanchunks.validation import validate_choice

_PAPER_K_VALUES, _PAPER_METHODS, _PAPER_M = (5, 10, 15, 20, 25), ("kmeans", "fcm"), 2.0
_ALL_METHODS = (*METHODS, compare_dask_ml.METHOD_NAME)
# Cosine's metrics are computed on unit-length rows, so it is compared only on request.
_DEFAULT_METHODS = tuple(name for name in _ALL_METHODS if name != "cosine")
_PARENT_PROCESS_BYTES = 200 * MB  # memory of this process while it waits for a trial
_MIN_STABLE_AGREEMENT = 0.8  # the adjusted Rand index that is usually called good


@command(CompareArguments)
def compare(arguments: CompareArguments, resources: Resources) -> Comparison:
    """Run each method at each k, in a process of its own, and write a table and a report.

    Returns
    -------
    dict
        The contents of `compare.json`. `runs` has the metrics of each method at each k, and
        `k_note` says whether `suggested_k` is a clear choice among those ks.

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> rng = np.random.default_rng(0)
    >>> np.save("rows.npy", rng.normal(size=(300, 2)) + 20 * rng.integers(3, size=(300, 1)))
    >>> comparison = urbanchunks.compare("rows.npy", k=3, methods="kmeans", seeds=2)
    >>> comparison["runs"][0]["seed_agreement"]
    1.0
    """
    centres, model_features = load_initial_centres(arguments.init)
    k_values = _to_unique_list(arguments.k, _PAPER_K_VALUES if centres is None else [len(centres)])
    methods = _to_unique_list(
        arguments.methods, _PAPER_METHODS if arguments.paper else _DEFAULT_METHODS
    )
    for method in methods:
        validate_choice(t"Each of {Option('methods')}", method, _ALL_METHODS)
    build_options = partial(
        FitOptions.from_options,
        arguments,
        m=_PAPER_M if arguments.paper and arguments.m == "auto" else arguments.m,
        algorithm="exact" if arguments.paper else arguments.algorithm,
        init=centres,
    )
    # `build_options` validates each k. NumPy's integers are not JSON-serialisable.
    k_range = KRange(tuple(sorted(int(build_options(k=k).k) for k in k_values)))
    with (
        Executor(resources) as executor,
        OutputTransaction(arguments.output, COMPARISON, arguments.force) as transaction,
    ):
        source = open_source(arguments.store)
        check_output_not_nested(transaction, source)
        if model_features:
            check_features_match(model_features, source.features, source.display_name)
        trial_resources = _allocate_trial_resources(executor, source, methods, k_range.max_k)
        transaction.begin("compare")
        context = ComparisonContext(source.location, trial_resources, transaction.scratch)
        includes_dask_ml = compare_dask_ml.METHOD_NAME in methods
        executor.start_stage("Choose initial centres")
        setup = _run_in_subprocess(
            partial(
                prepare_comparison,
                context,
                k_range,
                seed=arguments.seed,
                includes_dask_ml=includes_dask_ml,
            )
        )
        trials = []
        for options in (build_options(k=k) for k in k_range.candidates):
            trial_options = (
                replace(options, init=setup.initial_centres[options.k])
                if arguments.paper and arguments.init is None
                else options
            )
            for method in methods:
                executor.start_stage(f"{method}, k = {options.k}")
                run = partial(
                    run_trial, context, method, trial_options, dask_ml_chunks=setup.dask_ml_chunks
                )
                trials.append(_run_median_trial(run, arguments.repeats, arguments.seeds))
        comparison: Comparison = {
            "store": source.location,
            "comparison": transaction.location,
            "paper": arguments.paper,
            "repeats": arguments.repeats,
            "seeds": arguments.seeds,
            "suggested_k": setup.k_selection.k,
            "k_note": _describe_k_selection(setup.k_selection),
            "notes": _log_comparison_warnings(source, trials),
            "runs": [trial.to_json(_classify_trial(trial, trials)) for trial in trials],
        }
        sources = source.store.sources if source.store else []
        _write_comparison_files(comparison, transaction, arguments.title, sources)
    return cast(Comparison, redact_all(comparison))


def _to_unique_list[T](values: Any, default: Iterable[T]) -> list[T]:
    """Return one value or several as a list without repeats."""
    if isinstance(values, str):
        values = [part.strip() for part in values.split(",")]
    elif not isinstance(values, Iterable):
        values = [] if values is None else [values]
    return list(dict.fromkeys(values)) or list(default)


def _allocate_trial_resources(
    executor: Executor, source: SampleSource, methods: list[str], k: int
) -> Resources:
    """Return each trial's resources. Raise UserError if the largest exceeds the budget."""
    memory_estimate = max(
        (estimate_trial_memory(source, name, k) for name in [None, *methods]),
        key=lambda n: n.compute_peak_bytes(1),
    )
    replace(
        memory_estimate, driver_bytes=memory_estimate.driver_bytes + _PARENT_PROCESS_BYTES
    ).plan_thread_count(executor.memory_budget_bytes, 1)
    trial_resources = replace(
        executor.resources,
        memory=executor.memory_budget_bytes - _PARENT_PROCESS_BYTES,
        progress=False,
    )
    if not trial_resources.scheduler and (client := get_active_client()):
        address = client.scheduler_info()["address"]
        trial_resources = replace(
            trial_resources, scheduler=None if address.startswith("inproc") else address
        )
    if trial_resources.dashboard not in ("off", "auto") and not trial_resources.scheduler:
        log_note(
            f"Each run serves its own dashboard, at {trial_resources.dashboard} if that is free."
        )
    return trial_resources


def _run_in_subprocess[T](function: Callable[[], T]) -> T:
    """Run a call in a subprocess. multiprocessing would require a `__main__` guard."""
    command = [sys.executable, "-P", "-m", "urbanchunks.api.compare_worker"]
    process = subprocess.run(
        command, input=pickle.dumps(function), capture_output=True, check=False
    )
    if process.returncode:
        raise RuntimeError(
            f"A run ended with code {process.returncode}:\n{process.stderr.decode()}"
        )
    result: T | UserError = pickle.loads(process.stdout)
    if isinstance(result, UserError):
        raise result
    return result


def _run_median_trial(run_trial: Callable[..., Trial], repeat_count: int, seed_count: int) -> Trial:
    """Return the trial with the median time. Only the first trial also fits the other seeds."""
    trials = [
        _run_in_subprocess(partial(run_trial, n_seeds=1 if n else seed_count))
        for n in range(repeat_count)
    ]
    return replace(
        sorted(trials, key=lambda trial: trial.seconds)[(repeat_count - 1) // 2],
        repeat_seconds=tuple(trial.seconds for trial in trials),
        seed_agreement=trials[0].seed_agreement,
        min_seed_agreement=trials[0].min_seed_agreement,
    )


def _log_comparison_warnings(source: SampleSource, trials: list[Trial]) -> list[str]:
    """Log and return warnings about metrics that may mislead."""
    warnings, methods = [], {trial.method for trial in trials}
    unstable = [
        f"{trial.method} at k = {trial.k} ({trial.seed_agreement:.2f})"
        for trial in trials
        if trial.seed_agreement is not None and trial.seed_agreement < _MIN_STABLE_AGREEMENT
    ]
    if unstable:
        warnings.append(f"The clusters depend on the seed for {', '.join(unstable)}.")
    if "cosine" in methods and len(methods) > 1:
        warnings.append("Cosine's quality is that of unit-length rows, unlike the other methods'.")
    if compare_dask_ml.METHOD_NAME in methods and source.store and "weights" in source.store.arrays:
        warnings.append("dask-ml takes no sample weights, though its quality is judged with them.")
    for warning in warnings:
        log_note(warning, logging.WARNING)
    return warnings


def _classify_trial(trial: Trial, trials: list[Trial]) -> TrialOutcome:
    if trial.collapsed or not trial.converged:
        return "collapsed" if trial.collapsed else "not converged"
    other_seconds = [
        min(other.repeat_seconds)
        for other in trials
        if other is not trial and other.k == trial.k and other.converged and not other.collapsed
    ]
    can_rank = other_seconds and len(trial.repeat_seconds) >= MIN_REPEATS_TO_RANK
    return "fastest" if can_rank and max(trial.repeat_seconds) < min(other_seconds) else "converged"


def _describe_k_selection(selection: KSelection) -> str:
    if selection.is_well_separated:
        return f"Suggested k: {selection.k}, since the samples form that many separate groups."
    return selection.note


def _write_comparison_files(
    comparison: Comparison, transaction: OutputTransaction, title: str | None, sources: list[str]
) -> None:
    rows = [
        {k: v for k, v in run.items() if k != "quality"} | run["quality"]
        for run in comparison["runs"]
    ]
    header = list(dict.fromkeys(key for run in rows for key in run))
    with transaction.open_local_directory() as directory:
        csv_writer.write_csv_rows(
            directory / "compare.csv", [header, *([run.get(k) for k in header] for run in rows)]
        )
        pages.write_comparison_report(directory / "report.html", dict(comparison), title, sources)
    COMPARISON.write_metadata(transaction.staging, dict(comparison))
