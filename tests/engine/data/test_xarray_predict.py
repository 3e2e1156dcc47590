"""`Model.predict` on xarray input, compared with `urbanchunks.predict` and with DataFrames."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray
from factories import make_heights, read_labels, write_tif
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks import UserError

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "income": np.repeat([1e3, 1e5], 50) * _rng.uniform(0.9, 1.1, 100),
        "rooms": np.repeat([2.0, 6.0], 50) + _rng.normal(0, 0.1, 100),
    }
)


def fit_table(**options):
    return urbanchunks.cluster(urbanchunks.ingest(TABLE, "training.zarr", **options), k=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_options", "store_options", "columns"),
    [
        ({"log": "income"}, {}, ["income", "rooms"]),
        ({"log": "income"}, {"log": "income"}, ["income", "rooms"]),
        ({"scale": "robust"}, {}, ["rooms", "income"]),
        ({}, {}, ["rooms", "income"]),
    ],
)
def test_dataset_labels_equal_store_labels(model_options, store_options, columns):
    result = fit_table(**model_options)
    store = urbanchunks.ingest(TABLE[columns], "new.zarr", **store_options)
    expected = read_labels(urbanchunks.predict(result, store, "new").location)
    assert np.bincount(expected).tolist() == [50, 50]
    dataset = urbanchunks.open_store(store)
    dataset.to_zarr("saved.zarr", zarr_format=2)
    for variant in (
        dataset,
        dataset.features.compute(),
        dataset.sel(feature=columns[::-1]),
        pickle.loads(pickle.dumps(dataset)),
        xarray.open_zarr("saved.zarr"),
    ):
        assert_array_equal(result.model.predict(variant), expected)
    assert_array_equal(result.model.predict(dataset.isel(sample=slice(40, 60))), expected[40:60])


def test_store_with_other_transform_is_rejected():
    result = fit_table()
    dataset = urbanchunks.open_store(urbanchunks.ingest(TABLE, "new.zarr", log="income"))
    for variant in (dataset, dataset.isel(sample=slice(9)).compute()):
        with pytest.raises(UserError, match="transformed"):
            result.model.predict(variant)


def test_store_with_other_resolution_is_rejected():
    raster = write_tif("a.tif", make_heights(60, 60))
    result = urbanchunks.cluster(urbanchunks.ingest(raster, "fine.zarr"), k=2)
    dataset = urbanchunks.open_store(urbanchunks.ingest(raster, "coarse.zarr", resolution=2))
    with pytest.raises(UserError, match="2 m"):
        result.model.predict(dataset)


def test_xarray_without_store_contains_raw_columns():
    model = fit_table(log="income").model
    dataset = TABLE[["rooms", "income"]].to_xarray()
    for variant in (dataset, dataset.to_dataarray("feature"), xarray.DataArray(TABLE.to_numpy())):
        assert_array_equal(model.predict(variant), model.predict(TABLE))
    with pytest.raises(UserError, match="income"):
        model.predict(dataset.rename(income="rent"))


def test_store_without_recipe_is_not_transformed_twice():
    model = fit_table(log="income").model
    with pytest.raises(UserError, match="open_store"):
        model.predict(xarray.open_zarr("training.zarr"))
