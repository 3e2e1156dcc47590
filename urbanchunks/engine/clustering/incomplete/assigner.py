"""Extends an assignment kernel, which skips incomplete rows, to assign them too."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from urbanchunks.engine.clustering.marginals import Marginal, MarginalAssignment
from urbanchunks.engine.clustering.parameters import Assigner, ModelParameters
from urbanchunks.engine.kernels.assigner import (
    Assignment,
    ClusterStatistics,
    MatrixKind,
    StatisticsMode,
)
from urbanchunks.engine.kernels.incomplete import compute_partial_distances, sum_offsets
from urbanchunks.engine.kernels.narrow_rows import Rows

_BLOCK_VALUES = 1 << 17  # in each temporary array


@dataclass(frozen=True)
class IncompleteRowAssigner:
    """An `Assigner` that labels each row by the values that it has."""

    complete_assigner: Assigner
    marginal: Marginal

    @classmethod
    def from_parameters(
        cls, parameters: ModelParameters, dtype: np.dtype, factors: np.ndarray
    ) -> Self:
        """Return the assigner of `parameters`, for features with these scale `factors`."""
        return cls(parameters.make_assigner(dtype, factors), parameters.make_marginal(factors))

    def __call__(
        self,
        x: Rows,
        weights: np.ndarray | None = None,
        *,
        sums: StatisticsMode = "none",
        labels: bool = False,
        matrix: MatrixKind = "none",
    ) -> Assignment:
        """Assign `x`. Labels are always returned, and `matrix` can only be the memberships."""
        assert matrix != "squared"
        assignment = self.complete_assigner(x, weights, sums=sums, labels=True, matrix=matrix)
        statistics = assignment.statistics
        if statistics.sample_count == len(x):
            return assignment
        for indices, rows in self._iter_incomplete_rows(np.asarray(x), assignment.labels):
            row_weights = np.ones(len(rows)) if weights is None else weights[indices].astype(float)
            statistics = replace(statistics, sample_count=statistics.sample_count + len(rows))
            if sums == "update":
                statistics = self.marginal.add_update_sums(statistics, rows, row_weights)
                continue
            block = self.marginal.assign_rows(rows)
            assignment.labels[indices] = block.labels
            if matrix == "memberships":
                assignment.matrix[indices] = block.memberships
            objective = statistics.objective + (row_weights * block.costs).sum()
            statistics = replace(statistics, objective=objective)
            if sums == "describe":
                statistics += _describe_rows(self.marginal, block, row_weights)
        return replace(assignment, statistics=statistics)

    def _iter_incomplete_rows(
        self, x: np.ndarray, labels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices and values of the unlabelled rows that can be assigned, in blocks."""
        unlabelled = np.flatnonzero(labels < 0)
        step = _BLOCK_VALUES // max(self.marginal.centres.shape) + 1
        for start in range(0, len(unlabelled), step):
            indices = unlabelled[start : start + step]
            rows = x[indices].astype(float, copy=False)
            if (is_assignable := self.marginal.find_assignable_rows(rows)).any():
                yield indices[is_assignable], rows[is_assignable]


def _describe_rows(
    marginal: Marginal, assignment: MarginalAssignment, weights: np.ndarray
) -> ClusterStatistics:
    """Return the `describe` sums. Distances are extrapolated from the observed features to all."""
    centres, factors = marginal.centres, marginal.factors
    rows, labels, (k, d) = assignment.rows, assignment.labels, centres.shape
    squared = compute_partial_distances(rows, centres, factors)
    squared *= d / np.count_nonzero(~np.isnan(rows), axis=1, keepdims=True)
    assigned = np.sqrt(squared[np.arange(len(rows)), labels])
    squared[np.arange(len(rows)), labels] = np.inf
    next_nearest = np.sqrt(squared.min(axis=1))
    with np.errstate(invalid="ignore"):
        silhouettes = np.nan_to_num((next_nearest - assigned) / np.maximum(next_nearest, assigned))
    memberships = np.asarray(assignment.memberships, float)
    entropies = -memberships * np.log(np.where(memberships > 0, memberships, 1))
    observed, offsets, squares = sum_offsets(rows, centres, labels[:, None], weights[:, None])
    weight_sums = np.bincount(labels, weights, k)
    return ClusterStatistics(
        objective=0,
        sample_count=0,
        max_membership_change=0,
        weight_sums=weight_sums,
        offset_sums=offsets * factors,
        squared_offset_sums=squares * factors**2,
        distance_sums=np.bincount(labels, weights * assigned, k),
        hard_objective=(weights * assigned**2).sum(),
        silhouette_sum=(weights * silhouettes).sum(),
        squared_membership_sum=np.einsum("i,ij,ij->", weights, memberships, memberships),
        entropy_sum=np.einsum("i,ij->", weights, entropies),
        missing_weight_sums=weight_sums[:, None] - observed,
    )
