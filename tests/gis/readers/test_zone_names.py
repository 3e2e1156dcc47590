"""The names of zones in zone tables."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from factories import NORTH, WEST, write_tif

import urbanchunks
from urbanchunks.gis.readers import zone_names


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("zone_names")
    tif = write_tif(directory / "a.tif", np.arange(16, dtype=np.float32).reshape(4, 4))
    store = urbanchunks.ingest(tif, directory / "a.zarr", features="elevation")
    return urbanchunks.cluster(store, directory / "clusters", k=2)


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"WDCD": ["E1", "E2", "E3"], "WDNM": ["a", "b", "c"]}, ["a", "b", "c"]),
        (
            {"borough": ["x", "x", "y"], "WDCD": ["E1", "E2", "E3"], "WDNM": ["a", "b", "a"]},
            ["a (E1)", "b", "a (E3)"],
        ),
        ({"borough_name": ["x", "x", "y"], "ward_name": ["a", "b", "c"]}, ["a", "b", "c"]),
        ({"id": [7, 8, 9], "name": [None, "b", None]}, ["7", "b", "9"]),
        ({"zone": ["a", "a", "b"]}, ["a (1)", "a (2)", "b"]),
    ],
)
def test_zone_names_are_distinct(result, monkeypatch, fields, expected, batch_bytes):
    monkeypatch.setattr(zone_names, "MIN_BATCH_BYTES", batch_bytes)
    geometry = shapely.box(WEST, NORTH - 4, WEST + 4, NORTH).__geo_interface__
    features = [
        {"type": "Feature", "geometry": geometry, "properties": dict(zip(fields, row, strict=True))}
        for row in zip(*fields.values(), strict=True)
    ]
    crs = {"type": "name", "properties": {"name": "EPSG:27700"}}
    layer = {"type": "FeatureCollection", "crs": crs, "features": features}
    Path("zones.geojson").write_text(json.dumps(layer))
    urbanchunks.export(result, "zones.csv", zones="zones.geojson")
    table = pd.read_csv("zones.csv", dtype=str)
    assert table["zone"].tolist() == expected
    assert [name.removeprefix("own_") for name in table.columns[1 : 1 + len(fields)]] == [*fields]
