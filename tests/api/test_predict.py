"""`predict`: a model on other samples."""

import shlex
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray
from factories import (
    NORTH,
    WEST,
    make_blobs,
    make_transform,
    read_labels,
    write_file,
    write_las,
    write_tif,
)
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.cli.main import main
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction


@pytest.mark.parametrize("method", ["kmeans", "minibatch-fcm"])
def test_predict_reproduces_labels_from_another_directory(town_store, method, monkeypatch):
    fitted = urbanchunks.cluster(town_store, method=method)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    predicted = urbanchunks.predict("../clusters", town_store, "again")
    assert_array_equal(read_labels("again"), read_labels("../clusters"))
    assert predicted.objective == fitted.objective


def test_predict_uses_models_scale():
    x = make_blobs([40] * 3, 2)[0] * [1, 1000]
    for name, rows in (("all", x), ("some", x[30:60])):
        pd.DataFrame(rows, columns=["a", "b"]).to_parquet(f"{name}.parquet")
        urbanchunks.ingest(f"{name}.parquet", f"{name}.zarr")
    urbanchunks.cluster("all.zarr", k=6)
    urbanchunks.predict("clusters", "some.zarr", "some")
    assert_array_equal(read_labels("some"), read_labels("clusters")[30:60])


@pytest.mark.parametrize("other", [{"features": "elevation"}, {"resolution": 0.5}])
def test_predict_gives_ingest_command_that_would_match(town, town_store, other):
    urbanchunks.cluster(town_store)
    urbanchunks.ingest(write_tif("b.tif", town[0][:99, :99]), "b.zarr", **other)
    with pytest.raises(UserError, match="urbanchunks ingest") as error:
        urbanchunks.predict("clusters", "b.zarr", "b")
    arguments = shlex.split(
        str(error.value).partition("run: `urbanchunks ")[2][:-1].replace("INPUT", "b.tif")
    )
    assert main(arguments) == 0
    assert urbanchunks.predict("clusters", "urban.zarr", "b").n_samples == 99 * 99


def make_sensor_table():
    table = pd.DataFrame(np.exp(make_blobs([40] * 3, 3, spread=2)[0]), columns=["a", "b", "c"])
    table.loc[::9, "b"] = np.nan
    return table.assign(site=[f"{n:04}" for n in range(120)])


@pytest.mark.slow
@pytest.mark.parametrize("steps", [{}, {"log": "a,b", "scale": "robust"}, {"normalise": "length"}])
def test_predict_applies_model_recipe_to_raw_tables(steps):
    table = make_sensor_table()
    fitted = urbanchunks.cluster(urbanchunks.ingest(table, **steps), k=6)
    expected = read_labels("clusters")[30:60]
    subset = table[30:60][["c", "site", "b", "a"]]
    subset.assign(extra=1.5).to_csv("some.csv", index=False, sep=";")
    assert main(["predict", "clusters", "some.csv", "-o", "some", "-q"]) == 0
    labels = pd.read_csv("some/labels.csv", dtype={"site": str})
    assert labels.site.tolist() == subset.site.tolist()
    assert labels.label.tolist() == expected.tolist()
    assert sorted(path.name for path in Path("some").glob("*.zarr")) == ["result.zarr"]
    assert_array_equal(fitted.model.predict(subset), expected)
    assert_array_equal(
        fitted.model.predict(da.from_array(subset[["a", "b", "c"]].values, 7)), expected
    )
    urbanchunks.predict(fitted, urbanchunks.ingest(subset, "some.zarr", missing="skip"), "stored")
    assert_array_equal(read_labels("stored"), expected)


def test_predict_rejects_store_with_other_transform():
    urbanchunks.cluster(make_sensor_table(), k=3)
    with pytest.raises(UserError, match="transformed.*original input"):
        urbanchunks.predict("clusters", urbanchunks.ingest(make_sensor_table(), log="a"), "logs")


@pytest.mark.slow
def test_predict_applies_model_recipe_to_raw_tiles(town):
    write_tif("a.tif", town[0][:200, :200])
    store = urbanchunks.ingest("a.tif", features="neighbourhood:9", resolution=2, step=4)
    fitted = urbanchunks.cluster(store)
    predicted = urbanchunks.predict(fitted, "a.tif", "again")
    assert_array_equal(read_labels("again"), read_labels("clusters"))
    assert predicted.store is None
    assert predicted.sources == store.summary["sources"]
    assert_array_equal(fitted.model.predict(urbanchunks.open_store(store)), read_labels("clusters"))
    with pytest.raises(UserError, match="without scaled=True"):
        fitted.model.predict(urbanchunks.open_store(store, scaled=True))


@pytest.mark.parametrize("ingest", [None, {}, {"resolution": 1}])
def test_predict_rejects_data_coarser_than_terrain_model(town, town_store, ingest):
    urbanchunks.cluster(town_store)
    coarse = write_tif("b.tif", town[0][:300:5, :300:5], make_transform(cell_m=5))
    with pytest.raises(UserError, match="supports only 5 m") as error:
        urbanchunks.predict(
            "clusters", coarse if ingest is None else urbanchunks.ingest(coarse, **ingest), "b"
        )
    assert "resolution=1" not in str(error.value)


def test_predict_discards_files_of_interrupted_run(town_store):
    urbanchunks.cluster(town_store, k=2)
    with (
        pytest.raises(KeyboardInterrupt),
        OutputTransaction("again", RESULT, force=False) as transaction,
    ):
        transaction.begin("predict")
        for name in ("memberships.tif", "zones.csv"):
            write_file(f"{transaction.staging}/{name}", "of the earlier run")
        raise KeyboardInterrupt
    entries = urbanchunks.predict("clusters", town_store, "again").entries
    assert {"memberships.tif", "zones.csv"} & {
        *entries,
        *(path.name for path in Path("again").iterdir()),
    } == set()


def test_xarray_cube_is_ingested_and_labelled_by_its_series():
    series = np.random.default_rng(0).normal(size=(4, 6, 5)) + 9 * (np.arange(5) > 1)
    cube = xarray.DataArray(
        series, {"time": range(4), "y": 60 - 10.0 * np.arange(6), "x": 10.0 * np.arange(5) + 5000}
    )
    fitted = urbanchunks.cluster(cube, k=2)
    assert fitted.n_features == 4
    assert fitted.sources == ["an xarray"]
    assert_array_equal(read_labels("clusters"), np.tile(np.arange(5) > 1, (6, 1)))
    urbanchunks.predict(fitted, cube[:, :3], "part")
    assert_array_equal(read_labels("part"), read_labels("clusters")[:3])


def test_predict_with_cover_model_reads_cloud_and_names_incompatible_input(town):
    rows, columns = np.indices((90, 90)).reshape(2, -1)
    points = np.repeat(
        [WEST + columns + 0.5, NORTH - rows - 0.5, town[0][rows, columns]], 3, axis=1
    )
    write_las("a.las", *points, number_of_returns=np.tile([1, 2, 2], len(rows)))
    write_tif("a.tif", town[0][:90, :90])
    by_raster = urbanchunks.cover(urbanchunks.ingest("a.tif"))
    assert urbanchunks.predict(by_raster, "a.las", "again").n_samples == 90 * 90
    by_cloud = urbanchunks.cover(urbanchunks.ingest("a.las", "cloud.zarr"), "cloud")
    with pytest.raises(UserError, match=r"a\.tif does not have"):
        urbanchunks.predict(by_cloud, "a.tif", "b")


def test_cover_rejects_step_and_ingest_warns_of_upsampling(town):
    write_tif("a.tif", town[0][:90, :90])
    with pytest.raises(UserError, match="without `step`"):
        urbanchunks.cover(urbanchunks.ingest("a.tif", step=3))
    fine = urbanchunks.ingest("a.tif", "fine.zarr", resolution=0.5)
    assert "add no detail" in " ".join(fine.summary["notes"])
