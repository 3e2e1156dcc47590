"""The protocol for matrices that are read in place, and their validation and chunking."""

from typing import Protocol

import numpy as np

from urbanchunks.engine.limits import MAX_FEATURES, get_max_chunk_rows
from urbanchunks.engine.storage.chunked_array import get_balanced_chunk_size
from urbanchunks.errors import UserError


class RowReader(Protocol):
    """A numeric matrix whose rows can be read by range, on any worker."""

    @property
    def shape(self) -> tuple[int, int]:
        """(rows, features)."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype as stored."""

    @property
    def native_chunk_rows(self) -> int:
        """The rows per stored chunk. Reads aligned to it decode each chunk only once."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` up to `stop`."""


def get_working_dtype(dtype: np.dtype) -> np.dtype:
    """Return float32 if it represents every value of `dtype` exactly, and otherwise float64."""
    return np.dtype("f4" if np.can_cast(dtype, "f4") else "f8")


def is_narrow_dtype(dtype: np.dtype) -> bool:
    """Return whether `dtype` is float16, or an 8- or 16-bit integer, in native byte order."""
    return dtype.kind in "iuf" and dtype.itemsize <= 2 and dtype.isnative


def validate_matrix(name: str, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, int]:
    """Return (rows, features). Raise `UserError` unless it is a 1-D or 2-D real array."""
    if dtype.kind not in "biuf":
        raise UserError(f"{name} holds {dtype} values, but only real numbers can be clustered.")
    if len(shape) not in (1, 2) or 0 in shape:
        raise UserError(f"{name} has shape {shape}, but a matrix of samples by features is needed.")
    rows, width = (*shape, 1)[:2]
    if width > MAX_FEATURES:
        raise UserError(f"{name} has {width:,} features, and the limit is {MAX_FEATURES:,}.")
    return rows, width


def get_matrix_chunk_rows(matrix: RowReader) -> int:
    """Return the number of rows per chunk when `matrix` is clustered in place."""
    dtype = matrix.dtype if is_narrow_dtype(matrix.dtype) else get_working_dtype(matrix.dtype)
    max_rows = get_max_chunk_rows(matrix.shape[1], dtype, matrix.shape[0])
    if matrix.native_chunk_rows == 1:
        return get_balanced_chunk_size(matrix.shape[0], max_rows)
    return min(
        max(1, max_rows // matrix.native_chunk_rows) * matrix.native_chunk_rows, matrix.shape[0]
    )
