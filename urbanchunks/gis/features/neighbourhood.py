"""`neighbourhood:N`: the distribution of heights around a cell."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from urbanchunks.engine.limits import MAX_FEATURES
from urbanchunks.engine.storage.encoding import Packing
from urbanchunks.gis.features.base import (
    Array,
    CentreProfile,
    ClusterDescription,
    FeatureConfig,
    FeatureFamily,
    LayerArrays,
)
from urbanchunks.gis.kernels import neighbourhood
from urbanchunks.validation import validate_integer

_ELEVATED_HEIGHT_M = 2.5  # above cars and hedges
# From -32 to 480 m in steps of 8 mm. With a power of two, float32 and float64 decode alike.
_HEIGHT_PACKING = Packing(1 / 128, -32.0, "m")
_MAX_BAND_WIDTH = 8
_MIN_SHARED_FRACTION = 3 / 4


@dataclass(frozen=True)
class NeighbourhoodFamily(FeatureFamily):
    """The sorted heights above ground of a cell's nearest cells, itself among them."""

    name, usage = "neighbourhood", "neighbourhood:N"
    kernels = (neighbourhood.rank_neighbours,)
    packing = _HEIGHT_PACKING
    requires_ground = is_resolution_dependent = True
    profile_axis_labels = "Mean height above ground, m", "cells, lowest to highest"
    working_array_count = 16

    cell_m: tuple[float, float]
    cell_count: int

    @classmethod
    def validate_argument(cls, argument: str) -> None:
        """Reject an `argument` that is not a valid cell count."""
        size = int(argument) if argument.isdecimal() else argument
        validate_integer("The N of neighbourhood:N", size, 1, MAX_FEATURES)

    @classmethod
    def from_config(cls, config: FeatureConfig) -> Self:
        """Return the family for this size."""
        return cls(config.cell_m, int(config.argument))

    @property
    def feature_names(self) -> list[str]:
        """The features, lowest rank first."""
        return [f"height_rank_{rank}" for rank in range(1, self.cell_count + 1)]

    @property
    def required_layers(self) -> list[str]:
        """The layers that `compute_features` reads."""
        return ["elevation", "ground"]

    @cached_property
    def offsets(self) -> Array:
        """The (row, column) steps to the nearest cells, in row-major order."""
        height, width = self.cell_m
        radius_m = math.sqrt(self.cell_count * height * width / math.pi) + math.hypot(height, width)
        row_radius, column_radius = (math.ceil(radius_m / cell) for cell in self.cell_m)
        steps = (
            np.mgrid[-row_radius : row_radius + 1, -column_radius : column_radius + 1]
            .reshape(2, -1)
            .T
        )
        squared = steps[:, 0] ** 2 * (height / width) ** 2 + steps[:, 1] ** 2
        return steps[np.sort(np.argsort(squared, kind="stable")[: self.cell_count])]

    @property
    def halo_cells(self) -> tuple[int, int]:
        """The rows and columns around a cell that its features depend on."""
        rows, columns = np.abs(self.offsets).max(axis=0).tolist()
        return rows, columns

    def compute_features(self, layers: LayerArrays, stride: tuple[int, int]) -> Array:
        """Return packed (feature, y, x) for every `stride`th cell inside the halo."""
        heights = _HEIGHT_PACKING.pack(layers["elevation"] - layers["ground"])
        (row_halo, column_halo), (row_step, column_step) = self.halo_cells, stride
        row_count = len(range(row_halo, len(heights) - row_halo, row_step))
        columns = np.arange(column_halo, heights.shape[1] - column_halo, column_step)
        # Index it as (x, y % row_step, y // row_step), so that a column's samples are adjacent.
        length = math.ceil(len(heights) / row_step) + neighbourhood.LANES
        padded = np.pad(heights, ((0, length * row_step - len(heights)), (0, 0)))
        flat = padded.reshape(length, row_step, -1).T.ravel()

        def get_flat_indices(y: Array | int, x: Array) -> Array:
            return np.asarray((x * row_step + y % row_step) * length + y // row_step)

        shared, own = _split_neighbours(self, column_step)
        ranked = np.empty((len(columns), row_count, self.cell_count), np.uint16)
        neighbourhood.rank_neighbours(
            flat,
            get_flat_indices(0, columns),
            int(get_flat_indices(row_halo, np.array(0))),
            get_flat_indices(row_halo + shared[..., 0], shared[..., 1]),
            get_flat_indices(row_halo + own[..., 0], own[..., 1]),
            (
                neighbourhood.build_schedule(len(shared)),
                neighbourhood.build_schedule(own.shape[1]),
                neighbourhood.build_schedule(self.cell_count, is_merge_only=True),
            ),
            ranked,
        )
        return ranked.T

    @classmethod
    def describe_cluster(cls, profile: CentreProfile) -> ClusterDescription:
        """Describe the fraction of elevated cells and the 95th percentile of height."""
        ranks = np.array(
            [v for name, v in profile.centre.items() if name.startswith("height_rank_")]
        )
        elevated_fraction, high_m = (ranks > _ELEVATED_HEIGHT_M).mean(), np.quantile(ranks, 0.95)
        if not elevated_fraction:
            return ClusterDescription(f"open, nothing above {_ELEVATED_HEIGHT_M:g} m")
        highest = f", 5% above {high_m:.0f} m" if round(high_m, 1) >= 3 else ""
        return ClusterDescription(
            f"{elevated_fraction:.0%} of cells above {_ELEVATED_HEIGHT_M:g} m{highest}"
        )


@lru_cache(4)
def _split_neighbours(family: NeighbourhoodFamily, column_step: int) -> tuple[Array, Array]:
    """Return the steps to the neighbours that a band of columns shares, and to each one's others.

    Their shapes are (shared, 2) and (columns, others, 2), and they start at the first column.
    """
    for width in range(_MAX_BAND_WIDTH, 0, -1):
        neighbour_sets = [
            {(row, column + i * column_step) for row, column in family.offsets.tolist()}
            for i in range(width)
        ]
        shared = set.intersection(*neighbour_sets)
        if len(shared) >= _MIN_SHARED_FRACTION * family.cell_count:
            break
    own = np.array([sorted(neighbours - shared) for neighbours in neighbour_sets], np.int64)
    return np.array(sorted(shared)), own.reshape(width, -1, 2)
