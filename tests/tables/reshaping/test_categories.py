"""`categorical`, against `pandas.get_dummies`."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from factories import ingest_dataset
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage.store import Store

RNG = np.random.default_rng(0)
CENSUS = pd.DataFrame(
    {
        "age": RNG.normal(40, 10, 200).round(1),
        "tenure": RNG.choice(["owned", "rented", "social", None], 200),
        "band": RNG.choice([1, 2, 10], 200),
    }
)


@pytest.mark.parametrize("source", ["a.csv", "a.parquet", "dask"])
def test_categorical_matches_get_dummies(source):
    CENSUS.astype({"band": float}).to_csv("a.csv", index=False)
    CENSUS.astype({"tenure": "category"}).to_parquet("a.parquet")
    source = dd.from_pandas(CENSUS, 2) if source == "dask" else source
    store = ingest_dataset(source, None, categorical="tenure,band", nodata=0)
    expected = pd.get_dummies(CENSUS, columns=["tenure", "band"], prefix_sep="=", dtype=float)
    expected.loc[CENSUS.tenure.isna(), expected.columns.str.startswith("tenure")] = np.nan
    assert store.feature.values.tolist() == expected.columns.tolist()
    assert_array_equal(store.features, expected)


@pytest.mark.parametrize("scale", ["auto", "standard", "robust"])
def test_categorical_column_has_the_variance_of_one_feature(scale):
    store = ingest_dataset(CENSUS, None, categorical="tenure,band", scale=scale)
    factors = Store.open("out.zarr").features.scale
    variances = np.nanvar(store.features.values * factors, axis=0)
    assert_allclose([variances[1:4].sum(), variances[4:].sum()], 1)
    assert len(set(factors[1:4])) == 1


def test_categorical_within_groups_gives_shares():
    store = ingest_dataset(CENSUS, None, categorical="tenure", group_by="band", exclude="age")
    assert_allclose(store.features, pd.crosstab(CENSUS.band, CENSUS.tenure, normalize="index"))


@pytest.mark.slow
def test_predict_treats_unseen_category_as_missing(caplog):
    result = urbanchunks.cluster(urbanchunks.ingest(CENSUS, categorical="tenure,band"), "a", k=3)
    CENSUS.fillna({"tenure": "boat"}).to_csv("new.csv", index=False)
    predicted = urbanchunks.predict("a", "new.csv", "b")
    assert_array_equal(predicted.labels, result.labels)
    assert "such as 'boat'" in caplog.text
    assert_array_equal(result.model.predict(pd.read_csv("new.csv")), result.labels)


def test_categorical_states_its_limit():
    with pytest.raises(UserError, match="'name' has over 1,000"):
        ingest_dataset(pd.DataFrame({"name": np.arange(1001)}), None, categorical="name")


def test_summed_categories_have_the_variance_of_one_feature():
    options = {"categorical": "tenure", "group_by": "band", "aggregate": "sum", "exclude": "age"}
    store = ingest_dataset(CENSUS, None, **options)
    scaled = store.features.values * Store.open("out.zarr").features.scale
    assert_allclose(scaled.var(axis=0).sum(), 1)
