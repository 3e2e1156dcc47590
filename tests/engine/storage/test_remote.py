"""Outages, denials and missing features of servers, which run on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pandas as pd
import pyproj
import pytest
from factories import (
    NORTH,
    WEST,
    format_ascii_grid,
    ingest_dataset,
    make_heights,
    make_transform,
    write_file,
    write_las,
    write_tif,
)
from in_process import run_cli
from numpy.testing import assert_allclose, assert_array_equal
from result_factories import make_cell_box, write_layer

import urbanchunks
from urbanchunks.engine.storage import filesystem, remote

pytestmark = pytest.mark.slow

ALWAYS = 10**6
HEIGHTS = make_heights()
TABLE = pd.DataFrame(np.random.default_rng(0).random((300, 2)).round(3), columns=["dust", "noise"])


@pytest.fixture(scope="module")
def server_process(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    arguments = [sys.executable, Path(__file__).with_name("unreliable_server.py")]
    options = {"cwd": directory, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, **options) as process:
        yield directory, f"http://127.0.0.1:{int(process.stdout.readline())}"
        process.kill()


@pytest.fixture
def server(server_process, monkeypatch):
    directory, url = server_process
    monkeypatch.setattr(remote, "FIRST_RETRY_DELAY_S", 0.001)
    monkeypatch.setattr(remote, "RETRY_COUNT", 2)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url})
    # Should the product not pass the endpoint on, GDAL must still reach no other server.
    monkeypatch.setenv("GDAL_HTTPS_PROXY", url)
    shutil.rmtree(directory / "www", ignore_errors=True)
    for name in ("whole", "city"):
        (directory / "www" / name).mkdir(parents=True)

    def set_faults(*faults):
        write_file(directory / "faults.json", json.dumps(faults))
        write_file(directory / "requests.log", "")

    set_faults()
    read_requests = (directory / "requests.log").read_text
    return SimpleNamespace(
        url=url, root=directory / "www", set_faults=set_faults, read_requests=read_requests
    )


def write_inputs(directory):
    """Write `a.asc`, in feet by its `.prj`, and the same heights or a table in other formats."""
    write_file(directory / "a.asc", format_ascii_grid(HEIGHTS / 0.3048006, south=0))
    write_file(directory / "a.prj", pyproj.CRS("EPSG:2263+6360").to_wkt())
    write_tif(directory / "b.tif", HEIGHTS)
    rows, columns = np.indices(HEIGHTS.shape).reshape(2, -1)
    write_las(directory / "c.laz", WEST + columns + 0.5, NORTH - rows - 0.5, HEIGHTS.ravel())
    TABLE.to_csv(directory / "d.csv", index=False)
    TABLE.to_parquet(directory / "e.parquet")
    np.save(directory / "f.npy", TABLE.to_numpy())
    write_layer(
        directory / "g.shp", [make_cell_box(0, 0, 1, 1)] * len(TABLE), TABLE.to_dict("list")
    )


def assert_ingests_like_local_file(url, path):
    actual, expected = (
        urbanchunks.open_store(urbanchunks.ingest(source, name, force=True, **options)).load()
        for options in [{"features": "elevation"} if path.stem in "abc" else {}]
        for source, name in ((url, "remote.zarr"), (path, "local.zarr"))
    )
    assert actual.equals(expected)


@pytest.mark.parametrize(
    ("name", "status"), [("a.asc", 503), ("b.tif", 503), ("d.csv", 429), ("g.shp", 502)]
)
def test_ingest_retries_transient_statuses(server, name, status):
    write_inputs(server.root)
    patterns = [f"{name} None", f"{name} bytes=0-0", f"{name} bytes=0-[1-9]", "prj"]
    server.set_faults(*([pattern, status, 1] for pattern in patterns))
    assert_ingests_like_local_file(f"{server.url}/{name}", server.root / name)


@pytest.mark.parametrize("name", ["a.bin", "whole/a.bin"])
def test_truncated_response_is_retried(server, name):
    write_file(server.root / name, data := bytes(range(256)))
    server.set_faults(["bytes=0-[1-9]|None", 0, 2])
    with filesystem.open_stream(f"{server.url}/{name}") as file:
        assert file.read() == data


@pytest.mark.parametrize(
    ("name", "failing_name", "status"),
    [
        ("d.csv", "d.csv", 401),
        ("d.csv", "d.csv", 503),
        ("a.asc", "a.prj", 403),
        ("a.asc", "a.prj", 503),
        ("b.tif", "b.tfw", 503),
        ("g.shp", "g.prj", 503),
    ],
)
def test_http_error_is_not_absence(server, name, failing_name, status):
    write_inputs(server.root)
    server.set_faults([failing_name, status, ALWAYS])
    stderr = run_cli("ingest", f"{server.url}/{name}", exit_code=2).stderr
    assert f"{failing_name} (HTTP {status}" in stderr


@pytest.mark.parametrize("name", ["b.tif", "c.laz", "e.parquet", "g.shp"])
def test_failed_read_is_an_interruption(server, name):
    write_inputs(server.root)
    server.set_faults([f"{name} bytes=(?!0-0)", 503, ALWAYS])
    with pytest.raises(urbanchunks.errors.Interruption):
        urbanchunks.ingest(f"{server.url}/{name}")
    server.set_faults()
    assert_ingests_like_local_file(f"{server.url}/{name}", server.root / name)


def test_local_vrt_retries_its_remote_source(server):
    write_tif(server.root / "source.tif", HEIGHTS)
    source = f"<SourceFilename>/vsicurl/{server.url}/source.tif</SourceFilename>"
    band = (
        f'<VRTRasterBand dataType="Float32"><SimpleSource>{source}</SimpleSource></VRTRasterBand>'
    )
    transform = f"<GeoTransform>{WEST},1,0,{NORTH},0,-1</GeoTransform>"
    size = 'rasterXSize="10" rasterYSize="12"'
    write_file("a.vrt", f"<VRTDataset {size}>{transform}{band}</VRTDataset>")
    server.set_faults(["HEAD /source.tif None", 503, 2], ["GET /source.tif bytes=0-[1-9]", 503, 2])
    assert_array_equal(ingest_dataset("a.vrt").elevation, HEIGHTS)


def interrupt_ingest(server):
    """Return the arguments of an ingest of two tiles, after an outage at the second's cells."""
    tiles = [make_heights(100, 100, seed) for seed in range(2)]
    write_file(server.root / "a.asc", format_ascii_grid(tiles[0]))
    write_tif(server.root / "b.tif", tiles[1], make_transform(WEST + 100, NORTH + 100), crs=None)
    urls = [f"{server.url}/{name}" for name in ("a.asc", "b.tif")]
    arguments = "ingest", *urls, "--features", "elevation", "--workers", 1
    server.set_faults(["b.tif bytes=(?!0-)", 503, ALWAYS])
    assert "b.tif" in run_cli(*arguments, exit_code=2).stderr
    assert list(Path().glob("urban.zarr.*/.work/done/*/*"))
    server.set_faults()
    return arguments, tiles


def test_ingest_resumes_after_outage(server):
    arguments, tiles = interrupt_ingest(server)
    assert "Resumed" in run_cli(*arguments).stderr
    assert_array_equal(urbanchunks.open_store().elevation, np.hstack(tiles))


def test_resume_detects_changed_file_of_same_size(server):
    arguments, tiles = interrupt_ingest(server)
    path = write_file(server.root / "a.asc", format_ascii_grid(tiles[0][::-1]))
    os.utime(path, (0, 1e9))
    assert "Resumed" not in run_cli(*arguments).stderr
    assert_array_equal(urbanchunks.open_store().elevation[:, :100], tiles[0][::-1])


@pytest.mark.parametrize("name", ["c.laz", "d.csv", "e.parquet", "f.npy"])
def test_server_without_ranges(server, name):
    write_inputs(server.root / "whole")
    assert_ingests_like_local_file(f"{server.url}/whole/{name}", server.root / "whole" / name)


def test_file_without_ranges_is_seekable_beyond_first_block(server):
    write_file(server.root / "whole/a.bin", bytes(6 << 20) + b"end")
    with filesystem.open_stream(f"{server.url}/whole/a.bin") as file:
        file.seek(-3, os.SEEK_END)
        assert file.read() == b"end"


def test_http_proxy_variable_is_used(server, monkeypatch):
    write_inputs(server.root)
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    urbanchunks.ingest(f"{server.url}/d.csv")
    assert all(line.startswith("GET http://") for line in server.read_requests().splitlines())


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_server_that_denies_absent_files(server, scheme):
    write_inputs(server.root / "city")
    prefix = "s3://city" if scheme == "s3" else f"{server.url}/city"
    dataset = ingest_dataset(f"{prefix}/a.asc")
    assert_allclose(dataset.elevation, HEIGHTS, rtol=1e-4)
    assert "denies requests" in dataset.notes
    (server.root / "city/a.prj").unlink()
    for name in ("a.asc", "g.shp"):
        assert_ingests_like_local_file(f"{prefix}/{name}", server.root / "city" / name)
    assert "Cannot access" in run_cli("ingest", f"{prefix}/absent.csv", exit_code=2).stderr


def test_zarr_on_server_that_denies_absent_files(server):
    import zarr

    zarr.create_array(server.root / "city/f.zarr", data=TABLE.to_numpy(), zarr_format=2)
    assert_ingests_like_local_file(f"{server.url}/city/f.zarr", server.root / "city/f.zarr")


def test_s3_outage_is_an_interruption(server, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_COUNT", 0)
    write_inputs(server.root / "city")
    server.set_faults(["GET", 503, ALWAYS])
    with pytest.raises(urbanchunks.errors.Interruption, match="s3://city/e.parquet"):
        urbanchunks.ingest("s3://city/e.parquet")


def test_suffix_of_windows_path_ignores_directories():
    assert filesystem.get_suffix(r"C:\Users\j.smith\labelled") == ""
    assert filesystem.get_suffix(r"C:\Users\j.smith\labelled.LAZ") == ".laz"
