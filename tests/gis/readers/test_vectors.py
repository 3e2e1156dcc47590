"""Large vector layers: read by the map's extent, and in batches."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyproj
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from in_process import run_cli
from result_factories import (
    COVER_CLASSES,
    compute_cell_centres,
    make_cell_box,
    make_label_patches,
    write_labels_as_result,
    write_layer,
)

import urbanchunks
from urbanchunks.engine.runtime import executor
from urbanchunks.gis.accuracy import vectors as reference_vectors
from urbanchunks.gis.readers import vectors, zones
from urbanchunks.gis.readers.feature_batches import estimate_feature_bytes, rebatch_features

LABELS = make_label_patches((90, 100))


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("vectors") / "result")
    return write_labels_as_result(LABELS, path=path, chunks=(40, 35))


@pytest.fixture(autouse=True)
def _use_small_limits(monkeypatch):
    monkeypatch.setattr(vectors, "_MAX_UNFILTERED_FEATURES", 50)
    monkeypatch.setattr(executor, "_MAX_EXTRA_DRIVER_BYTES", 0)
    for module in (vectors, zones, reference_vectors):
        monkeypatch.setattr(module, "MIN_BATCH_BYTES", 40_000)


def make_boxes(count=300, offset=0):
    """Return overlapping boxes of distinct areas, of which about a third meet the map."""
    rng = np.random.default_rng(0)
    top, left = rng.uniform(-40, 130, (2, count)) + offset
    return make_cell_box(top, left, top + rng.uniform(0.2, 25, count), left + 7)


@pytest.mark.parametrize(
    ("name", "crs"), [("a.gpkg", 27700), ("a.gpkg", 3857), ("a.shp", 27700), ("a.geojson", 4326)]
)
def test_large_zone_layer_is_read_by_extent_in_file_order(result, name, crs):
    boxes = make_boxes()
    project = pyproj.Transformer.from_crs(27700, crs, always_xy=True).transform
    shapes = shapely.transform(boxes, project, interleaved=False)
    write_layer(name, shapes, {"code": np.arange(len(boxes))}, f"EPSG:{crs}")
    notes = urbanchunks.export(result, "out.csv", zones=name)["notes"]
    table = pd.read_csv("out.csv")
    on_map = np.flatnonzero(shapely.intersects(boxes, make_cell_box(0, 0, *LABELS.shape)))
    assert table["code"].tolist() == on_map.tolist()
    assert f"Left out {len(boxes) - len(on_map)} of the {len(boxes)}" in " ".join(notes)
    x, y = compute_cell_centres(LABELS.shape)
    expected = [4 * np.sum(LABELS[shapely.contains_xy(box, x, y)] == 3) for box in boxes[on_map]]
    assert table["tree_m2"].tolist() == expected


def test_zones_without_fields_are_numbered_as_in_the_file(result):
    write_layer("a.gpkg", [*make_boxes(offset=1000), make_cell_box(0, 0, 3, 3)], {})
    urbanchunks.export(result, "out.csv", zones="a.gpkg")
    assert pd.read_csv("out.csv")["zone"].tolist() == [301]


def test_reference_polygons_in_windows_match_painting_by_area(result):
    boxes = np.array([*make_boxes(), make_cell_box(-5, -5, 70, 200)])
    codes = np.random.default_rng(1).integers(0, 4, len(boxes))
    write_layer("a.gpkg", boxes, {"kind_of_cover": np.array(COVER_CLASSES)[codes]})
    truth = np.full(LABELS.shape, -1)
    for index in np.argsort(-shapely.area(boxes)):
        truth[shapely.contains_xy(boxes[index], *compute_cell_centres(LABELS.shape))] = codes[index]
    assessment = urbanchunks.assess(result, "a.gpkg")
    order = [COVER_CLASSES.index(name) for name in assessment["classes"]]
    expected = [[np.sum((truth == i) & (j == LABELS)) for j in order] for i in order]
    assert assessment["matrix"] == expected


def test_large_layer_beside_the_map_is_refused_with_its_extent(result):
    write_layer("a.gpkg", make_boxes(offset=1000), {"class": ["tree"] * 300})
    for arguments in ("export", result, "-o", "a.csv", "--zones"), ("assess", result, "--truth"):
        assert "It spans 5019" in run_cli(*arguments, "a.gpkg", exit_code=2).stderr


@given(st.lists(st.lists(st.integers(0, 400), max_size=9), max_size=6), st.integers(1, 20_000))
def test_rebatch_features_keeps_order_and_bounds_size(wkb_sizes, max_bytes):
    cells = [[bytes(size) for size in sizes] for sizes in wkb_sizes]
    tables = [pa.table({"wkb": pa.array(column, pa.binary())}) for column in cells]
    batches = list(rebatch_features(tables, max_bytes))
    actual = [cell for batch in batches for cell in batch["wkb"].to_pylist()]
    assert actual == [cell for column in cells for cell in column]
    assert all(estimate_feature_bytes(batch)[:-1].sum() < max_bytes for batch in batches)
