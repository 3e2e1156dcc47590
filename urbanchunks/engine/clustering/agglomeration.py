"""K-Means solutions for every k at once: over-cluster, then merge centres pairwise."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import AndersonAcceleration
from urbanchunks.engine.clustering.iteration import run_iterations
from urbanchunks.engine.clustering.passes import reduce_statistics
from urbanchunks.engine.clustering.weighted_sample import WeightedSample

# The centres are refitted for a few iterations whenever their count falls to this fraction.
_REFIT_FRACTION = 0.9
_REFIT_TOL = 1e-3
_REFIT_ITERATIONS = 4


@dataclass(frozen=True)
class MergeLevel:
    """The solution at one number of clusters during agglomeration."""

    centres: np.ndarray  # (k, d)
    inertia: float  # the sum of squared distances to `centres`
    merge_cost: float  # the increase in `inertia` from merging the lowest-cost pair


def iter_merge_levels(sample: WeightedSample, centres: np.ndarray) -> Iterator[MergeLevel]:
    """Yield a level for each number of centres down to one, merging by Ward's criterion."""
    while True:
        clusters = _WardAgglomerator(sample, centres)
        refit_at = _REFIT_FRACTION * len(centres)
        while len(centres := clusters.centres[clusters.is_active]) > refit_at:
            inertia = clusters.inertia
            yield MergeLevel(
                centres, inertia, clusters.merge_nearest_pair() if len(centres) > 1 else np.inf
            )
            if len(centres) == 1:
                return


class _WardAgglomerator:
    """Clusters after a refit, each with its nearest neighbour cached, so a merge costs O(k)."""

    def __init__(self, sample: WeightedSample, initial_centres: np.ndarray) -> None:
        criterion = AndersonAcceleration(_REFIT_TOL)
        self.centres = run_iterations(
            sample.as_single_chunk, CentreParameters(initial_centres), criterion, _REFIT_ITERATIONS
        ).centres
        self.factors = sample.as_single_chunk.scale_factors
        assigner = sample.make_assigner(self.centres)
        statistics = reduce_statistics(sample.as_single_chunk, assigner, "merge", "update")
        self.weight_sums = np.maximum(statistics.weight_sums, 1e-300)
        self.inertia = statistics.objective
        self.is_active = np.ones(len(initial_centres), bool)
        self.merge_costs = assigner(self.centres, matrix="squared").matrix.astype(float)
        self.merge_costs /= 1 / self.weight_sums + 1 / self.weight_sums[:, None]
        np.fill_diagonal(self.merge_costs, np.inf)
        self.nearest_neighbours = self.merge_costs.argmin(axis=1)

    def merge_nearest_pair(self) -> float:
        """Merge the lowest-cost pair, and return the increase in inertia."""
        costs = self.merge_costs
        weight_sums = self.weight_sums
        retained = int(costs[np.arange(len(costs)), self.nearest_neighbours].argmin())
        removed = int(self.nearest_neighbours[retained])
        cost = float(costs[retained, removed])
        pair = [retained, removed]
        self.centres[retained] = np.average(self.centres[pair], 0, weight_sums[pair])
        # The Lance-Williams update. It leaves infinity for the pair, and for earlier merges.
        merged = (
            (weight_sums + weight_sums[retained]) * costs[retained]
            + (weight_sums + weight_sums[removed]) * costs[removed]
            - weight_sums * cost
        )
        weight_sums[retained] += weight_sums[removed]
        costs[retained] = costs[:, retained] = merged / (weight_sums + weight_sums[retained])
        costs[removed] = costs[:, removed] = np.inf
        self.is_active[removed] = False
        stale = self.is_active & (
            (self.nearest_neighbours == retained) | (self.nearest_neighbours == removed)
        )
        self.nearest_neighbours[stale] = costs[stale].argmin(axis=1)
        self.inertia += cost
        return cost
