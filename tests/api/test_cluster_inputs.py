"""`cluster` on inputs that are not stores: files and Arrow tables."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray
from factories import make_blobs, make_heights, read_labels, write_tif
from in_process import run_cli
from numpy.testing import assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.cli.main import main

X = make_blobs([20] * 3, 2)[0]
FRAME = pd.DataFrame(X, columns=["a", "b"]).assign(
    site=[f"site number {index:04}" for index in range(60)], zone=pd.Categorical(["x", "y"] * 30)
)
# polars exports these types.
VIEW_SCHEMA = pa.schema(
    {
        "a": pa.float64(),
        "b": pa.float64(),
        "site": pa.string_view(),
        "zone": pa.dictionary(pa.uint32(), pa.string_view()),
    }
)
TABLE = pa.table(FRAME)


class ArrowStream:
    """A table of another library, which has only the Arrow PyCapsule interface."""

    def __arrow_c_stream__(self, requested_schema=None):
        return TABLE.cast(VIEW_SCHEMA).__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize(
    "data",
    [pa.Table.from_batches(TABLE.to_batches(7)), TABLE.to_batches()[0], ArrowStream()],
    ids=["chunked", "batch", "stream"],
)
def test_arrow_table_gives_result_of_dataframe(data):
    expected = urbanchunks.cluster(FRAME, "expected", k=3)
    result = urbanchunks.cluster(data, k=3)
    assert_array_equal(result.model.centres, expected.model.centres)
    assert_array_equal(result.model.predict(data), expected.labels)
    rows = pq.read_table("clusters/labels.parquet").to_pylist()
    assert rows == pq.read_table("expected/labels.parquet").to_pylist()
    assert urbanchunks.ingest(data, where={"zone": "x"}).summary["n_samples"] == 30


def write_tables():
    FRAME[:25].to_csv("a.csv", index=False)
    FRAME[25:].to_csv("b.csv", index=False)
    return ["a.csv", "b.csv"]


def write_tile():
    write_tif("tile.tif", make_heights(40, 40))
    return ["."]


def write_cube():
    coordinates = {"time": [0, 1], "y": np.arange(6.0)[::-1], "x": np.arange(10.0)}
    xarray.DataArray(X.T.reshape(2, 6, 10), coordinates, name="rain").to_zarr("cube.zarr")
    return ["cube.zarr"]


@pytest.mark.slow
@pytest.mark.parametrize("write_inputs", [write_tables, write_tile, write_cube])
def test_cluster_of_files_matches_cluster_of_their_store(write_inputs):
    inputs = write_inputs()
    before = set(Path().iterdir())
    assert main(["cluster", *inputs, "-k", "3", "-q"]) == 0
    assert set(Path().iterdir()) - before == {Path("clusters")}
    urbanchunks.cluster(urbanchunks.ingest(inputs), "expected", k=3)
    assert_array_equal(read_labels("clusters"), read_labels("expected"))


def test_cluster_error_says_that_option_belongs_to_ingest():
    np.savez("a.npz", one=X, two=X)
    with pytest.raises(UserError, match=r"`sheet`.*`ingest`"):
        urbanchunks.cluster("a.npz")


def test_force_never_replaces_an_input():
    urbanchunks.cluster(FRAME, "result", k=2)
    labels = Path("result/labels.csv").read_bytes()
    for arguments in (
        ["cluster", "result/labels.csv"],
        ["cluster", "result/lab*.csv"],
        ["cluster", "result"],
        ["cluster", "result/clusters.csv", "--init", "result/model.json"],
        ["predict", "result", "result/clusters.csv"],
    ):
        assert (
            "Choose another -o"
            in run_cli(*arguments, "-o", "result", "--force", exit_code=2).stderr
        )
    assert Path("result/labels.csv").read_bytes() == labels
    FRAME.to_csv("result/input.csv")  # the user's file, which is kept
    assert urbanchunks.cluster("result/input.csv", "result", k=3, force=True).model.k == 3
    assert Path("result/input.csv").exists()
