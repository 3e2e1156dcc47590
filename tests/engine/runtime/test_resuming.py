"""Runs that are killed or stopped, and run again."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import in_process
import numpy as np
import psutil
import pytest
from factories import WEST, format_ascii_grid, write_file
from in_process import fork_command, run_cli
from numpy.testing import assert_array_equal
from processes import (
    NO_DASHBOARD,
    read_chunk_checksums,
    requires_posix,
    wait_until,
)

import urbanchunks
from urbanchunks import UserError


@pytest.fixture
def tiles(town):
    for index, part in enumerate(np.split(np.nan_to_num(town[0], nan=-9999), 10, axis=1)):
        write_file(f"tiles/{index}.asc", format_ascii_grid(part, WEST + 70 * index))
    return ["ingest", "tiles", "--features", "neighbourhood:30", *NO_DASHBOARD]


def wait_until_suspended(process):
    wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.slow
@requires_posix
def test_ingest_resumes_to_same_arrays_after_kills(tiles):
    run_cli(*tiles, "-o", "clean.zarr")
    expected = read_chunk_checksums("clean.zarr")
    for checkpoint_count in range(1, 30, 2):  # the ingest writes 29
        with fork_command(*tiles, checkpoint_count=checkpoint_count) as process:
            wait_until_suspended(process)
        with pytest.raises(UserError, match="unfinished"):
            urbanchunks.cluster()
        assert "Resumed" in run_cli(*tiles).stderr
        assert read_chunk_checksums("urban.zarr") == expected
        shutil.rmtree("urban.zarr")


@pytest.mark.slow
@requires_posix
def test_ingest_restarts_on_changed_inputs_and_locks_output(tiles):
    with fork_command(*tiles, checkpoint_count=1) as process:
        wait_until_suspended(process)
        with pytest.raises(UserError, match="Another run"):
            urbanchunks.ingest("tiles")
    for index in range(10):
        write_file(
            f"tiles/{index}.asc", format_ascii_grid(np.full((9, 70), 5.0), WEST + 70 * index)
        )
    assert "Resumed" not in run_cli(*tiles).stderr
    assert_array_equal(urbanchunks.open_store().elevation, 5)


# The program, but with a checkpoint after every iteration, so that a short fit leaves one.
EAGER = f"""
import signal, sys
sys.path.append({str(Path(in_process.__file__).parent)!r})
import in_process
in_process.suspend_at_checkpoint(2)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
import urbanchunks.api.checkpoint as command
assert command._CHECKPOINT_INTERVAL_S
command._CHECKPOINT_INTERVAL_S = 0
import urbanchunks.__main__
"""


@pytest.mark.slow
@requires_posix
@pytest.mark.parametrize(("method", "dashboard"), [("kmeans", ":0"), ("fcm", "off")])
def test_exact_fit_resumes_after_sigint(method, dashboard):
    np.save("x.npy", np.random.default_rng(0).random((100_000, 12), np.float32))
    arguments = (
        f"cluster x.npy -k 20 --method {method} --algorithm exact --tol 0 --max-iter 60".split()
    )
    eager = [sys.executable, "-c", EAGER, *arguments, "--dashboard", dashboard]
    with subprocess.Popen(eager, stderr=subprocess.PIPE, text=True) as process:
        wait_until_suspended(process)
        children = psutil.Process(process.pid).children()  # a compiler, if the cache is empty
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        err = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in err) == (130, False), err
    assert not any(child.is_running() for child in children)
    assert "Resumed from iteration" in run_cli(*arguments, *NO_DASHBOARD).stderr
    run_cli(*arguments, *NO_DASHBOARD, "-o", "clean")
    assert Path("clusters/model.json").read_text() == Path("clean/model.json").read_text()
