"""Damaged stores and results are rejected with an error that names the file."""

import shutil
from pathlib import Path

import pytest
from factories import write_file

import urbanchunks
from urbanchunks import UserError


@pytest.mark.parametrize(
    ("failure_mode", "message"),
    [("missing", "is missing"), ("short", "has 10 bytes"), ("flipped", "checksum")],
)
def test_error_names_corrupt_chunk(town_store, failure_mode, message):
    chunk = Path(shutil.copytree(town_store, "urban.zarr"), "features", "0.1.0")
    data = chunk.read_bytes()
    chunk.unlink()
    if failure_mode != "missing":
        chunk.write_bytes(data[:10] if failure_mode == "short" else data[::-1])
        with pytest.raises(UserError, match=rf"0\.1\.0.*{message}"):
            urbanchunks.info(verify=True)
    if failure_mode != "flipped":
        with pytest.raises(UserError, match=rf"0\.1\.0 {message}"):
            urbanchunks.cluster()


def test_store_without_its_manifest_is_unfinished(town_store):
    Path(shutil.copytree(town_store, "urban.zarr"), "manifest.json").unlink()
    with pytest.raises(UserError, match="unfinished"):
        urbanchunks.cluster()


@pytest.mark.parametrize("name", ["labels.tif", "model.json", "result.zarr/x/0"])
def test_verify_files_rejects_corruption_but_allows_edited_legend(town_store, name):
    from urbanchunks.engine.storage.output_kinds import RESULT

    location = urbanchunks.cluster(town_store, k=2).location
    assert RESULT.verify_files(location) == []
    write_file("clusters/labels.qml", "<qgis/>")
    write_file("clusters/notes.txt", "mine")
    assert RESULT.verify_files(location) == ["labels.qml"]
    write_file(path := Path(location, name), bytes(path.stat().st_size))
    with pytest.raises(UserError, match=f"{name} fails its checksum"):
        RESULT.verify_files(location)
    path.unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        RESULT.verify_files(location)
