"""Classification of a surface's layers into ground, low, building and tree.

Height thresholds separate ground, low and tall cells, and a scorer separates buildings from trees.
Every step has a fixed radius, so window boundaries have no effect.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.gis.features.base import Array, LayerArrays, RowColumnPair
from urbanchunks.gis.kernels.ground import compute_block_means, compute_block_minima
from urbanchunks.gis.landcover.feature_window import (
    BLOCK_CELLS,
    HALO_CELLS,
    MEAN_FIELD_ITERATIONS,
    MIN_TALL_HEIGHT_M,
)
from urbanchunks.gis.landcover.features import LAYERS_BY_SURVEY_TYPE, LandcoverFeatures

CLASS_NAMES = ("ground", "low", "building", "tree")
BUILDING_LABEL, TREE_LABEL = (np.uint8(CLASS_NAMES.index(name)) for name in ("building", "tree"))
NODATA_LABEL = np.uint8(255)

WindowReader = Callable[[str, Window], Array]  # a layer's cells, with NaN outside it

# Finer cells are pooled before classification, so that roof tiles and twigs do not count as
# texture.
_MIN_CELL_M, _MAX_POOL_CELLS = 0.45, 16
# The maximum height of open ground above the ground layer, which in a cloud follows the lowest
# points.
_GROUND_TOLERANCE_M, _CLOUD_GROUND_TOLERANCE_M = 0.4, 0.6
_GAP_RADIUS_CELLS = 4  # the distance from a canopy gap to the crowns that it depends on
_HALO_CELLS = HALO_CELLS + MEAN_FIELD_ITERATIONS + _GAP_RADIUS_CELLS


class Scorer(Protocol):
    """Finds the trees in the features of one survey type."""

    def find_trees(self, features: LandcoverFeatures) -> tuple[Array, Array]:
        """Return the masks of the cells that are crowns if tall, and canopy gaps if not.

        A canopy gap is a cell under a tree where the survey shows the ground.
        """


def _read_buffered_window(
    buffer_window: Window, layers: LayerArrays, name: str, window: Window
) -> Array:
    return layers[name][window.to_slices(buffer_window)]


@dataclass(frozen=True)
class LandcoverClassifier:
    """Classifies any window of one grid."""

    grid: Grid
    survey_type: str  # a key of `LAYERS_BY_SURVEY_TYPE`
    scorers: Mapping[str, Scorer]  # by survey type
    tree_height_m: float = MIN_TALL_HEIGHT_M

    @property
    def pool_shape(self) -> RowColumnPair:
        """The rows and columns of input cells in one pooled cell."""
        counts = (math.ceil(_MIN_CELL_M / cell) for cell in self.grid.cell_m)
        rows, columns = (min(max(count, 1), _MAX_POOL_CELLS) for count in counts)
        return rows, columns

    def get_halo_window(self, window: Window) -> Window:
        """Return the cells that a window's classes depend on, in whole blocks."""
        rows, columns = self.pool_shape
        outer = window.pad(_HALO_CELLS * rows, _HALO_CELLS * columns)
        return self.grid.align_window(outer, BLOCK_CELLS * rows, BLOCK_CELLS * columns)

    def read_features(self, read_window: WindowReader, window: Window) -> LandcoverFeatures:
        """Return the features of the pooled cells around `window`."""
        outer = self.get_halo_window(window)
        layers = {
            name: self._pool_layer(name, read_window(name, outer))
            for name in LAYERS_BY_SURVEY_TYPE[self.survey_type]
        }
        (rows, columns), (height_m, width_m) = self.pool_shape, self.grid.cell_m
        return LandcoverFeatures(layers, (rows * height_m, columns * width_m))

    def upsample_to_window(self, window: Window, pooled_values: Array) -> Array:
        """Upsample `pooled_values`, which include the halo, to the cells of `window`."""
        outer, (rows, columns) = self.get_halo_window(window), self.pool_shape
        pooled_values = pooled_values.reshape(outer.rows // rows, -1)
        row_slice, column_slice = window.to_slices(outer)
        if self.pool_shape == (1, 1):
            return pooled_values[row_slice, column_slice]
        return pooled_values[np.ix_(np.r_[row_slice] // rows, np.r_[column_slice] // columns)]

    def classify_window(self, read_window: WindowReader, window: Window) -> tuple[Array, Array]:
        """Return the class of each cell of a window, and its height above ground.

        A cell whose `multiple_returns` is NaN comes from a file without return counts, so it is
        classified as the survey type `depths`.
        """
        labels, height = self._classify_cells(read_window, window)
        if self.survey_type == "returns":
            lacks_counts = np.isnan(read_window("multiple_returns", window)) & np.isfinite(height)
            if lacks_counts.any():
                fallback = replace(self, survey_type="depths")
                fallback_labels, _ = fallback.classify_window(read_window, window)
                np.copyto(labels, fallback_labels, where=lacks_counts)
        return labels, height

    def _classify_cells(self, read_window: WindowReader, window: Window) -> tuple[Array, Array]:
        if self.pool_shape == (1, 1):  # else the halo is too large to hold
            outer = self.get_halo_window(window)
            buffered_layers = {
                name: read_window(name, outer) for name in LAYERS_BY_SURVEY_TYPE[self.survey_type]
            }
            read_window = partial(_read_buffered_window, outer, buffered_layers)
        masks = self.scorers[self.survey_type].find_trees(self.read_features(read_window, window))
        is_crown, is_gap = (self.upsample_to_window(window, mask) for mask in masks)
        ground = read_window("ground", window.pad(1, 1))
        height = read_window("elevation", window) - ground[1:-1, 1:-1]
        is_tall = height >= MIN_TALL_HEIGHT_M
        is_raised = is_tall | (height >= self._compute_ground_tolerance(ground))
        is_tree = is_crown & (height >= self.tree_height_m) | is_gap & ~is_tall
        # Use arithmetic, because selection with such noisy masks is several times slower.
        labels = is_raised.view(np.uint8) + (is_tall & ~is_crown).view(np.uint8)
        labels |= is_tree * TREE_LABEL
        labels |= np.isnan(height) * NODATA_LABEL
        return labels, height

    def _compute_ground_tolerance(self, ground: Array) -> Array:
        """Return each inner cell's height tolerance for open ground, which grows with slope."""
        row_difference = ground[2:, 1:-1] - ground[:-2, 1:-1]
        column_difference = ground[1:-1, 2:] - ground[1:-1, :-2]
        # Each difference spans two cells.
        to_corner = np.fmax(abs(row_difference) + abs(column_difference), 0) / 4
        return to_corner + (
            _GROUND_TOLERANCE_M if self.survey_type == "surface" else _CLOUD_GROUND_TOLERANCE_M
        )

    def _pool_layer(self, name: str, cells: Array) -> Array:
        """Pool a layer as if its points had been gridded at the pooled cell size."""
        if self.pool_shape == (1, 1):
            return cells
        pooled = np.empty(np.floor_divide(cells.shape, self.pool_shape), np.float32)
        if name == "elevation":
            compute_block_minima(-cells, *self.pool_shape, pooled)
            return -pooled
        (compute_block_minima if name == "lowest" else compute_block_means)(
            cells, *self.pool_shape, pooled
        )
        return pooled
