"""Kernels that test a surface for continuity. Grids are flattened to 1-D, and NaN is missing.

A grid is never the first argument, whose arbitrary strides would prevent vectorisation.
"""

import numpy as np

from urbanchunks.engine.kernels.jit import inline, kernel
from urbanchunks.engine.kernels.signatures import Array1D

# A step is a wall down, has no data, is any other discontinuity, or is smooth.
STEP_CODES = WALL, GAP, OTHER, SMOOTH = range(4)
DEPRESSION_RADIUS = 2
STEP_RADIUS = 3  # the cells on each side that `classify_steps` reads
_ZERO = np.float32(0)
# A step is smooth if it is nearly level, or if its slope differs from those on both sides by less
# than `_MAX_SLOPE_CHANGE` plus `_RELATIVE_SLOPE_CHANGE` of its own.
_LEVEL_SLOPE, _MAX_SLOPE = np.float32(0.1), np.float32(1.5)
_MAX_SLOPE_CHANGE, _RELATIVE_SLOPE_CHANGE = np.float32(0.2), np.float32(0.4)


@inline
def _vote(height: float, limit: float) -> np.float32:
    vote = np.float32(1) if height >= limit else _ZERO
    return np.float32(-3) if height < limit else vote


@kernel
def add_depression_votes(
    row_offsets: Array1D[np.int64],
    z: Array1D[np.float32],
    stride: int,
    depth_m: float,
    votes: Array1D[np.float32],
) -> None:
    """Add the votes of five cells, `stride` apart, around each of `row_offsets` from each cell.

    A cell that is `depth_m` higher votes 1, and any other -3.
    """
    margin, depth = row_offsets[-1] + DEPRESSION_RADIUS * stride, np.float32(depth_m)
    for offset in row_offsets:
        for i in range(margin, len(z) - margin):
            limit, total = z[np.uintp(i)] + depth, votes[np.uintp(i)]
            for column in range(-DEPRESSION_RADIUS, DEPRESSION_RADIUS + 1):
                total += _vote(z[np.uintp(i + offset + column * stride)], limit)
            votes[np.uintp(i)] = total


@inline
def _compute_wall_height(before: float, rise: float, after: float) -> float | np.float32:
    """Return how much further `rise` falls than the steps on both sides. On a slope it is 0."""
    lowest = before if before < _ZERO else _ZERO
    return (after if after < lowest else lowest) - rise


@kernel
def classify_steps(
    lengths_m: Array1D[np.float32],
    z: Array1D[np.float32],
    step: int,
    open_offset: int,
    out: Array1D[np.uint8],
) -> None:
    """Set `out` to the code of the step from each cell to the cell `step` away.

    `lengths_m` is the distance between them, and the height of a wall, which may follow one step of
    pitched roof. `open_offset` is added for steps that do not end a ray: `SMOOTH` steps, and
    `OTHER` steps that rise less than a wall.
    """
    spacing, wall = lengths_m[0], lengths_m[1]
    smooth_code, open_code = np.float32(open_offset + SMOOTH), np.float32(open_offset + OTHER)
    margin = STEP_RADIUS * abs(step)
    for i in range(margin, len(z) - margin):
        height, second, third = z[np.uintp(i)], z[np.uintp(i + step)], z[np.uintp(i + 2 * step)]
        before, rise = height - z[np.uintp(i - step)], second - height
        after, last = third - second, z[np.uintp(i + 3 * step)] - third
        code = np.float32(WALL) if _compute_wall_height(rise, after, last) > wall else open_code
        code = np.float32(OTHER) if rise > wall else code
        code = np.float32(WALL) if _compute_wall_height(before, rise, after) > wall else code
        code = np.float32(GAP) if np.isnan(rise) else code
        bend_before, bend_after = abs(rise - before), abs(rise - after)
        bend = bend_before if (bend_before > bend_after) | np.isnan(bend_after) else bend_after
        is_straight = bend < _MAX_SLOPE_CHANGE * spacing + _RELATIVE_SLOPE_CHANGE * abs(rise)
        max_rise = (_MAX_SLOPE if is_straight else _LEVEL_SLOPE) * spacing
        out[np.uintp(i)] = np.int32(smooth_code if abs(rise) < max_rise else code)
