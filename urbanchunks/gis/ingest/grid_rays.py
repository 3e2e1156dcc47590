"""Searches of limited radius along the rows, columns and diagonals of a grid. NaN is missing.

Grids are flattened to 1-D, so a result is valid only at least its radius from the edges.
"""

import numpy as np

from urbanchunks.gis.features.base import Array
from urbanchunks.gis.kernels import ground as kernels


def get_line_steps(width: int) -> list[int]:
    """Return the flat offsets along a row, a column and the two diagonals."""
    return [1, width, width + 1, width - 1]


def crop_margin(grid: Array, margin: int) -> Array:
    """Return a view of `grid` without `margin` cells on each side of its last two axes."""
    return grid[..., margin:-margin, margin:-margin]


def propagate_minimum(values: Array, step: int, radius: int, cost: int) -> None:
    """Set `values[i]` to the minimum of `values[i + n * step] + n * cost`, for n below `radius`.

    `values` is flat and uint8, and each pass doubles the distance that it has covered.
    """
    span = 1
    while span < radius:
        growth = min(span, radius - span)
        head, tail = values[: -growth * abs(step)], values[growth * abs(step) :]
        target, source = (head, tail) if step > 0 else (tail, head)
        np.minimum(target, source + np.uint8(growth * cost), out=target)
        span += growth


def dilate_mask(mask: Array, radius: int) -> Array:
    """Return `mask` dilated by a square of `radius`."""
    is_clear = (~mask).view(np.uint8)
    for step in (1, -1, mask.shape[1], -mask.shape[1]):
        propagate_minimum(is_clear.ravel(), step, radius + 1, 0)
    return is_clear == 0


def interpolate_gaps(heights: Array, radius: int, *, extrapolate: bool) -> Array:
    """Return `heights` with gaps filled from the cells within `radius`, which is at most 160."""
    filled, steps = heights.flatten(), get_line_steps(heights.shape[1])
    distances = np.empty((len(steps), 2, filled.size), np.uint8)
    distances[:] = np.isnan(filled) * np.uint8(radius + 1)
    for (forward, backward), step in zip(distances, steps, strict=True):
        propagate_minimum(forward, step, radius + 1, 1)
        propagate_minimum(backward, -step, radius + 1, 1)
    kernels.interpolate_along_lines(distances, np.array(steps), radius + 1, extrapolate, filled)
    return filled.reshape(heights.shape)
