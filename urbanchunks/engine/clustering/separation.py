"""Whether clusters are separate groups, or only partitions of one continuous distribution.

Between separate groups the density falls. A sample's depth is its distance from the boundary with
its second-nearest centre, divided by its own centre's distance from that boundary. Where the
density is uniform, or peaks at the boundary, no depth bin holds more samples than the first.
"""

from enum import Enum, auto

import numpy as np

from urbanchunks.engine.clustering.weighted_sample import WeightedSample

_BIN_COUNT = 6
_BIN_WIDTH = 0.2
# The maximum ratio of boundary density to interior density for separated clusters. Gaussians 3
# standard deviations apart have 0.66.
_MAX_BOUNDARY_DENSITY_RATIO = 0.75
# Partitions of a ring or a curve also have a denser interior, but their density is flat near the
# boundary. So if the ratio exceeds `_WEAK_BOUNDARY_DENSITY_RATIO`, the density must rise by a
# factor of `_MIN_DENSITY_INCREASE` in the second bin.
_WEAK_BOUNDARY_DENSITY_RATIO = 0.4
_MIN_DENSITY_INCREASE = 1.15
# Significance thresholds in standard errors: for one cluster, and for all clusters pooled.
_CLUSTER_Z_THRESHOLD = 2.0
_POOLED_Z_THRESHOLD = 3.0
_MIN_CLUSTER_SIZE = 4  # fewer samples are outliers
_BLOCK_VALUES = 1 << 21  # distances held at once


class Separation(Enum):
    """Which clusters are surrounded by a low-density boundary."""

    NONE = auto()  # no significant separation overall, or one cluster is clearly unseparated
    PARTIAL = auto()
    COMPLETE = auto()


def assess_separation(sample: WeightedSample, centres: np.ndarray) -> Separation:
    """Return how well the clusters of `centres` are separated in `sample`."""
    k = len(centres)
    labels, depths = _compute_margins(sample, centres)
    sizes = np.bincount(labels, minlength=k)
    if np.median(sizes) < _MIN_CLUSTER_SIZE or np.count_nonzero(sizes >= _MIN_CLUSTER_SIZE) < 2:
        return Separation.NONE
    # Weights are rescaled to add up to each cluster's count, which determines its sampling noise.
    weights = sample.weights * sizes[labels] / np.bincount(labels, sample.weights, k)[labels]
    bands = np.clip(depths / _BIN_WIDTH, 0, _BIN_COUNT).astype(int)
    counts = np.bincount(labels * (_BIN_COUNT + 1) + bands, weights, k * (_BIN_COUNT + 1)).reshape(
        k, -1
    )
    counts = np.vstack([counts, counts.sum(axis=0)])
    boundary = counts[:, 0]
    inside = counts[:, 1:_BIN_COUNT].max(axis=1)
    z_scores = (boundary - _MAX_BOUNDARY_DENSITY_RATIO * inside) / np.sqrt(
        boundary + _MAX_BOUNDARY_DENSITY_RATIO**2 * inside + 1
    )
    pooled_z = z_scores[-1]
    max_z = z_scores[:-1].max()
    is_flat = (
        boundary[-1] > _WEAK_BOUNDARY_DENSITY_RATIO * inside[-1]
        and counts[-1, 1] < _MIN_DENSITY_INCREASE * boundary[-1]
    )
    if is_flat or pooled_z > -_POOLED_Z_THRESHOLD or max_z > _CLUSTER_Z_THRESHOLD:
        return Separation.NONE
    return Separation.COMPLETE if max_z < -_CLUSTER_Z_THRESHOLD else Separation.PARTIAL


def _compute_margins(sample: WeightedSample, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's label and depth."""
    assigner = sample.make_assigner(centres)
    centre_distances = assigner(centres, matrix="squared").matrix
    labels = []
    depths = []
    blocks = len(sample.values) * len(centres) // _BLOCK_VALUES + 1
    for block in np.array_split(sample.values, blocks):
        assignment = assigner(block, labels=True, nearest=True, matrix="squared")
        assignment.matrix[np.arange(len(block)), assignment.labels] = np.inf
        spacing = centre_distances[assignment.labels, assignment.matrix.argmin(axis=1)]
        labels.append(assignment.labels)
        depths.append(
            (assignment.second_squared_distances - assignment.nearest_squared_distances)
            / np.where(spacing > 0, spacing, np.inf)
        )
    return np.concatenate(labels), np.concatenate(depths)
