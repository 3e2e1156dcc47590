"""`cover` with labelled points, known footprints and a tree height, on synthetic surfaces."""

from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
import zarr
from factories import NORTH, WEST, read_labels, write_polygons, write_tif
from numpy.testing import assert_array_equal
from result_factories import write_layer
from scipy import ndimage

import urbanchunks
from urbanchunks import UserError
from urbanchunks.gis.synthetic_town import BUILDING, TREE, generate_town
from urbanchunks.results import footprints

CRS = "EPSG:27700"


def write_points(path, rows, columns, classes):
    points = shapely.points(WEST + np.add(columns, 0.5), NORTH - np.add(rows, 0.5))
    fields = [np.array(classes, object)]
    pyogrio.raw.write(
        path, shapely.to_wkb(points), fields, ["class"], geometry_type="Point", crs=CRS
    )
    return path


def make_box(row, column, rows, columns):
    return shapely.box(WEST + column, NORTH - row - rows, WEST + column + columns, NORTH - row)


@pytest.fixture(scope="module")
def rough_town(tmp_path_factory):
    """A store whose roofs are so noisy that many look like crowns, and its true classes."""
    surface, _, truth = (part[:200, -200:] for part in generate_town(300))
    surface = surface + (truth == BUILDING) * np.random.default_rng(0).normal(0, 0.6, truth.shape)
    path = write_tif(tmp_path_factory.mktemp("rough") / "a.tif", surface.astype("f4"))
    store = urbanchunks.ingest(path, path.with_suffix(".zarr")).location
    return store, truth, read_labels(urbanchunks.cover(store, path.with_name("cover")).location)


def measure_error(labels, truth):
    return np.mean((labels != np.where(truth == TREE, 3, 2))[np.isin(truth, (BUILDING, TREE))])


def test_train_reduces_error_and_predict_keeps_it(rough_town):
    store, truth, default_labels = rough_town
    rng = np.random.default_rng(0)
    cells = np.concatenate([rng.choice(np.argwhere(truth == kind), 20) for kind in range(3)])
    classes = np.array(["lawn", "Buildings", "canopy"])[truth[*cells.T]]
    write_points("p.gpkg", [*cells[:, 0], -50], [*cells[:, 1], 0], [*classes, "canopy"])
    result = urbanchunks.cover(store, train="p.gpkg", classes="tree=canopy")
    assert measure_error(default_labels, truth) > 0.15
    assert measure_error(read_labels("cover"), truth) < measure_error(default_labels, truth) / 2
    expected_points = np.column_stack([WEST + cells[:, 1] + 0.5, NORTH - cells[:, 0] - 0.5])
    assert_array_equal(result.model.training_points, expected_points)
    assert "'lawn'" in result.notes[0]
    assert "1 point(s)" in result.notes[1]
    assert "60 labelled points" in Path("cover/report.html").read_text()
    assert urbanchunks.predict("cover", store, "again").corrections == result.corrections
    assert_array_equal(read_labels("again"), read_labels("cover"))


def test_train_rejects_points_without_buildings_or_trees(rough_town):
    with pytest.raises(UserError, match="building or tree.*p.gpkg has none"):
        urbanchunks.cover(rough_town[0], train=write_points("p.gpkg", [1], [1], ["ground"]))
    with pytest.raises(UserError, match="field.*train"):
        urbanchunks.cover(rough_town[0], field="class")


@pytest.mark.slow
@pytest.mark.parametrize("batch_bytes", [footprints.MIN_BATCH_BYTES, 1])
def test_buildings_sets_footprint_cells_and_predict_warns(
    town_store, town_cover, monkeypatch, batch_bytes
):
    monkeypatch.setattr(footprints, "MIN_BATCH_BYTES", batch_bytes)
    boxes = [(340, 330, 20, 40), (505, 500, 12, 30), (455, 220, 20, 20)]  # the last is in the pond
    write_polygons("b.gpkg", [make_box(*box) for box in boxes], list("abc"), CRS)
    result = urbanchunks.cover(town_store, buildings="b.gpkg")
    expected = read_labels(town_cover)
    is_footprint = np.zeros(expected.shape, bool)
    for row, column, rows, columns in boxes:
        is_footprint[row : row + rows, column : column + columns] = True
    labels = read_labels("cover")
    assert_array_equal(labels[is_footprint], np.where(expected < 0, -1, 2)[is_footprint])
    assert (labels == expected)[~is_footprint].mean() > 0.999  # these are few of the buildings
    assert "b.gpkg" in result.corrections[0]
    assert not result.notes
    assert not Path("cover/.work").exists()
    again = urbanchunks.predict("cover", town_store, "again")
    assert "does not store footprints" in again.notes[0]
    assert not again.corrections
    assert_array_equal(read_labels("again"), expected)


def test_sheet_selects_the_layer_of_the_file_that_has_it(rough_town):
    write_polygons("b.gpkg", [make_box(0, 0, 9, 9)], ["a"], CRS)
    for layer in ("boroughs", "wards"):
        write_layer("zones.gpkg", [make_box(0, 0, 50, 50)], {"name": [layer]}, layer=layer)
    urbanchunks.cover(rough_town[0], buildings="b.gpkg", zones="zones.gpkg", sheet="wards")
    assert "wards" in Path("cover/zones.csv").read_text()


def test_complete_footprints_remove_false_buildings():
    surface, ground, truth = (part[:200, -200:] for part in generate_town(300))
    smoothed = ndimage.median_filter(ndimage.uniform_filter(np.nan_to_num(surface - ground), 3), 3)
    write_tif("a.tif", np.where(truth == TREE, ground + smoothed, surface).astype("f4"))
    runs = [make_box(*cell, 1, 1) for cell in np.argwhere(truth == BUILDING)]
    write_polygons("b.gpkg", [shapely.coverage_union_all(runs)], ["all"], CRS)
    store = urbanchunks.ingest("a.tif")
    urbanchunks.cover(store, "default")
    urbanchunks.cover(store, buildings="b.gpkg")
    before, after = (np.sum(read_labels(name)[truth == TREE] == 2) for name in ("default", "cover"))
    assert after < before / 2


@pytest.mark.parametrize("tree_height_m", [1.5, 9])
def test_tree_height_changes_only_trees(rough_town, tree_height_m):
    store, _, default_labels = rough_town
    result = urbanchunks.cover(store, tree_height=tree_height_m)
    labels, height_m = read_labels("cover"), zarr.open("cover/result.zarr/height", mode="r")[:] / 10
    is_default_tree = (default_labels == 3) & (height_m > 2.3)
    assert (labels[is_default_tree & (height_m > tree_height_m + 0.1)] == 3).mean() > 0.99
    assert (labels[is_default_tree & (height_m < tree_height_m - 0.1)] == 1).all()
    assert ((labels == 2) == (default_labels == 2)).mean() > 0.999
    assert f"{tree_height_m} m" in result.corrections[0]
    urbanchunks.predict("cover", store, "again")
    assert_array_equal(read_labels("again"), labels)


def test_tree_height_must_be_positive(rough_town):
    with pytest.raises(UserError, match="tree_height.* -1"):
        urbanchunks.cover(rough_town[0], tree_height=-1)


def test_cover_and_predict_warn_of_unused_layer():
    write_tif("a.tif", generate_town(40)[0])
    write_tif("ndvi.tif", np.random.default_rng(0).random((40, 40), "f4"))
    store = urbanchunks.ingest("a.tif", layer={"ndvi": "ndvi.tif"})
    for result in (urbanchunks.cover(store), urbanchunks.predict("cover", store, "again")):
        assert any("does not use `layer` ndvi" in note for note in result.notes)
