"""`group_by`, `pivot` and `aggregate`, against pandas."""

import shlex

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from factories import ingest_dataset, read_store_keys, write_file
from in_process import run_cli
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage.schemas import GroupKey
from urbanchunks.tables import table
from urbanchunks.tables.readers import parquet
from urbanchunks.tables.reshaping import scanning
from urbanchunks.tables.reshaping.time_parts import detect_day_first, extract_time_part


def make_readings(row_count=1500, seed=0):
    rng = np.random.default_rng(seed)
    stations = rng.integers(0, 12, row_count)
    times = pd.Timestamp("2024-01-20") + pd.to_timedelta(rng.integers(0, 60_000, row_count), "min")
    values = (10 * (stations % 2) * (times.hour < 12) + rng.normal(size=row_count)).round(3)
    values = np.where(rng.random(row_count) < 0.05, np.nan, values)
    return pd.DataFrame({"station": [f"S{i:02}" for i in stations], "time": times, "no2": values})


READINGS = make_readings()
PARTS = {
    "hour": lambda times: times.dt.hour,
    "weekday": lambda times: times.dt.day_of_week,
    "hour-of-week": lambda times: 24 * times.dt.day_of_week + times.dt.hour,
    "month": lambda times: times.dt.month,
    "date": lambda times: times.dt.date,
}
HOURLY = {"group_by": "station", "pivot": "time:hour"}


def compute_hourly_means(frame):
    return frame.groupby(["station", frame.time.dt.hour]).no2.mean().unstack()


@pytest.mark.parametrize("source", ["a.csv", "a.parquet", "a.feather", "pandas", "dask"])
def test_pivot_matches_pandas_in_any_format_and_block_size(monkeypatch, source):
    monkeypatch.setattr(table, "_BLOCK_CELLS", 400)
    monkeypatch.setattr(parquet, "_MIN_PART_ROWS", 500)
    monkeypatch.setattr(scanning, "_MIN_TASK_BYTES", 1)
    READINGS.to_csv("a.csv", index=False)
    READINGS.to_parquet("a.parquet", row_group_size=400)
    READINGS.to_feather("a.feather")
    source = {"pandas": READINGS, "dask": dd.from_pandas(READINGS, 2)}.get(source, source)
    store, expected = ingest_dataset(source, None, **HOURLY), compute_hourly_means(READINGS)
    assert_allclose(store.features, expected, atol=1e-12)
    assert store.feature.values.tolist() == [f"no2_mean_hour_{hour}" for hour in range(24)]
    assert read_store_keys().station.tolist() == expected.index.tolist()


@pytest.mark.parametrize("part", PARTS)
def test_time_part_matches_pandas_on_local_clock(part):
    times = pd.Series(pd.date_range("1969-12-01", "2025-01-01", 300, tz="Europe/London").floor("s"))
    times[7] = pd.NaT
    expected = [None if pd.isna(value) else value for value in PARTS[part](times)]
    formats = ["%Y-%m-%dT%H:%M:%S%z", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d-%b-%Y %H:%M"]
    formats += ["%Y %b %d %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S GMT", "%Y%m%dT%H%M%S"]
    assert extract_time_part(pa.array(times), GroupKey("time", part), "").to_pylist() == expected
    for cells in (pa.array(times.dt.strftime(text)) for text in formats):
        actual = extract_time_part(cells, GroupKey("time", part, detect_day_first([cells])), "")
        assert actual.to_pylist() == expected


def test_time_part_reads_spreadsheet_days_and_hour_24():
    cells = pa.array(["45322.3333", "45322", "2024-01-30 24:00", "NA"])  # the 31st is a Wednesday
    assert extract_time_part(cells, GroupKey("time", "hour-of-week"), "").to_pylist() == [
        56,
        48,
        48,
        None,
    ]


def test_group_by_several_keys_sums_each_column():
    frame = READINGS.assign(station=READINGS.station.str[1:].astype(int), ones=1.0)
    store = ingest_dataset(frame, None, group_by="station,time:date", aggregate="sum")
    expected = frame.groupby(["station", frame.time.dt.date])[["no2", "ones"]].sum(min_count=1)
    assert_allclose(store.features, expected, atol=1e-12)
    assert list(read_store_keys().itertuples(index=False, name=None)) == expected.index.tolist()


def test_count_by_station_and_hour_from_partitioned_parquet():
    trips = READINGS.assign(month=READINGS.time.dt.month)
    trips.to_parquet("trips", partition_cols=["month"])
    store = ingest_dataset("trips", None, aggregate="count", where="month=2", nodata=0, **HOURLY)
    trips = trips[trips.month == 2]
    assert_array_equal(store.features, pd.crosstab(trips.station, trips.time.dt.hour))


def test_grouping_masks_nodata_first_and_reports_rows_without_keys():
    write_file("a.csv", "site,gas,ppm\na,x,1\na,x,-9999\na,y,4\n,x,9\nb ,x,2\nb,x,3\nb,,7\nb,y,5\n")
    store = ingest_dataset("a.csv", None, group_by="site", pivot="gas")
    assert store.features.values.tolist() == [[1, 4], [2.5, 5]]
    assert "-9999 in 'ppm' (1 times)" in store.notes
    assert "Left out 2 rows that have no 'site' or 'gas'" in store.notes


def test_grouping_detects_undeclared_nodata_in_raw_values():
    frame = READINGS.assign(no2=READINGS.no2.fillna(-200))
    with pytest.raises(UserError, match="'no2' has -200"):
        ingest_dataset(frame, None, **HOURLY)
    store = ingest_dataset(frame, None, nodata=-200, **HOURLY)
    assert_allclose(store.features, compute_hourly_means(READINGS), atol=1e-12)


@pytest.mark.slow
def test_predict_groups_raw_rows_as_the_model_did():
    store = urbanchunks.ingest(READINGS[READINGS.time.dt.hour != 23], **HOURLY)
    urbanchunks.cluster(store, "model", k=2)
    fitted = pd.read_csv("model/labels.csv")
    assert (fitted.label == fitted.label[0]).tolist() == [True, False] * 6
    new = make_readings(seed=1)
    new[new.time.dt.hour != 3].to_csv("new.csv", index=False)
    assert "the model has not seen: 23" in run_cli("predict", "model", "new.csv", "-o", "a").stderr
    urbanchunks.predict("model", store, "b")
    for name in "ab":
        pd.testing.assert_frame_equal(pd.read_csv(f"{name}/labels.csv"), fitted)


@pytest.mark.parametrize("is_numbered", [False, True])
def test_ingest_suggests_a_command_that_works_for_readings(is_numbered):
    stations = READINGS.station.str[1:].astype(int) if is_numbered else READINGS.station
    READINGS.assign(station=stations).to_csv("a b.csv", index=False)
    line = run_cli("ingest", "a b.csv", "-o", "rows.zarr").stderr.partition("run: urbanchunks")[2]
    run_cli(*shlex.split(line.splitlines()[0]), "-o", "profiles.zarr")
    assert urbanchunks.info("profiles.zarr")["n_samples"] == 12
    one_row_each = READINGS.assign(station=[f"S{i}" for i in range(len(READINGS))])
    assert "group_by" not in ingest_dataset(one_row_each, None).notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--pivot time:hour", "--pivot does not apply to rows without --group-by"),
        ("--group-by site --pivot time:year", "one of hour, weekday"),
        ("--group-by place", "no column 'place' for --group-by"),
        ("--group-by site --pivot site", "'site' twice"),
        ("--group-by site --keep time", "--keep does not apply"),
        ("--group-by time:weekday", "'01/02/2024' may have its day or its month first"),
        ("--group-by site:hour", "'a' is not a date"),
        ("--group-by site --columns time", "in the column 'time', data row 1"),
        ("--group-by site --where site=c", "no rows that match --where"),
    ],
)
def test_grouping_error_names_cause(arguments, message):
    write_file("a.csv", "site,time,ppm\na,01/02/2024 08:00,1\nb,03/02/2024 09:00,2\n")
    assert message in run_cli("ingest", "a.csv", *arguments.split(), exit_code=2).stderr


def test_predict_repeats_condition_that_defines_grouped_features():
    stations, variables = np.repeat(np.arange(20), 4), np.tile(["no2", "co"], 40)
    values = np.where(variables == "no2", 10 + 30 * (stations % 2), 400) + stations / 100
    frame = pd.DataFrame(
        {"station": [f"s{i}" for i in stations], "variable": variables, "value": values}
    )
    frame.to_csv("a.csv", index=False)
    store = urbanchunks.ingest("a.csv", group_by="station", where=["variable=no2", "station=s1*"])
    urbanchunks.cluster(store, "model", k=2)
    urbanchunks.predict("model", "a.csv", "all")
    labels = pd.read_csv("all/labels.csv").set_index("station").label
    assert labels.to_dict() == {f"s{i}": i % 2 for i in range(20)}


@pytest.mark.parametrize("time_zone", [None, "America/New_York"])
def test_unix_times_and_instants_are_taken_in_time_zone(time_zone):
    times = pd.Series(pd.date_range("1995-01-01", "2037-01-01", 200, tz="UTC").floor("s"))
    times[7] = pd.NaT
    seconds = (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    local_times = times.dt.tz_convert(time_zone or "UTC")
    expected = [None if pd.isna(value) else value for value in PARTS["hour-of-week"](local_times)]
    for cells in (
        times,
        times.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        seconds * 1000,
        seconds.astype("Int64") * 10**9,
        seconds.map("{:.2f}".format, na_action="ignore"),
        local_times.dt.strftime("%Y%m%d%H"),
    ):
        key = GroupKey("time", "hour-of-week", time_zone=time_zone)
        assert extract_time_part(pa.array(cells), key, "").to_pylist() == expected


def test_unix_times_are_keys_and_the_model_keeps_their_time_zone():
    frame = READINGS.assign(time=READINGS.time.astype("M8[s]").astype(int))
    frame.to_csv("a.csv", index=False)
    store = ingest_dataset("a.csv", None)
    assert store.feature.values.tolist() == ["no2"]
    assert "pivot='time:hour'" in store.notes
    assert "in UTC" in ingest_dataset("a.csv", None, **HOURLY).notes
    store = ingest_dataset("a.csv", None, time_zone="Asia/Tokyo", **HOURLY)
    assert_allclose(store.features, np.roll(compute_hourly_means(READINGS), 9, axis=1), atol=1e-12)
    result = urbanchunks.cluster("out.zarr", k=2)
    assert urbanchunks.predict(result, frame, "again").objective == pytest.approx(result.objective)
    with pytest.raises(UserError, match="`time_zone`.*'Mars'"):
        ingest_dataset("a.csv", None, time_zone="Mars", **HOURLY)


def test_model_predict_labels_each_group_of_raw_rows():
    frame = pd.concat(
        [READINGS.assign(valid="yes"), READINGS.assign(valid="no", no2=-READINGS.no2)]
    )
    store = urbanchunks.ingest(frame.reset_index(drop=True), where="valid=yes", **HOURLY)
    result = urbanchunks.cluster(store, k=2)
    expected = pd.read_csv("clusters/labels.csv", index_col="station").label
    for data in (frame, pa.table(frame), dd.from_pandas(frame, 2)):
        assert result.model.predict(data).to_dict() == expected.to_dict()
    assert_array_equal(result.model.predict(compute_hourly_means(READINGS).values), expected)


@pytest.mark.parametrize("layout", ["clock", "hour", "pollutants"])
def test_suggestion_covers_split_timestamps_and_several_series_per_station(layout):
    times = pd.Series(pd.date_range("2024-01-01", periods=48, freq="h").repeat(3))
    rows = pd.DataFrame({"station": ["A", "B", "C"] * 48, "date": times.dt.date, "ppm": 1.5})
    frame, expected = {
        "clock": (rows.assign(time=times.dt.strftime("%H:%M")), "'station', pivot='time:hour'"),
        "hour": (rows.assign(hour=times.dt.hour), "'station', pivot='hour'"),
        "pollutants": (
            pd.concat([rows.assign(date=times, gas=gas) for gas in ("no2", "o3")]),
            "'station,gas', pivot='date:hour'",
        ),
    }[layout]
    assert f"group_by={expected}" in ingest_dataset(frame.reset_index(drop=True), None).notes
