"""Mixtures, cosine K-Means and choosing k, against independent references."""

import faiss
import numpy as np
import pytest
import sklearn.mixture
import zarr
from factories import make_blobs, read_labels
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize, scale

import urbanchunks
from urbanchunks import GaussianMixture, KMeans, UserError


@pytest.mark.parametrize(("kind", "features"), [("full", 1), ("full", 5), ("diag", 40)])
def test_exact_em_follows_scikit_learn(kind, features):
    x = make_blobs([301, 200, 100], features, spread=2 / features**0.5)[0] + 50
    unit = np.eye(features) if kind == "full" else np.ones(features)
    start = {
        "n_components": 3,
        "covariance_type": kind,
        "means_init": x[[0, 400, 600]],
        "weights_init": [0.2, 0.3, 0.5],
        "precisions_init": np.array([unit] * 3),
    }
    actual = GaussianMixture(algorithm="exact", **start).fit(x)
    expected = sklearn.mixture.GaussianMixture(**start).fit(x)
    assert actual.n_iter_ == expected.n_iter_
    for name in ("means_", "weights_", "covariances_", "precisions_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-7, 1e-9)
    for name in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        assert_allclose(getattr(actual, name)(x), getattr(expected, name)(x), 1e-7, 1e-8)


def test_mixture_treats_weights_as_repeats_and_skips_missing():
    x = make_blobs([100] * 2, 3, spread=1)[0]
    weights = np.arange(200) % 3
    model = GaussianMixture(2, init=x[[0, 199]], algorithm="exact")
    expected = model.fit(np.repeat(x, weights, axis=0)).covariances_
    model.fit(np.vstack([x, [[np.nan, 0, 0]]]), sample_weight=[*weights, 1])
    assert_allclose(model.covariances_, expected)
    assert model.labels_[-1] == -1


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-6, 1, 1e7])
def test_mixture_handles_point_masses_and_degenerate_features(size):
    x, groups = make_blobs([3000, 500, 500], 2, seed=2)
    x[:3000] = 0
    x = (np.c_[x, x[:, 0], np.full(len(x), 7)] * size).astype("f4")
    model = GaussianMixture(3).fit(x)
    assert model.converged_
    assert adjusted_rand_score(model.labels_, groups) == 1


@pytest.mark.parametrize("seed", range(4))
def test_mixture_rejects_tiny_high_likelihood_component(seed):
    x = scale(load_wine().data)
    assert np.bincount(GaussianMixture(3, random_state=seed).fit_predict(x)).min() > 2 * x.shape[1]


def test_mixture_result_has_bic_probabilities_and_reusable_model():
    x = make_blobs([400] * 3, 3, spread=6)[0]
    np.save("x.npy", x)
    result = urbanchunks.cluster("x.npy", k=3, method="gmm", memberships=True)
    expected = sklearn.mixture.GaussianMixture(3, random_state=0, tol=1e-7).fit(x)
    assert result.quality["bic"] == pytest.approx(expected.bic(x), abs=0.1)
    labels = read_labels("clusters")
    differences = x - result.model.centres[labels]
    assert result.quality["sum_of_squares"] == pytest.approx((differences**2).sum())
    assert_array_equal(
        zarr.open_array("clusters/result.zarr/memberships")[:].argmax(axis=1), labels
    )
    urbanchunks.predict("clusters", "x.npy", "again")
    assert_array_equal(read_labels("again"), labels)


def make_directional_blobs():
    x, groups = make_blobs([300] * 4, 16, spread=0.6, dtype="f4")
    return x * np.random.default_rng(0).lognormal(0, 2, (len(x), 1)).astype("f4"), groups


def test_exact_cosine_follows_faiss():
    x = make_directional_blobs()[0]
    expected = faiss.Kmeans(16, 4, niter=4, spherical=True, max_points_per_centroid=10**6)
    expected.train(normalize(x), init_centroids=normalize(x[:4]))
    actual = KMeans(4, metric="cosine", init=x[:4] * 1e6, algorithm="exact", max_iter=4).fit(x)
    assert_allclose(actual.cluster_centers_, expected.centroids, atol=1e-5)


def test_cosine_ignores_lengths_and_skips_rows_of_zeros():
    x = make_directional_blobs()[0]
    unit = normalize(x)
    x[0], x[1], x[2] = 0, x[1] * 1e30, x[2] * 1e-30
    model = KMeans(4, metric="cosine", random_state=0).fit(x)
    cosines = unit[1:] @ model.cluster_centers_.T
    assert_array_equal(model.labels_, [-1, *cosines.argmax(axis=1)])
    assert model.inertia_ == pytest.approx(2 * (1 - cosines.max(axis=1)).sum(), 1e-5)
    np.save("x.npy", x)
    urbanchunks.cluster("x.npy", k=4, method="cosine")
    assert adjusted_rand_score(read_labels("clusters"), model.labels_) > 0.95


@pytest.mark.slow
def test_cosine_clusters_are_not_described_as_heights(town_store):
    result = urbanchunks.cluster(town_store, k=3, method="cosine", algorithm="sample")
    assert all(c["description"].startswith(("high ", "low ", "near ")) for c in result.clusters)


def make_grid_blobs(side, rows):
    positions = np.repeat(np.indices((side, side)).reshape(2, -1).T, rows, axis=0)
    return positions * 6 + np.random.default_rng(0).normal(size=positions.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "k"),
    [
        (make_blobs([200] * 2, 2, seed=3)[0], 2),
        (make_blobs([60] * 50, 6)[0], 50),
        (make_blobs([30] * 128, 10)[0], 128),
        (make_grid_blobs(10, 50), 100),
        (make_blobs([2000] * 3 + [60] * 5, 4)[0], 8),
        (make_blobs([100] * 20, 100, spread=0.7)[0], 20),
        (np.repeat(np.eye(4), 9, axis=0), 4),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
@pytest.mark.filterwarnings("error:There is no clear k")
def test_auto_counts_separate_groups(x, k):
    assert KMeans("auto", random_state=0).fit(x).n_clusters_ == k


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["random", "standard_normal", "standard_exponential"])
@pytest.mark.parametrize("features", [1, 3])
def test_auto_k_reports_absence_of_groups(kind, features):
    x = (getattr(np.random.default_rng(0), kind)((4000, features)) * 40).round()
    with pytest.warns(UserWarning, match="no clear k"):
        assert KMeans("auto", random_state=0).fit(x).n_clusters_ <= 10


def test_auto_k_ignores_integer_quantisation():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(2000, 3)), rng.integers(1, 9, 2000)]
    with pytest.warns(UserWarning, match="no clear k"):
        KMeans("auto").fit(x)


def test_auto_k_stays_within_range():
    model = KMeans("10:20").fit(make_grid_blobs(4, 50))
    assert model.n_clusters_ == 16
    assert list(model.k_scores_) == list(range(10, 21))
    for text in ("9:3", "0:4", "many", "2:5000"):
        with pytest.raises(UserError, match="range"):
            KMeans(text).fit(make_grid_blobs(2, 5))


def test_auto_k_ignores_imputed_values():
    x = make_blobs([400] * 4, 8, seed=1)[0]
    x[np.random.default_rng(0).uniform(size=x.shape) < 0.2] = np.nan
    store = urbanchunks.ingest(x, missing="fill", scale="standard")
    assert urbanchunks.cluster(store, k="auto").summary["k"] == 4
