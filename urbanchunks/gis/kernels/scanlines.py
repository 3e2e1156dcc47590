"""Kernels over the cells whose centres lie in polygons, found by scanline intersection.

An edge is (x0, y0, x1, y1), in the map's columns and rows. Polygon p has the edges from
edge_ranges[p, 0] up to edge_ranges[p, 1]. boxes[p] is its top, left, bottom and right within a
window, then that window's first row and column. A centre on an edge that two polygons share is
assigned to exactly one.
"""

import math

import numpy as np

from urbanchunks.engine.kernels.jit import inline, kernel
from urbanchunks.engine.kernels.signatures import Array1D, Array2D, Array3D


@inline
def _orient_downward(edge: np.ndarray) -> tuple[float, float, float, float]:
    """Return `edge` with y0 <= y1, so that polygons sharing it compute the same crossings."""
    if edge[1] <= edge[3]:
        return edge[0], edge[1], edge[2], edge[3]
    return edge[2], edge[3], edge[0], edge[1]


@inline
def _find_crossing_column(x0: float, y0: float, x1: float, y1: float, row: int) -> int:
    """Return the first column whose centre is to the right of a downward edge in `row`."""
    return math.floor(x0 + (row + 0.5 - y0) * (x1 - x0) / (y1 - y0) + 0.5)


@inline
def _rasterise_mask(
    edges: np.ndarray, box: np.ndarray, mask: np.ndarray
) -> tuple[int, int, int, int]:
    """Mark one polygon's cells in `mask` within `box`, and return `box` clipped to `mask`."""
    top, left = max(box[0], 0), max(box[1], 0)
    bottom, right = min(box[2], mask.shape[0]), min(box[3], mask.shape[1])
    for row in range(top, bottom):
        for column in range(left, right):
            mask[row, column] = 0
    for edge_index in range(len(edges)):
        x0, y0, x1, y1 = _orient_downward(edges[edge_index])
        first, end = math.ceil(y0 - 0.5) - box[4], math.ceil(y1 - 0.5) - box[4]
        for row in range(max(first, top), min(end, bottom)):
            column = max(_find_crossing_column(x0, y0, x1, y1, row + box[4]) - box[5], left)
            if column < right:
                mask[row, column] ^= 1
    for row in range(top, bottom):
        state = 0
        for column in range(left, right):
            state ^= mask[row, column]
            mask[row, column] = state
    return top, left, bottom, right


@kernel
def measure_labels[T: np.generic](
    labels: Array2D[T],
    heights: Array2D[np.float32],
    edges: Array2D[np.float64],
    edge_ranges: Array2D[np.int64],
    boxes: Array2D[np.int64],
    out: Array3D[np.float64],
) -> None:
    """Accumulate in `out[p, label]` the cell count, valid height count, height sum and maximum."""
    inside = np.empty(labels.shape, np.uint8)
    for p in range(len(edge_ranges)):
        top, left, bottom, right = _rasterise_mask(
            edges[edge_ranges[p, 0] : edge_ranges[p, 1]], boxes[p], inside
        )
        for row in range(top, bottom):
            for column in range(left, right):
                label, height = labels[row, column], heights[row, column]
                if inside[row, column] and label < out.shape[1]:
                    out[p, label, 0] += 1
                    if not np.isnan(height):
                        out[p, label, 1] += 1
                        out[p, label, 2] += height
                        out[p, label, 3] = max(out[p, label, 3], height)


@kernel
def rasterise_polygons(
    values: Array1D[np.int32],
    edges: Array2D[np.float64],
    edge_ranges: Array2D[np.int64],
    boxes: Array2D[np.int64],
    out: Array2D[np.int32],
) -> int:
    """Write each polygon's value, in order, into `out`, which must be initialised to -1.

    Returns the number of cells covered by polygons with different values.
    """
    inside, disputed = np.empty(out.shape, np.uint8), np.zeros(out.shape, np.bool_)
    count = 0
    for p in range(len(edge_ranges)):
        top, left, bottom, right = _rasterise_mask(
            edges[edge_ranges[p, 0] : edge_ranges[p, 1]], boxes[p], inside
        )
        for row in range(top, bottom):
            for column in range(left, right):
                if inside[row, column]:
                    if out[row, column] >= 0 and out[row, column] != values[p]:
                        count += not disputed[row, column]
                        disputed[row, column] = True
                    out[row, column] = values[p]
    return count


@kernel
def count_cells(
    edges: Array2D[np.float64], edge_ranges: Array2D[np.int64], out: Array1D[np.float64]
) -> None:
    """Set `out[p]` to the number of cells in polygon p, including cells outside the map.

    Holes must have the opposite winding order to exterior rings.
    """
    for p in range(len(edge_ranges)):
        total = 0
        for edge_index in range(edge_ranges[p, 0], edge_ranges[p, 1]):
            x0, y0, x1, y1 = _orient_downward(edges[edge_index])
            sign = 1 if edges[edge_index, 1] == y0 else -1
            for row in range(math.ceil(y0 - 0.5), math.ceil(y1 - 0.5)):
                total += sign * _find_crossing_column(x0, y0, x1, y1, row)
        out[p] = abs(total)
