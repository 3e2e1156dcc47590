"""Allocation of large arrays on huge pages."""

import math

import numpy as np

_HUGE_PAGE_BYTES = 2 << 20


def allocate_uninitialised(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array, aligned to huge pages if it is large.

    dask's worker processes return freed memory to the operating system immediately. Faulting it in
    again as small pages would cost more than the kernel. NumPy requests huge pages from Linux for
    arrays of at least two huge pages.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE_BYTES // 4:
        return np.empty(shape, dtype)
    pool = np.empty((math.ceil(size / _HUGE_PAGE_BYTES) + 1) * _HUGE_PAGE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, pool, -pool.ctypes.data % _HUGE_PAGE_BYTES)
