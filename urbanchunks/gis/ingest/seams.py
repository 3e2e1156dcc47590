"""The check of adjacent tiles, which have too few common cells to measure an offset.

An offset is a step along the whole seam. A real step, such as a quay, is on one side of a tile, so
a step counts only if no chain of continuous seams or overlaps joins its two tiles.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.grid import Bounds, Window
from urbanchunks.errors import UserError
from urbanchunks.gis.ingest.mosaic import Mosaic, get_cell_size
from urbanchunks.gis.ingest.offset_causes import describe_offset_cause
from urbanchunks.gis.ingest.offsets import MAX_CORRECTED_OFFSET_M, Offset
from urbanchunks.gis.ingest.overlaps import TileOverlap, find_overlaps
from urbanchunks.gis.ingest.survey import GridAlignment
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.gis.units import METRES_PER_Z_UNIT
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

_MIN_SEAM_CELLS, _MAX_SEAM_CELLS = 32, 256
# On each side of a seam. More are read, since the nodata check needs a window with some depth.
_COMPARED_LINE_COUNT, _READ_LINE_COUNT = 3, 32
# All but this fraction of the steps across a seam must exceed this multiple of those beside it.
_MAX_CONTINUOUS_FRACTION, _MIN_STEP_RATIO = 0.2, 2
# A tile is in feet if most heights above this have that ratio, within this relative tolerance.
_MIN_RATIO_HEIGHT_M, _FEET_RATIO_TOLERANCE = 1.0, 0.1
_FOOT_M, _MAX_FEET_ERROR_M = METRES_PER_Z_UNIT["ft"], 0.5
_MAX_DIAGNOSED_SEAMS = 16  # those with the largest steps
_DETAIL_LAG_CELLS, _MIN_DETAIL_CORRELATION = 8, 0.5
_MIN_DETAIL_M = 0.5  # less may be waves, or the curve of a slope

# The step in each band, which is 0 if the band is continuous. None if that is inconclusive.
SeamSteps = list[float] | None


def check_height_seams(
    tiles: Sequence[Tile], band: str, crs: str | None, stage_runner: StageRunner
) -> None:
    """Raise UserError if adjacent `tiles` have different units or datums in `band`.

    Any other step between them, such as a tide, is logged as a warning.
    """
    task, findings = partial(_measure_height_steps, band), []
    seams = find_offset_seams(tiles, crs, task, stage_runner, f"-{band}")
    for seam, (step_m,) in seams[:_MAX_DIAGNOSED_SEAMS]:
        (first, second), lines = seam.tiles, read_seam_lines(seam, (band,))
        heights = _get_edge_values(lines)
        finding = (
            f"{first.file} is about {abs(step_m):.1f} m {'above' if step_m > 0 else 'below'} "
            f"{second.file} along their common edge."
        )
        if _find_feet_step_m(heights) or has_common_detail(lines, _MIN_DETAIL_M):
            cause = describe_offset_cause(seam, [heights], Offset(step_m, True))
            raise UserError(
                t"{finding} {cause} Convert them to one height unit and datum, or ingest them "
                t"separately. If the step is real, pass {Option('overlaps', 'accept')}."
            )
        findings.append(finding)
    if findings:
        remedy = "Unless that is a tide or a real step, check their positions and vertical datums."
        log_note(f"{findings[0]} {remedy}", logging.WARNING)


def _measure_height_steps(band: str, seam: TileOverlap) -> SeamSteps:
    lines = read_seam_lines(seam, (band,))
    step_m = _find_feet_step_m(_get_edge_values(lines))
    return [step_m] if step_m else measure_seam_steps(lines, MAX_CORRECTED_OFFSET_M)


def _find_feet_step_m(heights: np.ndarray) -> float | None:
    """Return the median step if one tile of `heights` is in feet. Near sea level, it is small."""
    raised = heights[:, np.maximum(*heights) > _MIN_RATIO_HEIGHT_M]
    for lower, higher in (raised, raised[::-1]):
        errors = np.abs(lower - higher * _FOOT_M)
        match_count = np.count_nonzero(
            errors < np.minimum(_FEET_RATIO_TOLERANCE * lower, _MAX_FEET_ERROR_M)
        )
        if match_count >= max(_MIN_SEAM_CELLS, len(lower)) / 2:
            return float(np.median(raised[0] - raised[1]))
    return None


def has_common_detail(lines: np.ndarray, min_std: float) -> bool:
    """Return whether the same objects cross the seam, so that `lines` show one continuous scene.

    Their detail, which must exceed `min_std`, is independent of units, datums and smooth terrain.
    """
    edges = _get_edge_values(lines)
    details = edges[..., _DETAIL_LAG_CELLS:] - edges[..., :-_DETAIL_LAG_CELLS]
    details = details[..., np.isfinite(details).all(axis=(0, 1))]
    if details.shape[-1] < _MIN_SEAM_CELLS:
        return False
    details -= details.mean(axis=-1, keepdims=True)
    stds, covariances = details.std(axis=-1), details.prod(axis=0).mean(axis=-1)
    is_correlated = covariances > _MIN_DETAIL_CORRELATION * stds.prod(axis=0)
    return bool((is_correlated & (stds.min(axis=0) > min_std)).any())


def find_offset_seams(
    tiles: Sequence[Tile],
    crs: str | None,
    measure_steps: Callable[[TileOverlap], SeamSteps],
    stage_runner: StageRunner,
    stage_suffix: str,
) -> list[tuple[TileOverlap, list[float]]]:
    """Return the seams that have a step and separate two groups of `tiles`, largest step first."""
    groups, seams = _TileGroups(list(range(len(tiles)))), []
    for overlap in find_overlaps(tiles, crs, min_width_cells=-0.5):
        if overlap.is_margin:
            seams.append(overlap)
        else:
            groups.join_tiles(overlap)
    # A spanning tree suffices if all its seams are continuous.
    tree = _TileGroups(groups.parents.copy())
    seams = [seam for seam in seams if _get_seam_length_cells(seam) >= _MIN_SEAM_CELLS]
    is_in_tree, stepped = [tree.join_tiles(seam) for seam in seams], []
    for pass_index in range(2):
        jobs = [
            seam
            for seam, is_first in zip(seams, is_in_tree, strict=True)
            if is_first == (pass_index == 0) and groups.separates_tiles(seam)
        ]
        suffix = f"{stage_suffix}-{pass_index}"
        results = stage_runner.run_stage("measure-seams", measure_steps, jobs, suffix)
        for seam, steps in zip(jobs, results, strict=True):
            if steps and any(steps):
                stepped.append((seam, steps))
            elif steps:
                groups.join_tiles(seam)
    offset_seams = [(seam, steps) for seam, steps in stepped if groups.separates_tiles(seam)]
    return sorted(offset_seams, key=lambda pair: -max(map(abs, pair[1])))


class _TileGroups:
    """A disjoint-set forest of tile indices. Importing SciPy's takes longer than the check."""

    def __init__(self, parents: list[int]) -> None:
        self.parents = parents

    def _find_root(self, index: int) -> int:
        while (parent := self.parents[index]) != index:
            self.parents[index], index = self.parents[parent], parent
        return index

    def separates_tiles(self, overlap: TileOverlap) -> bool:
        """Return whether the tiles of `overlap` are in different groups."""
        return len(set(map(self._find_root, overlap.tile_indices))) == 2

    def join_tiles(self, overlap: TileOverlap) -> bool:
        """Merge the groups of the tiles of `overlap`, and return whether they were different."""
        first, second = map(self._find_root, overlap.tile_indices)
        self.parents[second] = first
        return first != second


def _get_seam_box(seam: TileOverlap) -> Bounds:
    return max(seam.bounding_boxes, key=lambda box: max(box[2] - box[0], box[3] - box[1]))


def _get_seam_length_cells(seam: TileOverlap) -> float:
    west, south, east, north = _get_seam_box(seam)
    cell_size = max(max(get_cell_size(tile, seam.crs)) for tile in seam.tiles)
    return max(east - west, north - south) / cell_size


def read_seam_lines(seam: TileOverlap, bands: tuple[str, ...]) -> np.ndarray:
    """Return (tile, line, band, cell): each tile's lines on its side of `seam`, nearest first."""
    west, south, east, north = _get_seam_box(seam)
    coarser = max(seam.tiles, key=lambda tile: get_cell_size(tile, seam.crs))
    grid = GridAlignment.from_tiles([coarser], seam.crs, None).get_covering_grid(seam.tiles)
    row = round((grid.north - (south + north) / 2) / grid.cell_y)
    column = round(((west + east) / 2 - grid.west) / grid.cell_x)
    is_vertical = north - south > east - west
    radii = (_MAX_SEAM_CELLS // 2, _READ_LINE_COUNT)[:: 1 if is_vertical else -1]
    window = Window(row, column, 0, 0).pad(*radii)
    values = np.stack([Mosaic(grid, (tile,), bands).read_window(window) for tile in seam.tiles])
    lines = np.moveaxis(values, 3 if is_vertical else 2, 1)
    offsets = np.arange(_COMPARED_LINE_COUNT)
    before, after = lines[:, _READ_LINE_COUNT - 1 - offsets], lines[:, _READ_LINE_COUNT + offsets]
    sides = np.stack([before[0], after[1]]), np.stack([after[0], before[1]])
    return max(sides, key=lambda side: np.count_nonzero(np.isfinite(side)))


def _get_edge_values(lines: np.ndarray) -> np.ndarray:
    """Return (tile, band, cell) of the nearest line, or of the next where a cloud has no point."""
    return np.where(np.isnan(lines[:, 0]), lines[:, 1], lines[:, 0])


def measure_seam_steps(lines: np.ndarray, min_steps: float | np.ndarray) -> SeamSteps:
    """Return each band's median step from the second tile of `lines` to the first.

    It must exceed `min_steps`, and the usual steps beside the seam, in nearly every cell.
    """
    edges = _get_edge_values(lines)
    steps, beside = edges[0] - edges[1], np.abs(np.hstack(edges - lines[:, -1]))
    steps, beside = (values[:, np.isfinite(values).all(axis=0)] for values in (steps, beside))
    if min(steps.shape[1], beside.shape[1]) < _MIN_SEAM_CELLS:
        return None
    medians = np.median(steps, axis=1)
    limits = np.maximum(min_steps, _MIN_STEP_RATIO * np.median(beside, axis=1))
    is_continuous = steps * np.sign(medians)[:, None] <= limits[:, None]
    has_step = is_continuous.mean(axis=1) <= _MAX_CONTINUOUS_FRACTION
    if not has_step.any() and (np.abs(medians) > limits).any():
        return None
    return list((medians * has_step).tolist())
