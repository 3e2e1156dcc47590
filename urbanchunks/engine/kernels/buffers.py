"""Allocation of arrays with the alignment and memory layout that the kernels require."""

import numpy as np

from urbanchunks.engine.kernels.jit import reshape, subroutine
from urbanchunks.engine.kernels.simd import CACHE_LINE_BYTES, VECTOR_BYTES

Array = np.ndarray
_PADDING_VALUES = (CACHE_LINE_BYTES + VECTOR_BYTES) // 4  # for alignment and one extra vector


@subroutine
def allocate_aligned(dtype: np.dtype, row_count: int, column_count: int) -> Array:
    """Return a zero-filled array aligned to a cache line. Also callable from kernels."""
    pool = np.zeros(row_count * column_count + _PADDING_VALUES, dtype)
    start = -np.intp(pool.ctypes.data) % CACHE_LINE_BYTES // pool.itemsize
    return reshape(pool[start:], (row_count, column_count))


def allocate_aligned_arrays(dtype: np.dtype, *shapes: tuple[int, ...]) -> tuple[Array, ...]:
    """Return a zero-filled, cache-line-aligned array for each of `shapes`."""
    return tuple(allocate_aligned(dtype, *shape) for shape in shapes)


def get_contiguous_view(x: Array) -> tuple[Array, bool]:
    """Return `x` or its transpose, whichever has contiguous rows, and whether it is transposed."""
    if x.strides[0] == x.itemsize:
        return x.T, True
    return (x if x.strides[1] == x.itemsize else np.ascontiguousarray(x)), False
