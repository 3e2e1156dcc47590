"""`change`, on synthetic surveys whose differences are known, and on resampled real ones."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
from factories import NORTH, WEST, make_transform, read_labels, write_tif
from in_process import run_cli, run_cli_json
from numpy.testing import assert_array_equal
from result_factories import make_cell_box, write_labels_as_result, write_layer

import urbanchunks
from urbanchunks import UserError
from urbanchunks.gis.synthetic_town import generate_town

GROUND, BUILDING, TREE = 0, 2, 3
CLASSES = "unchanged tree_loss tree_gain building_loss building_gain building_raised".split()
# Each site's label and height before, its label and height after, and its expected class.
SITES = [
    (TREE, 12, GROUND, 0, "tree_loss"),
    (GROUND, 0, TREE, 5, "tree_gain"),
    (BUILDING, 9, GROUND, 0, "building_loss"),
    (GROUND, 0, BUILDING, 9, "building_gain"),
    (BUILDING, 9, BUILDING, 14, "building_raised"),
    (TREE, 15, BUILDING, 6, "tree_loss"),
    (TREE, 6, BUILDING, 15, "building_gain"),
    (TREE, 9, BUILDING, 9, "unchanged"),
    (BUILDING, 9, TREE, 10, "unchanged"),
    (1, 2, TREE, 3, "unchanged"),
    (TREE, 9, TREE, 15, "unchanged"),
    (BUILDING, 15, BUILDING, 9, "unchanged"),
]


def make_scene():
    """Return the labels and heights of both surveys, and the expected labels."""
    scene = np.zeros((5, 48, 40), int)
    scene[:4, 38:44, 5:20] = np.reshape([BUILDING, 20] * 2, (4, 1, 1))
    for index, (*values, name) in enumerate(SITES):
        top, left = 2 + 12 * (index // 4), 2 + 10 * (index % 4)
        values = np.reshape([*values, CLASSES.index(name)], (5, 1, 1))
        scene[:, top : top + 5 + index % 3, left : left + 6] = values
    return scene[:2], scene[2:4], scene[4]


BEFORE, AFTER, EXPECTED = make_scene()


def write_survey(path, survey, chunks=(28, 25), **options):
    labels, heights_m = survey
    return write_labels_as_result(labels, path=path, chunks=chunks, heights_m=heights_m, **options)


def map_cover(name, surface, transform=None):
    store = urbanchunks.ingest(write_tif(f"{name}.tif", surface, transform), f"{name}.zarr")
    return urbanchunks.cover(store, name)


def resample_half_cell(surface):
    return (surface[1:, 1:] + surface[1:, :-1] + surface[:-1, 1:] + surface[:-1, :-1]) / 4


def test_change_needs_class_and_height_and_sums_zones_on_common_cells():
    after, expected = AFTER.copy(), EXPECTED.copy()
    after[0, 32:, 26:] = expected[32:, 26:] = expected[:, 38:] = -1
    write_survey("old", BEFORE)
    write_survey("new", after[..., :38], chunks=(11, 17))
    write_layer("zones.gpkg", [make_cell_box(0, 0, 48, 20), make_cell_box(0, 20, 48, 40)], {})
    stdout = run_cli("change", "old", "new", "--zones", "zones.gpkg").stdout
    assert "Change, k = 6" in stdout
    assert_array_equal(read_labels("change"), expected)
    table = pd.read_csv("change/zones.csv")[[f"{name}_m2" for name in CLASSES]]
    halves = np.hsplit(expected, 2)
    assert_array_equal(table, [4 * np.bincount(h[h >= 0], minlength=6) for h in halves])
    page = Path("change/report.html").read_text("utf-8")
    assert "<h1>Change from old to new</h1>" in page
    assert "0.00 m east" in page


@pytest.mark.parametrize("is_after_finer", [True, False])
def test_change_removes_shift_and_uses_coarser_grid(is_after_finer):
    fine = {"cell_x": 0.5, "cell_y": 0.5, "chunks": (110, 90), "west": WEST + 7, "north": NORTH - 3}
    sign = 1 if is_after_finer else -1
    coarse_survey, fine_survey = (BEFORE, AFTER)[::sign]
    paths = write_survey("a", coarse_survey), write_survey("b", upsample(fine_survey, 4), **fine)
    result = urbanchunks.change(*paths[::sign])
    assert result.shift_m == pytest.approx([7 * sign, -3 * sign, 0], abs=0.3)
    assert_array_equal(read_labels("change"), EXPECTED)


def upsample(survey, factor):
    return survey.repeat(factor, 1).repeat(factor, 2)


def test_change_reprojects_other_crs_and_unit():
    crs = pyproj.CRS(27700).to_json_dict()
    del crs["id"]
    crs["name"] = "Grid in feet"
    for axis in crs["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": "foot", "conversion_factor": 0.3048}
    grid = {"west": WEST + 4, "north": NORTH, "cell_x": 2, "cell_y": 2}
    grid_in_feet = {name: metres / 0.3048 for name, metres in grid.items()}
    write_survey("old", upsample(BEFORE, 2), cell_x=1.0, cell_y=1.0, chunks=(50, 50))
    write_survey("new", AFTER, crs=pyproj.CRS(crs).to_wkt(), **grid_in_feet)
    result = urbanchunks.change("old", "new")
    assert result.shift_m == pytest.approx([4, 0, 0], abs=0.3)
    assert_array_equal(read_labels("change"), EXPECTED)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_options_override_shift_and_thresholds():
    write_survey("old", BEFORE)
    write_survey("new", AFTER, west=WEST - 100, crs=None)
    summary = run_cli_json("change", "old", "new", "--shift", "-100,0,0", "--min-height", 8.5)
    assert summary["shift_m"] == [-100, 0, 0]
    assert "Only one of the maps has a CRS" in summary["notes"][0]
    expected = np.where(abs(AFTER[1] - BEFORE[1]) > 8.5, EXPECTED, 0)
    assert_array_equal(read_labels("change"), expected)


def test_min_area_removes_small_changes_and_fills_no_gaps():
    before = BEFORE.copy()
    before[:, 4, 4] = 0  # a clearing in the first site, which has 29 other cells
    paths = write_survey("old", before), write_survey("new", AFTER)
    for min_cells, expected_count in (29, 29), (30, 0):
        urbanchunks.change(*paths, min_area=4 * min_cells, force=True)
        labels = read_labels("change")
        assert np.count_nonzero(labels[:10, :10]) == expected_count
        assert_array_equal(labels[10:], EXPECTED[10:])


@pytest.mark.parametrize("name", ["tree_loss", "tree_gain"])
def test_sparse_crown_changes_only_if_its_height_does(name):
    sparse, thinned, felled = np.zeros((3, 2, 30, 30), int)
    sparse[0, 9:18, 9:18] = TREE
    sparse[1, 10:18:3, 10:18:3] = 9  # the surface is 1 m high on average
    thinned[1] = np.roll(sparse[1], 1, axis=1)  # other branches, and no cell classified as tree
    for index, (other, expected) in enumerate([(felled, sparse[0] == TREE), (thinned, False)]):
        paths = write_survey(f"a{index}", sparse), write_survey(f"b{index}", other)
        urbanchunks.change(*paths[:: 1 if name == "tree_loss" else -1], shift="0,0,0", force=True)
        assert_array_equal(read_labels("change"), CLASSES.index(name) * expected)


def test_outdated_footprints_hide_no_demolition_or_construction():
    before, after = BEFORE.copy(), AFTER.copy()
    is_footprint = np.isin(EXPECTED, [3, 4]) & (BEFORE[0] != TREE)
    before[0, is_footprint] = after[0, is_footprint] = BUILDING
    urbanchunks.change(write_survey("old", before), write_survey("new", after))
    assert_array_equal(read_labels("change"), EXPECTED)


def test_unrelated_surfaces_get_warning_and_no_shift():
    heights_m = np.random.default_rng(0).uniform(3, 20, (2, 90, 90))
    paths = [write_survey(f"map{j}", (np.full((90, 90), TREE), heights_m[j])) for j in range(2)]
    assert "--shift" in run_cli("change", *paths, "-q").stderr
    assert urbanchunks.Result.open("change").shift_m == [0, 0, 0]


def test_closed_canopy_takes_vertical_shift_from_ground():
    canopy_m = np.random.default_rng(0).uniform(10, 20, (60, 60))
    is_felled = np.indices(canopy_m.shape)[1] < 36
    for name, ground_m, heights_m in ("old", 10, canopy_m), ("new", 40, canopy_m * ~is_felled):
        dtm = write_tif(f"{name}-dtm.tif", np.full(canopy_m.shape, float(ground_m)))
        surface = write_tif(f"{name}.tif", ground_m + heights_m)
        urbanchunks.cover(urbanchunks.ingest(surface, f"{name}.zarr", dtm=dtm), name)
    assert urbanchunks.change("old", "new").shift_m == pytest.approx([0, 0, 30], abs=0.1)
    assert_array_equal(read_labels("change") > 0, is_felled)


def test_change_rejects_invalid_input():
    write_survey("old", BEFORE)
    write_survey("far", AFTER, west=WEST + 5000)
    write_survey("left", np.where(np.arange(40) < 18, BEFORE, -1))
    write_survey("right", np.where(np.arange(40) > 20, BEFORE, -1))
    write_labels_as_result(AFTER[0], path="flat")
    for arguments, options, pattern in [
        (("old", "far"), {}, "far .*505000.* no mapped cell in common"),
        (("left", "right"), {}, "no mapped cell in common"),
        (("old", "flat"), {}, "flat is not a map with heights"),
        (("old", "left", "left"), {"force": True}, "`output`"),
        (("old", "old"), {"min_height": 0}, "`min_height`.* not 0"),
        (("old", "old"), {"min_area": -1}, "`min_area`.* not -1"),
        (("old", "old"), {"shift": "1,nan,2"}, "`shift`.*'1,nan,2'"),
    ]:
        with pytest.raises(UserError, match=pattern):
            urbanchunks.change(*arguments, **options)
    assert not Path("change").exists()


def check_resampled_survey(surface, cell_m):
    """Check a copy that is resampled half a cell away, and one that is also felled and shifted."""
    old = map_cover("old", surface, make_transform(cell_m=cell_m))
    is_tree = read_labels("old") == TREE
    west, north = WEST + cell_m / 2, NORTH - cell_m / 2
    map_cover("same", resample_half_cell(surface), make_transform(west, north, cell_m))
    sizes = [cluster["size"] for cluster in urbanchunks.change(old, "same", "none").clusters]
    assert sum(sizes[1:3]) < 0.01 * is_tree.sum()
    assert sum(sizes[3:]) < 0.01 * old.clusters[BUILDING]["size"]

    rows, columns = np.indices(surface.shape) * cell_m // 30
    is_cleared = (rows % 2 + columns % 2 == 0) & (read_labels("old") != BUILDING)
    felled = np.where(is_cleared, urbanchunks.open_store("old.zarr").ground, surface) + 47
    transform = make_transform(west + 2.6, north - 1.3, cell_m)
    urbanchunks.predict(old, write_tif("new.tif", resample_half_cell(felled), transform), "new")
    shutil.rmtree("old.zarr")
    assert urbanchunks.change(old, "new").shift_m == pytest.approx([2.6, -1.3, 47], abs=0.2)
    is_lost = read_labels("change") == CLASSES.index("tree_loss")
    assert is_lost.sum() == pytest.approx(np.sum(is_tree & is_cleared), rel=0.15)
    assert is_cleared[is_lost].mean() > 0.85


@pytest.mark.slow
def test_synthetic_town_shows_felling_but_not_resampling():
    check_resampled_survey(generate_town(300)[0], 1)


@pytest.mark.slow
def test_london_shows_felling_but_not_resampling(real_data):
    with rasterio.open(next((real_data / "rasters" / "london-2m").glob("tq2887*.asc"))) as tile:
        check_resampled_survey(tile.read(1, masked=True).filled(np.nan), 2)
