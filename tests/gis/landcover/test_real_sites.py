"""Maps of public surveys, against their producers' classes. Needs URBANCHUNKS_REAL_DATA."""

import json

import laspy
import numpy as np
import pytest
import rasterio
import rasterio.features
import rasterio.merge
from factories import ingest_dataset, read_labels, write_tif
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks import UserError


@pytest.mark.slow
def test_london_clusters_are_seamless_and_independent_of_hills(real_data):
    tiles = real_data / "rasters" / "london-2m"
    store = ingest_dataset(tiles, "terrain", outliers="keep")
    merged, transform = rasterio.merge.merge(sorted(tiles.glob("*.asc")), masked=True)
    assert_array_equal(store.elevation, merged[0].filled(np.nan))
    assert (store.rio.crs, store.rio.transform()) == ("EPSG:27700", transform)
    full = urbanchunks.cluster("out.zarr", method="fcm")
    labels = read_labels("clusters")
    assert_array_equal(labels < 0, merged.mask[0])
    explained = np.array([store.ground.values[labels == j].mean() for j in range(5)])[labels]
    assert explained.var() < 0.05 * np.nanvar(store.ground)
    for changes in ((np.diff(labels, axis=0) != 0).mean(1), (np.diff(labels, axis=1) != 0).mean(0)):
        assert (changes[499::500] < 1.15 * changes[497:-3:500]).all()
    mini = urbanchunks.cluster("out.zarr", "mini", method="minibatch-fcm", m=full.m)
    assert mini.objective == pytest.approx(full.objective, rel=0.01)


def read_labels_inside(shapes, result):
    with rasterio.open(f"{result}/labels.tif") as tiff:
        labels = tiff.read(1, masked=True)
        mask = rasterio.features.geometry_mask(shapes, tiff.shape, tiff.transform, invert=True)
    return labels[mask].compressed()


@pytest.mark.slow
def test_london_cover_and_districts_match_known_sites(real_data):
    tiles = real_data / "rasters" / "london-2m"
    urbanchunks.cover(urbanchunks.ingest(tiles))
    sites = {}
    for site in json.loads((real_data / "vectors" / "london-places.geojson").read_text())[
        "features"
    ]:
        sites.setdefault(site["properties"]["kind"], []).append(site["geometry"])
    for box in sites["wood"]:
        assert (read_labels_inside([box], "cover") == 3).mean() > 0.7
        assert (read_labels_inside([box], "cover") == 2).mean() < 0.02
    for box in sites["terrace"]:
        assert (read_labels_inside([box], "cover") == 3).mean() < 0.08

    for box in (sites["terrace"][0], sites["villa"][0], sites["block"][0]):
        area = rasterio.features.bounds(box)
        urbanchunks.cover(
            urbanchunks.ingest("urban.zarr", area=area, output="a.zarr", force=True),
            "alone",
            force=True,
        )
        clipped_counts, full_counts = (
            np.bincount(read_labels_inside([box], result)) for result in ("alone", "cover")
        )
        assert np.abs(clipped_counts - full_counts).max() < 0.03 * full_counts.sum()

    urbanchunks.cluster(urbanchunks.ingest("cover", "form.zarr", features="form"), k=8)
    counts = np.array(
        [np.bincount(read_labels_inside(b, "clusters"), minlength=8) for b in sites.values()]
    )
    assert (counts / counts.sum(axis=1, keepdims=True)).max(axis=0).sum() / len(sites) > 0.88


@pytest.mark.slow
def test_delft_requires_nodata_and_estimates_ground(real_data):
    directory = real_data / "rasters" / "delft-5m"
    for path in (directory, *directory.glob("*.tif")):
        with pytest.raises(UserError, match="nodata=0"):
            ingest_dataset(path, "terrain")
    with rasterio.open(directory / "tud-dtm-5m.tif") as tiff:
        dtm = np.where(tiff.read(1) == 0, np.nan, tiff.read(1))
    error = ingest_dataset(directory / "tud-dsm-5m.tif", "terrain", nodata=0).ground.values - dtm
    assert np.nanmedian(np.abs(error)) < 0.2
    assert np.nanmean(np.abs(error)) < 0.4
    assert (
        np.nanmax(np.abs(ingest_dataset(directory, "terrain", nodata=0).ground.values - dtm)) == 0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site", "cell", "trees", "targets"),
    [  # for five clusters and for cover: from the cloud, then from its top surface alone
        ("montpellier", 1, (4, 5), [(0.94, 0.965), (0.89, 0.90)]),
        ("delft", 1, (1,), [(0.91, 0.925), (0.87, 0.90)]),
        ("amsterdam", 1, (1,), [(0.97, 0.97), (0.95, 0.96)]),
        ("breton-town", 3, (4, 5), [(0.93, 0.94), (0.83, 0.86)]),
        ("forest", 5, (4, 5), [(0.98, 0.98), (0.97, 0.95)]),
        ("seville", 2, (4, 5), [(0.82, 0.81), (0.82, 0.81)]),
    ],
)
def test_maps_and_ground_match_producer_classes(real_data, site, cell, trees, targets):
    points, files = [], []
    for path in sorted((real_data / "clouds" / site).glob("*.laz")):
        cloud = laspy.read(path)
        cloud.points = cloud.points[~np.isin(cloud.classification, (7, 12, 18, 65, 66))]
        points.append(np.column_stack([cloud.x, cloud.y, cloud.z, cloud.classification]))
        cloud.classification[:] = 1
        cloud.write(path.with_suffix(".las").name)
        files.append(path.with_suffix(".las").name)
    all_points = np.concatenate(points)
    x, y, z, classes = all_points[np.argsort(all_points[:, 2], kind="stable")].T
    for of_clusters, of_cover in targets:
        store = ingest_dataset(files, "terrain", resolution=cell)
        columns, rows = ((axis + 1e-6).astype(int) for axis in ~store.rio.transform() @ (x, y))
        error = (store.ground.values[rows, columns] - z)[classes == 2]
        assert np.nanmedian(np.abs(error)) < 0.5
        top = np.full(store.elevation.shape, -1.0)
        top[rows, columns] = classes
        truth = np.select([top == 2, top == 6, np.isin(top, trees)], [0, 1, 2], -1)
        has_reference = truth >= 0
        urbanchunks.cluster("out.zarr", force=True)
        counts = np.zeros((6, 3))
        np.add.at(counts, (read_labels("clusters")[has_reference], truth[has_reference]), 1)
        assert counts[:5].max(axis=1).sum() / has_reference.sum() >= of_clusters
        urbanchunks.cover("out.zarr", force=True)
        mapped_labels = np.array([0, 2, 1, 2, -1])[read_labels("cover")]  # low counts as tree
        assert (mapped_labels == truth)[has_reference].mean() >= of_cover
        files = write_tif(
            "top.tif", np.where(top >= 0, store.elevation, np.nan), store.rio.transform(), None
        )
