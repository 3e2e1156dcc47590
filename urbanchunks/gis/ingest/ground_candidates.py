"""Separation of terrain from roofs and pits, by the continuity of the surface alone.

From each block, eight rays measure how far the surface is smooth, and whether it ends at a wall.
The tests compare adjacent slopes and never distant heights, so they hold on any slope.
"""

import math
from typing import NamedTuple

import numpy as np

from urbanchunks.gis.features.base import Array
from urbanchunks.gis.ingest.grid_rays import dilate_mask, get_line_steps, propagate_minimum
from urbanchunks.gis.ingest.offsets import MAX_CANOPY_HEIGHT_M
from urbanchunks.gis.kernels import profiles

_CODE_COUNT = len(profiles.STEP_CODES)  # a ray's end is this times its distance, plus its code
MAX_RAY_BLOCKS = 47  # so that an encoded end fits in a byte
PIT_DEPTH_M = 3.0
_DEPRESSION_PASSES = 2  # since deep depressions mask shallower ones beside them
_WALL_HEIGHT_M = 2.0
# The total smooth length of the rays from terrain, if none ends at a wall and if one does.
_MIN_TERRAIN_STEPS, _MIN_WALLED_STEPS = 18, 64
# Terrain lies within this radius of 3 x 3 blocks of it, since single blocks of a roof or a canopy
# pass by chance.
_CORE_RADIUS_BLOCKS = 3
# A straight cliff ends at most four rays. A roof in a corner of the data has fewer walls, and its
# other rays leave the data.
_MIN_ROOF_WALLS, _MIN_CORNER_WALLS = 5, 3
# Depressions are pits near an open surface, but are the only ground under an unbroken canopy. In
# between, where a short line nearby is smooth, they are ground if enough blocks share their level.
_PIT_RADIUS_BLOCKS, _MIN_LINE_STEPS = 10, 5
_LEVEL_RADIUS_BLOCKS, _LEVEL_TOLERANCE_M, _MIN_LEVEL_COUNT = 6, 0.7, 2
# A wide depression is a pit if it is this deep near an open surface, or deeper than any canopy.
_WIDE_PIT_STRIDE, _WIDE_PIT_DEPTH_M = 3, 10.0


class RaySummary(NamedTuple):
    """Totals over the eight rays from each block."""

    step_count: Array
    wall_count: Array
    gap_count: Array
    has_smooth_line: Array


def get_halo_blocks(ray_blocks: int) -> int:
    """Return the radius that `classify_blocks` reads."""
    radius = ray_blocks + _PIT_RADIUS_BLOCKS
    return radius + profiles.STEP_RADIUS + _DEPRESSION_PASSES * profiles.DEPRESSION_RADIUS


def find_depressions(heights: Array, depth_m: float, stride: int = 1) -> Array:
    """Return a mask of the cells `depth_m` below over 75% of 5 x 5 cells, `stride` apart."""
    votes = np.zeros(heights.size, np.float32)
    rows = np.arange(-profiles.DEPRESSION_RADIUS, profiles.DEPRESSION_RADIUS + 1) * stride
    profiles.add_depression_votes(rows * heights.shape[1], heights.ravel(), stride, depth_m, votes)
    return votes.reshape(heights.shape) > 0


def classify_blocks(
    heights: Array, side_m: float, ray_blocks: int, height_scale: float
) -> tuple[Array, Array, Array]:
    """Return masks of the blocks that are terrain, possible pits, and roofs."""
    surface, is_depression = heights.copy(), np.zeros(heights.shape, bool)
    for _ in range(_DEPRESSION_PASSES):
        is_depression |= find_depressions(surface, PIT_DEPTH_M * height_scale)
        surface[is_depression] = np.nan
    rays = _trace_rays(surface, side_m, ray_blocks, _WALL_HEIGHT_M * height_scale)
    is_extensive = rays.step_count >= _MIN_WALLED_STEPS
    is_terrain = (rays.wall_count == 0) & (rays.step_count >= _MIN_TERRAIN_STEPS)
    is_terrain |= (rays.wall_count == 1) & is_extensive
    is_core = is_terrain & ~dilate_mask(~is_terrain & np.isfinite(surface), 1)
    is_terrain &= dilate_mask(is_core, _CORE_RADIUS_BLOCKS)
    is_roof = rays.wall_count >= _MIN_ROOF_WALLS
    is_roof |= (rays.wall_count >= _MIN_CORNER_WALLS) & (rays.wall_count + rays.gap_count == 8)
    is_open = dilate_mask(rays.step_count >= _MIN_TERRAIN_STEPS, _PIT_RADIUS_BLOCKS)
    is_pit = is_depression & dilate_mask(rays.has_smooth_line, _PIT_RADIUS_BLOCKS)
    doubtful = np.flatnonzero(is_pit & ~is_open)
    is_pit.put(
        doubtful, _count_level_neighbours(heights, doubtful, height_scale) < _MIN_LEVEL_COUNT
    )
    for depth_m, is_eligible in ((_WIDE_PIT_DEPTH_M, is_open), (MAX_CANOPY_HEIGHT_M, True)):
        is_pit |= is_eligible & find_depressions(heights, depth_m * height_scale, _WIDE_PIT_STRIDE)
    return is_terrain, is_pit, is_roof & is_extensive


def _count_level_neighbours(heights: Array, flat_indices: Array, height_scale: float) -> Array:
    """Return how many other blocks near each of `flat_indices` have about its height."""
    own_heights, counts = heights.take(flat_indices)[:, None], np.full(len(flat_indices), -1)
    offsets = np.arange(-_LEVEL_RADIUS_BLOCKS, _LEVEL_RADIUS_BLOCKS + 1)
    for row in offsets:
        others = heights.take(flat_indices[:, None] + row * heights.shape[1] + offsets, mode="clip")
        counts += (abs(others - own_heights) < _LEVEL_TOLERANCE_M * height_scale).sum(axis=1)
    return counts


def _trace_rays(heights: Array, side_m: float, ray_blocks: int, wall_m: float) -> RaySummary:
    z, open_offset = heights.ravel(), _CODE_COUNT * ray_blocks
    step_count, has_smooth_line = np.zeros(z.size, np.uint16), np.zeros(z.size, bool)
    wall_count, gap_count, end_codes = np.zeros((3, z.size), np.uint8)
    spacings_m = (side_m, side_m, side_m * math.sqrt(2), side_m * math.sqrt(2))
    for line_step, spacing_m in zip(get_line_steps(heights.shape[1]), spacings_m, strict=True):
        line_length, lengths_m = np.zeros(z.size, np.uint8), np.array([spacing_m, wall_m], "f4")
        for step in (line_step, -line_step):
            profiles.classify_steps(lengths_m, z, step, open_offset, end_codes)
            lengths = (end_codes == open_offset + profiles.SMOOTH).view(np.uint8)
            lengths *= ray_blocks
            propagate_minimum(lengths, step, ray_blocks, 1)
            line_length += lengths
            propagate_minimum(end_codes, step, ray_blocks, _CODE_COUNT)
            end_codes &= _CODE_COUNT - 1
            wall_count += (end_codes == profiles.WALL).view(np.uint8)
            gap_count += (end_codes == profiles.GAP).view(np.uint8)
        step_count += line_length
        has_smooth_line |= line_length >= _MIN_LINE_STEPS
    totals = step_count, wall_count, gap_count, has_smooth_line
    return RaySummary(*(total.reshape(heights.shape) for total in totals))
