"""Finding isolated heights in a window of a grid, with no dependence on the window's edges."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from uuid import uuid4

import numpy as np
from affine import Affine

from urbanchunks.engine.storage import checksums, filesystem
from urbanchunks.engine.storage.grid import Window

_SEARCH_RADIUS_M = 20.0  # wide enough to meet other ground returns under a canopy
_SEARCH_RADIUS_RANGE_CELLS = (8, 64)
# Minimum depth of a low outlier, unless the point spacing is larger. It exceeds a basement's.
MIN_SEPARATION_M = 3.0
# Within the search radius divided by this, nearly every cell must be separated from an outlier.
_INNER_RADIUS_DIVISOR = 4
# A smaller radius would make canopy gaps candidates, and each candidate costs a full search.
_MIN_INNER_RADIUS_CELLS = 5
_COORDINATE_DECIMALS = 6  # tell cells apart even in degrees


class HeightOutlier(NamedTuple):
    """A cell and the height limits beyond which its points are outliers. NaN means no limit."""

    row: int
    column: int
    lower_limit_m: float
    upper_limit_m: float


def get_outlier_radius_cells(cell_m: float, point_spacing_m: float = 0.0) -> int:
    """Return the radius of the neighbourhood that the outlier test reads."""
    radius_m = max(_SEARCH_RADIUS_M, _SEARCH_RADIUS_RANGE_CELLS[0] * point_spacing_m)
    return int(np.clip(round(radius_m / cell_m), *_SEARCH_RADIUS_RANGE_CELLS))


def iter_outliers(
    heights: np.ndarray,
    window: Window,
    read_window: Callable[[Window], np.ndarray],
    cell_m: float,
    point_spacing_m: float = 0.0,
) -> Iterator[HeightOutlier]:
    """Yield the cells of a window that hold isolated heights.

    `heights` is (layer, row, column): a raster's one layer, or a cloud's highest, lowest and second
    highest points. `read_window` reads the same layers of a wider window, only for candidates.
    `point_spacing_m` is the cell size that a cloud's density suits.
    """
    from urbanchunks.gis.kernels.outliers import (
        compute_high_threshold,
        compute_low_threshold,
        find_outlier_candidates,
    )

    is_cloud = len(heights) > 1
    radius = get_outlier_radius_cells(cell_m, point_spacing_m)
    separation_m = float(max(MIN_SEPARATION_M, cell_m, point_spacing_m))
    inner_radius = max(radius // _INNER_RADIUS_DIVISOR, _MIN_INNER_RADIUS_CELLS)

    def find_candidates(layers: np.ndarray) -> np.ndarray:
        return find_outlier_candidates(
            layers[int(is_cloud)], layers[0], inner_radius, separation_m, is_cloud
        )

    for index in np.flatnonzero(find_candidates(heights) != 0).tolist():
        row, column = divmod(index, heights.shape[2])
        neighbourhood = Window(row, column, 1, 1).pad(radius, radius)
        if neighbourhood.intersect(Window(0, 0, *window.shape)) == neighbourhood:
            layers = heights[:, *neighbourhood.to_slices(Window(0, 0, *window.shape))].copy()
        else:
            layers = read_window(neighbourhood.translate(window.row, window.column))
        flags = find_candidates(
            layers[
                :,
                radius - inner_radius : radius + inner_radius + 1,
                radius - inner_radius : radius + inner_radius + 1,
            ]
        )[inner_radius, inner_radius]
        second_highest = float(layers[2, radius, radius]) if is_cloud else None
        lower_limit_m = (
            compute_low_threshold(layers[int(is_cloud)], layers[0], separation_m)
            if flags & 1
            else np.nan
        )
        upper_limit_m = compute_high_threshold(layers[0], second_highest) if flags & 2 else np.nan
        if not (np.isnan(lower_limit_m) and np.isnan(upper_limit_m)):
            yield HeightOutlier(row, column, lower_limit_m, upper_limit_m)


@dataclass(frozen=True)
class RasterOutlierFilter:
    """Drops single-cell pits and spikes, and records them in `scratch_directory`."""

    scratch_directory: str

    def drop_outliers(
        self,
        heights: np.ndarray,
        window: Window,
        read_window: Callable[[Window], np.ndarray],
        cell_m: float,
        transform: Affine,
    ) -> None:
        """Set the outliers in `heights` to NaN. `transform` georeferences `window`."""
        cell_indices = np.array(
            [outlier[:2] for outlier in iter_outliers(heights, window, read_window, cell_m)]
        )
        if len(cell_indices):
            heights[0, *cell_indices.T] = np.nan
            # Windows overlap, so cells are deduplicated by their coordinates.
            x, y = transform @ (
                cell_indices[:, 1] + window.column + 0.5,
                cell_indices[:, 0] + window.row + 0.5,
            )
            coordinates = np.round(np.stack([x, y], axis=1), _COORDINATE_DECIMALS).tobytes()
            checksums.write_with_checksum(f"{self.scratch_directory}/{uuid4().hex}", coordinates)

    def count_dropped_cells(self) -> int:
        """Return how many cells have been dropped."""
        names = filesystem.list_entry_sizes(self.scratch_directory)
        coordinates = [
            filesystem.read_byte_array(f"{self.scratch_directory}/{name}").view(np.complex128)
            for name in names
        ]
        return len(np.unique(np.concatenate(coordinates))) if coordinates else 0
