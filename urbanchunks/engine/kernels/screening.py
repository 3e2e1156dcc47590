"""Exact nearest centres of wide float32 rows, from few exact distances.

Rows and centres are quantised to 8 bits about the centres' mean. Integer dot products and the norms
of the quantisation errors then give a lower bound on every distance (Cauchy-Schwarz). Only the
centres that their bounds cannot exclude are compared exactly, by sums of squared differences.
"""

import math
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.kernels import simd, stacks
from urbanchunks.engine.kernels.buffers import allocate_aligned
from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel, subroutine
from urbanchunks.engine.kernels.panels import Array, Vec
from urbanchunks.engine.kernels.signatures import Array1D, Array2D
from urbanchunks.engine.kernels.simd import add_byte_products, load, store, where
from urbanchunks.engine.kernels.widening import Conversion

_LANES = simd.VECTOR_BYTES // 4  # the centres in a tile
_BLOCK_ROWS = 20  # a multiple of five, small enough that the block's codes stay in the L1 cache
# An int16 lane sums the products of a half-segment: either the first or the last two of every four
# features in a segment. With these limits on a code, and on a half-segment's norm before rounding
# (which adds at most 4), neither two adjacent products nor the lane's total can overflow.
_SEGMENT_FEATURES = 128
_MAX_ROW_CODE, _MAX_ROW_NORM = 127, 250
_MAX_CENTRE_CODE, _MAX_CENTRE_NORM = 63, 124
_ROW_CODE_OFFSET = 128  # row codes are unsigned
# Adding this to a float32 rounds it to an integer, and leaves the offset code in its lowest byte.
_ROUNDING_CONSTANT = 1.5 * 2**23 + _ROW_CODE_OFFSET
_MIN_STEP = 1e-18  # its square is a normal float32
_MAX_SQUARED_NORM = 1e37  # of a row or a centre, so that no bound or distance overflows
# An exact comparison costs about as much as this many distances in the fused kernel.
_COMPARISON_COST = 4
# Rows of `QuantisedCentres.centre_terms`, and columns of the kernel's `row_terms`.
_STEP, _SQUARED_NORM, _NORM, _ERROR_NORM, _LABEL, _NAN_IF_MISSING, _TERM_COUNT = range(7)
# Rows of `QuantisedCentres.feature_terms`. `_HALF` is the half-segment of a feature, 0 or 1.
_MEAN, _HALF = range(2)


class QuantisedCentres(NamedTuple):
    """Centres as int8 codes, in tiles of as many centres as a vector has float32 lanes."""

    codes: Array2D[np.int8]  # (tiles, features * lanes): four features of each centre in turn
    initial_sums: Array2D[np.int16]  # (tiles, segments * 2 * lanes): they cancel the rows' offset
    centre_terms: Array2D[np.float32]  # (5, tiles * lanes)
    feature_terms: Array2D[np.float32]  # (2, padded features)

    @classmethod
    def from_centres(cls, centres: Array, n_features: int) -> QuantisedCentres | None:
        """Quantise shifted and scaled `centres` (k, padded features), unless too large."""
        if not float(np.abs(centres).max()) < math.sqrt(_MAX_SQUARED_NORM / n_features) / 2:
            return None
        (k, width), mean = centres.shape, centres.mean(axis=0)
        tile_count, segment_count = math.ceil(k / _LANES), math.ceil(n_features / _SEGMENT_FEATURES)
        offsets = np.zeros((tile_count * _LANES, segment_count * _SEGMENT_FEATURES), np.float32)
        offsets[:k, :n_features] = (centres - mean)[:, :n_features]
        halves = _sum_half_segments(offsets * offsets)
        steps = np.maximum(
            np.abs(offsets).max(axis=1) / _MAX_CENTRE_CODE,
            np.sqrt(halves.max(axis=(1, 2))) / _MAX_CENTRE_NORM,
        ).clip(_MIN_STEP)
        rounded = np.rint(offsets / steps[:, None])
        errors = offsets - rounded * steps[:, None]
        squared_norms, labels = halves.sum(axis=(1, 2)), np.arange(len(offsets))
        centre_terms = [
            steps,
            np.where(labels < k, squared_norms * _get_rounding_factor(n_features), np.inf),
            np.sqrt(squared_norms),
            np.sqrt(np.einsum("jf,jf->j", errors, errors)),
            labels,
        ]
        initial_sums = -_ROW_CODE_OFFSET * _sum_half_segments(rounded).astype(np.int64)
        return cls(
            _interleave_centres(rounded.astype(np.int8), 4),
            _interleave_centres(initial_sums.astype(np.int16), 2),
            np.array(centre_terms, np.float32),
            np.array([mean, np.arange(width) // 2 % 2], np.float32),
        )


def _sum_half_segments(values: Array) -> Array:
    """Return (rows, segments, 2): the total of `values` (rows, features) in each half-segment."""
    is_in_half = np.arange(_SEGMENT_FEATURES) // 2 % 2 == np.arange(2)[:, None]
    segments = values.reshape(len(values), -1, _SEGMENT_FEATURES)
    return np.asarray(np.einsum("jsf,hf->jsh", segments, is_in_half.astype(values.dtype)))


def _interleave_centres(values: Array, group_size: int) -> Array:
    """Return a row for each tile, with `group_size` values of each of its centres in turn."""
    groups = values.reshape(len(values), -1).view(f"u{group_size * values.itemsize}")
    tiles = groups.reshape(len(values) // _LANES, _LANES, -1).transpose(0, 2, 1)
    out = allocate_aligned(groups.dtype, len(tiles), tiles[0].size)
    out.reshape(tiles.shape)[...] = tiles
    return np.asarray(out.view(values.dtype))


@inline
def _get_rounding_factor(n_features: int) -> float:
    """Return the factor on squared norms that keeps a bound valid despite float32 rounding."""
    return 1 - (n_features / 4 + 32) * 2.0**-23


@inline
def _choose_step(
    rows: Array, i: int, n_features: int, feature_terms: Array, row_terms: Array
) -> None:
    """Store the norm of `rows[i]` about the mean, and the smallest step that cannot overflow."""
    zero, half = simd.broadcast(rows, 0), load(feature_terms, _HALF, 0)
    max_square, squared_norm, max_half = zero, 0.0, 0.0
    for start in range(0, n_features, _SEGMENT_FEATURES):
        squares = zero
        for f in range(start, min(start + _SEGMENT_FEATURES, n_features), _LANES):
            offset = load(rows, i, f) - load(feature_terms, _MEAN, f)
            square = offset * offset
            squares, max_square = squares + square, simd.maximum(max_square, square)
        total, second_half = simd.reduce_sum(squares), simd.reduce_sum(squares * half)
        squared_norm += total
        max_half = max(max_half, max(second_half, total - second_half))
    squared_step = max(simd.reduce_max(max_square) / _MAX_ROW_CODE**2, max_half / _MAX_ROW_NORM**2)
    row_terms[i, _STEP] = max(math.sqrt(squared_step), _MIN_STEP)
    row_terms[i, _SQUARED_NORM] = squared_norm * _get_rounding_factor(n_features)
    row_terms[i, _NORM] = math.sqrt(squared_norm)


@inline
def _quantise_row(
    rows: Array, i: int, n_features: int, feature_terms: Array, codes: Array, row_terms: Array
) -> None:
    """Fill row i of `codes` (segments, rows * features), and store the norm of its error."""
    step = row_terms[i, _STEP]
    squared_errors, inverse_step = simd.broadcast(rows, 0), 1 / simd.broadcast(rows, step)
    for f in range(0, n_features, _LANES):
        scaled = (load(rows, i, f) - load(feature_terms, _MEAN, f)) * inverse_step
        rounded = scaled + _ROUNDING_CONSTANT
        segment, index = f // _SEGMENT_FEATURES, f % _SEGMENT_FEATURES
        simd.store_bytes(codes, segment, i * _SEGMENT_FEATURES + index, rounded)
        error = scaled - (rounded - _ROUNDING_CONSTANT)
        squared_errors += error * error
    row_terms[i, _ERROR_NORM] = math.sqrt(simd.reduce_sum(squared_errors)) * step


@inline
def _add_lane_pairs(products: Array, i: int, column: int, sums: Vec) -> None:
    store(products, i, column, load(products, i, column) + simd.sum_lane_pairs(sums))


@subroutine
def _multiply_codes(
    row_codes: Array, n_features: int, quantised: QuantisedCentres, products: Array
) -> None:
    """Add to `products[i, j]` the dot product of the codes of row i and centre j."""
    row_codes, quantised, products = borrow_arrays((row_codes, quantised, products))
    for tile in range(len(quantised.codes)):
        for segment in range(len(row_codes)):
            start = segment * _SEGMENT_FEATURES
            depth = min(_SEGMENT_FEATURES, n_features - start)
            initial_sums = load(quantised.initial_sums, tile, segment * 2 * _LANES)
            for i in range(0, _BLOCK_ROWS, 5):
                a = b = c = d = e = initial_sums
                for f in range(0, depth, 4):
                    codes = load(quantised.codes, tile, (start + f) * _LANES)
                    index = i * _SEGMENT_FEATURES + f
                    a = add_byte_products(row_codes, segment, index, codes, a)
                    b = add_byte_products(row_codes, segment, index + _SEGMENT_FEATURES, codes, b)
                    index += 2 * _SEGMENT_FEATURES
                    c = add_byte_products(row_codes, segment, index, codes, c)
                    d = add_byte_products(row_codes, segment, index + _SEGMENT_FEATURES, codes, d)
                    index += 2 * _SEGMENT_FEATURES
                    e = add_byte_products(row_codes, segment, index, codes, e)
                _add_lane_pairs(products, i, tile * _LANES, a)
                _add_lane_pairs(products, i + 1, tile * _LANES, b)
                _add_lane_pairs(products, i + 2, tile * _LANES, c)
                _add_lane_pairs(products, i + 3, tile * _LANES, d)
                _add_lane_pairs(products, i + 4, tile * _LANES, e)


@inline
def _compare_centre(
    rows: Array, i: int, centres: Array, j: int, labels: Array, distances: Array, row_index: int
) -> float:
    """Insert centre `j` into a row's sorted neighbours. Return the last one's squared distance."""
    distance, label = stacks.compute_row_distance(rows, i, centres, j), np.int32(j)
    for rank in range(labels.shape[1]):
        other, other_label = distances[row_index, rank], labels[row_index, rank]
        if distance < other or (distance == other and label < other_label):
            distances[row_index, rank], labels[row_index, rank] = distance, label
            distance, label = other, other_label
    return float(distances[row_index, labels.shape[1] - 1])


@inline
def _find_neighbours(
    rows: Array,
    i: int,
    row_terms: Array,
    centres: Array,
    terms: Array,
    bounds: Array,
    labels: Array,
    distances: Array,
    row_index: int,
) -> int:
    """Find the nearest centres of `rows[i]`, and return the number of exact comparisons.

    `bounds[i]` holds the products of the codes on entry, and zeros on exit.
    """
    zero = simd.broadcast(rows, 0)
    lowest, lowest_labels = zero + np.inf, zero
    error_norm = row_terms[i, _ERROR_NORM]
    for j in range(0, bounds.shape[1], _LANES):
        max_product = (
            load(bounds, i, j) * load(terms, _STEP, j) * row_terms[i, _STEP]
            + load(terms, _NORM, j) * error_norm
            + load(terms, _ERROR_NORM, j) * (row_terms[i, _NORM] + error_norm)
        )
        bound = load(terms, _SQUARED_NORM, j) + row_terms[i, _SQUARED_NORM] - 2 * max_product
        store(bounds, i, j, bound)
        lowest_labels = where(bound < lowest, load(terms, _LABEL, j), lowest_labels)
        lowest = simd.minimum(bound, lowest)
    # The lowest bounds come first, since their exact distances exclude most other centres.
    threshold, comparison_count = np.inf, labels.shape[1]
    for _ in range(labels.shape[1]):
        j = int(simd.reduce_max(where(lowest == simd.reduce_min(lowest), lowest_labels, 0)))
        threshold = _compare_centre(rows, i, centres, j, labels, distances, row_index)
        lowest, bounds[i, j] = where(lowest_labels == j, np.inf, lowest), np.inf
    for start in range(0, bounds.shape[1], _LANES):
        candidates = simd.get_mask_bits(load(bounds, i, start) < threshold)
        store(bounds, i, start, zero)
        while candidates:
            lane, candidates = simd.pop_lowest_bit(candidates)
            threshold = _compare_centre(
                rows, i, centres, start + lane, labels, distances, row_index
            )
            comparison_count += 1
    return comparison_count


@inline
def _prefetch_half_row(x: Array, half_row_index: int) -> None:
    start = np.intp(x.ctypes.data) + half_row_index * x.strides[0] // 2
    for offset in range(0, x.shape[1] * x.itemsize // 2, simd.CACHE_LINE_BYTES):
        simd.prefetch_l2(start + offset)


@kernel
def find_nearest_centres(
    x: Array2D[np.float32],
    conversion: Conversion,
    origin_and_scale: Array2D[np.float32],
    centres: Array2D[np.float32],
    codes: Array2D[np.int8],
    initial_sums: Array2D[np.int16],
    centre_terms: Array2D[np.float32],
    feature_terms: Array2D[np.float32],
    labels: Array2D[np.int32],
    distances: Array2D[np.float32],
    weights: Array1D[np.float64],
    sums: Array2D[np.float64],
    squared_sums: Array2D[np.float64],
) -> bool:
    """Fill `labels` and `distances` (rows, neighbours) with each row's nearest centres, in order.

    They must hold -1 and infinity, which a missing row keeps. Each row's weighted offset from its
    nearest centre is added to `sums`, and its square to `squared_sums`, unless those are empty.

    Returns False, with incomplete results, once the bounds exclude too few centres to save time.
    """
    buffers = (
        allocate_aligned(x.dtype, _BLOCK_ROWS, centres.shape[1]),
        allocate_aligned(x.dtype, _BLOCK_ROWS, centre_terms.shape[1]),
        allocate_aligned(x.dtype, _BLOCK_ROWS, _TERM_COUNT),
        np.zeros(
            (initial_sums.shape[1] // (2 * _LANES), _BLOCK_ROWS * _SEGMENT_FEATURES), np.uint8
        ),
    )
    quantised = QuantisedCentres(codes, initial_sums, centre_terms, feature_terms)
    inputs = (x, origin_and_scale, centres, quantised, weights)
    return bool(
        _screen_blocks(inputs, conversion, buffers, (labels, distances, sums, squared_sums))
    )


@subroutine
def _screen_blocks(
    inputs: tuple[Array, ...],
    conversion: Conversion,
    buffers: tuple[Array, ...],
    outputs: tuple[Array, ...],
) -> bool:
    x, origin_and_scale, centres, quantised, weights = borrow_arrays(inputs)
    rows, bounds, row_terms, row_codes = borrow_arrays(buffers)
    labels, distances, sums, squared_sums = borrow_arrays(outputs)
    n_features, comparison_count = x.shape[1], 0
    for first in range(0, len(x), _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, len(x) - first)
        for i in range(row_count):
            _prefetch_half_row(x, 2 * (first + _BLOCK_ROWS) + i)
            nan_if_missing, _ = stacks.load_row(x, conversion, first + i, origin_and_scale, rows, i)
            row_terms[i, _NAN_IF_MISSING] = nan_if_missing
            _choose_step(rows, i, n_features, quantised.feature_terms, row_terms)
            if not row_terms[i, _SQUARED_NORM] < _MAX_SQUARED_NORM:
                return False
        for i in range(row_count):
            _quantise_row(rows, i, n_features, quantised.feature_terms, row_codes, row_terms)
        _multiply_codes(row_codes, n_features, quantised, bounds)
        for i in range(row_count):
            row = first + i
            _prefetch_half_row(x, 2 * (first + _BLOCK_ROWS) + _BLOCK_ROWS + i)
            if row_terms[i, _NAN_IF_MISSING] != 0:
                for j in range(bounds.shape[1]):
                    bounds[i, j] = 0
                continue
            comparison_count += _find_neighbours(
                rows, i, row_terms, centres, quantised.centre_terms, bounds, labels, distances, row
            )
            label, weight = np.uintp(labels[row, 0]), weights[row]
            for f in range(n_features if len(sums) else 0):
                sums[label, f] += weight * (rows[i, f] - centres[label, f])
            for f in range(n_features if len(squared_sums) else 0):
                offset = rows[i, f] - centres[label, f]
                squared_sums[label, f] += weight * (offset * offset)
        if comparison_count * _COMPARISON_COST > (first + 2 * _BLOCK_ROWS) * len(centres):
            return False
    return True
