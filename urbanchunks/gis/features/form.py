"""`form[:METRES]`: the urban form around a cell, from a map of buildings and trees."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from urbanchunks.errors import UserError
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
from urbanchunks.gis.kernels.landcover import compute_box_sums, convolve_rows
from urbanchunks.messages import Option

_DEFAULT_WINDOW_M = 70.0  # about a street and the gardens on both sides of it
_MIN_WINDOW_M, _MAX_WINDOW_M = 10, 500
_STEPS_PER_WINDOW = 7  # more closely spaced samples would be redundant
# A building that contains a square of this side is wider than a house.
_LARGE_BUILDING_WIDTH_M = 18.0
_MAX_HEIGHT_M = 30.0  # caps heights, so that clusters do not separate towers by height
# Height tapers below this building fraction, so one tower does not define a district.
_HEIGHT_TAPER_FRACTION = 0.1
# Scaled so that each feature differs by about 1 between two district types.
_SCALE_FACTORS = {
    "building_share": 1 / 0.15,
    "tree_share": 1 / 0.25,
    "building_height": 1 / 6,
    "large_buildings": 1 / 0.3,
}

_MIN_BUILT_FRACTION = 0.04  # below this building fraction, only tree cover is described
_LARGE_BUILDING_THRESHOLDS = (0.1, 0.3)  # fractions of the built area
_LARGE_BUILDING_LABELS = ("", "some large buildings", "large buildings")
_TALL_BUILDING_HEIGHT_M = 12.0
_TREE_COVER_THRESHOLDS = (0.12, 0.3, 0.6)
_TREE_COVER_LABELS = ("few trees", "some trees", "many trees", "dense trees")
_UNBUILT_DESCRIPTIONS = (
    ClusterDescription("open, few trees", colours.GROUND),
    ClusterDescription("open, scattered trees", colours.LOW_OBJECT),
    ClusterDescription("trees with clearings", colours.OPEN_WOODLAND),
    ClusterDescription("dense trees", colours.TREE),
)
_SPARSE_BUILT_FRACTION = 0.2


@dataclass(frozen=True)
class UrbanFormFamily(FeatureFamily):
    """The fractions of buildings and trees around a cell, and the buildings' height and bulk."""

    name, usage = "form", "form[:METRES]"
    is_elevation_based = False
    footnote = (
        "Shares are of the area around a cell. Building height is in metres, capped at 30, and "
        "fades where under a tenth is built. Large buildings is the root of the share that lies "
        "in buildings over 18 m wide."
    )
    working_array_count = 8
    task_bytes = 110 * 10**6

    cell_m: tuple[float, float]
    window_m: float
    has_heights: bool

    @classmethod
    def validate_argument(cls, argument: str) -> None:
        """Reject a window size that is not a length, or is out of range."""
        try:
            is_valid = _MIN_WINDOW_M <= _parse_window_m(argument) <= _MAX_WINDOW_M
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError(
                t"{Option('features', 'form:METRES')} needs a width from {_MIN_WINDOW_M} to "
                t"{_MAX_WINDOW_M} m, not {argument!r}."
            )

    @classmethod
    def from_config(cls, config: FeatureConfig) -> Self:
        """Return the family, using building heights if the map has them."""
        if config.layer_names and not {"building", "tree"} <= set(config.layer_names):
            raise UserError(
                t"{Option('features', 'form')} describes a map of land cover. Ingest the surface, "
                t"run `urbanchunks cover`, and then `urbanchunks ingest cover --features form`."
            )
        return cls(config.cell_m, _parse_window_m(config.argument), "volume" in config.layer_names)

    @classmethod
    def get_default_step_m(cls, argument: str) -> float:
        """Return a seventh of the window."""
        return _parse_window_m(argument) / _STEPS_PER_WINDOW

    @classmethod
    def describe_cluster(cls, profile: CentreProfile) -> ClusterDescription:
        """Describe the built fraction, the building height and the tree cover."""
        centre = profile.centre
        built = centre["building_share"]
        trees = int(np.searchsorted(_TREE_COVER_THRESHOLDS, centre["tree_share"]))
        if built < _MIN_BUILT_FRACTION:
            return _UNBUILT_DESCRIPTIONS[trees]
        height_m = centre.get("building_height", 0) / min(built / _HEIGHT_TAPER_FRACTION, 1)
        size_grade = int(
            np.searchsorted(_LARGE_BUILDING_THRESHOLDS, centre["large_buildings"] ** 2 / built)
        )
        phrases = [f"{built:.0%} built", f"{height_m:.0f} m high" if height_m else ""]
        phrases += [_LARGE_BUILDING_LABELS[size_grade], _TREE_COVER_LABELS[trees]]
        colour = colours.SPARSELY_BUILT if built < _SPARSE_BUILT_FRACTION else colours.BUILDING
        if size_grade == len(_LARGE_BUILDING_THRESHOLDS) or height_m > _TALL_BUILDING_HEIGHT_M:
            colour = colours.LARGE_BUILDINGS
        elif centre["tree_share"] > built:
            colour = colours.MIXED
        return ClusterDescription(", ".join(filter(None, phrases)), colour)

    @property
    def feature_names(self) -> list[str]:
        """The features, in order."""
        return [name for name in _SCALE_FACTORS if self.has_heights or name != "building_height"]

    @property
    def scale_factors(self) -> list[float]:
        """Fixed scale factors, so that a model is transferable between cities."""
        return [_SCALE_FACTORS[name] for name in self.feature_names]

    @property
    def required_layers(self) -> list[str]:
        """The layers of building fraction, tree fraction and building volume per square metre."""
        return ["building", "tree"] + ["volume"] * self.has_heights

    @property
    def _window_radii(self) -> Array:
        """The (row, column) radii of the box filter that is applied twice to form the window."""
        return np.array([max(round(self.window_m / cell) - 1, 0) for cell in self.cell_m])

    @property
    def _opening_radii(self) -> Array:
        return np.array([math.floor(_LARGE_BUILDING_WIDTH_M / cell / 2) for cell in self.cell_m])

    @property
    def halo_cells(self) -> RowColumnPair:
        """The rows and columns around a cell that its features depend on."""
        rows, columns = (self._window_radii + 2 * self._opening_radii).tolist()
        return rows, columns

    def compute_features(self, layers: LayerArrays, stride: RowColumnPair) -> Array:
        """Return (feature, y, x) for every `stride`th cell inside the halo."""
        building = layers["building"]
        area = self._apply_triangular_filter(np.isfinite(building), stride)
        (rows, columns), (height, width) = self.halo_cells, building.shape
        sampled_cells = building[
            rows : height - rows : stride[0], columns : width - columns : stride[1]
        ]
        area[np.isnan(sampled_cells)] = np.nan
        means = {
            name: self._apply_triangular_filter(np.fmax(layers[name], 0), stride) / area
            for name in self.required_layers
        }
        features = [means["building"], means["tree"]]
        if self.has_heights:
            # The mean height times the taper, without dividing by a fraction that may be 0.
            capped = np.minimum(means["volume"], _MAX_HEIGHT_M * means["building"])
            features.append(capped / np.maximum(means["building"], _HEIGHT_TAPER_FRACTION))
        return np.stack(
            [
                *features,
                np.sqrt(
                    self._apply_triangular_filter(self._mask_large_buildings(building), stride)
                    / area
                ),
            ]
        )

    def _mask_large_buildings(self, building: Array) -> Array:
        """Return the building mask after a morphological opening with a square."""
        radii = self._opening_radii
        cores = compute_box_sums(radii, (building > 0.5).astype(np.float32)) == np.prod(
            2 * radii + 1
        )
        return compute_box_sums(radii, cores.astype(np.float32)) > 0

    def _apply_triangular_filter(self, cells: Array, stride: RowColumnPair) -> Array:
        """Return the tapered sum around every `stride`th cell inside the halo."""
        for radius, margin, step in zip(
            self._window_radii, 2 * self._opening_radii, stride, strict=True
        ):
            kernel = radius + 1.0 - np.abs(np.arange(-radius, radius + 1))
            inner = np.array(cells[margin : len(cells) - margin], np.float32, order="C")
            cells = convolve_rows(kernel, inner, step).T
        return cells


def _parse_window_m(argument: str) -> float:
    return float(argument or _DEFAULT_WINDOW_M)
