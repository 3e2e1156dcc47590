"""The fused kernel: one read of a chunk gives its distances, memberships, labels and sums."""

import numpy as np

from urbanchunks.engine.kernels import accumulation, panels, simd, stacks
from urbanchunks.engine.kernels.assignment_layout import (
    DESCRIBE,
    ENTROPY,
    HARD_OBJECTIVE,
    MEMBERSHIP_CHANGE,
    MEMBERSHIPS,
    N_TOTALS,
    NO_SUMS,
    OBJECTIVE,
    PARTITION,
    SAMPLE_COUNT,
    SILHOUETTE,
    SQUARED_DISTANCES,
    SUM_BY_COLUMN,
    SUM_BY_ROW,
    AssignmentOutputs,
    AssignmentScratch,
)
from urbanchunks.engine.kernels.buffers import allocate_aligned
from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel, subroutine
from urbanchunks.engine.kernels.membership import compute_memberships, find_two_nearest, log2
from urbanchunks.engine.kernels.panels import Array, Span, Vec
from urbanchunks.engine.kernels.signatures import Array1D, Array2D
from urbanchunks.engine.kernels.simd import load, store, where
from urbanchunks.engine.kernels.widening import Conversion

# Panels between flushes of the working sums into float64, to bound float32 rounding error.
# A column's sums are spread over a register's lanes, so they need fewer flushes.
_COLUMN_FLUSH_INTERVAL, _ROW_FLUSH_INTERVAL = 256, 32


@inline
def _compute_membership_change(
    squared_distances: Array, memberships: Array, k: int, m: float, inverse_total: Vec, weight: Vec
) -> float:
    """Return the largest membership change from the previous centres, which start at row `k`."""
    best = find_two_nearest(squared_distances, k, k)[1]
    old_inverse = compute_memberships(squared_distances, k, k, best, m, memberships)[0]
    change = simd.broadcast(inverse_total, 0)
    for j in range(k):
        difference = (
            load(memberships, j, 0) * inverse_total - load(memberships, k + j, 0) * old_inverse
        )
        change = simd.maximum(change, simd.maximum(difference, 0 - difference))
    return simd.reduce_max(where(weight == 0, 0, change))


@inline
def _accumulate_fuzziness(
    memberships: Array, k: int, inverse_total: Vec, weight: Vec, totals: Array
) -> None:
    partition = entropy = simd.broadcast(weight, 0)
    for j in range(k):
        u = load(memberships, j, 0) * inverse_total
        partition += u * u
        entropy += where(u == 0, 0, u * log2(u))
    totals[PARTITION] += simd.reduce_sum(partition * weight)
    totals[ENTROPY] -= simd.reduce_sum(entropy * weight) * np.log(2)


@inline
def _load_weights(
    sample_weights: Array, span: Span, missing: Vec, lane_buffer: Array
) -> tuple[Vec, Vec]:
    """Return the mask of the panel's valid samples, and their weights (0 for the rest)."""
    if span[1] < simd.get_lane_count(lane_buffer):
        store(lane_buffer, 0, 0, missing + 1)
        missing = simd.load_masked(lane_buffer, 0, 0, span[1]) - 1
    weight = (
        simd.load_masked(sample_weights, 0, span[0], span[1])
        if sample_weights.size
        else simd.broadcast(lane_buffer, 1)
    )
    return missing == 0, where(missing == 0, weight, 0)


@inline
def _compute_prefetch_stride(k: int, sum_mode: int, has_fuzzy_sums: bool) -> int:
    """Return the stride in bytes that spreads prefetches of the next panel over the loops."""
    # Loops over the features: one per group of five centres, one per remaining centre, one to load,
    # one to sum by row, and a quarter to transpose.
    measuring = k // 5 + k % 5
    loops = measuring * (2 if has_fuzzy_sums else 1) + (2.25 if sum_mode >= SUM_BY_ROW else 1.25)
    return min(int(simd.VECTOR_BYTES / 2 / loops) + 1, simd.CACHE_LINE_BYTES)


@inline
def _store_labels(label: Vec, span: Span, scratch: AssignmentScratch, labels: Array) -> None:
    store(scratch.lane_buffer, 0, 0, label)
    for i in range(span[1]):
        scratch.linked_lists[2, i] = np.int32(scratch.lane_buffer[0, i])
    if labels.size:
        for i in range(span[1]):
            labels[np.uintp(span[0] + i)] = scratch.linked_lists[2, i]


@inline
def _store_matrix(rows: Array, factor: Vec, valid: Vec, first_sample: int, matrix: Array) -> None:
    for j in range(matrix.shape[0]):
        store(matrix, j, first_sample, where(valid, load(rows, j, 0) * factor, np.nan))


@subroutine
def _copy_aligned(values: Array) -> Array:
    copy = allocate_aligned(values.dtype, values.shape[0], values.shape[1])
    for j in range(values.shape[0]):
        for f in range(values.shape[1]):
            copy[j, f] = values[j, f]
    return copy


@kernel
def assign_samples[T: np.floating](
    x: Array2D[T],
    conversion: Conversion,
    is_transposed: bool,
    weights: Array2D[T],
    origin_and_scale: Array2D[T],
    centres: Array2D[T],
    k: int,
    m: float | None,
    stack_height: int | None,
    change_limit: float,
    sum_mode: int,
    matrix_kind: int,
    labels: Array1D[np.int32],
    nearest_squared_distances: Array2D[T],
    matrix: Array2D[T],
) -> AssignmentOutputs:
    """Run one assignment pass over `x`. `assigner.CentreAssigner` prepares the arguments.

    `m` is `None` for K-Means, and `stack_height` is `None` when distances are computed in panels.
    Only stacks take a `conversion`. The branches that depend on a `None` argument are not compiled.
    """
    d = x.shape[0] if is_transposed else x.shape[1]
    lanes, width = simd.get_lane_count(x), origin_and_scale.shape[1]
    summed, squared = k if sum_mode else 0, k if sum_mode == DESCRIBE else 0
    scratch = AssignmentScratch(
        _copy_aligned(origin_and_scale),
        _copy_aligned(centres),
        np.empty(len(centres), x.dtype),
        allocate_aligned(x.dtype, panels.STRIP_FEATURES, lanes),
        allocate_aligned(x.dtype, 0 if stack_height is None else stack_height, width),
        allocate_aligned(x.dtype, 2 * k, lanes),
        allocate_aligned(x.dtype, 2 * k, lanes),
        allocate_aligned(x.dtype, 2, lanes),
        allocate_aligned(
            x.dtype,
            summed,
            (d + 1) * lanes // simd.REGISTERS_PER_VECTOR if sum_mode == SUM_BY_COLUMN else width,
        ),
        allocate_aligned(x.dtype, squared, width),
        np.empty((3, k + lanes), np.int32),
    )
    out = AssignmentOutputs(
        np.zeros((1, N_TOTALS))[0],
        np.zeros((summed, d + 1 if sum_mode == SUM_BY_COLUMN else width)),
        np.zeros((squared, width)),
        np.zeros((2, k)),
        labels,
        nearest_squared_distances,
        matrix,
    )
    _assign_panels(
        x,
        conversion,
        is_transposed,
        weights,
        k,
        m,
        stack_height,
        change_limit,
        sum_mode,
        matrix_kind,
        scratch,
        out,
    )
    return out


@subroutine  # inlined among the allocations, its loops are up to a third slower
def _assign_panels(
    x: Array,
    conversion: Conversion,
    is_transposed: bool,
    sample_weights: Array,
    k: int,
    m: float | None,
    stack_height: int | None,
    change_limit: float,
    sum_mode: int,
    matrix_kind: int,
    scratch: AssignmentScratch,
    out: AssignmentOutputs,
) -> None:
    n, n_features = (x.shape[1], x.shape[0]) if is_transposed else (x.shape[0], x.shape[1])
    x, sample_weights, scratch, out = borrow_arrays((x, sample_weights, scratch, out))
    origin_and_scale, centres, squared, memberships = (
        scratch.origin_and_scale,
        scratch.centres,
        scratch.squared_distances,
        scratch.memberships,
    )
    lanes, totals = simd.get_lane_count(x), out.totals
    has_fuzzy_sums = m is not None and sum_mode != DESCRIBE and k > 1
    step = 0 if is_transposed else _compute_prefetch_stride(k, sum_mode, has_fuzzy_sums)
    if stack_height is not None:
        for j in range(len(centres)):  # the stack is still all zeros
            scratch.squared_centre_norms[j] = stacks.compute_row_distance(
                scratch.stack, 0, centres, j
            )
    period = lanes * (_COLUMN_FLUSH_INTERVAL if sum_mode == SUM_BY_COLUMN else _ROW_FLUSH_INTERVAL)

    for first in range(0, n, lanes):
        span = (first, min(lanes, n - first))
        prefetch_address = np.intp(x.ctypes.data) + (
            0 if is_transposed else (first + lanes) * x.strides[0]
        )
        if stack_height is not None:
            missing = stacks.compute_stack_distances(
                x,
                conversion,
                span,
                origin_and_scale,
                centres,
                k,
                scratch.squared_centre_norms,
                scratch.stack,
                squared,
                scratch.lane_buffer,
            )
        else:
            missing, prefetch_address = panels.compute_panel_distances(
                x,
                is_transposed,
                span,
                origin_and_scale,
                centres,
                scratch.strip,
                squared,
                prefetch_address,
                step,
            )
        valid, weight = _load_weights(sample_weights, span, missing, scratch.lane_buffer)
        label, best, second = find_two_nearest(squared, 0, k)
        totals[SAMPLE_COUNT] += simd.reduce_sum(where(valid, simd.broadcast(x, 1), 0))
        if out.nearest_squared_distances.size:
            store(out.nearest_squared_distances, 0, first, where(valid, best, np.nan))
            store(out.nearest_squared_distances, 1, first, second)
        if out.matrix.size and matrix_kind == SQUARED_DISTANCES:
            _store_matrix(squared, simd.broadcast(x, 1), valid, first, out.matrix)
        if out.labels.size or (sum_mode >= SUM_BY_ROW and not has_fuzzy_sums):
            _store_labels(where(valid, label, -1), span, scratch, out.labels)

        cost = where(weight == 0, 0, weight * best)
        if sum_mode == DESCRIBE:
            totals[HARD_OBJECTIVE] += simd.reduce_sum(cost)
            closeness = where(best < second, simd.sqrt(best / second), 1)
            totals[SILHOUETTE] += simd.reduce_sum(weight * (1 - closeness))
        if m is not None:
            inverse, damping = compute_memberships(squared, 0, k, best, m, memberships)
            cost *= damping
            if len(centres) > k:
                change = _compute_membership_change(squared, memberships, k, m, inverse, weight)
                totals[MEMBERSHIP_CHANGE] = max(totals[MEMBERSHIP_CHANGE], change)
                if change >= change_limit:  # further changes cannot affect the result
                    centres = centres[:k]
            if out.matrix.size and matrix_kind == MEMBERSHIPS:
                _store_matrix(memberships, inverse, valid, first, out.matrix)
            if sum_mode == DESCRIBE:
                _accumulate_fuzziness(memberships, k, inverse, weight, totals)
            elif has_fuzzy_sums:
                weight *= inverse * damping
        totals[OBJECTIVE] += simd.reduce_sum(cost)

        if sum_mode == SUM_BY_COLUMN:
            accumulation.accumulate_by_column(n_features, has_fuzzy_sums, label, weight, scratch)
        elif m is not None and sum_mode == SUM_BY_ROW and has_fuzzy_sums:
            accumulation.accumulate_by_membership(
                x,
                is_transposed,
                span,
                stack_height,
                weight,
                scratch,
                out.cluster_totals,
                prefetch_address,
                step,
            )
        elif sum_mode != NO_SUMS:
            accumulation.accumulate_by_label(
                x,
                is_transposed,
                span,
                stack_height,
                weight,
                best,
                scratch,
                out.cluster_totals,
                prefetch_address,
                step,
            )
        if (first + lanes) & (period - 1) == 0 or first + lanes >= n:
            accumulation.flush_sums(
                scratch.sums,
                out.sums,
                lanes // simd.REGISTERS_PER_VECTOR if sum_mode == SUM_BY_COLUMN else 1,
            )
            accumulation.flush_sums(scratch.squared_sums, out.squared_sums, 1)
