"""Kernels over regions: 4-connected components of cells with the same label."""

import numpy as np

from urbanchunks.engine.kernels.jit import inline, kernel
from urbanchunks.engine.kernels.signatures import Array2D


@inline
def _find_root(parents: np.ndarray, cell: int) -> int:
    while parents[cell] != cell:
        parents[cell] = parents[parents[cell]]
        cell = parents[cell]
    return cell


@inline
def find_region_roots(flat: np.ndarray, width: int) -> np.ndarray:
    """Return, for each cell, the index of the first cell of its 4-connected region."""
    parents = np.empty(len(flat), np.int32)
    for start in range(0, len(flat), width):
        for cell in range(start, start + width):
            joins_left = cell > start and flat[cell] == flat[cell - 1]
            parents[cell] = parents[cell - 1] if joins_left else cell
            joins_above = start > 0 and flat[cell] == flat[cell - width]
            if joins_above and not (joins_left and flat[cell] == flat[cell - width - 1]):
                a, b = _find_root(parents, cell), _find_root(parents, cell - width)
                parents[max(a, b)] = min(a, b)
    for cell in range(len(flat)):
        parents[cell] = parents[parents[cell]]
    return parents


@kernel
def label_regions[T: np.generic](
    labels: Array2D[T], k: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cell's region (-1 if unlabelled), and each region's label and corner count."""
    height, width = labels.shape
    flat = labels.copy().ravel()
    regions, region_ids, count = find_region_roots(flat, width), np.empty(len(flat), np.int32), 0
    for cell in range(len(flat)):
        if flat[cell] >= k:
            regions[cell] = -1
        elif regions[cell] == cell:
            regions[cell], region_ids[count], count = count, flat[cell], count + 1
        else:
            regions[cell] = regions[regions[cell]]
    corners = np.zeros(count + 1, np.int64)  # the last entry is for region -1
    for row in range(height + 1):
        last_above = last_below = -1
        for column in range(width):
            above = regions[(row - 1) * width + column] if row > 0 else -1
            below = regions[row * width + column] if row < height else -1
            if above != below:  # each horizontal segment of an outline has two corners
                fresh = last_above == last_below
                corners[above] += 2 * (fresh or above != last_above)
                corners[below] += 2 * (fresh or below != last_below)
            last_above, last_below = above, below
    return regions.reshape(height, width), region_ids[:count].copy(), corners[:count]


@kernel
def measure_regions[T: np.generic](
    heights: Array2D[T], regions: Array2D[np.int32], out: Array2D[np.float64]
) -> None:
    """Accumulate in `out[region]` the cell count, valid height count, height sum and maximum."""
    for row in range(regions.shape[0]):
        for column in range(regions.shape[1]):
            region, height = regions[row, column], heights[row, column]
            if region >= 0:
                out[region, 0] += 1
                if not np.isnan(height):
                    out[region, 1] += 1
                    out[region, 2] += height
                    out[region, 3] = max(out[region, 3], height)
