"""Rasters stored in strips or large blocks, which are decoded once into scratch chunks.

Read by windows, each block would be decoded again for every window that it meets.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from urbanchunks.engine.limits import CHUNK_SIDE, get_max_chunk_rows
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.readers.tile import ChunkedTileReader, DecodeJob, Tile

_MAX_WINDOWS_PER_BLOCK_SIDE = 2  # above this, a cached copy costs less than repeated decoding
_VALUES_PER_DECODE_STEP = 2 << 20  # decoded at once, where the blocks are smaller
_BYTES_PER_VALUE = 16  # as stored, as float32, and in masks and chunks
_MIN_CHUNK_COLUMNS = 16
# Some formats can only be decoded from their start, so the job count per file is limited.
_MAX_JOBS_PER_FILE = 8
_MIN_STEPS_PER_JOB = 2


class BlockReader(Protocol):
    """Bands of a file that can be kept open while several windows are read."""

    @property
    def band_count(self) -> int:
        """The number of bands."""

    def open_dataset(self) -> AbstractContextManager[Any]:
        """Open the file."""

    def read_from_dataset(self, dataset: Any, window: Window) -> np.ndarray:
        """Return (band, row, column) from the open file."""

    def split_bands(self, bands_per_group: int) -> Sequence[BlockReader]:
        """Return the bands in groups of about `bands_per_group`."""


@dataclass(frozen=True)
class RasterBlockLayout:
    """The storage blocks of a raster, each of which is decoded as a unit."""

    shape: tuple[int, int]
    decoder_bytes: int  # memory that the library uses to decode one block
    is_sequential: bool = False  # whether blocks have no random access, as in a zip

    @property
    def task_bytes(self) -> int:
        """The memory that one task needs to read the blocks."""
        return self.decoder_bytes + _BYTES_PER_VALUE * max(
            math.prod(self.shape), _VALUES_PER_DECODE_STEP
        )

    def add_block_cache(self, tile: Tile, reader: BlockReader, scratch_directory: str) -> Tile:
        """Return `tile`, reading through chunks in `scratch_directory` if its blocks are large."""
        window_side = min(
            CHUNK_SIDE, math.isqrt(get_max_chunk_rows(reader.band_count, np.dtype("f4")))
        )
        if (
            max(tile.shape if self.is_sequential else self.shape)
            <= _MAX_WINDOWS_PER_BLOCK_SIDE * window_side
        ):
            return tile
        groups = reader.split_bands(max(1, _VALUES_PER_DECODE_STEP // math.prod(self.shape)))
        step, chunk = self._plan_decode_shapes(tile.shape, groups[0].band_count, window_side)
        arrays = [
            ChunkedArray(
                f"{scratch_directory}/{index}",
                (group.band_count, *tile.shape),
                (group.band_count, *chunk),
            )
            for index, group in enumerate(groups)
        ]
        steps = max(_MIN_STEPS_PER_JOB, math.ceil(tile.shape[0] / step[0] / _MAX_JOBS_PER_FILE))
        decode = partial(_decode_window, list(zip(groups, arrays, strict=True)), step)
        jobs = tile.full_window.iter_subwindows(steps * step[0], tile.shape[1])
        return replace(
            tile,
            reader=ChunkedTileReader(tuple(arrays)),
            decode_jobs=tuple(DecodeJob(job, partial(decode, job)) for job in jobs),
        )

    def _plan_decode_shapes(
        self, shape: tuple[int, int], band_count: int, window_side: int
    ) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the shape of the whole blocks to decode at once, and of chunks that tile it."""
        (rows, columns) = self.shape
        (height, width) = shape
        max_rows = _VALUES_PER_DECODE_STEP // (band_count * width)
        rows = min(height, rows * max(1, min(max_rows, window_side) // rows))
        chunk_columns = max(_MIN_CHUNK_COLUMNS, CHUNK_SIDE**2 // (rows * band_count))
        if columns >= width or rows <= max_rows:
            return (rows, width), (rows, min(width, chunk_columns))
        divisor = math.gcd(columns, CHUNK_SIDE // 2)
        return (rows, columns), (rows, divisor if divisor >= _MIN_CHUNK_COLUMNS else columns)


def _decode_window(
    groups: list[tuple[BlockReader, ChunkedArray]], step_shape: tuple[int, int], window: Window
) -> None:
    with groups[0][0].open_dataset() as dataset:
        for part in window.iter_subwindows(*step_shape):
            for reader, array in groups:
                values = reader.read_from_dataset(dataset, part)
                for block in part.iter_block_indices(*array.chunks[1:]):
                    chunk = values[:, *array.get_chunk_window(block).to_slices(part)]
                    if not np.isnan(chunk).all():
                        array.write_chunk((0, *block), chunk)
