"""`export`: class polygons against GDAL's, and what happens to files."""

import errno
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import rasterio.features
import shapely
from factories import make_transform, read_labels, write_file
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import run_cli, run_cli_json
from processes import requires_posix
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
from urbanchunks.errors import UserError
from urbanchunks.gis.export import polygons

LABELS = make_label_patches()
LABELS[16:32, 13:26] = -1  # a whole chunk
HEIGHTS_M = np.random.default_rng(0).integers(0, 300, LABELS.shape) / 10


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("export") / "result")
    return write_labels_as_result(LABELS, path=path, heights_m=HEIGHTS_M)


def assert_matches_gdal(path, labels):
    fields, shapes, _ = read_layer(path)
    assert shapely.is_valid(shapes).all()
    assert fields["area_m2"].tolist() == shapely.area(shapes).tolist()
    gdal_shapes = rasterio.features.shapes(
        labels.astype("i4"), labels >= 0, transform=make_transform(cell_m=2)
    )
    expected = [
        (int(label), shapely.geometry.shape(shape).normalize().wkb) for shape, label in gdal_shapes
    ]
    assert sorted(
        zip(fields["cluster"], shapely.to_wkb(shapely.normalize(shapes)), strict=True)
    ) == sorted(expected)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(2, 24), st.integers(2, 24)),
    chunks=st.tuples(st.integers(1, 12), st.integers(3, 12)),
    k=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_polygons_match_gdal_for_any_chunking(shape, chunks, k, seed):
    # Most cells are of one label, which then surrounds the others and touches itself at corners.
    labels = np.random.default_rng(seed).integers(-1, 3 * k, shape)
    labels[(labels >= k) | (np.indices(shape).sum(axis=0) == 0)] = 0
    urbanchunks.export(
        write_labels_as_result(labels, COVER_CLASSES[:k], chunks=chunks), "a.gpkg", force=True
    )
    assert_matches_gdal("a.gpkg", labels)


def test_polygons_have_their_class_and_heights(result, monkeypatch):
    monkeypatch.setattr(polygons, "_LARGE_POLYGON_VERTICES", 30)
    count = run_cli_json("export", result, "-o", "out/a.gpkg")["count"]
    assert_matches_gdal("out/a.gpkg", LABELS)
    fields, shapes, crs = read_layer("out/a.gpkg")
    assert len(fields) == count
    assert crs == "EPSG:27700"
    assert list(Path("out").iterdir()) == [Path("out/a.gpkg")]
    for row, shape in zip(fields.to_dict("records"), shapes, strict=True):
        inside = shapely.contains_xy(shape, *compute_cell_centres(LABELS.shape))
        assert row["class"] == COVER_CLASSES[LABELS[inside][0]]
        expected = HEIGHTS_M[inside].mean(), HEIGHTS_M[inside].max()
        assert (row["height_m"], row["top_m"]) == pytest.approx(expected, abs=0.006)


@pytest.mark.slow
def test_export_reads_cluster_heights_from_store(town_store, town):
    urbanchunks.export(urbanchunks.cluster(town_store, k=3), "a.fgb")
    fields, *_ = read_layer("a.fgb")
    areas = fields.groupby("class")["area_m2"].sum()
    assert areas.tolist() == np.bincount(read_labels("clusters").ravel() + 1)[1:].tolist()
    mean_m = np.average(fields["height_m"], weights=fields["area_m2"])
    assert mean_m == pytest.approx(np.nanmean(town[0] - town[1]), abs=0.3)


def test_export_rejects_small_budget_and_reports_sufficient_one():
    rows, columns = np.indices((400, 400)) % 2
    write_labels_as_result(rows * columns, chunks=(512, 512))  # the ground has 40,000 holes
    memory = "100MB"
    for advice in "Writing them takes more", "`min_area`":
        with pytest.raises(UserError, match=advice) as raised:
            urbanchunks.export("result", "a.parquet", memory=memory)
        memory = re.search(r"\d+MB", str(raised.value))[0]
    assert urbanchunks.export("result", "a.parquet", memory=memory)["count"] == 40_001


@pytest.mark.slow
def test_min_area_gives_polygons_of_sieved_map(result):
    urbanchunks.export(result, "a.gpkg", min_area=20)
    urbanchunks.label(result, output="sieved", min_area=20)
    assert_matches_gdal("a.gpkg", read_labels("sieved"))


@pytest.mark.parametrize("suffix", [".geojson", ".shp", ".parquet"])
def test_export_writes_other_vector_formats(result, suffix):
    count = urbanchunks.export(result, f"a{suffix}")["count"]
    if suffix == ".parquet":
        table = pq.read_table("a.parquet")
        assert b"British National Grid" in table.schema.metadata[b"geo"]
        fields = table.to_pandas()
        shapes = shapely.from_wkb(table["geometry"].to_numpy())
    else:
        fields, shapes, crs = read_layer(f"a{suffix}")
        assert crs == ("EPSG:4326" if suffix == ".geojson" else "EPSG:27700")
    assert len(shapes) == count
    assert fields["area_m2"].sum() == 4 * np.sum(LABELS >= 0)
    assert shapely.is_valid(shapes).all()


def test_export_accepts_special_characters_in_path(result):
    write_file("a!b/gpkg", "mine")
    urbanchunks.export(result, "a!b/gpkg;1.gpkg", force=True)
    assert Path("a!b/gpkg").read_text() == "mine"
    assert_matches_gdal(Path("a!b/gpkg;1.gpkg").rename("plain.gpkg"), LABELS)


def read_all_files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
def test_failed_export_changes_nothing(result, failure, monkeypatch):
    write_file("a.gpkg", "mine")
    assert "--force" in run_cli("export", result, "-o", "a.gpkg", exit_code=2).stderr
    tables = polygons.Polygoniser.iter_tables

    def fail_after_first_table(*arguments):
        yield next(tables(*arguments))
        raise failure

    monkeypatch.setattr(polygons.Polygoniser, "iter_tables", fail_after_first_table)
    with pytest.raises((KeyboardInterrupt, UserError)):
        urbanchunks.export(result, "a.gpkg", force=True)
    assert read_all_files() == {"a.gpkg": b"mine"}
    assert len(list(Path().iterdir())) == 1


@pytest.mark.slow
@requires_posix
@pytest.mark.parametrize("suffix", ["gpkg", "shp", "fgb", "geojson"])
def test_export_keeps_old_file_if_disk_fills_on_close(result, suffix):
    import resource

    urbanchunks.export(result, f"a.{suffix}")
    before = read_all_files()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())) - 9, limits[1]))
    try:
        with pytest.raises(UserError, match="disk full|as it was"):
            urbanchunks.export(result, f"a.{suffix}", force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_all_files() == before


def test_export_replaces_shapefile_atomically(result, monkeypatch):
    for suffix in ("shp", "dbf", "qix", "qml"):
        write_file(f"a.{suffix}", "mine")
    before = read_all_files()
    rename = Path.rename

    def rename_unless_locked(path, target):
        if path.match("new/a.shx"):
            raise PermissionError(errno.EACCES, "in use")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_unless_locked)
        assert (
            "as it was" in run_cli("export", result, "-o", "a.shp", "--force", exit_code=2).stderr
        )
    assert read_all_files() == before
    run_cli("export", result, "-o", "a.shp", "--force")
    assert {name for name, data in read_all_files().items() if data == b"mine"} == {"a.qml"}


def test_export_never_replaces_inputs_or_other_layers(result):
    for path, layer in ("one.gpkg", "wards"), ("two.gpkg", "wards"), ("two.gpkg", "parks"):
        write_layer(path, [make_cell_box(0, 0, 9, 9)], {"name": ["A"]}, layer=layer)
    before = read_all_files()
    for arguments, message in (
        (("-o", "one.gpkg", "--zones", "one.gpkg"), "is an input"),
        (("-o", f"{result}/clusters.csv", "--zones", "one.gpkg"), "is an input"),
        (("-o", "two.gpkg"), "several layers"),
        (("-o", "a.csv"), "--zones"),
        (("-o", "a.gpkg", "--min-area", "-1"), "above 0"),
        (("-o", "a.gpkg", "--sheet", "x"), "was not given"),
    ):
        assert message in run_cli("export", result, *arguments, "--force", exit_code=2).stderr
    assert read_all_files() == before
