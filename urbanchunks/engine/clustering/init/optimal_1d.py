"""The optimal K-Means of one feature, from one pass: a histogram, then dynamic programming."""

import operator
from functools import partial

import numpy as np

from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Chunk, Samples
from urbanchunks.engine.kernels import sampling

# The maximum relative error from binning. Bins are never split, which adds at most about their own
# inertia to the objective.
_MAX_BINNING_ERROR = 1e-4
_MAX_K = 512  # the table of cuts grows with k, and the bins become too few for each cluster
# The finest bins extend one unit from the median. A unit is an eighth of the inter-quantile range,
# or larger if the pilot's extremes would otherwise approach the last bin, at 63 units.
_RANGE_QUANTILES = (0.02, 0.5, 0.98)
_UNITS_PER_QUANTILE_RANGE = 8
_UNITS_PER_MAX_DEVIATION = 48


def compute_histogram(samples: Samples, pilot_sample: WeightedSample) -> tuple[np.ndarray, float]:
    """Return the (weight, sum, sum of squares) of each occupied bin, and their origin."""
    values = pilot_sample.values[:, 0].astype(float)
    low, median, high = np.quantile(values, _RANGE_QUANTILES).tolist()
    max_deviation = np.abs(values - median).max()
    bin_scale = (
        max((high - low) / _UNITS_PER_QUANTILE_RANGE, max_deviation / _UNITS_PER_MAX_DEVIATION)
        or 1.0
    )
    bins = samples.reduce(
        "histogram", partial(_compute_chunk_histogram, median, bin_scale), operator.add
    )
    return bins[bins[:, 0] > 0], median


def _compute_chunk_histogram(median: float, bin_scale: float, chunk: Chunk) -> np.ndarray:
    bins = np.zeros((2 * sampling.BINS_PER_SIGN, 3))
    values = chunk.values[:, 0]
    values = values if values.dtype == np.float32 else np.asarray(values, float)
    weights = np.array(() if chunk.weights is None else chunk.weights, float)
    sampling.accumulate_histogram(values, weights, median, bin_scale, bins)
    return bins


def find_optimal_centres(bins: np.ndarray, median: float, k: int) -> np.ndarray | None:
    """Return the optimal centres, or None if the bins are too coarse to guarantee them."""
    if len(bins) < k or k > _MAX_K:
        return None
    cumulative = np.zeros((len(bins) + 1, 2))
    np.cumsum(bins[:, :2], axis=0, out=cumulative[1:])
    split_indices = sampling.find_optimal_splits(cumulative, k)
    groups = np.add.reduceat(bins, split_indices[:-1])
    if not _compute_inertia(bins) <= _MAX_BINNING_ERROR * _compute_inertia(groups):
        return None
    return (median + groups[:, 1] / groups[:, 0])[:, None]


def _compute_inertia(bins: np.ndarray) -> float:
    return float(np.abs(bins[:, 2] - bins[:, 1] ** 2 / bins[:, 0]).sum())
