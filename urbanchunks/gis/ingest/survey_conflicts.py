"""The check of overlapping files whose dates do not show that one supersedes the other.

They may be flight strips, or each hold some classes or returns of one survey. They are not if only
one has a building, or if one has heights above the ground.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.errors import UserError
from urbanchunks.gis.ingest.overlap_comparison import MIN_COMPARED_CELLS
from urbanchunks.gis.ingest.overlaps import TileOverlap
from urbanchunks.messages import Option

_MAX_OVERLAP_COUNT, _SAMPLE_WINDOW_COUNT = 4, 16  # the widest overlaps are sampled
# A building is this high and, unlike a vehicle, fills this fraction of a square of this side.
_MIN_BUILDING_HEIGHT_M, _MIN_BUILDING_FRACTION, _MIN_BUILDING_SIDE_M = 2.5, 0.8, 5.0
_MIN_RADIUS_CELLS = 2  # of that square
# A cell is smooth if its second differences are below this. A roof has this many smooth cells in
# the square, and this many for each rough one. A crown does not.
_MAX_ROOF_BEND_M, _MIN_SMOOTH_CELLS, _MIN_SMOOTH_RATIO = 1.0, 10, 3
_MIN_CHANGED_AREA_M2, _MIN_CHANGED_FRACTION = 10.0, 0.001  # of the centres of such squares
# This fraction of a normalised file's cells is within the tolerance of 0.
_MIN_ZERO_FRACTION, _ZERO_TOLERANCE_M = 0.2, 0.1
_MIN_RELIEF_M = 0.3  # on flatter terrain, normalising is a constant offset, which is corrected


def check_survey_conflicts(
    overlaps: Sequence[TileOverlap], bands: tuple[str, str], stage_runner: StageRunner
) -> None:
    """Raise UserError if the two files of one of `overlaps` cannot be from one survey.

    `bands` hold each cell's lowest and highest height.
    """
    widest = sorted(overlaps, key=lambda overlap: -overlap.area_m2)[:_MAX_OVERLAP_COUNT]
    task = partial(_describe_conflict, bands)
    for conflict in stage_runner.run_stage("compare-surveys", task, widest, f"-{bands[0]}"):
        if conflict:
            raise UserError(
                t"{conflict} To use the files as they are, pass {Option('overlaps', 'accept')}."
            )


def _describe_conflict(bands: tuple[str, str], overlap: TileOverlap) -> str:
    """Return why the files are not one survey and the remedy, or "" if they may be."""
    sample = overlap.iter_sample_windows(0, bands)
    windows = [w.reshape(2, 2, *w.shape[1:]) for w in islice(sample, _SAMPLE_WINDOW_COUNT)]
    if sum(np.isfinite(window[0, 0]).sum() for window in windows) < MIN_COMPARED_CELLS:
        return ""
    lowest = np.hstack([window[:, 0, np.isfinite(window[0, 0])] for window in windows])
    cell_m = overlap.cell_sizes_m[0]
    min_count = max(_MIN_CHANGED_AREA_M2 / cell_m**2, _MIN_CHANGED_FRACTION * lowest.shape[1])
    for index in range(2):
        file, other_file = overlap.tiles[index].file, overlap.tiles[1 - index].file
        if _is_normalised(lowest[index], lowest[1 - index]):
            return (
                f"The open ground of {file} is at 0, unlike that of {other_file}, so it probably "
                "holds heights above the ground already. Ingest only one of them."
            )
        if sum(_count_building_cells(w[index], w[1 - index], cell_m) for w in windows) >= min_count:
            return (
                f"{file} has a building that {other_file} lacks, so they are different surveys, "
                "but their dates do not show which is newer. Put each survey's date, as YYYY or "
                "YYYYMMDD, in its file names."
            )
    return ""


def _is_normalised(heights: np.ndarray, other_heights: np.ndarray) -> bool:
    """Return whether `heights` are at 0 where `other_heights` have relief."""
    is_zero = np.abs(heights) < _ZERO_TOLERANCE_M
    if is_zero.mean() < _MIN_ZERO_FRACTION:
        return False
    lower, upper = np.quantile(other_heights[is_zero], [0.1, 0.9])
    is_other_zero = np.abs(other_heights[is_zero]) < _ZERO_TOLERANCE_M
    return bool(upper - lower > _MIN_RELIEF_M and is_other_zero.mean() < 0.5)


def _count_building_cells(heights: np.ndarray, other_heights: np.ndarray, cell_m: float) -> int:
    """Count the cells inside a roof that is above all of the other file's heights.

    Both arrays are (lowest and highest, row, column).
    """
    is_raised = heights[0] - other_heights[1] > _MIN_BUILDING_HEIGHT_M
    if not is_raised.any():
        return 0
    bends = [np.diff(heights[1], 2, axis, prepend=np.nan, append=np.nan) for axis in range(2)]
    bend_ratios = np.fmax(*np.abs(bends)) / (_MAX_ROOF_BEND_M * max(cell_m, 1))
    radius = max(math.ceil(_MIN_BUILDING_SIDE_M / cell_m) // 2, _MIN_RADIUS_CELLS)
    raised_counts, valid_counts, smooth_counts, rough_counts = (
        _count_in_windows(mask, radius)
        for mask in (is_raised, np.isfinite(heights[0]), bend_ratios <= 1, bend_ratios > 1)
    )
    is_building = raised_counts >= _MIN_BUILDING_FRACTION * valid_counts
    is_building &= smooth_counts >= np.maximum(_MIN_SMOOTH_RATIO * rough_counts, _MIN_SMOOTH_CELLS)
    return int(np.count_nonzero(is_building))


def _count_in_windows(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return the count of `mask` in each whole square of `radius`, from its summed-area table."""
    table, side = np.pad(mask, (1, 0)).cumsum(0).cumsum(1), 2 * radius + 1
    rows = table[side:] - table[:-side]
    return np.asarray(rows[:, side:] - rows[:, :-side])
