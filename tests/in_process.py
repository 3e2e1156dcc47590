"""Runs commands without the start-up cost of a new interpreter."""

import io
import itertools
import json
import multiprocessing
import re
import signal
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import SimpleNamespace

from urbanchunks.cli.main import main
from urbanchunks.engine.storage import filesystem


def run_cli(*arguments, exit_code=0):
    """Run a command in this process, and return its `stdout` and `stderr`."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        actual_exit_code = main(list(map(str, arguments)))
    assert actual_exit_code == exit_code, stderr.getvalue()
    return SimpleNamespace(stdout=stdout.getvalue(), stderr=stderr.getvalue())


def run_cli_json(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def suspend_at_checkpoint(checkpoint_count):
    """Make this process suspend itself once it has written `checkpoint_count` checkpoints.

    A signal from another process would arrive at a point that depends on the machine's load.
    """
    write_json, counter = filesystem.write_json, itertools.count(1)

    def write_and_suspend(location, *arguments, **options):
        write_json(location, *arguments, **options)
        is_checkpoint = re.search(r"/\.work/(done/|checkpoint-)", location)
        if is_checkpoint and next(counter) == checkpoint_count:
            signal.raise_signal(signal.SIGSTOP)

    filesystem.write_json = write_and_suspend


def _run_until_checkpoint(checkpoint_count, arguments):
    suspend_at_checkpoint(checkpoint_count)
    main([*map(str, arguments), "-q"])


@contextmanager
def fork_command(*arguments, checkpoint_count):
    """Start a command that suspends itself at a checkpoint, and kill it on exit.

    Its process is forked from a server with preloaded imports.
    """
    context = multiprocessing.get_context("forkserver")
    modules = ("api.ingest", "gis.ingest.job", "gis.readers.ascii_grid")
    context.set_forkserver_preload(["pytest", "zarr", *(f"urbanchunks.{m}" for m in modules)])
    process = context.Process(target=_run_until_checkpoint, args=(checkpoint_count, arguments))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
