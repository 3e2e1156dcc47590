"""GeoParquet, and tables that are directories of Parquet files with a log."""

import json
import shutil
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import pytest
import shapely
from factories import ingest_dataset, write_file
from in_process import run_cli

import urbanchunks

SITES = pd.DataFrame(
    {
        "site": [f"S{index:02}" for index in range(30)],
        "year": np.repeat([2020, 2021, 2022], 10),
        "dust": np.random.default_rng(0).uniform(5, 9, 30),
    }
)
BOXES = shapely.box(np.arange(30), 0, np.arange(30) + 1, 1)


def encode_natively(shapes):
    """Return points or polygons in GeoArrow's layout."""
    _, coordinates, offsets = shapely.to_ragged_array(shapes)
    values = pa.StructArray.from_arrays([axis.copy() for axis in coordinates.T], ["x", "y"])
    for level_offsets in offsets:
        values = pa.ListArray.from_arrays(level_offsets, values)
    return values


@pytest.mark.parametrize(
    ("encoding", "shapes", "crs"),
    [("WKB", BOXES, 27700), ("polygon", BOXES, 27700), ("point", shapely.centroid(BOXES), None)],
    ids=["wkb", "polygon", "point"],
)
def test_labels_of_geoparquet_keep_geometry_and_crs(encoding, shapes, crs):
    column = {"encoding": encoding} | ({"crs": pyproj.CRS(crs).to_json_dict()} if crs else {})
    geo = {"version": "1.1.0", "primary_column": "shape", "columns": {"shape": column}}
    values = pa.array(shapely.to_wkb(shapes)) if encoding == "WKB" else encode_natively(shapes)
    table = pa.table(SITES).append_column("shape", values)
    pq.write_table(table.replace_schema_metadata({"geo": json.dumps(geo)}), "a.parquet", 7)
    urbanchunks.cluster(urbanchunks.ingest("a.parquet"), k=2)
    shutil.rmtree("urban.zarr")
    urbanchunks.label("clusters", "named", {"low": 0})
    for result in ("clusters", "named"):
        labels = pq.read_table(f"{result}/labels.parquet")
        metadata = json.loads(labels.schema.metadata[b"geo"])
        assert shapely.from_wkb(labels[metadata["primary_column"]]).tolist() == shapes.tolist()
        assert pyproj.CRS(metadata["columns"]["shape"]["crs"]) == pyproj.CRS(crs or "OGC:CRS84")
        assert pd.read_csv(f"{result}/labels.csv")["site"].tolist() == SITES["site"].tolist()


@pytest.fixture
def delta_table():
    """Write a partitioned table whose files also hold overwritten and deleted rows."""
    import deltalake

    deltalake.write_deltalake("table", SITES.assign(dust=100.0), partition_by="year")
    deltalake.write_deltalake("table", SITES, partition_by="year", mode="overwrite")
    deltalake.DeltaTable("table").delete("site = 'S03'")
    return SITES.drop(index=3)


def test_delta_table_has_only_current_rows(delta_table):
    urbanchunks.cluster(urbanchunks.ingest("table"), k=2)
    rows = pd.read_parquet("clusters/labels.parquet")
    rows["dust"] = urbanchunks.open_store().features.values[:, 0]
    actual = rows.sort_values("site")[list(SITES)]
    assert actual.values.tolist() == delta_table.values.tolist()


def test_delta_table_is_refused_in_parts_or_without_deltalake(delta_table, monkeypatch):
    for name in ("table/*/*.parquet", "table/year=2020", shutil.make_archive("a", "zip", "table")):
        assert "Delta Lake" in run_cli("ingest", name, exit_code=2).stderr
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "`delta` extra" in run_cli("ingest", "table", exit_code=2).stderr


@pytest.mark.parametrize(
    ("marker", "name"),
    [("metadata/v1.metadata.json", "Iceberg"), ("data/.hoodie/hoodie.properties", "Hudi")],
)
def test_other_logged_tables_are_refused(marker, name):
    write_file(Path("table", marker), "{}")
    write_file("table/data/a.parquet", SITES.to_parquet())
    assert name in run_cli("ingest", "table", exit_code=2).stderr


def test_parquet_intervals_are_durations():
    durations = pa.array([700_500, None, 90_000_000], pa.duration("ms"))
    duckdb.from_arrow(pa.table({"duration": durations})).write_parquet("a.parquet")
    values = ingest_dataset("a.parquet", None).features.values
    np.testing.assert_array_equal(values[:, 0], [700.5, np.nan, 90_000])


def test_partition_column_that_is_also_stored_is_a_key():
    for year, rows in SITES.groupby("year"):
        Path(f"sites/year={year}").mkdir(parents=True)
        rows.to_parquet(f"sites/year={year}/0.parquet", index=False)
    assert ingest_dataset("sites", None).feature.values.tolist() == ["dust"]
