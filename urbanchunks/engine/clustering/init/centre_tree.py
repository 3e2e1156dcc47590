"""Two-level K-Means: divide the points into groups, then cluster each group on its own.

With about sqrt(k) groups, an iteration compares each point with about sqrt(k) centres.
"""

import itertools
import operator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import AndersonAcceleration
from urbanchunks.engine.clustering.init.partition import HartiganPartition, merge_and_split_clusters
from urbanchunks.engine.clustering.iteration import run_iterations
from urbanchunks.engine.clustering.passes import check_finite_objective
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Chunk, Samples
from urbanchunks.engine.kernels.assigner import CentreAssigner, ClusterStatistics
from urbanchunks.engine.runtime.tasks import run_local_tasks

# Few rows and iterations suffice, since later steps move the centres again.
_MAX_ROWS_PER_CLUSTER = 500
_MAX_ITER = 2
# Iterations on the group centres are cheap, and more of them keep more clusters within one group.
_ROOT_ROWS_PER_GROUP, _MAX_ROOT_ITER = 350, 10
_PROBE_ROWS = 1024  # enough to estimate a relative gain to within 0.5%
_SEED_RADIUS = 0.01  # as a fraction of the median distance to the mean


@dataclass(frozen=True)
class Group:
    """The clusters of one group of points."""

    centres: np.ndarray
    objective: float
    split_gain: float  # from merging and splitting clusters, which `objective` does not include

    @classmethod
    def from_sample(cls, sample: WeightedSample, k: int, rng: np.random.Generator) -> Group:
        """Cluster `sample`, which has at least `k` points, on the calling thread."""
        sample = sample.subsample(_MAX_ROWS_PER_CLUSTER * k)
        sample = replace(sample, values=np.ascontiguousarray(sample.values))
        seeds = _select_seeds_by_direction(sample, k, rng)
        centres = _iterate_centres(sample.as_single_chunk, seeds, _MAX_ITER)
        assignment = sample.make_assigner(centres)(sample.values, labels=True, nearest=True)
        partition, objective = HartiganPartition.from_labels(sample, centres, assignment.labels)
        centres, split_gain = merge_and_split_clusters(
            partition, rng.permutation(len(sample.values)), assignment.nearest_squared_distances
        )
        return cls(centres, objective, split_gain)


def _iterate_centres(samples: Samples, seeds: np.ndarray, max_iter: int) -> np.ndarray:
    return run_iterations(
        samples, CentreParameters(seeds), AndersonAcceleration(0), max_iter
    ).centres


def _select_seeds_by_direction(
    sample: WeightedSample, k: int, rng: np.random.Generator
) -> np.ndarray:
    """Return k seeds on a small sphere about the mean, in the directions of random points.

    In many dimensions, seeds at the points themselves give very unequal clusters, since those that
    are nearest the mean attract most points.
    """
    origin, weights = sample.values[0].astype(float), sample.weights
    statistics = sample.make_assigner(origin[None])(
        sample.values, weights, sums="update"
    ).statistics
    factors = sample.as_single_chunk.scale_factors
    mean = origin + check_finite_objective(statistics).offset_sums[0] / weights.sum() / factors
    offsets = sample.values[rng.choice(len(weights), k, replace=False)] - mean
    norms = np.linalg.norm(offsets * factors, axis=1, keepdims=True)
    return np.asarray(mean + offsets * (_SEED_RADIUS * np.median(norms) / (norms + (norms == 0))))


@dataclass(frozen=True)
class CentreTree:
    """The centres of the groups, and the clusters of each group."""

    group_centres: np.ndarray
    groups: list[Group]

    @classmethod
    def from_sample(cls, sample: WeightedSample, k: int, rng: np.random.Generator) -> CentreTree:
        """Divide `k` centres among the groups of `sample`, which has at least `k` points."""
        group_count = round(k**0.5)
        subsample = sample.subsample(_ROOT_ROWS_PER_GROUP * group_count)
        seeds = _select_seeds_by_direction(subsample, group_count, rng)
        group_centres = _iterate_centres(subsample.as_parallel_chunks, seeds, _MAX_ROOT_ITER)
        kernel = partial(_label_chunk, sample.make_assigner(group_centres))
        labels, squared_distances = np.hstack(
            sample.as_parallel_chunks.reduce("label-groups", kernel, operator.add)
        )
        used, labels = np.unique(labels.astype(int), return_inverse=True)
        row_indices = _list_rows_by_label(labels, len(used))
        objectives = np.bincount(labels, squared_distances * sample.weights)
        counts = _apportion_centres(objectives, np.bincount(labels), k)
        tasks = [
            partial(_cluster_rows, sample, *arguments)
            for arguments in zip(row_indices, counts, rng.spawn(len(used)), strict=True)
        ]
        return cls(group_centres[used], run_local_tasks(tasks))

    @property
    def centres(self) -> np.ndarray:
        """The centres of all groups' clusters."""
        return np.concatenate([group.centres for group in self.groups])

    def estimate_flat_gain(self, sample: WeightedSample) -> float:
        """Return the relative gain from one round of splits and of moves between groups."""
        probe = sample.subsample(_PROBE_ROWS)
        two_level = self.compute_statistics(probe.as_single_chunk).objective
        flat = probe.make_assigner(self.centres)(probe.values, probe.weights).statistics.objective
        split_gain = sum(group.split_gain for group in self.groups)
        objective = sum(group.objective for group in self.groups)
        return (
            1 - flat / two_level + split_gain / objective if two_level and objective > 0 else np.inf
        )

    def compute_statistics(self, samples: Samples) -> ClusterStatistics:
        """Return the statistics of `centres`, comparing each sample only with its group's."""
        root, *leaves = (
            CentreAssigner(centres, samples.dtype, samples.scale)
            for centres in (self.group_centres, *(group.centres for group in self.groups))
        )
        kernel = partial(_compute_chunk_statistics, root, leaves)
        return check_finite_objective(samples.reduce("two-level-pass", kernel, operator.add))


def _label_chunk(assigner: CentreAssigner, chunk: Chunk) -> list[np.ndarray]:
    assignment = assigner(chunk.values, labels=True, nearest=True)
    return [np.array([assignment.labels, assignment.nearest_squared_distances])]


def _list_rows_by_label(labels: np.ndarray, label_count: int) -> list[np.ndarray]:
    """Return the row indices of each label from 0 to `label_count` - 1."""
    order = np.argsort(labels.astype(np.int16), kind="stable")
    edges = np.searchsorted(labels[order], np.arange(label_count + 1))
    return [order[start:stop] for start, stop in itertools.pairwise(edges)]


def _apportion_centres(objectives: np.ndarray, row_counts: np.ndarray, k: int) -> list[int]:
    """Divide `k` in proportion to `objectives` (D'Hondt), giving each group 1 to its row count."""
    divisors = np.arange(1, k)
    quotients = np.where(divisors < row_counts[:, None], objectives[:, None] / divisors, -1)
    selected = np.argsort(-quotients.ravel(), kind="stable")[: k - len(objectives)]
    return list(1 + np.bincount(selected // len(divisors), minlength=len(objectives)))


def _cluster_rows(
    sample: WeightedSample, row_indices: np.ndarray, k: int, rng: np.random.Generator
) -> Group:
    values, weights = sample.values[row_indices], sample.weights[row_indices]
    return Group.from_sample(replace(sample, values=values, weights=weights), k, rng)


def _compute_chunk_statistics(
    root: CentreAssigner, leaves: list[CentreAssigner], chunk: Chunk
) -> ClusterStatistics:
    row_indices = _list_rows_by_label(root(chunk.values, labels=True).labels, len(leaves))
    parts = [
        leaf(
            chunk.values[rows],
            None if chunk.weights is None else chunk.weights[rows],
            sums="update",
        ).statistics
        for leaf, rows in zip(leaves, row_indices, strict=True)
    ]
    return ClusterStatistics.from_update_sums(
        sum(part.objective for part in parts),
        sum(part.sample_count for part in parts),
        np.concatenate([part.weight_sums for part in parts]),
        np.concatenate([part.offset_sums for part in parts]),
    )
