"""Rows that are stored narrower than float32, and are widened as late as possible."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from urbanchunks.engine.kernels import widening
from urbanchunks.engine.kernels.buffers import get_contiguous_view

type Rows = np.ndarray | NarrowRows


@dataclass(frozen=True)
class NarrowRows:
    """A float32 matrix that `np.asarray` computes.

    The kernels for long rows widen one at a time in the cache instead, which is nearly free.
    """

    stored: np.ndarray
    conversion: widening.Conversion

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and features."""
        return self.stored.shape

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, row_indices: np.ndarray | slice) -> np.ndarray:
        return np.asarray(NarrowRows(self.stored[row_indices], self.conversion))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values, dtype, copy=copy)

    @cached_property
    def _values(self) -> np.ndarray:
        source, is_transposed = get_contiguous_view(self.stored)
        out = np.empty(source.shape, np.float32)
        if out.size:
            widening.widen_rows(source.view(np.uint8), self.conversion, out)
        return out.T if is_transposed else out


def prepare_kernel_rows(rows: Rows, dtype: np.dtype) -> tuple[np.ndarray, widening.Conversion]:
    """Return the `x` and `conversion` of a kernel that reads contiguous rows of `dtype`.

    For narrow rows, `x` gives only their shape and addresses, so one compiled variant reads both.
    """
    if isinstance(rows, NarrowRows) and dtype == np.float32 and has_contiguous_rows(rows):
        first_bytes = rows.stored.view(np.uint8)[:, : dtype.itemsize]
        return np.broadcast_to(first_bytes.view(dtype), rows.shape), rows.conversion
    x = np.asarray(rows, dtype)
    return x if has_contiguous_rows(x) else np.ascontiguousarray(x), widening.NO_CONVERSION


def has_contiguous_rows(rows: Rows) -> bool:
    """Return whether the features of each row are adjacent in memory."""
    stored = rows.stored if isinstance(rows, NarrowRows) else rows
    return bool(stored.strides[1] == stored.itemsize)
