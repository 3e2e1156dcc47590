"""Allocator tuning: freed memory is reused for the next chunk, and released after the job."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache

import numpy as np

_MAX_RECYCLED_BYTES = 31 << 20  # glibc adapts to blocks of up to 32 MiB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # the parameters of mallopt(3)
_DEFAULT_MMAP_THRESHOLD_BYTES = 128 << 10

release_callbacks: list[Callable[[], None]] = []  # each clears a cache that only one job can use


@cache
def raise_mmap_threshold() -> None:
    """Make glibc reuse freed arrays instead of returning their memory to the operating system.

    Otherwise each chunk's temporaries cause page faults, which cost half as much as the
    arithmetic. After freeing a large block, glibc retains twice its size (see M_MMAP_THRESHOLD
    in mallopt(3)). The block is never accessed, so on other allocators this has no cost.
    """
    np.empty(_MAX_RECYCLED_BYTES, np.uint8)


def set_worker_recycling(*, is_enabled: bool) -> None:
    """Set the thresholds that `raise_mmap_threshold` would, or else restore the worker's own.

    dask starts its workers with MALLOC_TRIM_THRESHOLD_, which stops glibc from adapting them.
    """
    trim_bytes = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if sys.platform != "linux" or not trim_bytes.isdecimal():
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # not musl
        mmap_bytes = _MAX_RECYCLED_BYTES if is_enabled else _DEFAULT_MMAP_THRESHOLD_BYTES
        mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
        mallopt(_M_TRIM_THRESHOLD, 2 * mmap_bytes if is_enabled else int(trim_bytes))


def release_memory() -> None:
    """Clear the caches, and return the memory that the allocators retain to the system."""
    for clear_cache in release_callbacks:
        clear_cache()
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):  # not musl
        libc.malloc_trim(0)
