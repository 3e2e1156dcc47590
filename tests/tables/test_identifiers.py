"""Which columns are identifiers, by name and by values."""

import numpy as np
import pandas as pd
import pytest
from factories import ingest_dataset

import urbanchunks

MEASUREMENT_NAMES = """sales_to_date pct_with_phone medicaid code_violations prepaid humid lipid
orchid squid android Madrid unpaid covid foreign_aid hybrid voters_without_id people_per_zip
mobile_phone pct_phone has_id id_checks salesToDate PctWithID days_since_date n_code codes
price_index keyboard zip_lines station_distance pop_district votes_no room_number""".split()
IDENTIFIER_NAMES = """id ID ward_id WardId wardID GEOID GEOID20 ward_code WardCode code postcode
fid OBJECTID zip home_zip date index phone county_fips code_insee LSOA11CD join_key
tract AGS AreaKey ward_no LSOA station SiteNumber code_postal Kreisschlüssel""".split()
ROW_COUNT = 40


def ingest_frame(frame, suffix):
    path = f"table.{suffix}"
    getattr(frame, f"to_{suffix}")(path, index=False)
    store = urbanchunks.ingest(path)
    return urbanchunks.info(store.location)["features"], " ".join(store.summary["notes"])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(("low", "high"), [(0, 12), (100, 90_000), (100_000, 900_000)])
def test_name_fragment_does_not_make_measurement_a_key(suffix, low, high):
    names = MEASUREMENT_NAMES + IDENTIFIER_NAMES
    values = np.random.default_rng(0).integers(low, high, (ROW_COUNT, len(names)))
    features, _ = ingest_frame(pd.DataFrame(values, columns=names), suffix)
    assert features == MEASUREMENT_NAMES


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_values_confirm_identifier_hint(suffix):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "tripid": rng.permutation(ROW_COUNT),
            "rideid": rng.integers(21_000_000, 22_000_000, ROW_COUNT),
            "start_date": 20240101 + rng.integers(28, size=ROW_COUNT),
            "home_phone": rng.integers(2 * 10**9, 9 * 10**9, ROW_COUNT),
            "rank": rng.permutation(ROW_COUNT),
            "sales_to_date": rng.integers(1, 900, ROW_COUNT).cumsum(),
            "medicaid": rng.integers(900, size=ROW_COUNT),
        }
    )
    features, notes = ingest_frame(frame, suffix)
    assert features == ["rank", "sales_to_date", "medicaid"]
    assert "'medicaid' contain measurements" in notes


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_consecutive_values_of_a_quantity_are_features(suffix):
    starts = {"nMales": 0, "age": 0, "height": 58, "subject": 1, "year": 1990, "rooms": 1}
    frame = pd.DataFrame({name: range(start, start + 13) for name, start in starts.items()})
    assert ingest_frame(frame, suffix)[0] == ["nMales", "age", "height", "rooms"]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_unix_times_are_keys_only_under_the_name_of_a_time(name):
    values = np.random.default_rng(0).uniform(1.7e9, 1.8e9, 30).round(2)
    frame = pd.DataFrame({"start_time": values, "sales_per_day": values, "trip_time": values / 1e6})
    frame["Datum"] = 20240101 + np.arange(30) % 7
    (frame.to_csv if name == "a.csv" else frame.to_parquet)(name, index=False)
    assert ingest_dataset(name, None).feature.values.tolist() == ["sales_per_day", "trip_time"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_fractions_are_features_under_an_entity_name_but_not_as_shape_sizes(suffix):
    names = ["index", "station", "Shape_Area", "Shape__Length", "SHAPE_Leng"]
    frame = pd.DataFrame(np.random.default_rng(0).random((ROW_COUNT, len(names))), columns=names)
    assert ingest_frame(frame, suffix)[0] == ["index", "station"]
