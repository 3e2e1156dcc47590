"""The sketch: its projection, its bounded passes, and the fits that go through it."""

import shutil
from dataclasses import replace
from pathlib import Path

import dask.array as da
import distributed
import numpy as np
import pytest
import sklearn.cluster
import xarray
from factories import compute_memberships, compute_squared_distances, write_tif
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import urbanchunks
from urbanchunks.engine.clustering import sampler
from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.fit import fit_with_sampler
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.sketch import bounds, projection, row_sample
from urbanchunks.engine.clustering.sketch.basis import PcaBasis
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Chunk, ReaderSamples
from urbanchunks.engine.data.source_samples import open_samples
from urbanchunks.engine.storage.source import open_source
from urbanchunks.gis.synthetic_town import generate_town


def make_low_rank_samples(rows, d=130, noise=0.3, dtype="f4"):
    """Return synthetic samples with no groups, whose variance decays along 12 directions."""
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.normal(size=(d, 12)))[0].T * 8 * 0.75 ** np.arange(12)[:, None]
    return (rng.normal(size=(rows, 12)) @ directions + rng.normal(5, noise, (rows, d))).astype(
        dtype
    )


def make_chunked_samples(x, step, weights=None, scale=None):
    def read(index):
        rows = slice(index * step, (index + 1) * step)
        return Chunk(index, x[rows], None if weights is None else weights[rows])

    return ReaderSamples(
        n_features=x.shape[1],
        dtype=x.dtype,
        chunk_ids=np.arange(np.ceil(len(x) / step), dtype=int),
        scale=scale,
        read_chunk=read,
        chunk_bytes=x[:step].nbytes,
        is_in_memory=True,
    )


def fit_basis(x, scale=None):
    return PcaBasis.from_sample(
        WeightedSample(x, np.ones(len(x), x.dtype), scale), 16, np.random.default_rng(0)
    )


def fit_samples(samples, method="kmeans", scratch=None, **options):
    options = FitOptions(**{"k": 6} | options)
    chunk_sampler = sampler.Sampler(samples, options.k, 0, scratch)
    return fit_with_sampler(METHODS[method], chunk_sampler, options), chunk_sampler


@pytest.fixture(scope="module")
def x():
    return make_low_rank_samples(36_000)


@pytest.fixture(scope="module")
def store(x, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wide")
    np.save(directory / "x.npy", x)
    return urbanchunks.ingest(directory / "x.npy", directory / "x.zarr", dashboard="off").location


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("noise", [1, 1e-3])
def test_projection_matches_reference(order, noise):
    x = make_low_rank_samples(333, noise=noise)
    scale = np.linspace(0.5, 2, 130)
    basis = fit_basis(x, scale)
    x[7, 100] = np.inf
    projected = basis.project_rows(np.array(x, order=order), x.dtype)
    assert np.isnan(projected[7]).all()
    centred = (np.delete(x, 7, 0) - basis.mean) * scale
    along = centred @ basis.components.T
    residuals = np.linalg.norm(centred - along @ basis.components, axis=1)
    assert_allclose(np.delete(projected, 7, 0)[:, :-1], along, atol=1e-4)
    assert_allclose(np.delete(projected, 7, 0)[:, -1], residuals, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 10**6])
@given(
    st.sampled_from([1, 2, 7, 70]),
    st.sampled_from([0, 0.3, 5]),
    st.sampled_from([50, 333, 900]),
    st.sampled_from("CF"),
    st.booleans(),
)
def test_bounded_passes_match_exact_statistics(monkeypatch, kept, k, noise, step, order, weighted):
    monkeypatch.setattr(bounds, "_MAX_CACHED_LABELS", kept)
    rng = np.random.default_rng(k)
    x = make_low_rank_samples(900, noise=noise, dtype="f8")
    weights = rng.integers(0, 3, 900) if weighted else np.ones(900)
    scale = rng.uniform(1, 2, 130)
    basis = fit_basis(x, scale)
    centres = x[:k] + 0.01
    valid = rng.random(900) > 0.1
    x[~valid, 3] = np.nan
    samples = make_chunked_samples(
        np.array(x, order=order), step, weights if weighted else None, scale
    )
    passes = bounds.BoundedAssigner(
        samples, projection.build_sketch_in_memory(samples, basis, len(x))
    )
    for _ in range(3):
        distances = compute_squared_distances(x[valid] * scale, centres * scale)
        fuzzy_weights = np.eye(k)[distances.argmin(axis=1)] * weights[valid, None]
        offsets = (fuzzy_weights.T @ x[valid] - fuzzy_weights.sum(0)[:, None] * centres) * scale
        sums = passes.compute_statistics(centres)
        assert_array_equal(sums.weight_sums, fuzzy_weights.sum(0))
        assert_allclose(sums.offset_sums, offsets, atol=1e-8)
        assert sums.objective == pytest.approx((fuzzy_weights * distances).sum(), rel=1e-10)
        centres = centres + offsets / scale / np.maximum(sums.weight_sums, 1)[:, None]
    labels = np.concatenate(list(passes.compute_labels(centres)[0].values()))[:900]
    assert_array_equal(
        labels[valid], compute_squared_distances(x[valid] * scale, centres * scale).argmin(axis=1)
    )
    assert (labels[~valid] == -1).all()


def test_sketch_keeps_precision_far_from_mean():
    groups = np.arange(2000) % 4
    x = np.random.default_rng(0).normal(0, 0.01, (2000, 130))
    x[:, :2] += np.array([[0, 0], [0, 2], [5e5, 5e6], [5e5, 5e6 + 2]])[groups]
    samples = make_chunked_samples(x := x.astype("f4"), 500)
    passes = bounds.BoundedAssigner(
        samples, projection.build_sketch_in_memory(samples, fit_basis(x), len(x))
    )
    assert_array_equal(
        np.concatenate(list(passes.compute_labels(x[:4].astype(float))[0].values())), groups
    )


@pytest.mark.slow
def test_exact_kmeans_builds_sketch_and_still_follows_scikit_learn(x):
    x, start = x.astype(float), x[:6].astype(float)
    actual, _ = fit_samples(
        make_chunked_samples(x, 4501), algorithm="exact", init=start, max_iter=15, tol=0
    )
    expected = sklearn.cluster.KMeans(6, init=start, n_init=1, max_iter=15, tol=0).fit(x)
    assert_allclose(actual.centres, expected.cluster_centers_, atol=1e-9)
    labels, objective = actual.labeller()
    assert_array_equal(np.concatenate(list(labels.values()))[: len(x)], expected.labels_)
    assert objective == pytest.approx(expected.inertia_)


@pytest.mark.slow
def test_default_fit_reads_wide_store_once(x, store):
    actual, chunk_sampler = fit_samples(open_samples(open_source(store)))
    labels, objective = actual.labeller()
    distances = compute_squared_distances(x.astype(float), actual.centres)
    assert chunk_sampler.pass_count == 0
    assert (np.concatenate(list(labels.values()))[: len(x)] != distances.argmin(1)).sum() <= 1
    assert objective == pytest.approx(distances.min(axis=1).sum(), rel=1e-6)
    assert objective < 1.002 * sklearn.cluster.KMeans(6, random_state=0).fit(x).inertia_
    assert urbanchunks.cluster(store, "result", k=6, dashboard="off").passes == 1
    assert urbanchunks.cluster(Path(store).with_suffix(".npy"), "in-place", k=6).passes == 2


@pytest.mark.parametrize("method", ["fcm", "minibatch-fcm"])
def test_fuzzy_centres_from_sketch_are_fixed_point(x, store, method):
    actual, chunk_sampler = fit_samples(open_samples(open_source(store)), method, k=3)
    m = actual.parameters.m
    fuzzy_weights = compute_memberships(x.astype(float), actual.centres, m) ** m
    assert chunk_sampler.pass_count == 0
    assert_allclose(fuzzy_weights.T @ x / fuzzy_weights.sum(0)[:, None], actual.centres, atol=0.05)


@pytest.mark.slow
def test_worker_processes_give_same_centres(store):
    def fit_centres():
        samples = open_samples(open_source(store))
        return [fit_samples(samples, algorithm=a, max_iter=8)[0].centres for a in ("auto", "exact")]

    here = fit_centres()
    pages = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    cluster = distributed.LocalCluster(2, threads_per_worker=1, host="127.0.0.1", **pages)
    with cluster, distributed.Client(cluster):
        assert_array_equal(fit_centres(), here)


def test_sketch_fit_is_independent_of_storage(x, tmp_path, monkeypatch):
    samples = make_chunked_samples(x, 2000)
    in_memory = fit_samples(samples)[0]
    assert in_memory.labeller
    assert_array_equal(fit_samples(samples, scratch=str(tmp_path))[0].centres, in_memory.centres)
    monkeypatch.setattr(sampler, "_MAX_IN_MEMORY_SKETCH_BYTES", 0)
    assert_array_equal(fit_samples(samples)[0].centres, in_memory.centres)


def test_dask_array_is_sketched_too(x):
    lazy = urbanchunks.KMeans(6, random_state=0).fit(da.from_array(x, (7000, -1)))
    assert lazy.inertia_ < 1.002 * urbanchunks.KMeans(6, random_state=0).fit(x).inertia_


def test_stored_sketch_is_reused_only_for_same_samples(store):
    samples = open_samples(open_source(store))
    others = (
        replace(samples, scale=np.arange(1.0, 131)),
        replace(samples, read_chunk=lambda index: samples.read_chunk(index)),
        samples.select_chunks(np.arange(2)),
    )
    assert sampler.Sampler(samples, 5, 0).get_sketch(5, 0)
    assert not any(sampler.Sampler(other, 5, 0).get_sketch(5, 0) for other in others)


def test_noise_gets_no_sketch():
    noise = np.random.default_rng(0).standard_normal((33_000, 130), "f4")
    assert sampler.Sampler(make_chunked_samples(noise, 9000), 5, 0).get_sketch(5, 100) is None


def test_sketch_fit_finds_rare_group_outside_pca_basis(x):
    x = x.copy()
    x[20_000:20_020, -1] += 500
    np.save("x.npy", x)
    source = open_source(urbanchunks.ingest("x.npy", "x.zarr", dashboard="off").location)
    labels = np.concatenate(list(fit_samples(open_samples(source))[0].labeller()[0].values()))
    assert np.flatnonzero(labels == labels[20_000]).tolist() == list(range(20_000, 20_020))


@pytest.mark.parametrize("array", ["features", "sketch", "sketch_basis", "sketch_sample"])
def test_sketch_checksum_detects_flipped_bit(store, array):
    path = max(Path(store, array).glob("[0-9]*"))
    whole = path.read_bytes()
    try:
        path.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
        with pytest.raises(urbanchunks.UserError, match="fails its checksum"):
            fit_samples(open_samples(open_source(store)))[0].labeller()
    finally:
        path.write_bytes(whole)


def test_sketch_is_hidden_from_xarray(store):
    assert list(xarray.open_zarr(store).data_vars) == ["features"]


@pytest.mark.parametrize("array", ["sketch", "sketch_basis"])
def test_missing_sketch_is_rebuilt(store, array):
    expected = urbanchunks.cluster(store, "expected", k=6)
    shutil.copytree(store, "copy.zarr", ignore=shutil.ignore_patterns(array))
    actual = urbanchunks.cluster("copy.zarr", "actual", k=6)
    assert actual.passes == 2
    assert actual.objective == pytest.approx(expected.objective, rel=1e-3)
    assert any("sketch" in note for note in actual.notes)


def test_row_sample_moves_centres_out_of_sketch_basis(x):
    """The two clusters also differ along a direction that the sketch's basis omits."""
    samples = make_chunked_samples(x, 2000)
    basis = fit_basis(x)
    shifted = x.copy()
    direction = np.linalg.svd(basis.components)[2][-1]
    shifted += np.sign((x - basis.mean) @ basis.components[0])[:, None] * direction
    sketch = projection.build_sketch_in_memory(make_chunked_samples(shifted, 2000), basis, len(x))
    labels = fit_samples(samples, k=2)[0].labeller()[0]
    labels = np.concatenate(list(labels.values()))[: len(x)]
    means = np.array([shifted[labels == label].mean(axis=0) for label in (0, 1)], float)
    projected = CentreParameters(basis.reconstruct_centres(basis.project_centres(means)))
    corrected, _ = row_sample.correct_centres(projected, basis, sketch.row_sample)
    assert np.linalg.norm(projected.centres - means, axis=1).min() > 0.8
    assert np.linalg.norm(corrected.centres - means, axis=1).max() < 0.2


@pytest.mark.slow
def test_exact_kmeans_on_narrow_store_follows_scikit_learn(x):
    rows = x.astype("f2")
    samples = open_samples(open_source(urbanchunks.ingest(rows, compression="lz4").location))
    start = rows[:6].astype(float)
    actual, _ = fit_samples(samples, algorithm="exact", init=start, max_iter=5, tol=0)
    expected = sklearn.cluster.KMeans(6, init=start, n_init=1, max_iter=5, tol=0)
    assert actual.labeller
    assert_allclose(actual.centres, expected.fit(rows.astype(float)).cluster_centers_, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("has_cache", [True, False])
def test_sketch_projected_during_ingest_matches_stored_rows(monkeypatch, has_cache):
    monkeypatch.setattr("urbanchunks.engine.limits.CHUNK_BYTES", 4 << 20)
    if not has_cache:  # as after a resumed stage, or on another worker
        monkeypatch.setattr(projection, "read_cached", lambda _, load: load())
    heights = generate_town(203, 2.0)[0]
    heights[:80, :80] = np.nan  # a chunk with no sample, and partial ones
    store = urbanchunks.ingest(write_tif("a.tif", heights), features="neighbourhood:130")
    samples = open_samples(open_source(store.location))
    sketch = projection.open_sketch(samples.stored_sketch, samples)
    assert samples.chunk_ids[0] == 1
    actual = np.concatenate([sketch.load_chunk(i) for i in range(len(sketch.chunk_groups))])
    rows = np.concatenate([samples.read_chunk(i).values for i in samples.chunk_ids.tolist()])
    expected = (rows - sketch.basis.mean) @ sketch.basis.components.T
    assert_allclose(actual[: len(rows), :-1], expected, atol=1e-3)
