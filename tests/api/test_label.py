"""`label`: names, merges, colours and the sieve."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray
from factories import NORTH, WEST, read_labels, write_polygons, write_tif
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import urbanchunks
from urbanchunks import UserError
from urbanchunks.cli.main import main
from urbanchunks.gis.kernels.sieve import UNKNOWN, sieve_regions


@pytest.fixture(scope="module")
def fuzzy(town_store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzzy") / "clusters"
    return urbanchunks.cluster(town_store, directory, method="fcm", memberships=True)


def compute_region_sizes(labels):
    sizes = np.zeros(labels.shape, int)
    for value in np.unique(labels[labels >= 0]):
        regions = ndimage.label(labels == value)[0]
        sizes += np.where(regions, np.bincount(regions.ravel())[regions], 0)
    return sizes


@pytest.mark.slow
def test_label_propagates_names_to_map_legends_tables_and_predict(fuzzy, town_store):
    arguments = ["label", fuzzy.location, "-o", "named", "=roofs=3,1:#AA0000", "trees=4", "-q"]
    assert main(arguments) == 0
    classes = np.array([2, 0, 3, 0, 1, -1])
    assert_array_equal(read_labels("named"), classes[read_labels(fuzzy.location)])
    named_result = urbanchunks.Result.open("named")
    assert [c["name"] for c in named_result.clusters] == ["=roofs", "trees", None, None]
    assert [c["size"] for c in named_result.clusters] == np.bincount(
        read_labels("named").ravel() + 1
    )[1:].tolist()
    entries = ElementTree.parse("named/labels.qml").findall(".//paletteEntry")
    assert [(e.get("label"), e.get("color")) for e in entries[:2]] == [
        ("=roofs", "#aa0000"),
        ("trees", "#1f6b47"),
    ]
    with rasterio.open("named/labels.tif") as tiff:
        assert tiff.colormap(1)[0][:3] == (170, 0, 0)
    before = xarray.open_zarr(f"{fuzzy.location}/result.zarr").memberships
    after = named_result.memberships
    assert_allclose(after[0], before[1] + before[3])
    predicted = urbanchunks.predict("named", town_store, "again")
    assert_array_equal(read_labels("again"), read_labels("named"))
    assert predicted.clusters == named_result.clusters
    assert sorted(path.name for path in Path("again").glob("*.zarr*")) == ["result.zarr"]
    assert (
        json.loads(Path("named/model.json").read_text())["centres"] == fuzzy.model.centres.tolist()
    )


@pytest.mark.slow
def test_label_relabels_by_name_in_place(fuzzy, town_store):
    urbanchunks.label(fuzzy, "named", {"open": 0, "low": [1, 2], "tall": [3, 4]}, min_area=4)
    first = read_labels("named")
    result = urbanchunks.label("named", "named", {"raised": ["low", "tall"]}, force=True)
    assert [cluster["name"] for cluster in result.clusters] == ["raised", "open"]
    assert_array_equal(read_labels("named"), np.array([1, 0, 0, -1])[first])
    urbanchunks.predict("named", town_store, "again")
    assert_array_equal(read_labels("again"), read_labels("named"))
    with pytest.raises(UserError, match="labels whole maps"):  # per-sample prediction cannot sieve
        result.model.predict(urbanchunks.open_store(town_store)).compute()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to do"),
        ({"names": ["a=5"]}, "no cluster '5'"),
        ({"names": ["a=0", "b=0,1"]}, "both 'a' and 'b'"),
        ({"names": ["a=0:#12"]}, "must be like"),
        ({"names": ["trees"]}, "NAME=0,1"),
        ({"min_area": -1}, "above 0"),
        ({"min_area": 1e9}, "limited to"),
    ],
)
def test_label_rejects_invalid_options(fuzzy, options, message):
    with pytest.raises(UserError, match=message):
        urbanchunks.label(fuzzy, "named", **options)


@given(st.integers(0, 999), st.integers(2, 40), st.integers(0, 15))
def test_sieve_keeps_large_regions_and_is_same_in_any_window(seed, min_cells, cut):
    rng = np.random.default_rng(seed)
    smooth = ndimage.uniform_filter(rng.random((40, 50)), 3)
    labels = np.pad(np.digitize(smooth, (0.45, 0.55)), 1, constant_values=-1).astype("i2")
    sieved = sieve_regions(labels, min_cells)
    large = compute_region_sizes(labels) >= min_cells
    assert_array_equal(sieved[large], labels[large])
    assert_array_equal(sieved < 0, labels < 0)
    assert compute_region_sizes(sieved)[labels >= 0].min() >= min_cells
    part = sieve_regions(labels[cut:, : 50 - cut], min_cells)
    assert_array_equal(part[part != UNKNOWN], sieved[cut:, : 50 - cut][part != UNKNOWN])


@pytest.mark.slow
@pytest.mark.parametrize("min_cells", [5, 600])
def test_label_sieves_small_regions_across_chunk_edges(min_cells):
    heights = ndimage.uniform_filter(np.random.default_rng(0).uniform(10, 20, (600, 560)), 5)
    heights[100:580, 279] = 30  # a thin region, far longer than the first halo
    heights[300, :400] = np.nan
    store = urbanchunks.ingest(write_tif("a.tif", heights.astype("f4")), features="elevation")
    before = np.pad(read_labels(urbanchunks.cluster(store, k=4).location), 1, constant_values=-1)
    urbanchunks.label("clusters", "clean", min_area=min_cells)
    after = read_labels("clean")
    assert_array_equal(after, sieve_regions(before.astype("i2"), min_cells)[1:-1, 1:-1])
    assert compute_region_sizes(after)[after >= 0].min() >= min_cells


@pytest.mark.parametrize("min_area", [None, 9])
def test_label_uses_majority_class_unless_named_explicitly(fuzzy, town, min_area):
    write_tif("truth.tif", town[2])
    names = {"open": [0], "roof": [1], "crown": [2]}
    named_result = urbanchunks.label(
        fuzzy, "named", ["mine=1"], truth="truth.tif", classes=names, min_area=min_area
    )
    before = read_labels(fuzzy.location)
    after = read_labels("named")
    class_names = np.array([cluster["name"] for cluster in named_result.clusters])
    majority_classes = [list(names)[np.bincount(town[2][before == j]).argmax()] for j in range(5)]
    assert class_names[list(named_result.model.relabelling.class_by_label)].tolist() == [
        majority_classes[0],
        "mine",
        *majority_classes[2:],
    ]
    is_correct = class_names[after] == np.array(list(names))[town[2]]
    assert named_result.accuracy["accuracy"] == pytest.approx(is_correct[after >= 0].mean())


@pytest.mark.parametrize("source", ["store", "data"])
def test_label_writes_names_with_table_keys(source):
    table = pd.DataFrame({"site": ["007", "008", "009"], "noise": [50.0, 51, 80]})
    urbanchunks.cluster(urbanchunks.ingest(table) if source == "store" else table, k=2)
    urbanchunks.label("clusters", "named", {"loud": 1, "quiet": 0})
    assert pd.read_csv("named/labels.csv", dtype=str).to_dict("list") == {
        "row": ["1", "2", "3"],
        "label": ["1", "1", "0"],
        "site": ["007", "008", "009"],
        "class": ["quiet", "quiet", "loud"],
    }


def test_label_rejects_reference_data_with_other_class_names(fuzzy):
    named_result = urbanchunks.label(fuzzy, "named", {"ground": 0, "tree": [1, 2, 3, 4]})
    box = shapely.box(WEST, NORTH - 99, WEST + 99, NORTH)
    truth = write_polygons("truth.gpkg", [box], ["canopy"], "EPSG:27700")
    with pytest.raises(UserError, match="classes={'tree': 'canopy'}"):
        urbanchunks.label(named_result, "checked", truth=truth, field="name")
    with pytest.raises(UserError, match="classes={'tree': 'canopy'}"):
        urbanchunks.assess(named_result, truth, field="name")
    checked = urbanchunks.label(
        named_result, "checked", truth=truth, field="name", classes={"tree": ["canopy"]}
    )
    assert_array_equal(read_labels("checked"), read_labels("named"))
    assert checked.accuracy["accuracy"] == (read_labels("named")[:99, :99] == 1).mean()
