"""Cells whose lowest or highest height is isolated. Each test uses a fixed radius.

A low outlier lies below ground: nearly all cells around it are well above it, after the slope is
subtracted, and many share one level. Ground under a canopy has other ground cells at its own level,
or an uneven canopy base above it, so it is kept. A high outlier has no nearby points at a similar
height, whereas a wire continues into adjacent cells and a mast has returns below its top.
"""

import numpy as np

from urbanchunks.engine.kernels.jit import kernel, subroutine
from urbanchunks.engine.kernels.signatures import Array2D

_MAX_OUTLIER_FRACTION = 0.02  # of the cells in the window, which may be other outliers
_MAX_ADJACENT_OUTLIERS = 3  # of the nearest cells, which may be as low
_MIN_CELL_COUNT = 40  # in the window, to estimate the ground level
# Each bin is `min_separation` / 2 high. Ground beyond the last bin is higher above the cell than
# any tree height, so it needs no further test.
_BIN_COUNT = 64
_GROUND_BIN_COUNT = 3
_MAX_FLAT_RANGE_BINS = 0.3  # between the lowest and highest point of a cell of level, open ground
# The fraction of cells that lie entirely at ground level where the ground is open.
_MIN_OPEN_GROUND_FRACTION = 0.1
_MIN_FOREST_GROUND_FRACTION = 0.3  # of the cells, which reach down to the forest floor
# The fraction of cells that may be at an outlier's level under open ground.
_MAX_SAME_LEVEL_FRACTION = 0.004
_SLOPE_STEPS = 16
# A cell's highest point is isolated if no other is within `_ISOLATED_HEIGHT_M` below it, or if at
# most `_MAX_EXTREME_NEIGHBOURS` are within `_EXTREME_HEIGHT_M`.
_ISOLATED_HEIGHT_M, _EXTREME_HEIGHT_M, _MAX_EXTREME_NEIGHBOURS = 40.0, 100.0, 2
_MAX_STRUCTURE_HEIGHT_M = 700.0  # more than any mast


def find_outlier_candidates(
    lowest: np.ndarray,
    highest: np.ndarray,
    radius: int,
    min_separation: float,
    is_point_cloud: bool,
) -> np.ndarray:
    """Flag candidate low outliers with 1, and candidate high outliers with 2.

    Only non-missing cells can rule out a candidate, so none is overlooked at an edge.
    """
    flags = _flag_depressions(lowest, 1, min_separation / 2, radius, not is_point_cloud)
    # A raster has no returns below its surface, so any mast in it would appear isolated.
    rise = _ISOLATED_HEIGHT_M if is_point_cloud else _MAX_STRUCTURE_HEIGHT_M
    if max(highest.shape) > radius and np.ptp(highest) < rise:  # no cell is missing or isolated
        return flags
    return flags | _flag_depressions(highest, -1, rise, radius, False) * 2


@kernel
def _flag_depressions(
    heights: Array2D[np.float32], sign: int, depth: float, radius: int, is_single_cell: bool
) -> np.ndarray:
    """Flag cells whose height times `sign` is `depth` below nearly all cells within `radius`."""
    rows, columns = heights.shape
    flags = np.zeros((rows, columns), np.uint8)
    # Three rows with a margin, so that the first test, of four neighbours, has no branches.
    lines = np.full((3, columns + 2), np.nan, np.float32)
    for i in range(-1, rows):
        above, current, below, row_flags = (
            lines[(i + 2) % 3],
            lines[i % 3],
            lines[(i + 1) % 3],
            flags[i],
        )
        source, inner = heights[min(i + 1, rows - 1)], below[1:]
        factor = np.float32(sign if i + 1 < rows else np.nan)
        for j in range(columns):
            inner[j] = source[j] * factor
        if i < 0:
            continue
        for j in range(columns):
            limit = current[j + 1] + np.float32(depth)
            low_neighbour_count = (current[j] < limit) + (current[j + 2] < limit)
            low_neighbour_count += (above[j + 1] < limit) + (below[j + 1] < limit)
            row_flags[j] = (low_neighbour_count <= 1 - is_single_cell) & (limit == limit)
        for j in range(columns):
            if row_flags[j]:
                # In a raster, only single-cell pits are outliers. Wider ones are real features,
                # such as stairwells.
                is_isolated = not is_single_cell or _has_few_lower_neighbours(
                    heights, sign, i, j, 1, 2 * depth, 0
                )
                row_flags[j] = is_isolated and _has_few_lower_neighbours(
                    heights, sign, i, j, radius, depth, _MAX_ADJACENT_OUTLIERS
                )
    return flags


@subroutine
def _has_few_lower_neighbours(
    heights: np.ndarray, sign: int, i: int, j: int, radius: int, depth: float, max_count: int
) -> bool:
    count = -1  # the cell itself
    for row in range(max(i - radius, 0), min(i + radius + 1, heights.shape[0])):
        for column in range(max(j - radius, 0), min(j + radius + 1, heights.shape[1])):
            count += (heights[row, column] - heights[i, j]) * sign < depth
        if count > max_count:
            return False
    return True


@kernel
def compute_low_threshold(
    lowest: Array2D[np.float32], highest: Array2D[np.float32], min_separation: float
) -> float:
    """Return the height below which the centre cell's points are outliers, or NaN if none is."""
    radius = len(lowest) // 2
    centre, level_m = lowest[radius, radius], min_separation / 2
    row_slope, column_slope = _compute_median_slope(lowest), _compute_median_slope(lowest.T)
    max_flat_range_m = level_m * (_MAX_FLAT_RANGE_BINS + abs(row_slope) + abs(column_slope))
    level_counts, flat_counts = (
        np.zeros(_BIN_COUNT + 1, np.int64),
        np.zeros(_BIN_COUNT + 1, np.int64),
    )
    valid_count = same_level_count = 0
    for i in range(len(lowest)):
        for j in range(len(lowest)):
            if np.isnan(lowest[i, j]) or (i == radius and j == radius):
                continue
            rise = lowest[i, j] - centre - row_slope * (i - radius) - column_slope * (j - radius)
            level = int(min(max(rise / level_m, 0), _BIN_COUNT))
            level_counts[level] += 1
            flat_counts[level] += highest[i, j] - lowest[i, j] < max_flat_range_m
            valid_count += 1
            same_level_count += abs(rise) < level_m
    ground_bin, cumulative_count = 0, level_counts[0]
    while ground_bin < _BIN_COUNT and cumulative_count <= _MAX_OUTLIER_FRACTION * valid_count:
        ground_bin += 1
        cumulative_count += level_counts[ground_bin]
    if ground_bin == _BIN_COUNT:
        return (
            centre + _BIN_COUNT * level_m - min_separation
            if valid_count >= _MAX_ADJACENT_OUTLIERS
            else np.nan
        )
    if ground_bin < 2 or valid_count < _MIN_CELL_COUNT:
        return np.nan
    ground_count = flat_count = 0
    for level in range(ground_bin, min(ground_bin + _GROUND_BIN_COUNT, _BIN_COUNT + 1)):
        ground_count, flat_count = (
            ground_count + level_counts[level],
            flat_count + flat_counts[level],
        )
    is_open_ground = flat_count >= max(_MIN_OPEN_GROUND_FRACTION * valid_count, ground_count / 2)
    is_forest = ground_count >= _MIN_FOREST_GROUND_FRACTION * valid_count
    if (is_open_ground and same_level_count <= 1 + _MAX_SAME_LEVEL_FRACTION * valid_count) or (
        is_forest and same_level_count == 0
    ):
        return centre + (ground_bin - 1) * level_m
    return np.nan


@subroutine
def _compute_median_slope(heights: np.ndarray) -> float:
    """Return the median slope per row. Roofs and crowns add as many rises as falls."""
    lag, step = len(heights) // 3, max(1, len(heights) // _SLOPE_STEPS)
    rises, count = np.empty(heights.size, np.float32), 0
    for i in range(0, len(heights) - lag, step):
        for j in range(0, len(heights), step):
            rise = heights[i + lag, j] - heights[i, j]
            if not np.isnan(rise):
                insert_index = count  # an insertion sort compiles much faster than numpy's median
                while insert_index and rises[insert_index - 1] > rise:
                    rises[insert_index] = rises[insert_index - 1]
                    insert_index -= 1
                rises[insert_index] = rise
                count += 1
    return rises[count // 2] / lag if count >= _SLOPE_STEPS else 0.0


def compute_high_threshold(highest: np.ndarray, second_highest: float | None) -> float:
    """Return the height above which the centre cell's points are outliers, or NaN if none is.

    `second_highest` is the cell's next highest point, or None for a raster.
    """
    centre = float(highest[len(highest) // 2, len(highest) // 2])
    drops = centre - highest[np.isfinite(highest)]
    neighbour_count = len(drops) - 1
    if neighbour_count < _MAX_ADJACENT_OUTLIERS:
        return np.nan
    max_outlier_count = 1 + _MAX_OUTLIER_FRACTION * neighbour_count
    if np.count_nonzero(drops < _MAX_STRUCTURE_HEIGHT_M) <= max_outlier_count:
        return centre - _MAX_STRUCTURE_HEIGHT_M
    if (
        second_highest is None
        or centre - second_highest < _ISOLATED_HEIGHT_M
        or neighbour_count < _MIN_CELL_COUNT
    ):
        return np.nan
    for distance, max_neighbours in (
        (_EXTREME_HEIGHT_M, _MAX_EXTREME_NEIGHBOURS),
        (_ISOLATED_HEIGHT_M, 0),
    ):
        near = drops < distance
        if (
            near.sum() <= max_outlier_count + max_neighbours
            and (near & (drops > -_ISOLATED_HEIGHT_M)).sum() <= 1 + max_neighbours
        ):
            return centre - distance
    return np.nan
