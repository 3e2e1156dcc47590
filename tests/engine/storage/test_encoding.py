"""Narrow dtypes, packing, compression and the chunk cache."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rasterio
import sklearn.cluster
import xarray
import zarr
from factories import make_blobs, make_heights, read_labels, write_tif
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks.engine.data.widening import decode_rows
from urbanchunks.engine.kernels.assigner import CentreAssigner
from urbanchunks.engine.storage.chunk_cache import read_cached, use_chunk_cache
from urbanchunks.io import compression

NARROW_DTYPES = ["u1", "i1", "u2", "i2", "f2"]


def make_narrow_rows(dtype, n_features=40):
    """Return rows that include the extremes of `dtype`, which are not nodata values."""
    rows = np.random.default_rng(0).integers(0, 100, (301, n_features)).astype(dtype)
    if dtype != "f2":
        rows[:2, 0] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rows


def read_features(store):
    return xarray.open_zarr(store.location).features


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("order", "CF")
def test_widening_matches_numpy_for_every_value(dtype, order):
    every_value = np.arange(65536, dtype="u2").view(dtype)
    stored = np.array(every_value.reshape(-1, 128), order=order)[:, :125]
    assert_array_equal(np.asarray(decode_rows(stored)), stored.astype("f4"))


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize(("n_features", "k"), [(251, 4), (49, 40)])  # in stacks, and screened
def test_kernels_read_narrow_rows_like_floats(dtype, n_features, k):
    stored = make_narrow_rows(dtype, n_features)
    if dtype == "f2":
        stored[-3, -1] = np.nan
    assigner = CentreAssigner(stored[2 : 2 + k].astype(float), np.dtype("f4"))
    actual, expected = (
        assigner(rows, sums="describe", labels=True)
        for rows in (decode_rows(stored), stored.astype("f4"))
    )
    assert_array_equal(actual.labels, expected.labels)
    assert_array_equal(actual.statistics.offset_sums, expected.statistics.offset_sums)


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("n_features", [3, 40])
def test_narrow_matrix_keeps_dtype_and_labels(monkeypatch, dtype, n_features):
    monkeypatch.setattr("urbanchunks.engine.limits.CHUNK_BYTES", 800 * n_features)  # pads the last
    np.save("x.npy", rows := make_narrow_rows(dtype, n_features))
    store = urbanchunks.ingest("x.npy")
    assert read_features(store).dtype == dtype
    assert_array_equal(read_features(store), rows)
    assert_array_equal(urbanchunks.open_store(store).features, rows)
    np.save("start.npy", start := rows[2:5].astype(float))
    result = urbanchunks.cluster(store, init="start.npy", algorithm="exact", tol=0)
    expected = sklearn.cluster.KMeans(3, init=start, n_init=1, tol=0).fit(rows.astype(float))
    assert_array_equal(read_labels(result.location), expected.labels_)


@pytest.mark.parametrize("dtype", ["i1", "f2"])
def test_parquet_lists_keep_dtype(dtype):
    rows = make_narrow_rows(dtype)
    lists = pa.FixedSizeListArray.from_arrays(pa.array(rows.ravel()), 40)
    pq.write_table(pa.table({"embedding": lists}), "x.parquet")
    features = read_features(urbanchunks.ingest("x.parquet"))
    assert features.dtype == dtype
    assert_array_equal(features, rows)


def test_integers_with_missing_values_are_widened():
    rows = make_narrow_rows("u1")
    features = read_features(urbanchunks.ingest(np.ma.masked_equal(rows, 7)))
    assert_array_equal(features, np.where(rows == 7, np.nan, rows))


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_compression_changes_no_value_or_label(codec):
    rows = make_blobs([200, 300], 40, dtype="f4")[0]
    plain = urbanchunks.ingest(rows, "plain.zarr")
    store = urbanchunks.ingest(rows, "small.zarr", compression=codec)
    assert zarr.open_array("small.zarr/features").compressors[0].cname == codec
    assert_array_equal(read_features(store), rows)
    assert urbanchunks.info(store, verify=True)["size_bytes"] < plain.summary["size_bytes"]
    results = [urbanchunks.cluster(s, name, k=2) for s, name in ((plain, "a"), (store, "b"))]
    assert_array_equal(*(result.model.centres for result in results))


@pytest.mark.parametrize(("level_count", "expected"), [(2, "lz4"), (2**23, None)])
def test_auto_compression_follows_trial(monkeypatch, level_count, expected):
    monkeypatch.setattr(compression, "_MIN_AUTO_BYTES", 0)
    rows = np.random.default_rng(0).integers(level_count, size=(500, 100)).astype("f4")
    manifest = json.loads(
        Path(urbanchunks.ingest(np.sort(rows)).location, "manifest.json").read_text()
    )
    assert manifest["arrays"]["features"].get("compression") == expected


def test_packed_store_gives_metres_in_xarray_and_gdal(monkeypatch):
    monkeypatch.setattr(compression, "_MIN_AUTO_BYTES", 0)
    heights = np.kron(make_heights(4, 4), np.ones((10, 10), "f4"))
    heights[3, 4] = np.nan
    ground = write_tif("dtm.tif", np.full_like(heights, np.nanmin(heights)))
    store = urbanchunks.ingest(
        write_tif("a.tif", heights), features="neighbourhood:37", dtm=ground, overlaps="accept"
    )
    expected = urbanchunks.open_store(store).features.values
    assert zarr.open_array("urban.zarr/features").compressors
    assert_allclose(expected[:, 15, 25], heights[15, 25] - np.nanmin(heights), atol=0.004)
    assert_array_equal(read_features(store), expected)
    with rasterio.open('ZARR:"urban.zarr":/features:36') as band:
        metres = band.read(1, masked=True) * band.scales[0] + band.offsets[0]
        assert band.units == ("m",)
    assert_array_equal(metres.filled(np.nan), expected[36])


@pytest.mark.parametrize("max_memory_bytes", [0, 100, 10**6])
def test_cache_loads_each_chunk_once_and_removes_its_files(tmp_path, max_memory_bytes):
    loaded = []

    def read_chunk(index):
        return read_cached(index, lambda: loaded.append(index) or np.full((2, 5), float(index)))

    with use_chunk_cache(max_memory_bytes, str(tmp_path)):
        for index in [0, 1, 2] * 3:
            assert_array_equal(read_chunk(index), np.full((2, 5), index))
        assert len(list(tmp_path.glob("*/*"))) == 3 - min(3, max_memory_bytes // 80)
    assert loaded == [0, 1, 2]
    assert list(tmp_path.iterdir()) == []
