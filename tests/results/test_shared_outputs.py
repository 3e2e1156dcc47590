"""Outputs that other programs open or edit, and that users send to others."""

import codecs
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
from factories import make_heights, write_file, write_tif
from in_process import run_cli
from result_factories import make_cell_box, make_label_patches, write_labels_as_result, write_layer

import urbanchunks
from urbanchunks.report.paths import remove_directories


def rewrite_labels(increment):
    with rasterio.open("result/labels.tif") as dataset:
        labels, transform = dataset.read(1), dataset.transform
    labels[-1, -1] += increment
    write_tif("result/labels.tif", labels, transform, nodata=255)


def test_edited_labels_tif_is_refused():
    result = write_labels_as_result(np.abs(make_label_patches()))
    shutil.copytree(result, "other")
    rewrite_labels(0)
    run_cli("export", result, "-o", "same-cells.gpkg")
    rewrite_labels(1)
    for arguments in (
        ("export", result, "-o", "a.gpkg"),
        ("assess", result, "--truth", "other"),
        ("assess", "other", "--truth", "result/labels.tif"),
        ("label", result, "--min-area", 20, "-o", "named"),
    ):
        assert "labels.tif was edited" in run_cli(*arguments, exit_code=2).stderr
    Path("result/labels.tif").rename("edited.tif")
    run_cli("export", result, "-o", "a.gpkg")


def test_appended_store_is_refused():
    import zarr

    urbanchunks.ingest(np.eye(4), "urban.zarr")
    zarr.open_array("urban.zarr/features", mode="r+").append(np.eye(4))
    for command in ("cluster", "info"):
        assert "(8, 4)" in run_cli(command, "urban.zarr", exit_code=2).stderr


@pytest.mark.parametrize("last_name", ["Zoe", "Zoë"])
def test_csv_has_byte_order_mark_unless_ascii(last_name):
    table = pd.DataFrame({"name": ["Ann", "Bob", last_name], "dust": [1.5, 2.5, 9.5]})
    urbanchunks.cluster(urbanchunks.ingest(table), k=2)
    urbanchunks.label("clusters", "named", {last_name: 0})
    for path in ("clusters/labels.csv", "named/labels.csv", "named/clusters.csv"):
        assert Path(path).read_bytes().count(codecs.BOM_UTF8) == (not last_name.isascii())
    assert pd.read_csv("named/labels.csv")["name"].tolist() == table["name"].tolist()


@pytest.mark.slow
def test_reports_name_files_without_directories(tmp_path):
    directory = tmp_path / "Jane Doe" / "private work"
    write_tif(directory / "tiles/a.tif", make_heights(30, 30))
    write_file(directory / "tiles/old index/notes.txt", "skipped")
    shapes, fields = [make_cell_box(0, 0, 9, 9), None], {"class": ["roof", "roof"]}
    layer = write_layer(directory / "wards.gpkg", shapes, fields).relative_to(tmp_path)
    store = urbanchunks.ingest(directory / "tiles", directory / "a.zarr", features="elevation")
    urbanchunks.cluster(store, directory / "clusters", k=2, zones=layer)
    urbanchunks.label(directory / "clusters", "named", truth=layer)
    for result in (directory / "clusters", Path("named")):
        page = (result / "report.html").read_text("utf-8")
        assert all(name in page for name in ("a.tif", "notes.txt", "wards.gpkg", "a.zarr"))
        assert not [t for t in (tmp_path.name, "Jane", "private work", "old index") if t in page]


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        (r"C:\Users\j smith\b.tif has 3 m/s.", "b.tif has 3 m/s."),
        (r"Skipped \\nas\team\a.txt, /gone/b.txt and 2 more.", "Skipped a.txt, b.txt and 2 more."),
        ("my data/a.gpkg has no CRS.", "a.gpkg has no CRS."),
        ("Read s3://acme/2020/a.laz ('/gone/c.zip/d.tif').", "Read a.laz ('d.tif')."),
        (
            "'n/a' and 1/2 are µg/m3, and / or missing.",
            "'n/a' and 1/2 are µg/m3, and / or missing.",
        ),
    ],
)
def test_remove_directories_keeps_the_prose(note, expected):
    Path("my data").mkdir()
    shortened = remove_directories({"sources": [r"C:\Users\j smith\a.tif"], "notes": [note]})
    assert (shortened["sources"], shortened["notes"]) == (["a.tif"], [expected])
