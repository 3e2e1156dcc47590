"""The stored keys and fingerprints equal those of released versions, and damage is reported.

The `format-*-options` fixtures supplement `format-1` (release 8c1a80a) and `format-2` (772c050).
Those releases wrote them from synthetic data. Paths were made relative and reports removed.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import xarray
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import urbanchunks
from urbanchunks import Result, UserError
from urbanchunks.engine.storage.keys import GeometryColumn, KeyColumns
from urbanchunks.engine.storage.source import open_source
from urbanchunks.engine.storage.store import Store
from urbanchunks.results.models.registry import load_model

type KeyPath = tuple[str | int, ...]

TESTS = Path(__file__).parents[2]
DOCUMENTS = sorted(path.relative_to(TESTS).as_posix() for path in TESTS.glob("format-*/*/*.json"))
MANIFEST = "format-2/synthetic.zarr/manifest.json"
RUN = "format-2/named/run.json"
NAMED_MODEL = "format-2/named/model.json"
MIXTURE_MODEL = "format-2/mixture/model.json"
COVER_MODEL = "format-2/cover/model.json"
DELETE = object()
CORRUPT_VALUES = [DELETE, None, True, "x", -1, 0, 0.5, 10**30, float("nan"), [], [[]], [1], {}]


def select_version_2(file_name: str) -> list[str]:
    return [name for name in DOCUMENTS if name.startswith("format-2") and name.endswith(file_name)]


def read_json(path: Path):
    return json.loads(path.read_text())


def copy_document(name: str) -> Path:
    """Copy a fixture to the working directory, and return the path of its document."""
    shutil.copytree((TESTS / name).parent, "copy")
    return Path("copy", Path(name).name)


def open_document(path: Path) -> object:
    if path.name == "manifest.json":
        return Store.open(path.parent).fingerprint
    if path.name == "model.json":
        return load_model(path).to_json()
    result = Result.open(path.parent)
    return result.summary, result.label_map


def iter_key_paths(value: object, prefix: KeyPath = ()) -> Iterator[KeyPath]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*prefix, key)
            yield from iter_key_paths(item, (*prefix, key))


def write_corrupted(name: str, path: Path, key_path: KeyPath, value: object) -> None:
    document = read_json(TESTS / name)
    parent = reduce(getitem, key_path[:-1], document)
    if value is DELETE:
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = value
    path.write_text(json.dumps(document))


def list_run_keys(path: Path) -> set[KeyPath]:
    """Return the keys of a `run.json`, except those that depend on timing or on removed files."""
    paths = iter_key_paths(read_json(path))
    return {
        tuple(key for key in key_path if isinstance(key, str))
        for key_path in paths
        if len(key_path) == 1 or key_path[0] not in ("trace", "files")
    }


@pytest.mark.parametrize("name", select_version_2("run.json"))
def test_released_result_finds_its_store(name, monkeypatch):
    monkeypatch.chdir((TESTS / name).parents[1])  # the fixtures record relative paths
    result = Result.open((TESTS / name).parent)
    assert Store.open(result.store).fingerprint == result.store_stamp
    assert result.find_store() is not None


@pytest.mark.parametrize("name", ["format-1/clusters", "format-1-options/matrix"])
def test_version_1_result_has_no_store_fingerprint(name):
    assert Result.open(TESTS / name).store_stamp is None


def test_file_fingerprint_hashes_released_text():
    np.save("x.npy", np.zeros((4, 2)))
    os.utime("x.npy", (1000, 1000))
    text = f"[({Path('x.npy').absolute().as_posix()!r}, 192, '1000.0')]"
    assert open_source("x.npy").fingerprint == xxhash.xxh3_64_hexdigest(text.encode())


@pytest.mark.parametrize("name", select_version_2("manifest.json"))
def test_store_writes_released_manifest(name):
    path = copy_document(name)
    Store.open(path.parent).write()
    actual, expected = (
        read_json(file) | {"files": None, "format_version": None} for file in (path, TESTS / name)
    )
    assert json.dumps(actual) == json.dumps(expected)


def test_store_writes_geometry_keys():
    path = copy_document("format-2/table.zarr/manifest.json")
    store = Store.open(path.parent)
    geometry = GeometryColumn("shape", "EPSG:27700", "Point")
    keys = KeyColumns(store.keys.location, store.keys.names, store.keys.parts, True, geometry)
    replace(store, keys=keys).write()
    expected = {"column": "shape", "crs": "EPSG:27700", "kind": "Point"}
    assert read_json(path)["keys"]["geometry"] == expected
    assert Store.open(path.parent).keys == keys


def test_store_keeps_source_names_that_are_not_utf8():
    path = copy_document(MANIFEST)
    replace(Store.open(path.parent), sources=["caf\udce9.asc"]).write()
    assert Store.open(path.parent).sources == ["caf\udce9.asc"]


@pytest.mark.parametrize("name", select_version_2("model.json"))
def test_model_writes_released_document(name):
    expected = read_json(TESTS / name) | {"format_version": 3}
    assert json.dumps(load_model(TESTS / name).to_json()) == json.dumps(expected)


@pytest.mark.parametrize(
    ("name", "create_result"),
    [
        ("format-2/cover", lambda: urbanchunks.cover(TESTS / "format-2/synthetic.zarr", "new")),
        (
            "format-2/named",
            lambda: urbanchunks.label(TESTS / "format-2/named", "new", {"a": 0, "b": 1}),
        ),
        (
            "format-2/mixture",
            lambda: urbanchunks.cluster(TESTS / "format-2/table.zarr", "new", k=2, method="gmm"),
        ),
        (
            "format-2-options/robust",
            lambda: urbanchunks.cluster(TESTS / "format-2-options/robust.zarr", "new", k="2:4"),
        ),
    ],
)
def test_run_writes_released_keys(name, create_result):
    create_result()
    expected = list_run_keys(TESTS / name / "run.json") | {
        ("report_title",),
        ("bytes_read",),
        ("shift_m",),
        ("corrections",),
        ("zone_source",),
    }
    expected |= {("arrays", "elevation", *key[2:]) for key in expected if key[1:2] == ("height",)}
    assert list_run_keys(Path("new/run.json")) == expected


def test_result_has_documented_types():
    assert list(Result.open(TESTS / "format-2-options/robust").k_scores) == ["2", "3", "4"]
    result = Result.open(TESTS / "format-2/named")
    assert isinstance(result.labels, xarray.DataArray)
    assert isinstance(result.memberships, xarray.DataArray)


@pytest.mark.parametrize("name", [MANIFEST, RUN, NAMED_MODEL])
@pytest.mark.parametrize(("text", "reason"), [('{"form', "invalid JSON"), ("[]", "JSON object")])
def test_unparsable_document_is_distinct_from_missing(name, text, reason):
    path = copy_document(name)
    path.write_text(text)
    with pytest.raises(UserError, match=f"{path.name} is damaged.*{reason}"):
        open_document(path)
    path.unlink()
    with pytest.raises(UserError, match="has no|does not exist"):
        open_document(path)


@pytest.mark.parametrize(
    ("name", "key_path", "value"),
    [
        (MANIFEST, ("format",), DELETE),
        (MANIFEST, ("format_version",), "2"),
        (MANIFEST, ("sources",), DELETE),
        (MANIFEST, ("scale",), [1.0]),
        (MANIFEST, ("grid", "cell_x"), "1"),
        (MANIFEST, ("arrays", "features"), DELETE),
        (MANIFEST, ("arrays", "features", "shape"), [2, 40, 48]),
        (MANIFEST, ("arrays", "features", "dtype"), "text"),
        (RUN, ("store_stamp",), DELETE),
        (RUN, ("n_samples",), "many"),
        (RUN, ("clusters", 0, "colour"), "red"),
        (RUN, ("arrays", "labels"), DELETE),
        (RUN, ("arrays", "memberships", "shape"), [3, 40, 48]),
        (NAMED_MODEL, ("method",), "unknown"),
        (NAMED_MODEL, ("centres",), [[1.0], [2.0]]),
        (NAMED_MODEL, ("steps", 0, "classes"), [0, 1]),
        (MIXTURE_MODEL, ("ridge",), [0.0]),
        (MIXTURE_MODEL, ("covariances",), DELETE),
        (MIXTURE_MODEL, ("recipe", "rows", "logs"), DELETE),
        (COVER_MODEL, ("weights", "bend"), DELETE),
    ],
)
def test_invalid_key_error_names_file_and_key(name, key_path, value):
    path = copy_document(name)
    write_corrupted(name, path, key_path, value)
    with pytest.raises(UserError, match=f"{path.name} is damaged: .*{key_path[-1]}"):
        open_document(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", DOCUMENTS)
def test_corrupted_key_raises_only_user_error(name):
    path = copy_document(name)
    open_document(path)
    key_paths = list(iter_key_paths(read_json(path)))

    @settings(max_examples=60, derandomize=True)
    @given(st.sampled_from(key_paths), st.sampled_from(CORRUPT_VALUES))
    def check_corruption(key_path, value):
        write_corrupted(name, path, key_path, value)
        with suppress(UserError):
            open_document(path)

    check_corruption()
