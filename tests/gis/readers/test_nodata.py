"""Undeclared nodata values in surfaces, bands and layers, and the options that override them."""

import numpy as np
import pytest
import xarray
from factories import format_ascii_grid, ingest_dataset, make_heights, write_file, write_tif
from numpy.testing import assert_array_equal

from urbanchunks import UserError

Y, X = np.mgrid[:40, :40]
HEIGHTS = make_heights(40, 40)
IMAGE = np.random.default_rng(0).integers(30, 255, (3, 40, 40))
IS_BORDER = (X < 4) | (Y < 4)
IS_PATCH = (abs(X - 20) < 5) & (abs(Y - 20) < 5)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_zero_collar_is_rejected_despite_nodata_tag(dtype):
    heights = np.where(IS_BORDER, 0, np.where(IS_PATCH, -9999, HEIGHTS)).astype(dtype)
    with pytest.raises(UserError, match="nodata=0 .*nodata=-9999 "):
        ingest_dataset(write_tif("a.tif", heights, nodata=-9999))
    expected = np.where(IS_PATCH, np.nan, heights)
    assert_array_equal(
        ingest_dataset("a.tif", nodata=0).elevation, np.where(IS_BORDER, np.nan, expected)
    )
    for nodata in (-9999, "none"):
        assert_array_equal(ingest_dataset("a.tif", nodata=nodata).elevation, expected)


@pytest.mark.parametrize("value", [1, 254, -50.5])
def test_border_far_from_surface_is_rejected(value):
    heights = np.where(IS_BORDER, value, HEIGHTS + 100).astype("f4")
    with pytest.raises(UserError, match=f"nodata={value} "):
        ingest_dataset(write_tif("a.tif", heights, nodata=-9999))
    assert_array_equal(np.isnan(ingest_dataset("a.tif", nodata=value).elevation), IS_BORDER)


def test_zeros_around_corner_of_survey_are_rejected():
    heights = np.where(X + Y < 15, HEIGHTS, 0).astype("f4")
    with pytest.raises(UserError, match="nodata=0 "):
        ingest_dataset(write_tif("a.tif", heights, nodata=-9999))


@pytest.mark.parametrize(
    "heights",
    [np.where(IS_PATCH, HEIGHTS, 0), np.maximum(X - 9.7 + HEIGHTS / 100, 0)],
    ids=["normalised", "coast"],
)
def test_tagged_surface_keeps_real_zeros(heights):
    heights = heights.astype("f4")
    assert_array_equal(ingest_dataset(write_tif("a.tif", heights, nodata=-9999)).elevation, heights)


@pytest.mark.parametrize(
    ("value", "dtype", "is_missing", "tag"),
    [
        (255, "u1", IS_BORDER, None),
        (255, "u1", IS_BORDER, 0),
        (128, "u1", IS_BORDER, None),
        (-999, "i2", IS_BORDER, None),
        (-8888.8, "f4", IS_BORDER, None),
        (0, "u2", IS_PATCH, None),
        (65535, "u2", IS_PATCH, None),
        (-99.9, "f4", IS_PATCH, np.nan),
    ],
)
def test_undeclared_code_in_bands_is_rejected(value, dtype, is_missing, tag):
    image = np.where(is_missing, value, IMAGE).astype(dtype)
    with pytest.raises(UserError, match=f"nodata={value} "):
        ingest_dataset(write_tif("a.tif", image, nodata=tag), "bands")
    assert_array_equal(
        ingest_dataset("a.tif", "bands", nodata=value).features, np.where(is_missing, np.nan, image)
    )
    assert_array_equal(ingest_dataset("a.tif", "bands", nodata="none").features, image)


@pytest.mark.parametrize(
    "image",
    [
        np.where(IS_PATCH, 255, IMAGE // 2),
        np.minimum(400 - 10 * X + IMAGE // 30, 255),
        np.maximum(3 * (X + Y) - 80 + IMAGE // 30, 0),
        np.where(X < 20, 0, IMAGE[:1] % 101),
        np.where(X < 10, 40, np.where(X < 16, 40 + IMAGE % 2, IMAGE - 20)),
    ],
    ids=["saturated roof", "saturated cloud", "shadow", "percentages", "water"],
)
def test_real_extremes_in_bands_are_data(image):
    assert_array_equal(
        ingest_dataset(write_tif("a.tif", image.astype("u1")), "bands").features, image
    )


def test_layer_nodata_none_overrides_tag():
    percentages = np.where(X < 20, 0, IMAGE[0] % 101).astype("u1")
    layer = {"sealed": write_tif("sealed.tif", percentages, nodata=0)}
    store = ingest_dataset(write_tif("a.tif", HEIGHTS), layer=layer, layer_nodata="sealed=none")
    assert_array_equal(store.features[1], percentages)
    assert "Cells of 0 are read as data" in store.notes


@pytest.mark.parametrize("token", ["null", "*", "1.#QNAN"])
def test_ascii_grid_nodata_value_may_be_text(token):
    text = format_ascii_grid(np.where(IS_PATCH, -9999, HEIGHTS)).replace("-9999", token)
    assert_array_equal(
        ingest_dataset(write_file("a.asc", text)).elevation, np.where(IS_PATCH, np.nan, HEIGHTS)
    )


def test_bit_flags_in_cube_are_a_feature_only_if_named():
    variables = {
        "lst": (("y", "x"), HEIGHTS),
        "state": (("y", "x"), IMAGE[0] % 4, {"flag_masks": [1, 2], "flag_meanings": "cloud snow"}),
    }
    xarray.Dataset(variables, {"y": 5e5 - Y[:, 0], "x": 5e5 + X[0]}).to_zarr(
        "a.zarr", zarr_format=2
    )
    store = ingest_dataset("a.zarr", "bands")
    assert store.feature.values.tolist() == ["lst"]
    assert "Left out state" in store.notes
    assert_array_equal(ingest_dataset("a.zarr", "bands", columns="state").features, IMAGE[:1] % 4)


def test_quality_band_is_a_feature_only_if_named():
    for name, band in zip(("SR_B3", "SR_B4", "QA_PIXEL"), IMAGE, strict=True):
        write_tif(f"scene/LC08_T1_{name}.TIF", band.astype("u2"))
    store = ingest_dataset("scene", "bands")
    assert store.feature.values.tolist() == ["SR_B3", "SR_B4"]
    assert "QA_PIXEL" in store.notes
    assert_array_equal(ingest_dataset("scene", "bands", columns="QA_PIXEL").features, IMAGE[2:])
