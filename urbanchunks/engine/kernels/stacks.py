"""Distances and sums for long rows, as matrix products on a stack in the L2 cache.

Transposing a panel of long rows would cost too much, so they are copied into `stack`, which has
shape (lanes, padded features). The other arguments are as in `panels`.

Distances are expanded into dot products, which halves their arithmetic. Those that would lose
precision by cancellation, or that nearly tie for nearest, are recomputed from the differences.
"""

import numpy as np

from urbanchunks.engine.kernels import simd
from urbanchunks.engine.kernels.jit import borrow_arrays, inline, subroutine
from urbanchunks.engine.kernels.membership import find_two_nearest
from urbanchunks.engine.kernels.panels import Array, Span, Vec
from urbanchunks.engine.kernels.simd import load, load_repeated, store, store_register_sums, where
from urbanchunks.engine.kernels.widening import UNENCODED, Conversion, widen_row

# The largest ratio of the two squared norms' sum to their expanded distance: 8 bits may cancel.
_MAX_CANCELLATION = 256
_TIE_RATIO = 1.001  # of squared distances: many times the float32 error that this leaves


@inline
def _shift_and_scale(values: Vec, origin_and_scale: Array, f: int) -> Vec:
    return (values - load(origin_and_scale, 0, f)) * load(origin_and_scale, 1, f)


@inline
def load_row(
    x: Array,
    conversion: Conversion,
    i: int,
    origin_and_scale: Array,
    stack: Array,
    stack_index: int,
) -> tuple[float, float]:
    """Copy row `i` of `x` into `stack`, shifted and scaled, or zeros if it has a missing value.

    Returns 0 if the row is all finite (otherwise NaN), and the copy's squared norm.
    """
    squares = zero = simd.broadcast(x, 0)
    n_features, lanes = x.shape[1], simd.get_lane_count(x)
    tail = n_features - n_features % lanes
    next_row_address = np.intp(x.ctypes.data) + (i + 1) * x.strides[0]
    source, row, item_bytes = x, i, x.itemsize
    if conversion[0] != UNENCODED:
        widen_row(next_row_address - x.strides[0], n_features, conversion, stack, stack_index)
        source, row, item_bytes = stack, stack_index, 2
    for f in range(0, tail, lanes):
        simd.prefetch_l1(next_row_address + f * item_bytes)
        v = _shift_and_scale(load(source, row, f), origin_and_scale, f)
        store(stack, stack_index, f, v)
        squares += v * v
    if tail < n_features:
        v = simd.load_masked(source, row, tail, n_features - tail)
        v = _shift_and_scale(v, origin_and_scale, tail)
        store(stack, stack_index, tail, v)
        squares += v * v
    squared_norm = simd.reduce_sum(squares)
    if squared_norm < np.inf:
        return 0.0, squared_norm
    nan_if_missing = zero
    for f in range(0, n_features, lanes):
        v = simd.load_masked(source, row, f, min(lanes, n_features - f))
        nan_if_missing += v - v
    if simd.reduce_sum(nan_if_missing) == 0:  # the squares overflowed
        return 0.0, squared_norm
    for f in range(0, n_features, lanes):
        store(stack, stack_index, f, zero)
    return np.nan, 0.0


@inline
def compute_row_distance(stack: Array, stack_index: int, centres: Array, j: int) -> float:
    """Return the sum of squared differences between one stacked row and centre `j`."""
    even = odd = simd.broadcast(stack, 0)
    for f in range(0, stack.shape[1], simd.get_lane_count(stack)):
        difference = load(stack, stack_index, f) - load(centres, j, f)
        even, odd = odd, even + difference * difference
    return simd.reduce_sum(even + odd)


@subroutine
def store_dot_products(
    stack: Array, n_features: int, centres: Array, products: Array, prefetch_address: int
) -> None:
    """Fill `products` (centres, lanes). A group of centres stays in the L1 cache."""
    stack, centres, products = borrow_arrays((stack, centres, products))
    last, side = len(centres) - 1, simd.REGISTER_BYTES // stack.itemsize
    group_size = 4 if -len(centres) % 4 < -len(centres) % 5 else 5  # whichever pads less
    # This stride prefetches one stack of rows over the whole product.
    prefetch_stride = min(simd.VECTOR_BYTES // (last // group_size + 1) + 1, simd.CACHE_LINE_BYTES)
    for j in range(0, len(centres), group_size):
        j1, j2, j3, j4 = min(j + 1, last), min(j + 2, last), min(j + 3, last), min(j + 4, last)
        for i in range(0, len(stack), simd.REGISTERS_PER_VECTOR):
            a = b = c = d = e = simd.broadcast(stack, 0)
            for step in range((n_features + side - 1) // side):
                simd.prefetch_l2(prefetch_address)
                prefetch_address += prefetch_stride
                f = step * side
                v = simd.load_stacked(stack, i, f)
                a, b = a + v * load_repeated(centres, j, f), b + v * load_repeated(centres, j1, f)
                c, d = c + v * load_repeated(centres, j2, f), d + v * load_repeated(centres, j3, f)
                if group_size == 5:
                    e += v * load_repeated(centres, j4, f)
            store_register_sums(products, j, i, a)
            store_register_sums(products, j1, i, b)
            store_register_sums(products, j2, i, c)
            store_register_sums(products, j3, i, d)
            if group_size == 5:
                store_register_sums(products, j4, i, e)


@subroutine
def _recompute_distances(
    stack: Array, lane_bits: int, centres: Array, j: int, squared_distances: Array
) -> None:
    stack, centres, squared_distances = borrow_arrays((stack, centres, squared_distances))
    while lane_bits:
        i, lane_bits = simd.pop_lowest_bit(lane_bits)
        squared_distances[j, i] = compute_row_distance(stack, i, centres, j)


@inline
def compute_stack_distances(
    x: Array,
    conversion: Conversion,
    span: Span,
    origin_and_scale: Array,
    centres: Array,
    k: int,
    squared_centre_norms: Array,
    stack: Array,
    squared_distances: Array,
    lane_buffer: Array,
) -> Vec:
    """Like `panels.compute_panel_distances`, but leaves the rows in `stack`."""
    for i in range(span[1]):
        lane_buffer[0, i], lane_buffer[1, i] = load_row(
            x, conversion, span[0] + i, origin_and_scale, stack, i
        )
    next_rows_address = np.intp(x.ctypes.data) + (span[0] + len(stack)) * x.strides[0]
    store_dot_products(stack, x.shape[1], centres, squared_distances, next_rows_address)
    zero = simd.broadcast(x, 0)
    for j in range(len(centres)):
        norms = load(lane_buffer, 1, 0) + squared_centre_norms[j]
        distances = norms - 2 * load(squared_distances, j, 0)
        store(squared_distances, j, 0, distances)
        # Negated, so that it includes the NaN of an overflow.
        is_imprecise = where(norms < _MAX_CANCELLATION * distances, zero, 1) == 1
        lane_bits = simd.get_mask_bits(is_imprecise)
        if lane_bits:
            _recompute_distances(stack, lane_bits, centres, j, squared_distances)
    _, nearest, second = find_two_nearest(squared_distances, 0, k)
    tie_limit = where(second < nearest * _TIE_RATIO, nearest * _TIE_RATIO, 0)
    for j in range(k):
        lane_bits = simd.get_mask_bits(load(squared_distances, j, 0) < tie_limit)
        if lane_bits:
            _recompute_distances(stack, lane_bits, centres, j, squared_distances)
    return load(lane_buffer, 0, 0)


@inline
def accumulate_row(
    stack: Array,
    stack_index: int,
    centres: Array,
    j: int,
    weight: float,
    sums: Array,
    squared_sums: Array,
) -> None:
    """Add a stacked row's offset from centre `j` to `sums`, and its square to `squared_sums`.

    `squared_sums` may be empty.
    """
    for f in range(0, stack.shape[1], simd.get_lane_count(stack)):
        difference = load(stack, stack_index, f) - load(centres, j, f)
        store(sums, j, f, load(sums, j, f) + weight * difference)
        if squared_sums.shape[0]:
            store(squared_sums, j, f, load(squared_sums, j, f) + weight * difference * difference)


@subroutine
def accumulate_fuzzy_rows(stack: Array, weights: Array, sums: Array) -> None:
    """Add every stacked row to every centre's sum, weighted by `weights` (centres, lanes)."""
    stack, weights, sums = borrow_arrays((stack, weights, sums))
    last, lanes = np.uintp(len(sums) - 1), simd.get_lane_count(stack)
    for first in range(0, len(sums), 5):
        j, j1, j2 = np.uintp(first), min(np.uintp(first + 1), last), min(np.uintp(first + 2), last)
        j3, j4 = min(np.uintp(first + 3), last), min(np.uintp(first + 4), last)
        for f in range(0, stack.shape[1], lanes):
            a, b, c = load(sums, j, f), load(sums, j1, f), load(sums, j2, f)
            d, e = load(sums, j3, f), load(sums, j4, f)
            next_column_address = np.intp(stack.ctypes.data) + (f + lanes) * stack.itemsize
            for i in range(lanes):
                simd.prefetch_l1(next_column_address + i * stack.strides[0])
                v = load(stack, i, f)
                a, b, c = a + v * weights[j, i], b + v * weights[j1, i], c + v * weights[j2, i]
                d, e = d + v * weights[j3, i], e + v * weights[j4, i]
            store(sums, j, f, a)
            store(sums, j1, f, b)
            store(sums, j2, f, c)
            store(sums, j3, f, d)
            store(sums, j4, f, e)
