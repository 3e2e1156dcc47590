"""Cluster statistics and validity indices, from the sums of the final pass."""

from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.kernels.assigner import ClusterStatistics
from urbanchunks.engine.kernels.pairwise import compute_squared_distances

_CENTRES_PER_BLOCK = 256  # centres per block of the pairwise distance matrix


@dataclass(frozen=True)
class ClusterMetrics:
    """Statistics by nearest centre, in the features' units. NaN if there are no values."""

    sizes: np.ndarray
    means: np.ndarray
    standard_deviations: np.ndarray
    validity_indices: dict[str, float | None]


def compute_cluster_metrics(
    centres: np.ndarray, statistics: ClusterStatistics, factors: np.ndarray, *, is_fuzzy: bool
) -> ClusterMetrics:
    """Return the quality of `centres`, from the `describe` sums about them over all samples."""
    is_observed = statistics.observed_fractions > 0
    statistics = statistics.extrapolate_observed_sums()
    sizes = statistics.weight_sums
    used = statistics.weight_sums > 0
    n = statistics.weight_sums.sum()
    with np.errstate(invalid="ignore", divide="ignore"):
        offsets = statistics.offset_sums / sizes[:, None]
        variances = np.maximum(statistics.squared_offset_sums / sizes[:, None] - offsets**2, 0)
        scaled = (centres - centres[0]) * factors
        means = (scaled + offsets)[used]
        within = (variances[used] * sizes[used, None]).sum()
        between = (sizes[used] * ((means - np.average(means, 0, sizes[used])) ** 2).sum(1)).sum()
        (separations, overlaps), k = (
            _compute_centre_separations(scaled, statistics.distance_sums / sizes),
            used.sum(),
        )
        indices = {
            "sum_of_squares": statistics.hard_objective,
            "variance_kept": 1 - statistics.hard_objective / (within + between),
            "rebuild_rmse": np.sqrt(
                (statistics.squared_offset_sums / factors**2).sum() / n / len(factors)
            ),
            "calinski_harabasz": between / (k - 1) / (within / (n - k)) if k > 1 else np.nan,
            "davies_bouldin": overlaps[used].mean() if k > 1 else np.nan,
            "simplified_silhouette": statistics.silhouette_sum / n if k > 1 else np.nan,
        }
        if is_fuzzy:
            indices["partition_coefficient"] = statistics.squared_membership_sum / n
            indices["partition_entropy"] = statistics.entropy_sum / n
            indices["xie_beni"] = statistics.objective / n / separations.min() if k > 1 else np.nan
    finite = {name: float(value) if np.isfinite(value) else None for name, value in indices.items()}
    profiles = centres + offsets / factors, np.sqrt(variances) / factors
    means, deviations = (np.where(is_observed, profile, np.nan) for profile in profiles)
    return ClusterMetrics(sizes, means, deviations, finite)


def _compute_centre_separations(
    centres: np.ndarray, radii: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each centre's minimum squared distance to another, and its worst Davies-Bouldin ratio.

    The radius of an empty cluster is NaN, and it has no ratios.
    """
    separations = []
    overlaps = []
    for start in range(0, len(centres), _CENTRES_PER_BLOCK):
        block = slice(start, start + _CENTRES_PER_BLOCK)
        squared_distances = compute_squared_distances(centres, centres[block]).T
        np.fill_diagonal(squared_distances[:, start:], np.inf)
        separations.append(squared_distances.min(axis=1))
        ratios = (radii + radii[block, None]) / np.sqrt(squared_distances)
        overlaps.append(ratios.max(axis=1, where=~np.isnan(radii), initial=0))
    return np.concatenate(separations), np.concatenate(overlaps)
