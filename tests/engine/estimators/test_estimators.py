"""The estimators among scikit-learn, dask-ml, pandas, zarr and xarray."""

import pickle
import subprocess
import sys

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.cluster
import xarray
import zarr
from dask_ml.preprocessing import StandardScaler
from dask_ml.wrappers import Incremental, ParallelPostFit
from factories import compute_squared_distances, make_blobs, make_heights, read_labels, write_tif
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import urbanchunks
from urbanchunks import (
    FuzzyCMeans,
    GaussianMixture,
    KMeans,
    MiniBatchFuzzyCMeans,
    MiniBatchKMeans,
    UserError,
)
from urbanchunks.engine.estimators import output_layout
from urbanchunks.messages import Option

X, GROUPS = make_blobs([300] * 3, 4)
EXCEPTIONS = dict.fromkeys(
    (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")),
    "Seeding is random, so weights and repeats start apart, as in scikit-learn's KMeans.",
)
SOFT = dict.fromkeys(
    (f"check_estimator_sparse_{kind}" for kind in ("array", "matrix")),
    "The check takes whatever has predict_proba for a classifier.",
)


@pytest.mark.slow
@parametrize_with_checks(
    [KMeans(3), MiniBatchKMeans(3), FuzzyCMeans(3), MiniBatchFuzzyCMeans(3), GaussianMixture(3)],
    expected_failed_checks=lambda model: (
        EXCEPTIONS | (SOFT if hasattr(model, "predict_proba") else {})
    ),
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def as_zarr(**layout):
    return lambda x: zarr.create_array("x.zarr", data=x, **layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "lazy"),
    [
        (np.asfortranarray, False),
        (lambda x: x.astype(">f8"), False),
        (lambda x: np.repeat(x, 2, axis=1)[:, ::2], False),
        (lambda x: x.tolist(), False),
        (scipy.sparse.coo_array, False),
        (lambda x: da.from_array(x, (200, 4)).map_blocks(scipy.sparse.csr_matrix), True),
        (lambda x: pd.DataFrame(x, columns=list("abcd")), False),
        (lambda x: xarray.DataArray(x.T, dims=("feature", "sample")), False),
        (lambda x: da.from_array(x, (200, 3)), True),
        (lambda x: dd.from_pandas(pd.DataFrame(x, columns=list("abcd")), npartitions=3), True),
        (as_zarr(chunks=(200, 2)), True),
        (as_zarr(chunks=(200, 4), compressors=None), True),
        (as_zarr(chunks=(1000, 4), compressors=None, zarr_format=2, order="F"), True),
    ],
)
def test_estimator_output_is_independent_of_input_type(convert, lazy):
    expected = FuzzyCMeans(3, random_state=0).fit(X)
    data = convert(X)
    model = FuzzyCMeans(3, random_state=0).fit(data)
    answers = model.labels_, model.predict(data), model.transform(data), model.predict_proba(data)
    assert [dask.is_dask_collection(answer) for answer in answers] == [lazy] * 4
    references = (
        expected.labels_,
        expected.labels_,
        expected.transform(X),
        expected.predict_proba(X),
    )
    for answer, reference in zip(answers, references, strict=True):
        assert_allclose(np.asarray(answer), reference, atol=1e-6)
    assert model.score(data) == pytest.approx(-expected.objective_)


def test_masked_values_are_missing():
    labels = KMeans(3).fit(np.ma.masked_equal(np.vstack([X, [[-9999] * 4]]), -9999)).labels_
    assert labels[-1] == -1
    assert adjusted_rand_score(labels[:-1], GROUPS) == 1


@pytest.mark.slow
@pytest.mark.parametrize("opener", ["ours", "xarray", "unchunked", "loaded"])
def test_xarray_comes_back_with_its_coordinates_and_crs(town_store, opener):
    dataset = urbanchunks.open_store(town_store)
    if opener != "ours":
        dataset = xarray.open_zarr(
            town_store, decode_coords="all", chunks={} if opener == "xarray" else None
        )
    features = dataset.features.load() if opener == "loaded" else dataset.features
    model = KMeans(4, random_state=0).fit(features)
    assert model.labels_.dims == ("y", "x")
    assert (model.labels_.chunks is None) == (opener in ("loaded", "unchunked"))
    assert model.labels_.rio.crs == "EPSG:27700"
    assert model.labels_.rio.transform() == dataset.rio.transform()
    rows = pd.DataFrame(features.values.reshape(len(features), -1).T, None, features.feature.values)
    assert_array_equal(model.labels_.values.ravel(), model.predict(rows))
    assert model.inertia_ == pytest.approx(-model.score(rows), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("min_blocks", [1, 2, 4, 24])
def test_estimator_output_keeps_sample_order_across_chunks(monkeypatch, min_blocks):
    monkeypatch.setattr(output_layout, "_MIN_BLOCK_COUNT", min_blocks)
    surface = make_heights(601, 1601)
    surface[:350, 380:850] = np.nan  # a whole chunk, and parts of its neighbours
    store = urbanchunks.ingest(write_tif("tile.tif", surface), features="elevation")
    dataset = urbanchunks.open_store(store)
    model = FuzzyCMeans(3, m=2, random_state=0).fit(dataset)
    rows = surface.reshape(-1, 1).astype(float)
    valid = np.isfinite(surface).ravel()
    distances = compute_squared_distances(rows, model.cluster_centers_)
    assert_allclose(model.transform(dataset).values.reshape(3, -1).T ** 2, distances, 1e-4, 1e-4)
    labels = model.predict(dataset).values.ravel()
    assert_allclose(distances[valid, labels[valid]], distances[valid].min(axis=1), atol=1e-4)
    assert (labels[~valid] == -1).all()


def test_changed_store_array_is_not_read_from_store(town_store):
    features = urbanchunks.open_store(town_store).features
    features.data = features.data + 100
    assert KMeans(2).fit(features).cluster_centers_.min() >= 100


def test_estimator_matches_workflow(town_tif):
    store = urbanchunks.ingest(town_tif, features="neighbourhood:50", step=2)
    urbanchunks.cluster(store, k=4, seed=3)
    labels = KMeans(4, random_state=3).fit(urbanchunks.open_store(store)).labels_
    assert_array_equal(labels, read_labels("clusters"))


def test_each_pass_computes_each_chunk_once():
    reads = []
    x = da.from_array(X, (100, 4)).map_blocks(lambda b: reads.append(1) or b, meta=X[:0])
    model = KMeans(3, init=X[:3], algorithm="exact", max_iter=2, tol=0, random_state=0)
    model.fit(x)
    short = len(reads)
    reads.clear()
    model.set_params(max_iter=3).fit(x)
    assert model.n_iter_ == 3
    assert len(reads) - short == 9


@pytest.mark.parametrize(
    ("max_count", "weights", "passes"), [(900, None, 0), (899, None, 1), (900, 2, 0)]
)
def test_lazy_labels_come_from_fit_unless_there_are_many(monkeypatch, max_count, weights, passes):
    monkeypatch.setattr("urbanchunks.engine.estimators.outputs._MAX_CACHED_LABELS", max_count)
    reads = []
    x = da.from_array(X, (100, 4)).map_blocks(lambda b: reads.append(1) or b, meta=X[:0])
    model = KMeans(200, random_state=0).fit(x, sample_weight=weights)
    reads.clear()
    distances = compute_squared_distances(X, model.cluster_centers_)
    assert model.labels_.chunks == x.chunks[:1]
    assert model.labels_.dtype == np.int32
    assert_array_equal(model.labels_.compute(), distances.argmin(axis=1))
    assert len(reads) == 9 * passes
    assert model.inertia_ == pytest.approx(distances.min(axis=1).sum() * (weights or 1))


def test_with_dask_ml():
    order = np.random.default_rng(0).permutation(len(X))
    x = da.from_array(X[order], (150, 4))
    groups = GROUPS[order]
    fitted = (
        make_pipeline(StandardScaler(), KMeans(3)).fit(x),
        ParallelPostFit(FuzzyCMeans(3)).fit(X),
        Incremental(MiniBatchFuzzyCMeans(3)).fit(x),
        Incremental(MiniBatchKMeans(3)).fit(x),
    )
    for model in fitted:
        assert adjusted_rand_score(model.predict(x).compute(), groups) == 1
    assert_allclose(fitted[1].predict_proba(x).sum(axis=1), 1)


def test_partial_fit_is_running_mean():
    model = MiniBatchFuzzyCMeans(1, m=2)
    for batch in np.array_split(X, 7):
        model.partial_fit(batch)
    assert_allclose(model.cluster_centers_[0], X.mean(axis=0))


def test_minibatch_kmeans_partial_fit_matches_scikit_learn():
    rng = np.random.default_rng(0)
    x, weights = rng.random((600, 3)), rng.random(600)
    seeds = x[:4]
    # A first batch of the initial centres leaves each in place, with a weight of 1.
    model, reference = (
        estimator(4, init=seeds, n_init=1, reassignment_ratio=0).partial_fit(seeds)
        for estimator in (MiniBatchKMeans, sklearn.cluster.MiniBatchKMeans)
    )
    for rows in np.array_split(np.arange(600), 7):
        model.partial_fit(x[rows], sample_weight=weights[rows])
        reference.partial_fit(x[rows], sample_weight=weights[rows])
    assert_allclose(model.cluster_centers_, reference.cluster_centers_)
    assert_array_equal(model.labels_, reference.labels_)
    assert model.inertia_ == pytest.approx(reference.inertia_)


def test_minibatch_kmeans_fit_finds_clusters_in_sorted_chunks():
    model = MiniBatchKMeans(3, batch_size=64, random_state=0).fit(da.from_array(X, (300, 4)))
    assert adjusted_rand_score(model.labels_.compute(), GROUPS) == 1
    reference = sklearn.cluster.KMeans(3, random_state=0).fit(X)
    assert model.inertia_ == pytest.approx(reference.inertia_, rel=2e-3)


def test_partial_fit_accumulates_updates_below_float32_resolution():
    model = MiniBatchKMeans(1).partial_fit(np.full((1000, 1), 1e6, "f4"))
    for _ in range(100):
        model.partial_fit(np.full((10, 1), 1e6 + 1, "f4"))
    assert model.cluster_centers_.dtype == np.float32
    assert model.cluster_centers_[0, 0] == pytest.approx(1e6 + 0.5, abs=0.07)


@pytest.mark.parametrize("fit_dtype", ["f4", "f8", "u1"])
def test_dtypes_match_scikit_learn(fit_dtype):
    x = (X - X.min()).astype(fit_dtype)
    model, reference = KMeans(3).fit(da.from_array(x, (300, 4))), sklearn.cluster.KMeans(3).fit(x)
    assert model.cluster_centers_.dtype == reference.cluster_centers_.dtype
    for other in (x.astype("f4"), x.astype("f8")):
        distances = model.transform(da.from_array(other, (300, 4)))
        assert distances.dtype == distances.compute().dtype == reference.transform(other).dtype


def test_predict_uses_centres_that_user_edited():
    model = KMeans(3).fit(X.astype("f4"))
    model.cluster_centers_[:] = model.cluster_centers_[::-1].copy()
    assert_array_equal(model.predict(X), 2 - model.labels_)


@pytest.mark.parametrize(
    "options",
    [
        {"init": "k-means||", "oversampling_factor": 10, "init_max_iter": 2, "algorithm": "full"},
        {"init": "random", "n_init": 10, "algorithm": "elkan", "verbose": 0, "copy_x": False},
        {"init": lambda x, k, state: X[::300], "random_state": np.random.RandomState(0)},
    ],
)
def test_code_for_other_kmeans_classes_runs(options):
    assert adjusted_rand_score(KMeans(n_clusters=3, **options).fit_predict(X), GROUPS) == 1


def test_errors_name_estimator_parameters(monkeypatch):
    def fail(*arguments, **keywords):
        raise UserError(t"Lower {Option('k')}, or use {Option('seed', 1)} and {Option('tol')}.")

    monkeypatch.setattr("urbanchunks.engine.estimators.base.fit_model", fail)
    with pytest.raises(UserError, match="Lower `n_clusters`, or use random_state=1 and `tol`"):
        KMeans(2).fit(np.eye(3))


def test_clone_and_pickle(town_store):
    model = clone(FuzzyCMeans(3, m=1.5, random_state=0)).fit(urbanchunks.open_store(town_store))
    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(copy.labels_, model.labels_)
    assert copy.m_ == 1.5


@pytest.mark.slow
def test_fitting_is_silent_and_changes_no_setting(town_tif):
    script = f"""
import copy, os, dask, numpy, psutil, threadpoolctl
import sklearn.base, dask.array, scipy.linalg, urbanchunks
def state():
    pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    return copy.deepcopy(dask.config.config), pools, numpy.geterr(), os.environ.get("GDAL_CACHEMAX")
before = state()
urbanchunks.FuzzyCMeans(3).fit(numpy.random.default_rng(0).random((60000, 100)))
urbanchunks.cluster(urbanchunks.ingest({str(town_tif)!r}))
assert state() == before
assert not psutil.Process().net_connections() and not psutil.Process().children()
"""
    completed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert completed.returncode == 0
    assert completed.stdout == ""
    assert completed.stderr == ""


def test_masks_on_dask_arrays_are_missing():
    x = da.ma.masked_equal(da.from_array(np.vstack([X, [[-9999] * 4]]), (200, 4)), -9999)
    assert KMeans(3).fit(x).labels_[-1].compute() == -1


def test_xarray_features_are_checked_by_name_and_answers_export_as_rasters(town_store):
    dataset = urbanchunks.open_store(town_store, scaled=True)
    model = FuzzyCMeans(5, random_state=0).fit(dataset)
    with pytest.raises(ValueError, match="same order"):
        model.predict(dataset.features.isel(feature=slice(None, None, -1)))
    assert model.labels_.rio.nodata == -1
    model.predict_proba(dataset).rio.to_raster("memberships.tif")
    assert KMeans(3).fit(dataset.elevation).labels_.dims == ("y", "x")
    command = urbanchunks.cluster(town_store, method="fcm")
    assert model.objective_ == pytest.approx(command.objective, rel=1e-3)
