"""Arrays stored as zarr chunk files. Uncompressed local chunks are memory-mapped."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple
from uuid import uuid4

import numpy as np

from urbanchunks.engine.allocation import allocate_uninitialised
from urbanchunks.engine.limits import choose_memory_order, get_max_chunk_rows
from urbanchunks.engine.storage import checksums, filesystem
from urbanchunks.engine.storage.chunk_cache import read_cached
from urbanchunks.engine.storage.documents import JsonObject, encode_document
from urbanchunks.engine.storage.encoding import (
    PACKED_DTYPE,
    Compression,
    Packing,
    create_codec,
)
from urbanchunks.engine.storage.grid import Window
from urbanchunks.engine.storage.schemas import ArraySchema

ChunkIndex = tuple[int, ...]
MemoryOrder = Literal["C", "F"]
_BLOCK_BYTES = 4 << 20  # fits the last-level cache; smaller blocks contend for the GIL


class ChunkInfo(NamedTuple):
    """The manifest entry of one chunk."""

    key: str
    size_bytes: int
    checksum: str
    valid_count: int

    @property
    def chunk_index(self) -> ChunkIndex:
        """The chunk's index along each axis."""
        return tuple(map(int, self.key.split(".")))


@dataclass(frozen=True)
class ChunkedArray:
    """One array of a zarr format 2 store. Each chunk is written in full by one task.

    A finished array has `chunk_info_by_key`. Each chunk is then verified against its `ChunkInfo`
    before it is returned, and a chunk without one is treated as missing data.
    """

    location: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str = "<f4"
    order: MemoryOrder = "C"
    fill_value: float = math.nan  # marks missing values. NaN in an integer array means it has none.
    chunk_info_by_key: Mapping[str, ChunkInfo] | None = field(default=None, repr=False)
    # Each chunk's checksum is verified once per `verification_id`.
    verification_id: str = field(default="", repr=False, compare=False)
    compression: Compression | None = None
    packing: Packing | None = None

    def with_chunk_infos(self, chunk_infos: Iterable[ChunkInfo]) -> ChunkedArray:
        """Return a copy that lists only `chunk_infos`, with a new `verification_id`."""
        chunk_info_by_key = {chunk_info.key: chunk_info for chunk_info in chunk_infos}
        return replace(self, chunk_info_by_key=chunk_info_by_key, verification_id=uuid4().hex)

    def select_chunks(self, chunk_indices: Iterable[ChunkIndex]) -> ChunkedArray:
        """Return a copy that lists only `chunk_indices`, which is cheap to send to a task."""
        if self.chunk_info_by_key is None:
            return self
        keys = map(self.get_chunk_key, chunk_indices)
        return replace(
            self,
            chunk_info_by_key={
                k: self.chunk_info_by_key[k] for k in keys if k in self.chunk_info_by_key
            },
        )

    def select_window_chunks(self, window: Window) -> ChunkedArray:
        """Return a copy that lists only the chunks that intersect `window`."""
        return self.select_chunks(self._list_intersecting_chunks(window))

    @property
    def chunk_infos(self) -> list[ChunkInfo]:
        """The `ChunkInfo` of each stored chunk."""
        return list((self.chunk_info_by_key or {}).values())

    @property
    def chunk_indices(self) -> list[ChunkIndex]:
        """The indices of the stored chunks, in row-major order."""
        return sorted(chunk_info.chunk_index for chunk_info in self.chunk_infos)

    @property
    def valid_count(self) -> int:
        """The number of valid cells or samples."""
        return sum(chunk_info.valid_count for chunk_info in self.chunk_infos)

    @cached_property
    def chunk_counts(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(-(-size // step) for size, step in zip(self.shape, self.chunks, strict=True))

    @cached_property
    def chunk_bytes(self) -> int:
        """The uncompressed size of every chunk."""
        return math.prod(self.chunks) * np.dtype(self.dtype).itemsize

    @property
    def is_complete(self) -> bool:
        """Whether it holds integers with no nodata value, so that its padding looks like data."""
        return np.dtype(self.dtype).kind != "f" and math.isnan(self.fill_value)

    @property
    def is_memory_mapped(self) -> bool:
        """Whether a chunk is used in place, rather than downloaded or decompressed."""
        return not (self.compression or filesystem.is_url(self.location))

    def get_chunk_index(self, chunk_id: int) -> ChunkIndex:
        """Convert the flat, row-major `chunk_id` to an index along each axis."""
        reversed_index = []
        for count in reversed(self.chunk_counts):
            chunk_id, position = divmod(int(chunk_id), count)
            reversed_index.append(position)
        return tuple(reversed(reversed_index))

    def get_chunk_id(self, chunk_index: ChunkIndex) -> int:
        """Return the flat, row-major ID of a chunk."""
        return int(np.ravel_multi_index(chunk_index, self.chunk_counts))

    def get_chunk_window(self, chunk_index: ChunkIndex) -> Window:
        """Return a chunk's window over the last two axes, excluding padding."""
        (rows, columns), (i, j) = self.chunks[-2:], chunk_index[-2:]
        height, width = self.shape[-2] - i * rows, self.shape[-1] - j * columns
        return Window(i * rows, j * columns, min(rows, height), min(columns, width))

    def get_chunk_key(self, chunk_index: ChunkIndex) -> str:
        """Return the name of a chunk's file."""
        return ".".join(map(str, chunk_index))

    def get_chunk_location(self, chunk_index: ChunkIndex) -> str:
        """Return the location of a chunk's file."""
        return f"{self.location}/{self.get_chunk_key(chunk_index)}"

    def read_chunk(self, chunk_index: ChunkIndex) -> np.ndarray:
        """Return a chunk with its padding. Raise `UserError` if it is not stored."""
        values = self.read_chunk_if_present(chunk_index)
        if values is None:
            raise checksums.make_corrupt_chunk_error(
                self.get_chunk_location(chunk_index), "is missing"
            )
        return values

    def read_chunk_if_present(self, chunk_index: ChunkIndex) -> np.ndarray | None:
        """Return a chunk's stored values with its padding, or None if it is not stored."""
        path = self.get_chunk_location(chunk_index)
        if self.chunk_info_by_key is None:
            try:
                data = self._decompress(filesystem.read_byte_array(path))
            except FileNotFoundError:
                return None
        elif chunk_info := self.chunk_info_by_key.get(self.get_chunk_key(chunk_index)):
            data = self._read_listed_chunk(path, chunk_info)
        else:
            return None
        checksums.check_size(path, len(data), self.chunk_bytes)
        return data.view(self.dtype).reshape(self.chunks, order=self.order)

    def _read_listed_chunk(self, path: str, chunk_info: ChunkInfo) -> np.ndarray:
        def load() -> np.ndarray:
            return self._decompress(
                checksums.read_verified_bytes(
                    path, chunk_info.size_bytes, chunk_info.checksum, self.verification_id
                )
            )

        if self.is_memory_mapped:
            return load()
        # Caching a local chunk costs as much as decompressing it, and many jobs read it only once.
        return read_cached(
            (path, chunk_info.checksum), load, admits_first_read=filesystem.is_url(path)
        )

    def _decompress(self, data: np.ndarray) -> np.ndarray:
        if not self.compression:
            return data
        return create_codec(self.compression).decode(
            data, allocate_uninitialised((self.chunk_bytes,), np.dtype(np.uint8))
        )

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """Return the values that `stored` represents, which is itself unless there is a packing."""
        return self.packing.unpack(stored) if self.packing else stored

    def _allocate_padding(self, shape: tuple[int, ...], order: MemoryOrder = "C") -> np.ndarray:
        return np.full(shape, 0 if self.is_complete else self.fill_value, self.dtype, order)

    def iter_chunk_blocks(self, chunk_index: ChunkIndex, column_count: int) -> Iterator[np.ndarray]:
        """Yield a memory-mapped chunk in blocks of shape (rows, `column_count`).

        See `checksums.iter_verified_blocks` for how the checksum is verified.
        """
        chunk_info = (self.chunk_info_by_key or {})[self.get_chunk_key(chunk_index)]
        row_bytes = column_count * np.dtype(self.dtype).itemsize
        path = self.get_chunk_location(chunk_index)
        checksums.check_size(path, chunk_info.size_bytes, self.chunk_bytes)
        size = math.ceil(_BLOCK_BYTES / row_bytes) * row_bytes
        for block in checksums.iter_verified_blocks(
            path, chunk_info.size_bytes, chunk_info.checksum, self.verification_id, size
        ):
            yield block.view(self.dtype).reshape(-1, column_count)

    def _list_intersecting_chunks(self, window: Window) -> list[ChunkIndex]:
        clipped_window = window.intersect(Window(0, 0, *self.shape[-2:]))
        leading = (0,) * (len(self.shape) - 2)
        return (
            [leading + block for block in clipped_window.iter_block_indices(*self.chunks[-2:])]
            if clipped_window
            else []
        )

    def read_window(self, window: Window) -> np.ndarray:
        """Return `window` of the last two axes, unpacked. An absent chunk is missing data."""
        values = self._allocate_padding((*self.shape[:-2], *window.shape))
        for index in self._list_intersecting_chunks(window):
            chunk, chunk_window = self.read_chunk_if_present(index), self.get_chunk_window(index)
            if chunk is not None and (part := chunk_window.intersect(window)):
                values[..., *part.to_slices(window)] = chunk[..., *part.to_slices(chunk_window)]
        return self.unpack(values)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return rows [`start`, `stop`) of an array that is chunked only along its first axis."""
        values = self._allocate_padding((stop - start, *self.shape[1:]))
        step, trailing = self.chunks[0], (0,) * (len(self.shape) - 1)
        for row_chunk_index in range(start // step, math.ceil(stop / step)):
            if (chunk := self.read_chunk_if_present((row_chunk_index, *trailing))) is not None:
                first = row_chunk_index * step
                low, high = max(start, first), min(stop, first + step)
                values[low - start : high - start] = chunk[low - first : high - first]
        return values

    def pad_chunk(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in a chunk's shape and memory order, padded with the fill value."""
        if values.shape == self.chunks:
            return np.asarray(values, self.dtype, self.order)
        padded = self._allocate_padding(self.chunks, self.order)
        padded[tuple(slice(size) for size in values.shape)] = values
        return padded

    def write_chunk(
        self, chunk_index: ChunkIndex, values: np.ndarray, valid_count: int = 0
    ) -> ChunkInfo:
        """Write a chunk of stored values, padding it with the fill value."""
        flat = self.pad_chunk(values).ravel(self.order)
        data = (
            create_codec(self.compression).encode(flat)
            if self.compression
            else flat.view(np.uint8).data
        )
        return ChunkInfo(
            self.get_chunk_key(chunk_index),
            len(data),
            checksums.write_with_checksum(self.get_chunk_location(chunk_index), data),
            valid_count,
        )

    def has_chunk_files(self) -> bool:
        """Return whether every listed chunk has a file. Over HTTP, only the first is checked."""
        keys = [chunk_info.key for chunk_info in self.chunk_infos]
        if filesystem.is_listable(self.location):
            return filesystem.list_entry_sizes(self.location).keys() >= set(keys)
        return all(filesystem.exists(f"{self.location}/{key}") for key in keys[:1])

    def check_chunk_sizes(self) -> None:
        """Raise an error if a chunk file is missing or has the wrong size. No chunk is read."""
        if not filesystem.is_listable(self.location):
            return
        sizes = filesystem.list_entry_sizes(self.location)
        for chunk_info in self.chunk_infos:
            if (size := sizes.get(chunk_info.key)) != chunk_info.size_bytes:
                checksums.check_size(
                    f"{self.location}/{chunk_info.key}", size, chunk_info.size_bytes
                )

    def to_schema(self) -> ArraySchema:
        """Return the stored form."""
        chunk_infos = {key: (size, digest, count) for key, size, digest, count in self.chunk_infos}
        return ArraySchema(
            self.shape,
            self.chunks,
            self.dtype,
            self.order,
            chunk_infos,
            self.compression,
            self.packing,
            self.is_complete,
        )

    def to_json(self) -> JsonObject:
        """Return the array's entry in `run.json`."""
        return encode_document(self.to_schema())

    @classmethod
    def from_schema(cls, location: str, schema: ArraySchema) -> ChunkedArray:
        """Convert from the stored form. `location` is the directory that contains the chunks."""
        chunk_info_by_key = {
            key: ChunkInfo(key, size, digest, count)
            for key, (size, digest, count) in schema.chunk_infos.items()
        }
        layout = schema.shape, schema.chunks, schema.dtype, schema.order
        fill_value = math.nan if schema.is_complete else get_fill_value(schema.dtype)
        packing = schema.packing and Packing(*schema.packing)
        return cls(
            location,
            *layout,
            fill_value,
            chunk_info_by_key,
            uuid4().hex,
            schema.compression,
            packing,
        )


def get_fill_value(dtype: str) -> float:
    """Return the nodata value of a stored array: NaN, or the maximum of an integer `dtype`."""
    return math.nan if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max


def get_balanced_chunk_size(size: int, max_chunk_size: int) -> int:
    """Return the chunk size that splits `size` most evenly into the fewest chunks.

    The result is at most `max_chunk_size`.
    """
    return -(-size // -(-size // max_chunk_size))


def create_matrix_array(
    location: str, row_count: int, n_features: int, dtype: np.dtype
) -> ChunkedArray:
    """Return an unwritten array of shape (`row_count`, `n_features`)."""
    chunks = (
        get_balanced_chunk_size(row_count, get_max_chunk_rows(n_features, dtype, row_count)),
        n_features,
    )
    order = choose_memory_order(n_features)
    return ChunkedArray(
        location, (row_count, n_features), chunks, dtype.newbyteorder("<").str, order
    )


def create_grid_array(
    location: str,
    window: Window,
    n_features: int,
    max_chunk_side: int,
    packing: Packing | None = None,
) -> ChunkedArray:
    """Return an unwritten array of shape (feature, y, x) that covers `window`."""
    dtype = PACKED_DTYPE if packing else "<f4"
    side = min(max_chunk_side, math.isqrt(get_max_chunk_rows(n_features, np.dtype(dtype))))
    chunks = (
        n_features,
        get_balanced_chunk_size(window.rows, side),
        get_balanced_chunk_size(window.columns, side),
    )
    order: MemoryOrder = "C" if choose_memory_order(n_features) == "F" else "F"
    return ChunkedArray(
        location,
        (n_features, *window.shape),
        chunks,
        dtype,
        order,
        get_fill_value(dtype),
        packing=packing,
    )
