"""Files from released versions still open."""

import json
import shutil
from pathlib import Path

import pyogrio
import pytest
import shapely
from factories import read_labels
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage.store import Store

FIXTURES = Path(__file__).parents[2] / "format-1"
FORMAT_2 = FIXTURES.with_name("format-2")


def test_format_1_still_opens():
    store, result = FIXTURES / "synthetic.zarr", FIXTURES / "clusters"
    assert (
        urbanchunks.info(store, verify=True)["n_samples"]
        == urbanchunks.info(result, verify=True)["n_samples"]
    )
    assert urbanchunks.open_store(store).rio.crs == "EPSG:27700"
    urbanchunks.predict(result, store, "again")
    assert_array_equal(urbanchunks.Result.open(result).labels.fillna(-1), read_labels("again"))


@pytest.mark.parametrize(
    ("store", "result"),
    [("synthetic.zarr", "cover"), ("table.zarr", "mixture")],
)
def test_format_2_still_opens(store, result):
    store, result = FORMAT_2 / store, FORMAT_2 / result
    assert (
        urbanchunks.info(store, verify=True)["n_samples"]
        == urbanchunks.info(result, verify=True)["n_samples"]
    )
    urbanchunks.predict(result, store, "again")
    assert_array_equal(read_labels(result), read_labels("again"))


def test_format_2_keeps_names_memberships_and_keys():
    named_result = urbanchunks.Result.open(FORMAT_2 / "named")
    assert [cluster["name"] for cluster in named_result.clusters] == ["open", "raised"]
    assert_allclose(named_result.memberships.sum("cluster"), 1, atol=0.01)
    urbanchunks.predict(FORMAT_2 / "mixture", FORMAT_2 / "synthetic.csv", "raw")
    assert Path("raw/labels.csv").read_text() == (FORMAT_2 / "mixture/labels.csv").read_text()


@pytest.mark.parametrize(
    "name", ["synthetic.zarr/manifest.json", "clusters/model.json", "clusters/run.json"]
)
def test_open_rejects_newer_format_version(name):
    shutil.copytree(FIXTURES, "new")
    path = Path("new", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99.*Upgrade"):
        urbanchunks.info(path.parent)


def test_format_1_result_can_be_named_and_exported():
    old = urbanchunks.Result.open(FIXTURES / "clusters")
    assert old.label_map.grid == Store.open(FIXTURES / "synthetic.zarr").grid
    named_result = urbanchunks.label(old, "named", {"all": range(old.k)})
    assert named_result.clusters[0]["size"] == old.n_samples
    urbanchunks.export(old, "old.gpkg")
    areas = shapely.area(shapely.from_wkb(pyogrio.raw.read("old.gpkg")[2]))
    assert areas.sum() == pytest.approx(named_result.clusters[0]["area_m2"])


def test_format_1_terrain_model_rejects_current_features():
    store = urbanchunks.ingest(FIXTURES / "synthetic.zarr")
    with pytest.raises(UserError, match="another release.*fit a new model"):
        urbanchunks.predict(FIXTURES / "clusters", store, "again")
