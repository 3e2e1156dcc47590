"""The mixture kernel: one read of a chunk gives its probabilities, labels and moments.

It works in float64 for any input dtype, since a covariance needs twice the digits of its data.
"""

import math
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.allocation import allocate_uninitialised
from urbanchunks.engine.kernels import simd
from urbanchunks.engine.kernels.assigner import (
    LABEL_DTYPE,
    Assignment,
    ClusterStatistics,
    MatrixKind,
    StatisticsMode,
)
from urbanchunks.engine.kernels.buffers import allocate_aligned_arrays
from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel
from urbanchunks.engine.kernels.membership import exp2, log2
from urbanchunks.engine.kernels.narrow_rows import Rows
from urbanchunks.engine.kernels.panels import Array, Span, Vec
from urbanchunks.engine.kernels.signatures import Array1D, Array2D
from urbanchunks.engine.kernels.simd import load, store, where

# Values of `sum_mode`: no sums, products of all feature pairs, squares only, or sums by label.
NO_SUMS, SUM_PRODUCTS, SUM_SQUARES, DESCRIBE = range(4)
# Indices into `totals`.
OBJECTIVE, SAMPLE_COUNT, HARD_OBJECTIVE, SILHOUETTE, PARTITION, ENTROPY, N_TOTALS = range(7)
# Relative to the likeliest component. A smaller density would not change a float64 sum.
_MIN_RESPONSIBILITY_LOG2 = -64.0
_FLOAT64 = np.dtype(float)
_LANES, _REGISTER_LANES = simd.VECTOR_BYTES // 8, simd.REGISTER_BYTES // 8


class GaussianComponents(NamedTuple):
    """A mixture, such that a density is exp(log_constant - |factor (x - mean)|^2 / 2)."""

    means: Array  # (k, d)
    precision_factors: Array  # (k, d * d) lower triangles, or (k, d) diagonals
    log_constants: Array  # (k,), with the component's weight
    feature_scales: Array  # (d,): the scale of `describe`'s distances


class _GaussianScratch(NamedTuple):
    values: Array  # (d, lanes), 0 where missing
    differences: Array  # (d, lanes) from one mean
    responsibilities: Array  # (k, lanes)
    lane_buffer: Array  # (1, lanes)


class _GaussianOutputs(NamedTuple):
    totals: Array
    products: Array  # (k, a register for the weight, each offset and each product of two)
    moments: Array  # (3, k, d): sums of offsets, of their squares, and in column 0, of weights
    distance_sums: Array
    labels: Array
    negative_log_likelihoods: Array  # (1, samples): minus the log-likelihood
    matrix: Array  # (k, samples)


@inline
def _load_panel(x: Array, weights: Array, span: Span, scratch: _GaussianScratch) -> tuple[Vec, Vec]:
    """Copy a panel of samples to `scratch.values`. Return which are valid, and their weights."""
    values, lane_buffer = scratch.values, scratch.lane_buffer
    store(lane_buffer, 0, 0, simd.broadcast(lane_buffer, np.nan))
    for i in range(span[1]):
        sample_index = np.uintp(span[0] + i)
        lane_buffer[0, i] = weights[sample_index] if weights.size else 1.0
        for f in range(x.shape[1]):
            values[f, i] = x[sample_index, f]
    weight = load(lane_buffer, 0, 0)
    nan_if_missing = weight - weight
    for f in range(x.shape[1]):
        v = load(values, f, 0)
        nan_if_missing += v - v
        store(values, f, 0, where(v - v == 0, v, 0))
    return nan_if_missing == 0, where(nan_if_missing == 0, weight, 0)


@inline
def _compute_log_density(components: GaussianComponents, j: int, scratch: _GaussianScratch) -> Vec:
    d, precision_factors, differences = (
        len(scratch.values),
        components.precision_factors,
        scratch.differences,
    )
    squared = simd.broadcast(differences, 0)
    if precision_factors.shape[1] == d:
        for a in range(d):
            whitened = (load(scratch.values, a, 0) - components.means[j, a]) * precision_factors[
                j, a
            ]
            squared += whitened * whitened
    else:
        for a in range(d):
            difference = load(scratch.values, a, 0) - components.means[j, a]
            store(differences, a, 0, difference)
            whitened = difference * precision_factors[j, np.uintp(a * d + a)]
            for b in range(a):
                whitened += load(differences, b, 0) * precision_factors[j, np.uintp(a * d + b)]
            squared += whitened * whitened
    return components.log_constants[j] - 0.5 * squared


@inline
def _compute_responsibilities(
    components: GaussianComponents, scratch: _GaussianScratch
) -> tuple[Vec, Vec, Vec]:
    """Fill `scratch.responsibilities` with each density divided by the largest.

    Returns the label and log of the largest density, and the sum of the relative densities.
    """
    responsibilities = scratch.responsibilities
    label, best, total = (
        simd.broadcast(responsibilities, 0),
        simd.broadcast(responsibilities, -np.inf),
        simd.broadcast(responsibilities, 0),
    )
    for j in range(len(responsibilities)):
        density = _compute_log_density(components, j, scratch)
        store(responsibilities, j, 0, density)
        label, best = where(best < density, j, label), simd.maximum(density, best)
    for j in range(len(responsibilities)):
        relative_density = exp2(
            (load(responsibilities, j, 0) - best) * (1 / math.log(2)), _MIN_RESPONSIBILITY_LOG2
        )
        store(responsibilities, j, 0, relative_density)
        total += relative_density
    return label, best, total


@inline
def _accumulate_products(
    means: Array, j: int, weight: Vec, scratch: _GaussianScratch, out: Array
) -> None:
    simd.add_folded(out, j, 0, weight)
    column = _REGISTER_LANES
    for a in range(len(scratch.values)):
        difference = load(scratch.values, a, 0) - means[j, a]
        store(scratch.differences, a, 0, difference)
        weighted = weight * difference
        simd.add_folded(out, j, column, weighted)
        for b in range(a + 1):
            column += _REGISTER_LANES
            simd.add_folded(out, j, column, weighted * load(scratch.differences, b, 0))
        column += _REGISTER_LANES


@inline
def _accumulate_squares(
    x: Array, span: Span, means: Array, j: int, lane_buffer: Array, moments: Array
) -> None:
    """Add the samples to `moments`, weighted by `lane_buffer[0]`: mostly 0 for wide samples."""
    for i in range(span[1]):
        weight = lane_buffer[0, i]
        if weight > 0:
            moments[2, j, 0] += weight
            for f in range(x.shape[1]):
                difference = x[np.uintp(span[0] + i), f] - means[j, f]
                moments[0, j, f] += weight * difference
                moments[1, j, f] += weight * difference * difference


@inline
def _accumulate_quality_sums(
    components: GaussianComponents,
    label: Vec,
    inverse_total: Vec,
    weight: Vec,
    scratch: _GaussianScratch,
    out: _GaussianOutputs,
) -> None:
    """Accumulate the distance and membership sums that the validity indices require."""
    assigned_distance = partition = entropy = simd.broadcast(weight, 0)
    other_distance = simd.broadcast(weight, np.inf)
    for j in range(len(scratch.responsibilities)):
        squared = simd.broadcast(weight, 0)
        for f in range(len(scratch.values)):
            difference = (
                load(scratch.values, f, 0) - components.means[j, f]
            ) * components.feature_scales[f]
            squared += difference * difference
        distance = simd.sqrt(squared)
        assigned_distance = where(label == j, distance, assigned_distance)
        other_distance = where(label == j, other_distance, simd.minimum(distance, other_distance))
        out.distance_sums[j] += simd.reduce_sum(where(label == j, weight * distance, 0))
        u = where(weight == 0, 0, load(scratch.responsibilities, j, 0) * inverse_total)
        partition += u * u
        entropy += where(u == 0, 0, u * log2(u))
    silhouette = where(
        assigned_distance < other_distance,
        1 - assigned_distance / other_distance,
        where(other_distance < assigned_distance, other_distance / assigned_distance - 1, 0),
    )
    out.totals[HARD_OBJECTIVE] += simd.reduce_sum(weight * assigned_distance * assigned_distance)
    out.totals[SILHOUETTE] += simd.reduce_sum(weight * silhouette)
    out.totals[PARTITION] += simd.reduce_sum(weight * partition)
    out.totals[ENTROPY] -= simd.reduce_sum(weight * entropy) * math.log(2)


@kernel
def _assign_samples[T: np.floating](
    x: Array2D[T],
    weights: Array1D[np.float64],
    components: GaussianComponents,
    sum_mode: int,
    scratch: _GaussianScratch,
    out: _GaussianOutputs,
) -> None:
    x, weights, components, scratch, out = borrow_arrays((x, weights, components, scratch, out))
    responsibilities, lane_buffer = scratch.responsibilities, scratch.lane_buffer
    for first in range(0, len(x), _LANES):
        span = (first, min(_LANES, len(x) - first))
        valid, weight = _load_panel(x, weights, span, scratch)
        label, best, total = _compute_responsibilities(components, scratch)
        cost, inverse = 0 - best - log2(total) * math.log(2), 1 / total
        out.totals[OBJECTIVE] += simd.reduce_sum(where(weight == 0, 0, weight * cost))
        out.totals[SAMPLE_COUNT] += simd.reduce_sum(where(valid, simd.broadcast(lane_buffer, 1), 0))
        if out.labels.size:
            store(lane_buffer, 0, 0, where(valid, label, -1))
            for i in range(span[1]):
                out.labels[np.uintp(first + i)] = np.int32(lane_buffer[0, i])
        if out.negative_log_likelihoods.size:
            store(out.negative_log_likelihoods, 0, first, where(valid, cost, np.nan))
        if out.matrix.size:
            for j in range(len(responsibilities)):
                store(
                    out.matrix,
                    j,
                    first,
                    where(valid, load(responsibilities, j, 0) * inverse, np.nan),
                )
        if sum_mode == DESCRIBE:
            _accumulate_quality_sums(components, label, inverse, weight, scratch, out)
        for j in range(len(responsibilities) if sum_mode != NO_SUMS else 0):
            component_weight = where(
                weight == 0, 0, load(responsibilities, j, 0) * inverse * weight
            )
            if sum_mode == DESCRIBE:
                component_weight = where(label == j, weight, 0)
            if simd.reduce_max(component_weight) == 0:
                continue
            if sum_mode == SUM_PRODUCTS:
                _accumulate_products(components.means, j, component_weight, scratch, out.products)
            else:
                store(lane_buffer, 0, 0, component_weight)
                _accumulate_squares(x, span, components.means, j, lane_buffer, out.moments)


class GaussianAssigner:
    """A mixture laid out for the kernel. Callable on many chunks, from any thread.

    With `sums="update"` the sums are in the features' own units, and `squared_offset_sums` has the
    shape of the covariances. `nearest` gives minus each sample's log-likelihood.
    """

    def __init__(self, components: GaussianComponents, dtype: np.dtype) -> None:
        self.components = GaussianComponents(
            *(np.array(part, float, order="C") for part in components)
        )
        self.dtype = dtype

    def __call__(
        self,
        x: Rows,
        weights: Array | None = None,
        *,
        sums: StatisticsMode = "none",
        labels: bool = False,
        nearest: bool = False,
        matrix: MatrixKind = "none",
    ) -> Assignment:
        """Run an assignment pass over `x` (n, d), which may have any strides."""
        x = np.asarray(x)
        (k, d), n = self.components.means.shape, len(x)
        update = SUM_SQUARES if self.components.precision_factors.shape[1] == d else SUM_PRODUCTS
        sum_mode = {"none": NO_SUMS, "update": update, "describe": DESCRIBE}[sums]
        terms = (d + 1) * (d + 2) // 2 * (sum_mode == SUM_PRODUCTS)
        shapes = (d, _LANES), (d, _LANES), (k, _LANES), (1, _LANES), (k, terms * _REGISTER_LANES)
        *scratch, products = allocate_aligned_arrays(_FLOAT64, *shapes)
        padded_length = n + _LANES  # the kernel stores full vectors
        out = _GaussianOutputs(
            np.zeros(N_TOTALS),
            products,
            np.zeros((3, k, d)),
            np.zeros(k),
            allocate_uninitialised((n * labels,), LABEL_DTYPE),
            allocate_uninitialised((1, padded_length * nearest), _FLOAT64),
            allocate_uninitialised((k, padded_length * (matrix != "none")), _FLOAT64),
        )
        sample_weights = np.array(() if weights is None else weights, float)
        _assign_samples(
            np.asarray(x, self.dtype),
            sample_weights,
            self.components,
            sum_mode,
            _GaussianScratch(*scratch),
            out,
        )
        costs, responsibilities = (
            out.negative_log_likelihoods[0, :n],
            out.matrix[:, :n].T.astype(self.dtype, copy=False),
        )
        return Assignment(
            self._build_statistics(out, sum_mode), out.labels, costs, costs[:0], responsibilities
        )

    def _build_statistics(self, out: _GaussianOutputs, sum_mode: int) -> ClusterStatistics:
        offsets, squares, weight_sums = out.moments[0], out.moments[1], out.moments[2, :, 0]
        if sum_mode == DESCRIBE:
            factors = self.components.feature_scales
            offsets, squares = offsets * factors, squares * factors**2
        elif sum_mode == SUM_PRODUCTS:
            # The terms are the lower triangle of the products of (1, offset), row by row.
            k, d = offsets.shape
            terms, moment_matrices = (
                out.products.reshape(k, -1, _REGISTER_LANES).sum(axis=2),
                np.empty((k, d + 1, d + 1)),
            )
            lower = np.tri(d + 1, dtype=bool)
            moment_matrices[:, lower] = moment_matrices.transpose(0, 2, 1)[:, lower] = terms
            weight_sums, offsets, squares = (
                moment_matrices[:, 0, 0],
                moment_matrices[:, 1:, 0],
                moment_matrices[:, 1:, 1:],
            )
        objective, count, *quality = out.totals.tolist()
        return ClusterStatistics(
            objective, int(count), 0.0, weight_sums, offsets, squares, out.distance_sums, *quality
        )
