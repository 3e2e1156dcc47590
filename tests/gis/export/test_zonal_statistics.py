"""Zones, in `zones.csv` and from `export`, against shapely's test of each cell's centre."""

import datetime
import json
import re
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyogrio
import pyproj
import pytest
import rasterio
import shapely
from factories import NORTH, WEST, ingest_dataset, make_heights, write_file, write_tif
from in_process import run_cli
from processes import run_command_json
from result_factories import (
    COVER_CLASSES,
    compute_cell_centres,
    make_cell_box,
    make_label_patches,
    read_layer,
    write_labels_as_result,
    write_layer,
)

import urbanchunks
from urbanchunks.gis.export import zonal_statistics as zones_module

LABELS = make_label_patches()
LABELS[16:32, 13:26] = -1  # a whole chunk


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return write_labels_as_result(LABELS, path=str(tmp_path_factory.mktemp("zones") / "result"))


def export_zones(result, zones, **options):
    notes = urbanchunks.export(result, "out.csv", zones=zones, force=True, **options)["notes"]
    return pd.read_csv("out.csv"), " ".join(notes)


@pytest.mark.slow
def test_zones_count_overlaps_holes_and_multiple_parts(result, monkeypatch):
    monkeypatch.setattr(zones_module, "_MAX_BATCH_PAIRS", 4 * 7)
    rng = np.random.default_rng(0)
    discs = shapely.buffer(
        shapely.points(rng.uniform(-20, 110, (90, 2)) * (1, -1) + (WEST, NORTH)),
        rng.uniform(1, 40, 90),
    )
    shapes = shapely.symmetric_difference(discs[:45], shapely.reverse(discs[45:]))
    table, _ = export_zones(result, write_layer("zones.gpkg", shapes, {"code": np.arange(45)}))
    x, y = compute_cell_centres((200, 200))
    around = np.pad(LABELS, ((60, 100), (60, 90)), constant_values=-1)
    for row, shape in zip(table.to_dict("records"), shapes, strict=True):
        inside = around[shapely.contains_xy(shape, x - 120, y + 120)]
        counts = np.bincount(inside[inside >= 0], minlength=4)
        assert [row[f"{name}_m2"] for name in COVER_CLASSES] == (4 * counts).tolist()
        fractions = counts / (counts.sum() or np.nan)
        assert [row[f"{name}_share"] for name in COVER_CLASSES] == pytest.approx(
            fractions, nan_ok=True
        )
        total = row["area_m2"], row["mapped_m2"], row["mapped_share"]
        assert total == pytest.approx((shape.area, 4 * counts.sum(), np.mean(inside >= 0)))


def test_zone_heights_match_cells_in_every_zone_table():
    heights_m = np.random.default_rng(0).integers(0, 400, LABELS.shape) / 10
    shapes = [make_cell_box(-3, 5, 35, 40), make_cell_box(10, 10, 20, 20).buffer(4.3)]
    shapes += [make_cell_box(17, 14, 30, 25)]  # no labelled cells
    write_layer("zones.gpkg", shapes, {})
    result = write_labels_as_result(LABELS, heights_m=heights_m)
    urbanchunks.label(result, "named", {"canopy": "tree"}, zones="zones.gpkg")
    exported, _ = export_zones(result, "zones.gpkg")
    assert len(exported.filter(like="height").columns) == 4
    named = pd.read_csv("named/zones.csv")
    for table, name, label in (
        (exported, "building", 2),
        (exported, "tree", 3),
        (named, "canopy", 3),
    ):
        masks = [
            shapely.contains_xy(shape, *compute_cell_centres(LABELS.shape)) for shape in shapes
        ]
        cells = [pd.Series(heights_m[mask & np.equal(LABELS, label)]) for mask in masks]
        expected = [[values.mean(), values.max()] for values in cells]
        actual = table[[f"{name}_mean_height_m", f"{name}_max_height_m"]]
        np.testing.assert_allclose(actual, expected, atol=0.0051)
    mean_m, max_m = expected[0]
    assert f"{mean_m:.1f} m <small>max {max_m:.1f}<" in Path("named/report.html").read_text("utf-8")


def test_height_tif_has_metres_at_full_resolution_and_in_overviews():
    labels = make_label_patches((30, 1100))
    heights_m = np.random.default_rng(0).integers(0, 400, labels.shape) / 10
    write_labels_as_result(labels, heights_m=heights_m, chunks=(30, 300))
    expected = np.where(labels < 0, np.nan, heights_m)
    with rasterio.open("result/height.tif") as tiff, rasterio.open("result/labels.tif") as other:
        assert (tiff.crs, tiff.transform, tiff.units) == (other.crs, other.transform, ("m",))
        assert np.isnan(tiff.nodata)
        np.testing.assert_allclose(tiff.read(1), expected, rtol=1e-6)
    with rasterio.open("result/height.tif", overview_level=1) as overview:
        np.testing.assert_allclose(overview.read(1), expected[::4, ::4], rtol=1e-6)


def test_adjacent_zones_have_disjoint_cells(result):
    corners = shapely.multipoints(
        np.random.default_rng(0).integers(-9, 60, (60, 2)) * (2, -2) + (WEST + 1, NORTH - 1)
    )
    frame = shapely.union(
        corners, shapely.extract_unique_points(make_cell_box(-9.5, -9.5, 60.5, 60.5))
    )
    triangles = shapely.get_parts(shapely.delaunay_triangles(frame))
    table, _ = export_zones(result, write_layer("zones.gpkg", triangles, {}))
    assert table["mapped_m2"].sum() == 4 * np.sum(LABELS >= 0)
    assert table["zone"].tolist() == list(range(1, len(triangles) + 1))


def test_zones_preserve_attributes_geometry_and_crs(result):
    to_degrees = pyproj.Transformer.from_crs(27700, 4326, always_xy=True).transform
    boxes = [
        make_cell_box(0, 0, 9, 9),
        shapely.multipolygons([make_cell_box(-20, 0, 10, 10)]),
        None,
    ]
    shapes = shapely.transform(boxes, to_degrees, interleaved=False)
    fields = {
        "Ward name": ["=1+1", "Côte", "None"],
        "code": ["007", None, ""],
        "people": [2**53 + 1, None, 0],
        "since": [datetime.date(2020, 1, 2)] * 3,
        "AREA_m2": [1.5, 2.5, 0],
        "fid": [7, 7, 7],
    }
    write_layer("zones.gpkg", shapes, fields, "EPSG:4326", layer_options={"FID": "OBJECTID"})
    for suffix in ("gpkg", "csv", "xlsx", "shp"):
        notes = " ".join(urbanchunks.export(result, f"out.{suffix}", zones="zones.gpkg")["notes"])
    assert all(text in notes for text in ("own_AREA_m2", "have no area", "building_s"))
    written, attributes, crs = read_layer("out.gpkg")
    assert (crs, attributes.tolist()) == ("EPSG:4326", shapes[:2].tolist())
    text = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert list(text) == list(written)
    assert text.iloc[0, :8].tolist() == [
        "'=1+1",
        "1",
        "'=1+1",
        "007",
        str(2**53 + 1),
        "2020-01-02",
        "1.5",
        "7",
    ]
    assert written["area_m2"].tolist() == pytest.approx([324, 1200], rel=1e-4)
    assert written["mapped_share"][1] == pytest.approx(np.sum(LABELS[:10, :10] >= 0) / 300)
    cell = openpyxl.load_workbook("out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_geojson_writes_null_for_non_finite_values(result):
    write_layer("a.gpkg", [make_cell_box(0, 0, 5, 5)] * 2, {"ratio": [np.inf, 2.0]})
    urbanchunks.export(result, "b.geojson", zones="a.gpkg")
    features = json.loads(Path("b.geojson").read_text())["features"]
    assert [feature["properties"]["ratio"] for feature in features] == [None, 2.0]


def test_zones_accept_projected_geojson_with_lists_and_self_intersection(result):
    ring = [[WEST + x, NORTH - y] for x, y in ((0, 0), (20, 20), (20, 0), (0, 20), (0, 0))]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    tags = {"tags": ["a"], "more": {"b": 1}}
    write_file(
        "zones.geojson", json.dumps({"type": "Feature", "properties": tags, "geometry": geometry})
    )
    table, notes = export_zones(result, "zones.geojson")
    assert (table["area_m2"][0], table["tags"][0], json.loads(table["more"][0])) == (
        200,
        '["a"]',
        {"b": 1},
    )
    assert "taken to be in EPSG:27700" in notes


def test_zones_detect_latin_1_shapefile_without_cpg(result):
    write_layer("zones.shp", [make_cell_box(0, 0, 5, 5)], {"dép": ["Côte"]}, encoding="ISO-8859-1")
    Path("zones.cpg").unlink()
    assert export_zones(result, "zones.shp")[0]["dép"].tolist() == ["Côte"]


@pytest.mark.parametrize("output", ["out.geojson", "out.gpkg"])
def test_curved_zones_are_written_as_polygons(result, output):
    x, y, radius = WEST + 5, NORTH - 9, 4
    arc = struct.pack("<BII6d", 1, 8, 3, x, y, x + 2 * radius, y, x, y)
    table = pa.table({"shape": [struct.pack("<BII", 1, 10, 1) + arc]})
    options = {"geometry_name": "shape", "geometry_type": "Unknown", "crs": "EPSG:27700"}
    pyogrio.write_arrow(table, "zones.gpkg", **options)
    urbanchunks.export(result, output, zones="zones.gpkg")
    fields, shapes, _ = read_layer(output)
    assert shapes[0].geom_type == "Polygon"
    assert fields["area_m2"][0] == pytest.approx(np.pi * radius**2, rel=0.01)


def test_sheet_option_selects_layer(result):
    for layer, side in ("wards", 5), ("parks", 2):
        write_layer("zones.gpkg", [make_cell_box(0, 0, side, side)], {"name": [layer]}, layer=layer)
    assert export_zones(result, "zones.gpkg", sheet="parks")[0]["area_m2"].tolist() == [16]
    for more in [], ["--sheet", "lakes"]:
        arguments = "export", result, "--zones", "zones.gpkg", "-o", "a.csv", *more
        assert re.search("parks", run_cli(*arguments, exit_code=2).stderr)


@pytest.mark.slow
@pytest.mark.parametrize("srs_id", [0, -1, None, 'LOCAL_CS["site",UNIT["metre",1]]'])
@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_zones_with_undefined_geopackage_crs_use_map_crs(result, srs_id):
    crs = srs_id if isinstance(srs_id, str) else None
    write_layer("zones.gpkg", [make_cell_box(0, 0, 3, 3)], {"name": ["A"]}, crs)
    if isinstance(srs_id, int):
        with closing(sqlite3.connect("zones.gpkg")) as database, database:
            for name in ("gpkg_contents", "gpkg_geometry_columns"):
                database.execute(f"UPDATE {name} SET srs_id = {srs_id}")
    table, notes = export_zones(result, "zones.gpkg")
    assert table["mapped_m2"].tolist() == [4 * np.sum(LABELS[:3, :3] >= 0)]
    clipped = ingest_dataset(write_tif("a.tif", make_heights()), area="zones.gpkg")
    assert np.isfinite(clipped["elevation"]).sum() == 36
    assert all("taken to be in EPSG:27700" in said for said in (notes, clipped.notes))


def test_zones_note_datum_shift_error_above_cell_size():
    to_degrees = pyproj.Transformer.from_crs(27700, 4326, always_xy=True).transform
    shape = shapely.transform(make_cell_box(0, 0, 9, 9), to_degrees, interleaved=False)
    write_layer("zones.gpkg", [shape], {}, "EPSG:4326")
    assert (
        "datum shift"
        in export_zones(
            write_labels_as_result(
                LABELS, cell_x=0.01, cell_y=0.01, west=WEST + 5, north=NORTH - 5
            ),
            "zones.gpkg",
        )[1]
    )


def test_zone_areas_are_square_metres_on_map_in_feet():
    write_layer("zones.gpkg", [make_cell_box(0, 0, 5, 5)], {}, "EPSG:2263")
    table, _ = export_zones(
        write_labels_as_result(0 * LABELS, ["area"], crs="EPSG:2263"), "zones.gpkg"
    )
    assert table[["area_m2", "class_area_m2"]].values[0] == pytest.approx(100 * 0.3048006**2)


def test_zones_csv_has_the_columns_of_an_export(town_store):
    write_layer("zones.gpkg", [make_cell_box(-50, 0, 300, 99)], {"zone": ["A"], "people": [5]})
    urbanchunks.export(
        urbanchunks.cluster(town_store, k=2, zones="zones.gpkg"), "a.csv", zones="zones.gpkg"
    )
    assert Path("a.csv").read_text() == Path("clusters/zones.csv").read_text()
    assert (
        Path("a.csv")
        .read_text()
        .startswith(
            "zone,people,area_m2,mapped_m2,mapped_share,cluster_0_m2,cluster_1_m2,cluster_0_share,"
        )
    )


@pytest.mark.slow
def test_zonal_statistics_respect_memory_budget_with_many_clusters_and_zones(town_store):
    centres = np.random.default_rng(0).random((1000, len(urbanchunks.info(town_store)["features"])))
    urbanchunks.cluster(town_store, init=centres, algorithm="exact", max_iter=1)
    top, left = np.random.default_rng(0).uniform(0, 340, (2, 20_000))
    write_layer("zones.gpkg", make_cell_box(top, left, top + 5, left + 5), {})
    arguments = "predict", "clusters", town_store, "-o", "again", "--zones", "zones.gpkg"
    minimum = re.search(
        r"--memory (\d+)MB", run_cli(*arguments, "--memory", "100MB", exit_code=2).stderr
    )[1]
    peak = run_command_json(*arguments, "--memory", f"{minimum}MB")["peak_memory_bytes"]
    assert peak < int(minimum) * 1e6 < 750e6
    with Path("again/zones.csv").open() as table:
        assert (next(table).count(","), sum(1 for _ in table)) == (2003, 20_000)
