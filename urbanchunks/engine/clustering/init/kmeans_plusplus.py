"""Initialisation by greedy k-means++, and swaps that replace a centre with a sample."""

import math
import operator
from functools import partial

import numpy as np

from urbanchunks.engine.clustering.passes import check_finite_objective
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data.samples import Chunk
from urbanchunks.engine.kernels import hartigan
from urbanchunks.engine.kernels.assigner import CentreAssigner
from urbanchunks.errors import UserError

# The kernel evaluates 5 candidates at a time. A large k benefits from more candidates.
_SMALL_K_CANDIDATE_COUNT = 5
_CANDIDATE_COUNT = 10
_MAX_SMALL_K = 30
# Above this k, centres are selected in batches. Each batch adds a tenth, so the distances used to
# sample it remain nearly correct. The size of a batch's distance matrix is also bounded.
_MAX_SEQUENTIAL_K = 127
_BATCH_GROWTH_RATE = 0.1
_BATCH_CANDIDATES_PER_CENTRE = 5
_MAX_BATCH_VALUES = 1 << 22
# A fuzzy swap takes a power of every distance, so it uses fewer candidates and rows.
_FCM_CANDIDATE_COUNT = 6
_FCM_MAX_ROWS = 4096
_REMOVAL_CANDIDATE_COUNT = 3  # cheapest centres to remove, so that repeated swaps differ
_MIN_IMMEDIATE_GAIN = 0.25  # of an average cluster's objective: accepted without iterating


def draw_weighted_indices(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` indices drawn in proportion to `weights`, with replacement."""
    cumulative = np.cumsum(weights, dtype=float)
    return np.searchsorted(cumulative, (1 - rng.random(count)) * cumulative[-1])


def kmeans_plusplus(
    sample: WeightedSample, k: int, rng: np.random.Generator, growth_rate: float = 0.0
) -> np.ndarray:
    """Return k of the points by greedy k-means++, or every distinct one if there are fewer.

    With `growth_rate`, they are picked in batches, each of which adds that fraction.
    """
    values = sample.values
    weights = sample.weights
    selected = [draw_weighted_indices(weights, 1, rng)[0]]
    first = sample.make_assigner(values[selected])(values, nearest=True)
    check_finite_objective(first.statistics)
    nearest = first.nearest_squared_distances
    if growth_rate or k > _MAX_SEQUENTIAL_K:
        selected = _select_seeds_in_batches(
            sample, selected, nearest, k, growth_rate or _BATCH_GROWTH_RATE, rng
        )
        return values[selected].astype(float)
    candidate_count = _SMALL_K_CANDIDATE_COUNT if k <= _MAX_SMALL_K else _CANDIDATE_COUNT
    while len(selected) < k and nearest.any():
        candidates = draw_weighted_indices(weights * nearest, candidate_count, rng)
        squared = sample.make_assigner(values[candidates])(values, matrix="squared").matrix.T
        np.minimum(squared, nearest, out=squared)
        best = np.einsum("ci,i->c", squared, weights).argmin()
        selected.append(candidates[best])
        nearest = squared[best]
        # The kernel's origin moves with the candidates, so rounding may not give exactly 0.
        nearest[candidates[best]] = 0
    return values[selected].astype(float)


def _select_seeds_in_batches(
    sample: WeightedSample,
    seed_indices: list[int],
    min_squared_distances: np.ndarray,
    k: int,
    growth_rate: float,
    rng: np.random.Generator,
) -> list[int]:
    """Add to the `seed_indices` points several at a time, picked greedily from a larger draw."""
    values = sample.values
    state = np.array([min_squared_distances, sample.weights], sample.values.dtype)
    max_batch_size = max(1, _MAX_BATCH_VALUES // len(values) // _BATCH_CANDIDATES_PER_CENTRE)
    while len(seed_indices) < k and state[0].any():
        count = min(
            k - len(seed_indices), math.ceil(len(seed_indices) * growth_rate), max_batch_size
        )
        candidates = draw_weighted_indices(
            state[0] * state[1], _BATCH_CANDIDATES_PER_CENTRE * count, rng
        )
        assigner = sample.make_assigner(values[candidates])
        parts = sample.as_parallel_chunks.reduce(
            "seed", partial(_compute_chunk_distances, assigner), operator.add
        )
        selected = candidates[hartigan.select_greedy_candidates(np.hstack(parts), state, count)]
        if not len(selected):  # the remaining distances are rounding error
            break
        state[0, selected] = 0
        seed_indices = seed_indices + selected.tolist()
    return seed_indices


def _compute_chunk_distances(assigner: CentreAssigner, chunk: Chunk) -> list[np.ndarray]:
    return [assigner(chunk.values, matrix="squared").matrix.T]


def propose_kmeans_swap(
    sample: WeightedSample, centres: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Return the centres after the best candidate swap, and the relative objective decrease.

    A swap with no immediate gain may still lead to a better minimum after convergence.
    """
    values = sample.values
    weights = sample.weights
    k = len(centres)
    assignment = sample.make_assigner(centres)(values, weights, labels=True, nearest=True)
    if k == 1 or assignment.statistics.objective == 0:
        return centres, 0.0
    candidates = draw_weighted_indices(
        weights * assignment.nearest_squared_distances, _CANDIDATE_COUNT, rng
    )
    squared = sample.make_assigner(values[candidates])(values, matrix="squared").matrix.T
    distances = np.array(
        [weights, assignment.nearest_squared_distances, assignment.second_squared_distances],
        values.dtype,
    )
    gains = hartigan.compute_swap_gains(squared, distances[0], assignment.labels, *distances[1:], k)
    # Replacing a candidate's own centre would only lead back to the same minimum.
    gains[np.arange(len(candidates)), assignment.labels[candidates]] = -np.inf
    candidate, removed = np.unravel_index(gains.argmax(), gains.shape)
    swapped = centres.copy()
    swapped[removed] = values[candidates[candidate]]
    return swapped, gains[candidate, removed] / assignment.statistics.objective


def propose_fcm_swap(
    sample: WeightedSample, centres: np.ndarray, m: float, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Like `propose_kmeans_swap`, for FCM's objective, which favours dense regions more."""
    subsample = sample.subsample(_FCM_MAX_ROWS)
    k = len(centres)
    values = subsample.values
    weights = subsample.weights
    nearest = subsample.make_assigner(centres)(values, nearest=True).nearest_squared_distances
    candidates = values[
        draw_weighted_indices(weights * np.sqrt(nearest) + 1e-300, _FCM_CANDIDATE_COUNT, rng)
    ].astype(float)
    if sample.has_residual:
        candidates[:, -1] = 0
    squared = subsample.make_assigner(np.vstack([centres, candidates]))(
        values, matrix="squared"
    ).matrix.T
    # A sample's part of the objective is (sum of its squared distances ^ (-1 / (m - 1))) ^ (1 - m).
    min_squared = np.maximum(squared.min(axis=0), 1e-30)
    affinities = (min_squared / np.maximum(squared, 1e-30)) ** np.float32(1 / (m - 1))
    affinity_sums = affinities[:k].sum(axis=0)
    weights = weights * min_squared

    def compute_objectives(affinity: np.ndarray) -> np.ndarray:
        return np.asarray(
            np.einsum("...i,i->...", np.maximum(affinity, 1e-30) ** np.float32(1 - m), weights)
        )

    added = k + compute_objectives(affinity_sums + affinities[k:]).argmin()
    objectives = compute_objectives(affinity_sums - affinities[:k] + affinities[added])
    # As in `propose_kmeans_swap`.
    objectives[squared[:k, squared[added].argmin()].argmin()] = np.inf
    removed = rng.choice(np.argsort(objectives)[: min(_REMOVAL_CANDIDATE_COUNT, k - 1)])
    swapped = centres.copy()
    swapped[removed] = candidates[added - k]
    return swapped, float(1 - objectives[removed] / max(compute_objectives(affinity_sums), 1e-300))


def select_distinct_seeds(
    sample: WeightedSample, k: int, rng: np.random.Generator, growth_rate: float = 0.0
) -> np.ndarray:
    """Return k seeds by greedy k-means++. Raise `UserError` if fewer samples are distinct."""
    centres = kmeans_plusplus(sample, k, rng, growth_rate)
    distinct_count = len({centre.tobytes() for centre in centres + 0.0})
    if distinct_count < k:
        raise UserError(
            f"n_samples={distinct_count} should be >= n_clusters={k}, counting only distinct valid "
            "samples. Request fewer clusters."
        )
    return centres


def select_seeds_with_swaps(sample: WeightedSample, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return k distinct seeds: k-means++, then swaps while they gain `_MIN_IMMEDIATE_GAIN`."""
    centres = select_distinct_seeds(sample, k, rng)
    for _ in range(k):
        swapped, gain = propose_kmeans_swap(sample, centres, rng)
        if gain < _MIN_IMMEDIATE_GAIN / k:
            break
        centres = swapped
    return centres
