"""Profiles and rows in the original units, where the fit sees logarithms, clips or blends."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from urbanchunks.engine.clustering.metrics import ClusterMetrics
from urbanchunks.engine.data.samples import Chunk
from urbanchunks.engine.kernels.incomplete import sum_offsets
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.row_reader import get_working_dtype
from urbanchunks.engine.storage.source import SampleSource
from urbanchunks.engine.storage.store import Store


@dataclass(frozen=True)
class OriginalUnitProfiler:
    """Computes the clusters' means and standard deviations in the columns `indices`."""

    indices: list[int]
    is_logarithm: list[bool]  # for each of `indices`
    centres: np.ndarray  # (k, d), as fitted
    unsmoothed: ChunkedArray | None  # the rows to describe, if the labelled ones are smoothed

    @classmethod
    def from_source(
        cls, source: SampleSource, preprocessing: Preprocessing, centres: np.ndarray
    ) -> Self | None:
        """Return a profiler of the columns that the fit sees changed, if there are any."""
        is_smoothed = bool(source.features.recipe.smoothing_weight)
        unsmoothed = source.store.arrays["features"] if source.store and is_smoothed else None
        logarithms, names = _find_logarithms(preprocessing), preprocessing.columns
        changed = logarithms | preprocessing.outlier_bounds.keys()
        indices = [j for j, name in enumerate(names) if is_smoothed or name in changed]
        is_logarithm = [names[j] in logarithms for j in indices]
        return cls(indices, is_logarithm, centres, unsmoothed) if indices else None

    def sum_chunk(self, chunk: Chunk, labels: np.ndarray) -> np.ndarray:
        """Return the sums of one chunk, which merge by addition."""
        weights = (labels >= 0) * (1.0 if chunk.weights is None else chunk.weights)
        values = (
            self.unsmoothed.read_chunk((chunk.chunk_id, 0)) if self.unsmoothed else chunk.values
        )
        rows, origins = self._restore_units(values), self._restore_units(self.centres)
        return sum_offsets(rows, origins, labels[:, None], weights[:, None])

    def replace_profiles(self, metrics: ClusterMetrics, sums: ArrayLike) -> ClusterMetrics:
        """Return `metrics` with the means and standard deviations that `sums` give."""
        weights, *moments = np.asarray(sums)
        with np.errstate(invalid="ignore"):
            offsets, squares = moments / weights
        means, deviations = metrics.means.copy(), metrics.standard_deviations.copy()
        means[:, self.indices] = self._restore_units(self.centres) + offsets
        deviations[:, self.indices] = np.sqrt(np.maximum(squares - offsets**2, 0))
        return replace(metrics, means=means, standard_deviations=deviations)

    def _restore_units(self, features: np.ndarray) -> np.ndarray:
        values = features[:, self.indices].astype(float, copy=False)
        for j in np.flatnonzero(self.is_logarithm):
            values[:, j] = _invert_logarithm(values[:, j])
        return values


def read_original_columns(store: Store, start: int, stop: int) -> dict[str, np.ndarray]:
    """Return each feature's rows `start` up to `stop`, unsmoothed and in the profiles' units."""
    rows = store.arrays["features"].read_rows(start, stop)
    rows = rows.astype(get_working_dtype(rows.dtype), copy=False)
    logarithms = _find_logarithms(store.features.preprocessing)
    return {
        name: _invert_logarithm(column) if name in logarithms else column
        for name, column in zip(store.features.names, rows.T, strict=True)
    }


def _find_logarithms(preprocessing: Preprocessing) -> set[str]:
    # The store lacks the norm that a normalised row was divided by.
    return set(() if preprocessing.normalise else preprocessing.log_columns)


def _invert_logarithm(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.copysign(np.expm1(np.abs(values)), values))
