"""Rows that summarise other rows, and rows that only resemble them."""

import numpy as np
import pandas as pd
import pytest
from factories import ingest_dataset, write_file
from numpy.testing import assert_array_equal

from urbanchunks import UserError
from urbanchunks.tables.inference.total_detection import SubtotalDetector, TotalRowDetector
from urbanchunks.tables.readers import csv

RNG = np.random.default_rng(0)
DISTRICTS = pd.DataFrame(
    {
        "people": RNG.integers(3000, 9000, 32),
        "jobs": RNG.integers(500, 4000, 32),
        "mean_age": RNG.uniform(30, 50, 32).round(1),
    },
    pd.Index([f"D{i}" for i in range(32)], name="area"),
)


def format_rows(frame):
    return frame.to_csv(header=False)


def format_total(label, frame):
    return f"{label},{frame.people.sum()},{frame.jobs.sum()},{frame.mean_age.mean():.1f}\n"


def read_values(body, **options):
    path = write_file("a.csv", "area,people,jobs,mean_age\n" + body)
    return ingest_dataset(path, None, **options).features.values


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("label", "statistic"),
    [
        ("Grand total", "sum"),
        ("Total London", "sum"),
        ("Average", "mean"),
        ("UK average", "mean"),
        ("Median", "median"),
        ("Insgesamt", "sum"),
        ("Std. dev.", "std"),
    ],
)
def test_labelled_row_is_skipped_only_if_it_has_the_statistic(label, statistic, is_first):
    for values, row_count in (DISTRICTS.agg(statistic).round(1), 32), ([5000, 900, 33], 33):
        parts = [format_rows(DISTRICTS), f"{label},{','.join(map(str, values))}\n"]
        assert len(read_values("".join(parts[::-1] if is_first else parts))) == row_count


def test_repeated_label_is_a_category_even_if_its_row_is_the_mean():
    assert len(read_values("Poor,1,2,1\nAverage,3,3,3\nGood,5,4,5\nAverage,3,3,3\n")) == 4


@pytest.mark.parametrize("columns", [["people", "jobs", "mean_age"], ["mean_age"]])
def test_total_ends_the_data_whichever_columns_are_read(monkeypatch, columns):
    monkeypatch.setattr(csv, "_BLOCK_CHARACTERS", 400)
    monkeypatch.setattr(csv, "_TAIL_CHARACTERS", 100)
    total = f"Total,{DISTRICTS.people.sum()},n/a,44.4\n"
    body = format_rows(DISTRICTS) + "\n" + total + "Updated,2021,,\nSource,March 2021,,\n"
    assert_array_equal(read_values(body, columns=columns), DISTRICTS[columns])


@pytest.mark.parametrize("layout", ["above", "below", "appended"])
def test_nested_totals_are_rejected_and_where_selects_one_level(layout):
    groups = [DISTRICTS[start : start + 8] for start in range(0, 32, 8)]
    rows = list(map(format_rows, groups))
    regions = [format_total(f"Region {i}", group) for i, group in enumerate(groups)]
    country = format_total("Country", DISTRICTS)
    parts = {
        "above": [country, *map(str.__add__, regions, rows, strict=True)],
        "below": [*map(str.__add__, rows, regions, strict=True), country],
        "appended": [*rows, *regions, country, "World,999999999,888888888,31.0\n"],
    }[layout]
    with pytest.raises(UserError, match="has subtotals: .*`where`"):
        read_values("".join(parts))
    assert_array_equal(read_values("".join(parts), where="area=D*"), DISTRICTS)


def test_subtotals_of_one_column_are_rejected():
    groups = (DISTRICTS[start : start + 8] for start in range(0, 32, 8))
    body = "".join(format_rows(group) + format_total("Region", group) for group in groups)
    with pytest.raises(UserError, match="data row 9 is the sum of rows 1 to 8"):
        read_values(body, columns="people")


def test_small_counts_near_their_sums_are_no_total():
    body = "A,3,2,5\n" + "B,1,0,1\n" * 5 + "C,0,2,1\n" + "D,0,0,0\n" * 16
    assert len(read_values(body)) == 23


@pytest.mark.parametrize("kind", ["skewed", "counts", "levels"])
def test_random_tables_have_no_totals(kind):
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = rng.integers(20, 300), rng.integers(2, 6)
        if kind == "skewed":  # sorted, correlated and incomplete, as a table of cities is
            sizes = 1e6 / np.arange(1, shape[0] + 1) ** rng.uniform(1, 2.5)
            values = (sizes[:, None] * rng.uniform(0.8, 1.2, shape)).round()
            values[3:][rng.random(values[3:].shape) < 0.1] = np.nan
        else:
            values = rng.geometric(0.4, shape) * (1 if kind == "counts" else 4488.81)
        detector = TotalRowDetector(shape[1], None)
        detector.add_rows(values.astype(float), np.arange(len(values)) + 1)
        assert detector.find_totals() == []
        detector.check_no_subtotals("a.csv")


@pytest.mark.parametrize(
    ("group_size", "layout"),
    [(2, "below"), (7000, "below"), (7000, "above"), (100, "shuffled"), (30, "single")],
)
def test_subtotals_are_found_anywhere_in_a_long_stream(group_size, layout):
    rng = np.random.default_rng(0)
    groups = rng.integers(100, 9000, (21_000 // group_size, group_size, 2)).astype(float)
    parts = [groups, groups.sum(axis=1, keepdims=True)]
    if layout == "single":
        parts[1][np.arange(len(groups)) != 500] = np.nan
    rows = np.concatenate(parts[::-1] if layout == "above" else parts, axis=1).reshape(-1, 2)
    detect_subtotals(groups.reshape(-1, 2))
    with pytest.raises(UserError, match="has subtotals"):
        detect_subtotals(rng.permutation(rows) if layout == "shuffled" else rows)


@pytest.mark.parametrize("seed", range(4))
def test_proportional_columns_are_one_piece_of_evidence(seed):
    quantities = np.random.default_rng(seed).geometric(0.2, (2000, 1))
    orders = np.round(quantities * [1, 12.49, 2.498, 14.988], 2)
    detect_subtotals(orders)
    with pytest.raises(UserError, match="has subtotals"):
        detect_subtotals(np.vstack([orders[:900], orders.sum(axis=0), orders[900:]]))


def detect_subtotals(rows):
    detector = SubtotalDetector(None)
    for indices in np.array_split(np.arange(len(rows)), 9):
        detector.add_rows(rows[indices], indices + 1)
    detector.check_no_subtotals("a.csv")


def test_total_in_parquet_is_rejected_unless_kept_or_filtered():
    pd.concat([DISTRICTS, DISTRICTS.agg(["sum"])]).rename_axis("area").to_parquet("a.parquet")
    with pytest.raises(UserError, match="row 33 is the sum of rows 1 to 32.*footer=0"):
        ingest_dataset("a.parquet", None)
    assert len(ingest_dataset("a.parquet", None, footer=0).features) == 33
    assert_array_equal(ingest_dataset("a.parquet", None, where="area=D*").features, DISTRICTS)


def test_one_sum_of_two_rows_is_no_total():
    assert (
        len(
            read_values(
                format_rows(DISTRICTS) + "A,40111,9007,1\nB,60222,8001,2\nC,100333,17008,3\n"
            )
        )
        == 35
    )


def test_subtotals_that_are_rounded_like_their_terms_are_rejected():
    groups = [DISTRICTS[start : start + 8] for start in range(0, 32, 8)]
    rows = pd.concat([part for group in groups for part in (group, group.agg(["sum"]))])
    with pytest.raises(UserError, match="has subtotals"):
        detect_subtotals((rows[["people", "jobs"]].to_numpy() / 50).round() * 50)


def test_skewed_columns_in_proportion_have_no_subtotals():
    rng = np.random.default_rng(0)
    for _ in range(15):
        kilometres = rng.lognormal(3, 1.3, (2000, 1))
        detect_subtotals((kilometres * [1, 0.621, 1000]).round(4))


@pytest.mark.parametrize("is_first", [True, False])
def test_block_of_totals_is_rejected_although_some_terms_are_larger(is_first):
    counts = DISTRICTS[["people", "jobs"]].mul(np.geomspace(1, 20, 32), axis=0).round()
    blocks = [counts + counts // 2, counts, counts // 2]
    with pytest.raises(UserError, match=f"its 32 {'first' if is_first else 'last'} rows"):
        ingest_dataset(pd.concat(blocks if is_first else blocks[::-1]), None)


def test_total_in_grouped_dataframe_is_rejected():
    frame = pd.concat([DISTRICTS, DISTRICTS.agg(["sum"])]).assign(year=2020)
    with pytest.raises(UserError, match="row 33 is the sum of rows 1 to 32"):
        ingest_dataset(frame, None, group_by="year", aggregate="sum")


def test_block_of_summary_statistics_is_skipped():
    summary = DISTRICTS.agg(["mean", "std", "min", "max"]).round(1)
    assert_array_equal(read_values(format_rows(DISTRICTS) + format_rows(summary)), DISTRICTS)
