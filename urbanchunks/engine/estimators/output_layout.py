"""Maps each chunk's samples to their positions in a lazy output."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from urbanchunks.engine.limits import CHUNK_BYTES, TYPICAL_CORE_COUNT
from urbanchunks.engine.storage.chunked_array import ChunkIndex, MemoryOrder

ChunkSizes = tuple[tuple[int, ...], ...]  # along each axis, as in dask
_MIN_BLOCK_COUNT = 3 * TYPICAL_CORE_COUNT  # so that the cores finish together


@dataclass(frozen=True)
class OutputLayout:
    """The chunks of some samples, numbered in row-major order."""

    chunk_sizes: ChunkSizes
    order: MemoryOrder  # in which a chunk's cells become rows
    # The shape of every chunk, if those at the edge are padded.
    padded_chunk_shape: tuple[int, ...] | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the samples."""
        return tuple(map(sum, self.chunk_sizes))

    @property
    def chunk_counts(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(map(len, self.chunk_sizes))

    @cached_property
    def _chunk_offsets(self) -> list[np.ndarray]:
        return [np.cumsum([0, *sizes]) for sizes in self.chunk_sizes]

    def write_chunk(self, destination: np.ndarray, chunk_id: int, rows: np.ndarray) -> None:
        """Copy `rows`, one for each sample and then any padding, into `destination`."""
        spans = zip(self._chunk_offsets, np.unravel_index(chunk_id, self.chunk_counts), strict=True)
        region = destination[tuple(slice(edges[i], edges[i + 1]) for edges, i in spans)]
        cells = region.shape[: len(self.chunk_sizes)]
        shape = self.padded_chunk_shape or cells
        padded = rows[: math.prod(shape)].reshape(shape + rows.shape[1:], order=self.order)
        region[...] = padded[tuple(map(slice, cells))]

    def plan_chunks_per_block(self, sample_bytes: int) -> ChunkIndex:
        """Return how many chunks a block of the output should join along each axis.

        On a cluster, a task costs more than labelling one chunk of a grid.
        """
        chunk_bytes = math.prod(sizes[0] for sizes in self.chunk_sizes) * sample_bytes
        max_count = min(
            CHUNK_BYTES // chunk_bytes, math.prod(self.chunk_counts) // _MIN_BLOCK_COUNT
        )
        steps = []
        for count in reversed(self.chunk_counts):
            steps.append(max(1, min(count, max_count)))
            max_count //= steps[-1]
        return tuple(reversed(steps))

    def get_block_sizes(self, chunks_per_block: ChunkIndex) -> ChunkSizes:
        """Return the sizes of the blocks formed by joining the given numbers of chunks."""
        return tuple(
            tuple(sum(sizes[offset : offset + step]) for offset in range(0, len(sizes), step))
            for sizes, step in zip(self.chunk_sizes, chunks_per_block, strict=True)
        )

    def get_block_layout(
        self, block_index: ChunkIndex, chunks_per_block: ChunkIndex
    ) -> tuple[Self, np.ndarray]:
        """Return the layout of one block, and the indices of its chunks in this layout."""
        spans = [
            slice(i * step, (i + 1) * step)
            for i, step in zip(block_index, chunks_per_block, strict=False)
        ]
        sizes = tuple(sizes[span] for sizes, span in zip(self.chunk_sizes, spans, strict=True))
        chunk_ids = np.arange(math.prod(self.chunk_counts)).reshape(self.chunk_counts)[*spans]
        return replace(self, chunk_sizes=sizes), chunk_ids.ravel()
