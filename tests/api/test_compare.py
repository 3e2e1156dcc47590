"""`compare`, and what it writes."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from factories import (
    make_blobs,
)
from numpy.testing import assert_allclose
from processes import run_command

import urbanchunks
from urbanchunks.api.compare import _classify_trial
from urbanchunks.cli.printing import format_comparison


@pytest.mark.slow
def test_compare_runs_every_method_at_reported_min_budget():
    x = make_blobs([700] * 3, 4)[0]
    x[5] = np.nan
    np.save("x.npy", x)
    arguments = "compare", "x.npy", "-k", "3", "--dashboard", "off", "--json", "--memory"
    min_budget = re.search(r"--memory (\w+)", run_command(*arguments, "100MB", exit_code=2).stderr)[
        1
    ]
    completed = run_command(*arguments, min_budget)
    runs = json.loads(completed.stdout)["runs"]
    assert [run["method"] for run in runs] == ["kmeans", "fcm", "minibatch-fcm", "gmm", "dask-ml"]
    assert_allclose([run["quality"]["sum_of_squares"] for run in runs], runs[0]["objective"], 1e-3)
    assert all(run["n_samples"] == 2099 and run["peak_memory_bytes"] > 0 for run in runs)
    assert len(pd.read_csv("comparison/compare.csv")) == 5


@pytest.mark.slow
def test_compare_reports_collapsed_runs():
    np.save("x.npy", make_blobs([500] * 4, 100, spread=0.5)[0])
    comparison = urbanchunks.compare("x.npy", k=[6, 4], paper=True)
    assert comparison["suggested_k"] == 4
    assert "Suggested k: 4" in format_comparison(comparison)
    assert [run["k"] for run in comparison["runs"]] == [4, 4, 6, 6]
    assert [(run["m"], run["outcome"]) for run in comparison["runs"]] == [
        (None, "converged"),
        (2, "collapsed"),
    ] * 2


@pytest.mark.slow
def test_compare_reports_seed_disagreement():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 20_000)
    np.save("ring.npy", np.c_[np.cos(angles), np.sin(angles)])
    options = {"algorithm": "exact", "max_iter": 3, "seeds": 5}
    comparison = urbanchunks.compare("ring.npy", k=3, methods="kmeans", **options)
    (run,) = comparison["runs"]
    assert 0 < run["least_seed_agreement"] < run["seed_agreement"] < 0.8
    assert "depend on the seed for kmeans at k = 3" in comparison["notes"][0]
    assert "no clear k" in comparison["k_note"]
    text = format_comparison(comparison)
    assert "Suggested" not in text
    assert all(part in text for part in ("no clear k", "ring.npy", "higher is better"))


@pytest.mark.parametrize(
    ("seconds", "other_seconds", "expected"),
    [
        ((1,), (9,), "converged"),
        ((1, 1, 2), (3, 3, 4), "fastest"),
        ((1, 1, 3.5), (3, 4, 4), "converged"),
    ],
)
def test_fastest_needs_repeated_times_that_do_not_overlap(seconds, other_seconds, expected):
    trials = [
        SimpleNamespace(k=2, converged=True, collapsed=False, repeat_seconds=times)
        for times in (seconds, other_seconds)
    ]
    assert [_classify_trial(trial, trials) for trial in trials] == [expected, "converged"]


def test_compare_rejects_init_with_other_features():
    for name, columns in (("a", ["noise", "dust"]), ("b", ["height", "slope"])):
        pd.DataFrame(make_blobs([20] * 2, 2)[0], columns=columns).to_csv(f"{name}.csv", index=False)
        urbanchunks.ingest(f"{name}.csv", f"{name}.zarr")
    urbanchunks.cluster("a.zarr", k=2)
    with pytest.raises(urbanchunks.UserError, match="noise"):
        urbanchunks.compare("b.zarr", init="clusters")
