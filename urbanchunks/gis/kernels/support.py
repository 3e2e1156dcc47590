"""The lowest points of a cloud that are not isolated. NaN is missing."""

import numpy as np

from urbanchunks.engine.kernels.jit import kernel, subroutine
from urbanchunks.engine.kernels.signatures import Array2D

# A cell needs this many supporting neighbours, or one for each `_CELLS_PER_SUPPORT` that have data.
_MIN_SUPPORT_COUNT, _CELLS_PER_SUPPORT = 2, 12


@subroutine
def _get_supported_height(heights: np.ndarray, tolerances: np.ndarray, i: int, j: int) -> float:
    """Return the centre of the window at (`i`, `j`) if it is supported, or else its maximum."""
    centre = maximum = heights[i + tolerances.shape[0] // 2, j + tolerances.shape[1] // 2]
    support_count = valid_count = -1  # the centre itself
    for row in range(tolerances.shape[0]):
        for column in range(tolerances.shape[1]):
            height = heights[np.uintp(i + row), np.uintp(j + column)]
            support_count += abs(height - centre) < tolerances[row, column]
            valid_count += not np.isnan(height)
            maximum = height if height > maximum else maximum
        if support_count >= _MIN_SUPPORT_COUNT:
            return centre
    return centre if support_count >= valid_count // _CELLS_PER_SUPPORT else maximum


@kernel
def compute_supported_minima(
    heights: Array2D[np.float32],
    tolerances: Array2D[np.float32],
    block_shape: tuple[int, int],
    out: Array2D[np.float32],
) -> None:
    """Set `out` to each block's minimum among the cells that their neighbours support.

    A neighbour supports a cell if their heights differ by less than its entry in the window
    `tolerances`. `heights` has a halo of that window's radius.
    """
    row_radius, column_radius = tolerances.shape[0] // 2, tolerances.shape[1] // 2
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            minimum = np.inf
            for row in range(i * block_shape[0], (i + 1) * block_shape[0]):
                for column in range(j * block_shape[1], (j + 1) * block_shape[1]):
                    if heights[row + row_radius, column + column_radius] < minimum:
                        height = _get_supported_height(heights, tolerances, row, column)
                        minimum = min(minimum, height)
            out[i, j] = minimum if minimum < np.inf else np.nan
