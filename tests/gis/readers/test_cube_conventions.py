"""The conventions of cubes: CF units, GeoZarr, GDAL's CRS, `_Unsigned` and zarr's layouts."""

import shutil
import sys

import numpy as np
import pyproj
import pytest
import rasterio
import rioxarray  # noqa: F401
import xarray
import zarr
from affine import Affine
from factories import ingest_dataset, make_heights, require_h5py, write_tif
from numpy.testing import assert_allclose, assert_array_equal
from rioxarray.enum import Convention

import urbanchunks
from urbanchunks import UserError

SERIES = np.random.default_rng(0).integers(40, 240, (3, 12, 10)).astype("u1")
DIMENSIONS = ("time", "y", "x")
TRANSFORM = Affine(1000, 0, 500_000, 0, -1000, 5_712_000)


def make_cube(values=SERIES, transform=TRANSFORM, units=("m", "m"), **attributes):
    x = transform.c + transform.a * (np.arange(10) + 0.5)
    y = transform.f + transform.e * (np.arange(12) + 0.5)
    coordinates = {
        "x": ("x", x, {"units": units[0], "axis": "X"}),
        "y": ("y", y, {"units": units[1], "axis": "Y"}),
    }
    return xarray.DataArray(values, coordinates, DIMENSIONS, "rain", attributes)


def save_cube(cube, form, monkeypatch):
    if form == "zarr":
        cube.to_zarr("a.zarr", consolidated=False)
        return "a.zarr"
    if form == "netcdf4 without h5py":
        require_h5py()
        cube.to_netcdf("a.nc", engine="h5netcdf")
        monkeypatch.setitem(sys.modules, "h5py", None)
    else:
        cube.to_netcdf("a.nc", engine="scipy")
    return "a.nc"


each_form = pytest.mark.parametrize("form", ["zarr", "classic", "netcdf4 without h5py"])


@each_form
@pytest.mark.parametrize("mapping", ["none", "wkt", "parameters"])
def test_cube_axes_in_kilometres_are_converted(form, mapping, monkeypatch):
    cube = make_cube(SERIES.astype("f4"), Affine.scale(0.001) @ TRANSFORM, ("km", "km"))
    if mapping != "none":
        cube = cube.rio.write_crs(32631)
    if mapping == "parameters":
        del cube.spatial_ref.attrs["crs_wkt"], cube.spatial_ref.attrs["spatial_ref"]
    store = ingest_dataset(save_cube(cube, form, monkeypatch), None)
    assert bool(store.rio.crs) == (mapping != "none")
    unit_m = store.rio.crs.linear_units_factor[1] if store.rio.crs else 1
    assert Affine.scale(unit_m) @ store.rio.transform() == TRANSFORM
    assert_array_equal(store.features, SERIES)


def test_cube_axis_unit_may_have_multiplier():
    cube = make_cube(SERIES, Affine.scale(1e-5) @ TRANSFORM, ("100 km", "100 km"))
    assert ingest_dataset(cube, None).rio.transform().almost_equals(TRANSFORM)


def test_cube_axes_in_unspecified_degrees_require_crs():
    cube = make_cube(SERIES, Affine(0.11, 0, 0, 0, -0.11, 2), ("degrees", "degrees"))
    with pytest.raises(UserError, match="x in degrees, but no CRS"):
        ingest_dataset(cube, None)
    assert ingest_dataset(cube, None, crs="EPSG:4326").rio.crs == "EPSG:32631"


@pytest.mark.parametrize(
    "attributes",
    [
        {"proj:epsg": 32631, "proj:transform": list(TRANSFORM)},
        {"proj:code": "EPSG:32631", "spatial:bbox": [500_000, 5_700_000, 510_000, 5_712_000]},
        {
            "proj:code": "EPSG:32631",
            "spatial:bbox": [500_500, 5_700_500, 509_500, 5_711_500],
            "spatial:registration": "node",
        },
    ],
)
def test_stac_keys_and_bounding_box_georeference_cube(attributes):
    xarray.Dataset({"rain": (DIMENSIONS, SERIES, attributes)}).to_zarr("a.zarr", consolidated=False)
    store = ingest_dataset("a.zarr", None)
    assert (store.rio.crs, store.rio.transform()) == ("EPSG:32631", TRANSFORM)


@each_form
def test_cube_axes_in_degrees_are_reprojected(form, monkeypatch):
    transform = Affine(0.01, 0, 3, 0, -0.01, 51)
    cube = make_cube(SERIES.astype("f4"), transform, ("degrees_east", "degrees_north"))
    store = ingest_dataset(save_cube(cube, form, monkeypatch), None)
    centre = pyproj.Transformer.from_crs(4326, 32631, always_xy=True).transform(3.05, 50.94)
    assert store.rio.crs == "EPSG:32631"
    assert_allclose([store.x.mean(), store.y.mean()], centre, atol=1000)


@pytest.mark.parametrize(
    ("form", "bits"), [("zarr", 8), ("classic", 8), ("classic", 16), ("netcdf4 without h5py", 16)]
)
def test_unsigned_cube_matches_xarray(form, bits, monkeypatch):
    stored = (SERIES.astype(f"u{bits // 8}") << (bits - 8)).astype(f"i{bits // 8}")
    stored[:, 0, 0] = -1
    packing = {"_Unsigned": "true", "_FillValue": stored[0, 0, 0], "scale_factor": 0.5}
    cube = make_cube(stored, **packing, valid_range=np.array([0, -2], stored.dtype))
    expected = xarray.decode_cf(cube.to_dataset()).rain
    assert expected.min() > 0
    assert_array_equal(ingest_dataset(save_cube(cube, form, monkeypatch), None).features, expected)


@pytest.mark.parametrize("owner", ["rioxarray", "array", "group", "bare array"])
def test_geozarr_attributes_georeference_cube(owner):
    attributes = {"proj:code": "EPSG:32631", "spatial:transform": list(TRANSFORM[:6])}
    cube = xarray.DataArray(SERIES, dims=DIMENSIONS, name="rain")
    if owner == "rioxarray":
        cube = cube.rio.write_crs(32631, convention=Convention.ZARR)
        cube.rio.write_transform(TRANSFORM, convention=Convention.ZARR).to_zarr(
            "a.zarr", consolidated=False
        )
    elif owner == "bare array":
        zarr.create_array("a.zarr", data=SERIES[0], attributes=attributes)
    else:
        dataset = cube.to_dataset()
        (dataset if owner == "group" else dataset.rain).attrs.update(attributes)
        dataset.to_zarr("a.zarr", consolidated=False)
    store = ingest_dataset("a.zarr", "bands")
    assert (store.rio.transform(), store.rio.crs) == (TRANSFORM, "EPSG:32631")
    assert_array_equal(store.features[0], SERIES[0])


def test_invalid_crs_attribute_requires_crs_option():
    make_cube(crs="see the manual").to_zarr("a.zarr", consolidated=False)
    with pytest.raises(UserError, match="CRS of .*a.zarr.*crs"):
        ingest_dataset("a.zarr", None)
    assert ingest_dataset("a.zarr", None, crs="EPSG:32631").rio.crs == "EPSG:32631"


def test_zarr_written_by_gdal_keeps_crs():
    heights = make_heights()
    write_tif("a.zarr", heights, TRANSFORM, "EPSG:32631", driver="Zarr")
    store = ingest_dataset("a.zarr")
    assert (store.rio.transform(), store.rio.crs) == (TRANSFORM, "EPSG:32631")
    assert_array_equal(store.elevation, heights)


def test_absent_chunk_of_cube_requires_nodata():
    values = SERIES.copy()
    values[:, 6:] = 0
    encoding = {"rain": {"chunks": (3, 6, 5)}}
    make_cube(values).to_zarr("a.zarr", encoding=encoding, consolidated=False)
    with pytest.raises(UserError, match=r"\(0, 6, 0\).*nodata=0.*nodata='none'"):
        ingest_dataset("a.zarr", None)
    assert_array_equal(ingest_dataset("a.zarr", None, nodata="none").features, values)
    assert_array_equal(
        ingest_dataset("a.zarr", None, nodata=0).features, np.where(values, values, np.nan)
    )


@pytest.mark.parametrize("values", [SERIES, SERIES[0]], ids=["cube", "matrix"])
def test_rectilinear_chunks_are_read(values):
    chunks = [[1, size - 1] for size in values.shape]
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array("a.zarr", shape=values.shape, chunks=chunks, dtype="u1")[:] = values
    assert_array_equal(ingest_dataset("a.zarr", None).features, values)


@pytest.mark.parametrize("directories", [("a.zarr", "."), (".", "a.zarr")])
@pytest.mark.parametrize("values", [SERIES, SERIES[0]], ids=["cube", "matrix"])
def test_zipped_zarr_is_read(values, directories):
    if values.ndim == 3:
        make_cube().to_zarr("a.zarr", consolidated=False)
    else:
        zarr.create_array("a.zarr", data=values)
    archive = shutil.make_archive("a.zarr", "zip", *directories)
    assert_array_equal(ingest_dataset(archive, None).features, values)


@pytest.mark.parametrize(("crs", "unit_m"), [("EPSG:27700", 1), ("EPSG:2263", 1200 / 3937)])
def test_store_has_cf_metadata_and_saves_as_netcdf(crs, unit_m):
    store = ingest_dataset(write_tif("a.tif", make_heights(), crs=crs))
    assert store.spatial_ref.grid_mapping_name == pyproj.CRS(crs).to_cf()["grid_mapping_name"]
    assert float(store.x.units.removesuffix("metre") or 1) == pytest.approx(unit_m)
    urbanchunks.open_store("out.zarr").to_netcdf("a.nc", engine="scipy")
    for path in ('ZARR:"out.zarr":/elevation', "netcdf:a.nc:elevation"):
        with rasterio.open(path) as raster:
            assert (raster.crs, raster.transform) == (crs, store.rio.transform())
            assert_array_equal(raster.read(1), store.elevation)
