"""Runs in this process: their ports, their dashboard, and what they leave of dask's settings."""

import copy
import json
import operator
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import dask
import dask.array as da
import psutil
import pytest
from dask.callbacks import Callback
from factories import read_labels, write_file
from in_process import run_cli
from numpy.testing import assert_array_equal
from processes import wait_until

import urbanchunks
from urbanchunks.engine.data import reduction
from urbanchunks.engine.runtime import executor, scheduling
from urbanchunks.engine.runtime.cluster_scheduler import ClusterScheduler
from urbanchunks.engine.runtime.job_status import JobStatus, publish_status
from urbanchunks.engine.runtime.local_cluster import start_local_cluster
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.runtime.progress import Progress
from urbanchunks.engine.runtime.resources import Resources


def get_listening_addresses():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def fetch(port, path, data=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}{path}", data, timeout=20) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, b""


@pytest.mark.slow
def test_local_run_listens_only_for_browsers_on_loopback():
    import distributed

    api = {"distributed.scheduler.http.routes": ["distributed.http.scheduler.api"]}
    with socket.create_server(("127.0.0.1", 0)) as busy, dask.config.set(api):
        before = get_listening_addresses()
        occupied_port = busy.getsockname()[1]
        with (
            executor.Executor(Resources(dashboard=f":{occupied_port}")) as job,
            job.start_scheduler(MemoryEstimate(MB), []),
        ):
            opened = get_listening_addresses() - before
            assert {address.ip for address in opened} == {"127.0.0.1"}
            for _, port in opened:  # each speaks HTTP, so none is dask's own protocol
                assert fetch(port, "/api/v1/retire_workers", b"{}")[0] in (404, 405)
                assert fetch(port, f"/proxy/{port}/127.0.0.1/status")[0] == 404
            port = int(job.dashboard_url.removeprefix("http://127.0.0.1:").removesuffix("/status"))
            assert port != occupied_port
            assert fetch(port, "/status")[0] == 200
            identity = json.loads(fetch(port, "/json/identity.json")[1])
            addresses = [identity["address"], *identity["workers"]]
            assert [address[:19] for address in addresses] == ["inproc://127.0.0.1/"] * 2
            assert (
                job.run_tasks("ask", [partial(_get_worker_address, distributed.get_worker)])
                == addresses[1:]
            )
    assert get_listening_addresses() <= before


def _get_worker_address(get_worker):
    return get_worker().address


def test_short_job_starts_no_dashboard(town_store, monkeypatch):
    monkeypatch.setattr(executor, "DASHBOARD_DELAY_S", 600)
    assert "Dashboard" not in run_cli("cluster", town_store, "--dashboard", "auto").stderr


@pytest.fixture
def free_dashboard(monkeypatch):
    monkeypatch.setattr(executor, "_DEFAULT_DASHBOARD_ADDRESS", "127.0.0.1:0")


class TaskLog:
    """Records each task's start and end, and makes the dashboard due at the fifth start."""

    def __init__(self, path):
        self.path = path

    def read_events(self):
        return self.path.read_text().split()

    def append_event(self, event):
        with self.path.open("a") as file:
            file.write(f"{event}\n")

    def run_task(self, index, failing_indices=()):
        """Return `index`, and whether the task ran on the dashboard's worker."""
        self.append_event(index)
        wait_until(lambda: len(self.read_events()) >= 3)  # so that three tasks overlap
        if index == 4:
            executor.DASHBOARD_DELAY_S = 0
        if index >= 5:  # keep the threads busy until the dashboard receives the pending tasks
            wait_until(lambda: "dashboard" in self.read_events())
            time.sleep(0.01)  # lets a task beyond the thread limit start
        self.append_event("end")
        if index in failing_indices:
            raise KeyError("task failed")
        return index, is_on_worker()


def is_on_worker():
    import distributed

    try:
        return bool(distributed.get_worker())
    except ValueError:
        return False


@pytest.fixture
def task_log(free_dashboard, monkeypatch, tmp_path):
    task_log = TaskLog(tmp_path / "log")

    def record_submission(submit):
        def submit_tasks(*arguments):
            task_log.append_event("dashboard")
            return submit(*arguments)

        return submit_tasks

    monkeypatch.setattr(executor, "DASHBOARD_DELAY_S", 600)
    for name in ("run_tasks", "submit_local_task"):
        submit = getattr(ClusterScheduler, name)
        monkeypatch.setattr(ClusterScheduler, name, record_submission(submit))
    return task_log


@contextmanager
def start_job(**options):
    with (
        executor.Executor(Resources(**options)) as job,
        job.start_scheduler(MemoryEstimate(MB), []),
    ):
        yield job


def test_run_moves_pending_tasks_to_dashboard_within_thread_limit(task_log):
    with start_job(dashboard="auto", workers=3) as job:
        results = job.run_tasks("log", [partial(task_log.run_task, index) for index in range(32)])
    indices, on_worker = zip(*results, strict=True)
    events = [event for event in task_log.read_events() if event != "dashboard"]
    assert indices == tuple(range(32))
    assert sorted(int(event) for event in events if event != "end") == list(range(32))
    assert 24 <= sum(on_worker) <= 27
    assert max(accumulate(-1 if event == "end" else 1 for event in events)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("failing_indices", [[0], [5], range(20, 1000)])
def test_run_raises_task_error_and_skips_pending_tasks(task_log, failing_indices):
    tasks = [partial(task_log.run_task, index, failing_indices) for index in range(1000)]
    task_log.append_event("dashboard")
    with (
        pytest.raises(KeyError, match="task failed"),
        start_job(dashboard="auto", workers=3) as job,
    ):
        job.run_tasks("log", tasks)
    events = task_log.read_events()
    assert events.count("end") == sum(map(str.isdecimal, events)) < 1000


def test_dashboard_starts_during_graph_and_runs_its_pending_tasks(task_log):
    lock = threading.Lock()  # cannot be pickled
    counter = iter(range(32))
    graph = [dask.delayed(lambda _: task_log.run_task(next(counter)))(lock) for _ in range(32)]
    with start_job(dashboard="auto", workers=3):
        compute_graph = scheduling.get_scheduler().compute_graph
        indices, on_worker = zip(*dask.compute(*graph, scheduler=compute_graph), strict=True)
        assert dask.delayed(is_on_worker)().compute(scheduler=compute_graph)
    events = [event for event in task_log.read_events() if event != "dashboard"]
    assert sorted(indices) == list(range(32))
    assert 24 <= sum(on_worker) <= 27
    assert max(accumulate(-1 if event == "end" else 1 for event in events)) == 3


@pytest.mark.slow
def test_dashboard_serves_status_only_while_job_runs():
    def get_stages():
        return [job["stage"] for job in json.loads(fetch(port, "/urbanchunks.json")[1])["jobs"]]

    with start_local_cluster(1, ":0") as client:
        port = urllib.parse.urlsplit(client.dashboard_link).port
        for stage in ("Fit centres", "Label samples"):
            with publish_status(client, partial(JobStatus, stage=stage, activity="", gauges=[])):
                wait_until(lambda stage=stage: get_stages() == [stage])
            assert get_stages() == []
        assert fetch(port, "/status")[1].count(b'id="urbanchunks-jobs"') == 1


def test_reduction_progress_counts_every_task(monkeypatch):
    updates = []
    monkeypatch.setattr(Progress, "update", lambda _, *counts: updates.append(counts))
    with start_job():
        reduction.reduce_chunks("sum", range(20), abs, operator.add, chunk_bytes=1 << 30)
    task_count = updates[-1][1]
    assert task_count >= 20
    assert updates[1:] == [(count + 1, task_count) for count in range(task_count)]


DASHBOARD_SCRIPT = """
import os, socket, warnings
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.runtime.resources import Resources

def reject_connection(_socket, address):
    if address[0] != "127.0.0.1":
        print("connection to", address, flush=True)
        os._exit(1)
    connect(_socket, address)

connect, socket.socket.connect = socket.socket.connect, reject_connection
warnings.simplefilter("error", UserWarning)
with socket.create_server(("127.0.0.1", 0)) as server:
    with Executor(Resources(dashboard=f":{server.getsockname()[1]}")) as job:
        with job.start_scheduler(MemoryEstimate(1), []):
            print(job.run_tasks("zero", [int]))
"""


@pytest.mark.slow
def test_dashboard_on_busy_port_neither_warns_nor_connects_outside_loopback():
    command = [sys.executable, write_file("job.py", DASHBOARD_SCRIPT)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.stdout == "[0]\n", process.stderr


def test_dashboard_start_does_not_suppress_warnings_of_other_threads(monkeypatch):
    import distributed

    def create_cluster(create=distributed.LocalCluster, **options):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(warnings.warn, "from another thread").result()
        return create(**options)

    monkeypatch.setattr(distributed, "LocalCluster", create_cluster)
    with pytest.warns(UserWarning, match="from another thread"), start_job(dashboard=":0"):
        pass


@pytest.mark.slow
def test_long_job_shows_its_dashboard_and_gives_same_labels(
    free_dashboard, town_tif, town_store, monkeypatch
):
    monkeypatch.setattr(executor, "DASHBOARD_DELAY_S", 0.02)
    for arguments in (("ingest", town_tif), ("cluster",)):
        assert (
            run_cli(*arguments, "--dashboard", "auto").stderr.count("Dashboard: http://127.0.0.1:")
            == 1
        )
    urbanchunks.cluster(town_store, "plain")
    assert_array_equal(read_labels("clusters"), read_labels("plain"))


@pytest.mark.slow
@pytest.mark.parametrize("dashboard", ["off", ":0"])
def test_overlapping_calls_leave_dask_as_it_was(town_store, dashboard, monkeypatch):
    import distributed  # noqa: F401  (importing it adds its defaults to the settings)

    urbanchunks.cluster(town_store, "alone", dashboard=dashboard)
    both = threading.Barrier(2, timeout=60)
    stage = executor.Executor.start_stage
    seen = []

    def wait_at_barrier(job, name):
        if name == "Label samples":
            both.wait()
            seen.append((copy.deepcopy(dask.config.config), set(Callback.active)))
            both.wait()
        stage(job, name)

    monkeypatch.setattr(executor.Executor, "start_stage", wait_at_barrier)
    with Callback(start=lambda _: None), ThreadPoolExecutor(2) as pool:
        before = copy.deepcopy(dask.config.config), set(Callback.active)
        list(pool.map(partial(urbanchunks.cluster, town_store, dashboard=dashboard), "ab"))
        assert [*seen, (dask.config.config, Callback.active)] == [before] * 3
    assert da.ones(4, chunks=2).sum().compute() == 4
    for name in "ab":
        assert_array_equal(read_labels(name), read_labels("alone"))


KERNEL = """
import numpy as np
from urbanchunks.engine.kernels import jit, simd
from urbanchunks.engine.kernels.signatures import Array1D

@jit.kernel
def first(data: Array1D[np.int64]) -> int:
    return data[0]

print(first(np.array([7])), simd.REGISTER_BYTES)
"""


@pytest.mark.slow
def test_kernels_compile_for_target_cpu_without_writable_cache():
    # Nothing can be made below a file, even by root.
    nowhere = str(write_file("__pycache__", "").absolute() / "home")
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA", "NUMBA_CACHE_DIR"), nowhere)
    env = os.environ | homes | {"NUMBA_CPU_NAME": "generic"}
    completed = subprocess.run(
        [sys.executable, write_file("job.py", KERNEL)], env=env, capture_output=True, check=False
    )
    assert completed.stdout.split() == [b"7", b"16"], completed.stderr
