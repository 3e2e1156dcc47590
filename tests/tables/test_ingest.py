"""Arrays and tables as users bring them."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv as pa_csv
import pytest
import xarray
import zarr
from factories import ingest_dataset, make_blobs, read_labels, write_file
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError

X = make_blobs([20] * 3, 3)[0].round(2)
CLEAN = "a,b,c\n" + "".join(",".join(map(str, row)) + "\n" for row in X)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Readings, north site\n\n" + CLEAN,
        "Readings 2024,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\n\n") + " \n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"').replace(".", ",")[:-1],
    ],
)
def test_ingest_csv_as_really_saved(text):
    store = ingest_dataset(write_file("a.csv", text), None)
    assert_array_equal(store.features, X)
    assert store.feature.values.tolist() == ["a", "b", "c"]


def test_ingest_csv_without_header_keeps_its_first_row():
    assert_array_equal(
        ingest_dataset(write_file("a.csv", CLEAN.partition("\n")[2]), None).features, X
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,oops,3\n", "'oops' in the column 'b', data row 61"),
        (CLEAN + '1,"1,5",3\n', "'1,5' in the column 'b'"),
        ('a,b\n"1,234",1\n"2,500",2\n', "'1,234' may have.*`decimal`"),
        ("a;b\n1.234;1\n2.500;2\n", "thousands"),
        (CLEAN + "1,2\n", "row 61 .* has 2 cell.*`footer`"),
        ("a,b\nx,y\n", "no columns of numbers"),
        (CLEAN.encode("utf-16-le"), "`encoding`"),
        ("", "no rows"),
    ],
)
def test_ingest_ambiguous_csv_names_cause(text, message):
    with pytest.raises(UserError, match=message):
        ingest_dataset(write_file("a.csv", text), None)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_ingest_other_columns_are_left_out_and_labels_line_up(name):
    frame = pd.DataFrame(X, columns=list("abc")).assign(
        ward='Soho, "West"\nEnd', when=pd.Timestamp("2020-01-02"), sensor_id=range(60)
    )
    frame.loc[7, ["a", "b", "c"]] = np.nan
    frame.to_csv(name) if name.endswith("csv") else frame.to_parquet(name)
    store = ingest_dataset(name, None)
    assert store.feature.values.tolist() == ["a", "b", "c"]
    assert "'ward', 'when', 'sensor_id'. See `keep`" in store.notes
    assert "1 of 60" in store.notes
    assert "Left out" not in store.notes
    result = urbanchunks.cluster("out.zarr", k=3)
    assert_allclose(result.model.features.scale, 1 / np.delete(X, 7, axis=0).std(axis=0))
    labels = pd.read_csv("clusters/labels.csv")
    assert labels.row.tolist() == list(range(1, 61))
    assert labels.label.isna().tolist() == [row == 7 for row in range(60)]
    assert labels.label.groupby(np.arange(60) // 20).nunique().tolist() == [1, 1, 1]
    assert ingest_dataset(name, None, columns="sensor_id,a").feature.values.tolist() == [
        "sensor_id",
        "a",
    ]
    with pytest.raises(UserError, match="no column 'z'"):
        ingest_dataset(name, None, columns="z")


def test_ingest_long_table_streams_through_many_chunks():
    values = np.arange(1_200_000.0).reshape(-1, 2)
    values[-1, 0] = 0.5
    pa_csv.write_csv(pa.table(list(values.T), ["a", "b"]), "a.csv")
    assert_array_equal(ingest_dataset("a.csv", None).features, values)
    # 600,000 rows of two float64 columns, at no more than 262,144 rows per chunk.
    features = zarr.open_array("out.zarr/features", mode="r")
    assert features.nchunks == 3
    assert features.nchunks_initialized == 3


def test_ingest_column_names_stay_text():
    write_file("a.csv", CLEAN.replace("a,b,c", "=1+1,<script>alert(1)</script>,@c"))
    urbanchunks.cluster(urbanchunks.ingest("a.csv"), k=3)
    with Path("clusters/clusters.csv").open(newline="") as file:
        header = next(csv.reader(file))
    assert "'=1+1_mean" in header
    assert not any(name.startswith(("=", "@")) for name in header)
    page = Path("clusters/report.html").read_text()
    assert "<script>alert" not in page
    assert "&lt;script&gt;" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (X, "f8"),
        (np.asfortranarray(X), "f8"),
        (X.astype(">f4"), "f4"),
        (X.astype("i2"), "i2"),
        (X.astype("i8") + 2**40, "f8"),
        (X[:, 0], "f8"),
    ],
)
def test_ingest_npy_layouts_give_same_values_in_store_and_in_place(array, dtype):
    np.save("a.npy", array)
    features = ingest_dataset("a.npy", None).features
    assert features.dtype == dtype
    assert_array_equal(features, array.reshape(60, -1))
    urbanchunks.cluster("out.zarr", "stored", k=3)
    urbanchunks.cluster("a.npy", "direct", k=3)
    assert_array_equal(read_labels("stored"), read_labels("direct"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (7000, 20)},
        {"chunks": (7000, 50), "compressors": None},
        {"chunks": (1000, 50), "shards": (8000, 50)},
    ],
)
def test_ingest_plain_zarr_array(layout):
    x, groups = make_blobs([100_000] * 2, 50, dtype="f4")
    zarr.create_array("a.zarr", data=x, **layout)
    assert_array_equal(ingest_dataset("a.zarr", None).features, x)
    urbanchunks.cluster("a.zarr", k=2)
    assert abs(np.corrcoef(read_labels("clusters"), groups)[0, 1]) == pytest.approx(1)


def test_ingest_arrays_are_stacked_in_natural_order():
    Path("parts").mkdir()
    for number, part in zip((1, 2, 10), np.split(X, 3), strict=True):
        np.save(f"parts/part{number}.npy", part)
    assert_array_equal(ingest_dataset("parts", None).features, X)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((2, 2, 2)), "shape"),
        (np.array(["a"]), "real numbers"),
        (np.array([{}]), "real numbers"),
        (np.zeros((0, 3)), "shape"),
        (np.full((5, 2), np.nan), "no valid"),
        (np.zeros((2, 60_000)), "limit"),
    ],
)
def test_ingest_unusable_arrays_are_rejected(array, message):
    np.save("a.npy", array)
    with pytest.raises(UserError, match=message):
        ingest_dataset("a.npy", None)


def test_ingest_truncated_npy_is_rejected():
    np.save("a.npy", X)
    with pytest.raises(UserError, match="cut short"):
        urbanchunks.cluster(write_file("a.npy", Path("a.npy").read_bytes()[:-8]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("name,a,b\nfoo,NA,NA\nbar,1,2\nbaz,3,4\n", ["a", "b"], 3),
        ("name,type,a\nfoo,house,\nbar,flat,2\nbaz,flat,3\n", ["a"], 3),
        ("A,1.5,2\nB,3.5,4\n", ["column_2", "column_3"], 2),
        ("\ufeff1.5,NA,2\n1,2,3\n4,5,6\n", ["column_1", "column_2", "column_3"], 3),
        ("Rents, by ward, London\nward,2019,2020\nSoho,5,6\nBow,7,8\n", ["2019", "2020"], 2),
        (",x\n1,5.5\n2,7\n3,4\n", ["x"], 3),
        (",0\n0,5.5\n1,7\n2,4\n", ["0"], 3),
        ("name,note,a\nfoo,,1\nbar,,2\nbaz,was shut: no reading was taken,\n", ["a"], 3),
        ("Depths\ndepth\n1\n\n3\n4\n", ["depth"], 4),
        ("a,a,a_2\n1,2,3\n4,5,6\n", ["a", "a_2", "a_2_2"], 2),
        ('wkt,a\n"' + "1 2," * 50_000 + '",1\n"POINT (1 2)",2\n', ["a"], 2),
        ("name,a\ncafé,1\nbar,2\n".encode("cp1252"), ["a"], 2),
    ],
    ids=range(12),
)
def test_ingest_header_is_found_and_no_row_is_lost(text, names, rows):
    store = ingest_dataset(write_file("a.csv", text), None)
    assert (store.feature.values.tolist(), store.sizes["sample"]) == (names, rows)


@pytest.mark.parametrize(
    "text", ["h\n1,5\n2,5\n3,5\n", "a,b\nr,1,2\ns,3,4\n", "a,b,c\n1,2,3\n4,5\n6,7\n8,9\n"]
)
def test_ingest_header_that_does_not_fit_its_rows_is_rejected(text):
    with pytest.raises(UserError, match="line above"):
        ingest_dataset(write_file("a.csv", text), None)


@pytest.mark.parametrize("last", ["London,{},{},{}", "Berlin,{},,{}\n,,,", ",{},{},17.5"])
def test_ingest_row_of_totals_is_rejected(last):
    values = np.abs(X)
    text = "site,a,b,c\n" + "".join(f"s,{a},{b},{c}\n" for a, b, c in values)
    sums = values.sum(axis=0).round(1)[[0, 2] if "Berlin" in last else slice(None)]
    Path("a.csv").write_text(text + last.format(*sums))
    with pytest.raises(UserError, match="ends in a total: data row 61 "):
        urbanchunks.ingest("a.csv")


@pytest.mark.parametrize(("above", "row"), [(True, 1), (False, 8)])
def test_ingest_subtotals_are_rejected_unless_they_are_requested(above, row):
    groups = np.random.default_rng(0).integers(50, 900, (4, 7, 3))
    parts = [groups, groups.sum(axis=1, keepdims=True)]
    rows = np.concatenate(parts[::-1] if above else parts, axis=1).reshape(-1, 3)
    np.savetxt("a.csv", rows, "%d", ",", header="flats,houses,shops", comments="")
    with pytest.raises(UserError, match=f"has subtotals: data row {row} "):
        urbanchunks.ingest("a.csv")
    assert urbanchunks.ingest("a.csv", footer=0).summary["n_samples"] == 32


@pytest.mark.parametrize("rows", ["1,0\n0,1\n0,0\n1,1", "1,5\n2,9\n3,4\n6,7", "1,1\n2,2\n3,3"])
def test_ingest_last_row_that_matches_sum_by_chance_is_sample(rows):
    Path("a.csv").write_text("a,b\n" + rows)
    assert urbanchunks.ingest("a.csv").summary["n_samples"] == rows.count("\n") + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"zarr_format": 2},
        {"compressors": None},
        {"shards": (60, 3)},
        {"fill_value": -1},
    ],
)
def test_ingest_absent_zarr_chunk_must_be_explained(layout):
    array = zarr.create_array("a.zarr", shape=X.shape, chunks=(20, 3), dtype="f8", **layout)
    x = X + 50
    array[:20], array[40:] = x[:20], x[40:]
    fill = layout.get("fill_value", 0)
    for command in (urbanchunks.ingest, urbanchunks.cluster):
        with pytest.raises(UserError, match=f"row 20.*nodata={fill:.1f} .*nodata..?none"):
            command("a.zarr")
    absent = (np.arange(60) // 20 == 1)[:, None]
    assert_array_equal(
        ingest_dataset("a.zarr", None, nodata=fill).features, np.where(absent, np.nan, x)
    )
    assert_array_equal(
        ingest_dataset("a.zarr", None, nodata="none").features, np.where(absent, fill, x)
    )


def test_ingest_written_zarr_chunk_of_zeros_is_data():
    x = np.where((np.arange(60) < 20)[:, None], 0, X)
    zarr.create_array("a.zarr", data=x, chunks=(20, 3), config={"write_empty_chunks": True})
    assert_array_equal(ingest_dataset("a.zarr", None).features, x)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 5.0, "_FillValue": -32000},
        {"dtype": "f4", "_FillValue": -77.0},
    ],
)
def test_ingest_packed_zarr_array_is_read_as_xarray_reads_it(zarr_format, encoding):
    x = np.where((np.arange(60) % 30 < 11)[:, None], np.nan, X)
    xarray.Dataset({"x": (("sample", "feature"), x)}).to_zarr(
        "a.zarr",
        encoding={"x": encoding | {"chunks": (10, 3)}},
        zarr_format=zarr_format,
        consolidated=False,
    )
    assert_allclose(ingest_dataset("a.zarr", None).features, x, atol=1e-5)
    urbanchunks.cluster("a.zarr", k=3)
    assert_array_equal(read_labels("clusters") < 0, np.isnan(x[:, 0]))


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "rows"), [(5200, 60), (50_000, 4)])
def test_ingest_wide_csv(columns, rows):
    values = np.random.default_rng(0).integers(10**6, size=(rows, columns)) / 8
    header = ",".join(f"gene{j}" for j in range(columns))
    np.savetxt("a.csv", values, "%.3f", ",", header=header, comments="")
    assert_array_equal(ingest_dataset("a.csv", None).features, values)


def test_ingest_long_csv_with_old_mac_line_ends():
    values = np.arange(700_000.0).reshape(-1, 2)
    write_file("a.csv", "a,b\r" + "".join(f"{i}.0,{i + 1}.0\r" for i in range(0, 700_000, 2)))
    assert Path("a.csv").stat().st_size > 5e6
    assert_array_equal(ingest_dataset("a.csv", None).features, values)


def test_ingest_table_stores_join_by_name():
    frame = pd.DataFrame(X, columns=list("abc"))
    frame[:30].to_csv("1.csv", index=False)
    frame[30:][list("cab")].to_csv("2.csv", index=False)
    stores = [urbanchunks.ingest(f"{n}.csv", f"{n}.zarr") for n in (1, 2)]
    assert_array_equal(ingest_dataset(stores, None).features, X)
    assert_array_equal(ingest_dataset([stores[0], "2.csv"], None).features, X)
