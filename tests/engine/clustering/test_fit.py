"""Fits against scikit-learn, scikit-fuzzy, published values and known groups."""

import dask.array as da
import numpy as np
import pytest
import sklearn.cluster
from factories import compute_memberships, compute_squared_distances, make_blobs
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from skfuzzy.cluster import cmeans
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from urbanchunks import FuzzyCMeans, KMeans, MiniBatchFuzzyCMeans, UserError
from urbanchunks.engine.clustering.sampler import Sampler
from urbanchunks.engine.data.adapters import adapt_input

ESTIMATORS = [KMeans, FuzzyCMeans, MiniBatchFuzzyCMeans]
CUTS = st.lists(st.integers(0, 600), max_size=5)


def split_into_chunks(x, cuts):
    return da.from_array(x, (tuple(np.diff([0, *sorted(cuts), len(x)]).tolist()), -1))


@pytest.mark.slow
@given(
    CUTS,
    st.sampled_from([1, 3, 70]),
    st.sampled_from([1, 4, 300]),
    st.sampled_from([0, 1e-4, 1e-2]),
)
def test_exact_kmeans_follows_scikit_learn(cuts, d, max_iter, tol):
    x = make_blobs([100] * 6, d, spread=0.7)[0]
    shared = {"init": x[:5], "max_iter": max_iter, "tol": tol}
    actual = KMeans(5, algorithm="exact", **shared).fit(split_into_chunks(x, cuts))
    expected = sklearn.cluster.KMeans(5, n_init=1, **shared).fit(x)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-10)
    assert_array_equal(actual.labels_, expected.labels_)
    assert actual.n_iter_ == expected.n_iter_
    assert actual.inertia_ == pytest.approx(expected.inertia_)


@pytest.mark.slow
@given(CUTS, st.sampled_from([2, 40]), st.sampled_from([1, 6]), st.sampled_from([2, 1.5, 1.7]))
def test_exact_fcm_follows_scikit_fuzzy(cuts, d, iterations, m):
    x = make_blobs([150] * 4, d, spread=2)[0]
    start = x[::150] + 0.1
    actual = FuzzyCMeans(4, m=m, init=start, max_iter=iterations, tol=0, algorithm="exact")
    actual.fit(split_into_chunks(x, cuts))
    centres = start
    u = compute_memberships(x, start, m).T
    for _ in range(iterations):
        centres, u, *_ = cmeans(x.T, 4, m, error=0, maxiter=1, init=u)
    assert_allclose(actual.cluster_centers_, centres, atol=1e-9)
    assert_allclose(actual.predict_proba(x), u.T, atol=1e-9)


def test_exact_fcm_stops_on_largest_membership_change():
    x = load_iris().data
    centres, steps = x[[0, 1, 2]] + 0.05, 0
    actual = FuzzyCMeans(3, m=2, init=centres, algorithm="exact").fit(x)
    while True:
        u = compute_memberships(x, centres, 2)
        centres, steps = (u**2).T @ x / (u**2).sum(0)[:, None], steps + 1
        if np.abs(compute_memberships(x, centres, 2) - u).max() < 1e-3:
            break
    assert actual.n_iter_ == steps
    assert_allclose(actual.cluster_centers_, centres)


@pytest.mark.parametrize("seed", range(20))
def test_fit_matches_published_iris_values(seed):
    x = load_iris().data
    assert KMeans(3, random_state=seed).fit(x).inertia_ == pytest.approx(78.85144, abs=1e-5)
    fuzzy = FuzzyCMeans(3, random_state=seed).fit(x)
    assert fuzzy.m_ == 2
    assert fuzzy.objective_ == pytest.approx(60.50571, abs=1e-5)
    assert (fuzzy.predict_proba(x) ** 2).sum() / 150 == pytest.approx(0.7833975, abs=1e-5)


@pytest.mark.parametrize("estimator", [KMeans, FuzzyCMeans])
def test_weights_act_as_repeats(estimator):
    x = make_blobs([60] * 3, 3, spread=2)[0]
    weights = np.random.default_rng(0).integers(0, 4, len(x))
    model = estimator(
        3, init=x[::60], algorithm="exact", **({"m": 2} if estimator is FuzzyCMeans else {})
    )
    expected = model.fit(np.repeat(x, weights, axis=0)).cluster_centers_
    for data in (x, da.from_array(x, 50)):
        assert_allclose(model.fit(data, sample_weight=weights).cluster_centers_, expected)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sketch_keeps_precision_far_from_mean(estimator, dtype):
    groups = np.arange(40_000) % 2
    near = np.random.default_rng(0).normal(0, 0.1, (len(groups), 2)) + 2 * groups[:, None]
    far = (near + np.array([530_000, 5_725_000])).astype(dtype)
    assert_array_equal(estimator(2, random_state=0).fit(far).labels_, groups)


def test_fit_separates_close_groups_at_large_offsets():
    offsets = np.array([[0, 0], [2, 0], [1e5, 0], [1e5 + 2, 0]])
    groups = np.arange(50_000) % 4
    x = (offsets[groups] + np.random.default_rng(0).normal(0, 0.1, (len(groups), 2))).astype("f4")
    assert_array_equal(KMeans(4, random_state=0).fit(x).labels_, groups)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_fit_excludes_only_missing_samples(estimator):
    x, groups = make_blobs([9000] * 3, 3, spread=50)
    x[:, 2] = 7  # a constant feature
    x[:1000], x[5000, 0], x[20000, 1] = np.nan, np.inf, np.nan
    lazy = da.from_array(x, (1000, 2))
    model = estimator(3, random_state=0).fit(lazy[lazy[:, 0] != 12345])  # sizes now unknown
    labels = model.labels_.compute()
    valid = np.isfinite(x).all(axis=1)
    assert np.isfinite(model.cluster_centers_).all()
    assert_array_equal(labels >= 0, valid)
    assert adjusted_rand_score(labels[valid], groups[valid]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("rows", [30, 300_000])
@pytest.mark.parametrize("d", [1, 3, 100])
@pytest.mark.parametrize("algorithm", ["auto", "exact"])
def test_fewer_distinct_samples_than_k(rows, d, algorithm):
    x = np.tile(np.random.default_rng(0).normal(5, 3, (3, d)).astype("f4"), (rows // 3, 1))
    with pytest.raises(UserError, match="n_samples=3 should be >= n_clusters=5"):
        KMeans(5, algorithm=algorithm).fit(x)
    assert KMeans(3, algorithm=algorithm).fit(x).inertia_ < 1e-3


@pytest.mark.slow
def test_fit_finds_single_outlier_among_duplicates():
    x = np.zeros((1_000_000, 2), "f4")
    x[654_321] = 1
    assert np.bincount(KMeans(2, random_state=0).fit(x).labels_).tolist() == [999_999, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        KMeans(algorithm="exact"),
        KMeans(),
        FuzzyCMeans(),
        FuzzyCMeans(algorithm="exact"),
        MiniBatchFuzzyCMeans(),
    ],
)
def test_fit_returns_k_clusters_from_distant_initial_centres(model):
    x = make_blobs([200] * 4, 2)[0]
    model.set_params(n_clusters=4, init=1e6 + np.arange(8.0).reshape(4, 2), random_state=0).fit(x)
    assert len(np.unique(model.labels_)) == 4


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "d", "far"), [(5_000_000, 2, 1000), (300_000, 200, 400)])
@pytest.mark.parametrize(
    "model", [KMeans(), KMeans(algorithm="sample"), FuzzyCMeans(), MiniBatchFuzzyCMeans()]
)
def test_fit_finds_rare_distant_group(rows, d, far, model):
    x = make_blobs([rows // 2] * 2, d, dtype="f4")[0]
    x[123_456:123_506, -1] += far
    labels = model.set_params(n_clusters=3, random_state=1).fit(x).labels_
    assert np.flatnonzero(labels == labels[123_456]).tolist() == list(range(123_456, 123_506))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_fit_finds_rare_groups_in_one_chunk(seed):
    x, groups = make_blobs([36_500, 450, 3, 3, 3, 3, 43_038], 1000, spread=30, dtype="f4")
    model = KMeans(7, algorithm="sample", random_state=seed).fit(da.from_array(x, (500, -1)))
    assert adjusted_rand_score(groups, model.labels_) == 1


@pytest.mark.slow
def test_sample_is_proportional_to_chunk_size():
    x = make_blobs([50_000] * 2, 1000, dtype="f4")[0]
    uneven = da.from_array(x, ((95_000, *[100] * 50), -1))
    sample = Sampler(adapt_input(uneven, None, 2).samples, 2, 0).coreset
    assert len(sample.sample.values) > 10_000
    assert sample.population_size == pytest.approx(len(x), rel=0.05)


@pytest.mark.slow
def test_counts_past_float32_are_exact():
    x = np.full((2**24 + 1001, 2), 0.1, "f4")
    x[::2] += 0.2
    x[-10:] = 5000
    model = MiniBatchFuzzyCMeans(2, m=1.01, random_state=0).fit(x)
    assert model.mass_.tolist() == [len(x) - 10, 10]
    centres = KMeans(2, algorithm="exact", init=x[[0, -1]]).fit(x).cluster_centers_
    assert_allclose(centres[0], x[:-10].mean(axis=0, dtype=float), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "sizes", "d"),
    [
        (FuzzyCMeans(), [400] * 25, 8),
        (FuzzyCMeans(algorithm="exact"), [400] * 25, 8),
        (MiniBatchFuzzyCMeans(), [4000] * 25, 8),
        (KMeans(), [1000] * 100, 10),
        (KMeans(), [500] * 60, 300),
        (KMeans(), [200_000, 50_000, 3000, 500, 100, 40, 20], 6),
        (KMeans(), [20] * 300, 12),
    ],
)
def test_fit_finds_all_separated_groups(model, sizes, d):
    x, groups = make_blobs(sizes, d, spread=100 if len(sizes) == 7 else 30, dtype="f4")
    labels = model.set_params(n_clusters=len(sizes), random_state=0).fit(x).labels_
    assert (
        len(set(zip(labels.tolist(), groups.tolist(), strict=True)))
        == len(np.unique(labels))
        == len(sizes)
    )


@pytest.mark.parametrize(
    "bad", [{"m": 1}, {"m": 0.5}, {"m": np.nan}, {"n_clusters": 0}, {"tol": -1}, {"algorithm": "x"}]
)
def test_fit_rejects_invalid_options_before_reading(bad):
    unreadable = da.zeros((10, 2)).map_blocks(lambda block: 1 / 0, meta=np.empty((0, 0)))
    with pytest.raises(UserError):
        FuzzyCMeans(**bad).fit(unreadable)


def test_fit_raises_on_squared_value_overflow():
    x = make_blobs([50, 50], 2, dtype="f4")[0]
    x[3] = -3.4e38
    with pytest.raises(UserError, match="too large"):
        KMeans(2).fit(x)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [FuzzyCMeans, MiniBatchFuzzyCMeans])
@pytest.mark.parametrize("algorithm", ["auto", "exact"])
def test_automatic_m_avoids_collapse_that_m_2_suffers(estimator, algorithm):
    x, groups = make_blobs([3000] * 6, 100, spread=0.5, dtype="f4")
    with pytest.warns(ConvergenceWarning, match="collapsed"):
        assert estimator(6, m=2, algorithm=algorithm, random_state=0).fit(x).collapsed_
    model = estimator(6, algorithm=algorithm, random_state=0).fit(x)
    assert model.m_ < 2
    assert not model.collapsed_
    assert adjusted_rand_score(model.labels_, groups) > 0.95


@pytest.mark.slow
@given(st.integers(0, 99), st.integers(1, 6))
def test_fit_is_optimal_for_one_feature(seed, k):
    x = np.sort(np.random.default_rng(seed).lognormal(size=40))
    cost = np.array(
        [[x[a:b].var() * (b - a) if b > a else np.inf for b in range(41)] for a in range(41)]
    )
    best = cost[0]
    for _ in range(k - 1):
        best = (best[:, None] + cost).min(axis=0)
    assert KMeans(k).fit(x[:, None]).inertia_ == pytest.approx(best[-1], rel=1e-4)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_objective_covers_all_samples_at_final_centres(estimator):
    x = make_blobs([30_000] * 4, 5, spread=1.5)[0]
    model = estimator(6, algorithm="sample", random_state=0).fit(x)
    distances = compute_squared_distances(x, model.cluster_centers_)
    if estimator is KMeans:
        assert model.inertia_ == pytest.approx(distances.min(axis=1).sum())
    else:
        u = compute_memberships(x, model.cluster_centers_, model.m_)
        assert model.objective_ == pytest.approx((u**model.m_ * distances).sum())
    assert (np.diff(model.cluster_centers_.mean(axis=1)) > 0).all()


def test_minibatch_fit_mixes_chunks_and_improves_initial_centres():
    x = make_blobs([40_000] * 5, 4, spread=4)[0]  # sorted by group, as tiles are by location
    shared = {"m": 2, "init": x[::40_000] + 1.5, "random_state": 0}
    mini = MiniBatchFuzzyCMeans(5, **shared).fit(da.from_array(x, (10_000, 4)))
    assert mini.objective_ < 1.002 * FuzzyCMeans(5, **shared).fit(x).objective_


def test_mini_batches_do_no_harm_on_heavy_tails():
    x = np.random.default_rng(0).lognormal(0, 3, (10**6, 2)).astype("f4")
    full, mini = (kind(6, random_state=0).fit(x) for kind in (FuzzyCMeans, MiniBatchFuzzyCMeans))
    assert mini.objective_ < 1.01 * full.objective_


def test_rows_that_alternate_between_groups():
    x = np.random.default_rng(0).normal(size=(32_000, 50))
    x[1::2] += 5
    assert FuzzyCMeans(2, random_state=0).fit(x).m_ == 2
    assert (
        KMeans(6, random_state=0)
        .fit(x[:, :2] + 100 * (np.arange(32_000) % 2)[:, None])
        .cluster_centers_[:, 0]
        > 50
    ).sum() == 3


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 5_725_000])
def test_fit_finds_many_groups_at_map_coordinates(offset):
    x, groups = make_blobs([12] * 140, 120, spread=30)
    x[:, 0] += offset
    labels = KMeans(140, random_state=0).fit(x.astype("f4")).labels_
    assert adjusted_rand_score(groups, labels) == 1


@pytest.mark.slow
def test_many_centres_do_no_worse_than_scikit_learn():
    x = make_blobs([15] * 260, 128, spread=0.5, dtype="f4")[0]
    weights = np.random.default_rng(0).integers(1, 4, len(x))
    actual, expected = (
        kind(130, random_state=0).fit(x, sample_weight=weights)
        for kind in (KMeans, sklearn.cluster.KMeans)
    )
    assert len(np.unique(actual.labels_)) == 130
    assert actual.inertia_ < expected.inertia_


def test_fit_rejects_k_above_distinct_sample_count():
    x = np.tile(np.random.default_rng(0).normal(size=(135, 128)).astype("f4"), (20, 1))
    with pytest.raises(UserError, match="n_samples=135 should be >= n_clusters=140"):
        KMeans(140).fit(x)
    assert KMeans(135).fit(x).inertia_ < 1e-3
