"""The full rows that are kept with a sketch, to measure what its directions leave out.

They are a uniform sample of every chunk, and the rows with the largest residuals.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.sketch.basis import PcaBasis
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Chunk
from urbanchunks.engine.limits import get_pilot_row_count

_OUTLIER_COUNT = 64
_MAX_SAMPLED_FRACTION = 1 / 16


def get_sampling_probability(n_features: int, dtype: np.dtype, n_samples: float) -> float:
    """Return each row's probability of being in the uniform part of the sample."""
    return min(_MAX_SAMPLED_FRACTION, 2 * get_pilot_row_count(n_features, dtype) / n_samples)


@dataclass(frozen=True)
class RowSample:
    """Rows from one or more chunks, each with its weight as a last column. `+` merges two."""

    uniform_parts: tuple[np.ndarray, ...]
    outliers: np.ndarray
    outlier_scores: np.ndarray  # weighted squared residuals

    @classmethod
    def from_chunk(cls, chunk: Chunk, residuals: np.ndarray, probability: float) -> Self:
        """Draw from `chunk`. A missing row's residual is NaN."""
        weights = np.ones(len(residuals)) if chunk.weights is None else chunk.weights
        scores = weights * residuals.astype(float) ** 2
        is_valid = (weights > 0) & (scores >= 0)
        is_drawn = np.random.default_rng(chunk.chunk_id).random(len(scores)) < probability
        drawn, others = np.flatnonzero(is_valid & is_drawn), np.flatnonzero(is_valid & ~is_drawn)
        outliers = others[_find_largest(scores[others])]

        def take_rows(rows: np.ndarray, factor: float) -> np.ndarray:
            row_weights = (weights[rows] * factor).astype(residuals.dtype)
            return np.column_stack([chunk.rows[rows], row_weights])

        return cls((take_rows(drawn, 1 / probability),), take_rows(outliers, 1), scores[outliers])

    def __add__(self, other: RowSample) -> RowSample:
        scores = np.concatenate([self.outlier_scores, other.outlier_scores])
        largest = _find_largest(scores)
        outliers = np.concatenate([self.outliers, other.outliers])[largest]
        return RowSample(self.uniform_parts + other.uniform_parts, outliers, scores[largest])

    def to_matrix(self) -> np.ndarray:
        """Return all of the rows."""
        return np.concatenate([*self.uniform_parts, self.outliers])


def _find_largest(scores: np.ndarray) -> np.ndarray:
    if len(scores) <= _OUTLIER_COUNT:
        return np.arange(len(scores))
    return np.sort(np.argpartition(scores, -_OUTLIER_COUNT)[-_OUTLIER_COUNT:])


def to_weighted_sample(matrix: np.ndarray, scale: np.ndarray) -> WeightedSample:
    """Return the output of `RowSample.to_matrix` as a sample."""
    return WeightedSample(matrix[:, :-1], np.array(matrix[:, -1]), scale)


def correct_centres(
    parameters: CentreParameters, basis: PcaBasis, sample: WeightedSample
) -> tuple[CentreParameters, float]:
    """Move centres out of `basis` toward the means of `sample`, as far as its noise justifies.

    Also return the estimated decrease in the objective that the means of all rows would add. Two
    halves of the sample estimate each shift independently, so their product is free of noise.
    """
    assigner = sample.make_assigner(parameters.centres, parameters.m)
    weight_sums, shifts = 0.0, []
    for half in (slice(0, None, 2), slice(1, None, 2)):
        statistics = assigner(sample.values[half], sample.weights[half], sums="update").statistics
        shift = statistics.offset_sums / np.maximum(statistics.weight_sums, 1e-300)[:, None]
        coordinates = np.einsum("kf,cf->kc", shift, basis.components)
        shifts.append(shift - np.einsum("kc,cf->kf", coordinates, basis.components))
        weight_sums += statistics.weight_sums
    mean_shift = (shifts[0] + shifts[1]) / 2
    squared_shifts = np.einsum("kf,kf->k", *shifts)
    shrinkage = np.clip(squared_shifts / np.maximum((mean_shift**2).sum(axis=1), 1e-300), 0, 1)
    centres = parameters.centres + shrinkage[:, None] * mean_shift / basis.factors
    remaining_decrease = (weight_sums * squared_shifts * (1 - shrinkage)).sum()
    return parameters.with_centres(centres), float(remaining_decrease)
