"""A matrix in a `.npy` file, memory-mapped in blocks of rows."""

import math
from dataclasses import dataclass
from typing import IO

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.row_reader import validate_matrix
from urbanchunks.errors import UserError


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read a `.npy` file's shape, whether it is in Fortran order, and its dtype."""
    npy = np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)


@dataclass(frozen=True)
class NpyMatrix:
    """A `RowReader` for a `.npy` file."""

    location: str
    shape: tuple[int, int]
    dtype: np.dtype
    is_fortran_order: bool
    data_offset_bytes: int
    native_chunk_rows: int = 1

    @classmethod
    def open(cls, location: str) -> NpyMatrix:
        """Read the header, and raise `UserError` if the file is invalid or truncated."""
        file_system = filesystem.get_filesystem(location)
        try:
            with file_system.open(location, "rb") as file:
                header, offset = read_npy_header(file), file.tell()
        except (ValueError, OSError) as error:
            raise UserError(f"Cannot read {location} as a .npy file: {error}") from error
        shape, is_fortran_order, dtype = header
        rows_and_features = validate_matrix(location, shape, dtype)
        expected_bytes = math.prod(shape) * dtype.itemsize
        actual_bytes = file_system.size(location) - offset
        if actual_bytes < expected_bytes:
            raise UserError(
                f"{location} is cut short: it has {actual_bytes:,} "
                f"of {expected_bytes:,} data bytes."
            )
        return cls(location, rows_and_features, dtype, is_fortran_order, offset)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` up to `stop`."""
        rows, width = self.shape
        size = self.dtype.itemsize

        def read_elements(first: int, count: int) -> np.ndarray:
            return filesystem.read_byte_array(
                self.location, self.data_offset_bytes + first * size, count * size
            )

        if not self.is_fortran_order:
            return (
                read_elements(start * width, (stop - start) * width)
                .view(self.dtype)
                .reshape(-1, width)
            )
        columns = np.empty((width, stop - start), self.dtype)
        for j, column in enumerate(columns):
            column[:] = read_elements(j * rows + start, stop - start).view(self.dtype)
        return columns.T
