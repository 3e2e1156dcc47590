"""The default scale of a column with outliers, and profiles in the columns' original units."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from factories import read_labels
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import urbanchunks
from urbanchunks.tables import profiling

GROUPS = np.arange(300) % 3


def make_table():
    noise = np.random.default_rng(0).normal(size=(2, 300))
    return pd.DataFrame({"dust": 10 + 20 * GROUPS + noise[0], "noise": 60 + 3 * noise[1]})


def get_scale(table, **options):
    return urbanchunks.open_store(urbanchunks.ingest(table, force=True, **options)).scale


@pytest.mark.parametrize("outliers", [[5e4], [-1e12], [4e3, -6e3, 1e9]])
def test_default_scale_keeps_groups_beside_outliers_and_changes_no_stored_value(outliers):
    table = make_table().assign(noise=lambda rows: rows.noise + 9 * GROUPS)
    table.loc[: len(outliers) - 1, "dust"] = outliers
    store = urbanchunks.ingest(table)
    result = urbanchunks.cluster(store, k=3)
    labels, profiles = read_labels("clusters"), pd.read_csv("clusters/clusters.csv")
    assert adjusted_rand_score(GROUPS[3:], labels[3:]) > 0.95
    assert_array_equal(urbanchunks.open_store(store).features, table)
    assert_array_equal(result.model.predict(table), labels)
    assert_allclose(profiles.filter(like="_mean"), table.groupby(labels).mean())
    assert profiles.description.str.contains("dust").tolist() == [True, False, True]
    assert "outliers in 'dust'" in " ".join(result.ingest_notes)
    assert_allclose(get_scale(table, scale="standard"), 1 / table.std(ddof=0))


def test_default_scale_finds_an_outlier_that_the_sample_misses(monkeypatch):
    monkeypatch.setattr(profiling, "MAX_SAMPLE_ROWS", 100)
    table = make_table()
    expected = 1 / table.std(ddof=0)
    table.loc[100, "dust"] = 1e6
    assert_allclose(get_scale(table), expected, rtol=0.15)


def test_default_scale_of_skewed_columns_indicators_and_small_groups_is_standard():
    rng, row = np.random.default_rng(0), np.arange(300)
    table = make_table().assign(
        skewed=rng.lognormal(size=300),
        indicator=(row == 5) * 1.0,
        small_group=rng.normal(size=300) + 1000 * (row < 6),
    )
    assert_allclose(get_scale(table), 1 / table.std(ddof=0))


def test_profiles_and_descriptions_are_in_original_units_after_log():
    table = pd.DataFrame({"trips": np.exp(make_table().dust / 5) - 20})
    table["weight"] = np.arange(300) % 4 + 1
    table.loc[3, "trips"] = np.nan
    urbanchunks.cluster(urbanchunks.ingest(table, log="trips", sample_weight="weight"), k=8)
    profiles = pd.read_csv("clusters/clusters.csv")
    rows = table.assign(label=read_labels("clusters")).dropna()
    expected = rows.loc[rows.index.repeat(rows.weight)].groupby("label").trips
    assert_allclose(profiles.trips_mean, expected.mean())
    assert_allclose(profiles.trips_std, expected.std(ddof=0))
    assert f"(trips {float(f'{profiles.trips_mean[7]:.3g}'):,.0f})" in profiles.description[7]
    assert f"{profiles.trips_mean[7]:,.0f}" in Path("clusters/report.html").read_text()
