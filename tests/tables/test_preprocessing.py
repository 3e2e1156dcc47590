"""Gaps, marks, tails and weights: from a table's numbers to its features."""

import numpy as np
import pandas as pd
import pytest
from factories import ingest_dataset, make_blobs, read_labels
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import RobustScaler, normalize

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage.features import Features, Recipe
from urbanchunks.engine.storage.store import Store
from urbanchunks.tables import profiling
from urbanchunks.tables.prediction import iter_feature_blocks

X = np.abs(make_blobs([100] * 3, 4)[0] + 30).round(2)


def save_table(values, name="a.csv", columns="abcd", **more):
    pd.DataFrame(values, columns=list(columns)).assign(**more).to_csv(name, index=False)
    return name


def preprocess_rows(recipe, data):
    features = Features(
        list(recipe.columns), [1.0] * len(recipe.columns), Recipe(preprocessing=recipe)
    )
    return np.concatenate([rows for rows, _ in iter_feature_blocks(features, data)])


def make_missing_values(share=0.1):
    return np.where(np.random.default_rng(1).uniform(size=X.shape) < share, np.nan, X)


def test_preprocessing_missing_values_stay_in_the_store_and_sparse_columns_are_left_out():
    x = make_missing_values()
    path = save_table(x, rare=np.where(np.arange(300) < 149, 1, np.nan))
    store = ingest_dataset(path, None)
    assert_array_equal(store.features, x)
    assert "'rare' (50.3% empty)" in store.notes
    assert f"Most are in {'abcd'[np.isnan(x).sum(axis=0).argmax()]!r}" in store.notes


def test_preprocessing_array_has_incomplete_samples_only_if_asked():
    np.save("a.npy", x := make_missing_values(0.02))
    for missing, expected in (None, np.isfinite(x).all(axis=1).sum()), ("fill", len(x)):
        store = urbanchunks.ingest("a.npy", missing=missing, force=True)
        assert Store.open(store).arrays["features"].valid_count == expected


def test_preprocessing_medians_of_long_table_come_from_all_along_it(monkeypatch):
    monkeypatch.setattr(profiling, "MAX_SAMPLE_ROWS", 1000)
    np.save("a.npy", np.column_stack([np.arange(600_000.0), np.arange(600_000) % 7]))
    store = Store.open(urbanchunks.ingest("a.npy", missing="fill"))
    assert store.features.preprocessing.fill_values[0] == pytest.approx(3e5, abs=600)


@pytest.mark.parametrize("sentinel", [-9999, -666666666, -3.4028235e38])
def test_preprocessing_common_sentinels_are_missing_values(sentinel):
    x = X.copy()
    x[:3, 1] = sentinel
    assert_array_equal(ingest_dataset(save_table(x), None).features[:3, 1], np.nan)
    assert_array_equal(ingest_dataset("a.csv", None, nodata="none", scale="none").features, x)


def test_preprocessing_value_that_only_equals_sentinel_is_kept():
    balances = np.arange(-12_000.0, -8_000).reshape(-1, 2)
    assert_array_equal(ingest_dataset(save_table(balances, columns="ab"), None).features, balances)


@pytest.mark.parametrize(
    ("sentinel", "count"), [(-200, 9), (-999, 1), (9999, 4), (-99.9, 3), (65535, 12), (6553.5, 1)]
)
def test_preprocessing_unknown_sentinel_is_rejected(sentinel, count):
    x = X.copy()
    x[:count, 2] = sentinel
    with pytest.raises(UserError, match=f"'c' has {sentinel}, .*nodata.{sentinel} "):
        ingest_dataset(save_table(x), None)
    assert np.isnan(ingest_dataset("a.csv", None, nodata=sentinel).features[0, 2])
    assert_array_equal(ingest_dataset("a.csv", None, nodata="none").features, x)


def test_preprocessing_codes_zeros_and_capped_values_are_no_sentinels():
    row = np.arange(300)
    x = np.column_stack([row % 3 - 1, (row > 50) * (row + 900), np.minimum(row, 250), row % 9 - 4])
    assert_array_equal(ingest_dataset(save_table(x), None).features, x)


def test_preprocessing_repeated_rows_are_no_sentinels():
    x = np.tile(np.random.default_rng(0).normal(size=(12, 200)).round(3), (5, 1))
    assert_array_equal(
        ingest_dataset(save_table(x, columns=[f"v{j}" for j in range(200)]), None).features, x
    )


def test_preprocessing_logs_and_shapes():
    logged = np.column_stack([np.log1p(X[:, :2]), X[:, 2:]])
    assert_allclose(ingest_dataset(save_table(X), None, log="[ab]").features, logged)
    assert_allclose(ingest_dataset("a.csv", None, normalise="length").features, normalize(X))
    assert_allclose(
        ingest_dataset("a.csv", None, normalise="mean").features, 4 * normalize(X, "l1")
    )
    with pytest.raises(UserError, match="no longer holds"):
        urbanchunks.ingest("out.zarr", "again.zarr")


@pytest.mark.slow
def test_preprocessing_robust_scaling_finds_groups_among_outlier_rows():
    x, groups = make_blobs([5000] * 4, 4)
    x[:5, 0], x[5:9, 1] = np.arange(1, 6) * 1e5, np.arange(1, 5) * -1e6
    assert "robust" in ingest_dataset(save_table(x), None, scale="standard").notes
    assert "robust" not in ingest_dataset(save_table(x[9:], "calm.csv"), None).notes
    result = urbanchunks.cluster(urbanchunks.ingest("a.csv", scale="robust"), k=4)
    assert_allclose(result.model.features.scale, 1 / RobustScaler().fit(x).scale_)
    assert adjusted_rand_score(groups[9:], read_labels("clusters")[9:]) == 1
    store = ingest_dataset("a.csv", None, scale="robust")
    assert_array_equal(store.features[9:], x[9:])
    assert (
        f"and {store.features[0, 0]:.4g}, 'b' to between {store.features[5, 1]:.4g}" in store.notes
    )
    assert "'c' to" not in store.notes


def test_preprocessing_sample_weights_are_stored_beside_features():
    weights = np.where(np.arange(300) == 7, np.nan, np.arange(300) % 5)
    store = ingest_dataset(save_table(X, people=weights), None, sample_weight="people")
    assert_array_equal(store.features, X)
    assert_array_equal(store.weights, np.nan_to_num(weights))
    joined = urbanchunks.open_store(urbanchunks.ingest(["out.zarr", "a.csv"], "joined.zarr"))
    assert_array_equal(joined.weights, np.tile(np.nan_to_num(weights), 2))
    with pytest.raises(UserError, match="-1 in row 1"):
        ingest_dataset(save_table(X, people=weights - 1), None, sample_weight="people")


def test_preprocessing_model_prepares_other_rows_by_its_own_recipe():
    x = make_missing_values(0.03)
    store = urbanchunks.ingest(save_table(x), log="a", scale="robust", nodata=-1)
    result = urbanchunks.cluster(store, k=3)
    new = pd.DataFrame(x[::7], columns=list("abcd")).fillna(-1).iloc[:, ::-1].assign(extra=1.5)
    features = urbanchunks.open_store(store).features.values[::7]
    recipe = result.model.features.recipe.preprocessing
    assert_array_equal(preprocess_rows(recipe, new), features)
    assert_array_equal(preprocess_rows(recipe, x[::7]), features)
    new.to_csv("new.csv")
    urbanchunks.predict("clusters", "new.csv", "new")
    assert_array_equal(read_labels("new"), read_labels("clusters")[::7])
    with pytest.raises(UserError, match="lacks the model's columns 'b'"):
        preprocess_rows(recipe, new.drop(columns="b"))
    with pytest.raises(UserError, match="3 columns of numbers, but the model has 4"):
        preprocess_rows(recipe, x[:, :3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features", "rows"),
    [
        ("area-codes.csv", ["income", "age"], 300),
        ("census-marks.csv", ["income", "age"], 300),
        ("minus-9999.csv", ["income", "age"], 300),
        ("sparse-column.csv", ["income", "age"], 300),
        ("footer.csv", ["NO2"], 24),
        ("lat-lon-cell.csv", ["count", "speed"], 20),
        ("thousands.csv", ["hectares", "age, mean"], 20),
        ("counts.xlsx", ["column_1", "column_2"], 20),
        ("wards.gpkg", ["a", "b"], 20),
        ("extra-column", ["a", "b"], 6),
    ],
)
def test_preprocessing_reported_cases(real_data, name, features, rows):
    store = ingest_dataset(real_data / "cases" / name, None)
    assert (store.feature.values.tolist(), store.sizes["sample"]) == (features, rows)
    assert (store.features.min("sample") >= 0).all()
