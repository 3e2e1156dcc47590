"""The interpretation of xarray dimensions, which `ingest` and the estimators share."""

import numpy as np
import pytest
import xarray
from factories import ingest_dataset
from numpy.testing import assert_array_equal

from urbanchunks import KMeans
from urbanchunks.engine.data.array_types import find_grid_dimensions, is_grid

VALUES = np.random.default_rng(0).uniform(1, 9, (8, 6)).astype("f4")


def make_grid(dimensions, attributes=({}, {})):
    values = np.arange(8.0)[::-1], np.arange(6.0)
    return xarray.DataArray(VALUES, list(zip(dimensions, values, attributes, strict=True)))


GRIDS = [
    make_grid(("lat", "long")),
    make_grid(("rlat", "rlon")),
    make_grid(("j", "i"), ({"axis": "Y"}, {"axis": "X"})),
    xarray.DataArray(VALUES, dims=("y", "x")),
]


@pytest.mark.parametrize("array", GRIDS)
def test_estimators_recognise_grid_dimensions(array):
    assert is_grid(array)
    assert is_grid(array.to_dataset(name="height"))
    assert find_grid_dimensions(array.T) == array.dims
    assert KMeans(2).fit(array).labels_.dims == array.dims


def test_ingest_reads_grid_without_coordinates_as_raster():
    assert_array_equal(ingest_dataset(GRIDS[-1], "bands").features, [VALUES])


def test_ingest_finds_feature_dimension_of_matrix():
    array = xarray.DataArray(VALUES.T, dims=("feature", "sample"))
    assert not is_grid(array)
    assert_array_equal(ingest_dataset(array, None).features, VALUES)


@pytest.mark.slow
@pytest.mark.parametrize("array", GRIDS)
def test_ingest_recognises_grid_dimensions(array):
    store = ingest_dataset(array, "bands")
    assert store.features.dims == ("feature", "y", "x")
    assert store.features.shape[0] == 1
