"""Rejects a raster that seems to mark missing cells with a value that it does not declare."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.storage.grid import Window
from urbanchunks.engine.storage.zarr_inputs import build_nodata_option
from urbanchunks.errors import UserError
from urbanchunks.gis.readers.nodata import MAX_TYPICAL_CLASS_COUNT, BandEncoding
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.nodata import (
    MIN_DISTINCT_COUNT,
    is_nodata_code,
    iter_isolated_codes,
    to_shortest_number,
)

_MIN_CELL_COUNT = 10
_MIN_CODE_FRACTION = 0.01  # of cells; rarer extremes are pits or saturated pixels
_MIN_BORDER_FRACTION = 0.25  # of one side of the raster
_TAIL_QUANTILE, _MIN_TAIL_RATIO = 0.01, 0.04  # an image has few cells this close to black or white
_FADE_WIDTH_CELLS, _MAX_FADE_RATIO = 4, 0.6  # of the first cell's distance to that of all four
_MIN_EDGE_CONTRAST = 0.1  # of the largest distance; uniform water has a weaker edge
_MIN_BORDER_GAP = 30  # from every other height; a nearer value may be level ground
_MIN_ZERO_EXCESS_RATIO = 8  # of the count of zeros to that of the nearest other height
_MIN_ZERO_GAP, _MIN_CLIFF_HEIGHT = 1, 3  # in the file's unit of height
_MAX_ROUNDING_ERROR = 1e-9  # of a computed height that should be 0
_MIN_TERRAIN_FRACTION = 0.25  # of cells, in one region; a building or a wood is smaller


class UndeclaredNodataError(UserError):
    """A raster seems to have a nodata value that it does not declare."""


@dataclass(frozen=True)
class NodataCheck:
    """Checks each window of one raster as it is decoded."""

    file: InputFile
    shape: tuple[int, int]
    encoding: BandEncoding
    read_options: SurfaceReadOptions
    is_image: bool = False  # whether it has several bands that are not the steps of a series

    def check_window(self, bands: np.ndarray, window: Window, *, is_float: bool) -> None:
        """Raise `UserError` if `bands` seem to contain nodata, unless the user gave a value.

        `bands` is (band, row, column), masked but not unpacked. `is_float` describes the file.
        """
        if self.read_options.nodata is None:
            for value, description in self._iter_suspected_values(bands, window, is_float):
                raise self._build_error(to_shortest_number(value), description)

    def _iter_suspected_values(
        self, bands: np.ndarray, window: Window, is_float: bool
    ) -> Iterator[tuple[np.floating, str]]:
        for value, side_fraction in self._find_side_values(bands, window).items():
            if self._is_border(bands, value, side_fraction):
                yield value, "a border of cells that are {}" + " in every band" * (len(bands) > 1)
        if not self.read_options.is_elevation:
            if self.is_image and _has_black_holes(bands):
                yield np.float32(0), "many cells that are {} in every band"
        elif len(bands) == 1 and self._has_zero_voids(bands[0], is_float):
            yield np.float32(0), "many cells that are exactly {}"
        min_count = max(_MIN_CELL_COUNT, int(_MIN_CODE_FRACTION * bands[0].size))
        for _, value in iter_isolated_codes(bands.reshape(len(bands), -1), min_count):
            if not (self.is_image and value == np.iinfo(np.uint8).max):
                yield value, "cells of {}, far from its other values"

    def _find_side_values(self, bands: np.ndarray, window: Window) -> dict[np.floating, float]:
        """Return the values that fill part of an outer side in every band, and that fraction."""
        sides = (
            (window.row == 0, bands[:, 0]),
            (window.column == 0, bands[:, :, 0]),
            (window.row + window.rows == self.shape[0], bands[:, -1]),
            (window.column + window.columns == self.shape[1], bands[:, :, -1]),
        )
        fractions: dict[np.floating, float] = {}
        for side in (side for is_outer, side in sides if is_outer):
            values, counts = np.unique(side[0, (side == side[0]).all(axis=0)], return_counts=True)
            is_long = counts >= max(_MIN_CELL_COUNT, _MIN_BORDER_FRACTION * side.shape[1])
            for value, count in zip(values[is_long], counts[is_long], strict=True):
                fractions[value] = max(fractions.get(value, 0), count / side.shape[1])
        return fractions

    def _is_border(self, bands: np.ndarray, value: np.floating, side_fraction: float) -> bool:
        """Return whether the cells of `value`, which fill `side_fraction` of a side, are nodata."""
        distances = np.abs(bands - value).max(axis=0)
        if self.read_options.is_elevation:
            others = distances[distances > 0] * abs(self.encoding.decoder.scale)
            is_far = others.min(initial=np.inf) > _MIN_BORDER_GAP
            return bool(is_far and len(np.unique(others)) > MAX_TYPICAL_CLASS_COUNT)
        if not self._is_imagery(distances):
            return False
        if value == 0 and side_fraction == 1:
            return True  # resampling or JPEG compression blurs the inner edge of a black frame
        is_conventional = value in (0, np.nanmin(bands), np.nanmax(bands)) or is_nodata_code(value)
        return _ends_abruptly(distances, 0 if is_conventional else _MIN_EDGE_CONTRAST)

    def _is_imagery(self, distances: np.ndarray) -> bool:
        """Return whether the cells at a distance above 0 are neither classes nor amounts."""
        others = distances[distances > 0]
        distinct_count = len(np.unique(others))
        if self.is_image or distinct_count <= MAX_TYPICAL_CLASS_COUNT:
            return self.is_image and distinct_count >= MIN_DISTINCT_COUNT
        return _has_gap(others)

    def _has_zero_voids(self, heights: np.ndarray, is_float: bool) -> bool:
        """Return whether zeros are a cliff below the terrain or, with no tag, far too frequent."""
        zero_count = np.count_nonzero(heights == 0)
        if zero_count < _MIN_CELL_COUNT:
            return False
        is_other = np.abs(heights) > _MAX_ROUNDING_ERROR
        others = heights[is_other]
        nearest = others[np.abs(others).argmin()] if others.size else np.inf
        gap = abs(nearest * self.encoding.decoder.scale)
        if is_float and self.encoding.nodata_tag is None:
            nearest_count = np.count_nonzero(others == nearest)
            return bool(gap > _MIN_ZERO_GAP or zero_count > _MIN_ZERO_EXCESS_RATIO * nearest_count)
        if gap <= _MIN_CLIFF_HEIGHT or not others.size:
            return False
        from scipy.ndimage import label

        regions, region_count = label(is_other)
        if region_count == 1 and np.count_nonzero(regions[1:-1, 1:-1]) < others.size:
            return True  # a tile at the edge of a survey, which covers little of it
        return bool(np.bincount(regions[is_other]).max() >= _MIN_TERRAIN_FRACTION * heights.size)

    def _build_error(self, value: float, description: str) -> UserError:
        # "none" would also turn the cells that have the tag's value into data.
        tag = self.encoding.nodata_tag
        has_tag = tag is not None and np.isfinite(tag)
        as_missing, as_valid = (
            build_nodata_option(setting, self.read_options.layer_name)
            for setting in (value, to_shortest_number(np.float64(tag)) if has_tag else "none")
        )
        return UndeclaredNodataError(
            t"{self.file} has {description.format(value)}, but does not declare that as nodata. "
            t"Use {as_missing} if they are missing, or {as_valid} if they are real values."
        )


def _has_black_holes(bands: np.ndarray) -> bool:
    """Return whether an image has an area of 0 in every band that no dark cells lead up to."""
    min_count = max(_MIN_CELL_COUNT, _MIN_CODE_FRACTION * bands[0].size)
    if np.count_nonzero(bands[0] == 0) < min_count:
        return False
    distances = np.abs(bands).max(axis=0)
    others = distances[distances > 0]
    return bool(
        np.count_nonzero(distances == 0) >= min_count
        and len(np.unique(others)) > MAX_TYPICAL_CLASS_COUNT
        and _has_gap(others)
        and _ends_abruptly(distances)
    )


def _has_gap(distances: np.ndarray) -> bool:
    """Return whether few of the positive `distances` are near 0."""
    near, far = np.quantile(distances, (_TAIL_QUANTILE, 1 - _TAIL_QUANTILE))
    return bool(near > _MIN_TAIL_RATIO * far)


def _ends_abruptly(distances: np.ndarray, min_contrast: float = 0) -> bool:
    """Return whether the area at distance 0 has a sharp edge. Shadows and saturation fade."""
    from scipy.ndimage import binary_dilation

    adjacent, nearby = (
        distances[binary_dilation(distances == 0, iterations=width) & (distances > 0)]
        for width in (1, _FADE_WIDTH_CELLS)
    )
    if not adjacent.size:
        return False
    min_distance = max(_MAX_FADE_RATIO * np.median(nearby), min_contrast * np.nanmax(distances))
    return bool(np.median(adjacent) > min_distance)
