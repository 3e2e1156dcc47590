"""Sketch kernels: project rows, and label them from their projections.

`origin_and_scale` holds an origin and a scale for each feature. A row of `candidate_masks` has a
bit for each centre, set if that centre may be nearer than the assigned one.
"""

import numpy as np

from urbanchunks.engine.kernels import panels, simd, stacks
from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel
from urbanchunks.engine.kernels.membership import find_two_nearest
from urbanchunks.engine.kernels.panels import Array, Vec
from urbanchunks.engine.kernels.reassignment import WORD_BITS
from urbanchunks.engine.kernels.signatures import Array1D, Array2D
from urbanchunks.engine.kernels.simd import load, store, where
from urbanchunks.engine.kernels.widening import Conversion

# Rows of the lane buffer in `assign_by_bounds`: the labels; the first and last candidate centre;
# and the residuals and the nearest centres' scores, both increased by the rounding error bound.
_LABEL, _FIRST, _LAST, _RESIDUAL_BOUND, _NEAREST_BOUND, N_SCREENED = range(6)


@inline
def _sum_squares(rows: Array, row_count: int) -> Vec:
    total = simd.broadcast(rows, 0)
    for j in range(row_count):
        total += load(rows, j, 0) * load(rows, j, 0)
    return total


@inline
def _compute_squared_residual(stack: Array, i: int, directions: Array, coordinates: Array) -> float:
    """Return the squared norm of row `i` of `stack` minus its projection."""
    total = simd.broadcast(stack, 0)
    for f in range(0, stack.shape[1], simd.get_lane_count(stack)):
        residual = load(stack, i, f)
        for j in range(len(directions)):
            residual = residual - coordinates[j, i] * load(directions, j, f)
        total += residual * residual
    return simd.reduce_sum(total)


@kernel
def project_samples[T: np.floating](
    x: Array2D[T],
    conversion: Conversion,
    origin_and_scale: Array2D[T],
    directions: Array2D[T],
    min_residual_fraction: float,
    scratch: tuple[Array2D[T], Array2D[T], Array2D[T]],
    out: Array2D[T],
) -> None:
    """Fill `out` (directions + 1, samples) with each row's coordinates, then its residual.

    `origin_and_scale` and `directions` are as wide as the stack in `scratch`. A squared residual
    below `min_residual_fraction` of the squared norm is computed directly, to avoid cancellation.
    A missing sample's residual is NaN, and that of one too large to square is infinite.
    """
    x, origin_and_scale, directions, out = borrow_arrays((x, origin_and_scale, directions, out))
    stack, coordinates, lane_buffer = borrow_arrays(scratch)
    lanes, count = simd.get_lane_count(x), len(directions)
    for first in range(0, len(x), lanes):
        row_count = min(lanes, len(x) - first)
        for i in range(row_count):
            lane_buffer[0, i], lane_buffer[1, i] = stacks.load_row(
                x, conversion, first + i, origin_and_scale, stack, i
            )
        next_rows_address = np.intp(x.ctypes.data) + (first + lanes) * x.strides[0]
        stacks.store_dot_products(stack, x.shape[1], directions, coordinates, next_rows_address)
        missing, length = load(lane_buffer, 0, 0), load(lane_buffer, 1, 0)
        store(lane_buffer, 0, 0, length - _sum_squares(coordinates, count))
        for i in range(row_count):
            if lane_buffer[0, i] < lane_buffer[1, i] * min_residual_fraction:
                lane_buffer[0, i] = _compute_squared_residual(stack, i, directions, coordinates)
        for j in range(count):
            store(out, j, first, load(coordinates, j, 0) + missing)
        residual = where(length < np.inf, simd.sqrt(load(lane_buffer, 0, 0)), np.inf)
        store(out, count, first, residual + missing)


@inline
def _screen_panel(
    terms: Array, squared_distances: Array, residual: Vec, rounding_error: float, lane_buffer: Array
) -> None:
    """Fill `lane_buffer` for a panel. A missing sample's residual is NaN, and its label -1."""
    k = len(squared_distances)
    for j in range(k):
        store(squared_distances, j, 0, load(squared_distances, j, 0) + terms[0, j])
    label, best, second = find_two_nearest(squared_distances, 0, k)
    length = max_separation = simd.broadcast(squared_distances, 0)
    for j in range(k):
        length = where(label == j, terms[1, j], length)
        max_separation = where(label == j, terms[2, j], max_separation)
    # Rounding errors grow with the sample's squared length, which is at most this.
    slack = rounding_error * (2 * (best + length) + residual * residual)
    residual_norm, floor = simd.sqrt(residual * residual + slack), best + slack
    limit, first, last = (
        floor + residual_norm * max_separation,
        simd.broadcast(squared_distances, k),
        simd.broadcast(squared_distances, -1),
    )
    if simd.reduce_max(
        where(limit < second * (1 - rounding_error), simd.broadcast(squared_distances, 0), 1)
    ):
        for j in range(k):
            is_excluded = limit < where(
                label == j, np.inf, load(squared_distances, j, 0) * (1 - rounding_error)
            )
            first, last = (
                where(is_excluded, first, simd.minimum(first, j)),
                where(is_excluded, last, j),
            )
    store(lane_buffer, _LABEL, 0, where(residual == residual, label, -1))
    store(lane_buffer, _FIRST, 0, first)
    store(lane_buffer, _LAST, 0, where(residual == residual, last, -1))
    store(lane_buffer, _RESIDUAL_BOUND, 0, residual_norm)
    store(lane_buffer, _NEAREST_BOUND, 0, floor)


@inline
def _mark_candidates(
    squared_distances: Array,
    lane_buffer: Array,
    i: int,
    centre_separations: Array,
    rounding_error: float,
    candidate_masks: Array,
    mask_index: int,
) -> bool:
    """Flag the centres that may be nearer than lane `i`'s label. Return whether any exist."""
    assigned_label, is_ambiguous, bits = (
        np.uintp(max(lane_buffer[_LABEL, i], 0)),
        False,
        np.uintp(WORD_BITS),
    )
    for word_index in range(candidate_masks.shape[1]):
        candidate_masks[mask_index, word_index] = 0
    for j in range(np.uintp(lane_buffer[_FIRST, i]), np.uintp(lane_buffer[_LAST, i] + 1)):
        score_margin = (
            squared_distances[j, i] * (1 - rounding_error) - lane_buffer[_NEAREST_BOUND, i]
        )
        is_candidate = (j != assigned_label) & (
            not score_margin
            > lane_buffer[_RESIDUAL_BOUND, i] * centre_separations[assigned_label, j]
        )
        candidate_masks[mask_index, j // bits] |= np.uint64(is_candidate) << j % bits
        is_ambiguous |= is_candidate
    return is_ambiguous


@kernel
def assign_by_bounds[T: np.floating](
    sketch: Array2D[T],
    origin_and_scale: Array2D[T],
    projected_centres: Array2D[T],
    terms: Array2D[T],
    centre_separations: Array2D[T],
    rounding_error: float,
    scratch: tuple[Array2D[T], Array2D[T], Array2D[T]],
    old_labels: Array1D[np.int16],
    labels: Array1D[np.int16],
    rows: Array1D[np.int64],
    candidate_masks: Array2D[np.uint64],
) -> int:
    """Label each column of `sketch`, and return how many labels changed or are ambiguous.

    Those samples are listed in `rows` and `candidate_masks`. `projected_centres` holds the centres'
    coordinates, and `centre_separations` twice the distances between their residual vectors. The
    rows of `terms` are each centre's squared residual norm, its squared norm, and its largest
    separation. A missing sample's label is -1.
    """
    sketch, origin_and_scale, projected_centres, terms, centre_separations = borrow_arrays(
        (sketch, origin_and_scale, projected_centres, terms, centre_separations)
    )
    strip, squared, row = borrow_arrays(scratch)
    (count, n), lanes, candidate_count = sketch.shape, simd.get_lane_count(sketch), 0
    for first in range(0, n, lanes):
        span = (first, min(lanes, n - first))
        panels.compute_panel_distances(
            sketch[: count - 1],
            True,
            span,
            origin_and_scale,
            projected_centres,
            strip,
            squared,
            0,
            0,
        )
        _screen_panel(
            terms, squared, panels.load_partial(sketch, count - 1, *span), rounding_error, row
        )
        for i in range(span[1]):
            sample_index, assigned_label = np.uintp(first + i), np.intp(row[_LABEL, i])
            labels[sample_index] = assigned_label
            if row[_LAST, i] >= 0 or assigned_label != old_labels[sample_index]:
                rows[candidate_count] = sample_index
                is_ambiguous = _mark_candidates(
                    squared,
                    row,
                    i,
                    centre_separations,
                    rounding_error,
                    candidate_masks,
                    candidate_count,
                )
                candidate_count += is_ambiguous | (assigned_label != old_labels[sample_index])
    return candidate_count
