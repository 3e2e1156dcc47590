"""Public survey data, against independent reads. Skipped without URBANCHUNKS_REAL_DATA."""

import shutil
import warnings

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.merge
from factories import ingest_dataset
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError

# The expected error pattern for each rejected file, and the options that resolve it, if any.
REFUSED = {
    "all-nodata.tif": ("bands", None),
    "cog_uint8_rgb_mask.tif": ("features[ =]'?bands", {"features": "bands"}),
    "cog_scale.tif": ("features[ =]'?bands", {"features": "bands"}),
    "cog_scale_epsg4326.tif": ("features[ =]'?bands", {"features": "bands"}),
    "inverted_lat.tif": ("360 degrees", None),
    "small_dem_3m_merged.tif": ("z_unit", {"features": "bands"}),
    "no-points.las": ("no points", None),
}


@pytest.mark.slow
def test_ingest_of_agency_zip_matches_rasterio_merge(real_data):
    archive = real_data / "rasters" / "LIDAR-DSM-1M-TL35ne.zip"
    merged, _ = rasterio.merge.merge(
        [f"zip://{archive}!tl355{n}_DSM_1M.asc" for n in (5, 6)], masked=True
    )
    assert_array_equal(ingest_dataset(archive).elevation, merged[0].filled(np.nan))


@pytest.mark.slow
def test_raster_reader_matches_rasterio_or_raises(real_data):
    paths = sorted(
        path for path in (real_data / "formats").rglob("*") if path.suffix in (".tif", ".asc")
    )
    assert len(paths) > 10
    for path in paths:
        print(path)
        cause, options = REFUSED.get(path.name, (None, {}))
        if cause:
            with pytest.raises(UserError, match=cause):
                ingest_dataset(path)
        if options is None:
            continue
        store = ingest_dataset(path, **options)
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as source:
            values = source.read(1, masked=True).astype(float).filled(np.nan)
            values = np.where((np.abs(values) > 1e30) | (values == -9999), np.nan, values)
            values = values * source.scales[0] + source.offsets[0]
        actual = store.features.values[0]
        if actual.shape == values.shape and store.rio.crs == source.crs:
            assert_allclose(
                actual,
                values[::-1]
                if source.transform.e > 0 and not source.transform.is_identity
                else values,
                1e-6,
            )
        else:  # resampled, so compare at the output cell centres
            x, y = np.meshgrid(store.x, store.y)
            if source.crs:
                x, y = pyproj.Transformer.from_crs(
                    store.rio.crs, source.crs, always_xy=True
                ).transform(x, y)
            is_valid = np.isfinite(actual)
            columns, rows = ~source.transform @ (x[is_valid], y[is_valid])
            expected = values[
                np.clip(rows.astype(int), 0, len(values) - 1),
                np.clip(columns.astype(int), 0, values.shape[1] - 1),
            ]
            assert (
                np.nanmedian(np.abs(actual[is_valid] - expected)) <= 0.2 * np.nanstd(values) + 1e-6
            )


@pytest.mark.slow
def test_las_reader_matches_laspy_or_raises(real_data):
    paths = sorted(path for path in real_data.rglob("*.la[sz]") if "cases" not in path.parts)
    assert len(paths) > 15
    for path in paths:
        print(path)
        if path.name in REFUSED:
            with pytest.raises(UserError, match=REFUSED[path.name][0]):
                ingest_dataset(path)
            continue
        store = ingest_dataset(path, resolution=5, outliers="keep")
        cloud = laspy.read(path)
        keep = ~np.isin(cloud.classification, (7, 18)) & (np.asarray(cloud.withheld) == 0)
        x, y, z = (np.asarray(axis)[keep] for axis in (cloud.x, cloud.y, cloud.z))
        if "Reprojected" in store.notes:
            x, y = pyproj.Transformer.from_crs(
                cloud.header.parse_crs(), store.rio.crs, always_xy=True
            ).transform(x, y)
        unit = store.rio.crs.linear_units_factor[1] if store.rio.crs else 1
        declared = cloud.header.parse_crs() if store.rio.crs else None
        if declared and declared.is_compound:
            unit = declared.axis_info[2].unit_conversion_factor
        columns, rows = ~urbanchunks.open_store("out.zarr").rio.transform() @ (x, y)
        highest = np.full(store.elevation.shape, np.nan)
        np.fmax.at(highest, ((rows + 1e-6).astype(int), (columns + 1e-6).astype(int)), z * unit)
        assert_allclose(
            store.elevation.values[np.isfinite(highest)], highest[np.isfinite(highest)], 1e-5
        )
        assert np.nansum(store.density) * 25 == pytest.approx(len(z), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dem-beats-dsm", "dem-newer", "dem-same-grid", "xyz-pair"])
def test_ingest_preserves_buildings_of_published_dsm_and_dtm(real_data, case):
    store = ingest_dataset(real_data / "cases" / case, "terrain")
    assert (store.elevation - store.ground).max() > 5
    assert "Paired by their values" in store.notes


def test_ingest_identifies_delft_dsm_and_dtm_by_values(real_data, tmp_path):
    for name, part in (("a.tif", "dtm"), ("b.tif", "dsm")):
        shutil.copy(real_data / "rasters" / "delft-5m" / f"tud-{part}-5m.tif", tmp_path / name)
    assert "such as a.tif, give the ground" in ingest_dataset(["a.tif", "b.tif"], nodata=0).notes


def test_orthophoto_layer_over_cloud_distinguishes_trees(real_data):
    cloud = real_data / "clouds" / "montpellier" / "test_data_77055_627760_LA93_IGN69.laz"
    store = ingest_dataset(
        cloud, "terrain", layer={"irc": real_data / "imagery" / "montpellier_irc.tif"}
    )
    infrared, red, crown = store.features.sel(feature=["irc_1", "irc_2", "multiple_returns"]).values
    greenness = (infrared - red) / (infrared + red)
    assert np.nanmean(greenness[crown > 0.5]) > np.nanmean(greenness[crown < 0.1]) + 0.1
