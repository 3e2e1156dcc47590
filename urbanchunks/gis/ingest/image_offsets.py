"""The overlap check for images: rejects tiles whose bands are offset from each other."""

import logging
from functools import partial

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.errors import UserError
from urbanchunks.gis.ingest.mosaic import RasterLayer
from urbanchunks.gis.ingest.overlaps import TileOverlap, find_overlaps
from urbanchunks.gis.ingest.seams import (
    SeamSteps,
    find_offset_seams,
    has_common_detail,
    measure_seam_steps,
    read_seam_lines,
)
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

_SAMPLE_WINDOW_COUNT = 4
_MAX_COMPARED_BANDS = 16
_MIN_COMPARED_CELLS = 30
# A band is offset if all but this fraction of its common cells differ in one direction, by more
# than this many standard deviations. Clouds and land use change affect only some of the cells.
_MAX_UNCHANGED_FRACTION, _MAX_OFFSET_STD = 0.1, 0.5


def check_image_offsets(
    layer: RasterLayer, crs: str | None, stage_runner: StageRunner, stage_suffix: str
) -> None:
    """Raise UserError if two tiles of `layer` are offset in one of its bands."""
    bands = layer.bands[:_MAX_COMPARED_BANDS]
    overlaps = [o for o in find_overlaps(layer.tiles, crs) if not o.is_second_hidden]
    task = partial(_find_offset_band, bands)
    results = stage_runner.run_stage("measure-offsets", task, overlaps, stage_suffix)
    for overlap, result in zip(overlaps, results, strict=True):
        if result:
            raise _make_offset_error(overlap, *result)
    if not layer.is_categorical:
        measure = partial(_measure_band_steps, bands)
        for seam, steps in find_offset_seams(layer.tiles, crs, measure, stage_runner, stage_suffix):
            index = int(np.argmax(np.abs(steps)))
            error = _make_offset_error(seam, bands[index], steps[index])
            if has_common_detail(read_seam_lines(seam, bands), 0):
                raise error
            log_note(error.message, logging.WARNING)
            break


def _make_offset_error(overlap: TileOverlap, band: str, offset: float) -> UserError:
    first, second = overlap.tiles
    return UserError(
        t"{first.file} is about {abs(offset):.4g} {'above' if offset > 0 else 'below'} "
        t"{second.file} in {band} where they meet, so each would form its own clusters. "
        t"They probably have different offsets, scales or processing levels. Convert them "
        t"to one scale. To use the files as they are, pass {Option('overlaps', 'accept')}."
    )


def _measure_band_steps(bands: tuple[str, ...], seam: TileOverlap) -> SeamSteps:
    lines = read_seam_lines(seam, bands)
    steps = measure_seam_steps(lines, 0.0)
    if steps and any(steps):
        return measure_seam_steps(lines, _measure_max_offsets(bands, seam))
    return steps


def _measure_max_offsets(bands: tuple[str, ...], overlap: TileOverlap) -> np.ndarray:
    """Return each band's tolerance, from the whole tiles, since their overlap may be uniform."""
    tiles = (TileOverlap.from_tile(tile, overlap.crs) for tile in overlap.tiles)
    spreads = [t.sample_common_cells(_SAMPLE_WINDOW_COUNT, bands)[0].std(axis=1) for t in tiles]
    return np.asarray(_MAX_OFFSET_STD * np.minimum(*spreads))


def _find_offset_band(bands: tuple[str, ...], overlap: TileOverlap) -> tuple[str, float] | None:
    """Return the first band that is offset and its median difference, or None."""
    first, second = overlap.sample_common_cells(_SAMPLE_WINDOW_COUNT, bands)
    if first.shape[-1] < _MIN_COMPARED_CELLS:
        return None
    quantiles = [_MAX_UNCHANGED_FRACTION, 0.5, 1 - _MAX_UNCHANGED_FRACTION]
    lower, median, upper = np.quantile(first - second, quantiles, axis=1)
    min_offsets = np.maximum(lower, -upper)
    if not (min_offsets > 0).any():
        return None
    indices = np.flatnonzero(min_offsets > _measure_max_offsets(bands, overlap))
    return (bands[indices[0]], float(median[indices[0]])) if len(indices) else None
