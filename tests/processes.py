"""Runs real commands, schedulers and servers, all on loopback."""

import http.server
import json
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import distributed
import pytest

import urbanchunks

COMMAND = [sys.executable, "-m", "urbanchunks"]


def run_command(*arguments, exit_code=0, **options):
    completed = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
        **options,
    )
    assert completed.returncode == exit_code, completed.stderr
    assert "Traceback" not in completed.stderr
    return completed


def run_command_json(*arguments, **options):
    return json.loads(run_command(*arguments, "--json", **options).stdout)


NO_DASHBOARD = ("--dashboard", "off")
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or limits")


def start_command(*arguments):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_chunk_checksums(store):
    urbanchunks.info(store, verify=True)
    return json.loads(Path(store, "manifest.json").read_text())["arrays"]


LOOPBACK_ARGUMENTS = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_module(*arguments, python=sys.executable, **options):
    null_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [python, "-m", *map(str, arguments)], **null_streams, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serve_directory(directory):
    """Serve `directory` over HTTP, and yield the port."""
    handler = partial(QuietFileHandler, directory=directory)
    with run_server(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        yield server.server_port


class QuietFileHandler(http.server.SimpleHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # a client that needs only the headers disconnects
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def run_server(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class CountingRelay(socketserver.ThreadingTCPServer):
    """Relays connections from `url` to `target_port`, and records the sizes of the responses."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.target_port, self.block_sizes = target_port, []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def finish_request(self, request, _):
        with socket.create_connection(("127.0.0.1", self.target_port)) as target, suppress(OSError):
            while True:
                source = select.select([request, target], [], [])[0][0]
                if not (block := source.recv(1 << 20)):
                    return
                if source is target:
                    self.block_sizes.append(len(block))
                (request if source is target else target).sendall(block)


def measure_size(*directories):
    paths = (path for directory in directories for path in Path(directory).rglob("*"))
    return sum(path.stat().st_size for path in paths if path.is_file())


class DaskCluster(ExitStack):
    """`dask scheduler` and `dask worker`, started in a separate directory."""

    def start_scheduler(self, directory, **options):
        self.directory = directory
        self.scheduler_file = directory / "scheduler.json"
        self.address = f"tcp://127.0.0.1:{(port := find_free_port())}"
        command = (
            "dask",
            "scheduler",
            "--port",
            port,
            "--scheduler-file",
            self.scheduler_file,
            *LOOPBACK_ARGUMENTS,
        )
        self.scheduler = self.enter_context(run_module(*command, cwd=directory, **options))
        wait_until(self.scheduler_file.exists)
        self.client = self.enter_context(distributed.Client(self.address, set_as_default=False))
        return self

    def start_worker(self, *arguments, **options):
        return self.start_workers(1, *arguments, **options)[0]

    def start_workers(self, count, *arguments, **options):
        worker_count = len(self.client.nthreads())
        command = (
            "dask",
            "worker",
            self.address,
            "--nthreads",
            1,
            "--no-nanny",
            *LOOPBACK_ARGUMENTS,
            *arguments,
        )
        options = {"cwd": self.directory} | options
        processes = [self.enter_context(run_module(*command, **options)) for _ in range(count)]
        self.client.wait_for_workers(worker_count + count, timeout=60)
        return processes
