"""Whole default K-Means fits with labels, beside peers that use all rows and peers that sample."""

import json
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean
from typing import Any

import numpy as np

import urbanchunks
from bench import chart, peers
from bench.data import BenchmarkInputs, load_samples
from bench.timing import (
    URBANCHUNKS,
    Measurement,
    evict_page_cache,
    format_relative_difference,
    format_speedup,
    print_table,
    run_in_subprocess,
    start_distributed_client,
    time_call,
    time_command,
)

SEEDS = (0, 1, 2)
_MAX_MINIBATCH_ROWS = 2_000_000  # at 25 million, one fit takes over five minutes
_TITLES = {
    "ours": "urbanchunks",
    "sample": "urbanchunks, sample",
    "faiss": "faiss",
    "subsample": f"scikit-learn on 1/{peers.SUBSAMPLE_STRIDE}, then predict",
    "minibatch": "MiniBatchKMeans",
    "sklearn": "scikit-learn",
    "intelex": "scikit-learn-intelex",
}
Runs = dict[int, list[Measurement]]  # by k, one for each seed


def fit_with_labels(store: Any, k: int, seed: int = 0, algorithm: str = "auto") -> np.ndarray:
    """Fit from the store, and bring every label into memory as the peers do."""
    model = urbanchunks.KMeans(k, algorithm=algorithm, random_state=seed)
    model.fit(urbanchunks.open_store(store) if isinstance(store, str) else store).labels_.compute()
    return model.cluster_centers_


def _measure_urbanchunks(store: str, ks: tuple[int, ...], brief: bool) -> dict[str, Runs]:
    def measure_seeds(data: Any, algorithm: str = "auto") -> Runs:
        return {k: [time_call(fit_with_labels, data, k, s, algorithm) for s in SEEDS] for k in ks}

    checked = urbanchunks.open_store(store)
    fit_with_labels(checked, ks[-1])
    runs = {"ours": measure_seeds(store), "sample": measure_seeds(store, "sample")}
    # An open store verifies each chunk once, so these fits exclude the checksum time.
    runs["checked"] = {
        k: [time_call(fit_with_labels, checked, k, seed) for seed in SEEDS] for k in ks[:1]
    }
    opened = [urbanchunks.open_store(store) for _ in SEEDS]
    runs["unchecked"] = {
        k: [time_call(fit_with_labels, opened[s], k, s) for s in SEEDS] for k in ks[:1]
    }
    if not brief:
        runs["cold"] = {
            k: [time_call(fit_with_labels, store, k)] for k in ks if evict_page_cache(store)
        }
        with start_distributed_client():
            runs["distributed"] = {k: [time_call(fit_with_labels, store, k)] for k in ks}
    return runs


def _measure_peer(name: str, store: str, ks: tuple[int, ...], seeds: tuple[int, ...]) -> Runs:
    x = load_samples(store)
    peers.fit_with_defaults(name, x[:5000], 2, 0)
    return {k: [time_call(peers.fit_with_defaults, name, x, k, seed) for seed in seeds] for k in ks}


def _compute_mean_objectives(store: str, runs: dict[str, Runs]) -> dict[tuple[str, int], float]:
    """Return the mean objective over the seeds."""
    fits = [
        (implementation, k, measurement)
        for implementation in runs
        if implementation in _TITLES
        for k in runs[implementation]
        for measurement in runs[implementation][k]
    ]
    scores = peers.compute_objectives(
        load_samples(store), [measurement.value.astype(float) for *_, measurement in fits]
    )
    by_seed = defaultdict(list)
    for (implementation, k, _), score in zip(fits, scores, strict=True):
        by_seed[implementation, k].append(score)
    return {key: mean(values) for key, values in by_seed.items()}


def _compare_on_subsample(store: str, peer_runs: Runs) -> list[list[Any]]:
    """Return our objective against scikit-learn's, on the rows that it alone was fitted to."""
    x, rows = peers.draw_subsample(load_samples(store)), []
    for k, runs in peer_runs.items():
        centres = [urbanchunks.KMeans(k, random_state=s).fit(x).cluster_centers_ for s in SEEDS]
        scores = peers.compute_objectives(
            x, [c.astype(float) for c in centres + [r.value for r in runs]]
        )
        rows.append(
            [
                f"{len(x):,}",
                k,
                format_relative_difference(mean(scores[: len(SEEDS)]), mean(scores[len(SEEDS) :])),
            ]
        )
    return rows


def _compute_optimum(store: str, k: int) -> float:
    """Return the minimum sum of squares, by kmeans1d's exact solver."""
    import kmeans1d

    x = load_samples(store)
    solved = np.array(kmeans1d.cluster(x[:, 0].tolist(), k).centroids)[:, None]
    return peers.compute_objectives(x, [solved])[0]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time default and `sample` fits beside each peer's defaults."""
    for name in inputs.stores:
        _report_store(inputs, name)


def _report_store(inputs: BenchmarkInputs, name: str) -> None:
    store, ks = run_in_subprocess(inputs.prepare_store, name), inputs.ks
    runs = run_in_subprocess(_measure_urbanchunks, store, ks, inputs.brief)
    command = _measure_command(inputs, store)
    plan = {"faiss": SEEDS, "subsample": SEEDS, "intelex": SEEDS[: 1 if inputs.brief else None]}
    if not inputs.brief:
        plan["sklearn"] = SEEDS
        if urbanchunks.info(store)["n_samples"] <= _MAX_MINIBATCH_ROWS:
            plan["minibatch"] = SEEDS
    for peer, seeds in plan.items():
        if timings := run_in_subprocess(_measure_peer, peer, store, ks, seeds):
            runs[peer] = timings
    scores = run_in_subprocess(_compute_mean_objectives, store, runs)
    seconds = {
        (implementation, k): mean(measurement.seconds for measurement in runs_by_k[k])
        for implementation, runs_by_k in runs.items()
        for k in runs_by_k
    }

    def iter_rows() -> Iterator[list[Any]]:
        for k in ks:
            for implementation in filter(runs.__contains__, _TITLES):
                duration_s, runs_by_k = seconds[implementation, k], runs[implementation][k]
                comparison = (
                    format_speedup(duration_s, seconds["ours", k]),
                    format_relative_difference(scores[implementation, k], scores["ours", k]),
                )
                yield [
                    k,
                    _TITLES[implementation],
                    len(runs_by_k),
                    duration_s,
                    *comparison,
                    runs_by_k[-1].formatted_peak,
                ]

    print_table(
        f"Default K-Means with labels: {name}",
        "k | fit | seeds | mean time, s | time against ours | objective against ours | peak memory",
        iter_rows(),
    )
    print(
        f"\nThe whole `cluster` command at k = {ks[-1]}: {command.seconds:.1f} s, "
        f"{command.formatted_peak}, "
        f"{json.loads(command.value)['passes']} reads of the full rows."
    )
    checksum_fraction = 1 - seconds["checked", ks[0]] / seconds["unchecked", ks[0]]
    print(f"Checksums take {checksum_fraction:.0%} of our fit at k = {ks[0]}.")
    for condition in filter(runs.__contains__, ("cold", "distributed")):
        print(
            f"Ours, {condition}:",
            ", ".join(f"{seconds[condition, k]:.3g} s" for k in runs[condition]),
        )
    if name == "elevation" and (optimum := run_in_subprocess(_compute_optimum, store, ks[0])):
        print(
            f"Against the optimum at k = {ks[0]}: "
            f"{format_relative_difference(scores['ours', ks[0]], optimum)}."
        )
    print_table(
        f"Both fitted to the subsample of {name} alone, as a mean over three seeds",
        "rows | k | our objective against scikit-learn's",
        run_in_subprocess(_compare_on_subsample, store, runs["subsample"]),
    )
    k, path = ks[-1], inputs.directory / f"time-and-objective-{name}.svg"
    points = {
        _TITLES[w]: (seconds[w, k], scores[w, k] / scores["ours", k] - 1)
        for w in _TITLES
        if w in runs
    }
    path.write_text(chart.render_objective_chart(f"{name.title()}, k = {k}", points), "utf-8")
    print(f"\nIts chart is {path}.", flush=True)


def _measure_command(inputs: BenchmarkInputs, store: str) -> Measurement:
    arguments = ("cluster", store, "-k", inputs.ks[-1], "-o", inputs.directory / "result")
    return time_command(*URBANCHUNKS, *arguments, "--force", "-q", "--json", repeats=3)
