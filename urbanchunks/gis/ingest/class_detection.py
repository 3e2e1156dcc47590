"""Detection of categorical rasters, and listing of their class codes."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from urbanchunks.engine.limits import CHUNK_SIDE
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.readers.nodata import MAX_TYPICAL_CLASS_COUNT
from urbanchunks.gis.readers.tile import Tile

MAX_LAYER_CLASSES = 256
_MAX_CERTAIN_CLASSES = 12  # this few distinct integers are class codes in any layout
# The fraction of neighbours that are equal, in a map of many classes.
_MIN_EQUAL_NEIGHBOUR_FRACTION = 0.5
_MAX_UNIT_STEP_FRACTION = 0.8  # the fraction of changes that are by 1, in rounded continuous data
_SAMPLE_WINDOW_COUNT = 4  # windows with data
_SAMPLE_SIDE_CELLS = 256
_MAX_SAMPLE_ATTEMPTS = 64  # windows read, with or without data


def _split_into_windows(tile: Tile, side_cells: int) -> list[Window]:
    return [
        window
        for part in tile.data_windows or (tile.full_window,)
        for window in part.iter_subwindows(side_cells, side_cells)
    ]


def is_categorical_raster(tiles: Sequence[Tile]) -> bool:
    """Return whether `tiles` hold few distinct integers, or more in unordered patches."""
    if any(len(tile.band_names) > 1 or tile.is_preprocessed for tile in tiles):
        return False
    tile_windows = [
        (tile, window)
        for tile in tiles[:_MAX_SAMPLE_ATTEMPTS]
        for window in _split_into_windows(tile, _SAMPLE_SIDE_CELLS)
    ]
    order = np.random.default_rng(0).permutation(len(tile_windows))
    window_values = (
        tile_windows[index][0].read_window(tile_windows[index][1])[0]
        for index in order[:_MAX_SAMPLE_ATTEMPTS]
    )
    samples = list(
        islice(
            (values for values in window_values if np.isfinite(values).any()), _SAMPLE_WINDOW_COUNT
        )
    )
    codes = np.unique(np.concatenate([[], *(values[np.isfinite(values)] for values in samples)]))
    if not 0 < len(codes) <= MAX_TYPICAL_CLASS_COUNT or (codes % 1).any():
        return False
    if len(codes) <= _MAX_CERTAIN_CLASSES:
        return True
    ranks = (np.where(np.isnan(v), np.nan, np.searchsorted(codes, v)) for v in samples)
    steps = np.abs(np.concatenate([np.diff(rank).ravel() for rank in ranks]))
    equal, changes = np.count_nonzero(steps == 0), steps[steps > 0]
    return bool(
        equal >= _MIN_EQUAL_NEIGHBOUR_FRACTION * (equal + len(changes))
        and np.sum(changes == 1) < _MAX_UNIT_STEP_FRACTION * len(changes)
    )


def list_class_codes(
    tiles: Sequence[Tile], stage_runner: StageRunner, stage_suffix: str
) -> list[float]:
    """Return the sorted distinct values, possibly truncated above `MAX_LAYER_CLASSES`."""
    jobs = [
        (tile, window) for tile in tiles for window in _split_into_windows(tile, 2 * CHUNK_SIDE)
    ]
    return sorted(
        {
            code
            for codes in stage_runner.run_stage(
                "list-classes", _read_unique_values, jobs, stage_suffix
            )
            for code in codes
        }
    )


def _read_unique_values(job: tuple[Tile, Window]) -> list[float]:
    codes = np.unique(job[0].read_window(job[1]))
    return list(codes[np.isfinite(codes)][: MAX_LAYER_CLASSES + 1].tolist())
