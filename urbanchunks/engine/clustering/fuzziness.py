"""Selection of FCM's m, and detection of collapsed (coincident) centres."""

import numpy as np

from urbanchunks.engine.clustering.passes import find_nearest_centres
from urbanchunks.engine.clustering.sketch.basis import (
    centre_and_scale,
    compute_randomised_pca,
    subsample_to_pilot_size,
)
from urbanchunks.engine.clustering.weighted_sample import WeightedSample

DEFAULT_M = 2.0
# m = 1 + 1 / e. Whole exponents up to 4 need no logarithm in the kernel.
_EXPONENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 1024, 4096)
# The means of a Gaussian's two halves are 1.6 standard deviations apart. Collapsed centres are
# about 0 apart.
_MIN_SEPARATION = 0.4
_ONE_SIGMA_QUANTILE = 0.68  # the fraction of a Gaussian within one standard deviation
# Row limits in total and per pair of centres, which estimate the spread to within about 5%.
_MAX_EVALUATION_ROWS, _MAX_ROWS_PER_PAIR = 16384, 512


def list_m_candidates(sample: WeightedSample, rng: np.random.Generator) -> list[float]:
    """Return the candidate values of m, in descending order from 2.

    With z the centred samples at unit length and L the top eigenvalue of mean(z z'), centres that
    all equal the mean are a stable solution above m = 1 / (1 - 2L).
    """
    rows, weight_fractions, _ = centre_and_scale(subsample_to_pilot_size(sample))
    lengths = np.sqrt(np.einsum("if,if->i", rows, rows))
    rows *= (np.sqrt(weight_fractions) / np.where(lengths > 0, lengths, 1))[:, None]
    max_eigenvalue = compute_randomised_pca(rows[:, :-1] if sample.has_residual else rows, 1, rng)[
        0
    ][0]
    critical_m = np.inf if max_eigenvalue >= 0.5 else 1 / (1 - 2 * max_eigenvalue)
    m_candidates = [1 + 1 / exponent for exponent in _EXPONENTS]
    return [m for m in m_candidates[:-1] if m < critical_m] + m_candidates[-1:]


def has_collapsed_centres(sample: WeightedSample, centres: np.ndarray) -> bool:
    """Return whether any centre is close to its neighbour, relative to their samples' spread.

    The spread is taken along the line that joins the two, so it is independent of n_features.
    """
    if len(centres) == 1:
        return False
    subsample = sample.subsample(_MAX_EVALUATION_ROWS)
    factors = sample.as_single_chunk.scale_factors
    labels = subsample.make_assigner(centres)(subsample.values, labels=True).labels
    centre_sample = WeightedSample(
        centres.astype(subsample.values.dtype), np.ones(len(centres)), subsample.scale
    )
    for cluster, (first, second) in enumerate(find_nearest_centres(centre_sample, centres, 2)[0]):
        neighbour = second if first == cluster else first
        direction = (centres[neighbour] - centres[cluster]) * factors
        rows = np.flatnonzero((labels == cluster) | (labels == neighbour))
        rows = np.random.default_rng(0).permutation(rows)[:_MAX_ROWS_PER_PAIR]
        if not direction.any():
            return True
        if len(rows):
            projections = np.einsum(
                "if,f->i", (subsample.values[rows] - centres[cluster]) * factors, direction
            )
            projections /= (direction**2).sum()  # the two centres are now at 0 and 1
            # A quantile, so that a few outliers cannot make two clusters appear collapsed.
            spread = np.quantile(
                np.abs(projections - 0.5),
                _ONE_SIGMA_QUANTILE,
                weights=subsample.weights[rows],
                method="inverted_cdf",
            )
            if spread * _MIN_SEPARATION > 1:
                return True
    return False
