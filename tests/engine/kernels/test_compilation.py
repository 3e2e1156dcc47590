"""Kernel variants, their cache, and compilation in the background."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from dask.system import CPU_COUNT
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from processes import NO_DASHBOARD, DaskCluster, run_command, start_command
from scipy.spatial.distance import cdist

from urbanchunks.engine.kernels.pairwise import compute_squared_distances

MESSAGE = "compiling kernels"


def make_empty_cache_environment():
    return os.environ | {"NUMBA_CACHE_DIR": str(Path("cache").absolute())}


def run_and_count_children(*arguments):
    """Return a command's stderr, and the largest number of child processes that it had."""
    child_count, lines = 0, []
    with start_command(*arguments) as process:
        for line in process.stderr:
            lines.append(line)
            child_count = max(child_count, len(psutil.Process(process.pid).children()))
    assert process.returncode == 0, lines
    return "".join(lines), child_count


@pytest.mark.slow
def test_first_run_compiles_one_variant_of_each_kernel_and_second_run_none(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(Path("cache").absolute()))
    stderr, child_count = run_and_count_children(
        "demo", "--workers", 2, "--memory", "2GB", *NO_DASHBOARD
    )
    assert MESSAGE in stderr
    assert child_count == min(1, CPU_COUNT - 1)
    variant_counts = Counter(path.name.rpartition("_")[0] for path in Path("cache").rglob("*.nbc"))
    assert "assignment.assign_samples" in variant_counts
    assert set(variant_counts.values()) == {1}

    stderr, child_count = run_and_count_children("demo", "--force", *NO_DASHBOARD)
    assert MESSAGE not in stderr
    assert child_count == 0


@pytest.mark.slow
def test_progress_reports_compilation_on_remote_workers(town_store, tmp_path):
    run_command("cluster", town_store, "-o", "local", *NO_DASHBOARD)  # fills the client's cache
    with DaskCluster() as cluster:
        cluster.start_scheduler(tmp_path).start_worker(env=make_empty_cache_environment())
        assert MESSAGE in run_command("cluster", town_store, "--scheduler", cluster.address).stderr


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 9))
def test_squared_distances_match_scipy(row_count, other_row_count, n_features):
    generator = np.random.default_rng(0)
    points = generator.normal(5e5, 1, (row_count, n_features))
    other_points = generator.normal(5e5, 1, (other_row_count, n_features))
    expected = cdist(points, other_points, "sqeuclidean")
    assert_allclose(compute_squared_distances(points, other_points), expected, rtol=1e-12)
