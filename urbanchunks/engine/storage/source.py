"""Sample sources that are clustered in place: stores, `.npy` files and plain zarr arrays."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunk_cache import read_cached
from urbanchunks.engine.storage.chunked_array import ChunkedArray, MemoryOrder, get_fill_value
from urbanchunks.engine.storage.encoding import Packing
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.fingerprints import compute_file_fingerprint
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.inventory import SCRATCH_DIRECTORY
from urbanchunks.engine.storage.matrices import is_memory_mapped, open_matrix
from urbanchunks.engine.storage.output_transaction import get_unfinished_error
from urbanchunks.engine.storage.row_reader import (
    RowReader,
    get_matrix_chunk_rows,
    get_working_dtype,
)
from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import UserError

_DECODED_COPIES = 3  # for a chunk that is not memory-mapped: raw, decoded and cast to float
_FLOAT_TYPES = ("f4", "f8")


@dataclass(frozen=True, kw_only=True)
class SampleSource:
    """The location, layout and chunk reader of a set of samples."""

    location: str
    features: Features
    fingerprint: str  # changes when the samples do
    stored_dtype: np.dtype
    shape: tuple[int, ...]  # of the samples: (rows,) or (y, x)
    chunks: tuple[int, ...]  # the chunk shape, over the same axes as `shape`
    order: MemoryOrder = "C"  # the order in which a chunk's cells are flattened to rows
    chunk_ids: list[int]  # of the chunks that hold samples
    read_chunk: Callable[[int], np.ndarray]  # a chunk's stored (rows, features), in file order
    chunk_copy_count: int  # the copies of a chunk that are in memory during a read
    packing: Packing | None = None
    store: Store | None = None

    @property
    def dtype(self) -> np.dtype:
        """The floating-point dtype used for computation."""
        return get_working_dtype(self.stored_dtype)

    @property
    def grid(self) -> Grid | None:
        """The grid, if the samples are its cells."""
        return self.store.grid if self.store and len(self.shape) == 2 else None

    @property
    def display_name(self) -> str:
        """The name used in messages. For a temporary store, that of its first input."""
        temporary = self.store and f"/{SCRATCH_DIRECTORY}/" in self.location
        return self.store.sources[0] if self.store and temporary else self.location

    @property
    def chunk_rows(self) -> int:
        """The number of samples per chunk, including padding."""
        return math.prod(self.chunks)

    def create_per_sample_array(
        self, location: str, dtype: str, values_per_sample: int = 0
    ) -> ChunkedArray:
        """Return an unwritten array that is chunked like the samples.

        A positive `values_per_sample` adds an axis of that length: first on a grid, otherwise last.
        """
        extra = (values_per_sample,) * (values_per_sample > 0)
        if self.grid:
            shape, chunks = extra + self.shape, extra + self.chunks
        else:
            shape, chunks = self.shape + extra, self.chunks + extra
        return ChunkedArray(location, shape, chunks, dtype, self.order, get_fill_value(dtype))


def _read_store_chunk(array: ChunkedArray, chunk_id: int) -> np.ndarray:
    chunk = array.read_chunk(array.get_chunk_index(chunk_id))
    if chunk.ndim == 3:
        return chunk.reshape(len(chunk), -1, order=array.order).T
    return chunk[: array.shape[0] - chunk_id * len(chunk)] if array.is_complete else chunk


def _read_matrix_chunk(matrix: RowReader, rows_per_chunk: int, chunk_id: int) -> np.ndarray:
    return matrix.read(
        chunk_id * rows_per_chunk, min((chunk_id + 1) * rows_per_chunk, matrix.shape[0])
    )


def _read_cached_chunk(
    read_chunk: Callable[[int], np.ndarray], source_key: tuple[str, str], chunk_id: int
) -> np.ndarray:
    return read_cached((*source_key, chunk_id), partial(read_chunk, chunk_id))


def create_store_source(store: Store) -> SampleSource:
    """Return the `SampleSource` that reads the features of `store`."""
    array = store.sample_array
    axes = slice(1, None) if len(array.shape) == 3 else slice(1)
    return SampleSource(
        location=store.location,
        features=store.features,
        fingerprint=store.fingerprint,
        stored_dtype=np.dtype(array.dtype),
        shape=array.shape[axes],
        chunks=array.chunks[axes],
        order=array.order,
        chunk_ids=sorted(
            array.get_chunk_id(chunk_info.chunk_index)
            for chunk_info in array.chunk_infos
            if chunk_info.valid_count
        ),
        read_chunk=partial(_read_store_chunk, array),
        chunk_copy_count=1
        if array.is_memory_mapped and array.dtype[1:] in _FLOAT_TYPES
        else _DECODED_COPIES,
        packing=array.packing,
        store=store,
    )


def is_sample_source(location: str) -> bool:
    """Return whether a location can be clustered in place, with no ingest."""
    metadata_locations = (
        f"{location}/{metadata_file}" for metadata_file in (".zarray", ".zgroup", "zarr.json")
    )
    if filesystem.get_suffix(location) == ".npy":
        return filesystem.exists(location)
    return bool(get_unfinished_error(location)) or any(map(filesystem.exists, metadata_locations))


def open_source(user_location: filesystem.Location) -> SampleSource:
    """Open a store, a `.npy` file or a 2-D zarr array."""
    location = filesystem.resolve_location(user_location)
    if store := Store.open_if_store(location):
        return create_store_source(store)
    if not is_sample_source(location):
        raise UserError(
            f"{user_location} is not a store, a .npy file or a zarr array. "
            "Run `urbanchunks ingest` on it."
        )
    matrix = open_matrix(location)
    rows = get_matrix_chunk_rows(matrix)
    fingerprint = compute_file_fingerprint(location)
    read_chunk = partial(_read_matrix_chunk, matrix, rows)
    if not (is_mapped := is_memory_mapped(matrix)):
        read_chunk = partial(_read_cached_chunk, read_chunk, (location, fingerprint))
    return SampleSource(
        location=location,
        features=Features.from_column_count(matrix.shape[1]),
        fingerprint=fingerprint,
        stored_dtype=matrix.dtype,
        shape=matrix.shape[:1],
        chunks=(rows,),
        chunk_ids=list(range(math.ceil(matrix.shape[0] / rows))),
        read_chunk=read_chunk,
        chunk_copy_count=1 if is_mapped and matrix.dtype in _FLOAT_TYPES else _DECODED_COPIES,
    )


def check_source_unchanged(source: SampleSource) -> None:
    """Raise `UserError` if the fingerprint of `source` changed since it was opened."""
    store = Store.open_if_store(source.location) if source.store else None
    if (
        store.fingerprint if store else compute_file_fingerprint(source.location)
    ) != source.fingerprint:
        raise UserError(f"{source.location} changed during the run. Run the command again.")
