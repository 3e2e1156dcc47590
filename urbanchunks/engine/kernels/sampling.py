"""Kernels that summarise a chunk as a random sample of rows or a histogram of one feature."""

import numpy as np

from urbanchunks.engine.kernels.jit import inline, kernel
from urbanchunks.engine.kernels.signatures import Array1D, Array2D

# Bins double in width with each octave away from the origin, so no range is needed in advance.
_BIN_BITS, _OCTAVES = 11, 6
BINS_PER_SIGN = _OCTAVES << _BIN_BITS
# An inclusion probability may exceed 1, so that its row is kept when the sample is thinned. It is
# capped so that thinning still works when there are very many such rows.
MAX_INCLUSION = 64.0


@inline
def _hash_to_uniform(seed: int, index: int) -> float:
    """Return a number in (0, 1] that depends only on the arguments (a SplitMix64 step)."""
    z = np.uint64(seed) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64(z >> np.uint64(11)) + 1) * 2.0**-53


@kernel
def draw_poisson_sample[T: np.floating](
    squared_distances: Array1D[T],
    labels: Array1D[np.int32],
    weights: Array1D[np.float64],
    distance_factor: float,
    cluster_terms: Array1D[np.float64],
    seed: int,
) -> np.ndarray:
    """Draw a Poisson sample of the rows.

    A row's probability is weight * (squared distance * distance_factor + cluster_terms[label]).
    Returns a row of (row index, inclusion probability, uniform draw) for each sampled row.
    """
    sampled = np.empty((len(squared_distances), 3))
    count = 0
    for i in range(len(squared_distances)):
        inclusion_probability = (
            squared_distances[i] * distance_factor + cluster_terms[np.uintp(max(labels[i], 0))]
        )
        if weights.size:
            inclusion_probability *= weights[i]
        uniform_draw = _hash_to_uniform(seed, i)
        if uniform_draw <= inclusion_probability:
            sampled[count, 0], sampled[count, 2] = i, uniform_draw
            sampled[count, 1] = min(inclusion_probability, MAX_INCLUSION)
            count += 1
    return sampled[:count]


@kernel
def accumulate_histogram[T: np.floating](
    values: Array1D[T],
    weights: Array1D[np.float64],
    origin: float,
    unit: float,
    bins: Array2D[np.float64],
) -> None:
    """Add weight, sum and sum of squares of `values - origin` to `bins` (2 * BINS_PER_SIGN, 3)."""
    one = np.float32(1).view(np.int32)
    per_unit = 1 / unit
    for i in range(len(values)):
        offset = np.float64(values[i]) - origin
        if offset - offset == 0:
            bits = np.float32(1 + abs(offset) * per_unit).view(np.int32)
            step = min(int((bits - one) >> (23 - _BIN_BITS)), BINS_PER_SIGN - 1)
            bin_index = np.uintp(BINS_PER_SIGN + (step ^ -np.int64(offset < 0)))
            weight = weights[i] if weights.size else 1.0
            bins[bin_index, 0] += weight
            bins[bin_index, 1] += weight * offset
            bins[bin_index, 2] += weight * offset * offset


@kernel
def find_optimal_splits(cumulative_sums: Array2D[np.float64], k: int) -> np.ndarray:
    """Return the k + 1 boundaries that split sorted points with the minimum sum of squares.

    `cumulative_sums` (n + 1, 2) holds cumulative weights and sums. The optimal last boundary never
    decreases as points are added, so each of the k iterations takes O(n log n) by divide and
    conquer.
    """
    n = len(cumulative_sums) - 1
    cuts = np.zeros((k, n + 1), np.int32)
    gain = np.full(n + 1, -np.inf)
    gain[0] = 0
    for group in range(k):
        before, gain = gain, np.full(n + 1, -np.inf)
        pending = [(group + 1, n, group, n - 1)]
        while pending:
            low, high, left, right = pending.pop()
            end = (low + high) // 2
            cuts[group, end] = left
            for start in range(left, min(right, end - 1) + 1):
                total = cumulative_sums[end, 1] - cumulative_sums[start, 1]
                value = before[start] + total * total / (
                    cumulative_sums[end, 0] - cumulative_sums[start, 0]
                )
                if value > gain[end]:
                    gain[end], cuts[group, end] = value, start
            best = int(np.int64(cuts[group, end]))
            if low < end:
                pending.append((low, end - 1, left, best))
            if end < high:
                pending.append((end + 1, high, best, right))
    result = np.full(k + 1, n)
    for group in range(k - 1, -1, -1):
        result[group] = cuts[group, result[group + 1]]
    return result
