"""The commands as users type them, and their usage errors."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from factories import format_ascii_grid, make_blobs, write_empty_vrt, write_file
from in_process import run_cli, run_cli_json
from processes import (
    COMMAND,
    NO_DASHBOARD,
    run_command,
)

from urbanchunks.cli.main import main

ROOT = Path(__file__).parent.parent.parent


@pytest.mark.slow
def test_ingest_and_cluster_run_without_arguments():
    shutil.copytree(ROOT / "data", "data")
    run_command("ingest")
    summary = run_cli_json("cluster")
    assert summary["method"] == "kmeans"
    assert summary["k"] == 5
    assert summary["m"] is None
    assert summary["converged"] is True
    assert summary["collapsed"] is False
    assert all(
        summary[key] > 0
        for key in (
            "n_samples",
            "n_features",
            "objective",
            "passes",
            "seconds",
            "peak_memory_bytes",
        )
    )
    assert json.loads(Path("clusters/run.json").read_text())["trace"][-1]["memory_bytes"] > 0
    assert "200 x 200 cells of 2 m" in run_cli("info", "urban.zarr").stdout
    assert "match their checksums" in run_cli("info", "clusters", "--verify", *NO_DASHBOARD).stdout
    assert sorted(path.name for path in Path().iterdir()) == ["clusters", "data", "urban.zarr"]


@pytest.mark.slow
def test_demo_writes_labels():
    completed = run_cli("demo", "-q", *NO_DASHBOARD)
    assert completed.stderr == ""
    assert "high, smooth" in completed.stdout
    assert Path("demo/clusters/labels.tif").exists()


def test_help_does_not_import_numpy():
    completed = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "numpy" not in completed.stderr
    assert "ingest" in completed.stdout


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("ingest nowhere", "Cannot find the input nowhere"),
        ("ingest . --features slope", "--features must be"),
        ("ingest x.npy --step 5", "--step does not apply"),
        ("ingest x.npy --features terrain", "needs a raster"),
        ("ingest a.asc --crs moon", "not a known CRS"),
        ("ingest a.asc --area -5,-5,-1,-1", "outside"),
        ("ingest a.asc --area nowhere.gpkg", "Cannot read features"),
        ("ingest a.asc --resolution 0", "above 0"),
        ("ingest a.asc --resolution 0.000001", "limit"),
        ("ingest a.asc --features neighbourhood:0", "whole number"),
        ("ingest junk.tif", "Cannot read"),
        ("ingest junk.zip", "Cannot unpack"),
        ("ingest junk.laz", "not LAS"),
        ("ingest a.asc x.npy", "cannot share"),
        ("ingest a.asc -o x.npy --force", "never replaced"),
        ("cluster", "Cannot find the store"),
        ("cluster junk.tif", "Cannot read"),
        ("cluster x.npy -k 0", "whole number"),
        ("cluster x.npy -k many", "invalid"),
        ("cluster x.npy -k 99", "n_samples=20 should be >= n_clusters=99"),
        ("cluster x.npy --method fcm -m nan", "above 1"),
        ("cluster x.npy --memberships", "needs --method fcm"),
        ("cluster x.npy --memory lots", "such as 8GB"),
        ("cluster x.npy --workers 0", "whole number"),
        ("cluster x.npy --init x.npy -k 3", "initial centres"),
        ("cluster x.npy --zones a.asc", "needs a map"),
        ("cluster x.npy -o .", "never replaced"),
        ("predict nowhere x.npy -o b", "Cannot read a model"),
        ("info x.npy", "not an urbanchunks store"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_user_error_exits_2_with_one_message(command_line, message, capsys):
    np.save("x.npy", make_blobs([10, 10], 2)[0])
    write_file("a.asc", format_ascii_grid(np.ones((5, 5))))
    for suffix in ("tif", "zip", "laz"):
        write_file(f"junk.{suffix}", "junk" * 100)
    before = sorted(Path().iterdir())
    assert main([*command_line.split(), "-q", *NO_DASHBOARD]) == 2
    out, err = capsys.readouterr()
    assert out == "", err
    assert len(err.splitlines()) == 1, err
    assert message in err, err
    assert sorted(Path().iterdir()) == before


def test_ingest_suggests_step_if_store_exceeds_disk():
    write_empty_vrt(30_000)
    completed = run_cli(
        "ingest", "a.vrt", "--features", "neighbourhood:20000", *NO_DASHBOARD, exit_code=2
    )
    assert re.search(r"needs .* TB.*(--step \d+|--area)", completed.stderr, re.DOTALL)
