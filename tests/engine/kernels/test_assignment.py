"""The kernels against the formulas, written plainly in float64."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from factories import compute_memberships, compute_squared_distances
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from urbanchunks.engine.kernels import simd
from urbanchunks.engine.kernels.assigner import CentreAssigner
from urbanchunks.gis.kernels.number_parser import parse_numbers


def test_assignment_matches_worked_example():
    x = np.array([[0.0, 0], [0, 2], [10, 0], [np.nan, 1]])
    assignment = CentreAssigner(np.array([[0.0, 0], [7, 4]]), x.dtype)(
        x, sums="update", labels=True
    )
    assert assignment.labels.tolist() == [0, 0, 1, -1]
    assert assignment.statistics.objective == 29
    assert assignment.statistics.sample_count == 3
    assert assignment.statistics.offset_sums.tolist() == [[0, 2], [3, -4]]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("m", [1, 2, 1.5, 1.25, 1.37, 3.0])
@given(
    st.integers(1, 300),
    st.sampled_from([1, 2, 7, 16, 24, 25, 33, 64, 65, 130, 333, 601]),
    st.integers(1, 27),
    st.sampled_from("CF"),
    st.booleans(),
)
def test_assignment_matches_reference(dtype, m, n, d, k, order, weighted):
    rng = np.random.default_rng([n, d, k])
    x = np.array(rng.normal(100, 1, (n, d)), dtype, order=order)
    centres = rng.normal(100, 1, (k, d)).astype(dtype).astype(float)
    scale = rng.uniform(0.5, 2, d)
    valid = rng.random(n) > 0.2
    x[~valid, rng.integers(d)] = rng.choice([np.nan, np.inf, -np.inf])
    weights = rng.integers(0, 4, n).astype(float) if weighted else None
    assigner = CentreAssigner(centres, x.dtype, scale, m)
    assignment = assigner(
        x, weights, sums="update", labels=True, matrix="memberships" if m > 1 else "none"
    )

    v = x[valid] * scale
    c = centres * scale
    w = weights[valid] if weighted else np.ones(valid.sum())
    distances = compute_squared_distances(v, c)
    tolerance = 2e-4 if dtype == "f4" else 1e-10
    u = compute_memberships(v, c, m) if m > 1 else np.eye(k)[assignment.labels[valid]]
    fuzzy_weights = u**m * w[:, None]
    assert_array_equal(assignment.labels >= 0, valid)
    assert_allclose(
        distances[np.arange(len(v)), assignment.labels[valid]],
        distances.min(1),
        tolerance,
        tolerance,
    )
    assert assignment.statistics.sample_count == valid.sum()
    assert_allclose(
        assignment.statistics.objective, (fuzzy_weights * distances).sum(), tolerance, tolerance
    )
    assert_allclose(assignment.statistics.weight_sums, fuzzy_weights.sum(0), tolerance, tolerance)
    assert_allclose(
        assignment.statistics.offset_sums,
        fuzzy_weights.T @ v - fuzzy_weights.sum(0)[:, None] * c,
        tolerance,
        10 * tolerance,
    )
    if m > 1:
        assert_allclose(assignment.matrix[valid], u, tolerance, tolerance)
        assert np.isnan(assignment.matrix[~valid]).all()


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("d", [3, 70, 400])
def test_cluster_description_uses_nearest_centre(m, d):
    x = np.random.default_rng(d).normal(size=(2501, d))
    x[7, 1], centres = np.nan, x[:6] / 2
    sums = CentreAssigner(centres, x.dtype, m=m)(x, sums="describe").statistics
    valid = np.delete(x, 7, 0)
    labels = compute_squared_distances(valid, centres).argmin(axis=1)
    differences = [valid[labels == j] - centre for j, centre in enumerate(centres)]
    assert_allclose(
        sums.offset_sums, [difference.sum(axis=0) for difference in differences], atol=1e-9
    )
    assert_allclose(
        sums.squared_offset_sums, [(difference**2).sum(axis=0) for difference in differences]
    )
    assert_allclose(
        sums.distance_sums, [np.linalg.norm(difference, axis=1).sum() for difference in differences]
    )


def test_assignment_reports_max_membership_change():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(999, 5))
    old = rng.normal(size=(7, 5))
    new = old + 0.01 * rng.normal(size=old.shape)
    change = CentreAssigner(new, x.dtype, None, 2, old, 1.0)(
        x, sums="update"
    ).statistics.max_membership_change
    assert change == pytest.approx(
        np.abs(compute_memberships(x, new, 2) - compute_memberships(x, old, 2)).max()
    )


@pytest.mark.parametrize("m", [1.0001, 2, 50])
def test_memberships_are_finite_on_centre_and_at_extreme_m(m):
    x = np.array([[0, 0], [1, 1], [0.4, 0.4], [1e6, 0]], "f4")
    u = CentreAssigner(x[:2].astype(float), x.dtype, m=m)(x, matrix="memberships").matrix
    assert_allclose(u.sum(axis=1), 1, 1e-6)
    assert u[:2].tolist() == [[1, 0], [0, 1]]


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1),
    st.sampled_from([".9g", ".12e", ".3f"]),
)
def test_numbers_parse_as_python_parses_them(values, style):
    tokens = [format(value, style) for value in values]
    out = np.empty(len(" ".join(tokens)), np.float32)
    count, bad, _ = parse_numbers(np.frombuffer((" ".join(tokens) + "\n").encode(), np.uint8), out)
    assert count == len(values)
    assert bad == -1
    assert_array_equal(out[:count], np.array([float(token) for token in tokens], np.float32))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.uname().machine != "x86_64", reason="x86 only")
@pytest.mark.parametrize(
    ("cpu", "features", "register_bytes"),
    [("haswell", "+avx,+avx2,+fma", 32), ("x86-64", "+sse2", 16)],
)
def test_kernels_are_independent_of_simd_width(cpu, features, register_bytes):
    if register_bytes == simd.REGISTER_BYTES:
        pytest.skip("the other tests already run at this width")
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    arguments = [
        "-m",
        "pytest",
        "-q",
        "-n0",
        "-p",
        "no:cacheprovider",
        Path(__file__),
        Path(__file__).with_name("test_screening.py"),
        "-k",
        "matches_reference and (f4 or signs)",
    ]
    completed = subprocess.run(
        [sys.executable, *arguments], env=os.environ | settings, capture_output=True, check=False
    )
    assert completed.returncode == 0, completed.stdout.decode()


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 2])
def test_long_rows_keep_precision_in_distant_groups(m):
    rng = np.random.default_rng(0)
    offsets = np.repeat([[-1e4], [1e4]], 20, axis=0)
    x = (offsets + rng.normal(size=(40, 300))).astype("f4")
    centres = x[::5].astype(float)
    squared = CentreAssigner(centres, x.dtype, m=m)(x, matrix="squared").matrix
    assert_allclose(squared, ((x[:, None] - centres) ** 2).sum(axis=2), 1e-5)


@pytest.mark.slow
def test_long_rows_resolve_near_ties():
    rng = np.random.default_rng(0)
    direction = np.eye(300)[0]
    midpoint = np.rint(rng.normal(0, 8, 300))
    x = (midpoint + rng.normal(size=(500, 300)) * (1 - direction)).astype("f4")
    expected = rng.integers(2, size=500)
    x[:, 0] += np.where(expected, 1e-4, -1e-4)
    centres = np.array([midpoint - direction, midpoint + direction, -midpoint])
    assert_array_equal(CentreAssigner(centres, x.dtype)(x, labels=True).labels, expected)
