"""What ingest, cluster, predict and compare write, read back with other tools."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray
from factories import (
    NORTH,
    WEST,
    compute_memberships,
    compute_squared_distances,
    make_blobs,
    make_transform,
    read_labels,
    write_polygons,
)
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_command
from sklearn import metrics
from sklearn.datasets import load_iris

import urbanchunks


@pytest.mark.slow
@pytest.mark.parametrize("features", ["terrain", "neighbourhood:40"])
def test_store_is_identical_in_gdal_and_xarray(town, town_tif, features):
    store = urbanchunks.ingest(town_tif, features=features).location
    dataset = xarray.open_zarr(store)
    assert_array_equal(dataset.elevation, town[0])
    assert_array_equal(urbanchunks.open_store(store).features, dataset.features)
    assert dataset.rio.crs == "EPSG:27700"
    for name, values in (("elevation", town[0]), ("features:1", dataset.features[1])):
        with rasterio.open(f'ZARR:"{store}":/{name}') as gdal:
            assert gdal.crs == "EPSG:27700"
            assert gdal.transform == make_transform()
            assert_array_equal(gdal.nodata, 65535 if gdal.dtypes[0] == "uint16" else np.nan)
            metres = gdal.read(1, masked=True) * gdal.scales[0] + gdal.offsets[0]
            assert_array_equal(metres.filled(np.nan), values)


@pytest.mark.slow
@pytest.mark.parametrize("features", ["terrain", "neighbourhood:40"])
def test_result_files_match_model(town_tif, features):
    store = urbanchunks.ingest(
        town_tif, features=features, area=(WEST, NORTH - 600, WEST + 530, NORTH)
    )
    result = urbanchunks.cluster(store, method="fcm", k=4, memberships=True)
    model = json.loads(Path("clusters/model.json").read_text())
    cells = xarray.open_zarr(store.location).features.values
    valid = np.isfinite(cells).all(axis=0)
    x = cells[:, valid].T * model["scale"]
    centres = np.multiply(model["centres"], model["scale"])
    distances = compute_squared_distances(x, centres)
    u = compute_memberships(x, centres, model["m"])
    labels = read_labels("clusters")
    assert_array_equal(labels >= 0, valid)
    assert (labels[valid] != distances.argmin(axis=1)).sum() <= 2
    assert result.objective == pytest.approx((u ** model["m"] * distances).sum(), 1e-5)
    assert_allclose(
        xarray.open_zarr("clusters/result.zarr").memberships.values[:, valid].T, u, atol=1e-4
    )
    assert result.labels.rio.crs == "EPSG:27700"
    with rasterio.open("clusters/memberships.tif") as tiff:
        assert_allclose(tiff.read()[:, valid].T, u, atol=1e-4)
    with rasterio.open("clusters/labels.tif") as tiff:
        assert tiff.crs == "EPSG:27700"
        assert tiff.transform == make_transform()
        assert tiff.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert_array_equal(tiff.read(1, masked=True).astype(int).filled(-1), labels)
        colours = [tiff.colormap(1)[j][:3] for j in range(4)]
    with rasterio.open("clusters/labels.tif", overview_level=0) as overview:
        blocks = labels.reshape(300, 2, 265, 2)
        assert (blocks == overview.read(1).astype("i1")[:, None, :, None]).any(axis=(1, 3)).all()
    entries = ElementTree.parse("clusters/labels.qml").findall(".//paletteEntry")
    assert [tuple(bytes.fromhex(entry.get("color")[1:])) for entry in entries] == colours
    table = pd.read_csv("clusters/clusters.csv")
    groups = pd.Series(cells[0, valid], dtype=float).groupby(labels[valid])
    assert table["size"].tolist() == table.area_m2.tolist() == groups.size().tolist()
    assert_allclose(table[f"{model['features'][0]}_mean"], groups.mean(), 1e-4, 1e-6)
    assert_allclose(table[f"{model['features'][0]}_std"], groups.std(ddof=0), 1e-4, 1e-6)
    assert "srcdoc" in result._repr_html_()


def test_quality_indices_match_scikit_learn_and_published_values():
    x = load_iris().data
    np.save("iris.npy", x)
    hard = urbanchunks.cluster("iris.npy", "hard", k=3)
    labels = read_labels("hard")
    sorted_distances = np.sort(np.sqrt(compute_squared_distances(x, hard.model.centres)))
    assert hard.quality["calinski_harabasz"] == pytest.approx(
        metrics.calinski_harabasz_score(x, labels)
    )
    assert hard.quality["davies_bouldin"] == pytest.approx(metrics.davies_bouldin_score(x, labels))
    assert hard.quality["simplified_silhouette"] == pytest.approx(
        (1 - sorted_distances[:, 0] / sorted_distances[:, 1]).mean()
    )
    assert hard.quality["rebuild_rmse"] == pytest.approx(
        np.sqrt(((x - hard.model.centres[labels]) ** 2).mean())
    )
    assert hard.original_bytes == x.nbytes
    assert hard.summary_bytes == 150 + 3 * 4 * 8
    fuzzy = urbanchunks.cluster("iris.npy", "fuzzy", k=3, method="fcm", memberships=True)
    centres = fuzzy.model.centres
    u = compute_memberships(x, centres, 2)
    min_separation = np.sort(compute_squared_distances(centres, centres))[:, 1].min()
    assert_allclose(xarray.open_zarr("fuzzy/result.zarr").memberships, u, atol=1e-6)
    assert fuzzy.quality["partition_coefficient"] == pytest.approx(0.7833975, abs=1e-5)
    assert fuzzy.quality["partition_entropy"] == pytest.approx(-(u * np.log(u)).sum() / 150)
    assert fuzzy.quality["xie_beni"] == pytest.approx(60.50571 / 150 / min_separation)
    assert fuzzy.quality["calinski_harabasz"] == pytest.approx(
        metrics.calinski_harabasz_score(x, read_labels("fuzzy"))
    )


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 255, 256, 300])
def test_labels_do_not_overflow_dtype(town_tif, k):
    urbanchunks.cluster(urbanchunks.ingest(town_tif, features="elevation", step=5), k=k)
    with rasterio.open("clusters/labels.tif") as tiff:
        assert np.unique(tiff.read(1, masked=True).compressed()).tolist() == list(range(k))


def test_one_feature_takes_two_passes(town_tif):
    assert urbanchunks.cluster(urbanchunks.ingest(town_tif, features="elevation")).passes == 2


def test_given_centres_keep_their_order():
    x = make_blobs([50] * 3, 2)[0]
    np.save("x.npy", x)
    for order in ([0, 50, 100], [100, 0, 50]):
        np.save("centres.npy", x[order])
        urbanchunks.cluster("x.npy", init="centres.npy", force=True)
        assert read_labels("clusters")[order].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_cluster_reports_collapse():
    np.save("x.npy", make_blobs([500] * 4, 100, spread=0.3)[0])
    completed = run_command(
        "cluster", "x.npy", "--method", "fcm", "-m", 2, "-q", "--dashboard", "off"
    )
    assert "COLLAPSED" in completed.stdout
    assert "collapsed" in completed.stderr


def test_auto_k_finds_groups_within_8_passes():
    np.save("x.npy", make_blobs([8000] * 7, 5)[0])
    result = urbanchunks.cluster("x.npy", k="auto")
    assert result.k == 7
    assert result.passes <= 8


def test_zones_sum_area_per_cluster(town_store):
    boxes = [
        shapely.box(WEST + a, NORTH - 600, WEST + b, NORTH - 100)
        for a, b in ((0, 400), (300, 900), (5000, 6000))
    ]
    urbanchunks.cluster(
        town_store,
        zones=write_polygons("wards.gpkg", boxes, ["=West", "East", "Far"], "EPSG:27700"),
    )
    table = pd.read_csv("clusters/zones.csv", index_col="zone")
    labels = read_labels("clusters")
    assert table.index.tolist() == ["'=West", "East", "Far"]
    for (_, row), part in zip(
        table.iterrows(), (labels[100:600, :400], labels[100:600, 300:], labels[:0]), strict=True
    ):
        areas = row[["mapped_m2", *(f"cluster_{j}_m2" for j in range(5))]].tolist()
        assert areas == [(part >= 0).sum(), *np.bincount(part[part >= 0], minlength=5)]


def test_cluster_descriptions_are_unique(town_store):
    clusters = urbanchunks.cluster(town_store, k=12).clusters
    assert len({cluster["description"] for cluster in clusters}) == 12
