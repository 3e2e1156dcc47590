"""Weighted samples in memory: all of the data, or a coreset that approximates it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.data.samples import Chunk, ReaderSamples, Samples
from urbanchunks.engine.kernels.assigner import CentreAssigner
from urbanchunks.engine.limits import choose_memory_order

_CHUNK_BYTES = 3 << 20  # a few milliseconds of work, against 0.25 ms of task overhead
# A row is rare if its weight times the stride is this many times smaller than the median weight.
_RARE_WEIGHT_RATIO = 4
_MEDIAN_STRIDE = 61  # an approximate median is enough, and a prime avoids aliasing with cycles


@dataclass(frozen=True)
class WeightedSample:
    """Valid samples held in memory, with weights: all of the data, or a coreset."""

    values: np.ndarray
    weights: np.ndarray
    scale: np.ndarray | None = None
    has_residual: bool = False  # the last feature is the distance to a PCA subspace

    @property
    def as_single_chunk(self) -> ReaderSamples:
        """The sample as `Samples` with one chunk. Passes over it need no task graph."""
        chunk = Chunk(0, self.values, self.weights)
        values = self.values
        return ReaderSamples(
            n_features=values.shape[1],
            dtype=values.dtype,
            chunk_ids=np.zeros(1, int),
            scale=self.scale,
            has_residual=self.has_residual,
            read_chunk=lambda _: chunk,
            chunk_bytes=values.nbytes,
            is_in_memory=True,
        )

    @property
    def as_parallel_chunks(self) -> Samples:
        """The sample split into chunks for multithreaded passes. Not for use in parallel tasks."""
        rows_per_chunk = math.ceil(len(self.values) / math.ceil(self.values.nbytes / _CHUNK_BYTES))

        def read_chunk(chunk_id: int) -> Chunk:
            rows = slice(chunk_id * rows_per_chunk, (chunk_id + 1) * rows_per_chunk)
            return Chunk(chunk_id, self.values[rows], self.weights[rows])

        chunk_ids = np.arange(math.ceil(len(self.values) / rows_per_chunk))
        return replace(
            self.as_single_chunk,
            chunk_ids=chunk_ids,
            read_chunk=read_chunk,
            chunk_bytes=_CHUNK_BYTES,
        )

    @property
    def without_residual(self) -> WeightedSample:
        """The points without their residual, which changes no label."""
        return WeightedSample(self.values[:, :-1], self.weights) if self.has_residual else self

    def make_assigner(self, centres: np.ndarray, m: float = 1.0) -> CentreAssigner:
        """Return the kernel for these centres."""
        return CentreAssigner(centres, self.values.dtype, self.scale, m)

    def subsample(self, max_rows: int) -> WeightedSample:
        """Return about `max_rows` of the points, evenly spread."""
        stride = math.ceil(len(self.values) / max_rows)
        if stride == 1:
            return self
        # A point with a far smaller weight than most belongs to a rare group, and is kept.
        is_rare = self.weights * _RARE_WEIGHT_RATIO * stride < np.median(
            self.weights[::_MEDIAN_STRIDE]
        )
        is_rare &= is_rare.sum() <= max_rows // 4
        keep = is_rare.copy()
        # Select one random row per stride, since rows may cycle through sensors or hours.
        starts = np.arange(0, len(keep), stride)
        picks = starts + np.random.default_rng(0).integers(stride, size=len(starts))
        keep[picks[picks < len(keep)]] = True
        weights = self.weights * np.where(is_rare, 1, stride).astype(self.weights.dtype)
        values = np.asarray(self.values[keep], order=choose_memory_order(self.values.shape[1]))
        return replace(self, values=values, weights=weights[keep])


@dataclass(frozen=True)
class Coreset:
    """A weighted sample and its population size, which is an estimate unless `is_full_data`."""

    sample: WeightedSample
    population_size: float
    is_full_data: bool
    pass_count: int = 0
    is_diffuse: bool = False  # rows are nearer to their mean than to the nearest of k other rows
