"""Estimation of the vertical offset between two sources from the differences of their heights.

Where both show the same open ground or roof, their difference is constant from cell to cell. The
offset is the peak of those differences that is nearest to 0.
"""

from typing import NamedTuple

import numpy as np

# Smaller offsets are corrected. A larger one could be the height of a flat roof.
MAX_CORRECTED_OFFSET_M = 2.0
_MIN_OFFSET_M = 0.15  # grass and sensor noise cause smaller ones
# A peak has at least half of the values within _PEAK_BASE_RADIUS_M of it within _PEAK_RADIUS_M.
_PEAK_RADIUS_M, _PEAK_BASE_RADIUS_M = 0.25, 1.0
_PEAK_CANDIDATE_SPACING_M = 0.05
_MEDIAN_SHIFT_ITERATIONS = 4
_MIN_PEAK_CELLS = 25
_MIN_CLEARING_FRACTION = 0.001  # of all cells; a forest's only peak may be one clearing
MIN_AGREEING_FRACTION = 0.1  # of two surveys' cells; vegetation and construction change the rest
_MAJORITY_FRACTION = 0.5
_NOISE_FRACTION = 0.01  # of the cells, which may have any value
_MAX_CELLS_UNDER_PEAK_RATIO = 0.05  # more, relative to the peak, make it a roof or a crop
_MAX_BELOW_GROUND_FRACTION = 0.2
MAX_CANOPY_HEIGHT_M = 45.0
# Heights agree to within this, and a fraction of the cell size for what resampling does on a slope.
_BASE_TOLERANCE_M, _TOLERANCE_PER_CELL_M = 0.5, 0.05


class Offset(NamedTuple):
    """The first source's heights minus the second's, where they should agree."""

    height_m: float
    is_constant: bool  # if False, no shift makes the sources agree


class HeightDifferences(NamedTuple):
    """A sample of the first source's heights minus the second's."""

    all_m: np.ndarray
    flat_m: np.ndarray  # those that `find_flat_cells` selects
    cell_m: float  # of the coarser source
    slope_error_m: float  # the typical change of height from a cell's centre to its corner

    @property
    def tolerance_m(self) -> float:
        """The maximum difference between two heights that agree."""
        return get_height_tolerance_m(self.cell_m) + self.slope_error_m

    @property
    def is_mostly_flat(self) -> bool:
        """Whether most cells are open ground or roofs, and not canopy."""
        return len(self.flat_m) >= _MAJORITY_FRACTION * len(self.all_m)

    def find_offset_m(self, values_m: np.ndarray, min_count: float) -> float | None:
        """Return the peak of `values_m` nearest to 0, or 0 if that is within the sampling error."""
        peak_m = find_peak_m(values_m, min_count)
        return 0.0 if peak_m and abs(peak_m) <= _MIN_OFFSET_M + self.slope_error_m else peak_m


def get_height_tolerance_m(cell_m: float) -> float:
    """Return the tolerance for open-ground height differences at cell size `cell_m`."""
    return _BASE_TOLERANCE_M + _TOLERANCE_PER_CELL_M * cell_m


def find_flat_cells(differences_m: np.ndarray, lag_cells: int) -> np.ndarray:
    """Return the mask of cells that match all their valid neighbours, of which there are two."""
    padded = np.pad(differences_m, lag_cells, constant_values=np.nan)
    before, inner, after = np.s_[: -2 * lag_cells, lag_cells:-lag_cells, 2 * lag_cells :]
    neighbours = [(before, inner), (after, inner), (inner, before), (inner, after)]
    steps_m = np.abs([padded[index] - differences_m for index in neighbours])
    return np.asarray(
        ((steps_m <= _PEAK_RADIUS_M).sum(0) >= 2) & ~(steps_m > _PEAK_RADIUS_M).any(0)
    )


def find_peak_m(values_m: np.ndarray, min_count: float) -> float | None:
    """Return the peak nearest to 0 that has `min_count` of `values_m`, or None if there is none."""
    ordered = np.sort(values_m).astype(float)
    centres = np.unique(np.rint(ordered / _PEAK_CANDIDATE_SPACING_M)) * _PEAK_CANDIDATE_SPACING_M
    peak_counts, base_counts = (
        np.searchsorted(ordered, centres + radius_m) - np.searchsorted(ordered, centres - radius_m)
        for radius_m in (_PEAK_RADIUS_M, _PEAK_BASE_RADIUS_M)
    )
    peaks = centres[peak_counts >= np.maximum(base_counts / 2, max(min_count, _MIN_PEAK_CELLS))]
    if not len(peaks):
        return None
    peak_m = peaks[np.argmin(np.abs(peaks))]
    for _ in range(_MEDIAN_SHIFT_ITERATIONS):
        start, stop = np.searchsorted(ordered, [peak_m - _PEAK_RADIUS_M, peak_m + _PEAK_RADIUS_M])
        peak_m = ordered[(start + stop) // 2]
    return float(peak_m)


def estimate_survey_offset(differences: HeightDifferences, is_complementary: bool) -> Offset:
    """Return the offset between two surveys of one surface.

    If `is_complementary`, they may hold different points of one survey, which only need to meet.
    """
    # Sparse points have few flat cells.
    has_flat_cells = len(differences.flat_m) >= MIN_AGREEING_FRACTION * len(differences.all_m)
    values_m = differences.flat_m if has_flat_cells else differences.all_m
    offset_m = differences.find_offset_m(values_m, MIN_AGREEING_FRACTION * len(values_m))
    if offset_m is not None:
        is_near = np.abs(values_m - offset_m) <= differences.tolerance_m
        if not offset_m or is_near.mean() >= _MAJORITY_FRACTION:
            return Offset(offset_m, True)
    min_fraction = _NOISE_FRACTION if is_complementary else MIN_AGREEING_FRACTION
    min_fraction = _MAJORITY_FRACTION if differences.is_mostly_flat else min_fraction
    if np.mean(np.abs(differences.all_m) <= differences.tolerance_m) >= min_fraction:
        return Offset(0.0, True)
    return Offset(float(np.median(differences.all_m)), False)


def estimate_ground_offset(differences: HeightDifferences, is_suspect: bool) -> Offset | None:
    """Return the offset of a surface from its ground, or None if a closed canopy hides it.

    If `is_suspect`, a canopy that never meets the ground is reported as an offset too.
    """
    all_m, tolerance_m = differences.all_m, differences.tolerance_m
    offset_m = differences.find_offset_m(differences.flat_m, _MIN_CLEARING_FRACTION * len(all_m))
    if offset_m and not _is_open_ground_peak(differences, offset_m):
        offset_m = None
    heights_m = all_m - (offset_m or 0)
    below_m = all_m[heights_m < -tolerance_m]
    agreeing_count = int(np.count_nonzero(np.abs(heights_m) <= tolerance_m))
    if len(below_m) > max(_MAX_BELOW_GROUND_FRACTION * len(all_m), agreeing_count):
        return Offset(float(np.median(below_m)), False)
    if offset_m is not None:
        return Offset(offset_m, True)
    lowest_m = float(np.quantile(all_m, _NOISE_FRACTION))
    is_canopy = not (differences.is_mostly_flat or is_suspect)
    if lowest_m > (MAX_CANOPY_HEIGHT_M if is_canopy else tolerance_m):
        return Offset(lowest_m, False)
    return None


def _is_open_ground_peak(differences: HeightDifferences, peak_m: float) -> bool:
    """Return whether the open ground is at `peak_m`, rather than at a height nearer to 0."""
    # Gaps in a canopy are not flat, and neither is the noise that would mask a small offset.
    heights_m = differences.flat_m if peak_m < MAX_CORRECTED_OFFSET_M else differences.all_m
    peak_count = np.count_nonzero(np.abs(heights_m - peak_m) <= _PEAK_RADIUS_M)
    near_zero_count = np.count_nonzero(np.abs(heights_m) < abs(peak_m) / 2)
    max_ratio = _MAX_CELLS_UNDER_PEAK_RATIO if peak_m > 0 else 1  # low objects are above the peak
    return bool(near_zero_count < max_ratio * peak_count)
