"""No result comes from a chunk that is damaged, or that belongs to another run."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from factories import write_tif
from processes import read_chunk_checksums

import urbanchunks
from urbanchunks import UserError
from urbanchunks.api.checkpoint import CheckpointWriter
from urbanchunks.engine.storage.store import Store


def flip_a_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("array", "use"),
    [
        ("features/0.1.0", lambda: urbanchunks.cluster(output="b")),
        ("features/0.1.0", lambda: urbanchunks.cluster(output="b", algorithm="exact")),
        ("features/0.1.0", lambda: urbanchunks.predict("clusters", "urban.zarr", "b")),
        ("features/0.1.0", lambda: urbanchunks.open_store().features.values),
        ("features/0.1.0", lambda: urbanchunks.KMeans(2).fit(urbanchunks.open_store(scaled=True))),
        ("elevation/1.0", lambda: urbanchunks.ingest("urban.zarr", "b", features="elevation")),
    ],
)
def test_checksum_detects_flipped_bit(town_store, array, use):
    urbanchunks.cluster(shutil.copytree(town_store, "urban.zarr"), k=2)
    flip_a_bit(f"urban.zarr/{array}")
    with pytest.raises(UserError, match=f"{array} fails its checksum"):
        use()
    assert not Path("b").exists()


def test_checksum_detects_corruption_after_verification(town_store):
    features = urbanchunks.open_store(shutil.copytree(town_store, "urban.zarr")).features
    features.sum().compute()
    flip_a_bit("urban.zarr/features/0.0.0")
    with pytest.raises(UserError, match="checksum"):
        features.sum().compute()


@pytest.mark.parametrize("name", ["labels.tif", "result.zarr/labels/0.0", "clusters.csv"])
def test_verify_covers_every_file_of_result(town_store, name):
    urbanchunks.cluster(town_store, k=2)
    path = Path("clusters", name)
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(UserError, match=f"{name} fails its checksum"):
        urbanchunks.info("clusters", verify=True)


@pytest.mark.parametrize("kind", ["store", "npy"])
def test_samples_replaced_during_fit_are_error(kind, monkeypatch):
    first, second = np.random.default_rng(0).random((2, 500, 3))

    def save(x):
        return (
            urbanchunks.ingest(x, force=True) if kind == "store" else np.save("x.npy", x) or "x.npy"
        )

    monkeypatch.setattr(CheckpointWriter, "add_record", lambda *_: save(second))
    with pytest.raises(UserError, match="replaced after it was opened|changed during the run"):
        urbanchunks.cluster(save(first), algorithm="exact", max_iter=2)
    assert not Path("clusters").exists()


def test_stale_result_never_returns_newer_labels():
    x = np.random.default_rng(0).random((50, 2))
    old = urbanchunks.cluster(x, k=2)
    lazy = old.labels
    urbanchunks.cluster(x, k=3, force=True)
    with pytest.raises(UserError, match="another run"):
        old.labels  # noqa: B018
    with pytest.raises(UserError, match="replaced after it was opened"):
        lazy.compute()


@pytest.mark.parametrize("failure_mode", ["zeroed", "deleted"])
def test_resumed_ingest_rewrites_corrupt_files(town, failure_mode, monkeypatch):
    write_tif("a.tif", town[0][:600, :100])
    expected = read_chunk_checksums(urbanchunks.ingest("a.tif", "clean.zarr").location)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "write", interrupt)
        urbanchunks.ingest("a.tif")
    chunks = list(Path("urban.zarr.urbanchunks-partial").rglob("*0.0"))
    assert any(".work" in path.parts for path in chunks)
    for path in chunks:
        path.write_bytes(bytes(path.stat().st_size)) if failure_mode == "zeroed" else path.unlink()
    assert "Resumed" in " ".join(urbanchunks.ingest("a.tif").summary["notes"])
    assert read_chunk_checksums("urban.zarr") == expected


@pytest.mark.parametrize("features", [1, 2])
@pytest.mark.parametrize(("odd", "message"), [("mark", "too large"), ("tiny", "too little")])
def test_ingest_rejects_values_whose_squares_overflow(features, odd, message):
    x = np.random.default_rng(0).random((60_000, features), np.float32)
    if odd == "mark":
        x[31_234] = -3.4e38
    np.save("x.npy", x * np.float32(1e-24 if odd == "tiny" else 1))
    with pytest.raises(UserError, match=message):
        urbanchunks.cluster("x.npy")
    mended = urbanchunks.ingest("x.npy", scale="standard", nodata=-3.4e38)
    assert min(c["size"] for c in urbanchunks.cluster(mended).clusters) > 5000


def test_ingest_rejects_store_with_its_sources_but_accepts_new_inputs():
    for name in "ab":
        np.save(f"{name}.npy", np.eye(3))
    urbanchunks.ingest("a.npy", "all.zarr")
    with pytest.raises(UserError, match="count twice"):
        urbanchunks.ingest(["a.npy", "all.zarr"], "all.zarr", force=True)
    grown = urbanchunks.ingest(["all.zarr", "b.npy"], "all.zarr", force=True)
    assert grown.summary["n_samples"] == 6
