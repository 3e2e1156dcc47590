"""CF decoding of zarr input, and the cube reader's effect on the warning filters."""

import warnings

import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks.engine.storage.matrices import open_matrix


@pytest.mark.slow
def test_threaded_cube_ingest_preserves_warning_filters():
    values = np.random.default_rng(0).random((2, 1100, 1100), "f4")
    cube = xarray.DataArray(values, dims=("time", "y", "x"), name="ndvi")
    cube.to_zarr("cube.zarr", consolidated=False, encoding={"ndvi": {"chunks": (2, 256, 256)}})
    options = {"features": "bands", "workers": 4, "force": True}
    urbanchunks.ingest(cube[:, :9, :9], **options)  # libraries add filters when they are imported
    expected = list(warnings.filters)
    for _ in range(3):
        urbanchunks.ingest("cube.zarr", **options)
        assert warnings.filters == expected


def test_valid_range_applies_to_packed_matrix():
    attributes = {"valid_range": [0, 100], "_FillValue": 7, "scale_factor": 0.5, "add_offset": 1}
    stored = np.array([[-1, 0], [7, 100], [101, 4]], "i2")
    zarr.create_array("matrix.zarr", data=stored, attributes=attributes)
    expected = [[np.nan, 1], [np.nan, 51], [np.nan, 3]]
    assert_array_equal(open_matrix("matrix.zarr").read(0, 3), expected)
