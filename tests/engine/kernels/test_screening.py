"""The screened search for nearest centres, against every distance in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from urbanchunks.engine.kernels.assigner import CentreAssigner

pytestmark = pytest.mark.slow

GENERATORS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "offset": lambda rng, shape: rng.normal(1000, 1, shape),
    "signs": lambda rng, shape: rng.choice([-1.0, 1.0], shape),  # codes reach the norm limits
    "heavy_tails": lambda rng, shape: rng.standard_t(3, shape),
    "small": lambda rng, shape: rng.normal(0, 1e-12, shape),
}


@pytest.mark.parametrize("distribution", GENERATORS)
@pytest.mark.parametrize(("k", "n_features"), [(97, 48), (130, 131), (200, 770)])
def test_screening_matches_reference(distribution, k, n_features):
    rng = np.random.default_rng([k, n_features])
    x = GENERATORS[distribution](rng, (k + 111, n_features)).astype("f4")
    centres, scale = x[:k].astype(float), rng.uniform(0.9, 1.1, n_features)
    x[1::2] *= -1 if distribution == "signs" else 1
    neighbours = CentreAssigner(centres, x.dtype, scale).screen_centres(x, 3)
    squared = cdist(x * scale, centres * scale, "sqeuclidean")
    expected = np.sort(squared, axis=1)[:, :3]
    assert_allclose(np.take_along_axis(squared, neighbours.labels, 1), expected, 1e-5)
    assert_allclose(neighbours.squared_distances, expected, 1e-5)


def test_screened_statistics_match_float64_kernel():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(333, 70)).astype("f4")
    centres, weights = x[:64] / np.float64(2), rng.integers(0, 4, len(x)).astype(float)
    x[[3, 100, 332], [0, 5, 69]] = np.nan, np.inf, -np.inf
    assert CentreAssigner(centres, x.dtype).screen_centres(x, 2)
    screened, expected = (
        CentreAssigner(centres, np.dtype(dtype))(
            x, weights, sums="describe", labels=True, nearest=True
        )
        for dtype in ("f4", "f8")
    )
    assert_array_equal(screened.labels, expected.labels)
    assert_allclose(screened.nearest_squared_distances, expected.nearest_squared_distances, 1e-5)
    for name, value in vars(expected.statistics).items():
        assert_allclose(getattr(screened.statistics, name), value, 1e-5, 1e-5, err_msg=name)


def test_screening_gives_ties_the_lower_label():
    x = np.random.default_rng(0).normal(size=(50, 64)).astype("f4")
    assigner = CentreAssigner(np.tile(x, (3, 1)).astype(float), x.dtype)
    assert_array_equal(assigner.screen_centres(x, 1).labels[:, 0], np.arange(50))


def test_assignment_is_exact_where_bounds_exclude_few_centres():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(400, 64)) + rng.choice([-1e3, 1e3], (400, 1))).astype("f4")
    assigner = CentreAssigner(x[:80].astype(float), x.dtype)
    assert assigner.screen_centres(x, 1) is None
    assert_array_equal(assigner(x, labels=True).labels, cdist(x, x[:80]).argmin(axis=1))


@pytest.mark.parametrize("sums", ["none", "update", "describe"])
def test_screened_statistics_merge_with_unscreened(sums):
    x = np.random.default_rng(0).normal(size=(99, 64)).astype("f4")
    assigner = CentreAssigner(x[:50].astype(float), x.dtype)
    screened, unscreened = (assigner(rows, sums=sums).statistics for rows in (x, x.copy("F")))
    total = screened + unscreened
    assert total.objective == pytest.approx(2 * cdist(x, x[:50], "sqeuclidean").min(axis=1).sum())
    assert_allclose(total.offset_sums, 2 * unscreened.offset_sums, atol=1e-4)
