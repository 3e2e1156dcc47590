"""The overlap check for heights: measures offsets, corrects small ones, and rejects the rest."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.grid import Window
from urbanchunks.errors import UserError
from urbanchunks.gis.ingest import offsets
from urbanchunks.gis.ingest.offset_causes import describe_offset_cause
from urbanchunks.gis.ingest.offsets import HeightDifferences, Offset
from urbanchunks.gis.ingest.overlap_comparison import MIN_COMPARED_CELLS, compare_overlap
from urbanchunks.gis.ingest.overlaps import TileOverlap
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

_HEIGHT_BANDS = ("elevation", "lowest", "known_ground")
_SAMPLE_WINDOW_COUNTS = (4, 64)  # the larger sample is read unless the smaller has no offset
_FLATNESS_LAG_M = 1.0
_MAX_TERRAIN_SLOPE = 0.7  # a steeper median is the texture of objects
_MAX_GROUND_RESIDUAL_M = 0.3  # a larger offset would turn open ground into low objects
# A small overlap may lie wholly on a roof or a tidal area, so a few of them may disagree.
_MAX_SMALL_OVERLAP_M2, _MAX_DISAGREEING_AREA_FRACTION = 100_000.0, 0.1


@dataclass(frozen=True)
class HeightOverlap:
    """Two tiles whose first bands should agree, and the products that they belong to.

    The tiles of one product have one vertical datum, so they get the same correction.
    """

    overlap: TileOverlap
    products: tuple[str, str]
    has_ground: bool = False  # whether the second tile is the ground under the first
    is_equal: bool = False  # whether the heights are known to be equal, so that none are read
    is_complementary: bool = False  # whether they may hold different points of one survey

    @property
    def is_small(self) -> bool:
        """Whether a disagreement here says little about the two products."""
        is_partial = self.has_ground or self.overlap.is_margin
        return is_partial and self.overlap.area_m2 <= _MAX_SMALL_OVERLAP_M2


class _Measurement(NamedTuple):
    """An `Offset`, the residual that is tolerated after correction, and its likely cause."""

    offset_m: float
    is_constant: bool
    max_residual_m: float
    cause: str


_MeasuredOverlap = tuple[HeightOverlap, _Measurement]


def compute_height_shifts(
    overlaps: Sequence[HeightOverlap], stage_runner: StageRunner, stage_suffix: str = ""
) -> dict[str, float]:
    """Return the metres to add to each product, or raise UserError if no small shift suffices.

    A tile index is its rank, and the product of the first tile keeps its heights.
    """
    results = stage_runner.run_stage("measure-offsets", _measure_overlap, overlaps, stage_suffix)
    measured = [(o, _Measurement(*r)) for o, r in zip(overlaps, results, strict=True) if r]
    shifts_m = _compute_product_shifts(measured)
    disagreeing = [(o, m) for o, m in measured if not _is_aligned(o, m, shifts_m)]
    area_m2 = sum(o.overlap.area_m2 for o, _ in disagreeing)
    if area_m2 > _MAX_DISAGREEING_AREA_FRACTION * sum(o.overlap.area_m2 for o in overlaps) or any(
        not o.is_small for o, _ in disagreeing
    ):
        products = {o.products for o, _ in disagreeing}
        candidates = [(o, m) for o, m in measured if o.products in products]
        raise _make_offset_error(*max(candidates, key=lambda pair: abs(pair[1].offset_m)))
    return shifts_m


def shift_heights(tile: Tile, shift_m: float) -> Tile:
    """Return `tile` with `shift_m` added to its heights."""
    if not shift_m:
        return tile
    return replace(tile, reader=_ShiftedReader(tile, shift_m), z_unit_m=None)


@dataclass(frozen=True)
class _ShiftedReader:
    """Reads `tile`, and adds `shift_m` to its height bands."""

    tile: Tile
    shift_m: float

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column)."""
        shifts_m = np.isin(self.tile.band_names, _HEIGHT_BANDS) * np.float32(self.shift_m)
        return np.asarray(self.tile.read_window(window) + shifts_m[:, None, None])


def _measure_overlap(height_overlap: HeightOverlap) -> _Measurement | None:
    """Return the offset of the first tile from the second, or None if it is inconclusive."""
    overlap, has_ground = height_overlap.overlap, height_overlap.has_ground
    if height_overlap.is_equal:
        return _Measurement(0.0, True, offsets.get_height_tolerance_m(0), "")
    # Averaging a surface onto its DTM's cells would hide the gaps in a canopy.
    cell_m = (min if has_ground else max)(overlap.cell_sizes_m)
    window_iterator = overlap.iter_sample_windows(overlap.cell_sizes_m.index(cell_m))
    windows: list[np.ndarray] = []
    for count in _SAMPLE_WINDOW_COUNTS:
        windows += islice(window_iterator, count - len(windows))
        if not windows:
            return None
        differences = _compute_differences(windows, cell_m, max(overlap.cell_sizes_m))
        offset = _estimate_offset(height_overlap, differences, cell_m)
        if offset == (0, True) or len(windows) < count:
            break
    if offset is None:
        return None
    max_residual_m = _MAX_GROUND_RESIDUAL_M + differences.slope_error_m
    cause = "" if offset == (0, True) else describe_offset_cause(overlap, windows, offset)
    return _Measurement(*offset, max_residual_m if has_ground else differences.tolerance_m, cause)


def _compute_differences(
    windows: list[np.ndarray], cell_m: float, coarser_cell_m: float
) -> HeightDifferences:
    """Return the differences of (tile, row, column) `windows`, whose cells are `cell_m` wide."""
    lag_cells = math.ceil(_FLATNESS_LAG_M / cell_m)
    all_m, flat_m, steps_m = [], [], []
    for first, second in windows:
        differences_m = first - second
        all_m.append(differences_m[np.isfinite(differences_m)])
        flat_m.append(differences_m[is_flat := offsets.find_flat_cells(differences_m, lag_cells)])
        inner = second[:-lag_cells, :-lag_cells]
        step_m = abs(second[lag_cells:, :-lag_cells] - inner)
        step_m += abs(second[:-lag_cells, lag_cells:] - inner)
        steps_m.append(step_m[is_flat[:-lag_cells, :-lag_cells] & np.isfinite(step_m)])
    flat_steps_m = np.concatenate(steps_m)
    slope = float(np.median(flat_steps_m)) / (lag_cells * cell_m) if len(flat_steps_m) else 0.0
    error_m = min(slope, _MAX_TERRAIN_SLOPE) * coarser_cell_m / 2
    return HeightDifferences(np.concatenate(all_m), np.concatenate(flat_m), coarser_cell_m, error_m)


def _estimate_offset(
    height_overlap: HeightOverlap, differences: HeightDifferences, cell_m: float
) -> Offset | None:
    overlap, all_m = height_overlap.overlap, differences.all_m
    is_too_small = len(all_m) * (cell_m / min(overlap.cell_sizes_m)) ** 2 < MIN_COMPARED_CELLS
    if not height_overlap.has_ground:
        if is_too_small and not overlap.has_same_extent:
            return None
        return offsets.estimate_survey_offset(differences, height_overlap.is_complementary)
    if is_too_small:
        return None
    offset = offsets.estimate_ground_offset(differences, bool(overlap.conflicting_datums))
    heights_m = all_m - (offset.height_m if offset and offset.is_constant else 0)
    is_below, is_above = heights_m < -differences.tolerance_m, heights_m > differences.tolerance_m
    if is_below.sum() > is_above.sum() and compare_overlap(overlap)[:2] == ("over", 1):
        return Offset(float(np.median(all_m[is_below])), False)  # the files are swapped
    return offset


def _compute_product_shifts(measured: list[_MeasuredOverlap]) -> dict[str, float]:
    """Align each product with one that it overlaps, by their area-weighted median offset."""
    groups: dict[str, dict[str, list[_MeasuredOverlap]]] = defaultdict(lambda: defaultdict(list))
    for overlap, measurement in sorted(measured, key=lambda pair: pair[0].overlap.tile_indices):
        first, second = overlap.products
        if measurement.is_constant:
            groups[first][second].append((overlap, measurement))
            groups[second][first].append((overlap, measurement))
    shifts_m: dict[str, float] = defaultdict(float)
    for root in groups:
        queue = [] if root in shifts_m else [root]
        for product in queue:
            base_m = shifts_m[product]
            for other, group in groups[product].items():
                overlap, offset_m = _find_median_offset(group, product)
                if other not in shifts_m and abs(offset_m) < offsets.MAX_CORRECTED_OFFSET_M:
                    shifts_m[other] = base_m + offset_m
                    queue.append(other)
                    _log_shift(overlap, overlap.products.index(other), shifts_m[other])
    return shifts_m


def _find_median_offset(group: list[_MeasuredOverlap], product: str) -> tuple[HeightOverlap, float]:
    """Return the overlap with the median offset of `product` from the other, and that offset."""
    offsets_m = [round(m.offset_m, 2) * (1 if o.products[0] == product else -1) for o, m in group]
    areas_m2 = [overlap.overlap.area_m2 for overlap, _ in group]
    median_m = float(np.quantile(offsets_m, 0.5, weights=areas_m2, method="inverted_cdf"))
    return group[offsets_m.index(median_m)][0], median_m


def _is_aligned(
    overlap: HeightOverlap, measurement: _Measurement, shifts_m: dict[str, float]
) -> bool:
    first, second = overlap.products
    residual_m = measurement.offset_m + shifts_m[first] - shifts_m[second]
    return measurement.is_constant and abs(residual_m) <= measurement.max_residual_m


def _log_shift(height_overlap: HeightOverlap, shifted_index: int, shift_m: float) -> None:
    tiles = height_overlap.overlap.tiles
    if shift_m:
        log_note(
            t"{'Raised' if shift_m > 0 else 'Lowered'} {tiles[shifted_index].file} and any other "
            t"tiles of its survey by {abs(shift_m):.2f} m, to correct a constant vertical offset "
            t"from {tiles[1 - shifted_index].file}. To keep the heights, use "
            t"{Option('overlaps', 'accept')}."
        )


def _make_offset_error(height_overlap: HeightOverlap, measurement: _Measurement) -> UserError:
    offset_m, cause = measurement.offset_m, measurement.cause
    first, second = height_overlap.overlap.tiles
    if height_overlap.has_ground:
        remedy = t"Give a matching {Option('dtm')}, or omit it, and the ground is estimated."
    else:
        remedy = t"Ingest one surface alone, and give its ground with {Option('dtm')}."
    return UserError(
        t"{first.file} is about {abs(offset_m):.1f} m {'above' if offset_m > 0 else 'below'} "
        t"{second.file} where they should agree. {cause} {remedy} Add values that are not heights "
        t"with {Option('layer', {'NAME': 'FILE'})} or {Option('features', 'bands')}. To use the "
        t"files as they are, pass {Option('overlaps', 'accept')}."
    )
