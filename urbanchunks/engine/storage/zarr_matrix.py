"""A matrix in a zarr array, read in blocks of rows."""

import math
from typing import Any

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.cf_decoding import CfDecoder
from urbanchunks.engine.storage.row_reader import validate_matrix
from urbanchunks.engine.storage.zarr_inputs import AbsentChunkCheck, open_zarr_node
from urbanchunks.errors import UserError


class ZarrMatrix:
    """A `RowReader` for a zarr array.

    Uncompressed local chunks of whole rows are memory-mapped. Other chunks are read through zarr.
    """

    def __init__(self, array: Any, location: str = "", nodata: float | str | None = "none") -> None:
        self.array = array
        self.location = location
        self.stored_dtype = np.dtype(array.dtype)
        self.shape = validate_matrix(str(array.store_path), array.shape, self.stored_dtype)
        fill_value = float(array.fill_value or 0)
        nodata_values = [nodata] if isinstance(nodata, float) else []
        # In format 2, xarray keeps _FillValue as the array's fill value. 0 is also zarr's default.
        if fill_value and "_ARRAY_DIMENSIONS" in array.attrs:
            nodata_values.append(fill_value)
        self.decoder = CfDecoder.from_attributes(array.attrs, nodata_values, self.stored_dtype)
        self.dtype = self.decoder.get_decoded_dtype(self.stored_dtype)
        is_fill_ambiguous = (
            nodata != "none"
            and math.isfinite(fill_value)
            and fill_value not in self.decoder.nodata_values
        )
        self.absent_chunk_check = AbsentChunkCheck(array, location) if is_fill_ambiguous else None
        self.native_chunk_rows = max(array.read_chunk_sizes[0], default=1)
        self.native_chunk_bytes = self.native_chunk_rows * self.shape[1] * self.dtype.itemsize
        self.raw_chunk_directory, self.order = _get_raw_chunk_layout(array)

    @classmethod
    def open(cls, location: str, nodata: float | str | None = None) -> ZarrMatrix:
        """Open a zarr array, or the only 2-D array in a zarr group."""
        import zarr

        try:
            node = open_zarr_node(location)
        except (ValueError, OSError, KeyError) as error:
            raise UserError(f"Cannot read {location} as a zarr array: {error}") from error
        if isinstance(node, zarr.Array):
            return cls(node, location, nodata)
        matrices = {name: array for name, array in node.arrays() if array.ndim == 2}
        if len(matrices) != 1:
            names = ", ".join(sorted(matrices)) or "none"
            raise UserError(
                f"Name one 2-D array within the zarr group {location} (it has {names})."
            )
        name, array = matrices.popitem()
        return cls(array, f"{location}/{name}", nodata)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` up to `stop`."""
        return self.decoder.decode(self._read_stored(start, stop))

    def _read_stored(self, start: int, stop: int) -> np.ndarray:
        row_chunk_index, row_offset = divmod(start, self.native_chunk_rows)
        if self.raw_chunk_directory and row_offset + stop - start <= self.native_chunk_rows:
            path = self.raw_chunk_directory / self.array.metadata.encode_chunk_key(
                (row_chunk_index, 0)
            )
            if path.exists():
                data = filesystem.read_byte_array(str(path))
                if len(data) == math.prod(self.array.chunks) * self.stored_dtype.itemsize:
                    chunk = data.view(self.stored_dtype).reshape(
                        self.array.chunks, order=self.order
                    )
                    return chunk[row_offset : row_offset + stop - start]
        try:
            rows = np.asarray(self.array[start:stop])
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"A chunk of {self.array.store_path} in rows {start:,} to {stop:,} "
                f"is damaged: {error}"
            ) from error
        if self.absent_chunk_check:
            self.absent_chunk_check.check_values(rows, (start, 0)[: rows.ndim])
        return rows.reshape(stop - start, -1)


def _get_raw_chunk_layout(array: Any) -> tuple[Any, Any]:
    """Return the directory and memory order of uncompressed chunks, or (None, None)."""
    from zarr.storage import LocalStore

    try:
        if not isinstance(array.store, LocalStore) or array.chunks[1:] != array.shape[1:2]:
            return None, None
    except NotImplementedError:  # rectilinear chunks
        return None, None
    if array.ndim != 2 or array.compressors or array.filters or array.shards:
        return None, None
    directory = array.store.root.resolve() / array.path
    if array.metadata.zarr_format == 2:
        return directory, array.order
    is_raw = array.serializer.to_dict() == {"name": "bytes", "configuration": {"endian": "little"}}
    return (directory, "C") if is_raw and np.dtype(array.dtype).isnative else (None, None)
