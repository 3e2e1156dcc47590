"""Compiles a job's kernels in background processes, if they are not in the disk cache yet.

numba compiles one function at a time in each process, so only processes can use the idle cores.
A lock for each kernel prevents duplicate work. With a warm cache, no process is started.
"""

import gc
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from subprocess import DEVNULL, PIPE
from typing import TYPE_CHECKING

import numpy as np

from urbanchunks.engine.kernels.compilation import compilation
from urbanchunks.engine.runtime.memory import MB
from urbanchunks.engine.runtime.monitor import Monitor

if TYPE_CHECKING:
    from urbanchunks.engine.kernels.jit import Kernel

type KernelVariant = tuple[Kernel, np.dtype]

PROCESS_BYTES = 280 * MB  # measured, with a margin


@contextmanager
def precompile_in_background(
    variants: Iterator[KernelVariant], max_processes: int, monitor: Monitor
) -> Iterator[None]:
    """Load the first of `variants`, and precompile the others after any cache miss.

    `variants` are in order of first use, and are not consumed further unless there is a miss. The
    processes compile in reverse order, while the job compiles in order. They are killed on exit.
    """
    first_variant = next(variants, None) if max_processes > 0 else None
    if first_variant is None:
        yield
        return
    with ExitStack() as stack:

        def start_processes(_is_compiling: bool) -> None:
            pending_variants = list(variants)[::-1]  # empty from the second call on
            for _ in range(min(max_processes, len(pending_variants))):
                process = stack.enter_context(_start_process(pending_variants))
                monitor.add_child(process.pid)

        with compilation.register_listener(start_processes):
            kernel, dtype = first_variant
            kernel.precompile(dtype)  # so that a miss comes before the job's first I/O
            yield


@contextmanager
def _start_process(variants: list[KernelVariant]) -> Iterator[subprocess.Popen[bytes]]:
    # multiprocessing would import the user's script again, unless it has a `__main__` guard.
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(
        command, bufsize=0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL
    ) as process:
        try:
            assert process.stdin is not None
            pickle.dump(variants, process.stdin)
            yield process
        finally:
            process.kill()


if __name__ == "__main__":
    gc.disable()  # garbage collection would take a tenth of this short process's run time
    for kernel, dtype in pickle.load(sys.stdin.buffer):
        kernel.precompile(dtype)
