"""Distances and sums for one panel: as many samples as a vector has lanes.

A panel is processed in strips of features, each small enough for the L1 cache.
`x` is (samples, features), or (features, samples) when `is_transposed` is set. `origin_and_scale`
holds an origin and a scale for each feature, applied as values are loaded. `span` is
(first sample, sample count).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from urbanchunks.engine.kernels import simd
from urbanchunks.engine.kernels.jit import inline
from urbanchunks.engine.kernels.simd import load, store, where

STRIP_FEATURES = 64
Array = np.ndarray
Span = tuple[int, int]
Vec = Any  # a `simd.VectorType` value, which exists only in compiled code


@inline
def _prefetch_next(prefetch_address: int, prefetch_stride: int) -> int:
    """Prefetch part of the next panel, so that memory access overlaps the arithmetic."""
    simd.prefetch_l2(prefetch_address)
    simd.prefetch_l2(prefetch_address + prefetch_stride)
    return prefetch_address + 2 * prefetch_stride


@inline
def _prefetch_vector(x: Array, row: int, column: int) -> None:
    start = np.intp(x.ctypes.data) + row * x.strides[0] + column * x.itemsize
    for end_of_line in range(63, simd.VECTOR_BYTES, 64):
        simd.prefetch_l1(start + end_of_line)


def _create_accumulator(term: Callable[..., Vec]) -> Callable[..., Any]:
    @inline
    def accumulate(
        left: Array,
        left_offset: int,
        right: Array,
        right_offset: int,
        depth: int,
        out: Array,
        out_offset: int,
        prefetch_address: int,
        prefetch_stride: int,
    ) -> int:
        """Add term(left[j, p], right[p]) to out[j] for every p, five rows of `left` at a time.

        Prefetches memory starting at `prefetch_address`, and returns the next address to prefetch.
        """
        rows = left.shape[0]
        for j in range(0, rows - 4, 5):
            a, b, c = (
                load(out, j, out_offset),
                load(out, j + 1, out_offset),
                load(out, j + 2, out_offset),
            )
            d, e = load(out, j + 3, out_offset), load(out, j + 4, out_offset)
            for p in range(depth):
                prefetch_address = _prefetch_next(prefetch_address, prefetch_stride)
                v, left_column = load(right, p, right_offset), np.uintp(left_offset + p)
                a, b = a + term(left[j, left_column], v), b + term(left[j + 1, left_column], v)
                c, d = c + term(left[j + 2, left_column], v), d + term(left[j + 3, left_column], v)
                e += term(left[j + 4, left_column], v)
            store(out, j, out_offset, a)
            store(out, j + 1, out_offset, b)
            store(out, j + 2, out_offset, c)
            store(out, j + 3, out_offset, d)
            store(out, j + 4, out_offset, e)
        for j in range(rows - rows % 5, rows):
            a = load(out, j, out_offset)
            for p in range(depth):
                prefetch_address = _prefetch_next(prefetch_address, prefetch_stride)
                a += term(left[j, np.uintp(left_offset + p)], load(right, p, right_offset))
            store(out, j, out_offset, a)
        return prefetch_address

    return accumulate


@inline
def _square_difference(centre: float, samples: Vec) -> Vec:
    # Not the dot-product expansion, which loses precision for samples far from the origin.
    difference = samples - centre
    return difference * difference


@inline
def _multiply_by_weight(weight: float, features: Vec) -> Vec:
    return weight * features


add_squared_differences = _create_accumulator(_square_difference)
add_products = _create_accumulator(_multiply_by_weight)


@inline
def load_partial(x: Array, row: int, column: int, lane_count: int) -> Vec:
    if lane_count == simd.get_lane_count(x):
        return load(x, row, column)
    return simd.load_masked(x, row, column, lane_count)


@inline
def _transpose_strip(
    x: Array, rows: Span, columns: Span, strip: Array, prefetch_address: int, prefetch_stride: int
) -> int:
    side = simd.REGISTER_BYTES // x.itemsize
    last = (rows[0] + rows[1] - 1, columns[0] + columns[1] - 1)
    for i in range(0, rows[1], side):
        for j in range(0, columns[1], side):
            for _ in range(4):
                prefetch_address = _prefetch_next(prefetch_address, prefetch_stride)
            simd.transpose_block(x, (rows[0] + i, columns[0] + j), last, strip, (j, i))
    return prefetch_address


@inline
def load_strip(
    x: Array,
    is_transposed: bool,
    span: Span,
    origin_and_scale: Array,
    feature_range: Span,
    strip: Array,
    prefetch_address: int,
    prefetch_stride: int,
) -> tuple[Vec, int]:
    """Load `feature_range` into `strip`, shifted and scaled, with 0 for missing values.

    Returns a vector that is NaN for samples with any missing value (otherwise 0), and the next
    address to prefetch.
    """
    (start, depth), lanes, missing = feature_range, simd.get_lane_count(x), simd.broadcast(x, 0)
    if not is_transposed:
        prefetch_address = _transpose_strip(
            x, span, feature_range, strip, prefetch_address, prefetch_stride
        )
    for p in range(depth):
        prefetch_address = _prefetch_next(prefetch_address, prefetch_stride)
        f = np.uintp(start + p)
        if is_transposed:  # this feature, four panels ahead
            _prefetch_vector(x, start + p, span[0] + 4 * lanes)
        elif (
            x.shape[1] > STRIP_FEATURES
        ):  # the next strip, which `_prefetch_next` has loaded into the L2 cache
            _prefetch_vector(x, span[0] + p % lanes, start + STRIP_FEATURES + p - p % lanes)
        v = load_partial(x, start + p, span[0], span[1]) if is_transposed else load(strip, p, 0)
        nan_if_missing = v - v
        missing += nan_if_missing
        store(
            strip,
            p,
            0,
            where(nan_if_missing == 0, (v - origin_and_scale[0, f]) * origin_and_scale[1, f], 0),
        )
    return missing, prefetch_address


@inline
def compute_panel_distances(
    x: Array,
    is_transposed: bool,
    span: Span,
    origin_and_scale: Array,
    centres: Array,
    strip: Array,
    squared_distances: Array,
    prefetch_address: int,
    prefetch_stride: int,
) -> tuple[Vec, int]:
    """Fill `squared_distances` (centres, lanes) for a panel, leaving the last strip in `strip`.

    Returns a vector that is 0 for samples whose features are all finite, and NaN for the rest.
    """
    n_features = x.shape[0] if is_transposed else x.shape[1]
    missing = simd.broadcast(x, 0)
    for j in range(centres.shape[0]):
        store(squared_distances, j, 0, missing)
    for start in range(0, n_features, STRIP_FEATURES):
        depth = min(STRIP_FEATURES, n_features - start)
        nan_if_any_missing, prefetch_address = load_strip(
            x,
            is_transposed,
            span,
            origin_and_scale,
            (start, depth),
            strip,
            prefetch_address,
            prefetch_stride,
        )
        missing += nan_if_any_missing
        prefetch_address = add_squared_differences(
            centres, start, strip, 0, depth, squared_distances, 0, prefetch_address, prefetch_stride
        )
    return missing, prefetch_address


@inline
def accumulate_columns(
    strip: Array, n_features: int, centres: Array, j: int, w: Vec, out: Array
) -> None:
    """Add a narrow panel's weighted offsets from centre `j`, and then its weight, to `out[j]`."""
    side = simd.REGISTER_BYTES // strip.itemsize
    for f in range(n_features):
        simd.add_folded(out, j, f * side, w * (load(strip, f, 0) - centres[j, f]))
    simd.add_folded(out, j, n_features * side, w)


@inline
def _get_row(
    x: Array, is_transposed: bool, span: Span, strip: Array, i: int, feature_range: Span
) -> Vec:
    return (
        load(strip, i, 0)
        if is_transposed
        else load_partial(x, span[0] + i, feature_range[0], feature_range[1])
    )


@inline
def accumulate_fuzzy_rows(
    x: Array,
    is_transposed: bool,
    span: Span,
    origin_and_scale: Array,
    strip: Array,
    weights: Array,
    sums: Array,
    prefetch_address: int,
    prefetch_stride: int,
) -> None:
    """Add every sample to every centre's sum, weighted by `weights` (centres, lanes)."""
    n_features = x.shape[0] if is_transposed else x.shape[1]
    for start in range(0, n_features, simd.get_lane_count(x)):
        features = (start, min(simd.get_lane_count(x), n_features - start))
        origin, scale = load(origin_and_scale, 0, start), load(origin_and_scale, 1, start)
        if is_transposed:
            _transpose_strip(x, features, span, strip, prefetch_address, 0)
        for i in range(span[1]):
            prefetch_address = _prefetch_next(prefetch_address, prefetch_stride)
            v = _get_row(x, is_transposed, span, strip, i, features)
            store(strip, i, 0, where(v - v == 0, (v - origin) * scale, 0))
        prefetch_address = add_products(
            weights, 0, strip, 0, span[1], sums, start, prefetch_address, prefetch_stride
        )


@inline
def accumulate_labelled_rows(
    x: Array,
    is_transposed: bool,
    span: Span,
    origin_and_scale: Array,
    centres: Array,
    strip: Array,
    linked_lists: Array,
    weights: Array,
    sums: Array,
    squared_sums: Array,
    prefetch_address: int,
    prefetch_stride: int,
) -> None:
    """Add each sample's offset from its centre to `sums`, and its square to `squared_sums`.

    `squared_sums` may be empty. `linked_lists[0, j]` is the first sample of centre j, and
    `linked_lists[1, i]` is the sample after i; -1 ends a list.
    """
    n_features = x.shape[0] if is_transposed else x.shape[1]
    for start in range(0, n_features, simd.get_lane_count(x)):
        features = (start, min(simd.get_lane_count(x), n_features - start))
        origin, scale = load(origin_and_scale, 0, start), load(origin_and_scale, 1, start)
        if is_transposed:
            _transpose_strip(x, features, span, strip, prefetch_address, 0)
        for j in range(sums.shape[0]):
            i = linked_lists[0, j]
            if i < 0:
                continue
            centre, total, square = (
                load(centres, j, start),
                simd.broadcast(x, 0),
                simd.broadcast(x, 0),
            )
            while i >= 0:
                prefetch_address = _prefetch_next(prefetch_address, prefetch_stride)
                difference = (
                    _get_row(x, is_transposed, span, strip, i, features) - origin
                ) * scale - centre
                weighted = weights[0, np.uintp(i)] * difference
                total += weighted
                if squared_sums.shape[0]:
                    square += weighted * difference
                i = linked_lists[1, np.uintp(i)]
            store(sums, j, start, load(sums, j, start) + total)
            if squared_sums.shape[0]:
                store(squared_sums, j, start, load(squared_sums, j, start) + square)
