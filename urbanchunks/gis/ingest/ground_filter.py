"""Ground estimation. Every step has a fixed radius, so chunk boundaries have no effect.

1. On blocks of about 4 m, continuity identifies open terrain, possible pits and plain roofs. A
   block's height is its minimum, which in a cloud excludes isolated points.
2. On patches of about 16 m, a progressive opening excludes large objects. Planes that are fitted to
   the remaining patches give the trend of the ground.
3. On the blocks' residuals from that trend, which have no slope, a progressive opening excludes
   small objects. Possible pits near the trend are gaps between objects, so they are ground. Region
   growing restores the blocks that continue the ground, such as the top of a cliff, and the ground
   under the others is interpolated.

Neither opening can exclude the terrain of step 1.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from urbanchunks.engine.limits import CHUNK_SIDE
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.features.base import Array, RowColumnPair
from urbanchunks.gis.ingest import ground_candidates
from urbanchunks.gis.ingest.grid_rays import crop_margin, dilate_mask, interpolate_gaps
from urbanchunks.gis.ingest.ground_candidates import PIT_DEPTH_M, find_depressions
from urbanchunks.gis.kernels import ground as kernels
from urbanchunks.gis.kernels.support import compute_supported_minima

_BLOCK_SIDE_M, _PATCH_SIDE_M = 4.0, 16.0
# Half the width of the largest building that is found, if its roof is smooth and if it is not.
_RAY_LENGTH_M, _MAX_RADIUS_M = 128.0, 96.0
_HOLE_RADIUS_M = 160.0  # of interpolation under large objects, and in a known ground
_MIN_BLOCK_SIDE_M = 2.0  # bounds radii in blocks; reached only for cells under 2 mm
# A patch is an object if one step of the opening lowers it by a multiple of the rise to the next
# patch, limited to a range from one storey to a small tree.
_SLOPE_FACTOR, _LARGE_OBJECT_HEIGHTS_M = 2.0, (2.8, 8.0)
_PIT_RADIUS_PATCHES = 6  # a depression of patches is a pit if terrain is this near
# A patch that is at most this far above the trend rejoins it, so that the trend climbs slopes.
_MAX_PATCH_RESIDUAL_M, _TREND_ITERATIONS = 1.0, 3
# The same two limits for blocks, the first at each radius of their opening.
_SMALL_OBJECT_HEIGHTS_M, _SMALL_OBJECT_RADII = (0.35, 0.5, 1.0), (1, 2, 4)
_MAX_BLOCK_RESIDUAL_M = 1.2
# Region growing restores ground where the slope, or the change in slope, is below these.
_GROWING_SLOPES, _GROWING_RADIUS_BLOCKS = (0.08, 0.125), 20
_RESIDUAL_RADIUS_BLOCKS = 7  # of interpolation under small objects
_MAX_GAP_DEPTH_M = 2.0  # of a possible pit below the trend
# A cloud's cell is supported by those within this radius, in metres and at least in cells, that
# differ from it by less than a base height plus a slope, up to a maximum.
_SUPPORT_RADIUS = 3
_SUPPORT_BASE_M, _SUPPORT_SLOPE, _MAX_SUPPORT_M = 0.3, 0.2, 1.5
_MAX_SUPPORT_RADIUS_CELLS = 32
_TERRAIN, _PIT = 1, -1  # the kind of a candidate, which is otherwise 0
_TERRAIN_PRIORITY_M = np.float32(1000)  # more than the relief of any patch


@dataclass(frozen=True)
class GroundFilter:
    """The filter's steps, with sizes and radii derived from `cell_m`."""

    cell_m: tuple[float, float]
    is_cloud: bool = False  # whether the heights are the lowest points of a cloud

    @cached_property
    def block_shape(self) -> RowColumnPair:
        """A block's rows and columns of cells."""
        rows, columns = (
            min(max(round(_BLOCK_SIDE_M / cell), 1), CHUNK_SIDE) for cell in self.cell_m
        )
        return rows, columns

    @property
    def block_side_m(self) -> float:
        """A block's longer side."""
        return max(cells * cell for cells, cell in zip(self.block_shape, self.cell_m, strict=True))

    @property
    def patch_side_blocks(self) -> int:
        """A patch's side."""
        return max(round(_PATCH_SIDE_M / max(self.block_side_m, _MIN_BLOCK_SIDE_M)), 1)

    @property
    def patch_shape(self) -> RowColumnPair:
        """A patch's rows and columns of cells."""
        rows, columns = self.block_shape
        return rows * self.patch_side_blocks, columns * self.patch_side_blocks

    def _count_blocks(self, distance_m: float) -> int:
        return math.ceil(distance_m / max(self.block_side_m, _MIN_BLOCK_SIDE_M))

    def _count_patches(self, distance_m: float) -> int:
        return math.ceil(self._count_blocks(distance_m) / self.patch_side_blocks)

    @property
    def _height_scale(self) -> float:
        """The factor of all height limits: terrain is rougher between large cells."""
        return max(1, self.block_side_m / (2 * _BLOCK_SIDE_M))

    @property
    def _ray_blocks(self) -> int:
        return min(self._count_blocks(_RAY_LENGTH_M), ground_candidates.MAX_RAY_BLOCKS)

    @property
    def support_halo_cells(self) -> int:
        """The halo of the heights in `aggregate_blocks`."""
        radius = max(round(_SUPPORT_RADIUS / max(self.cell_m)), _SUPPORT_RADIUS)
        return min(radius, _MAX_SUPPORT_RADIUS_CELLS) if self.is_cloud else 0

    @property
    def hole_radius_blocks(self) -> int:
        """The halo of `fill_holes`."""
        return self._count_blocks(_HOLE_RADIUS_M)

    @property
    def candidate_halo_blocks(self) -> int:
        """The halo of `find_candidates`."""
        return ground_candidates.get_halo_blocks(self._ray_blocks)

    @property
    def residual_halo_blocks(self) -> int:
        """The halo of the candidates in `estimate_block_ground`: whole patches."""
        radius = 2 * _SMALL_OBJECT_RADII[-1] + _GROWING_RADIUS_BLOCKS + _RESIDUAL_RADIUS_BLOCKS + 1
        return math.ceil(radius / self.patch_side_blocks) * self.patch_side_blocks

    @property
    def _opening_halo_patches(self) -> int:
        return _PIT_RADIUS_PATCHES + 2 * self._count_patches(_MAX_RADIUS_M)

    @property
    def trend_halo_patches(self) -> int:
        """The further halo of the seeds in `estimate_block_ground`."""
        fitting = _TREND_ITERATIONS * kernels.PLANE_RADIUS
        return self._opening_halo_patches + fitting + self._count_patches(_HOLE_RADIUS_M) + 1

    @property
    def halo_blocks(self) -> int:
        """The distance from a block within which the surface can affect its ground."""
        trend_blocks = (self.trend_halo_patches + 1) * self.patch_side_blocks
        candidate_blocks = _SUPPORT_RADIUS + self.candidate_halo_blocks
        return candidate_blocks + trend_blocks + self.residual_halo_blocks + 1

    def aggregate_blocks(self, min_heights: Array, known_ground: Array | None) -> Array:
        """Return each block's lowest height, stacked with its mean known ground if given."""
        halo = self.support_halo_cells
        shape = np.subtract(min_heights.shape, 2 * halo) // self.block_shape
        blocks = np.empty((1 + (known_ground is not None), *shape), np.float32)
        if self.is_cloud:
            offsets_m = np.outer(self.cell_m, np.arange(-halo, halo + 1))
            tolerances_m = _SUPPORT_BASE_M + _SUPPORT_SLOPE * np.hypot.outer(*offsets_m)
            tolerances_m = np.minimum(tolerances_m, _MAX_SUPPORT_M, dtype="f4") * self._height_scale
            compute_supported_minima(min_heights, tolerances_m, self.block_shape, blocks[0])
        else:
            kernels.compute_block_minima(min_heights, *self.block_shape, blocks[0])
        if known_ground is not None:
            kernels.compute_block_means(known_ground, *self.block_shape, blocks[1])
        return blocks

    def fill_holes(self, known_ground: Array) -> Array:
        """Return the blocks' known ground inside the halo, interpolated across its holes."""
        radius = self.hole_radius_blocks
        return crop_margin(interpolate_gaps(known_ground, radius, extrapolate=False), radius)

    def find_candidates(self, block_summaries: Array) -> Array:
        """Return the height of each block that may be ground, and its kind.

        `block_summaries` is as `aggregate_blocks` gives it. The result excludes the halo.
        """
        halo = self.candidate_halo_blocks
        is_terrain, is_pit, is_roof = ground_candidates.classify_blocks(
            block_summaries[0], self.block_side_m, self._ray_blocks, self._height_scale
        )
        heights, *known_grounds = crop_margin(block_summaries, halo)
        candidates = np.stack([heights, crop_margin(is_terrain, halo)])
        candidates[0][crop_margin(is_roof, halo)] = np.nan
        candidates[1][crop_margin(is_pit, halo)] = _PIT
        for known_ground in known_grounds:
            np.copyto(candidates[0], known_ground, where=np.isfinite(known_ground))
            candidates[1][np.isfinite(known_ground)] = _TERRAIN
        return candidates

    def select_seeds(self, candidates: Array) -> Array:
        """Return each patch's lowest terrain block, or else its lowest candidate.

        The layers are its height, its offsets from the patch's centre, and 1 if it is terrain.
        """
        heights = np.where(candidates[1] == _PIT, np.nan, candidates[0])
        is_terrain, side = candidates[1] == _TERRAIN, self.patch_side_blocks
        indices = np.empty(np.floor_divide(heights.shape, side), np.int64)
        kernels.select_block_minima(heights - _TERRAIN_PRIORITY_M * is_terrain, side, indices)
        offsets = ((axis % side + 0.5) / side - 0.5 for axis in divmod(indices, heights.shape[1]))
        return np.stack([heights.take(indices), *offsets, is_terrain.take(indices)], dtype="f4")

    def estimate_block_ground(self, candidates: Array, seeds: Array) -> Array:
        """Return the ground at the centres of the blocks inside the halo. Overwrites pits."""
        side = self.patch_side_blocks
        patch_trend = self._fit_trend(seeds)
        trend = np.full(candidates.shape[1:], np.inf, np.float32)
        kernels.upsample_bilinear_minimum(patch_trend, (side, side), (0, 0), trend)
        trend[np.isinf(trend)] = np.nan
        residuals = candidates[0] - trend
        is_pit = (candidates[1] == _PIT) & (residuals < -_MAX_GAP_DEPTH_M * self._height_scale)
        residuals[is_pit] = candidates[0][is_pit] = np.nan
        np.putmask(residuals, self._find_small_objects(candidates, residuals), np.nan)
        residuals = interpolate_gaps(residuals, _RESIDUAL_RADIUS_BLOCKS, extrapolate=True)
        residuals[np.isnan(residuals)] = 0
        return self._shift_to_centres(crop_margin(trend + residuals, self.residual_halo_blocks - 1))

    def _find_small_objects(self, candidates: Array, residuals: Array) -> Array:
        """Return a mask of the blocks that rise from the trend, and do not continue the ground."""
        heights, kinds = candidates
        thresholds_m = np.multiply(_SMALL_OBJECT_HEIGHTS_M, self._height_scale)
        is_object = _compute_excess_drops(residuals, _SMALL_OBJECT_RADII, thresholds_m) > 0
        is_object |= ~(residuals < _MAX_BLOCK_RESIDUAL_M * self._height_scale)
        is_object &= kinds != _TERRAIN
        limits_m = np.multiply(_GROWING_SLOPES, self.block_side_m, dtype="f4")
        kernels.grow_ground(
            limits_m, heights.ravel(), heights.shape[1], is_object.ravel(), _GROWING_RADIUS_BLOCKS
        )
        return is_object

    def _find_large_objects(self, heights: Array, is_terrain: Array) -> Array:
        """Return a mask of the patches that one step of an opening lowers, unlike a hillside."""
        # A pit would lower the opening in every window that contains it.
        is_pit = find_depressions(heights, PIT_DEPTH_M * self._height_scale)
        surface = np.where(is_pit & dilate_mask(is_terrain, _PIT_RADIUS_PATCHES), np.nan, heights)
        radii = range(1, self._count_patches(_MAX_RADIUS_M) + 1)
        limits_m = np.multiply(_LARGE_OBJECT_HEIGHTS_M, self._height_scale)
        thresholds_m = np.clip(_SLOPE_FACTOR * _compute_slopes(_erode(surface)), *limits_m)
        return _compute_excess_drops(surface, radii, np.zeros(len(radii))) > thresholds_m

    def _fit_trend(self, seeds: Array) -> Array:
        """Return the smoothed ground at each patch's centre, with a halo of one patch."""
        halo = self._opening_halo_patches
        is_object = crop_margin(self._find_large_objects(seeds[0], seeds[3] == 1), halo)
        seeds = crop_margin(seeds, halo)
        heights, is_terrain = seeds[0], seeds[3] == 1
        ground_seeds, planes = seeds[:3].copy(), np.full(seeds[:3].shape, np.nan, np.float32)
        for _ in range(_TREND_ITERATIONS):
            ground_seeds[0] = np.where(is_object & ~is_terrain, np.nan, heights)
            kernels.fit_local_planes(ground_seeds, planes)
            residuals = heights - planes[0] - (planes[1:] * seeds[1:3]).sum(axis=0)
            is_object = ~(residuals < _MAX_PATCH_RESIDUAL_M * self._height_scale)
        trend = interpolate_gaps(planes[0], self._count_patches(_HOLE_RADIUS_M), extrapolate=True)
        return crop_margin(trend, self.trend_halo_patches - halo - 1)

    def _shift_to_centres(self, minima: Array) -> Array:
        """Move each block's minimum up the slope to its centre. Crops one block.

        A block's minimum is on its downhill edge, so the block spans the rise to the next minimum.
        """
        centres = crop_margin(minima, 1).copy()
        for (before, after), cells in zip(_iter_rises(minima), self.block_shape, strict=True):
            centres += np.fmax(np.fmax(-before, after), 0) * ((cells - 1) / 2 / cells)
        return centres

    def get_block_window(self, window: Window) -> Window:
        """Return the blocks whose ground `interpolate_ground` needs for a window of cells."""
        rows, columns = self.block_shape
        row, column = window.row // rows, window.column // columns
        last = (
            (window.row + window.rows - 1) // rows,
            (window.column + window.columns - 1) // columns,
        )
        return Window(row, column, last[0] - row + 1, last[1] - column + 1).pad(1, 1)

    def interpolate_ground(
        self, block_ground: Array, window: Window, surface: Array, lowest: Array | None = None
    ) -> Array:
        """Return the ground of a window's cells, never above `surface`.

        Nor is it above a cloud's `lowest` points, unless they are as deep as a pit.
        """
        ground = np.array(surface, np.float32, order="C")
        offset_in_block = window.row % self.block_shape[0], window.column % self.block_shape[1]
        kernels.upsample_bilinear_minimum(block_ground, self.block_shape, offset_in_block, ground)
        if lowest is not None:
            np.minimum(ground, lowest, out=ground, where=lowest > ground - PIT_DEPTH_M)
        return ground


def _compute_excess_drops(heights: Array, radii: Sequence[int], thresholds_m: Array) -> Array:
    """Return the most by which one step of a progressive opening exceeds its threshold, or 0."""
    excess = np.zeros(heights.size, np.float32)
    kernels.open_progressively(
        heights.ravel(), heights.shape[1], np.array(radii), thresholds_m.astype("f4"), excess
    )
    return excess.reshape(heights.shape)


def _iter_rises(heights: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the rises into and out of each cell along each axis, inside a margin of one cell."""
    inner = crop_margin(heights, 1)
    yield inner - heights[:-2, 1:-1], heights[2:, 1:-1] - inner
    yield inner - heights[1:-1, :-2], heights[1:-1, 2:] - inner


def _erode(heights: Array) -> Array:
    """Return the minimum of each cell's 3 x 3 window, ignoring missing cells."""
    padded = np.pad(heights, 1, constant_values=np.nan)
    rows = np.fmin(np.fmin(padded[:-2], padded[2:]), padded[1:-1])
    return np.fmin(np.fmin(rows[:, :-2], rows[:, 2:]), rows[:, 1:-1])


def _compute_slopes(heights: Array) -> Array:
    """Return the summed rises per row and column, by the minmod limiter: 0 beside a wall."""
    row_slopes, column_slopes = (
        np.fmax(np.fmax(np.minimum(*rises), -np.maximum(*rises)), 0)
        for rises in _iter_rises(heights)
    )
    return np.pad(row_slopes + column_slopes, 1)
