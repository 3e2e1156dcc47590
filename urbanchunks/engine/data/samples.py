"""The `Samples` interface: a matrix in numbered chunks of whole rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from urbanchunks.engine.data import reduction

if TYPE_CHECKING:
    import dask.array as da

    from urbanchunks.engine.kernels.narrow_rows import Rows
    from urbanchunks.engine.storage.chunked_array import ChunkedArray


class Chunk(NamedTuple):
    """One chunk of samples. A row with a NaN or an infinity is missing."""

    chunk_id: int
    rows: Rows  # (rows, features)
    weights: np.ndarray | None

    @property
    def values(self) -> np.ndarray:
        """`rows` as an array."""
        return np.asarray(self.rows)


@dataclass(frozen=True, kw_only=True)
class Samples(ABC):
    """A chunked sample matrix that supports map-reduce over its chunks."""

    n_features: int
    dtype: np.dtype  # float32 or float64: the precision of the arithmetic
    chunk_ids: np.ndarray
    scale: np.ndarray | None = None  # each feature's scale factor in distances
    has_residual: bool = False  # the last feature is a distance to a subspace; centres stay 0 there
    # If missing values are imputed as chunks are read, the same samples without the imputation.
    incomplete_samples: Samples | None = None
    # In a format 2 store, the median that replaced missing values, by feature index.
    imputed_values: dict[int, float] = field(default_factory=dict)

    @property
    def scale_factors(self) -> np.ndarray:
        """`scale`, or an array of ones if it is None."""
        return np.ones(self.n_features) if self.scale is None else self.scale

    def select_chunks(self, indices: np.ndarray) -> Self:
        """Return the chunks at `indices`."""
        return replace(self, chunk_ids=self.chunk_ids[indices])

    @abstractmethod
    def reduce[T](self, name: str, kernel: Callable[[Chunk], T], merge: Callable[[T, T], T]) -> T:
        """Run `kernel` on every chunk and merge the results, always in the same order."""


@dataclass(frozen=True)
class StoreFastPath:
    """Faster access to stored samples, valid only while `read_chunk` is not replaced."""

    read_chunk: Callable[[int], Chunk]  # the samples' original reader
    n_chunks: int
    iter_blocks: Callable[[int], Iterator[Rows]]
    sketch: dict[str, ChunkedArray]  # empty if it has none


@dataclass(frozen=True, kw_only=True)
class ReaderSamples(Samples):
    """Samples whose chunks are read inside each task, from a file or from memory."""

    read_chunk: Callable[[int], Chunk]
    chunk_bytes: int
    is_in_memory: bool = False  # if set, tasks run in this process to avoid transferring the data
    is_lightweight: bool = False  # passes are fast, so chunks are batched into few tasks
    fast_path: StoreFastPath | None = None

    @property
    def stored_sketch(self) -> dict[str, ChunkedArray]:
        """The store's sketch arrays, if it has any and these samples are the unmodified store."""
        fast_path = self.fast_path
        is_fast_path_valid = (
            fast_path
            and fast_path.read_chunk is self.read_chunk
            and fast_path.n_chunks == len(self.chunk_ids)
        )
        return fast_path.sketch if fast_path and is_fast_path_valid else {}

    def iter_blocks(self, chunk_id: int) -> Iterator[Rows]:
        """Yield a chunk's rows in blocks. A damaged chunk raises only after the last block."""
        if self.fast_path and self.fast_path.read_chunk is self.read_chunk:
            return self.fast_path.iter_blocks(chunk_id)
        return iter([self.read_chunk(chunk_id).rows])

    def reduce[T](self, name: str, kernel: Callable[[Chunk], T], merge: Callable[[T, T], T]) -> T:
        """Run `kernel` on every chunk, holding one at a time in each task."""
        return reduction.reduce_chunks(
            name,
            self.chunk_ids.tolist(),
            partial(_apply_to_chunk, self.read_chunk, kernel),
            merge,
            chunk_bytes=self.chunk_bytes,
            is_in_memory=self.is_in_memory,
            is_lightweight=self.is_lightweight,
            fan_in=reduction.get_fan_in(self.n_features),
        )


@dataclass(frozen=True, kw_only=True)
class DaskSamples(Samples):
    """Samples in a user's dask array, one block per chunk."""

    arrays: tuple[da.Array, ...]  # the values, and optionally (rows, 1) weights

    def select_chunks(self, indices: np.ndarray) -> Self:
        """Return the blocks at `indices`."""
        arrays = tuple(array.blocks[indices.tolist()] for array in self.arrays)
        return replace(self, chunk_ids=self.chunk_ids[indices], arrays=arrays)

    def reduce[T](self, name: str, kernel: Callable[[Chunk], T], merge: Callable[[T, T], T]) -> T:
        """Run `kernel` on every block."""
        return reduction.reduce_blocks(name, self.arrays, partial(_apply_to_block, kernel), merge)


def _apply_to_chunk[T](
    read_chunk: Callable[[int], Chunk], kernel: Callable[[Chunk], T], chunk_id: int
) -> T:
    return kernel(read_chunk(chunk_id))


def _apply_to_block[T](
    kernel: Callable[[Chunk], T],
    chunk_id: int,
    values: np.ndarray,
    weights: np.ndarray | None = None,
) -> T:
    return kernel(Chunk(chunk_id, np.asarray(values), None if weights is None else weights[:, 0]))
