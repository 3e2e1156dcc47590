"""Rasters with so many pits that none is isolated, and the outlier test would keep them all.

A pit cannot be told from a gap in a canopy by its depth alone. So a sample of each tile counts the
cells that are certainly pits, and a tile with many of them loses every cell that could be one.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.ingest.offsets import MAX_CANOPY_HEIGHT_M
from urbanchunks.gis.ingest.outliers import MIN_SEPARATION_M
from urbanchunks.gis.ingest.overlaps import TileOverlap
from urbanchunks.gis.ingest.sources import SpatialFilter
from urbanchunks.gis.readers.nodata_check import UndeclaredNodataError
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

_SAMPLE_FRACTION, _SAMPLE_SIZE_RANGE_CELLS = 0.01, (10_000, 250_000)
_MIN_PIT_FRACTION, _MIN_PIT_COUNT = 0.0015, 6  # of the sampled cells
_PLANE_TOLERANCE_M = 0.2
_MIN_HIGHER_FRACTION = 0.65  # of a pit's neighbours; the corner of a courtyard has 5 of 8
# Opposite neighbours have opposite indices, and the cell itself is omitted.
_NEIGHBOUR_OFFSETS = [offset for offset in np.ndindex(3, 3) if offset != (1, 1)]


def drop_dense_pits(
    tiles: Sequence[Tile], spatial_filter: SpatialFilter, stage_runner: StageRunner
) -> list[Tile]:
    """Return `tiles`, of which those with many pits read all such cells as missing."""
    task = partial(_find_pit_depth_m, spatial_filter)
    depths_m = stage_runner.run_stage("count-pits", task, tiles)
    if pitted := [tile for tile, depth_m in zip(tiles, depths_m, strict=True) if depth_m]:
        log_note(
            t"{len(pitted):,} file(s), such as {pitted[0].file}, have many pits, so their cells "
            t"that are far below most neighbours are dropped. To keep them, use "
            t"{Option('outliers', 'keep')}."
        )
    return [
        replace(tile, reader=_PitMaskingReader(tile, depth_m), z_unit_m=None) if depth_m else tile
        for tile, depth_m in zip(tiles, depths_m, strict=True)
    ]


def _find_pit_depth_m(spatial_filter: SpatialFilter, tile: Tile) -> float | None:
    """Return the minimum depth of a pit in `tile` if it has many, or else None."""
    if tile.is_preprocessed:
        return None
    boxes = spatial_filter.clip_footprints(tile)
    overlap = TileOverlap((0, 0), (tile, tile), tuple(boxes), spatial_filter.crs)
    depth_m = max(MIN_SEPARATION_M, overlap.cell_sizes_m[0])
    sample_size = np.clip(_SAMPLE_FRACTION * math.prod(tile.shape), *_SAMPLE_SIZE_RANGE_CELLS)
    pit_count = cell_count = 0
    with suppress(UndeclaredNodataError):  # the full read decides that, from larger windows
        for heights, _ in overlap.iter_sample_windows(0):
            pit_count += _count_certain_pits(heights, depth_m)
            cell_count += int(np.count_nonzero(np.isfinite(heights)))
            if cell_count >= sample_size:
                break
    return depth_m if pit_count >= max(_MIN_PIT_COUNT, _MIN_PIT_FRACTION * cell_count) else None


def _stack_neighbours(heights: np.ndarray) -> np.ndarray:
    """Return (neighbour, row, column) for the cells inside a margin of one."""
    rows, columns = np.maximum(np.subtract(heights.shape, 2), 0)
    return np.stack([heights[i : i + rows, j : j + columns] for i, j in _NEIGHBOUR_OFFSETS])


def _count_certain_pits(heights: np.ndarray, depth_m: float) -> int:
    """Count the cells below all neighbours, if those form a plane or are higher than any tree."""
    neighbours = _stack_neighbours(heights)
    depths_m = neighbours.min(axis=0) - heights[1:-1, 1:-1]
    is_low = depths_m > depth_m
    rims = neighbours[:, is_low]
    is_planar = np.ptp((rims + rims[::-1]) / 2, axis=0) < _PLANE_TOLERANCE_M
    return int(np.count_nonzero(is_planar | (depths_m[is_low] > MAX_CANOPY_HEIGHT_M)))


@dataclass(frozen=True)
class _PitMaskingReader:
    """Reads `tile`, with NaN in the cells that are `depth_m` below most of their neighbours."""

    tile: Tile
    depth_m: float

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column)."""
        padded = window.pad(1, 1)
        inside = padded.intersect(self.tile.full_window) or window
        heights = np.full(padded.shape, np.nan, np.float32)
        heights[inside.to_slices(padded)] = self.tile.read_window(inside)[0]
        neighbours, inner = _stack_neighbours(heights), heights[None, 1:-1, 1:-1]
        higher_counts = (neighbours > inner + self.depth_m).sum(axis=0)
        is_pit = higher_counts > _MIN_HIGHER_FRACTION * np.isfinite(neighbours).sum(axis=0)
        return np.where(is_pit, np.float32(np.nan), inner)
