"""Kernels that trace the outlines of regions, and write them as polygons in WKB.

An outline is traced along the sides of a region's own cells, with the region on the left. A side
is numbered 4 * its cell's index in the map, plus 0 for north, 1 west, 2 south or 3 east. A path is
a segment of an outline: its region, its first side, the side after its last, and its corner count.
"""

import numpy as np

from urbanchunks.engine.kernels.jit import inline, kernel
from urbanchunks.engine.kernels.signatures import Array1D, Array2D

REGION, FIRST_SIDE, NEXT_SIDE, CORNER_COUNT = range(4)
_ROW_OFFSETS, _COLUMN_OFFSETS = (-1, 0, 1, 0), (0, -1, 0, 1)  # to the cell beyond each side
# The offsets of the corner at which each side ends.
_END_ROW_OFFSETS = (0, 1, 1, 0)
_END_COLUMN_OFFSETS = (0, 0, 1, 1)
_LITTLE_ENDIAN, _WKB_POLYGON = 1, 3


@inline
def _find_next_side(regions: np.ndarray, row: int, column: int, side: int) -> tuple[int, int, int]:
    """Return the next side of an outline.

    Where a region touches itself at a corner, tracing continues in the diagonal cell. No ring then
    touches itself, as polygon validity requires.
    """
    onward = (side + 1) % 4
    next_row, next_column = row + _ROW_OFFSETS[onward], column + _COLUMN_OFFSETS[onward]
    far_row, far_column = next_row + _ROW_OFFSETS[side], next_column + _COLUMN_OFFSETS[side]
    if regions[far_row, far_column] == regions[row, column]:
        return far_row, far_column, (side + 3) % 4
    if regions[next_row, next_column] == regions[row, column]:
        return next_row, next_column, side
    return row, column, onward


@kernel
def trace_outlines(
    regions: Array2D[np.int64], top: int, left: int, column_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the paths in a chunk, and their corners' rows and columns in the map.

    `regions` has a halo of one cell, and starts at (`top`, `left`) in a map that has `column_count`
    columns.
    """
    height, width = regions.shape
    walked = np.full((height, width), 15, np.uint8)  # one bit per side; all set in the halo
    walked[1:-1, 1:-1] = 0
    paths = np.empty((4 * height * width, 4), np.int64)
    corners, n_paths, n_corners = np.empty((4 * height * width, 2), np.int32), 0, 0
    for i in range(1, height - 1):
        for j in range(1, width - 1):
            region = regions[i, j]
            for start in range(4 if region >= 0 else 0):
                if (
                    walked[i, j] >> start & 1
                    or regions[i + _ROW_OFFSETS[start], j + _COLUMN_OFFSETS[start]] == region
                ):
                    continue
                row, column, side, before = i, j, start, n_corners
                while not walked[row, column] >> side & 1:
                    walked[row, column] |= 1 << side
                    corners[n_corners, 0] = top + row + _END_ROW_OFFSETS[side]
                    corners[n_corners, 1] = left + column + _END_COLUMN_OFFSETS[side]
                    row, column, turned = _find_next_side(regions, row, column, side)
                    n_corners, side = n_corners + (turned != side), turned
                paths[n_paths, REGION], paths[n_paths, CORNER_COUNT] = region, n_corners - before
                paths[n_paths, FIRST_SIDE] = ((top + i) * column_count + left + j) * 4 + start
                paths[n_paths, NEXT_SIDE] = ((top + row) * column_count + left + column) * 4 + side
                n_paths += 1
    return paths[:n_paths].copy(), corners[:n_corners].copy()


@inline
def _write_uint32(out: np.ndarray, offset: int, count: int) -> None:
    for byte in range(4):
        out[offset + byte] = count >> 8 * byte & 255


@kernel
def write_wkb(
    corners: Array2D[np.int32],
    paths: Array2D[np.int64],
    affine: Array1D[np.float64],
    out: Array1D[np.uint8],
    end_offsets: Array1D[np.int64],
) -> None:
    """Write each region as a polygon, and set `end_offsets` to where each one's bytes end.

    `paths` are whole outlines, in order of region and first side, so that the exterior ring comes
    first. Here `FIRST_SIDE` holds the index of a path's first corner, and `NEXT_SIDE` holds the
    index of the next path and is overwritten.
    """
    point = np.empty(2)
    point_bytes = point.view(np.uint8)
    position, polygon, polygon_at, rings = 0, -1, 0, 0
    for start in range(len(paths)):
        if start == 0 or paths[start, REGION] != paths[start - 1, REGION]:
            out[position] = _LITTLE_ENDIAN
            _write_uint32(out, position + 1, _WKB_POLYGON)
            polygon, polygon_at, rings, position = polygon + 1, position, 0, position + 9
        if paths[start, NEXT_SIDE] < 0:
            continue
        ring_at, position, path = position, position + 4, start
        while paths[path, NEXT_SIDE] >= 0:
            for corner in range(
                paths[path, FIRST_SIDE], paths[path, FIRST_SIDE] + paths[path, CORNER_COUNT]
            ):
                point[0] = affine[2] + affine[0] * corners[corner, 1]
                point[1] = affine[5] + affine[4] * corners[corner, 0]
                for byte in range(16):
                    out[position + byte] = point_bytes[byte]
                position += 16
            following = paths[path, NEXT_SIDE]
            paths[path, NEXT_SIDE], path = -1, following
        for byte in range(16):  # close the ring by repeating its first point
            out[position + byte] = out[ring_at + 4 + byte]
        position, rings = position + 16, rings + 1
        _write_uint32(out, ring_at, (position - ring_at - 4) // 16)
        _write_uint32(out, polygon_at + 5, rings)
        end_offsets[polygon] = position
