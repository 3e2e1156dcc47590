"""`ingest --smooth`, against a dense adjacency matrix."""

import json
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyogrio
import pytest
import shapely
from in_process import run_cli
from result_factories import read_layer, write_layer

import urbanchunks
from urbanchunks.errors import UserError


def write_squares(path, side, n_features=2, seed=0):
    """Write shuffled squares with rounding errors. Return their values and queen adjacency."""
    rng = np.random.default_rng(seed)
    x, y = rng.permutation(np.indices((side, side)).reshape(2, -1), axis=1)
    values = rng.uniform(1, 9, (len(x), n_features)) + 9 * (x > side / 2)[:, None]
    values[3, 0] = np.nan
    squares = shapely.box(x * 10, y * 10, x * 10 + 10 - 1e-9, y * 10 + 10 - 1e-9)
    write_layer(path, squares, {f"noise{j}": column for j, column in enumerate(values.T)})
    return values, np.maximum(abs(x - x[:, None]), abs(y - y[:, None])) == 1


def blend_values(values, adjacency, weight):
    means = adjacency @ np.nan_to_num(values) / (adjacency @ np.isfinite(values).astype(float))
    return (1 - weight) * values + weight * means


def read_smoothed(store):
    return urbanchunks.open_store(store)["smoothed"].values


@pytest.mark.parametrize("weight", [0.3, 1])
def test_smooth_matches_dense_blend_across_parts_and_chunks(weight, monkeypatch):
    monkeypatch.setattr("urbanchunks.tables.readers.vector._MAX_BATCH_ROWS", 23)
    monkeypatch.setattr("urbanchunks.engine.storage.keys._MAX_PART_ROWS", 23)
    monkeypatch.setattr("urbanchunks.engine.limits.CHUNK_SIDE", 4)
    monkeypatch.setattr("urbanchunks.tables.smoothing._QUERY_ROWS", 5)
    values, adjacency = write_squares("a.gpkg", 9)
    store = urbanchunks.ingest("a.gpkg", smooth=weight)
    assert len(list(Path(store, "keys").iterdir())) > 1
    assert len(list(Path(store, "smoothed").glob("*.0"))) > 1
    np.testing.assert_allclose(read_smoothed(store), blend_values(values, adjacency, weight))


@pytest.mark.parametrize("method", ["kmeans", "cosine"])
def test_smooth_profiles_and_layer_have_unblended_values(method):
    values, _ = write_squares("a.gpkg", 6)
    store = urbanchunks.ingest("a.gpkg", smooth=0.6, log="noise1")
    urbanchunks.cluster(store, "types", k=2, method=method)
    fields = read_layer("types/labels.gpkg")[0]
    np.testing.assert_allclose(fields[["noise0", "noise1"]], values)
    groups, profiles = pd.DataFrame(values).groupby(fields.label), pd.read_csv("types/clusters.csv")
    np.testing.assert_allclose(profiles[["noise0_mean", "noise1_mean"]], groups.mean(), 1e-5)
    np.testing.assert_allclose(profiles[["noise0_std", "noise1_std"]], groups.std(ddof=0), 1e-5)


def test_smooth_descriptions_are_of_unblended_values():
    x = np.arange(6)
    write_layer("a.gpkg", shapely.box(x, 0, x + 1, 1), {"noise": [1.5, 9.5] * 3})
    result = urbanchunks.cluster(urbanchunks.ingest("a.gpkg", smooth=1), k=2)
    descriptions = [result.clusters[int(label)]["description"] for label in result.labels.values]
    assert descriptions == ["low noise", "high noise"] * 3


@pytest.mark.slow
def test_predict_smooths_raw_polygons_and_stores():
    write_squares("a.gpkg", 6)
    result = urbanchunks.cluster(urbanchunks.ingest("a.gpkg", smooth=0.7), k=4)
    values, adjacency = write_squares("b.gpkg", 7, seed=1)
    offsets = blend_values(values, adjacency, 0.7)[:, None] - result.model.centres
    expected = np.nansum((offsets * result.model.features.scale) ** 2, axis=2).argmin(axis=1)
    stores = [urbanchunks.ingest("b.gpkg", f"{w}.zarr", smooth=w) for w in (0, 0.2, 0.7)]
    for index, source in enumerate(["b.gpkg", *stores]):
        labels = urbanchunks.predict(result, source, f"new{index}").labels.values
        np.testing.assert_array_equal(np.delete(labels, 3), np.delete(expected, 3))
    table = pd.DataFrame(values, columns=["noise0", "noise1"])
    with pytest.raises(UserError, match=r"smooth=0\.7"):
        result.model.predict(table)
    with pytest.raises(UserError, match=r"smooth=0\.7"):
        urbanchunks.predict(result, table, "table")


def test_smooth_clips_outliers_and_keeps_isolated_rows():
    x = np.arange(20)
    shapes = [*shapely.box(x, 0, x + 1, 1), shapely.box(50, 0, 51, 1), None]
    values = np.array([1e6, *[1, 2] * 10, 1.5])
    write_layer("a.gpkg", shapes, {"noise": values})
    store = urbanchunks.ingest("a.gpkg", smooth=0.5)
    assert read_smoothed(store)[[1, 20, 21], 0].tolist() == [1.5, 2, 1.5]
    assert any("2 of the 22 rows" in note for note in store.summary["notes"])


def test_smooth_reads_curved_polygons_and_narrow_integers():
    def encode_circle(x):
        arc = struct.pack("<BII6d", 1, 8, 3, x, 0, x + 3, 0, x, 0)
        return struct.pack("<BII", 1, 10, 1) + arc

    noise = pa.array([10, 21, 50], pa.int16())
    table = pa.table({"noise": noise, "shape": [encode_circle(x) for x in (0, 2, 9)]})
    options = {"geometry_name": "shape", "geometry_type": "Unknown", "crs": "EPSG:27700"}
    pyogrio.write_arrow(table, "a.gpkg", **options)
    store = urbanchunks.ingest("a.gpkg", smooth=0.5, columns="noise")
    assert read_smoothed(store).ravel().tolist() == [15.5, 15.5, 50]
    urbanchunks.cluster(store, "types", k=2)
    assert pd.read_csv("types/clusters.csv").noise_std.tolist() == [5.5, 0]


def test_estimator_fits_the_unblended_features_that_it_is_given():
    write_layer("a.gpkg", shapely.box([0, 1], 0, [1, 2], 1), {"noise": [1.5, 9.5]})
    features = urbanchunks.open_store(urbanchunks.ingest("a.gpkg", smooth=0.25)).features
    centres = urbanchunks.KMeans(2).fit(features).cluster_centers_
    assert sorted(np.ravel(centres)) == [1.5, 9.5]


def test_smooth_zero_stores_nothing():
    write_squares("a.gpkg", 3)
    manifest = json.loads(Path(urbanchunks.ingest("a.gpkg", smooth=0), "manifest.json").read_text())
    assert "smooth" not in manifest["recipe"]
    assert list(manifest["arrays"]) == ["features"]


@pytest.mark.parametrize(
    ("name", "weight", "expected"),
    [("a.csv", "0.5", "a.csv"), ("a.gpkg", "0.5", "a.gpkg"), ("a.gpkg", "1.5", "1.5")],
)
def test_smooth_rejects_invalid_weight_and_input_without_polygons(name, weight, expected):
    fields = {"noise": [1.5, 2, 9]}
    pd.DataFrame(fields).to_csv("a.csv", index=False)
    write_layer("a.gpkg", shapely.points([0, 1, 2], 0), fields)
    message = run_cli("ingest", name, "--smooth", weight, exit_code=2).stderr
    assert "--smooth" in message
    assert expected in message
