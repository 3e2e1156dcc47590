"""Cubes, Parquet, sparse rows and stores as the estimators' input."""

import gc
import tracemalloc
import weakref

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xarray
from factories import compute_squared_distances, make_blobs, read_labels
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import urbanchunks
from urbanchunks import GaussianMixture, KMeans, UserError
from urbanchunks.engine.data.xarray_adapter import adapt_xarray

X, GROUPS = make_blobs([40] * 3, 6)
CUBE = xarray.DataArray(
    X.T.reshape(6, 10, 12),
    {"time": pd.date_range("2020", periods=6), "lat": np.arange(10.0), "lon": np.arange(12.0)},
)


@pytest.mark.parametrize(
    "convert",
    [
        lambda cube: cube,
        lambda cube: cube.transpose("lat", "time", "lon").chunk(time=1, lat=4),
        lambda cube: cube.to_dataset(name="t").assign(bounds=(("time", "end"), np.ones((6, 2)))),
        lambda cube: xarray.Dataset({"a": cube, "b": cube[0].drop_vars("time")}),
        lambda cube: cube.expand_dims(band=[1]),
    ],
)
def test_each_cell_of_cube_is_sample(convert):
    model = KMeans(3).fit(convert(CUBE))
    assert model.labels_.dims == ("lat", "lon")
    assert_array_equal(model.labels_.lon, CUBE.lon)
    assert adjusted_rand_score(model.labels_.values.ravel(), GROUPS) == 1
    own = model.cluster_centers_[int(model.labels_[0, 0])]
    assert_allclose(own[:6], X[:40].mean(axis=0))


def test_each_cell_of_raster_in_degrees_is_sample():
    model = KMeans(3).fit(CUBE[0])
    assert model.labels_.dims == ("lat", "lon")
    assert model.n_features_in_ == 1


READINGS = xarray.DataArray(X.T, {"time": CUBE.time, "station": np.arange(120) + 100})


@pytest.mark.parametrize(
    "data",
    [
        READINGS,
        READINGS.T.chunk(time=2),
        READINGS.to_dataset(name="a").assign(bounds=(("time", "end"), np.ones((6, 2)))),
        xarray.Dataset({"a": READINGS, "b": READINGS.T, "c": READINGS[0].drop_vars("time")}),
    ],
)
def test_feature_dim_makes_other_dimension_index_samples(data):
    model = KMeans(3, feature_dim="time").fit(data)
    labels = model.predict(data)
    assert_array_equal(labels.station, READINGS.station)
    assert adjusted_rand_score(labels.values, GROUPS) == 1
    assert_allclose(model.cluster_centers_[int(labels[0]), :6], X[:40].mean(axis=0))


def test_feature_dim_overrides_grid():
    assert KMeans(2, feature_dim="lat").fit_predict(CUBE).dims == ("time", "lon")


@pytest.mark.parametrize(
    "data",
    [
        READINGS,
        READINGS.T,
        READINGS.to_dataset(name="a"),
        xarray.Dataset({"a": READINGS, "b": READINGS}),
    ],
)
def test_ambiguous_dimensions_require_feature_dim(data):
    with pytest.raises(UserError, match=r"(?=.*'time')(?=.*'station').*feature_dim"):
        KMeans(3).fit(data)
    with pytest.raises(UserError, match=r"feature_dim .*'hour'"):
        KMeans(3, feature_dim="hour").fit(data)


def test_sample_dimension_identifies_features():
    assert KMeans(3).fit_predict(READINGS.rename(station="sample")).dims == ("sample",)


def test_empty_chunks_are_accepted():
    x = da.from_array(X, ((0, 20, 0, 100), (6,)))
    assert KMeans(3).fit_transform(x).chunks == ((20, 100), (3,))
    model = urbanchunks.cluster(x, k=3).model
    for data in (x, x.map_blocks(np.copy, chunks=((np.nan,) * 4, (6,)))):  # known and unknown sizes
        for labels in (KMeans(3).fit_predict(data), model.predict(data)):
            assert adjusted_rand_score(labels.compute(), GROUPS) == 1


def test_estimator_reads_arrow_table_with_nulls():
    table = pa.table({"a": X[:, 0], "b": X[:, 1], "c": [None, *[True] * 119]})
    model = KMeans(3).fit(table)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    expected = compute_squared_distances(X[1:, :2], model.cluster_centers_[:, :2]).argmin(axis=1)
    assert_array_equal(model.predict(table), [-1, *expected])


def test_estimator_keeps_float32_of_arrow_table_and_rejects_dates():
    table = pa.table({"a": X[:, 0].astype("f4")})
    assert KMeans(3).fit(table).cluster_centers_.dtype == np.float32
    with pytest.raises(UserError, match=r"'day'.*date32"):
        KMeans(3).fit(table.append_column("day", pa.array(np.arange(120).astype("M8[D]"))))


def test_estimator_reads_parquet_column_subset():
    frame = pd.DataFrame(X, columns=list("abcdef")).astype({"a": "Float64"})
    frame.loc[0, "a"] = pd.NA
    dd.from_pandas(frame, npartitions=6).to_parquet("parts")
    model = KMeans(3).fit(dd.read_parquet("parts")[["a", "b"]])
    expected = compute_squared_distances(X[1:, :2], model.cluster_centers_).argmin(axis=1)
    assert_array_equal(model.labels_, [-1, *expected])


def test_sparse_rows_are_never_dense_all_at_once():
    groups = np.arange(40_000) % 2
    x = scipy.sparse.csr_array(
        (np.ones(len(groups), "f4"), (np.arange(len(groups)), groups)), (40_000, 5000)
    )
    model = KMeans(2).fit(x[:10])
    tracemalloc.start()
    labels = model.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert adjusted_rand_score(labels, groups) == 1
    assert peak < 40_000 * 5000 * 4 / 2


@pytest.mark.parametrize(("estimator", "method"), [(KMeans, "kmeans"), (GaussianMixture, "gmm")])
def test_scaled_store_fit_matches_command(town_store, estimator, method):
    dataset = urbanchunks.open_store(town_store, scaled=True)
    result = urbanchunks.cluster(town_store, k=3, method=method)
    model = estimator(3, random_state=0).fit(dataset)
    assert_array_equal(model.labels_, read_labels("clusters"))
    assert_array_equal(model.predict(dataset), model.labels_)
    assert_allclose(model.cluster_centers_, result.model.centres * dataset.attrs["scale"])
    assert model.score(dataset) == pytest.approx(model.score(dataset.features * 1), rel=1e-3)


def test_estimator_reads_store_only_for_unmodified_features(town_store):
    features = urbanchunks.open_store(town_store, scaled=True).features
    assert adapt_xarray(features, None, 2).padded_chunk_shape
    edited = features.copy()
    edited[0, 0, 0] = 5
    renamed = features.drop_vars(["x", "y"]).rename(feature="depth", y="feature", x="place")
    for other in (edited, renamed, features[:, 1:], features + 1):
        assert not adapt_xarray(other, None, 2).padded_chunk_shape
    reference = weakref.ref(features.encoding["urbanchunks_store"])
    del features, edited, renamed, other
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_sketch_labels_keep_sample_order():
    rng = np.random.default_rng(0)
    x = make_blobs([10_001] * 7, 6, dtype="f4")[0] @ rng.standard_normal((6, 300), "f4")
    x[5] = np.nan
    model = KMeans(20, algorithm="exact", max_iter=30, random_state=0).fit(x)
    assert model.labels_[5] == -1
    assert (model.labels_ != model.predict(x)).mean() < 1e-4
