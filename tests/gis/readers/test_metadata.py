"""Raster tags, sidecars and block layouts."""

import os

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
from factories import (
    NORTH,
    WEST,
    format_ascii_grid,
    ingest_dataset,
    make_heights,
    make_transform,
    write_file,
    write_tif,
)
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.enums import ColorInterp
from scipy.io import netcdf_file

from urbanchunks import UserError
from urbanchunks.gis import crs
from urbanchunks.gis.readers import gdal_cells, registry
from urbanchunks.gis.units import parse_z_unit_m
from urbanchunks.io.discovery import discover_input_files

Z = make_heights()
LOCAL = 'LOCAL_CS["Site grid",UNIT["metre",1]]'


def write_tagged_raster(values, **attributes):
    with rasterio.open(write_tif("a.tif", values), "r+") as tiff:
        tiff.update_tags(1, **attributes)
    return "a.tif"


def write_alpha_raster(bands, last):
    kinds = [ColorInterp.gray, *[ColorInterp.undefined] * (len(bands) - 1), ColorInterp.alpha]
    with rasterio.open(write_tif("a.tif", np.stack([*bands, last])), "r+") as tiff:
        tiff.colorinterp = kinds
    return "a.tif"


@pytest.mark.parametrize(("count", "dtype"), [(1, "f4"), (3, "u1"), (4, "u2")])
def test_alpha_masks_any_bands(count, dtype):
    band = Z.astype(dtype)
    store = ingest_dataset(
        write_alpha_raster([band] * count, ((Z < 30) * 255).astype(dtype)), "bands"
    )
    assert_array_equal(store.features, [np.where(Z < 30, band, np.nan)] * count)


def test_gdal_reader_keeps_near_infrared_band_tagged_as_alpha():
    image = np.random.default_rng(0).integers(0, 256, (4, 30, 30)).astype("u1")
    store = ingest_dataset(write_tif("a.tif", image), "bands")
    assert_array_equal(store.features, image)
    assert "band_4 is tagged as alpha" in store.notes


@pytest.mark.parametrize(
    ("names", "metres"),
    [
        ("US_survey_foot|ftUS|Foot_US|us-ft|U.S. Survey Feet", 1200 / 3937),
        ("international_foot|feet|ft", 0.3048),
        ("m|Meters|metres above sea level|m a.s.l.|m NAP", 1),
        ("dm|decimetre", 0.1),
        ("km", 1000),
        ("K|m s-1|m/s|mm per day|m2|1|fathom", None),
    ],
)
def test_z_unit_accepts_alternative_spellings(names, metres):
    assert {parse_z_unit_m(name) for name in names.split("|")} == {metres}


def test_gdal_reader_applies_known_unit_and_rejects_unknown_unit():
    assert_allclose(
        ingest_dataset(write_tif("a.tif", Z, tags={"units": ["dm"]})).elevation, Z / 10, 1e-6
    )
    write_tif("a.tif", Z, tags={"units": ["cubits"]})
    with pytest.raises(UserError, match="cubits.*`z_unit`"):
        ingest_dataset("a.tif")
    assert_array_equal(ingest_dataset("a.tif", z_unit="m").elevation, Z)
    assert_array_equal(ingest_dataset("a.tif", "bands").features[0], Z)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"positive": "down"}, -Z),
        ({"valid_min": 20}, np.where(Z < 20, np.nan, Z)),
        ({"valid_range": "{20,30}"}, np.where((Z < 20) | (Z > 30), np.nan, Z)),
        ({"missing_value": Z[0, 0]}, np.where(Z[0, 0] == Z, np.nan, Z)),
    ],
)
def test_reader_applies_cf_attributes(attributes, expected):
    assert_array_equal(ingest_dataset(write_tagged_raster(Z, **attributes)).elevation, expected)
    rasterio.shutil.copy("a.tif", "a.nc", driver="netCDF")
    with netcdf_file("a.nc", "a", mmap=False) as file:
        for name, value in attributes.items():
            setattr(
                file.variables["Band1"], name, np.float32([20, 30]) if "range" in name else value
            )
    assert_array_equal(ingest_dataset("a.nc").elevation, expected)


@pytest.mark.parametrize("name", ["a.asc", "a.tif"])
def test_reader_applies_scale_from_aux_xml(name):
    write_file(name, format_ascii_grid(Z)) if name == "a.asc" else write_tif(name, Z)
    band = "<Offset>5</Offset><Scale>0.5</Scale><UnitType>ft</UnitType>"
    write_file(
        f"{name}.aux.xml",
        f'<PAMDataset><PAMRasterBand band="1">{band}</PAMRasterBand></PAMDataset>',
    )
    assert_allclose(ingest_dataset(name).elevation, (Z / 2 + 5) * 0.3048, 1e-6)


def test_local_crs_is_accepted_alone_and_resolved_in_mosaic():
    assert_array_equal(ingest_dataset(write_tif("t/a.tif", Z, crs=LOCAL), "terrain").elevation, Z)
    write_tif("t/b.tif", Z, make_transform(WEST + 10))
    with pytest.raises(UserError, match="Site grid.*crs"):
        ingest_dataset("t")
    store = ingest_dataset("t", crs="EPSG:27700")
    assert_array_equal(store.elevation, np.hstack([Z, Z]))
    assert store.rio.crs == "EPSG:27700"


def test_gdal_reader_handles_undefined_geopackage_crs():
    write_tif("a.gpkg", Z, crs=None, driver="GPKG")
    assert "no CRS" in ingest_dataset("a.gpkg").notes
    assert ingest_dataset("a.gpkg", crs="EPSG:27700").rio.crs == "EPSG:27700"


@pytest.mark.slow
def test_sidecars_parse_arcinfo_prj_and_allow_override_of_invalid_prj():
    write_file("a.asc", format_ascii_grid(Z, south=4_000_000))
    write_file(
        "a.prj", "Projection UTM\nZone 11\nDatum NAD83\nZunits FEET\nUnits METERS\nParameters\n"
    )
    store = ingest_dataset("a.asc")
    assert store.rio.crs == "EPSG:26911"
    assert_allclose(store.elevation, Z * 0.3048, 1e-5)
    write_file("a.prj", "nonsense")
    with pytest.raises(UserError, match="`crs`"):
        ingest_dataset("a.asc")
    assert ingest_dataset("a.asc", crs="EPSG:26911").rio.crs == "EPSG:26911"


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "noted"), [(0.25, True), (50, False)])
def test_ingest_notes_datum_shift_error_above_cell_size(cell, noted):
    x, y = pyproj.Transformer.from_crs(27700, 32630, always_xy=True).transform(WEST, NORTH)
    write_tif("a.tif", Z, make_transform(x, y, cell), "EPSG:32630")
    assert ("datum shift" in ingest_dataset("a.tif", crs="EPSG:27700").notes) == noted


def test_reprojection_within_one_datum_is_exact():
    utm, mercator = map(crs.to_horizontal_wkt, ("EPSG:32630", "EPSG:3857"))
    assert crs.get_transform_accuracy_m(utm, mercator, (5e5, 5e6, 5e5, 5e6)) == 0


def test_fingerprints_include_vrt_sources_and_sidecars():
    rasterio.shutil.copy(write_tif("source/a.tif", Z).resolve(), "inner.vrt", driver="VRT")
    source = "<SimpleSource><SourceFilename>inner.vrt</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand dataType="Float32" band="1">{source}</VRTRasterBand>'
    write_file("a.vrt", f'<VRTDataset rasterXSize="10" rasterYSize="12">{band}</VRTDataset>')
    inputs = discover_input_files(["a.vrt"])
    seen = [registry.get_dependency_fingerprints(inputs)]
    assert registry.get_dependency_fingerprints(inputs) in seen
    for change in (
        lambda: os.utime("source/a.tif", (1, 1)),
        lambda: write_file("source/a.tif.aux.xml", "<PAMDataset/>"),
        lambda: write_file("a.prj", "EPSG:27700"),
    ):
        change()
        assert registry.get_dependency_fingerprints(inputs) not in seen
        seen.append(registry.get_dependency_fingerprints(inputs))


@pytest.mark.parametrize(
    ("bands", "layout"),
    [
        (1, {"blockysize": 7}),
        (3, {"blockysize": 600, "interleave": "pixel"}),
        (2, {"tiled": True, "blockxsize": 1040, "blockysize": 320}),
    ],
)
def test_strips_and_large_blocks_are_decoded_once(bands, layout, monkeypatch):
    values = np.random.default_rng(0).integers(1, 999, (bands, 600, 1300)).astype("i2")
    write_tif("a.tif", values, compress="packbits", nodata=0, **layout)
    windows = []
    read = gdal_cells.GdalReader.read_from_dataset

    def record_read(cells, dataset, window):
        windows.append(window)
        return read(cells, dataset, window)

    monkeypatch.setattr(gdal_cells.GdalReader, "read_from_dataset", record_read)
    assert_array_equal(ingest_dataset("a.tif", "bands").features, values)
    rows, columns = layout["blockysize"], layout.get("blockxsize", 1300)
    assert all(window.row % rows == window.column % columns == 0 for window in windows)
    assert sum(window.rows * window.columns for window in set(windows)) == 600 * 1300


def test_memory_estimate_counts_every_band_of_block():
    values = np.ones((12, 1000, 1000), "u1")
    write_tif("one.tif", values.astype("f4"), blockysize=1000, compress="packbits")
    write_tif("tiled.tif", values, tiled=True)
    one, tiled = (
        registry.estimate_read_task_bytes(discover_input_files([name]))
        for name in ("one.tif", "tiled.tif")
    )
    assert one - tiled > 4 * values.size
