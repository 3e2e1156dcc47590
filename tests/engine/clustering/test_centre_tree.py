"""The quick fits of `algorithm="sample"` on wide rows, against scikit-learn and known groups."""

import dask
import numpy as np
import pytest
import sklearn.cluster
from factories import make_blobs
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from urbanchunks import KMeans

pytestmark = pytest.mark.slow


def make_diffuse_rows(row_count, n_features):
    rows = np.random.default_rng(0).standard_normal((row_count, n_features), "f4")
    return rows * np.linspace(0.5, 1.5, n_features, dtype="f4")


@pytest.mark.parametrize(("row_count", "k"), [(6000, 128), (40_000, 12)])
def test_sample_fit_of_diffuse_rows_is_near_scikit_learn(row_count, k):
    x = make_diffuse_rows(row_count, 130)
    x[5, 7] = np.nan
    with dask.config.set(scheduler="synchronous"):
        serial = KMeans(k, algorithm="sample", random_state=0).fit(x)
    model = KMeans(k, algorithm="sample", random_state=0).fit(x)
    assert_array_equal(model.cluster_centers_, serial.cluster_centers_)
    valid = np.delete(x, 5, axis=0)
    expected = sklearn.cluster.KMeans(k, init="random", max_iter=10, random_state=0).fit(valid)
    squared = cdist(valid, model.cluster_centers_, "sqeuclidean")
    assert squared.min(axis=1).sum() < 1.01 * expected.inertia_
    assert np.mean(np.delete(model.labels_, 5) == squared.argmin(axis=1)) > 0.9999


def test_sample_fit_finds_many_separated_groups():
    x, groups = make_blobs([20] * 150, 120, spread=3, dtype="f4")
    labels = KMeans(150, algorithm="sample", random_state=0).fit(x).labels_
    assert adjusted_rand_score(groups, labels) == 1


@pytest.mark.parametrize("k", [12, 128])
def test_sample_fit_finds_rare_distant_group_in_diffuse_rows(k):
    x = make_diffuse_rows(40_000, 130)
    x[30_000:30_010, 0] += 300
    labels = KMeans(k, algorithm="sample", random_state=0).fit(x).labels_
    assert np.flatnonzero(np.isin(labels, labels[30_000:30_010])).tolist() == [
        *range(30_000, 30_010)
    ]
