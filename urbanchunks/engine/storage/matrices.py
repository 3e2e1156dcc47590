"""Opening of matrices that are read in place: `.npy` files, zarr arrays and chunked arrays."""

from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Window
from urbanchunks.engine.storage.npy_matrix import NpyMatrix
from urbanchunks.engine.storage.row_reader import RowReader
from urbanchunks.engine.storage.zarr_matrix import ZarrMatrix


@dataclass(frozen=True)
class ChunkedMatrix:
    """A `RowReader` for a 2-D `ChunkedArray`."""

    array: ChunkedArray
    shape: tuple[int, int]
    dtype: np.dtype
    native_chunk_rows: int = 1

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` up to `stop`."""
        return self.array.read_window(Window(start, 0, stop - start, self.shape[1]))


def is_memory_mapped(matrix: RowReader) -> bool:
    """Return whether `matrix` is in local, uncompressed files, so that caching it gains nothing."""
    if isinstance(matrix, ZarrMatrix):
        return bool(matrix.raw_chunk_directory)
    return isinstance(matrix, NpyMatrix) and not filesystem.is_url(matrix.location)


def open_matrix(location: str) -> RowReader:
    """Open a `.npy` file or a zarr array."""
    if filesystem.get_suffix(location) == ".npy":
        return NpyMatrix.open(location)
    return ZarrMatrix.open(location)
