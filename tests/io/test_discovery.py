"""The expansion of a directory, a glob or a path inside a zip into input files."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import shapely
from factories import (
    NORTH,
    WEST,
    ingest_dataset,
    make_heights,
    write_file,
    write_polygons,
    write_tif,
)
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage import filesystem
from urbanchunks.io.discovery import discover_input_files


def discover_relative_paths(*inputs):
    return [str(file.relative_path) for file in discover_input_files(inputs)]


@pytest.mark.parametrize("location", ["parts", "parts/*", "parts/**"])
def test_discovery_skips_output_inside_input_directory(location):
    Path("parts").mkdir()
    for name in "ab":
        np.save(f"parts/{name}.npy", np.eye(10))
    for _ in range(2):
        store = urbanchunks.ingest(location, "parts/all.zarr", force=True)
        assert store.summary["n_samples"] == 20
    assert "all.zarr" in " ".join(store.summary["notes"])
    assert urbanchunks.ingest([store, location], "both.zarr").summary["n_samples"] == 40


def test_discovery_skips_outputs_unless_explicit():
    store = urbanchunks.ingest(write_tif("site/a.tif", make_heights(40, 40)), "site/urban.zarr")
    urbanchunks.cluster(store, "site/deep/clusters", k=2)
    write_tif("site/next.urbanchunks-partial/labels.0.tif", make_heights())
    write_tif("site/other/b.tif", make_heights())
    write_file("site/other/run.json", '{"somebody": "else"}')
    write_file("site/other/model.json", "{}")
    assert (
        discover_relative_paths("site")
        == discover_relative_paths("site/**/*.tif")
        == ["a.tif", "other/b.tif"]
    )
    assert discover_relative_paths("site/deep/clusters/labels.tif", store) == [
        "labels.tif",
        "urban.zarr",
    ]
    shutil.rmtree("site/next.urbanchunks-partial")
    shutil.make_archive("all", "zip", "site")
    assert discover_relative_paths("all.zip") == ["all.zip/a.tif", "all.zip/other/b.tif"]
    with pytest.raises(UserError, match="holds only .*clusters"):
        discover_relative_paths("site/deep/**/*.tif")


def test_discovery_skips_spark_temporary_files_but_not_tiles():
    data_file = "year=2020/part-0.parquet"
    for name in (data_file, "_temporary/0/part-1.parquet", "_staging/1.parquet", "_SUCCESS"):
        write_file(f"_home/table/{name}", "PAR1")
    for location in ("_home/table", "_home/table/**/*.parquet", "_home/table/**"):
        assert discover_relative_paths(location) == [data_file]
    assert discover_relative_paths("_home/table/_temporary") == ["0/part-1.parquet"]
    write_tif("tiles/_2020/_a.tif", make_heights())
    assert discover_relative_paths("tiles") == ["_2020/_a.tif"]


def test_discovery_accepts_path_inside_zip():
    with zipfile.ZipFile("inner.zip", "w") as inner:
        inner.write(write_tif("c.tif", make_heights(seed=2)))
    with zipfile.ZipFile("all.zip", "w") as outer:
        outer.write(write_tif("a.tif", make_heights(seed=0)), "dsm/a[1].tif")
        outer.write(write_tif("b.tif", make_heights(seed=1)), "dtm/a1.tif")
        outer.write("inner.zip", "more/inner.zip")
    for seed, file in enumerate(discover_input_files(["all.zip"])):
        assert_array_equal(ingest_dataset(str(file)).elevation, make_heights(seed=seed))
    assert (
        discover_relative_paths("all.zip/dtm")
        == discover_relative_paths("all.zip/dt*/*.tif")
        == ["all.zip/dtm/a1.tif"]
    )
    with pytest.raises(UserError, match="Cannot find"):
        discover_relative_paths("all.zip/dsm/b.tif")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v[1]", "why?", "wow!", "a}b", "{a", "a;b#c::d%20"])
def test_discovery_treats_special_characters_literally(name, monkeypatch):
    import pyogrio

    write_tif("v1/decoy.tif", make_heights(seed=1))
    write_tif("a.tif", make_heights(40, 40))
    square = [shapely.box(WEST, NORTH - 9, WEST + 9, NORTH)]
    for suffix in ("gpkg", "shp"):
        write_polygons(f"zones.{suffix}", square, ["a"], "EPSG:27700")
    with zipfile.ZipFile("inner.zip", "w") as inner:
        inner.write("a.tif", f"{name}.tif")
    Path(name).mkdir()
    with zipfile.ZipFile(f"{name}/{name}.zip", "w") as outer:
        outer.write("inner.zip")
        outer.writestr("readme.md", "")
    for path in Path().glob("zones.*"):
        shutil.copy(path, name)
    shutil.copy("a.tif", f"{name}/{name}.tif")
    monkeypatch.chdir(name)
    for location in (f"{name}.zip", "*.tif"):
        store = urbanchunks.ingest(location, f"{name}.zarr", features="elevation", force=True)
        assert store.summary["n_samples"] == 1600
    assert urbanchunks.cluster(store, name, k=2).n_samples == 1600
    for suffix in ("gpkg", "shp"):
        info = pyogrio.read_info(
            filesystem.to_pyogrio_path(filesystem.resolve_location(f"zones.{suffix}"))
        )
        assert info["features"] == 1
        assert info["crs"] == "EPSG:27700"
