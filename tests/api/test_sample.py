"""`sample`, and `assess` with points: weights, intervals, zones and the report."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from factories import NORTH, WEST
from hypothesis import given
from hypothesis import strategies as st
from in_process import run_cli, run_cli_json
from numpy.testing import assert_allclose, assert_array_equal
from result_factories import (
    COVER_CLASSES,
    compute_cell_centres,
    make_cell_box,
    make_label_patches,
    read_layer,
    write_labels_as_result,
    write_layer,
)
from scipy import stats

import urbanchunks
from urbanchunks import UserError
from urbanchunks.gis.accuracy.sampling import allocate_points

LABELS = np.array([0, 0, 0, 0, 0, 1, 2, 2, 3, 3, -1])[make_label_patches((120, 150), k=10)]
LABELS[:50, :60] = -1  # a whole chunk
TRUE = np.where(np.random.default_rng(1).random(LABELS.shape) < 0.8, LABELS, 3)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("sample") / "result")
    return write_labels_as_result(LABELS, path=path, chunks=(50, 60))


def find_cells(points):
    return ((NORTH - points["y"]) // 2).astype(int), ((points["x"] - WEST) // 2).astype(int)


def write_checked_points(result, **options):
    """Draw points, fill in their true classes, and return them."""
    urbanchunks.sample(result, "points.csv", **options)
    points = pd.read_csv("points.csv")
    points["class"] = np.array(COVER_CLASSES)[TRUE[find_cells(points)]]
    points.to_csv("points.csv", index=False)
    return points


def get_class_values(summary, key):
    return [values[key] for values in summary["classes"].values()]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=9).filter(any), st.floats(0, 1))
def test_allocate_points_gives_total_within_each_stratum(cell_counts, fraction):
    cell_counts = np.array(cell_counts)
    minimum = min(4 * np.count_nonzero(cell_counts), cell_counts.sum())
    point_count = round(minimum + fraction * (cell_counts.sum() - minimum))
    allocation = allocate_points(point_count, cell_counts)
    assert allocation.sum() == point_count
    assert (np.minimum(cell_counts, 2) <= allocation).all()
    assert (allocation <= cell_counts).all()


def test_sample_draws_distinct_uniform_cells_of_each_class(result):
    summary = run_cli_json("sample", result, "-n", "4000", "-o", "points.gpkg")
    points, shapes, crs = read_layer("points.gpkg")
    assert (crs, len(points)) == ("EPSG:27700", 4000)
    assert points["class"].isna().all()
    assert_array_equal(shapely.get_coordinates(shapes), points[["x", "y"]])
    cells = np.ravel_multi_index(find_cells(points), LABELS.shape)
    labels, sizes = LABELS.ravel()[cells], np.bincount(LABELS[LABELS >= 0])
    assert len(set(cells)) == 4000
    assert list(summary["classes"].values()) == np.bincount(labels).tolist()
    assert_allclose(np.bincount(labels), 2000 * sizes / sizes.sum() + 500, atol=1)
    assert_allclose(np.bincount(labels, points["weight_m2"]), 4 * sizes)
    for label, size in enumerate(sizes):  # also among the first points, since they are shuffled
        ranks = np.searchsorted(np.flatnonzero(label == LABELS), cells[:999][labels[:999] == label])
        assert stats.kstest(ranks / size, "uniform").pvalue > 0.01


def test_sample_depends_only_on_seed(result):
    for name, options in {"a": {}, "b": {"workers": 1}, "c": {"seed": 1}}.items():
        urbanchunks.sample(result, f"{name}.csv", **options)
    assert Path("a.csv").read_text() == Path("b.csv").read_text() != Path("c.csv").read_text()


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson", "a.shp", "a.fgb", "a.csv"])
def test_unfilled_sample_is_rejected_and_never_replaced_silently(result, name):
    urbanchunks.sample(result, name, n=20)
    with pytest.raises(UserError, match="'class' .* is empty"):
        urbanchunks.assess(result, name)
    with pytest.raises(UserError, match="force=True"):
        urbanchunks.sample(result, name)


def test_sample_rejects_invalid_options(result):
    for options, message in {
        ("-n", "5", "-o", "a.gpkg"): "-n must be from 16 to",
        ("-n", "99999", "-o", "a.gpkg"): "not 99,999",
        ("--seed", "-1", "-o", "a.gpkg"): "--seed",
        ("-o", "a.xlsx"): ".gpkg",
    }.items():
        assert message in run_cli("sample", result, *options, exit_code=2).stderr


def test_assess_reproduces_example_of_olofsson_2014():
    """Its table 8 and section 5.2, with 1,000 of its 30 m cells in each cell."""
    names = ["deforestation", "forest gain", "stable forest", "stable non-forest"]
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    labels = np.repeat(range(4), [200, 150, 3200, 6450]).reshape(100, 100)
    cell_m = 30 * np.sqrt(1000)
    result = write_labels_as_result(labels, names, chunks=(60, 60), cell_x=cell_m, cell_y=cell_m)
    mapped, true = np.repeat(np.indices((4, 4)).reshape(2, -1), counts.ravel(), axis=1)
    cells = np.searchsorted(labels.ravel(), mapped)
    x, y = (axis.ravel()[cells] for axis in compute_cell_centres(labels.shape, cell_m))
    write_layer("points.gpkg", shapely.points(x, y), {"class": np.array(names)[true]})
    summary = urbanchunks.assess(result, "points.gpkg")
    assert summary["matrix"] == counts.T.tolist()
    for key, (expected, scale, tolerance) in {
        "area_m2": ([21_158, 11_686, 285_770, 581_386], 1e4, 0.5),
        "area_ci95_m2": ([6158, 3756, 15_510, 16_282], 1e4, 0.5),
        "precision": ([0.88, 0.73, 0.93, 0.96], 1, 0.005),
        "precision_ci95": ([0.07, 0.10, 0.04, 0.02], 1, 0.005),
        "recall": ([0.75, 0.85, 0.93, 0.96], 1, 0.005),
        "recall_ci95": ([0.213, 0.254, 0.034, 0.018], 1, 0.0005),  # recomputed by its equation 7
    }.items():
        assert_allclose(np.divide(get_class_values(summary, key), scale), expected, atol=tolerance)
    assert_allclose([summary["accuracy"], summary["accuracy_ci95"]], [0.947, 0.018], atol=0.0005)


def test_assess_uses_sampling_weights_after_classes_are_merged(result):
    points = write_checked_points(result)
    named = urbanchunks.label(
        result, "named", {"ground": [0, 1]}, truth="points.csv", classes={"ground": ["low"]}
    )
    summary = urbanchunks.assess(named, "points.csv", classes={"ground": ["low"]})
    expected = points.replace({"class": {"low": "ground"}}).groupby("class")["weight_m2"].sum()
    assert_allclose(get_class_values(summary, "area_m2"), expected[list(summary["classes"])])
    assert named.accuracy["classes"] == summary["classes"]
    assert "unweighted" not in " ".join(summary["notes"])
    points.to_csv("points.csv", sep=";", decimal=",", index=False)
    summary = urbanchunks.assess(named, "points.csv", classes={"ground": ["low"]})
    assert named.accuracy["classes"] == summary["classes"]
    points.assign(weight_m2=points["weight_m2"].mask(points.index < 3)).to_csv("points.csv")
    with pytest.raises(UserError, match="3 point.* weight_m2"):
        urbanchunks.assess(result, "points.csv")


def test_assess_keeps_area_of_class_without_points(result):
    points = write_checked_points(result)
    points[LABELS[find_cells(points)] != 1].to_csv("points.csv")
    summary = urbanchunks.assess(result, "points.csv")
    low = summary["classes"]["low"]
    assert low["area_m2"] == low["mapped_m2"] == 4 * np.sum(LABELS == 1)
    assert low["area_ci95_m2"] > 0.95 * low["area_m2"]
    assert "mapped as low" in " ".join(summary["notes"])


def test_assess_gives_recall_for_inventory_of_one_class(result):
    points = write_checked_points(result)
    trees = points[points["class"] == "tree"]
    trees.to_csv("points.csv")
    tree = urbanchunks.assess(result, "points.csv")["classes"]["tree"]
    assert tree["recall"] == pytest.approx(np.mean(LABELS[find_cells(trees)] == 3))
    assert "area_m2" not in tree


def test_assess_adjusts_zones_that_have_enough_points(result):
    points = write_checked_points(result, n=600)
    boxes = make_cell_box(0, np.array([0, 90, 146]), 120, np.array([90, 146, 150]))
    fields = {"name": ["west", "<east>", "strip"], "points": [1, 2, 3]}
    write_layer("zones.gpkg", boxes, fields, layer="wards")
    write_layer("zones.gpkg", boxes[:1], {}, layer="parks")
    arguments = (
        "assess",
        result,
        "--truth",
        "points.csv",
        "--zones",
        "zones.gpkg",
        "--sheet",
        "wards",
    )
    summary = run_cli_json(*arguments, "-o", "checked", "--title", "Canopy")
    table = pd.read_csv("checked/zones.csv")
    assert [zone["zone"] for zone in summary["zones"]] == ["west", "<east>"]
    assert summary["zones"][0]["mapped_share"] == pytest.approx(np.mean(LABELS[:, :90] >= 0))
    assert table["points"].tolist() == [1, 2, 3]
    assert table["assess_points"].sum() == 600
    assert table["tree_adjusted_m2"].isna().tolist() == [False, False, True]
    west = points[find_cells(points)[1] < 90]
    fractions = (west["class"] == "tree").groupby(LABELS[find_cells(west)]).mean()
    expected_m2 = fractions @ (4 * np.bincount(LABELS[:, :90][LABELS[:, :90] >= 0]))
    tree = summary["zones"][0]["classes"]["tree"]
    assert_allclose([tree["area_m2"], table["tree_adjusted_m2"][0]], expected_m2)
    true_m2 = 4 * np.sum((TRUE == 3)[:, :90] & (LABELS >= 0)[:, :90])
    assert abs(tree["area_m2"] - true_m2) < tree["area_ci95_m2"] < abs(tree["mapped_m2"] - true_m2)
    share, half_width = table.loc[0, ["tree_adjusted_share", "tree_ci95_share"]]
    page = Path("checked/report.html").read_text(encoding="utf-8")
    assert f"<b>{share:.1%}</b> ± {half_width:.1%}<" in page
    assert "<h1>Canopy" in page
    assert "&lt;east&gt;" in page
    assert str(Path.cwd()) not in page
    assert f"{share:.1%} ± {half_width:.1%}" in run_cli(*arguments).stdout
    assert json.loads(Path("checked/assessment.json").read_text())["zones"] == summary["zones"]
    classes = pd.read_csv("checked/classes.csv")
    assert_allclose(classes["area_ci95_m2"], get_class_values(summary, "area_ci95_m2"))
    assert "--force" in run_cli(*arguments, "-o", "checked", exit_code=2).stderr
    assert "random points" in run_cli(*arguments, "--unweighted", exit_code=2).stderr


def test_assess_counts_points_that_trained_the_model():
    result = urbanchunks.cover(Path(__file__).parents[1] / "format-2/synthetic.zarr")
    urbanchunks.sample(result, "points.csv", n=40)
    points = pd.read_csv("points.csv").assign(**{"class": COVER_CLASSES * 10})
    points.to_csv("points.csv")
    model = json.loads(Path("cover/model.json").read_text())
    model["training_points"] = [*(points[["x", "y"]][:15] + 0.1).values.tolist(), [-1e6, 0]]
    Path("cover/model.json").write_text(json.dumps(model))
    stderr = run_cli("assess", "cover", "--truth", "points.csv", "-o", "checked", "-q").stderr
    assert "15 of the 40 points also trained" in stderr
    assert 'warning">15 of the 40' in Path("checked/report.html").read_text(encoding="utf-8")


def test_assess_writes_report_for_reference_raster(result):
    urbanchunks.assess(result, result, output="checked")
    assert "<b>100.0%</b>" in Path("checked/report.html").read_text(encoding="utf-8")
