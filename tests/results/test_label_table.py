"""A vector layer's labels, beside its own fields and shapes."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import shapely
from result_factories import make_cell_box, read_layer, write_layer

import urbanchunks

SHAPES = [make_cell_box(0, j, 1, j + 1) for j in range(6)]


@pytest.mark.parametrize("output", ["plain", "odd!name;1"])
def test_label_layer_keeps_fields_and_geometries_for_any_name(output):
    keys = {name: list("abcdef") for name in ("geom", "fid", "labels_fid")}
    write_layer("a.fgb", SHAPES, keys | {"noise": [1.5, 2, 1, 9, 8, 9]}, SPATIAL_INDEX="NO")
    urbanchunks.cluster(urbanchunks.ingest("a.fgb"), output, k=2)
    Path("urban.zarr").rename("moved.zarr")
    urbanchunks.label(output, f"{output}-named", {"loud": 1, "quiet": 0})
    fields, shapes, crs = read_layer(Path(f"{output}-named/labels.gpkg").rename("b.gpkg"))
    assert {name: fields[name].tolist() for name in keys} == keys
    assert fields["class"].tolist() == ["quiet"] * 3 + ["loud"] * 3
    assert shapely.equals(shapes, SHAPES).all()
    assert crs == "EPSG:27700"


@pytest.mark.parametrize("keeps_store", [True, False])
def test_label_layer_has_feature_values_that_the_csv_omits(keeps_store):
    features = {"noise": [1.5, 2, np.nan, 9, 8, 9], "Class": [0.5, 1, 1, 7, 7, 8]}
    write_layer("a.gpkg", SHAPES, {"name": list("abcdef")} | features)
    urbanchunks.cluster(urbanchunks.ingest("a.gpkg", columns=list(features)), "clusters", k=2)
    if not keeps_store:
        Path("urban.zarr").rename("moved.zarr")
    urbanchunks.label("clusters", "named", {"loud": 1, "quiet": 0})
    for result in ("clusters", "named"):
        fields, csv_names = (
            read_layer(f"{result}/labels.gpkg")[0],
            pd.read_csv(f"{result}/labels.csv"),
        )
        assert list(fields) == [*csv_names, "noise", "input_Class"]
        np.testing.assert_array_equal(fields.iloc[:, -2:].T, list(features.values()))


@pytest.mark.parametrize(
    ("shapes", "kind"), [(SHAPES, "fill"), (shapely.centroid(SHAPES), "marker")]
)
def test_label_layer_style_has_the_legend(shapes, kind):
    write_layer("a.gpkg", shapes, {"noise": [1.5, 2, 1, 9, 8, 9]})
    clusters = urbanchunks.cluster(urbanchunks.ingest("a.gpkg"), k=2)
    urbanchunks.label(clusters, "named", ["<loud>=1:#ff0001", "quiet=0:#000203"])
    renderer = ElementTree.parse("named/labels.qml").find("renderer-v2[@attr='label']")
    actual = {}
    for category in renderer.iter("category"):
        symbol = renderer.find(f"symbols/symbol[@name='{category.get('symbol')}'][@type='{kind}']")
        colour = symbol.find(".//Option[@name='color']").get("value")
        actual[category.get("value")] = category.get("label"), colour
    assert actual["0"] == ("<loud>", "255,0,1,255")
    assert actual["1"] == ("quiet", "0,2,3,255")
