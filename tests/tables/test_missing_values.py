"""Rows with missing values are fitted and labelled by the values that they have."""

import numpy as np
import pandas as pd
import pytest
from factories import make_blobs, read_labels
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

import urbanchunks
from urbanchunks.engine.clustering.incomplete.assigner import IncompleteRowAssigner
from urbanchunks.engine.clustering.incomplete.imputation import impute_hot_deck
from urbanchunks.engine.clustering.methods.mixture import MixtureParameters
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.tables import profiling


def make_groups(sizes, n_features, spacing=20.0):
    """Return rows in three groups that differ in every column, and their groups."""
    groups = np.repeat(np.arange(3), sizes)
    levels = (groups[:, None] + np.arange(n_features)) % 3
    return spacing * (levels + 1) + np.random.default_rng(1).normal(size=levels.shape), groups


def make_incomplete_table(sizes=(100, 100, 100), n_features=6, spacing=20.0):
    """Return a table in which every row lacks two values, and the rows' groups."""
    x, groups = make_groups(sizes, n_features, spacing)
    ranks = np.random.default_rng(0).uniform(size=x.shape).argsort(axis=1)
    return pd.DataFrame(np.where(ranks < 2, np.nan, x)).add_prefix("v"), groups


def compute_partial_distances(table, model):
    offsets = (table.to_numpy()[:, None] - model.centres) * model.features.scale
    return np.nansum(offsets**2, axis=2)


def compute_log_densities(rows, mixture):
    covariances = [c if c.ndim == 2 else np.diag(c) for c in mixture.covariances]
    return np.log(mixture.weights) + [
        [
            multivariate_normal(mean[has], covariance[np.ix_(has, has)]).logpdf(row[has])
            for mean, covariance in zip(mixture.centres, covariances, strict=True)
        ]
        for row, has in zip(rows, ~np.isnan(rows), strict=True)
    ]


@pytest.mark.parametrize("method", METHODS)
def test_cluster_without_a_complete_row_finds_groups_and_predict_agrees(method):
    table, groups = make_incomplete_table()
    result = urbanchunks.cluster(table, k=3, method=method)
    labels = read_labels("clusters")
    assert adjusted_rand_score(groups, labels) == 1
    assert_array_equal(result.model.predict(table), labels)
    urbanchunks.predict(result, table[::-1], "predicted")
    assert_array_equal(read_labels("predicted"), labels[::-1])


@pytest.mark.parametrize("algorithm", ["auto", "exact", "sample"])
def test_kmeans_centres_and_profiles_are_those_of_observed_values(algorithm):
    table, _ = make_incomplete_table()
    model = urbanchunks.cluster(table, k=3, algorithm=algorithm).model
    labels, profiles = read_labels("clusters"), pd.read_csv("clusters/clusters.csv")
    assert_allclose(model.features.scale, 1 / table.std(ddof=0))
    assert_array_equal(labels, compute_partial_distances(table, model).argmin(axis=1))
    assert_allclose(model.centres, table.groupby(labels).mean())
    assert_allclose(profiles.filter(like="_mean"), table.groupby(labels).mean())
    assert_allclose(profiles.filter(like="_std"), table.groupby(labels).std(ddof=0))


def test_fcm_is_a_fixed_point_of_the_partial_distance_strategy():
    table, _ = make_incomplete_table(spacing=2)
    weights = np.arange(300) % 3
    store = urbanchunks.ingest(table.assign(people=weights), sample_weight="people")
    result = urbanchunks.cluster(store, k=3, method="fcm", m=1.5, memberships=True, tol=1e-10)
    expected = compute_partial_distances(table, result.model) ** -2
    expected /= expected.sum(axis=1, keepdims=True)
    assert_allclose(result.memberships, expected, atol=1e-6)
    powers = expected.T**1.5 * weights
    centres = powers @ table.fillna(0).to_numpy() / (powers @ table.notna().to_numpy())
    assert_allclose(result.model.centres, centres, atol=1e-3)


def test_cosine_labels_by_the_angle_in_observed_columns():
    table, _ = make_incomplete_table(spacing=0.5)
    model = urbanchunks.cluster(table, k=4, method="cosine").model
    rows, centres = table.to_numpy() * model.features.scale, model.centres * model.features.scale
    cosines = np.nan_to_num(rows) @ centres.T / np.sqrt(~np.isnan(rows) @ centres.T**2)
    assert_array_equal(read_labels("clusters"), cosines.argmax(axis=1))


@pytest.mark.parametrize("is_full", [True, False])
def test_mixture_e_step_matches_scipy_marginals_and_conditional_moments(is_full):
    rng = np.random.default_rng(0)
    rows = make_incomplete_table((10, 10, 10), 4, spacing=0.5)[0].to_numpy()
    roots = rng.normal(size=(2, 4, 6))
    covariances = roots @ roots.transpose(0, 2, 1) * (1 if is_full else np.eye(4))
    stored = covariances if is_full else np.einsum("kff->kf", covariances)
    mixture = MixtureParameters(rng.normal(size=(2, 4)), np.array([0.3, 0.7]), stored, np.zeros(4))
    assign = IncompleteRowAssigner.from_parameters(mixture, rows.dtype, np.ones(4))
    log_densities = compute_log_densities(rows, mixture)
    memberships = softmax(log_densities, axis=1)
    assert_allclose(assign(rows, matrix="memberships").matrix, memberships)
    offsets, products = np.zeros((2, 4)), np.zeros((2, 4, 4))
    for (i, j), weight in np.ndenumerate(memberships):
        has, covariance = ~np.isnan(rows[i]), covariances[j]
        gain = covariance[:, has] @ np.linalg.inv(covariance[np.ix_(has, has)])
        offset = gain @ (rows[i] - mixture.centres[j])[has]
        offsets[j] += weight * offset
        products[j] += weight * (np.outer(offset, offset) + covariance - gain @ covariance[has])
    statistics = assign(rows, sums="update").statistics
    assert statistics.objective == pytest.approx(-logsumexp(log_densities, axis=1).sum())
    assert_allclose(statistics.offset_sums, offsets)
    assert_allclose(
        statistics.squared_offset_sums, products if is_full else np.einsum("kff->kf", products)
    )


def test_cluster_that_lacks_a_column_has_no_profile_for_it_and_empty_rows_have_no_label():
    x, groups = make_groups([100] * 3, 3)
    x[groups == 0, 0] = x[7] = x[8, :2] = np.nan
    result = urbanchunks.cluster(pd.DataFrame(x, columns=list("abc")), k="auto")
    labels = result.labels.values
    assert np.flatnonzero(np.isnan(labels)).tolist() == [7]
    assert adjusted_rand_score(groups[9:], labels[9:]) == 1
    profiles = pd.read_csv("clusters/clusters.csv")
    assert profiles.a_mean.isna().tolist() == [j == labels[groups == 0][-1] for j in range(3)]


@pytest.mark.slow
def test_cluster_of_many_chunks_keeps_a_rare_group_and_a_chunk_that_lacks_a_column():
    x, groups = make_groups([350_000, 350_000, 40], 3)
    x[groups == 2] *= 100
    x[np.random.default_rng(0).uniform(size=len(x)) < 0.3, 1] = x[:530_000, 0] = np.nan
    store = urbanchunks.ingest(x, missing="fill", scale="standard", columns="column_*")
    model = urbanchunks.cluster(store, k=3).model
    labels = read_labels("clusters")
    assert adjusted_rand_score(groups, labels) == 1
    assert_allclose(model.features.scale, 1 / np.nanstd(x, axis=0, dtype=float))
    means = pd.DataFrame(x).groupby(labels).mean().to_numpy()
    assert_allclose(model.centres[np.isfinite(means)], means[np.isfinite(means)])


def test_hot_deck_takes_values_from_near_rows_unless_a_whole_group_lacks_them():
    x, groups = make_blobs([200] * 4, 6)
    is_missing = np.random.default_rng(0).uniform(size=x.shape) < 0.05
    is_missing[groups == 0, 0] = True
    medians = np.median(x, axis=0)
    imputed = impute_hot_deck(np.where(is_missing, np.nan, x), medians, np.ones(6))
    assert_array_equal(imputed[~is_missing], x[~is_missing])
    assert_array_equal(imputed[groups == 0, 0], medians[0])
    assert np.abs(imputed - x)[:, 1:].max() < 6


def test_nodata_code_outside_the_sample_is_rejected(monkeypatch):
    monkeypatch.setattr(profiling, "MAX_SAMPLE_ROWS", 20)
    frame = pd.DataFrame({"no2": np.random.default_rng(0).uniform(10, 60, 2000)})
    frame.loc[1234] = -999
    with pytest.raises(urbanchunks.UserError, match="nodata=-999"):
        urbanchunks.ingest(frame)
