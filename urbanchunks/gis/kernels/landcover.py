"""Stencils and sums that distinguish roofs from tree crowns. Grids are 1-D, as in `textures`."""

import numpy as np

from urbanchunks.engine.kernels import simd
from urbanchunks.engine.kernels.jit import inline, kernel
from urbanchunks.engine.kernels.signatures import Array1D, Array2D
from urbanchunks.gis.kernels.textures import (
    ONE,
    ZERO,
    Float32,
    find_minimum,
    get_cell,
    get_neighbours,
    replace_missing,
    saturate,
)

_EPSILON = np.float32(1e-12)
# Scharr's gradient, which is isotropic.
_SCHARR_CORNER_WEIGHT = np.float32(3 / 32)
_SCHARR_SIDE_WEIGHT = np.float32(10 / 32)
_SIXTH, _EIGHTH, _NINTH = np.float32(1 / 6), np.float32(1 / 8), np.float32(1 / 9)
_SATURATING_RESIDUAL = 100.0
UNITS_PER_GROUP = 4  # hidden units whose sums stay in registers


@kernel
def compute_local_minimum(
    strides: Array1D[np.int64], values: Array1D[np.float32], scale: float, out: Array1D[np.float32]
) -> None:
    """Set `out` to the saturated minimum of each cell and its neighbours."""
    row_stride, column_stride, factor = strides[0], strides[1], np.float32(1 / scale)
    for i in range(row_stride + column_stride, len(values) - row_stride - column_stride):
        e, se, s, sw, w, nw, n, ne = get_neighbours(values, i, row_stride, column_stride)
        value = find_minimum(find_minimum(get_cell(values, i), e, se, s, sw), w, nw, n, ne)
        out[np.uintp(i)] = replace_missing(saturate(value * factor), 0)


@kernel
def fill_missing_cells(
    strides: Array1D[np.int64], z: Array1D[np.float32], out: Array1D[np.float32]
) -> None:
    """Set each missing cell of `out` to the mean of its neighbours in `z`, if it has any."""
    row_stride, column_stride = strides[0], strides[1]
    for i in range(row_stride + column_stride, len(z) - row_stride - column_stride):
        if np.isnan(get_cell(z, i)):
            total = count = ZERO
            for neighbour in get_neighbours(z, i, row_stride, column_stride):
                if not np.isnan(neighbour):
                    total, count = total + neighbour, count + ONE
            out[np.uintp(i)] = total / count


@kernel
def count_neighbours(
    strides: Array1D[np.int64], mask: Array1D[np.uint8], out: Array1D[np.float32]
) -> None:
    """Set `out` to the number of a cell's neighbours that are marked with a 1."""
    row_stride, column_stride = strides[0], strides[1]
    for i in range(row_stride + column_stride, len(mask) - row_stride - column_stride):
        e, se, s, sw, w, nw, n, ne = get_neighbours(mask, i, row_stride, column_stride)
        out[np.uintp(i)] = np.uint8(e + se + s + sw + w + nw + n + ne)


@inline
def _compute_height_difference(
    centre_value: Float32, next_value: Float32, previous_value: Float32
) -> Float32:
    return replace_missing(next_value - centre_value, 0) - replace_missing(
        previous_value - centre_value, 0
    )


@kernel
def compute_slope_directions(
    strides: Array1D[np.int64],
    z: Array1D[np.float32],
    cell_m: tuple[float, float],
    out: Array2D[np.float32],
) -> None:
    """Set `out` to (a, a cos 4t, a sin 4t), for a saturated slope a in the direction t.

    Four times the angle is the same for all the walls and pitches of a rectangular building.
    """
    row_stride, column_stride = strides[0], strides[1]
    per_height, per_width = np.float32(1 / cell_m[0]), np.float32(1 / cell_m[1])
    for i in range(row_stride + column_stride, len(z) - row_stride - column_stride):
        centre, (e, se, s, sw, w, nw, n, ne) = (
            get_cell(z, i),
            get_neighbours(z, i, row_stride, column_stride),
        )
        falling, rising = (
            _compute_height_difference(centre, se, nw),
            _compute_height_difference(centre, ne, sw),
        )
        x = (
            _SCHARR_CORNER_WEIGHT * (falling + rising)
            + _SCHARR_SIDE_WEIGHT * _compute_height_difference(centre, e, w)
        ) * per_width
        y = (
            _SCHARR_CORNER_WEIGHT * (falling - rising)
            + _SCHARR_SIDE_WEIGHT * _compute_height_difference(centre, s, n)
        ) * per_height
        squared = x * x + y * y
        slope, inverse = np.sqrt(squared / (ONE + squared)), ONE / (squared + _EPSILON)
        cosine, sine = (x * x - y * y) * inverse, (x + x) * y * inverse  # of twice the angle
        out[0, np.uintp(i)] = slope
        out[1, np.uintp(i)] = slope * (cosine * cosine - sine * sine)
        out[2, np.uintp(i)] = slope * (cosine + cosine) * sine


@kernel
def compute_plane_residual(
    strides: Array1D[np.int64], z: Array1D[np.float32], scale_m: float, out: Array1D[np.float32]
) -> None:
    """Set `out` to the RMS residual of each 3 x 3 window's least-squares plane, over `scale_m`.

    A window with a missing cell gets a residual that saturates.
    """
    row_stride, column_stride, per_m = strides[0], strides[1], np.float32(1 / scale_m)
    for i in range(row_stride + column_stride, len(z) - row_stride - column_stride):
        centre = get_cell(z, i)
        e, se, s, sw, w, nw, n, ne = get_neighbours(z, i, row_stride, column_stride)
        e, se, s, sw = e - centre, se - centre, s - centre, sw - centre
        w, nw, n, ne = w - centre, nw - centre, n - centre, ne - centre
        total = (e + se + s + sw) + (w + nw + n + ne)
        squares = (e * e + se * se + s * s + sw * sw) + (w * w + nw * nw + n * n + ne * ne)
        x, y = (ne + e + se) - (nw + w + sw), (sw + s + se) - (nw + n + ne)
        variance = (squares - total * total * _NINTH - (x * x + y * y) * _SIXTH) * _NINTH
        out[np.uintp(i)] = replace_missing(np.sqrt(abs(variance)) * per_m, _SATURATING_RESIDUAL)


@inline
def _count_within(centre_value: Float32, a: Float32, b: Float32, tolerance: Float32) -> Float32:
    return np.float32(abs(a - centre_value) < tolerance) + np.float32(
        abs(b - centre_value) < tolerance
    )


@kernel
def compute_level_fraction(
    strides: Array1D[np.int64], z: Array1D[np.float32], scale_m: float, out: Array1D[np.float32]
) -> None:
    """Set `out` to the fraction of a cell's neighbours that are within `scale_m` of its height."""
    row_stride, column_stride, tolerance = strides[0], strides[1], np.float32(scale_m)
    for i in range(row_stride + column_stride, len(z) - row_stride - column_stride):
        centre = get_cell(z, i)
        e, se, s, sw, w, nw, n, ne = get_neighbours(z, i, row_stride, column_stride)
        count = _count_within(centre, e, w, tolerance) + _count_within(centre, se, nw, tolerance)
        count += _count_within(centre, s, n, tolerance) + _count_within(centre, sw, ne, tolerance)
        out[np.uintp(i)] = count * _EIGHTH


@kernel
def evaluate_network(units: Array2D[np.float32], inputs: Array2D[np.float32]) -> np.ndarray:
    """Return the output of one layer of ReLU units, for (input, sample) `inputs`.

    A row of `units` has the input weights, the bias and the output weight, and the rows are whole
    groups. Unlike BLAS, it adds in the same order for every sample, so windows are bit-identical.
    """
    input_count, sample_count = inputs.shape
    lanes, zero = simd.get_lane_count(inputs), simd.broadcast(inputs, 0)
    batch = np.empty((input_count, lanes), np.float32)
    out = np.empty((1, sample_count + lanes), np.float32)
    for start in range(0, sample_count, lanes):
        count, total = min(lanes, sample_count - start), zero
        for index in range(input_count):
            simd.store(batch, index, 0, simd.load_masked(inputs, index, start, count))
        for first in range(0, len(units), UNITS_PER_GROUP):
            p, q, r, s = units[first], units[first + 1], units[first + 2], units[first + 3]
            a, b, c, d = zero + p[-2], zero + q[-2], zero + r[-2], zero + s[-2]
            for index in range(input_count):
                x = simd.load(batch, index, 0)
                a, b = a + x * get_cell(p, index), b + x * get_cell(q, index)
                c, d = c + x * get_cell(r, index), d + x * get_cell(s, index)
            total += simd.maximum(a, zero) * p[-1] + simd.maximum(b, zero) * q[-1]
            total += simd.maximum(c, zero) * r[-1] + simd.maximum(d, zero) * s[-1]
        simd.store(out, 0, start, total)
    return out[0, :sample_count]


@kernel
def compute_block_sums(block_shape: Array1D[np.int64], cells: Array2D[np.float32]) -> np.ndarray:
    """Return the sums of (row, column) `cells` over blocks of the shape `block_shape`."""
    rows, columns = block_shape[0], block_shape[1]
    sums = np.zeros((cells.shape[0] // rows, cells.shape[1] // columns), np.float32)
    strip = np.empty(cells.shape[1], np.float32)
    for i in range(len(sums)):
        strip[:] = ZERO
        for row in range(i * rows, (i + 1) * rows):
            for j in range(len(strip)):
                strip[j] += cells[row, j]
        for column in range(columns):
            for j in range(sums.shape[1]):
                sums[i, j] += get_cell(strip, j * columns + column)
    return sums


@inline
def _sum_along_stride(cells: np.ndarray, stride: int, radius: int, sums: np.ndarray) -> None:
    """Set the (1, cell) `sums` to those of `cells` within `radius` steps, and 0 near the ends."""
    margin, size, lanes = radius * stride, cells.shape[1], simd.get_lane_count(cells)
    stop = margin + max(size - 2 * margin, 0) // lanes * lanes
    for i in range(margin, stop, lanes):
        total = simd.load(cells, 0, i - margin)
        for step in range(1 - radius, radius + 1):
            total += simd.load(cells, 0, i + step * stride)
        simd.store(sums, 0, i, total)
    sums[0, :margin] = ZERO
    sums[0, stop:] = ZERO
    for i in range(stop, size - margin):
        for step in range(-radius, radius + 1):
            sums[0, i] += cells[0, i + step * stride]


@kernel
def compute_box_sums(radii: Array1D[np.int64], cells: Array2D[np.float32]) -> np.ndarray:
    """Return the sums of `cells` within `radii` rows and columns. Edge values are invalid.

    Unlike a running sum, each sum is added in the same order, so windows are bit-identical.
    """
    flat = cells.reshape(1, -1)
    column_sums, sums = np.empty_like(flat), np.empty_like(flat)
    _sum_along_stride(flat, cells.shape[1], radii[0], column_sums)
    _sum_along_stride(column_sums, 1, radii[1], sums)
    return sums.reshape(cells.shape)


@kernel
def convolve_rows(
    weights: Array1D[np.float64], cells: Array2D[np.float32], stride: int
) -> np.ndarray:
    """Return weighted sums of `len(weights)` consecutive rows, every `stride` rows, unpadded."""
    sums = np.zeros(((len(cells) - len(weights)) // stride + 1, cells.shape[1]), np.float32)
    for i in range(len(sums)):
        for weight_index in range(len(weights)):
            weight, row = np.float32(weights[weight_index]), cells[i * stride + weight_index]
            for j in range(len(row)):
                sums[i, j] += weight * row[j]
    return sums
