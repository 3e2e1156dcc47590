"""A land cover map and its surface, resampled to another map's grid."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from affine import Affine

from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.gis.crs import format_crs_name
from urbanchunks.gis.export.heights import get_height_layer
from urbanchunks.gis.ingest.mosaic import Mosaic
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.io.class_names import get_class_names, normalise_class_name
from urbanchunks.io.input_file import InputFile

_CLASS_BANDS = ("building", "tree")  # the fraction of each cell that has the class
BANDS = ("surface", "height", *_CLASS_BANDS)
# A lower building cell comes from a footprint or a correction, and nothing stands on it.
_MIN_BUILDING_HEIGHT_M = 2.0


class Shift(NamedTuple):
    """The position of an object in the later survey minus its position in the earlier one."""

    east_m: float = 0.0
    north_m: float = 0.0
    up_m: float = 0.0


@dataclass(frozen=True)
class Survey:
    """A map with building and tree classes. It is a `TileReader` of `BANDS`."""

    location: str
    grid: Grid
    labels: ChunkedArray
    class_labels: tuple[int, ...]  # the label of each of `_CLASS_BANDS`
    height: ChunkedArray  # above the ground
    surface: ChunkedArray  # elevations, or else `height`, which puts the ground at 0

    @classmethod
    def from_label_map(cls, location: str, label_map: LabelMap) -> Survey:
        """Return the survey of a result, with its heights above ground as its surface."""
        names = [normalise_class_name(name) for name in get_class_names(label_map.legend)]
        height = get_height_layer(label_map)
        if not (label_map.grid and height and set(_CLASS_BANDS) <= set(names)):
            raise UserError(
                f"{location} is not a map with heights and the classes building and tree. "
                "Make one with `urbanchunks cover`."
            )
        class_labels = tuple(map(names.index, _CLASS_BANDS))
        return cls(location, label_map.grid, label_map.labels, class_labels, height, height)

    def read_window(self, window: Window) -> np.ndarray:
        """Return float32 (band, row, column), with NaN where there is no label or no height."""
        labels, values = self.labels.read_window(window), np.empty((4, *window.shape), np.float32)
        values[0] = self.surface.read_window(window)
        values[1] = self.height.read_window(window)
        values[2:] = np.equal.outer(self.class_labels, labels)
        values[BANDS.index("building")] *= values[1] >= _MIN_BUILDING_HEIGHT_M
        values[:, (labels == self.labels.fill_value) | np.isnan(values[:2]).any(axis=0)] = np.nan
        return values

    def to_mosaic(self, grid: Grid, bands: tuple[str, ...]) -> Mosaic:
        """Return `bands` on `grid`. If either has no CRS, their coordinates are the same."""
        tile = Tile(
            InputFile.from_location(self.location),
            Affine(*self.grid.affine),
            self.grid.full_window.shape,
            grid.crs and (self.grid.crs or grid.crs),
            BANDS,
            self,
            data_windows=tuple(map(self.labels.get_chunk_window, self.labels.chunk_indices)),
        )
        return Mosaic(grid, (tile,), bands)


@dataclass(frozen=True)
class SurveyPair:
    """Two surveys, which are compared on the grid of the coarser one."""

    before: Survey
    after: Survey

    @property
    def reference(self) -> Survey:
        """The survey with the larger cells, or `before` if they are the same size."""
        return max(self.before, self.after, key=lambda survey: round(survey.grid.cell_m2, 4))

    def to_mosaics(self, shift: Shift, bands: tuple[str, ...]) -> tuple[Mosaic, Mosaic]:
        """Return `before` and `after` on the reference grid, without the horizontal `shift`."""
        grid, is_before_fixed = self.reference.grid, self.reference is self.before
        scale = (1 if is_before_fixed else -1) / grid.unit_m
        shifted = replace(
            grid, west=grid.west + scale * shift.east_m, north=grid.north + scale * shift.north_m
        )
        before_grid, after_grid = (grid, shifted) if is_before_fixed else (shifted, grid)
        return self.before.to_mosaic(before_grid, bands), self.after.to_mosaic(after_grid, bands)

    def list_common_chunks(self, shift: Shift) -> list[ChunkIndex]:
        """Return the chunks of the reference's labels in which both surveys may have data."""
        rows, columns = self.reference.labels.chunks
        before_blocks, after_blocks = (
            mosaic.split_into_blocks(rows, columns).keys()
            for mosaic in self.to_mosaics(shift, BANDS)
        )
        if common_blocks := before_blocks & after_blocks:
            return sorted(common_blocks)
        raise self.build_no_overlap_error()

    def build_no_overlap_error(self) -> UserError:
        """Return the error for surveys that have no cell in common."""
        before, after = (
            f"{survey.location} (CRS {format_crs_name(survey.grid.crs)}, extent "
            f"{','.join(f'{edge:.10g}' for edge in survey.grid.bounds)})"
            for survey in (self.before, self.after)
        )
        return UserError(f"{before} and {after} have no mapped cell in common.")
