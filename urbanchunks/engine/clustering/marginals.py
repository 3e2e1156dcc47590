"""Each method's model, restricted to the features that a row has.

K-Means and FCM use the partial distance strategy of Hathaway and Bezdek (2001). A mixture uses its
marginal densities, and the EM of Ghahramani and Jordan (1994).
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.kernels.assigner import ClusterStatistics
from urbanchunks.engine.kernels.conditioning import compute_marginal_deviances, sum_expected_moments
from urbanchunks.engine.kernels.incomplete import compute_partial_distances, sum_offsets

_MIN_RELATIVE_DENSITY = 1e-12  # to the likeliest component's; smaller ones are skipped in the sums


@dataclass(frozen=True)
class MarginalAssignment:
    """The assignment of some incomplete rows."""

    rows: np.ndarray  # (n, d), as the method compares them with their centres
    labels: np.ndarray  # (n,)
    memberships: np.ndarray  # (n, k)
    costs: np.ndarray  # (n,) terms of the objective


@dataclass(frozen=True)
class Marginal(ABC):
    """Assigns float64 rows in which NaN marks a missing value."""

    centres: np.ndarray
    factors: np.ndarray  # each feature's scale

    def find_assignable_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the mask of the rows that can have a label."""
        return np.asarray(~np.isnan(rows).all(axis=1))

    @abstractmethod
    def assign_rows(self, rows: np.ndarray) -> MarginalAssignment:
        """Return the labels, memberships and costs of `rows`."""

    @abstractmethod
    def add_update_sums(
        self, statistics: ClusterStatistics, rows: np.ndarray, weights: np.ndarray
    ) -> ClusterStatistics:
        """Return `statistics` plus the objective and update sums of `rows`."""


@dataclass(frozen=True)
class CentreMarginal(Marginal):
    """K-Means, or FCM if `m` > 1."""

    m: float = 1.0

    def assign_rows(self, rows: np.ndarray) -> MarginalAssignment:
        """Assign `rows` by their partial distances."""
        return self._assign_distances(
            rows, compute_partial_distances(rows, self.centres, self.factors)
        )

    def _assign_distances(self, rows: np.ndarray, distances: np.ndarray) -> MarginalAssignment:
        labels = distances.argmin(axis=1)
        nearest = np.take_along_axis(distances, labels[:, None], axis=1)
        if self.m == 1:
            is_nearest = labels[:, None] == np.arange(len(self.centres))
            return MarginalAssignment(rows, labels, is_nearest, nearest[:, 0])
        ratios = np.divide(
            nearest, distances, out=np.ones_like(distances), where=distances > nearest
        ) ** (1 / (self.m - 1))
        totals = np.einsum("ij->i", ratios)
        costs = nearest[:, 0] * totals ** (1 - self.m)
        return MarginalAssignment(rows, labels, ratios / totals[:, None], costs)

    def add_update_sums(
        self, statistics: ClusterStatistics, rows: np.ndarray, weights: np.ndarray
    ) -> ClusterStatistics:
        """Add each cluster's weight and offsets."""
        assignment, k = self.assign_rows(rows), len(self.centres)
        if self.m == 1:
            clusters, row_weights = assignment.labels[:, None], weights[:, None]
            weight_sums = np.bincount(assignment.labels, weights, k)
        else:
            clusters, row_weights = np.arange(k), assignment.memberships**self.m * weights[:, None]
            weight_sums = row_weights.sum(axis=0)
        observed, offsets, _ = sum_offsets(assignment.rows, self.centres, clusters, row_weights)
        return replace(
            statistics,
            objective=statistics.objective + (weights * assignment.costs).sum(),
            weight_sums=statistics.weight_sums + weight_sums,
            offset_sums=statistics.offset_sums + offsets * self.factors,
            missing_weight_sums=statistics.missing_weight_sums + (weight_sums[:, None] - observed),
        )


@dataclass(frozen=True)
class CosineMarginal(CentreMarginal):
    """Cosine K-Means, whose `centres` have unit length."""

    def find_assignable_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the mask of the rows that have a direction."""
        return np.asarray((np.abs(rows) > 0).any(axis=1))

    def assign_rows(self, rows: np.ndarray) -> MarginalAssignment:
        """Assign `rows` by their angles, and give each the length of its centre's same features."""
        lengths = np.hypot.reduce(np.nan_to_num(rows * self.factors), axis=1, initial=0)
        unit_rows = rows / lengths[:, None]
        chords = compute_partial_distances(unit_rows, self.centres, self.factors)
        squared_lengths = compute_partial_distances(rows * 0, self.centres, self.factors)
        centre_lengths = np.sqrt(squared_lengths)
        cosines = (1 + squared_lengths - chords) / np.where(
            centre_lengths > 0, 2 * centre_lengths, np.inf
        )
        assignment = self._assign_distances(unit_rows, np.maximum(2 - 2 * cosines, 0))
        assigned_lengths = centre_lengths[np.arange(len(rows)), assignment.labels]
        return replace(
            assignment,
            rows=unit_rows * assigned_lengths[:, None],
            costs=assignment.costs * assigned_lengths**2,
        )


@dataclass(frozen=True)
class _MixtureMarginal(Marginal):
    weights: np.ndarray  # (k,)
    precision_cholesky: np.ndarray  # (k, d) or (k, d, d)

    def _assign_deviances(self, rows: np.ndarray, deviances: np.ndarray) -> MarginalAssignment:
        """Assign `rows`, given -2 times their log densities in each component."""
        log_densities = np.log(self.weights) - deviances / 2
        highest = log_densities.max(axis=1)
        densities = np.exp(log_densities - highest[:, None])
        densities[densities < _MIN_RELATIVE_DENSITY] = 0
        totals = np.einsum("ij->i", densities)
        return MarginalAssignment(
            rows, densities.argmax(axis=1), densities / totals[:, None], -highest - np.log(totals)
        )

    def _compute_log_normalisers(self, diagonals: np.ndarray | float) -> np.ndarray:
        """Return each feature's term of the deviance, for densities per scaled unit."""
        return np.asarray(math.log(2 * math.pi) - 2 * np.log(diagonals / self.factors))

    @abstractmethod
    def _sum_moments(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected sums of x - mean and of its products, for (n, k) `weights`."""

    def add_update_sums(
        self, statistics: ClusterStatistics, rows: np.ndarray, weights: np.ndarray
    ) -> ClusterStatistics:
        """Add each component's weight and expected moments."""
        assignment = self.assign_rows(rows)
        row_weights = assignment.memberships * weights[:, None]
        offsets, products = self._sum_moments(rows, row_weights)
        return replace(
            statistics,
            objective=statistics.objective + (weights * assignment.costs).sum(),
            weight_sums=statistics.weight_sums + row_weights.sum(axis=0),
            offset_sums=statistics.offset_sums + offsets,
            squared_offset_sums=statistics.squared_offset_sums + products,
        )


@dataclass(frozen=True)
class DiagonalMixtureMarginal(_MixtureMarginal):
    """Gaussians with diagonal covariances."""

    def assign_rows(self, rows: np.ndarray) -> MarginalAssignment:
        """Assign `rows` by their marginal densities."""
        normalisers = self._compute_log_normalisers(self.precision_cholesky)
        return self._assign_deviances(
            rows,
            compute_partial_distances(rows, self.centres, self.precision_cholesky, normalisers),
        )

    def _sum_moments(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        clusters = np.arange(len(self.centres))
        observed, offsets, squares = sum_offsets(rows, self.centres, clusters, weights)
        missing = np.maximum(weights.sum(axis=0)[:, None] - observed, 0)
        return offsets, squares + missing / self.precision_cholesky**2


@dataclass(frozen=True)
class FullMixtureMarginal(_MixtureMarginal):
    """Gaussians with full covariances."""

    def assign_rows(self, rows: np.ndarray) -> MarginalAssignment:
        """Assign `rows` by their marginal densities."""
        normalisers = np.einsum("if,f->i", ~np.isnan(rows), self._compute_log_normalisers(1.0))
        deviances = compute_marginal_deviances(rows, self.centres, self.precision_cholesky)
        return self._assign_deviances(rows, deviances + normalisers[:, None])

    def _sum_moments(self, rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return sum_expected_moments(rows, self.centres, self.precision_cholesky, weights)
