"""Real schedulers and workers, all on loopback."""

import logging
import platform
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
from dask.utils import key_split
from factories import make_blobs, read_labels, write_file, write_las, write_tif
from in_process import run_cli, run_cli_json
from numpy.testing import assert_array_equal
from processes import (
    LOOPBACK_ARGUMENTS,
    NO_DASHBOARD,
    CountingRelay,
    DaskCluster,
    find_free_port,
    measure_size,
    read_chunk_checksums,
    requires_posix,
    run_module,
    run_server,
    serve_directory,
    start_command,
    wait_until,
)

import urbanchunks
from urbanchunks import UserError
from urbanchunks.engine.runtime import worker_sessions
from urbanchunks.engine.runtime.allocator import raise_mmap_threshold
from urbanchunks.engine.storage.chunk_cache import read_cached
from urbanchunks.results import label_partitions


@pytest.fixture
def empty(tmp_path_factory):
    with DaskCluster() as cluster:
        yield cluster.start_scheduler(tmp_path_factory.mktemp("cluster"))


@pytest.fixture(scope="module")
def four_workers(tmp_path_factory):
    with DaskCluster() as cluster:
        cluster.start_scheduler(tmp_path_factory.mktemp("cluster"))
        cluster.start_workers(4, "--nthreads", 4)
        yield cluster


@pytest.fixture(scope="module")
def wide(town_tif):
    return urbanchunks.ingest(
        town_tif, town_tif.with_name("wide.zarr"), features="neighbourhood:40"
    ).location


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "fcm"}, {"method": "minibatch-fcm"}, {"algorithm": "exact", "max_iter": 5}],
)
def test_labels_are_independent_of_scheduler(four_workers, wide, options):
    expected = urbanchunks.cluster(wide, "one", workers=1, **options)
    for how in (
        {"workers": 2},
        {"workers": 8},
        {"workers": 8, "memory": "950MB"},
        {"scheduler": four_workers.address},
    ):
        result = urbanchunks.cluster(wide, force=True, **options, **how)
        assert_array_equal(result.model.centres, expected.model.centres)
        assert_array_equal(read_labels("clusters"), read_labels("one"))
    assert len(result.worker_peak_memory_bytes) == 4


@pytest.mark.slow
def test_commands_run_on_workers_with_relative_paths(four_workers, town_tif):
    write_file("in/a.tif", town_tif.read_bytes())
    write_las(
        "in/b.laz",
        *np.random.default_rng(0)
        .uniform((500_700, 199_900, 40), (500_750, 199_950, 50), (9000, 3))
        .T,
    )
    remote = ("--scheduler", four_workers.scheduler_file)
    run_cli("ingest", "in", *remote)
    assert read_chunk_checksums("urban.zarr") == read_chunk_checksums(
        urbanchunks.ingest("in", "local.zarr").location
    )
    assert run_cli_json("cluster", *remote)["threads"] == 0
    run_cli("predict", "clusters", "urban.zarr", "-o", "again", *remote)
    assert_array_equal(read_labels("again"), read_labels("clusters"))


@pytest.mark.slow
def test_change_on_workers_matches_local_run(four_workers, town):
    surface, ground = (layer[:60, :600] for layer in town[:2])
    for name, values in ("old", surface), ("new", np.where(ground > 50, ground, surface)[:, 1:]):
        store = urbanchunks.ingest(write_tif(f"{name}.tif", values), f"{name}.zarr")
        urbanchunks.cover(store, name)
    expected = urbanchunks.change("old", "new", "local", min_area=9)
    result = urbanchunks.change("old", "new", min_area=9, scheduler=four_workers.address)
    assert result.shift_m == expected.shift_m
    assert_array_equal(read_labels("change"), read_labels("local"))
    assert expected.clusters[1]["size"] > 0


@pytest.mark.slow
def test_active_client_is_used_and_left_open(four_workers, wide):
    x = da.from_array(make_blobs([30_000] * 2, 3)[0], (10_000, 3))
    expected = urbanchunks.KMeans(3, random_state=0).fit(x).cluster_centers_
    with (
        distributed.Client(four_workers.address) as client,
        distributed.get_task_stream(client) as stream,
    ):
        urbanchunks.cluster(wide)
        assert_array_equal(urbanchunks.KMeans(3, random_state=0).fit(x).cluster_centers_, expected)
        assert client.submit(sum, [1, 2]).result() == 3
    assert any("label-samples" in str(task["key"]) for task in stream.data)


@pytest.fixture(scope="module")
def strip_store(town, tmp_path_factory):
    """A store of 16 chunks in a row."""
    path = tmp_path_factory.mktemp("strip") / "strip.tif"
    write_tif(path, np.tile(town[0][:260, :512], 16))
    return urbanchunks.ingest(path, path.with_suffix(".zarr")).location


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "pass_names"),
    [
        (("cluster", "--algorithm", "exact", "--max-iter", 3), {"kmeans-pass", "label-samples"}),
        (("cover",), {"sample-tall-cells", "label-cover"}),
    ],
)
def test_passes_use_every_thread_and_return_chunks_to_their_workers(
    four_workers, strip_store, arguments, pass_names
):
    with distributed.get_task_stream(four_workers.client) as stream:
        run_cli(*arguments, strip_store, "--scheduler", four_workers.address)
    task_counts = Counter(task["worker"] for task in stream.data)
    assert max(task_counts.values()) <= 0.45 * task_counts.total()
    workers_by_chunk = defaultdict(set)
    for task in stream.data:
        if key_split(task["key"]) in pass_names:
            workers_by_chunk[task["key"][1]].add(task["worker"])
    assert [len(workers) for workers in workers_by_chunk.values()] == [1] * 16
    assert list(Counter(map(min, workers_by_chunk.values())).values()) == [4] * 4


@pytest.mark.slow
def test_workers_ingest_dask_partitions_and_write_large_label_table(four_workers, monkeypatch):
    def check_on_worker(partition):
        distributed.get_worker()  # raises ValueError on the client
        return partition

    monkeypatch.setattr(label_partitions, "MAX_UNPARTITIONED_ROWS", 100)
    frame = pd.DataFrame(make_blobs([300, 300], 2)[0], columns=["a", "b"])
    frame["site"] = [f"=site {row}" for row in range(600)]
    with dask.config.set({"dataframe.convert-string": False}):
        lazy_frame = dd.from_pandas(frame, 12).map_partitions(check_on_worker, meta=frame[:0])
    urbanchunks.cluster(frame, "local", k=2)
    expected = pd.read_parquet("local/labels.parquet")
    with distributed.Client(four_workers.address):
        urbanchunks.cluster(lazy_frame, "keyed", k=2)
        matrix = urbanchunks.ingest(lazy_frame[["a", "b"]].to_dask_array())
    assert_array_equal(urbanchunks.open_store(matrix, scaled=False).features, frame[["a", "b"]])
    assert len(list(Path("keyed/labels.parquet").iterdir())) == 12
    assert not Path("keyed/labels.csv").exists()
    pd.testing.assert_frame_equal(pd.read_parquet("keyed/labels.parquet"), expected)
    urbanchunks.info("keyed", verify=True)
    assert run_cli_json("assess", "keyed", "--truth", "local")["accuracy"] == 1
    urbanchunks.cluster(frame[::-1].reset_index(drop=True), "reversed", k=2)
    assert "'site'" in run_cli("assess", "keyed", "--truth", "reversed", exit_code=2).stderr
    urbanchunks.label("keyed", "named", {"low": 0, "high": 1})
    assert pd.read_parquet("named/labels.parquet").site.equals(expected.site)

    store = urbanchunks.ingest(frame[["a", "b"]], "plain.zarr")
    urbanchunks.cluster(store, "keyed", k=2, force=True, scheduler=four_workers.address)
    pd.testing.assert_frame_equal(
        pd.read_parquet("keyed/labels.parquet"), expected[["row", "label"]]
    )


@pytest.mark.slow
def test_workers_download_each_chunk_once_and_report_bytes_read(four_workers, strip_store):
    path = Path(strip_store)
    with serve_directory(path.parent) as port, run_server(CountingRelay(port)) as relay:
        arguments = ("cluster", f"{relay.url}/{path.name}", *EXACT, "--max-iter", 5)
        run = run_cli_json(*arguments, "--scheduler", four_workers.address)
    assert measure_size(path / "features") < sum(relay.block_sizes) < 1.2 * measure_size(path)
    assert run["bytes_read"] == pytest.approx(sum(relay.block_sizes), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("is_client_lost", [False, True])
def test_workers_release_cached_chunks_after_job(four_workers, is_client_lost, monkeypatch):
    def fill_cache():
        for index in range(40):
            read_cached(index, lambda: np.ones(1 << 20, np.uint8))

    def measure_total_memory():
        sizes = four_workers.client.run(lambda: psutil.Process().memory_info().rss)
        return sum(sizes.values())

    monkeypatch.setattr(worker_sessions, "_SESSION_TIMEOUT_S", 600)
    sessions = worker_sessions.WorkerSessions(four_workers.client, 1, [])
    with nullcontext(sessions.renew_leases()) if is_client_lost else sessions.keep_open():
        four_workers.client.run(raise_mmap_threshold)  # so that `free` alone would release nothing
        four_workers.client.run(fill_cache)
        peak_bytes = measure_total_memory()
    if is_client_lost:
        monkeypatch.setattr(worker_sessions, "_SESSION_TIMEOUT_S", 0)
        sessions.renew_leases()
    wait_until(lambda: measure_total_memory() < peak_bytes - 100e6)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_workers_reuse_freed_memory_during_job(empty, monkeypatch):
    def count_page_faults():
        import resource

        start_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(50):
            [np.ones(1 << 20, np.uint8) for _ in range(8)]
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - start_count

    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")  # as dask's nanny does
    empty.start_workers(1)
    default_count = empty.client.submit(count_page_faults, pure=False).result()
    with worker_sessions.WorkerSessions(empty.client, 1, []).keep_open():
        assert empty.client.submit(count_page_faults, pure=False).result() < default_count / 10


@contextmanager
def call_at_iteration(iteration, action):
    """Call `action` when a fit logs this iteration, before the fit continues."""

    def call_action(record):
        if record.getMessage().startswith(f"iteration {iteration},"):
            action()
        return True

    log = logging.getLogger("urbanchunks")
    log.addFilter(call_action)
    try:
        yield
    finally:
        log.removeFilter(call_action)


EXACT = ("-k", 12, "--algorithm", "exact", "--tol", 0, "-v")


DIE_PART_WAY = """
import os
import distributed

class Die(distributed.WorkerPlugin):
    steps = set()

    def transition(self, key, start, finish, **_):
        if finish == "executing" and isinstance(key, tuple):
            self.steps.add(key[0])
        if len(self.steps) >= 6:
            os._exit(9)

async def dask_setup(worker):
    await worker.plugin_add(Die())
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_other_worker", [False, True])
def test_fit_is_unchanged_by_killed_worker(empty, wide, has_other_worker):
    victim = empty.start_worker("--preload", write_file("die.py", DIE_PART_WAY).absolute())
    empty.start_workers(int(has_other_worker))

    def replace_killed_worker():
        victim.wait(90)
        empty.start_workers(int(not has_other_worker))

    replacing = threading.Thread(target=replace_killed_worker)
    replacing.start()
    arguments = ("cluster", wide, *EXACT, "--max-iter", 8)
    run_cli(*arguments, "--scheduler", empty.address, "--wait", 60, *NO_DASHBOARD)
    replacing.join()
    assert victim.returncode == 9
    run_cli(*arguments, *NO_DASHBOARD, "-o", "local")
    assert_array_equal(read_labels("clusters"), read_labels("local"))


@pytest.mark.slow
def test_cluster_connection_handles_absent_late_or_lost_cluster(empty, town_store):
    arguments = ("cluster", town_store, *EXACT, "--force", "--wait", 0.3, "--scheduler")
    assert (
        "Cannot reach"
        in run_cli(*arguments, f"tcp://127.0.0.1:{find_free_port()}", exit_code=2).stderr
    )
    assert "no workers" in run_cli(*arguments, empty.address, exit_code=2).stderr

    workers = []
    late = threading.Thread(target=lambda: workers.append(empty.start_worker()))
    late.start()
    run_cli(*arguments, empty.address, "--wait", 60, "--max-iter", 1)
    late.join()

    with call_at_iteration(2, workers[0].kill):
        assert (
            "no workers" in run_cli(*arguments, empty.address, exit_code=2).stderr.splitlines()[-1]
        )
    empty.start_worker()
    with start_command(*arguments, empty.address, "-o", "other") as process:
        assert any("iteration 2" in line for line in process.stderr)
        empty.scheduler.kill()
        err = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in err) == (2, False), err
    assert "scheduler" in err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("failure_mode", ["version", "memory", "data"])
def test_worker_check_names_incompatible_worker(empty, wide, failure_mode, tmp_path):
    if failure_mode == "version":
        write_file("old/urbanchunks/__init__.py", "__version__ = '0.0.1'")
        empty.start_worker(cwd=tmp_path / "old")
    else:
        empty.start_worker("--memory-limit", "300MB" if failure_mode == "memory" else "4GB")
    store = wide
    if failure_mode == "data":  # each process has a memory:// of its own
        import fsspec

        store = "memory://x.npy"
        with fsspec.open(store, "wb") as file:
            np.save(file, np.eye(9))
    message = {
        "version": "has urbanchunks 0.0.1",
        "memory": "may use 300 MB",
        "data": "cannot see memory://",
    }
    with pytest.raises(
        urbanchunks.UserError, match=rf"worker tcp://127\.0\.0\.1:\d+ {message[failure_mode]}"
    ):
        urbanchunks.cluster(store, scheduler=empty.address)


@pytest.mark.slow
def test_cluster_connection_supports_tls(town_store):
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := str(Path("ca.pem").absolute()))
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pem.write_to_path(cert := str(Path("cert.pem").absolute()))
    address = f"tls://127.0.0.1:{(port := find_free_port())}"
    tls = ("--tls-ca-file", ca, "--tls-cert", cert, "--protocol", "tls", *LOOPBACK_ARGUMENTS)
    settings = {"require-encryption": True, "tls.ca-file": ca, "tls.client.cert": cert}
    with (
        run_module("dask", "scheduler", "--port", port, *tls),
        run_module("dask", "worker", address, "--nthreads", 1, "--no-nanny", *tls),
    ):
        with dask.config.set({f"distributed.comm.{key}": value for key, value in settings.items()}):
            result = urbanchunks.cluster(town_store, scheduler=address, wait=60)
            urbanchunks.cluster(town_store, "local", dashboard=":0")
        with pytest.raises(UserError, match="Cannot reach"):  # with no certificate
            urbanchunks.cluster(town_store, "refused", scheduler=address, wait=0)
    assert [worker[:6] for worker in result.worker_peak_memory_bytes] == ["tls://"]
    assert_array_equal(read_labels("clusters"), read_labels("local"))


@pytest.mark.slow
@requires_posix
def test_cluster_connection_supports_dask_jobqueue(town_tif, town_store):
    from dask_jobqueue.local import LocalCluster

    with (
        LocalCluster(
            cores=2,
            processes=1,
            memory="4GB",
            nanny=False,
            scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
            worker_extra_args=list(LOOPBACK_ARGUMENTS),
        ) as cluster,
        distributed.Client(cluster),
    ):
        cluster.scale(jobs=1)
        store = urbanchunks.ingest(town_tif, wait=60)
        result = urbanchunks.cluster(store, wait=60)
    assert result.threads == 0
    assert len(result.worker_peak_memory_bytes) == 1
    assert_array_equal(
        read_labels("clusters"), read_labels(urbanchunks.cluster(town_store, "b").location)
    )
