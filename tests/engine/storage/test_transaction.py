"""What --force replaces, what it keeps, and the state after a failure."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from factories import read_labels, write_file
from in_process import run_cli
from numpy.testing import assert_array_equal
from processes import (
    requires_posix,
)

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.storage.export_transaction import ExportTransaction
from urbanchunks.engine.storage.output_kinds import STORE
from urbanchunks.engine.storage.output_transaction import OutputTransaction

FORMAT_1 = Path(__file__).parents[2] / "format-1"


def test_force_replaces_only_our_files_and_only_on_success(town_store):
    urbanchunks.cluster(town_store, method="fcm", memberships=True)
    for name in ("my project.qgz", "zones.csv", "labels.tif.ovr"):
        write_file(f"clusters/{name}", "mine")
    before = read_labels("clusters")
    with pytest.raises(UserError, match="force=True"):
        urbanchunks.cluster(town_store)
    with pytest.raises(UserError, match="features"):
        urbanchunks.cluster(town_store, init=np.zeros((2, 9)), force=True)
    assert_array_equal(read_labels("clusters"), before)
    assert urbanchunks.cluster(town_store, k=3, force=True).k == 3
    assert Path("clusters/my project.qgz").read_text() == "mine"
    assert Path("clusters/zones.csv").read_text() == "mine"
    assert not Path("clusters/memberships.tif").exists()
    assert not Path("clusters/labels.tif.ovr").exists()
    for inside in (town_store, f"{town_store}/clusters"):
        with pytest.raises(UserError, match="inside the input|never replaced"):
            urbanchunks.cluster(town_store, inside, force=True)


def test_transaction_keeps_directory_created_during_run(town_store, monkeypatch):
    begin = OutputTransaction.begin
    monkeypatch.setattr(
        OutputTransaction,
        "begin",
        lambda *arguments: (write_file("clusters/report.html", "mine"), begin(*arguments))[1],
    )
    with pytest.raises(UserError, match="complete, at"):
        urbanchunks.cluster(town_store)
    assert Path("clusters/report.html").read_text() == "mine"


def test_failed_swap_keeps_both_results(town_store, monkeypatch):
    urbanchunks.cluster(town_store, k=2)
    rename = Path.rename

    def rename_unless_locked(path, target):  # simulates the file locks of Windows
        if path.name == "clusters":
            raise PermissionError(13, "Access is denied")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_unless_locked)
    with pytest.raises(UserError, match="complete, at") as error:
        urbanchunks.cluster(town_store, k=3, force=True)
    assert urbanchunks.info("clusters")["k"] == 2
    assert urbanchunks.info(str(error.value).partition("complete, at ")[2][:-1])["k"] == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("name", ["model.json", "clusters.csv", "labels.tif"])
def test_transaction_keeps_old_result_on_full_disk(town_store, name, monkeypatch):
    from urbanchunks.engine.runtime.executor import Executor

    urbanchunks.cluster(town_store, k=2)
    stage = Executor.start_stage

    def raise_disk_full(executor, title):
        stage(executor, title)
        if title.startswith("Write"):
            Path("clusters.urbanchunks-partial", name).symlink_to("/dev/full")

    monkeypatch.setattr(Executor, "start_stage", raise_disk_full)
    with pytest.raises(UserError, match="disk"):
        urbanchunks.cluster(town_store, k=3, force=True)
    assert urbanchunks.info("clusters", verify=True)["k"] == 2
    assert [path.name for path in Path().iterdir()] == ["clusters"]


def list_relative_paths(directory):
    return {
        path.relative_to(directory).as_posix()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("version", [1, 2])
def test_transaction_keeps_edited_and_nested_files_with_note(version):
    store = FORMAT_1 / "synthetic.zarr"
    if version == 1:
        shutil.copytree(FORMAT_1 / "clusters", "clusters")
        for path in Path("clusters").rglob("*"):
            os.utime(path, (1e9, 1e9))
    else:
        urbanchunks.cluster(store, method="fcm", memberships=True)
    added = ["result.zarr/notes.txt", "result.zarr/memberships/a.txt", "plots/deep/a.png"]
    for name in (*added, "labels.qml"):
        write_file(f"clusters/{name}", f"my {name}")
    said = run_cli("cluster", store, "-k", 2, "--force").stderr
    fresh = list_relative_paths(urbanchunks.cluster(store, "fresh", k=2).location)
    (legend,) = list_relative_paths("clusters") - fresh - set(added)
    assert Path("clusters", legend).read_text() == "my labels.qml"
    assert Path("clusters/labels.qml").read_text() == Path("fresh/labels.qml").read_text()
    assert all(Path("clusters", name).read_text() == f"my {name}" for name in added)
    assert re.search(r"Kept .*labels\.qml.*result\.zarr/notes\.txt", said)
    assert "labels.qml" in urbanchunks.info("clusters", verify=True)["notes"][-1]
    urbanchunks.cluster(store, k=3, force=True)
    assert list_relative_paths("clusters") == {*fresh, *added, legend}


def test_store_keeps_files_among_its_chunks_and_edited_chunk():
    np.save("x.npy", np.eye(5))
    urbanchunks.ingest("x.npy")
    write_file("urban.zarr/features/readme.txt", "mine")
    os.utime(write_file("urban.zarr/features/0.0", "edited"), (4e9, 4e9))
    urbanchunks.info(urbanchunks.ingest("x.npy", force=True), verify=True)
    assert Path("urban.zarr/features/readme.txt").read_text() == "mine"
    assert [path.read_text() for path in Path().glob("urban.zarr/features/*-0.0")] == ["edited"]


@requires_posix
def test_transaction_syncs_new_output_before_removing_old(monkeypatch):
    np.save("x.npy", np.eye(5))
    urbanchunks.ingest("x.npy")
    flushed = set()
    fsync = os.fsync

    def record_fsync(descriptor):
        fsync(descriptor)
        if len(list(Path().glob("*/features/0.0"))) == 2:  # the old chunk is still there
            flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_fsync)
    urbanchunks.ingest("x.npy", force=True)
    needed = [Path(), Path("urban.zarr"), *Path("urban.zarr").rglob("*")]
    assert flushed >= {path.stat().st_ino for path in needed}

    def fail(_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    np.save("x.npy", np.eye(7))
    with pytest.raises(UserError, match="is as it was"):
        urbanchunks.ingest("x.npy", force=True)
    assert urbanchunks.info(verify=True)["n_samples"] == 5


@pytest.mark.parametrize("is_new_output_renamed", [False, True])
def test_output_resolves_interrupted_swap(is_new_output_renamed):
    np.save("x.npy", np.eye(5))
    urbanchunks.ingest("x.npy")
    write_file("urban.zarr/notes.txt", "user's notes")
    Path("urban.zarr").rename("urban.zarr.urbanchunks-replaced")
    if is_new_output_renamed:
        np.save("x.npy", np.eye(7))
        Path(urbanchunks.ingest("x.npy", "new.zarr")).rename("urban.zarr")

    with pytest.raises(UserError, match="force=True"):
        urbanchunks.ingest("x.npy")

    assert urbanchunks.info(verify=True)["n_samples"] == (7 if is_new_output_renamed else 5)
    assert Path("urban.zarr/notes.txt").read_text() == "user's notes"
    assert sorted(path.name for path in Path().iterdir()) == ["urban.zarr", "x.npy"]


def test_export_transaction_undoes_interrupted_commit():
    write_file("a.shp", "new")
    write_file("a.prj", "new")
    write_file(".a-shp.urbanchunks-partial/old/a.shp", "old")
    write_file(".a-shp.urbanchunks-partial/added.json", '["a.prj"]')

    with ExportTransaction(
        str(Path.cwd()), ["a.shp"], force=True, inputs=[]
    ).open_staging_directory():
        assert Path("a.shp").read_text() == "old"
        assert not Path("a.prj").exists()


@pytest.mark.parametrize(
    "create_transaction",
    [
        lambda: OutputTransaction("a", STORE, force=False),
        lambda: ExportTransaction(str(Path.cwd()), ["a.csv"], force=False, inputs=[]),
    ],
    ids=["directory", "files"],
)
def test_transaction_excludes_other_runs_and_deletes_its_lock_file(create_transaction):
    for _ in range(2):
        with (
            pytest.raises(UserError, match="Another run is writing"),
            create_transaction(),
            create_transaction(),
        ):
            pass
        assert not list(Path().iterdir())
