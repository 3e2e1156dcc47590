"""`terrain`: a cell's height above ground, and the texture of the object that it is part of."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from urbanchunks.gis.features import colours
from urbanchunks.gis.features.base import (
    Array,
    CentreProfile,
    ClusterDescription,
    FeatureConfig,
    FeatureFamily,
    LayerArrays,
    RowColumnPair,
)
from urbanchunks.gis.kernels import ground, profiles, textures

# Height saturates at about one storey, so that clusters do not separate tall objects by height.
_HEIGHT_SATURATION_M = 3.0
_STENCIL_M = 1.0  # texture is measured between cells this far apart
_MAX_STENCIL_CELLS = 16  # bounds the halo
_SMOOTHING_ITERATIONS = 6  # of neighbour averaging; more are slower and no more accurate
_MIN_OBJECT_HEIGHT_M = 1.0  # texture fades to 0 below this height, so that all open ground is alike
# The scale at which each texture feature starts to saturate.
_CURVATURE_SCALE, SPIKE_SLOPE_SCALE = 0.35, 0.5  # slopes
HEIGHT_STEP_SCALE_M = 0.15  # on 1 m cells; it grows with the root of the cell size
_POROSITY_SCALE = 0.3
_HEIGHT_STEP_WEIGHT = 0.4  # weight in roughness; the remainder is curvature
_EDGE_THRESHOLD_M = 2.0  # the height difference that separates two objects, on 1 m cells

_SCALE_FACTORS = {
    "capped_height": 1 / _HEIGHT_SATURATION_M,
    "roughness": 1.5,
    "spikiness": 1.0,
    "multiple_returns": 1.0,
    "penetration": 0.5,  # walls produce false penetration
}
# The capped heights below which a cluster is described as ground, and as low.
_MAX_GROUND_HEIGHT_M, _MAX_LOW_HEIGHT_M = 0.5, 2.3
_TEXTURE_LABELS = {
    "roughness": ((0.35, 0.5, 0.7), ("smooth", "fairly smooth", "rough", "very rough")),
    "spikiness": ((0.35,), ("", "spiky")),
    "multiple_returns": ((0.4, 0.65), ("solid", "partly porous", "porous")),
}
# A cluster is roof-like below the first threshold and crown-like above the second. The most
# reliable feature is listed first.
_BUILDING_TREE_THRESHOLDS = {
    "multiple_returns": (0.5, 0.65),
    "roughness": (0.5, 0.6),
}


def compute_neighbour_affinities(
    neighbour_offsets: Array, surface: Array, height: Array, spacing_m: float
) -> Array:
    """Return the affinity of each pair of neighbours, which is high within one object."""
    return textures.compute_edge_weights(
        neighbour_offsets, surface, height, _EDGE_THRESHOLD_M * math.sqrt(spacing_m)
    )


def flatten_surface_and_height(layers: LayerArrays) -> tuple[Array, Array]:
    """Return the surface and its height above ground, as flat grids for the texture kernels."""
    surface = np.array(layers["elevation"], np.float32, order="C")
    height = surface - layers["ground"]
    return surface.ravel(), np.maximum(height, 0, out=height).ravel()


def compute_porosity(multiple_returns: Array) -> Array:
    """Return the fraction of multiple returns per cell, saturated with tanh."""
    return np.tanh(np.fmax(multiple_returns.ravel(), 0) / np.float32(_POROSITY_SCALE))


@dataclass(frozen=True)
class TerrainFamily(FeatureFamily):
    """Height above ground, roughness, and either spikiness or laser beam penetration."""

    name = usage = "terrain"
    revision = 1
    requires_ground = is_resolution_dependent = True
    kernels = (
        ground.compute_block_minima,
        profiles.add_depression_votes,
        profiles.classify_steps,
        ground.select_block_minima,
        ground.open_progressively,
        ground.grow_ground,
        ground.fit_local_planes,
        ground.interpolate_along_lines,
        ground.upsample_bilinear_minimum,
        textures.compute_curvature,
        textures.compute_min_height_difference,
        textures.compute_top_hat,
        textures.compute_edge_weights,
        textures.smooth_within_objects,
    )
    selectable_features = tuple(_SCALE_FACTORS)
    footnote = (
        "Capped height is metres above ground, levelled off at 3, so tall and very tall count "
        "alike. The other features run from 0 to 1."
    )
    working_array_count = 16
    task_bytes = 90 * 10**6

    cell_m: tuple[float, float]
    has_return_counts: bool

    @classmethod
    def from_config(cls, config: FeatureConfig) -> Self:
        """Return the family, using a cloud's return counts if it has them."""
        return cls(config.cell_m, "multiple_returns" in config.layer_names)

    @classmethod
    def describe_cluster(cls, profile: CentreProfile) -> ClusterDescription:
        """Describe the height in metres and the textures. Roof-like is red, crown-like green."""
        centre, capped_m = profile.centre, profile.centre.get("capped_height", _HEIGHT_SATURATION_M)
        if capped_m < _MAX_GROUND_HEIGHT_M:
            return ClusterDescription("ground level", colours.GROUND)
        phrases = [
            grades[int(np.searchsorted(limits, centre[name]))]
            for name, (limits, grades) in _TEXTURE_LABELS.items()
            if name in centre
        ]
        if (height_m := profile.mean_height_m) is not None:
            phrases.insert(0, f"{height_m:.{int(height_m < _HEIGHT_SATURATION_M)}f} m high")
        elif "capped_height" in centre:
            phrases.insert(0, "low" if capped_m < _MAX_LOW_HEIGHT_M else "high")
        colour = colours.LOW_OBJECT if capped_m < _MAX_LOW_HEIGHT_M else cls._select_colour(profile)
        return ClusterDescription(", ".join(filter(None, phrases)), colour)

    @staticmethod
    def _select_colour(profile: CentreProfile) -> str | None:
        kinds = colours.BUILDING, colours.MIXED, colours.TREE
        for name, limits in _BUILDING_TREE_THRESHOLDS.items():
            if {"capped_height", name} <= profile.centre.keys():
                return kinds[int(np.searchsorted(limits, profile.centre[name]))]
        return None

    @property
    def feature_names(self) -> list[str]:
        """The features, in order."""
        texture_names = (
            ["multiple_returns", "penetration"] if self.has_return_counts else ["spikiness"]
        )
        return ["capped_height", "roughness", *texture_names]

    @property
    def scale_factors(self) -> list[float]:
        """Fixed scale factors, so that a model is transferable between cities."""
        return [_SCALE_FACTORS[name] for name in self.feature_names]

    @property
    def required_layers(self) -> list[str]:
        """The layers that `compute_features` reads."""
        return ["elevation", "ground"] + ["multiple_returns", "lowest"] * self.has_return_counts

    @property
    def halo_cells(self) -> RowColumnPair:
        """The rows and columns around a cell that its features depend on."""
        rows, columns = (step * (1 + _SMOOTHING_ITERATIONS) for step in self._stencil_cells)
        return rows, columns

    @property
    def _stencil_cells(self) -> RowColumnPair:
        """The rows and columns from a cell to the neighbours that it is compared with."""
        steps = (round(_STENCIL_M / cell) for cell in self.cell_m)
        rows, columns = (min(max(step, 1), _MAX_STENCIL_CELLS) for step in steps)
        return rows, columns

    def compute_features(self, layers: LayerArrays, stride: RowColumnPair) -> Array:
        """Return (feature, y, x) for every `stride`th cell inside the halo."""
        shape, (stencil_rows, stencil_columns) = layers["elevation"].shape, self._stencil_cells
        steps = np.array([stencil_rows * shape[1], stencil_columns])
        spacing_m = math.sqrt(stencil_rows * stencil_columns * math.prod(self.cell_m))
        z, height = flatten_surface_and_height(layers)
        planes = np.zeros((len(self.feature_names) - 1, z.size), np.float32)
        textures.compute_curvature(steps, z, _CURVATURE_SCALE * spacing_m, planes[0])
        textures.compute_min_height_difference(
            steps, z, HEIGHT_STEP_SCALE_M * math.sqrt(spacing_m), planes[1]
        )
        planes[1] -= planes[0]
        planes[1] *= _HEIGHT_STEP_WEIGHT
        planes[0] += planes[1]
        if self.has_return_counts:
            planes[1] = compute_porosity(layers["multiple_returns"])
            depth = (z - layers["lowest"].ravel()) / np.maximum(height, _MIN_OBJECT_HEIGHT_M / 2)
            np.minimum(np.fmax(depth, 0), 1, out=planes[2])
        else:
            textures.compute_top_hat(steps, z, SPIKE_SLOPE_SCALE * spacing_m, planes[1])
        textures.smooth_within_objects(
            steps,
            compute_neighbour_affinities(steps, z, height, spacing_m),
            _SMOOTHING_ITERATIONS,
            planes,
        )

        (rows, columns), (row_step, column_step) = self.halo_cells, stride
        sample_slices = np.s_[..., rows:-rows:row_step, columns:-columns:column_step]
        height = height.reshape(shape)[sample_slices]
        features = np.empty((len(self.feature_names), *height.shape), np.float32)
        fade = np.minimum(height / _MIN_OBJECT_HEIGHT_M, 1, out=features[0])
        np.multiply(planes.reshape(-1, *shape)[sample_slices], fade, out=features[1:])
        np.tanh(np.divide(height, _HEIGHT_SATURATION_M, out=features[0]), out=features[0])
        features[0] *= _HEIGHT_SATURATION_M
        return features
