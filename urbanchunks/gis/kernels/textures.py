"""Textures of a surface, and their means within objects. NaN is missing.

Grids are flattened to 1-D, and `strides` are the offsets to the cell below and to the cell on the
right. Each stencil invalidates one more ring of edge cells, which the caller's halo covers. The
scalar loops are simple and have one output each, so that they vectorise.
"""

from typing import Any

import numpy as np

from urbanchunks.engine.kernels import simd
from urbanchunks.engine.kernels.jit import borrow_arrays, inline, kernel, subroutine
from urbanchunks.engine.kernels.signatures import Array1D, Array2D
from urbanchunks.engine.kernels.simd import load, store

Float32 = Any  # a float32, which has twice as many SIMD lanes as Python's float
Neighbours = tuple[Float32, ...]  # eight neighbours, clockwise from the east
# A (plane, cell) array and the indices of two of its planes, which may be equal.
_PlanePair = tuple[np.ndarray, int, int]

ZERO, ONE, INFINITY = np.float32(0), np.float32(1), np.float32(np.inf)
_BATCH_CELLS = 2048  # a whole number of vectors, large enough to amortise the loop setup
_CENTRE_WEIGHT = np.float32(0.1)
# Raised cells dominate an object's mean, so that the street beside a roof does not dilute it.
# A cell's weight is 0.5 at a height of sqrt(`_HALF_WEIGHT_M2`), and at least `_MIN_WEIGHT`.
_HALF_WEIGHT_M2, _MIN_WEIGHT = np.float32(6), np.float32(0.01)


@inline
def get_cell(flat: np.ndarray, i: int) -> Float32:
    """Read a cell. An unsigned index avoids numba's check for a negative one."""
    return flat[np.uintp(i)]


@inline
def get_neighbours(flat: np.ndarray, i: int, row_stride: int, column_stride: int) -> Neighbours:
    """Return a cell's neighbours."""
    return (
        get_cell(flat, i + column_stride),
        get_cell(flat, i + row_stride + column_stride),
        get_cell(flat, i + row_stride),
        get_cell(flat, i + row_stride - column_stride),
        get_cell(flat, i - column_stride),
        get_cell(flat, i - row_stride - column_stride),
        get_cell(flat, i - row_stride),
        get_cell(flat, i - row_stride + column_stride),
    )


@inline
def find_minimum(start: Float32, a: Float32, b: Float32, c: Float32, d: Float32) -> Float32:
    """Return the minimum of five values. All but the first may be missing."""
    start = a if a < start else start
    start = b if b < start else start
    start = c if c < start else start
    return d if d < start else start


@inline
def replace_missing(value: Float32, default: float) -> Float32:
    """Return a value, or the default if it is missing."""
    return np.float32(default) if np.isnan(value) else value


@inline
def saturate(x: Float32) -> Float32:
    """Approximate `x` near 0, and tend to 1: like tanh, but several times faster."""
    return x / np.sqrt(ONE + x * x)


@inline
def compute_cell_curvature(centre_value: Float32, neighbours: Neighbours) -> Float32:
    """Return the minimum second difference along four lines through a cell, or infinity.

    A roof, its ridge and its eaves are all straight in some direction. A tree crown is not.
    """
    e, se, s, sw, w, nw, n, ne = neighbours
    return find_minimum(
        INFINITY,
        abs((e - centre_value) + (w - centre_value)),
        abs((se - centre_value) + (nw - centre_value)),
        abs((s - centre_value) + (n - centre_value)),
        abs((sw - centre_value) + (ne - centre_value)),
    )


@inline
def _find_maximum(a: Float32, b: Float32, c: Float32) -> Float32:
    return -find_minimum(ZERO, -a, -b, -c, ZERO)


@inline
def compute_cell_top_hat(centre_value: Float32, neighbours: Neighbours, sign: Float32) -> Float32:
    """Return a cell's height above its 2 x 2 opening, or below its closing if `sign` is -1."""
    e, se, s, sw, w, nw, n, ne = neighbours
    return find_minimum(
        INFINITY,
        _find_maximum(
            sign * (centre_value - e), sign * (centre_value - se), sign * (centre_value - s)
        ),
        _find_maximum(
            sign * (centre_value - s), sign * (centre_value - sw), sign * (centre_value - w)
        ),
        _find_maximum(
            sign * (centre_value - w), sign * (centre_value - nw), sign * (centre_value - n)
        ),
        _find_maximum(
            sign * (centre_value - n), sign * (centre_value - ne), sign * (centre_value - e)
        ),
    )


@kernel
def compute_curvature(
    strides: Array1D[np.int64], z: Array1D[np.float32], scale_m: float, out: Array1D[np.float32]
) -> None:
    """Set `out` to each cell's saturated curvature, or 0.5 where every line has a missing cell."""
    row_stride, column_stride, per_m = strides[0], strides[1], np.float32(1 / scale_m)
    for i in range(row_stride + column_stride, len(z) - row_stride - column_stride):
        value = saturate(
            compute_cell_curvature(get_cell(z, i), get_neighbours(z, i, row_stride, column_stride))
            * per_m
        )
        out[np.uintp(i)] = replace_missing(value, 0.5)


@kernel
def compute_min_height_difference(
    strides: Array1D[np.int64], z: Array1D[np.float32], scale_m: float, out: Array1D[np.float32]
) -> None:
    """Set `out` to the saturated minimum height difference to a neighbour."""
    row_stride, column_stride, per_m = strides[0], strides[1], np.float32(1 / scale_m)
    for i in range(row_stride + column_stride, len(z) - row_stride - column_stride):
        centre, (e, se, s, sw, w, nw, n, ne) = (
            get_cell(z, i),
            get_neighbours(z, i, row_stride, column_stride),
        )
        step = find_minimum(
            INFINITY, abs(e - centre), abs(se - centre), abs(s - centre), abs(sw - centre)
        )
        step = find_minimum(
            step, abs(w - centre), abs(nw - centre), abs(n - centre), abs(ne - centre)
        )
        out[np.uintp(i)] = replace_missing(saturate(step * per_m), 0.5)


@kernel
def compute_top_hat(
    strides: Array1D[np.int64], z: Array1D[np.float32], scale_m: float, out: Array1D[np.float32]
) -> None:
    """Set `out` to the saturated white top-hat, or the black top-hat if `scale_m` is negative."""
    row_stride, column_stride = strides[0], strides[1]
    sign, per_m = np.float32(np.sign(scale_m)), np.float32(1 / abs(scale_m))
    for i in range(row_stride + column_stride, len(z) - row_stride - column_stride):
        out[np.uintp(i)] = saturate(
            compute_cell_top_hat(
                get_cell(z, i), get_neighbours(z, i, row_stride, column_stride), sign
            )
            * per_m
        )


@inline
def _get_neighbour_offsets(row_stride: int, column_stride: int) -> tuple[int, ...]:
    """Return the offsets to the first four neighbours. The other four are their opposites."""
    return column_stride, row_stride + column_stride, row_stride, row_stride - column_stride


@kernel
def compute_edge_weights(
    strides: Array1D[np.int64], z: Array1D[np.float32], height: Array1D[np.float32], edge_m: float
) -> np.ndarray:
    """Return the weights between each cell and its first four neighbours, as (4, cell).

    A weight is small across a step in height of over `edge_m`, and where either cell is low.
    """
    weights, links = np.empty(len(z), np.float32), np.empty((4, len(z)), np.float32)
    for i in range(len(z)):
        squared = height[i] * height[i]
        weights[i] = squared / (squared + _HALF_WEIGHT_M2) + _MIN_WEIGHT
    per_m = np.float32(1 / edge_m)
    for line, step in enumerate(_get_neighbour_offsets(strides[0], strides[1])):
        out = links[line]
        out[len(z) - step :] = 0
        for i in range(len(z) - step):
            rise, a, b = (
                (get_cell(z, i + step) - get_cell(z, i)) * per_m,
                get_cell(weights, i),
                get_cell(weights, i + step),
            )
            weight = (a if a < b else b) + ZERO * a  # missing if either is
            out[np.uintp(i)] = replace_missing(weight / (ONE + rise * rise), 0)
    return links


@inline
def _sum_opposite_neighbours(
    edge_weights: np.ndarray, direction: int, values: np.ndarray, i: int, step: int
) -> Float32:
    forward, backward = (
        edge_weights[direction, np.uintp(i)],
        edge_weights[direction, np.uintp(i - step)],
    )
    return forward * get_cell(values, i + step) + backward * get_cell(values, i - step)


@inline
def _sum_weighted_neighbours(
    edge_weights: np.ndarray, values: np.ndarray, i: int, row_stride: int, column_stride: int
) -> Float32:
    """Return the sum of a cell's neighbours' `values`, weighted by `edge_weights`."""
    a, b, c, d = _get_neighbour_offsets(row_stride, column_stride)
    first = _sum_opposite_neighbours(edge_weights, 0, values, i, a) + _sum_opposite_neighbours(
        edge_weights, 1, values, i, b
    )
    return first + (
        _sum_opposite_neighbours(edge_weights, 2, values, i, c)
        + _sum_opposite_neighbours(edge_weights, 3, values, i, d)
    )


@inline
def _plan_wavefronts(iteration_count: int, radius: int, size: int) -> list[tuple[int, int, int]]:
    """Return the wavefront schedule as a list of (iteration, start cell, stop cell).

    Each iteration trails the previous one by a batch of cells, longer than the stencil's `radius`
    plus a vector. The cells in use therefore stay in the cache, and two buffers serve all
    iterations. With an even `iteration_count`, the result is in the input buffer.
    """
    run = ((radius + simd.VECTOR_BYTES) // _BATCH_CELLS + 1) * _BATCH_CELLS
    return [
        (turn, max(start - turn * run, radius), min(start - turn * run + run, size - radius))
        for start in range(0, size + iteration_count * run, run)
        for turn in range(iteration_count)
    ]


@inline
def _average_plane_pair(
    edge_weights: np.ndarray,
    offsets: tuple[int, ...],
    fractions: np.ndarray,
    source: _PlanePair,
    target: _PlanePair,
    i: int,
) -> None:
    """Average a vector of cells in two planes of an array. They share the loads of the weights."""
    old, first, second = source
    a, b = _CENTRE_WEIGHT * load(old, first, i), _CENTRE_WEIGHT * load(old, second, i)
    for direction in range(len(offsets)):
        step = offsets[direction]
        weight = load(edge_weights, direction, i)
        a, b = a + weight * load(old, first, i + step), b + weight * load(old, second, i + step)
        weight = load(edge_weights, direction, i - step)
        a, b = a + weight * load(old, first, i - step), b + weight * load(old, second, i - step)
    fraction = load(fractions, 0, i)
    store(target[0], target[1], i, a * fraction)
    store(target[0], target[2], i, b * fraction)


@subroutine
def _smooth_plane_pair(
    strides: np.ndarray,
    edge_weights: np.ndarray,
    iteration_count: int,
    fractions: np.ndarray,
    pair: _PlanePair,
    scratch: np.ndarray,
) -> None:
    planes = pair[0]
    edge_weights, fractions, planes, scratch = borrow_arrays(
        (edge_weights, fractions, planes, scratch)
    )
    pair, copy = (planes, pair[1], pair[2]), (scratch, 0, len(scratch) - 1)
    offsets, margin = _get_neighbour_offsets(strides[0], strides[1]), strides[0] + strides[1]
    size, lanes = planes.shape[1], simd.get_lane_count(planes)
    for turn, start, stop in _plan_wavefronts(iteration_count, margin, size):
        source, target = (copy, pair) if turn % 2 else (pair, copy)
        for i in range(start, stop, lanes):
            first_cell = min(i, size - margin - lanes)
            _average_plane_pair(edge_weights, offsets, fractions, source, target, first_cell)


@kernel
def smooth_within_objects(
    strides: Array1D[np.int64],
    edge_weights: Array2D[np.float32],
    iteration_count: int,
    planes: Array2D[np.float32],
) -> None:
    """Replace each of `planes`, which have no NaN, by its mean within objects."""
    margin, size = strides[0] + strides[1], planes.shape[1]
    if size < 2 * margin + simd.get_lane_count(planes):
        raise ValueError("The grid has less than one vector of cells inside its margin.")
    scratch, fractions = np.ones((2, size), np.float32), np.empty((1, size), np.float32)
    ones, row_stride, column_stride = scratch[0], strides[0], strides[1]
    for i in range(margin, size - margin):
        total = _sum_weighted_neighbours(edge_weights, ones, i, row_stride, column_stride)
        fractions[0, np.uintp(i)] = ONE / (_CENTRE_WEIGHT + total)
    for plane in range(0, len(planes), 2):
        pair = planes, plane, min(plane + 1, len(planes) - 1)
        _smooth_plane_pair(strides, edge_weights, iteration_count, fractions, pair, scratch)


@kernel
def run_mean_field(
    strides: Array1D[np.int64],
    edge_weights: Array2D[np.float32],
    iteration_count: int,
    evidence: Array1D[np.float32],
) -> np.ndarray:
    """Return each cell's mean spin, from -1 to 1, in a mean-field Ising model on `edge_weights`."""
    row_stride, column_stride, size = strides[0], strides[1], len(evidence)
    margin, scores, scratch = (
        row_stride + column_stride,
        np.empty_like(evidence),
        np.zeros_like(evidence),
    )
    for i in range(size):
        scores[i] = saturate(evidence[i])
    for turn, start, stop in _plan_wavefronts(iteration_count, margin, size):
        old, new = (scratch, scores) if turn % 2 else (scores, scratch)
        for i in range(start, stop):
            new[np.uintp(i)] = saturate(
                get_cell(evidence, i)
                + _sum_weighted_neighbours(edge_weights, old, i, row_stride, column_stride)
            )
    return scores
