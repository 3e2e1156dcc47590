"""The part that a column plays, whatever format it comes in."""

import numpy as np
import pandas as pd
import pytest
from factories import ingest_dataset, make_blobs, read_labels, read_store_keys, write_file
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage.store import Store

X = make_blobs([10] * 3, 3)[0].round(2)
FRAME = pd.DataFrame(X, columns=list("abc"))


def save_frame(name, frame):
    if name == "frame":
        return frame
    frame.to_csv(name, index=False) if name.endswith("csv") else frame.to_parquet(name)
    return name


@pytest.mark.parametrize("name", ["frame", "a.parquet", "a.csv"])
def test_selection_columns_are_judged_identically_in_every_format(name):
    frame = FRAME.astype({"b": str, "c": str}).assign(
        tariff="Std",
        remark="none given",
        when=pd.Timestamp("2020-01-02"),
        area=[f"{i % 7:03d}" for i in range(30)],
        meter=range(1000, 1030),
        mpan=10**12 + np.arange(30) ** 2,
    )
    frame.loc[3, "b"], frame.loc[4, "c"] = "Null", "x"
    expected = X.copy()
    expected[3, 1] = expected[4, 2] = np.nan
    store = ingest_dataset(save_frame(name, frame), None, gaps="x", missing="skip", columns="*")
    assert_array_equal(store.features, expected)
    assert list(read_store_keys()) == ["tariff", "when", "area", "meter", "mpan"]
    assert "Left out the columns 'remark' (text)." in store.notes
    with pytest.raises(UserError, match="'x' in the column 'c'.*`gaps`"):
        ingest_dataset(save_frame(name, frame), None)


def test_selection_partitions_and_categoricals_are_keys_of_pyarrow_s_types():
    frame = FRAME.assign(year=[2022, 2023] * 15, zone=["007", "b", "b"] * 10)
    frame.assign(wait=pd.Timedelta("1h")).to_parquet("trips", partition_cols=["year", "zone"])
    read = pd.read_parquet("trips")
    for given in ("trips", read):
        assert (ingest_dataset(given, None).features.sel(feature="wait") == 3600).all()
        keys = read_store_keys()
        assert (keys.year.tolist(), keys.zone.tolist()) == (read.year.tolist(), read.zone.tolist())


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_selection_range_index_is_key(kind):
    def saved(frame, name):
        getattr(frame, f"to_{kind}")(f"{name}.{kind}")
        return f"{name}.{kind}"

    ingest_dataset(saved(FRAME.rename_axis("meter")[::-2], "named"), None)
    assert read_store_keys().meter.tolist() == list(range(29, 0, -2))
    ingest_dataset([saved(FRAME[:12], "1"), saved(FRAME[12:], "2")], None)
    assert read_store_keys().iloc[:, 0].tolist() == list(range(30))


def test_selection_list_is_one_vector_in_one_unit():
    vectors = X * [1, 0.01, 0]
    frame = pd.DataFrame({"v": list(vectors), "a": X[:, 0]})

    def scale(**options):
        urbanchunks.ingest(frame, "out.zarr", force=True, **options)
        return Store.open("out.zarr").features.scale

    assert scale(columns="v") == [1, 1, 1]
    assert_allclose(scale(), [vectors.var(axis=0).mean() ** -0.5] * 3 + [1 / X[:, 0].std()])
    assert_allclose(scale(columns="v", scale="standard")[:2], 1 / vectors.std(axis=0)[:2])


def test_selection_predict_keeps_new_table_s_ids():
    urbanchunks.cluster(FRAME.assign(old_id=7, ward="Bow"), "model", k=3)
    new = FRAME.assign(new_id=8, ward="Kew", a=FRAME.a.mask(FRAME.index == 3))
    result = urbanchunks.predict("model", new, "new")
    assert list(pd.read_csv("new/labels.csv")) == ["row", "label", "ward", "new_id"]
    assert "'a' (3.33% empty)" in str(result.ingest_notes)
    assert "`missing`" not in str(result.ingest_notes)


def test_selection_predict_picks_columns_for_model_without_names():
    urbanchunks.cluster(X, "model", k=3)
    frame = pd.DataFrame({"size": X[:, 1], "v": list(X)})
    with pytest.raises(UserError, match="4 columns of numbers.*`columns`"):
        urbanchunks.predict("model", frame, "new")
    urbanchunks.predict("model", frame, "new", columns="v_*")
    assert_array_equal(read_labels("new"), read_labels("model"))


def test_selection_rejected_cell_is_quoted_briefly_and_as_missing_values_takes_it():
    text = 'a,b\n1.5,2\n3,4\n"{}",5\n6,8\n2,1\n'
    with pytest.raises(UserError, match="""`gaps`, as '"250,000\\+"',"""):
        ingest_dataset(write_file("a.csv", text.format("250,000+")), None)
    assert ingest_dataset("a.csv", None, gaps='"250,000+"').features[2, 0].isnull()
    with pytest.raises(UserError, match="has 'w{60}...' in"):
        ingest_dataset(write_file("a.csv", text.format("w" * 8000)), None)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_selection_durations_are_features_in_seconds(suffix):
    seconds = [750, 90_000.125, np.nan, -30, 1.5]
    frame = pd.DataFrame({"km": [1.5, 2, 3, 4, 5], "wait": pd.to_timedelta(seconds, "s")})
    frame["clock"] = ["00:12:30", "1:00:00", "27:00:01", "", "00:00:09"]
    getattr(frame, f"to_{suffix}")(f"a.{suffix}", index=False)
    assert_array_equal(ingest_dataset(f"a.{suffix}", None).features.T, [frame.km, seconds])
    store = ingest_dataset(f"a.{suffix}", None, columns="clock")
    assert_array_equal(store.features[:, 0], [750, 3600, 97_201, np.nan, 9])
