"""`join`, against `pandas.merge`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyogrio
import pytest
import shapely
from factories import ingest_dataset, read_store_keys, write_file
from in_process import run_cli
from numpy.testing import assert_array_equal
from result_factories import write_layer

import urbanchunks

RNG = np.random.default_rng(0)
CODES = [f"E{i:02}" for i in range(30)]
WARDS = pd.DataFrame({"code": CODES, "trees": RNG.normal(size=30).round(2)})
CENSUS = pd.DataFrame(
    {
        "ward": [*CODES[2:], "W01"],
        "income": RNG.normal(size=29).round(2),
        "trees": np.arange(29) / 8,
    }
).sample(frac=1, random_state=0, ignore_index=True)
EXPECTED = WARDS.merge(CENSUS, "left", left_on="code", right_on="ward", suffixes=("", "_2"))


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_join_matches_pandas_and_reports_unmatched_and_duplicate_keys(is_in_memory):
    census = pd.concat([CENSUS, CENSUS[CENSUS.ward == "E07"]], ignore_index=True)
    WARDS.to_csv("wards.csv", index=False)
    census.to_parquet("census.parquet")
    inputs = [WARDS, census] if is_in_memory else ["wards.csv", "census.parquet"]
    store = ingest_dataset(inputs, None, join="code=ward")
    assert store.feature.values.tolist() == ["trees", "income", "trees_2"]
    assert_array_equal(store.features, EXPECTED[["trees", "income", "trees_2"]])
    assert read_store_keys().to_dict("list") == {"code": CODES}
    for text in ("2 of 30 rows", "'E00', 'E01'", "'W01'", "1 duplicate key(s), such as 'E07'"):
        assert text in store.notes


def test_join_precedes_where_categories_and_groups():
    trips = pd.DataFrame(
        {"dock": [1, 2, 3, 3, 1], "km": [1.5, 2, 3, 5, 9], "year": [1, 1, 1, 1, 2]}
    )
    trips.to_parquet("trips", partition_cols=["year"])
    write_file("docks.csv", "dock,zone,type\n1,north,a\n2,south,a\n3,south,b\n")
    options = {"join": "dock", "where": "year=1", "group_by": "zone", "categorical": "type"}
    store = ingest_dataset(["trips", "docks.csv"], None, **options)
    assert_array_equal(store.features, [[1.5, 1, 0], [10 / 3, 1 / 3, 2 / 3]])


@pytest.mark.slow
def test_join_keeps_geometry_and_predict_repeats_it():
    boxes = shapely.box(np.arange(30), 0, np.arange(30) + 1, 1)
    write_layer("wards.gpkg", boxes, {name: WARDS[name].tolist() for name in WARDS})
    CENSUS.to_csv("census.csv", index=False)
    store = urbanchunks.ingest(["wards.gpkg", "census.csv"], join="code=ward")
    result = urbanchunks.cluster(store, "a", k=2)
    layer = pyogrio.read_arrow("a/labels.gpkg")[1]
    assert layer["code"].to_pylist() == CODES
    assert shapely.equals(shapely.from_wkb(layer.columns[-1].to_pylist()), boxes).all()
    for name, inputs in {"b": ["wards.gpkg", "census.csv"], "c": EXPECTED}.items():
        assert_array_equal(urbanchunks.predict("a", inputs, name).labels, result.labels)


def test_zone_sizes_are_features_only_on_request():
    names = ["area_m2", "mapped_m2", "mapped_share", "tree_m2", "tree_share", "park_m2"]
    zones = pd.DataFrame(RNG.random((30, 6)), columns=names).assign(ward=CODES)
    store = ingest_dataset([zones, CENSUS], None, join="ward")
    assert store.feature.values.tolist() == ["tree_share", "park_m2", "income", "trees"]
    assert "'area_m2' (a zone's size or coverage)" in store.notes
    assert_array_equal(ingest_dataset(zones, None, columns="area_m2").features, zones[["area_m2"]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.csv --join code", "--join needs two or more tables"),
        ("a.csv b.csv --join code", "b.csv has no column 'code' for --join"),
        ("a.csv b.csv --join code=ward", "whose rows differ, such as 'A'"),
        ("a.csv b.csv --join x=ward", "--join matches no rows"),
        ("a.csv b.csv --join code=ward --where z=1", "column 'z' for --where"),
        ("a.csv b.csv --join a=b=c", "--join must have the form"),
    ],
)
def test_join_error_names_cause(arguments, message):
    write_file("a.csv", "code,x,w\nA,1,5\nB,2,7\n")
    write_file("b.csv", "ward,y\nA,1\nA,2\nB,4\n")
    assert message in run_cli("ingest", *arguments.split(), exit_code=2).stderr


def test_join_leaves_out_the_totals_of_another_table(real_data):
    wards = real_data / "vectors/london-wards.geojson"
    profiles = real_data / "tables/london-ward-profiles.csv"
    store = ingest_dataset([wards, profiles], None, join="WD13CD=New code")
    table = pd.read_csv(profiles, encoding="cp1252", index_col="New code")
    expected = table.loc[read_store_keys().WD13CD, "Population - 2015"]
    assert_array_equal(store.features.sel(feature="Population - 2015"), expected)


def test_join_widens_column_to_hold_every_file():
    Path("parts").mkdir()
    pd.DataFrame({"code": ["a", "b"], "v": np.int16([1, 2])}).to_parquet("parts/1.parquet")
    pd.DataFrame({"code": ["c", "d"], "v": [123456789, 7]}).to_parquet("parts/2.parquet")
    pd.DataFrame({"code": list("abcd"), "w": np.arange(4, dtype="f4")}).to_parquet("a.parquet")
    store = ingest_dataset(["a.parquet", "parts"], None, join="code")
    assert store.features.sel(feature="v").values.tolist() == [1, 2, 123456789, 7]


def test_where_on_second_table_removes_rows_of_first():
    WARDS.to_csv("wards.csv", index=False)
    census = CENSUS.assign(region=np.where(CENSUS.ward < "E20", "north", "south"))
    store = ingest_dataset(["wards.csv", census], None, join="code=ward", where="region=north")
    assert_array_equal(store.features, EXPECTED[2:20][["trees", "income", "trees_2"]])
    assert read_store_keys().code.tolist() == CODES[2:20]
    assert "12 of 30 rows" in store.notes


def test_model_predict_joins_raw_tables():
    result = urbanchunks.cluster(urbanchunks.ingest([WARDS, CENSUS], join="code=ward"), k=3)
    assert_array_equal(result.model.predict([WARDS, CENSUS[::-1]]), result.labels)
    assert_array_equal(result.model.predict(EXPECTED), result.labels)
