"""`label`: `--overwrite`, and what a new result keeps of the old one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from factories import NORTH, WEST, make_blobs, make_transform, read_labels, write_tif
from in_process import run_cli
from numpy.testing import assert_allclose, assert_array_equal
from result_factories import (
    COVER_CLASSES,
    compute_cell_centres,
    make_cell_box,
    make_label_patches,
    write_labels_as_result,
    write_layer,
)

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.runtime import executor
from urbanchunks.engine.storage.label_map import LegendEntry
from urbanchunks.gis.accuracy import vectors
from urbanchunks.results.class_assignment import NamedClass, build_relabelling

LABELS = make_label_patches((70, 80))
LABELS[:30, :25] = -1  # a whole chunk


@pytest.fixture
def result():
    return write_labels_as_result(LABELS, chunks=(30, 25))


def test_overwrite_burns_polygons_smallest_last_and_adds_classes(result, monkeypatch):
    monkeypatch.setattr(executor, "_MAX_EXTRA_DRIVER_BYTES", 0)
    monkeypatch.setattr(vectors, "MIN_BATCH_BYTES", 20_000)  # so that windows split chunks
    rng = np.random.default_rng(0)
    top, left = rng.uniform(-5, 70, (2, 40))
    boxes = make_cell_box(top, left, top + rng.uniform(1, 20, 40), left + 9)
    codes = rng.integers(2, 5, 40)
    write_layer("a.gpkg", boxes, {"class": np.array(["", "", "Buildings", "tree", "water"])[codes]})
    expected = LABELS.copy()
    for index in np.argsort(-shapely.area(boxes)):
        is_inside = shapely.contains_xy(boxes[index], *compute_cell_centres(LABELS.shape))
        expected[is_inside & (LABELS >= 0)] = codes[index]
    corrected = urbanchunks.label(result, "corrected", overwrite="a.gpkg")
    assert_array_equal(read_labels("corrected"), expected)
    assert [cluster["name"] for cluster in corrected.clusters] == [*COVER_CLASSES, "water"]
    change = f"{4 * np.sum((LABELS == 0) & (expected == 4)):,} m² from ground to water"
    assert change in corrected.corrections[0]
    urbanchunks.label(corrected, "renamed", {"canopy": "tree"})
    page = Path("renamed/report.html").read_text(encoding="utf-8")
    assert change in page.partition('id="corrections"')[2]
    assert str(Path.cwd()) not in page


@pytest.mark.parametrize("names", [COVER_CLASSES, [None] * 4])
def test_overwrite_takes_edits_of_own_labels_tif(names):
    write_labels_as_result(LABELS, names, chunks=(30, 25))
    expected = np.where(LABELS >= 0, 3, -1)  # so that no code agrees with the map
    with rasterio.open("result/labels.tif", "r+", IGNORE_COG_LAYOUT_BREAK="YES") as tiff:
        tiff.write(expected.astype("u1"), 1)
    write_layer("a.gpkg", [make_cell_box(40, 40, 50, 50)], {"class": [0]})
    stderr = run_cli("label", "result", "--overwrite", "a.gpkg", "-o", "a", exit_code=2).stderr
    assert "labels.tif was edited" in stderr
    run_cli("label", "result", "--overwrite", "result/labels.tif", "-o", "result", "--force")
    assert_array_equal(read_labels("result"), expected)
    assert urbanchunks.assess("result", "result")["accuracy"] == 1


def test_overwrite_resamples_raster_whose_codes_are_old_labels(result):
    patch = np.array([[3, 255], [7, 0]], "u1")
    write_tif("a.tif", patch, make_transform(WEST + 40, NORTH - 50, 20), nodata=255)
    with pytest.raises(UserError, match="code 7"):
        urbanchunks.label(result, "corrected", overwrite="a.tif")
    urbanchunks.label(result, "corrected", {"canopy": 3}, overwrite="a.tif", classes={"low": [7]})
    expected = LABELS.copy()
    expected[25:35, 20:30], expected[35:45, 20:30], expected[35:45, 30:40] = 3, 1, 0
    expected = np.where(LABELS < 0, -1, np.array([1, 2, 3, 0])[expected])
    assert_array_equal(read_labels("corrected"), expected)


def test_min_area_reports_its_own_changes_after_overwrite(result):
    write_layer("a.gpkg", [make_cell_box(40, 40, 60, 60)], {"class": ["tree"]})
    overwritten = urbanchunks.label(result, "overwritten", overwrite="a.gpkg")
    sieved = urbanchunks.label(overwritten, "sieved", min_area=20)
    both = urbanchunks.label(result, "both", overwrite="a.gpkg", min_area=20)
    assert_array_equal(read_labels("both"), read_labels("sieved"))
    assert both.corrections == sieved.corrections
    change_m2 = 4 * (np.sum(read_labels("both") == 3) - np.sum(read_labels("overwritten") == 3))
    assert f"tree {change_m2:+,} m²" in sieved.corrections[1]
    assert sieved.corrections[1] in sieved.notes


def test_overwrite_adds_class_that_model_never_predicts():
    old = urbanchunks.Result.open(Path(__file__).parents[1] / "format-2/named")
    write_layer("a.gpkg", [shapely.box(*old.extent)], {"class": ["water"]}, old.label_map.grid.crs)
    corrected = urbanchunks.label(old, "corrected", overwrite="a.gpkg")
    assert corrected.cluster_sizes.tolist() == [0] * old.k + [old.n_samples]
    store = Path(old.location).with_name("synthetic.zarr")
    predicted = urbanchunks.predict(corrected, store, "again")
    assert predicted.cluster_sizes.tolist() == [*old.cluster_sizes, 0]
    assert "corrected with `overwrite`" in " ".join(predicted.notes)
    assert not urbanchunks.predict(old, store, "plain").notes


def test_reference_classes_follow_renaming_and_merging():
    cover = urbanchunks.cover(Path(__file__).parents[1] / "format-2/synthetic.zarr")
    merged = urbanchunks.label(cover, "merged", {"open": ["ground", "low"]}, truth=cover)
    assert merged.accuracy["accuracy"] == 1
    renamed = urbanchunks.label(merged, "renamed", {"bare": "open", "canopy": "tree"})
    summary = urbanchunks.assess(renamed, cover)
    assert (summary["accuracy"], set(summary["classes"])) == (1, {"bare", "building", "canopy"})
    assert "tree as canopy" in " ".join(summary["notes"])
    summary = urbanchunks.assess(renamed, cover, classes={"tree": ["tree"]})
    assert summary["accuracy"] == pytest.approx(1 - cover.clusters[3]["share"])


def test_named_class_avoids_colour_of_unnamed_cluster():
    legend = LegendEntry("scrub", "#a08c5a"), LegendEntry("dense trees", "#1f6b47")
    relabelling = build_relabelling([NamedClass("woodland", (0,))], legend, [1, 1], None)
    assert [entry.colour for entry in relabelling.legend] == ["#a08c5a", "#1f6b47"]


def test_overwrite_rejects_points(result):
    write_layer("a.gpkg", [shapely.Point(WEST + 99, NORTH - 99)], {"class": ["tree"]})
    with pytest.raises(UserError, match="`overwrite` needs polygons or a raster"):
        urbanchunks.label(result, "corrected", overwrite="a.gpkg")


def test_label_keeps_zones_while_their_file_exists(result):
    write_layer("zones.gpkg", [make_cell_box(0, 0, 9, 9)], {"name": ["A"]}, layer="parks")
    write_layer("zones.gpkg", [make_cell_box(0, 0, 70, 40)], {"name": ["B"]}, layer="wards")
    urbanchunks.label(result, "zoned", {"tree": 3}, zones="zones.gpkg", sheet="wards")
    urbanchunks.label("zoned", "named", {"green": ["low", "tree"]})
    table = pd.read_csv("named/zones.csv")
    assert table["zone"].tolist() == ["B"]
    assert table["green_m2"].tolist() == [4 * np.isin(LABELS[:, :40], [1, 3]).sum()]
    Path("zones.gpkg").unlink()
    assert "zones are omitted" in " ".join(urbanchunks.label("named", "again", {"a": 0}).notes)


def test_label_pools_profiles_of_merged_clusters():
    frame = pd.DataFrame(make_blobs([40, 60, 90], 2)[0], columns=["noise", "dust"])
    urbanchunks.cluster(frame, k=3)
    urbanchunks.label("clusters", "named", {"a": [0, 2], "b": 1})
    groups, table = frame.groupby(read_labels("named")), pd.read_csv("named/clusters.csv")
    assert_allclose(table[["noise_mean", "dust_mean"]], groups.mean(), rtol=1e-5)
    assert_allclose(table[["noise_std", "dust_std"]], groups.std(ddof=0), rtol=1e-4)
    assert 'id="profiles"' in Path("named/report.html").read_text(encoding="utf-8")
