"""Selection of rows with `where`."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from factories import ingest_dataset, write_file
from in_process import run_cli
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage.store import Store
from urbanchunks.tables.readers import csv

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "zone": RNG.choice(["E05 a", "E09 b", "W05 c", "[x]y"], 200),
        "year": RNG.choice([2019, 2020, 2021], 200),
        "a": RNG.normal(size=200).round(2),
        "b": RNG.normal(size=200).round(2),
    }
)


def read_input_rows():
    return pa.concat_tables(Store.open("out.zarr").keys.iter_batches())["input_row"].to_pylist()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "feather", None])
def test_where_selects_same_rows_as_pandas(monkeypatch, suffix):
    monkeypatch.setattr(csv, "_BLOCK_CHARACTERS", 997)
    monkeypatch.setattr(csv, "_TAIL_CHARACTERS", 61)
    source = f"a.{suffix}" if suffix else FRAME
    if suffix:
        getattr(FRAME, f"to_{suffix.replace('xlsx', 'excel')}")(source)
    expected = FRAME[(FRAME.zone != "E09 b") & (FRAME.year > 2019)]
    for where in ["zone=?05*,[x]y", "YEAR=202*"], {"zone": "?05*,[x]y", "year": [2020, 2021]}:
        store = ingest_dataset(source, None, where=where, columns="a,b")
        assert_array_equal(store.features, expected[["a", "b"]])
        assert read_input_rows() == (expected.index + 1).tolist()


def test_where_selects_rows_of_each_dask_partition():
    frame = FRAME.sort_values("year", ignore_index=True)
    store = ingest_dataset(dd.from_pandas(frame, 4), None, where={"year": 2021}, columns="a,b")
    assert_array_equal(store.features, frame.loc[frame.year == 2021, ["a", "b"]])


@pytest.mark.slow
def test_where_applies_to_predict_and_not_to_its_model():
    urbanchunks.cluster(urbanchunks.ingest(FRAME, where="year=2019", columns="a,b"), "model", k=2)
    FRAME.to_csv("a.csv", index=False)
    urbanchunks.predict("model", "a.csv", "all")
    urbanchunks.predict("model", "a.csv", "some", where="year=2021")
    expected, actual = (pd.read_csv(f"{name}/labels.csv") for name in ("all", "some"))
    assert actual.label.tolist() == expected.label[FRAME.year == 2021].tolist()
    assert actual.input_row.tolist() == expected.row[FRAME.year == 2021].tolist()


def test_where_does_not_parse_other_rows_and_errors_give_input_row():
    write_file("a.csv", "kind,price\nx,$1.5\nz,oops\ny,€2\ny,€4.5\nx,$3\n")
    assert ingest_dataset("a.csv", None, where="kind=y").features.values.tolist() == [[2], [4.5]]
    with pytest.raises(UserError, match="'oops' in the column 'price', data row 2"):
        ingest_dataset("a.csv", None, where="kind=z")


@pytest.mark.parametrize(
    ("source", "where", "message"),
    [
        ("a.csv", "zone=none", "no rows that match --where"),
        ("a.csv", "area=E*", "no column 'area' for --where"),
        ("a.csv", "zone", "--where must have the form"),
        ("a.npy", "column_1=1", "--where does not apply"),
    ],
)
def test_where_error_names_cause(source, where, message):
    FRAME.to_csv("a.csv", index=False)
    np.save("a.npy", np.eye(3))
    assert message in run_cli("ingest", source, "--where", where, exit_code=2).stderr


def test_where_matches_whole_number_written_as_float():
    FRAME.astype({"year": float}).to_csv("a.csv", index=False)
    store = ingest_dataset("a.csv", None, where="year=2020", columns="a,b")
    assert_array_equal(store.features, FRAME.loc[FRAME.year == 2020, ["a", "b"]])
