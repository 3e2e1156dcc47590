"""Point labels: the label of the point's cell, unless the point is far below the surface."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import map_coordinates

from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.gis.export.heights import HeightReader
from urbanchunks.gis.highest_points import CLASS_CODE_COUNT, ELEVATION_RESOLUTION_M, NO_POINT
from urbanchunks.gis.landcover.classifier import CLASS_NAMES
from urbanchunks.gis.landcover.feature_window import MIN_TALL_HEIGHT_M
from urbanchunks.gis.point_lookup import compute_cell_indices, group_cells_by_chunk
from urbanchunks.io.class_names import get_class_names, normalise_class_name
from urbanchunks.notes import log_note

# a point lower than this is on the ground, within the error of its estimate
_MAX_GROUND_HEIGHT_M = 0.5
# a point further than this outside its cell's heights is not from that surface
_HEIGHT_TOLERANCE_M = 3.0
_SAMPLED_CHUNK_COUNT = 32  # spread over the map; enough to identify the ground-level labels
_LAS_CODES = {"ground": 2, "low": 3, "tree": 5, "building": 6}  # the ASPRS classes


@dataclass(frozen=True)
class HeightLabelLookup:
    """Lookup tables from a cell's label to the label of its ground points and low points."""

    ground_labels: np.ndarray
    low_labels: np.ndarray
    labels_by_name: dict[str, int]  # by land-cover class; merged classes share a label

    @classmethod
    def from_landcover(cls, get_label: Callable[[int], int], class_count: int) -> HeightLabelLookup:
        """Build the tables for a `cover` result. `get_label` maps a class to its current label."""
        labels_by_name = {name: get_label(index) for index, name in enumerate(CLASS_NAMES)}
        ground, low, building, tree = labels_by_name.values()
        identity = np.arange(class_count)
        # A low point in a building keeps its label, and a merged class does not identify the
        # original class.
        under_trees = np.where((identity == tree) & (tree != building), low, identity)
        return cls(np.full_like(identity, ground), under_trees, labels_by_name)

    @classmethod
    def from_label_map(cls, label_map: LabelMap, heights: HeightReader) -> HeightLabelLookup:
        """Build the tables from class names, or else from which labels are at ground level."""
        names = get_class_names(label_map.legend)
        identity = np.arange(len(label_map.legend))
        labels_by_name = {normalise_class_name(name): label for label, name in enumerate(names)}
        elevated_counts, ground_counts = _count_cells_by_height(
            label_map.labels, heights, len(names)
        )
        is_ground_label = ground_counts > elevated_counts
        is_ground_label[
            [labels_by_name[name] for name in ("low", "building", "tree") if name in labels_by_name]
        ] = False
        ground = labels_by_name.get("ground", int((ground_counts * is_ground_label).argmax()))
        if "ground" not in labels_by_name and not is_ground_label.any():
            log_note("No cluster lies on the ground, so each point takes the label of its cell.")
            return cls(identity, identity, labels_by_name)
        if "ground" not in labels_by_name:
            log_note(f"Points on the ground below taller things count as {names[ground]}.")
        low = np.where(
            identity == labels_by_name.get("tree"), labels_by_name.get("low", identity), identity
        )
        return cls(np.where(is_ground_label, identity, ground), low, labels_by_name)

    @property
    def las_codes(self) -> dict[int, int]:
        """The ASPRS class of each label that is exactly one land-cover class."""
        labels = {name: self.labels_by_name.get(name) for name in _LAS_CODES}
        return {
            label: _LAS_CODES[name]
            for name, label in labels.items()
            if label is not None and list(labels.values()).count(label) == 1
        }


def _count_cells_by_height(labels: ChunkedArray, heights: HeightReader, k: int) -> np.ndarray:
    """Return how many cells of each label are above the ground, and how many are on it."""
    counts = np.zeros((2, k), int)
    indices = labels.chunk_indices
    for window in map(
        labels.get_chunk_window, indices[:: len(indices) // _SAMPLED_CHUNK_COUNT + 1]
    ):
        cell_labels = labels.read_window(window)
        height_m = heights.read_window(window)
        for row, mask in zip(
            counts, (height_m >= _MAX_GROUND_HEIGHT_M, height_m < _MAX_GROUND_HEIGHT_M), strict=True
        ):
            row += np.bincount(cell_labels[mask], minlength=k)[:k]
    return counts


def write_ground_array(
    highest_points: ChunkedArray, heights: HeightReader, location: str
) -> ChunkedArray:
    """Write the ground elevation, `highest_points` minus `heights`, to `location`."""
    ground = ChunkedArray(location, highest_points.shape, highest_points.chunks)
    chunk_infos = []
    for index in highest_points.chunk_indices:
        points = highest_points.read_window(window := highest_points.get_chunk_window(index))
        top_m = np.where(
            points == NO_POINT, np.nan, points // CLASS_CODE_COUNT * ELEVATION_RESOLUTION_M
        )
        chunk_infos.append(ground.write_chunk(index, top_m - heights.read_window(window)))
    return ground.with_chunk_infos(chunk_infos)


@dataclass(frozen=True)
class PointLabeller:
    """Labels points by their cell and, if ground elevations are available, by their height."""

    labels: ChunkedArray
    grid: Grid
    heights: HeightReader | None = None
    label_lookup: HeightLabelLookup | None = None

    def __call__(self, x: np.ndarray, y: np.ndarray, z_m: np.ndarray) -> tuple[np.ndarray, int]:
        """Return each point's label or the fill value, and the count of height outliers."""
        point_labels = np.full(len(x), self.labels.fill_value, self.labels.dtype)
        outlier_count = 0
        for index, point_indices, cell_indices in group_cells_by_chunk(
            self.labels, *compute_cell_indices(self.grid, x, y)
        ):
            if (chunk := self.labels.read_chunk_if_present(index)) is None:
                continue
            labelled = chunk[cell_indices] != self.labels.fill_value
            point_indices = point_indices[labelled]
            cell_indices = (cell_indices[0][labelled], cell_indices[1][labelled])
            cell_labels = chunk[cell_indices]
            if self.heights and self.label_lookup:
                window = self.labels.get_chunk_window(index)
                height_m = z_m[point_indices] - self._interpolate_ground_m(
                    window, x[point_indices], y[point_indices], cell_indices
                )
                top_m = self.heights.read_window(window)[cell_indices]
                outlier_count += int(
                    np.sum(
                        (height_m < -_HEIGHT_TOLERANCE_M) | (height_m > top_m + _HEIGHT_TOLERANCE_M)
                    )
                )
                lower = [
                    self.label_lookup.ground_labels[cell_labels],
                    self.label_lookup.low_labels[cell_labels],
                ]
                cell_labels = np.select(
                    [height_m < _MAX_GROUND_HEIGHT_M, height_m < MIN_TALL_HEIGHT_M],
                    lower,
                    cell_labels,
                )
            point_labels[point_indices] = cell_labels
        return point_labels, outlier_count

    def _interpolate_ground_m(
        self,
        window: Window,
        x: np.ndarray,
        y: np.ndarray,
        cell_indices: tuple[np.ndarray, np.ndarray],
    ) -> np.ndarray:
        """Return the ground elevation at `x`, `y`, interpolated bilinearly between cell centres."""
        assert self.heights and self.heights.ground
        ground = self.heights.ground.read_window(window.pad(1, 1))
        window_grid = self.grid.crop(window)
        coordinates = (
            (window_grid.north - y) / window_grid.cell_y + 0.5,
            (x - window_grid.west) / window_grid.cell_x + 0.5,
        )
        interpolated = map_coordinates(ground, coordinates, order=1, mode="nearest")
        return np.where(np.isnan(interpolated), ground[1:, 1:][cell_indices], interpolated)
