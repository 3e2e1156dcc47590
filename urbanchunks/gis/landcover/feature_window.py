"""A window of a surface, with the stencils, sums and means that its features are built from."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from urbanchunks import defaults
from urbanchunks.gis.features import terrain
from urbanchunks.gis.features.base import Array, LayerArrays
from urbanchunks.gis.kernels import landcover as kernels
from urbanchunks.gis.kernels import textures

MIN_TALL_HEIGHT_M = defaults.TREE_HEIGHT_M  # above a car or a garden wall, and below a garage
BLOCK_CELLS = 4  # an area's features are summed on blocks of this side
_AREA_RADIUS_BLOCKS = 4  # the radius of the box that is applied twice, to make a tapered area
# The rounds of averaging within objects: the most that the halo allows, and those of an input.
MAX_SMOOTHING_ITERATIONS, _INPUT_SMOOTHING_ITERATIONS = 8, 6
MEAN_FIELD_ITERATIONS = 4
# The sum of the area radius, one block each for squareness and the stencils, and the radius of
# smoothing within objects.
HALO_CELLS = (2 * _AREA_RADIUS_BLOCKS + 2) * BLOCK_CELLS + MAX_SMOOTHING_ITERATIONS
# The (row, column) steps of two lattices: every second cell, and knight's moves.
_WIDE_STENCIL_STEPS = np.array([[(2, 0), (0, 2)], [(2, -1), (1, 2)]])


class FeatureWindow:
    """A window whose sides are whole blocks. A subclass has an attribute for each feature."""

    def __init__(self, layers: LayerArrays, cell_m: tuple[float, float]) -> None:
        self._layers, self._cell_m = layers, cell_m
        self._mean_cell_m = math.sqrt(math.prod(cell_m))
        self.shape = layers["elevation"].shape
        self.neighbour_offsets = np.array([self.shape[1], 1])
        self.surface, self.height = terrain.flatten_surface_and_height(layers)
        self.is_tall = self.height >= MIN_TALL_HEIGHT_M

    def find_inner_indices(self, mask: Array) -> Array:
        """Return the indices of the cells in `mask` that `gather_inputs` accepts."""
        inner = np.zeros(self.shape, bool)
        self._crop(inner, HALO_CELLS)[:] = self._crop(mask, HALO_CELLS)
        return np.flatnonzero(inner)

    def gather_inputs(self, names: Sequence[str], indices: Array) -> Array:
        """Return (feature, cell) values at `indices`, which are `HALO_CELLS` or more from the edge.

        The prefix `object_` selects the mean within objects.
        """
        rows = indices // self.shape[1]
        columns = indices - rows * self.shape[1]
        block_indices = (
            rows // BLOCK_CELLS * (self.shape[1] // BLOCK_CELLS) + columns // BLOCK_CELLS
        )
        indices_by_ndim = (np.zeros_like(indices), indices, block_indices)
        sources = {}
        if object_names := [name for name in names if name.startswith("object_")]:
            margin = HALO_CELLS - _INPUT_SMOOTHING_ITERATIONS
            planes = self._compute_object_means(object_names, margin)
            inner_indices = (rows - margin) * planes.shape[2] + (columns - margin)
            sources = {n: (p, inner_indices) for n, p in zip(object_names, planes, strict=True)}
        for name in set(names) - sources.keys():
            feature = np.asarray(getattr(self, name), np.float32)
            sources[name] = feature, indices_by_ndim[feature.ndim]
        inputs = np.empty((len(names), len(indices)), np.float32)
        for values, name in zip(inputs, names, strict=True):
            np.take(*sources[name], out=values, mode="clip")  # not buffered
        return inputs

    def _compute_object_means(self, names: Sequence[str], margin: int) -> Array:
        """Return (feature, row, column) means within objects, without `margin` cells of halo."""
        planes, affinities = (
            np.stack([self._crop(grid, margin) for grid in grids])
            for grids in (
                (getattr(self, name.removeprefix("object_")) for name in names),
                self.neighbour_affinities,
            )
        )
        textures.smooth_within_objects(
            np.array([planes.shape[2], 1]),
            affinities.reshape(len(affinities), -1),
            _INPUT_SMOOTHING_ITERATIONS,
            planes.reshape(len(planes), -1),
        )
        return planes

    def _crop(self, cells: Array, margin: int) -> Array:
        return cells.reshape(self.shape)[margin:-margin, margin:-margin]

    def smooth_within_objects(self, planes: Array, iteration_count: int) -> None:
        """Replace each of the (feature, cell) `planes` by its means within objects."""
        textures.smooth_within_objects(
            self.neighbour_offsets, self.neighbour_affinities, iteration_count, planes
        )

    def run_mean_field(self, votes: Array) -> Array:
        """Return `votes` from -1 to 1, after mean-field updates within each object."""
        return textures.run_mean_field(
            self.neighbour_offsets, self.neighbour_affinities, MEAN_FIELD_ITERATIONS, votes
        )

    def sum_boxes(self, cells: Array, radius_cells: int) -> Array:
        """Return the sum of `cells` in the square around each."""
        grid = np.asarray(cells, np.float32).reshape(self.shape)
        return kernels.compute_box_sums(np.full(2, radius_cells), grid).ravel()

    def expand_blocks(self, blocks: Array) -> Array:
        """Return each cell's value of an area feature."""
        return blocks.repeat(BLOCK_CELLS, axis=1).repeat(BLOCK_CELLS, axis=0).ravel()

    @cached_property
    def neighbour_affinities(self) -> Array:
        """The affinity of each pair of neighbours, which is high within one object."""
        return terrain.compute_neighbour_affinities(
            self.neighbour_offsets, self.surface, self.height, self._mean_cell_m
        )

    @cached_property
    def _known_height(self) -> Array:
        return np.fmax(self.height, 0)

    @cached_property
    def _filled_surface(self) -> Array:
        """The surface, with each missing cell set to the mean of its neighbours, if it has any."""
        filled = self.surface.copy()
        kernels.fill_missing_cells(self.neighbour_offsets, self.surface, filled)
        return filled

    @cached_property
    def _tall_weights(self) -> Array:
        return self.is_tall.astype(np.float32)

    @cached_property
    def _tall_counts_per_block(self) -> Array:
        return self._sum_blocks(self._tall_weights)

    @cached_property
    def _tall_counts_per_area(self) -> Array:
        return np.maximum(sum_over_area(self._tall_counts_per_block), 1)

    def _compute_area_mean(self, feature: Array) -> Array:
        """Return a feature's mean over the tall cells of each block's area."""
        sums = self._sum_blocks(feature * self._tall_weights)
        return sum_over_area(sums) / self._tall_counts_per_area

    def _sum_blocks(self, cells: Array) -> Array:
        return kernels.compute_block_sums(np.full(2, BLOCK_CELLS), cells.reshape(self.shape))

    def _allocate_flat_grid(self) -> Array:
        """Return a grid for a stencil's output, with zeros at the ends that it does not write."""
        grid, margin = np.empty(self.surface.size, np.float32), self.neighbour_offsets.sum()
        grid[:margin] = grid[-margin:] = 0
        return grid

    def _apply_stencil(self, kernel: Callable[..., None], cells: Array, scale: float) -> Array:
        out = self._allocate_flat_grid()
        kernel(self.neighbour_offsets, cells, scale, out)
        return out

    def _apply_wide_stencils(self, kernel: Callable[..., None], scale: float) -> Array:
        """Apply `kernel` to the filled surface, on each lattice of `_WIDE_STENCIL_STEPS`."""
        planes = np.zeros((len(_WIDE_STENCIL_STEPS), self.surface.size), np.float32)
        for steps, out in zip(_WIDE_STENCIL_STEPS, planes, strict=True):
            kernel(steps @ self.neighbour_offsets, self._filled_surface, scale, out)
        return planes

    def _count_neighbours(self, mask: Array) -> Array:
        counts = self._allocate_flat_grid()
        kernels.count_neighbours(self.neighbour_offsets, mask.view(np.uint8), counts)
        return counts


def sum_over_area(blocks: Array) -> Array:
    """Return the tapered sum around each of `blocks`."""
    radii = np.full(2, _AREA_RADIUS_BLOCKS)
    return kernels.compute_box_sums(
        radii, kernels.compute_box_sums(radii, np.ascontiguousarray(blocks))
    )
