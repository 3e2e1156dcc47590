"""Features that separate tree crowns from roofs.

A feature describes a cell or the area around it. Area features capture the local land use and
sensor characteristics, independently of the ingested extent.
"""

import math
from functools import cached_property

import numpy as np

from urbanchunks.gis.features import terrain
from urbanchunks.gis.features.base import Array
from urbanchunks.gis.kernels import landcover as kernels
from urbanchunks.gis.kernels import textures
from urbanchunks.gis.landcover.feature_window import FeatureWindow, sum_over_area

# The weight of a cell's own log-odds, against neighbours whose votes are at most 1 each.
LOG_ODDS_VOTE_WEIGHT = np.float32(0.3)
_MAX_GROUND_HEIGHT_M = 0.5  # a lower cell is bare ground
# The scale at which each feature starts to saturate.
_HEIGHT_SCALE_M = 3.0
_CURVATURE_SCALE = 0.2  # a change of slope
_PIT_DEPTH_SCALE_M = 1.5  # on 1 m cells; scales with the square root of the cell size
# An area with this squareness is urban. A higher cap would classify the street trees of a grid plan
# as roofs.
_MAX_AREA_SQUARENESS = 0.3
# Added to a patch's sum of slopes, so that flat ground has no direction.
_SLOPE_SUM_REGULARISATION = 8.0
# Neighbours are level, and continuous, below these slopes.
_LEVEL_SLOPE, _CONTINUOUS_SLOPE = 0.1, 2.0
_WIDE_CURVATURE_SCALE, _LEVEL_HEIGHT_M = 0.3, 0.1
# Added before a logarithm is taken, so that noise on a plane or a solid surface has no effect.
_RESIDUAL_OFFSET, _DEPTH_OFFSET = np.float32(0.02), np.float32(0.05)
_STEP_OFFSET = np.float32(0.05)
_MAX_PENETRATION_CELLS, _MAX_HEIGHT_M = 20, 30
_RETURN_SUM_SCALE = 4.5  # half of the maximum sum over 3 x 3 cells
_RETURNS_OFFSET = np.float32(0.02)  # keeps a ratio finite where there are no multiple returns

LAYERS_BY_SURVEY_TYPE = {
    "surface": ("elevation", "ground"),
    "depths": ("elevation", "ground", "lowest"),
    "returns": ("elevation", "ground", "lowest", "multiple_returns"),
}


class LandcoverFeatures(FeatureWindow):
    """The lazily computed features of a window whose sides are whole blocks.

    A cell's features are flat grids, and an area's are (block row, block column). None has a NaN.
    """

    constant = 1.0

    @property
    def log_cell(self) -> float:
        """The log of the cell size. Coarse cells make every roof rough."""
        return math.log(self._mean_cell_m)

    @cached_property
    def bend(self) -> Array:
        """Curvature. A roof is straight along some line through each of its cells."""
        return self._apply_stencil(
            textures.compute_curvature, self.surface, _CURVATURE_SCALE * self._mean_cell_m
        )

    @cached_property
    def spikiness(self) -> Array:
        """The spikiness of each cell, as defined by the `terrain` family."""
        return self._apply_stencil(
            textures.compute_top_hat, self.surface, terrain.SPIKE_SLOPE_SCALE * self._mean_cell_m
        )

    @property
    def spikiness_among_spikes(self) -> Array:
        """Cell times area spikiness. With last returns, all crowns are spiky and roofs are not."""
        return self.spikiness * self.expand_blocks(self.area_spikiness)

    @cached_property
    def pits(self) -> Array:
        """The saturated depth of a cell below the surface's 2 x 2 closing."""
        scale_m = -_PIT_DEPTH_SCALE_M * math.sqrt(self._mean_cell_m)
        return self._apply_stencil(textures.compute_top_hat, self.surface, scale_m)

    @cached_property
    def log_residual(self) -> Array:
        """The log of the least residual of a plane, among the 3 x 3 windows that hold a cell."""
        residuals = self._apply_stencil(
            kernels.compute_plane_residual, self._filled_surface, math.sqrt(self._mean_cell_m)
        )
        minima = self._apply_stencil(kernels.compute_local_minimum, residuals, 1.0)
        return np.log(minima + _RESIDUAL_OFFSET)

    @cached_property
    def level(self) -> Array:
        """The fraction of a cell's neighbours that are at almost the same height."""
        scale_m = _LEVEL_SLOPE * self._mean_cell_m
        return self._apply_stencil(kernels.compute_level_fraction, self._filled_surface, scale_m)

    @property
    def wide_bend(self) -> Array:
        """`bend` along eight longer lines, of which one fits a roof at any angle to the grid."""
        scale_m = _WIDE_CURVATURE_SCALE * self._mean_cell_m
        return np.minimum(*self._apply_wide_stencils(textures.compute_curvature, scale_m))

    @property
    def wide_level(self) -> Array:
        """`level` among 16 further cells, which finds ridges and eaves."""
        return np.add(*self._apply_wide_stencils(kernels.compute_level_fraction, _LEVEL_HEIGHT_M))

    @property
    def continuity(self) -> Array:
        """The fraction of a cell's neighbours that no wall or hole separates from it."""
        scale_m = _CONTINUOUS_SLOPE * self._mean_cell_m
        return self._apply_stencil(kernels.compute_level_fraction, self._filled_surface, scale_m)

    @property
    def step(self) -> Array:
        """The minimum height difference to a neighbour, which is small on a roof."""
        scale_m = terrain.HEIGHT_STEP_SCALE_M * math.sqrt(self._mean_cell_m)
        return self._apply_stencil(textures.compute_min_height_difference, self.surface, scale_m)

    @property
    def log_step(self) -> Array:
        """The log of `step`, which resolves the few centimetres that a roof's cells differ by."""
        return np.log(self.step + _STEP_OFFSET)

    @cached_property
    def log_height(self) -> Array:
        """The log of the height, which unlike `raised` separates houses from tall trees."""
        return np.log(self._known_height.clip(1, _MAX_HEIGHT_M))

    @cached_property
    def raised(self) -> Array:
        """Saturated height. A barely tall object is more often a shrub than a shed."""
        return np.tanh(self._known_height / _HEIGHT_SCALE_M)

    @cached_property
    def beside_ground(self) -> Array:
        """The fraction of a cell's neighbours that are bare ground."""
        return self._count_neighbours(self.height < _MAX_GROUND_HEIGHT_M) / np.float32(8)

    @property
    def depth(self) -> Array:
        """Beam penetration depth, as the minimum over 3 x 3 cells to exclude walls."""
        depths = self.surface - self._layers["lowest"].ravel()
        return self._apply_stencil(kernels.compute_local_minimum, depths, self._mean_cell_m)

    @cached_property
    def log_depth(self) -> Array:
        """The log of `depth`."""
        return np.log(np.fmax(self.depth, 0) + _DEPTH_OFFSET)

    @cached_property
    def log_penetration(self) -> Array:
        """The log of the depth of a cell's own lowest point, in cell widths."""
        depths = np.fmax(self.surface - self._layers["lowest"].ravel(), 0) / self._mean_cell_m
        return np.log(np.minimum(depths, _MAX_PENETRATION_CELLS) + _DEPTH_OFFSET)

    @property
    def log_lowest_bend(self) -> Array:
        """The log of `bend` for the lowest points, which under a porous roof form a plane."""
        lowest = self._layers["lowest"].ravel()
        return np.log(
            self._apply_stencil(textures.compute_curvature, lowest, 1.0) + _RESIDUAL_OFFSET
        )

    @property
    def reaches_ground(self) -> Array:
        """1 where a tall cell's lowest point is on the ground, and otherwise 0."""
        lowest_heights = (self._layers["lowest"] - self._layers["ground"]).ravel()
        return ((lowest_heights < _MAX_GROUND_HEIGHT_M) & self.is_tall).astype(np.float32)

    @cached_property
    def returns(self) -> Array:
        """The fraction of points that are one of several returns."""
        return np.fmax(self._layers["multiple_returns"].ravel(), 0)

    @property
    def inner_returns(self) -> Array:
        """The 3 x 3 minimum of the 3 x 3 mean of `returns`, which excludes a roof's edges."""
        return self._apply_stencil(
            kernels.compute_local_minimum, self.sum_boxes(self.returns, 1), _RETURN_SUM_SCALE
        )

    @property
    def relative_returns(self) -> Array:
        """`returns` against its area mean, since scanners differ in how often they split pulses."""
        area_returns = self.expand_blocks(self.area_returns)
        return self.returns / (self.returns + area_returns + _RETURNS_OFFSET)

    @property
    def porosity(self) -> Array:
        """The saturated fraction of multiple returns, as in the `terrain` family."""
        return terrain.compute_porosity(self.returns)

    @cached_property
    def squareness(self) -> Array:
        """How well the slopes in and around a block line up with two axes at right angles."""
        planes = np.zeros((3, self.surface.size), np.float32)
        kernels.compute_slope_directions(self.neighbour_offsets, self.surface, self._cell_m, planes)
        slopes, cosines, sines = (
            _apply_binomial_filter(self._sum_blocks(plane)) for plane in planes
        )
        return np.sqrt(cosines * cosines + sines * sines) / (slopes + _SLOPE_SUM_REGULARISATION)

    @property
    def area_squareness(self) -> Array:
        """The capped area mean of `squareness`: high in towns, and low in woodland."""
        mean = (
            sum_over_area(self.squareness * self._tall_counts_per_block)
            / self._tall_counts_per_area
        )
        return np.minimum(mean, _MAX_AREA_SQUARENESS)

    @cached_property
    def area_spikiness(self) -> Array:
        """The area mean of `spikiness`. A sensor with many spikes also roughens roofs."""
        return self._compute_area_mean(self.spikiness)

    @cached_property
    def area_pits(self) -> Array:
        """The area mean of pit depth, which is high in a canopy."""
        return self._compute_area_mean(self.pits)

    @property
    def area_level(self) -> Array:
        """The area mean of `level`."""
        return self._compute_area_mean(self.level)

    @property
    def area_log_residual(self) -> Array:
        """The area mean of `log_residual`."""
        return self._compute_area_mean(self.log_residual)

    @cached_property
    def area_returns(self) -> Array:
        """The area mean of `returns`, over the tall cells that have return counts."""
        is_counted = self.is_tall & np.isfinite(self._layers["multiple_returns"].ravel())
        total, count = (
            sum_over_area(self._sum_blocks(cells))
            for cells in (self.returns * is_counted, is_counted.astype(np.float32))
        )
        return total / np.maximum(count, 1)

    @cached_property
    def area_beside_ground(self) -> Array:
        """The area mean of `beside_ground`. Buildings stand on open ground."""
        return self._compute_area_mean(self.beside_ground)

    @cached_property
    def area_sparseness(self) -> Array:
        """Empty cells mean few points in the others, which roughens roofs. In woods it is 0."""
        has_missing_neighbour = np.minimum(self._count_neighbours(np.isnan(self.surface)), 1)
        return self._compute_area_mean(has_missing_neighbour) * self.area_beside_ground


def _apply_binomial_filter(blocks: Array) -> Array:
    """Return the 3 x 3 sums of `blocks`, weighted 1, 2, 1 per axis. Edge values are invalid."""
    for _ in range(2):
        sums = 2 * blocks
        sums[1:-1] += blocks[:-2] + blocks[2:]
        blocks = sums.T
    return blocks
