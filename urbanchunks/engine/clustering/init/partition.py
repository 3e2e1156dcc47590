"""A partition of a sample, improved by moving points and by merging and splitting clusters."""

from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.clustering.passes import DISTANCE_BLOCK_VALUES
from urbanchunks.engine.clustering.sketch.bounds import compute_statistics_from_labels
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.kernels import hartigan
from urbanchunks.engine.kernels.assigner import round_centres

_OUTLIER_RATIO = 4  # of a point's squared distance to its cluster's mean squared distance
_MAX_SPLIT_PASSES = 2  # a third gains only a fraction of the second's gain


@dataclass
class HartiganPartition:
    """Points with labels, and each label's mean and weight."""

    sample: WeightedSample
    centres: np.ndarray
    weight_sums: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_labels(
        cls, sample: WeightedSample, centres: np.ndarray, labels: np.ndarray
    ) -> tuple[HartiganPartition, float]:
        """Return the clusters that have these labels, and their objective."""
        statistics = compute_statistics_from_labels(
            sample.make_assigner(centres), sample.values, sample.weights, labels
        )
        shift = (
            statistics.offset_sums
            / np.where(statistics.weight_sums > 0, statistics.weight_sums, 1)[:, None]
        )
        means = (
            round_centres(centres, sample.values.dtype)
            + shift / sample.as_single_chunk.scale_factors
        )
        objective = statistics.objective - np.einsum("kf,kf->", shift, statistics.offset_sums)
        return cls(sample, means, statistics.weight_sums.copy(), labels), objective

    def reassign_samples(
        self, candidate_labels: np.ndarray, order: np.ndarray, max_passes: int, min_gain: float
    ) -> np.ndarray:
        """Move samples among `candidate_labels`, and return each cluster's gain.

        Stops after `max_passes`, or after a pass that gains at most `min_gain`.
        """
        values = self.sample.values
        weights = self.sample.weights.astype(float)
        assigner = self.sample.make_assigner(self.centres)
        state = (
            assigner.origin_and_scale,
            assigner.centres,
            self.weight_sums,
            candidate_labels,
            self.labels,
        )
        total_gains = np.zeros(assigner.k)
        is_stale = np.ones(assigner.k, bool)
        for _ in range(max_passes):
            gains = np.zeros(assigner.k)
            hartigan.move_rows(values, order, weights, *state, is_stale, gains)
            total_gains = total_gains + gains
            is_stale = gains > 0
            if gains.sum() <= min_gain:
                break
        origin, factors = assigner.origin_and_scale[:, : assigner.n_features].astype(float)
        self.centres = origin + assigner.centres[:, : assigner.n_features] / factors
        return total_gains


def _split_clusters(
    partition: HartiganPartition, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split each cluster by moving the rows of `order`. Return centres (2, k, d) and gains (k,)."""
    labels, k = partition.labels, len(partition.weight_sums)
    # Pair each cluster with an empty one, which its first sample joins at no cost.
    halves = HartiganPartition(
        partition.sample,
        np.tile(partition.centres, (2, 1)),
        np.pad(partition.weight_sums, (0, k)),
        labels.copy(),
    )
    gains = halves.reassign_samples(
        np.column_stack([labels, labels + np.int32(k)]), order, _MAX_SPLIT_PASSES, 0
    )
    return halves.centres.reshape(2, k, -1), gains[:k] + gains[k:]


def _list_outliers(partition: HartiganPartition, squared_distances: np.ndarray) -> np.ndarray:
    """Return the rows that are far outside their clusters, the farthest first."""
    labels = partition.labels
    objectives = np.bincount(labels, partition.sample.weights * squared_distances)
    rows = np.flatnonzero(
        squared_distances * partition.weight_sums[labels] > _OUTLIER_RATIO * objectives[labels]
    )
    return rows[np.argsort(-squared_distances[rows], kind="stable")]


def merge_and_split_clusters(
    partition: HartiganPartition, order: np.ndarray, squared_distances: np.ndarray
) -> tuple[np.ndarray, float]:
    """Merge pairs wherever splitting another cluster gains more. Return the centres and gain.

    `squared_distances` are from each point to about its cluster's centre.
    """
    centres = partition.centres
    weight_sums = partition.weight_sums
    halves, gains = _split_clusters(partition, order)
    # A split that starts from a typical point would not isolate a rare, distant group.
    if len(outliers := _list_outliers(partition, squared_distances)):
        outlier_halves, outlier_gains = _split_clusters(partition, outliers)
        halves = np.where((outlier_gains > gains)[:, None], outlier_halves, halves)
        gains = np.maximum(outlier_gains, gains)
    partners, costs = _find_cheapest_merges(partition)
    new_centres = centres.copy()
    used = set[int]()
    gain = 0.0
    splits = iter(np.argsort(-gains).tolist())
    for freed in np.argsort(costs).tolist():
        pair = [freed, int(partners[freed])]
        if used.intersection(pair):
            continue
        used.update(pair)
        split = next((j for j in splits if j not in used), None)
        if split is None or gains[split] <= costs[freed]:
            break
        used.add(split)
        new_centres[pair[1]] = np.average(centres[pair], 0, weight_sums[pair] + 1e-300)
        new_centres[[split, freed]] = halves[:, split]
        gain += gains[split] - costs[freed]
    return new_centres, gain


def _find_cheapest_merges(partition: HartiganPartition) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's lowest-cost merge partner, and that cost (Ward's criterion)."""
    centres = partition.centres
    weight_sums = partition.weight_sums
    assigner = partition.sample.make_assigner(centres)
    block_size = DISTANCE_BLOCK_VALUES // len(weight_sums)
    partners = []
    costs = []
    for start in range(0, len(weight_sums), block_size):
        block_weights = weight_sums[start : start + block_size, None]
        squared = assigner(centres[start : start + block_size], matrix="squared").matrix
        ward = squared * (
            block_weights * weight_sums / np.maximum(block_weights + weight_sums, 1e-300)
        )
        np.fill_diagonal(ward[:, start:], np.inf)
        partners.append(ward.argmin(axis=1))
        costs.append(ward.min(axis=1))
    return np.concatenate(partners), np.concatenate(costs)
