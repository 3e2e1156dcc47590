"""The passes that algorithms make over samples, each one reduction."""

import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.clustering.parameters import Assigner, SufficientStatistics
from urbanchunks.engine.clustering.value_range import make_overflow_error
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Chunk, Samples
from urbanchunks.engine.kernels import hartigan
from urbanchunks.engine.kernels.assigner import CentreAssigner, ClusterStatistics, StatisticsMode

DISTANCE_BLOCK_VALUES = 1 << 19  # values per distance matrix block, so that it fits in the cache


def reduce_statistics(
    samples: Samples, assigner: Assigner, task_name: str, statistics_mode: StatisticsMode
) -> ClusterStatistics:
    """Return the statistics of `assigner` over all `samples`."""
    return check_finite_objective(
        samples.reduce(
            task_name, partial(compute_chunk_statistics, assigner, statistics_mode), operator.add
        )
    )


def check_finite_objective[S: SufficientStatistics](statistics: S) -> S:
    """Return `statistics`, or raise `UserError` if the objective is not finite."""
    if not np.isfinite(statistics.objective):
        raise make_overflow_error()
    return statistics


def compute_chunk_statistics(
    assigner: Assigner, statistics_mode: StatisticsMode, chunk: Chunk
) -> ClusterStatistics:
    """Return the statistics of `assigner` over `chunk`."""
    return assigner(chunk.rows, chunk.weights, sums=statistics_mode).statistics


class DistantSample(NamedTuple):
    """A sample that is far from its centre."""

    squared_distance: float
    label: int
    weight: float
    values: np.ndarray


def find_farthest_samples(
    samples: Samples, assigner: CentreAssigner, count: int
) -> list[DistantSample]:
    """Return the samples that are farthest from their centres, the farthest first."""
    return samples.reduce(
        "refill-empty-clusters",
        partial(_find_farthest_in_chunk, assigner, count),
        partial(_merge_farthest, count),
    )


def _find_farthest_in_chunk(
    assigner: CentreAssigner, count: int, chunk: Chunk
) -> list[DistantSample]:
    assignment = assigner(chunk.rows, labels=True, nearest=True)
    weights = np.ones(len(chunk.rows)) if chunk.weights is None else chunk.weights
    rows = np.flatnonzero((assignment.nearest_squared_distances > 0) & (weights > 0))
    if len(rows) > count:
        rows = rows[np.argpartition(-assignment.nearest_squared_distances[rows], count)[:count]]
    columns = (
        assignment.nearest_squared_distances[rows].tolist(),
        assignment.labels[rows].tolist(),
        weights[rows].tolist(),
    )
    return _merge_farthest(
        count,
        list(map(DistantSample, *columns, chunk.rows[rows].astype(float), strict=False)),
        [],
    )


def _merge_farthest(
    count: int, left: list[DistantSample], right: list[DistantSample]
) -> list[DistantSample]:
    return sorted(left + right, key=lambda sample: -sample.squared_distance)[:count]


def find_nearest_centres(
    sample: WeightedSample, centres: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's nearest centres in order, and its squared distance to the first."""
    kernel = partial(_find_nearest_in_chunk, sample.make_assigner(centres), count)
    blocks = sample.as_parallel_chunks.reduce("list-centres", kernel, operator.add)
    labels, squared_distances = map(np.concatenate, zip(*blocks, strict=True))
    return labels, squared_distances


def _find_nearest_in_chunk(
    assigner: CentreAssigner, count: int, chunk: Chunk
) -> list[tuple[np.ndarray, np.ndarray]]:
    if neighbours := assigner.screen_centres(chunk.values, count):
        return [(neighbours.labels, neighbours.squared_distances[:, 0])]
    block_rows = DISTANCE_BLOCK_VALUES // assigner.k
    blocks = []
    for start in range(0, len(chunk.values), block_rows):
        rows = chunk.values[start : start + block_rows]
        assignment = assigner(rows, nearest=True, matrix="squared")
        check_finite_objective(assignment.statistics)
        labels = hartigan.find_nearest_centres(assignment.matrix.T, count)
        blocks.append((labels, assignment.nearest_squared_distances))
    return blocks
