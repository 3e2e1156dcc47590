"""Coresets: a bounded number of weighted rows that approximate the full data.

Rows are drawn by importance sampling, and thinned to a bound by priority sampling: a row's priority
is its inclusion probability over its uniform draw, and those above a threshold are kept.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.convergence import AndersonAcceleration
from urbanchunks.engine.clustering.init.kmeans_plusplus import kmeans_plusplus
from urbanchunks.engine.clustering.iteration import run_iterations
from urbanchunks.engine.clustering.passes import check_finite_objective
from urbanchunks.engine.clustering.weighted_sample import Coreset, WeightedSample
from urbanchunks.engine.data.samples import Chunk, Samples
from urbanchunks.engine.kernels.assigner import CentreAssigner
from urbanchunks.engine.kernels.sampling import MAX_INCLUSION, draw_poisson_sample
from urbanchunks.engine.limits import (
    ROWS_PER_CLUSTER,
    choose_memory_order,
    get_max_sample_rows,
    get_pilot_row_count,
)
from urbanchunks.errors import UserError

# The pilot reads an eighth of the chunks, within these bounds: several regions, at a small cost.
_PILOT_CHUNK_COUNT_RANGE = (4, 16)
_PILOT_STRIDE = 8
_PILOT_ROWS_PER_CLUSTER = 4
# Rows used to refit the coarse centres when the first pilot is unrepresentative.
_MAX_SECOND_PILOT_ROWS = 16384
_COARSE_FIT_TOL, _COARSE_FIT_ITERATIONS = 1e-2, 3  # coarse centres only set probabilities
# Above both limits, more coarse centres are not worth their cost, because sampling by distance also
# finds rare groups.
_COARSE_CENTRE_LIMIT = 128
_COARSE_VALUE_LIMIT = 16384
# The test for diffuse data. With fewer centres, the pass is limited by memory bandwidth anyway.
_PROBE_ROWS, _MIN_PROBE_CENTRES, _MIN_DIFFUSE_FRACTION = 512, 8, 0.6
_MIN_ROWS = 16384  # a draw's noise is then under 1% of the objective
_REDUCTION_FACTOR = 16  # so that a search of many iterations costs about a pass or two
_MAX_ROWS_PER_CLUSTER = 20_000  # more would not move a centre
_TARGET_LOAD_FACTOR = 0.8  # of max_rows, since a draw's size is random
_CHUNK_CAPACITY_FACTOR = 4 / 3  # times a chunk's part of max_rows, since chunks differ
# Rows are compacted above this multiple of `max_rows`. Below it, the copy would allocate more
# memory than it frees.
_COMPACTION_FACTOR = 1.5
# Below this fraction of valid rows, sampling before filtering yields too few valid rows.
_MIN_VALID_FRACTION = 0.25
# The fractions of a draw allocated by weight, equally per coarse cluster, and by squared distance.
_WEIGHT_FRACTION = 0.4
_CLUSTER_FRACTION = 0.1
_DISTANCE_FRACTION = 0.5
# A cluster with one pilot row may be far rarer than that suggests, so its count is discounted.
_COUNT_DISCOUNT = 0.98


@dataclass(frozen=True)
class _SampledRows:
    values: np.ndarray
    weights: np.ndarray
    inclusion_probability: np.ndarray  # a value above 1 means certain inclusion
    uniform_draw: np.ndarray

    def filter_by_priority(self, threshold: float) -> _SampledRows:
        """Return the rows whose priority is above `threshold`."""
        keep = self.uniform_draw * threshold < self.inclusion_probability
        if keep.all():
            return self
        return _SampledRows(
            self.values[keep],
            self.weights[keep],
            self.inclusion_probability[keep],
            self.uniform_draw[keep],
        )


@dataclass(frozen=True)
class _PrioritySample:
    parts: tuple[_SampledRows, ...]  # these may still hold rows that fall below the threshold
    threshold: float = 1.0
    drawn_row_counts: tuple[int, ...] = ()  # the rows that each chunk drew, before any thinning
    # Whether a chunk exceeded its capacity and dropped rows that were far from every centre.
    has_overflowed: bool = False


def _find_priority_threshold(priorities: np.ndarray, max_rows: int) -> float:
    """Return the lowest threshold that leaves `max_rows` rows."""
    return (
        np.partition(priorities, -max_rows - 1)[-max_rows - 1]
        if len(priorities) > max_rows
        else 1.0
    )


def _merge_priority_samples(
    max_rows: int, left: _PrioritySample, right: _PrioritySample
) -> _PrioritySample:
    """Join two draws, thinning them evenly to `max_rows` rows."""
    parts = left.parts + right.parts
    threshold = max(left.threshold, right.threshold)
    row_count = sum(len(part.inclusion_probability) for part in parts)
    if row_count > max_rows:
        threshold = max(
            threshold,
            _find_priority_threshold(
                np.concatenate([p.inclusion_probability / p.uniform_draw for p in parts]), max_rows
            ),
        )
    if row_count > _COMPACTION_FACTOR * max_rows:
        parts = tuple(part.filter_by_priority(threshold) for part in parts)
    return _PrioritySample(
        parts,
        threshold,
        left.drawn_row_counts + right.drawn_row_counts,
        left.has_overflowed or right.has_overflowed,
    )


def _assemble_coreset(samples: Samples, priority_sample: _PrioritySample) -> Coreset:
    count = sum(
        np.count_nonzero(p.uniform_draw * priority_sample.threshold < p.inclusion_probability)
        for p in priority_sample.parts
    )
    values = np.empty(
        (count, samples.n_features), samples.dtype, choose_memory_order(samples.n_features)
    )
    weights = np.empty(count)
    inclusion_probability = np.empty(count)
    end = 0
    for part in priority_sample.parts:
        retained = part.filter_by_priority(priority_sample.threshold)
        rows = slice(end, end := end + len(retained.inclusion_probability))
        values[rows], weights[rows], inclusion_probability[rows] = (
            retained.values,
            retained.weights,
            retained.inclusion_probability,
        )
    inverse_probability = np.maximum(1, priority_sample.threshold / inclusion_probability)
    weighted_sample = WeightedSample(
        values,
        (weights * inverse_probability).astype(samples.dtype),
        samples.scale,
        samples.has_residual,
    )
    return Coreset(
        weighted_sample, inverse_probability.sum(), bool((inverse_probability == 1).all())
    )


def _take_rows(chunk: Chunk, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and weights of these rows, which are in order and distinct."""
    weights = np.ones(len(row_indices)) if chunk.weights is None else chunk.weights[row_indices]
    is_every_row = len(row_indices) == len(chunk.rows)
    return chunk.values if is_every_row else chunk.rows[row_indices], weights


def _sample_chunk_uniformly(max_rows: int, entropy: int, chunk: Chunk) -> _PrioritySample:
    """Return `max_rows` of a chunk's valid rows, reading few other rows if most are valid."""
    rng = np.random.default_rng([entropy, chunk.chunk_id])
    n = len(chunk.rows)
    rows = np.arange(n) if n <= max_rows else np.sort(rng.choice(n, max_rows, replace=False))
    values, weights = _take_rows(chunk, rows)
    valid = weights > 0
    finite = np.isfinite(values)
    if not finite.all():  # much faster than the per-row check
        valid &= finite.all(axis=1)
    if n > max_rows and valid.mean() < _MIN_VALID_FRACTION:
        usable = np.isfinite(chunk.values).all(axis=1)
        rows = np.flatnonzero(usable if chunk.weights is None else usable & (chunk.weights > 0))
        n = len(rows)
        rows = np.sort(rng.permutation(rows)[:max_rows])
        values, weights = _take_rows(chunk, rows)
    elif not valid.all():
        values = values[valid]
        weights = weights[valid]
    inclusion_probability = np.full(len(values), len(rows) / max(n, 1))
    return _PrioritySample(
        (_SampledRows(values, weights, inclusion_probability, inclusion_probability / 2),)
    )


def draw_uniform_sample(samples: Samples, row_count: int, rng: np.random.Generator) -> Coreset:
    """Return about `row_count` points, as many from each chunk."""
    kernel = partial(
        _sample_chunk_uniformly,
        math.ceil(row_count / len(samples.chunk_ids)),
        int(rng.integers(2**62)),
    )
    return _assemble_coreset(
        samples, samples.reduce("draw-rows", kernel, partial(_merge_priority_samples, 2**62))
    )


def get_pilot_size(n_features: int, dtype: np.dtype, k: int) -> int:
    """Return about how many rows the pilot holds."""
    requested_rows = max(get_pilot_row_count(n_features, dtype), _PILOT_ROWS_PER_CLUSTER * k)
    return min(requested_rows, get_max_sample_rows(n_features, dtype, k))


def draw_pilot_sample(samples: Samples, k: int, rng: np.random.Generator) -> Coreset:
    """Return a uniform sample of a few evenly spread chunks."""
    chunk_count = len(samples.chunk_ids)
    selected_count = min(
        chunk_count, int(np.clip(chunk_count // _PILOT_STRIDE, *_PILOT_CHUNK_COUNT_RANGE))
    )
    edges = np.arange(selected_count + 1) * chunk_count // selected_count
    positions = rng.integers(edges[:-1], edges[1:])
    rows = get_pilot_size(samples.n_features, samples.dtype, k)
    sample = draw_uniform_sample(samples.select_chunks(positions), rows, rng)
    if len(positions) < chunk_count and not sample.population_size:
        sample = draw_uniform_sample(samples, rows, rng)
        positions = np.arange(chunk_count)
    if not sample.population_size:
        raise UserError(
            "There are no valid samples (n_samples=0): each has a missing value or zero weight."
        )
    chunk_fraction = len(positions) / chunk_count
    weighted_sample = replace(sample.sample, weights=sample.sample.weights / chunk_fraction)
    return Coreset(
        weighted_sample,
        sample.population_size / chunk_fraction,
        sample.is_full_data and chunk_fraction == 1,
    )


def _sample_chunk_by_importance(
    assigner: CentreAssigner,
    distance_coefficient: float,
    cluster_probabilities: np.ndarray,
    chunk_capacities: dict[int, int],
    entropy: int,
    chunk: Chunk,
) -> _PrioritySample:
    assignment = assigner(chunk.rows, labels=True, nearest=True)
    check_finite_objective(assignment.statistics)
    weights = np.array(() if chunk.weights is None else chunk.weights, float)
    entropy = int(np.random.default_rng([entropy, chunk.chunk_id]).integers(2**62))
    drawn = draw_poisson_sample(
        assignment.nearest_squared_distances,
        assignment.labels,
        weights,
        distance_coefficient,
        cluster_probabilities,
        entropy,
    )
    priorities = drawn[:, 1] / drawn[:, 2]
    threshold = _find_priority_threshold(priorities, chunk_capacities[chunk.chunk_id])
    retained = drawn[priorities > threshold]
    part = _SampledRows(
        *_take_rows(chunk, retained[:, 0].astype(int)),
        retained[:, 1] / threshold,
        retained[:, 2].copy(),
    )
    return _PrioritySample((part,), 1.0, (len(drawn),), threshold >= MAX_INCLUSION)


def build_coreset(
    samples: Samples, pilot: Coreset, k: int, max_rows: int, rng: np.random.Generator
) -> Coreset:
    """Return up to `max_rows` rows, sampled in one pass so as to keep rare and distant groups.

    A row's inclusion probability grows with its distance from coarse centres and the rarity
    of its coarse cluster. Its weight is divided by that probability.
    """
    if pilot.is_full_data:
        return pilot
    min_rows = max(_MIN_ROWS, ROWS_PER_CLUSTER * k)
    if pilot.population_size <= min(max_rows * _TARGET_LOAD_FACTOR, 2 * min_rows):
        sample = draw_uniform_sample(samples, max_rows, rng)
        if sample.is_full_data:
            return replace(sample, pass_count=1)
    size = min(
        max_rows * _TARGET_LOAD_FACTOR,
        max(min_rows, pilot.population_size / _REDUCTION_FACTOR),
        _MAX_ROWS_PER_CLUSTER * k,
    )
    k = min(k, max(_COARSE_CENTRE_LIMIT, _COARSE_VALUE_LIMIT // samples.n_features))
    is_diffuse = _is_diffuse(pilot.sample, k)
    drawn = _draw_importance_sample(
        samples,
        pilot.sample,
        size,
        max_rows,
        np.ones(len(samples.chunk_ids)),
        1 if is_diffuse else k,
        rng,
    )
    sample = _assemble_coreset(samples, drawn)
    requested_rows = np.array(drawn.drawn_row_counts)
    if not drawn.has_overflowed and requested_rows.sum() <= 2 * len(sample.sample.values):
        return replace(sample, pass_count=1, is_diffuse=is_diffuse)
    # The pilot missed data, or a few chunks hold most of it. Redraw with the new counts.
    del drawn
    pilot_sample = sample.sample.subsample(min(_MAX_SECOND_PILOT_ROWS, max_rows // 4 + k))
    del sample
    drawn = _draw_importance_sample(
        samples, pilot_sample, size, max_rows, requested_rows + requested_rows.mean() / 3, k, rng
    )
    return replace(_assemble_coreset(samples, drawn), pass_count=2)


def _is_diffuse(pilot_sample: WeightedSample, k: int) -> bool:
    """Return whether most rows are nearer to the mean than to any of `k` other rows.

    k centres then leave most of the variance, so the distance to the mean finds as many outliers.
    """
    values = pilot_sample.values[:: math.ceil(len(pilot_sample.values) / (k + _PROBE_ROWS))]
    if len(values) < k + _PROBE_ROWS // 2 or k < _MIN_PROBE_CENTRES:
        return False
    is_centre = np.arange(len(values)) * k % len(values) < k  # k evenly spread rows
    centres = np.vstack([values[is_centre], values.mean(axis=0, dtype=float)])
    labels = pilot_sample.make_assigner(centres)(values[~is_centre], labels=True).labels
    return bool(np.mean(labels == k) > _MIN_DIFFUSE_FRACTION)


def _draw_importance_sample(
    samples: Samples,
    pilot_sample: WeightedSample,
    target_rows: float,
    max_rows: int,
    chunk_weights: np.ndarray,
    k: int,
    rng: np.random.Generator,
) -> _PrioritySample:
    """Draw about `target_rows` rows, capping each chunk to bound pending merge memory."""
    counts = np.ceil(
        chunk_weights / chunk_weights.sum() * max_rows * _CHUNK_CAPACITY_FACTOR
    ).astype(int)
    chunk_capacities = dict(zip(samples.chunk_ids.tolist(), counts.tolist(), strict=True))
    coarse_centres = kmeans_plusplus(pilot_sample, k, rng)
    if len(coarse_centres) == k:
        coarse_centres = run_iterations(
            pilot_sample.as_parallel_chunks,
            CentreParameters(coarse_centres),
            AndersonAcceleration(_COARSE_FIT_TOL),
            _COARSE_FIT_ITERATIONS,
        ).centres
    assigner = pilot_sample.make_assigner(coarse_centres)
    assignment = assigner(pilot_sample.values, pilot_sample.weights, sums="update", labels=True)
    weight_sums = assignment.statistics.weight_sums
    member_counts = np.bincount(assignment.labels, minlength=len(coarse_centres))
    discounted = weight_sums * (member_counts - _COUNT_DISCOUNT) / np.maximum(member_counts, 1)
    rarity = np.maximum(discounted, weight_sums.sum() * 1e-12)
    per_cluster = target_rows * (
        _WEIGHT_FRACTION / weight_sums.sum() + _CLUSTER_FRACTION / len(coarse_centres) / rarity
    )
    per_distance = target_rows * _DISTANCE_FRACTION / max(assignment.statistics.objective, 1e-200)
    kernel = partial(
        _sample_chunk_by_importance,
        assigner,
        per_distance,
        per_cluster,
        chunk_capacities,
        int(rng.integers(2**62)),
    )
    return samples.reduce("draw-sample", kernel, partial(_merge_priority_samples, max_rows))
