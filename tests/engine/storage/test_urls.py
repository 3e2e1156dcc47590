"""Inputs and outputs on S3 and on web servers, which run on loopback."""

import json
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from factories import ingest_dataset, make_blobs, make_heights, read_labels, write_tif
from in_process import run_cli
from numpy.testing import assert_array_equal
from processes import (
    CountingRelay,
    find_free_port,
    measure_size,
    run_module,
    run_server,
    serve_directory,
    wait_until,
)
from result_factories import make_cell_box, write_labels_as_result, write_layer

import urbanchunks
from urbanchunks.engine.storage import filesystem

SECRET = "hush" + "hush"  # in parts, so that a traceback's source lines do not hold it


@pytest.fixture(scope="module")
def s3_host():
    with run_module("moto.server", "-H", "127.0.0.1", "-p", port := find_free_port()):
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        yield f"127.0.0.1:{port}"


@pytest.fixture
def s3(s3_host, monkeypatch):
    import s3fs

    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://{s3_host}"})
    # Should the product not pass the endpoint on, GDAL must still reach no other server.
    monkeypatch.setenv("GDAL_HTTPS_PROXY", s3_host)
    system = s3fs.S3FileSystem(use_listings_cache=False)
    system.mkdirs("city", exist_ok=True)
    yield system
    for key in system.find("city"):
        system.rm_file(key)


def make_directory_marker(s3, key):
    """Create a directory marker as the AWS console does."""
    s3.call_s3("put_object", Bucket="city", Key=f"{key}/", Body=b"")


@pytest.mark.slow
def test_stores_and_results_on_s3(s3, town_tif, town_store):
    make_directory_marker(s3, "urban.zarr")
    run_cli("ingest", town_tif, "-o", "s3://city/urban.zarr")
    arguments = ("cluster", "s3://city/urban.zarr", "-o", "s3://city/clusters")
    run_cli(*arguments)
    assert "cannot be replaced" in run_cli(*arguments, "--force", exit_code=2).stderr
    run_cli("info", "s3://city/urban.zarr", "--verify")
    assert not [name for name in s3.find("city") if ".work" in name]
    s3.get("city/clusters", "copy", recursive=True)
    urbanchunks.cluster(town_store)
    assert_array_equal(read_labels("copy"), read_labels("clusters"))
    assert Path("copy/labels.tif").read_bytes() == Path("clusters/labels.tif").read_bytes()
    marks = [json.loads(Path(name, "run.json").read_text()) for name in ("copy", "clusters")]
    assert marks[0]["store"] == "s3://city/urban.zarr"
    assert marks[0]["files"].keys() == marks[1]["files"].keys()


@pytest.mark.slow
def test_s3_key_is_not_expanded_as_glob(s3):
    s3.pipe_file("city/v1/keep.txt", b"mine")
    np.save("x.npy", np.eye(4))
    urbanchunks.info(urbanchunks.ingest("x.npy", "s3://city/v[1]"), verify=True)
    filesystem.remove("s3://city/v[1]")
    assert s3.find("city") == ["city/v1/keep.txt"]


@pytest.mark.slow
def test_ingest_reads_s3_tiles_with_directory_markers_and_zip(s3):
    write_tif("tiles/a.tif", make_heights())
    for directory in ("t[1]", "t[1]/deep", "t[1]/empty"):
        make_directory_marker(s3, directory)
    s3.pipe_file("city/t[1]/deep/a.tif", Path("tiles/a.tif").read_bytes())
    s3.pipe_file("city/a.zip", Path(shutil.make_archive("a", "zip", "tiles")).read_bytes())
    for location in ("t[1]", "t[1]/*/*.tif", "a.zip", "a.zip/a.tif"):
        read = ingest_dataset(f"s3://city/{location}")
        assert_array_equal(read.elevation, make_heights())
        assert "Skipped" not in read.notes


@pytest.fixture(params=["s3", "http"])
def served_store(request, town_store, monkeypatch):
    """The URL of `town_store`, and the relay that counts the bytes that its server sends."""
    path = Path(town_store)
    if request.param == "http":
        with serve_directory(path.parent) as port, run_server(CountingRelay(port)) as relay:
            yield f"{relay.url}/{path.name}", relay
        return
    request.getfixturevalue("s3").put(town_store, "city/town.zarr", recursive=True)
    port = int(request.getfixturevalue("s3_host").rpartition(":")[2])
    with run_server(CountingRelay(port)) as relay:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": relay.url})
        yield "s3://city/town.zarr", relay


@pytest.mark.slow
def test_commands_download_each_chunk_once_and_report_bytes_read(served_store, town_store):
    location, relay = served_store
    features_bytes = measure_size(f"{town_store}/features")
    layer_bytes = measure_size(f"{town_store}/elevation", f"{town_store}/ground")
    for command, options, min_bytes, max_bytes in (
        (urbanchunks.cluster, {}, features_bytes, 1.2 * measure_size(town_store)),
        (
            urbanchunks.cluster,
            {"algorithm": "exact", "max_iter": 8, "tol": 0},
            features_bytes,
            1.2 * measure_size(town_store),
        ),
        (urbanchunks.cover, {}, layer_bytes, 1.2 * layer_bytes),
    ):
        relay.block_sizes.clear()
        command(location, "result", force=True, **options)
        assert min_bytes < sum(relay.block_sizes) < max_bytes
        bytes_read = json.loads(Path("result/run.json").read_text())["bytes_read"]
        assert bytes_read == pytest.approx(sum(relay.block_sizes), rel=0.03)


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_bytes_read_counts_local_matrix(name):
    import zarr

    x = make_blobs([300, 300], 3)[0]
    np.save("x.npy", x)
    zarr.create_array("x.zarr", data=x, chunks=(200, 3))
    stored_bytes = x.nbytes if name == "x.npy" else measure_size("x.zarr/c")
    urbanchunks.cluster(name, k=2)
    assert urbanchunks.predict("clusters", name, "again").bytes_read == stored_bytes


@pytest.mark.slow
def test_zones_and_delta_table_on_s3_use_its_endpoint(s3):
    import deltalake

    deltalake.write_deltalake("table", pa.table({"dust": [1.5, 2.5, 4.5]}))
    s3.put("table", "city/table", recursive=True)
    assert urbanchunks.ingest("s3://city/table").summary["n_samples"] == 3
    s3.put(write_layer("a.gpkg", [make_cell_box(0, 0, 2, 2)], {}), "city/a.gpkg")
    result = write_labels_as_result(np.zeros((4, 4), int))
    assert urbanchunks.export(result, "a.csv", zones="s3://city/a.gpkg")["count"] == 1


@pytest.fixture(params=["http://ann:{2}@{0}/{1}", "http://{0}/{1}?token=a/{2}"])
def url(request):
    arguments = [sys.executable, Path(__file__).with_name("authenticating_server.py"), SECRET]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        host = f"127.0.0.1:{int(server.stdout.readline())}"
        yield lambda name: request.param.format(host, name, SECRET)
        server.kill()


def assert_no_secret(*said):
    written = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "www"]
    assert not [path for path in written if SECRET.encode() in path.read_bytes()]
    assert SECRET not in str(said)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["x.npy", "whole/x.npy", "urban.zarr", "plain.zarr", "sharded.zarr"]
)
def test_samples_over_http(url, name):
    import zarr

    x = make_blobs([300, 300], 3)[0]
    Path("www/whole").mkdir(parents=True)
    np.save(matrix := f"www/{name}" if name.endswith("npy") else "www/x.npy", x)
    urbanchunks.ingest(matrix, "www/urban.zarr")
    zarr.create_array("www/plain.zarr", data=x, chunks=(200, 3))
    zarr.create_array("www/sharded.zarr", data=x, chunks=(100, 3), shards=(400, 3))
    said = [run_cli("cluster", url(name), "-k", 2, "-v"), run_cli("ingest", url(name), "--json")]
    urbanchunks.cluster(f"www/{name}", "local", k=2)
    assert_array_equal(read_labels("clusters"), read_labels("local"))
    assert_array_equal(urbanchunks.open_store().features, x)
    assert_no_secret(said)


@pytest.mark.slow
def test_http_store_opens_and_reports_corruption(url):
    store = urbanchunks.ingest(write_tif("www/a.tif", make_heights()), "www/urban.zarr")
    local = urbanchunks.open_store(store).load()
    assert urbanchunks.open_store(url("urban.zarr")).load().equals(local)
    said = [run_cli("info", url("urban.zarr"), "--verify")]
    Path("www/urban.zarr/features/0.0.0").unlink()
    said.append(run_cli("cluster", url("urban.zarr"), exit_code=2))
    assert "features/0.0.0 is missing" in said[-1].stderr
    assert_no_secret(said)


@pytest.mark.slow
def test_rasters_over_http_leave_no_secret(url):
    write_tif("www/tiles/a.tif", make_heights())
    shutil.make_archive("www/a", "zip", "www/tiles")
    Path("www/junk.tif").write_text("junk" * 99)
    said = []
    for name in ("tiles/a.tif", "a.zip"):
        said.append(run_cli("ingest", url(name), "--features", "elevation", "--force", "-v"))
        assert_array_equal(urbanchunks.open_store().elevation, make_heights())
        assert_no_secret(said)
    for name in ("junk.tif", "absent.tif"):
        said.append(run_cli("ingest", url(name), "--force", "-v", exit_code=2))
        with pytest.raises(urbanchunks.UserError, match=name) as error:
            urbanchunks.ingest(url(name), force=True)
        said.append(traceback.format_exception(error.value))
    assert "only be read" in run_cli("ingest", "www/a.zip", "-o", url("b.zarr"), exit_code=2).stderr
    assert_no_secret(said)


@pytest.mark.parametrize("name", ["a.bin", "whole/a.bin"], ids=["ranges", "no ranges"])
def test_cat_file_returns_exactly_requested_range(url, name):
    data = bytes(range(256))
    Path("www/whole").mkdir(parents=True)
    Path("www", name).write_bytes(data)
    location = filesystem.resolve_location(url(name))
    for start, end in [(None, None), (3, 9), (250, None), (-6, None), (None, 4), (5, 5)]:
        assert filesystem.get_filesystem(location).cat_file(location, start, end) == data[start:end]
