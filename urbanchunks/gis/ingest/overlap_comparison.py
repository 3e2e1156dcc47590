"""Classification of two overlapping elevation rasters by their values.

Two surveys of one surface agree on open ground, and both show buildings and trees. A surface and
its ground agree on open ground too, but elsewhere only one stands higher, and only that one is
rough.
"""

import math
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from urbanchunks.gis.ingest import offsets
from urbanchunks.gis.ingest.overlaps import TileOverlap
from urbanchunks.gis.readers.tile import Tile

MIN_COMPARED_CELLS = 500  # common cells of the finer tile; fewer are inconclusive
# Sampling stops at these counts. Cells of open ground are not informative.
_TARGET_SAMPLE_CELLS = 30_000
_TARGET_INFORMATIVE_CELLS = 1000
_ROUGHNESS_WINDOW_COUNT = 16
_MIN_RAISED_CELLS = 8  # cells, about a shed
_MIN_WIDTH_CELLS = 8  # the minimum overlap width for classifying a tile as ground
_EQUAL_TOLERANCE_M, _CLOSE_TOLERANCE_M = 0.01, 0.1
_MIN_RAISED_HEIGHT_M = 1.0  # exceeds the height tolerance
# A cell is rough if its second difference at this lag exceeds the threshold.
_ROUGHNESS_THRESHOLD_M = 1.0
_ROUGHNESS_LAG_M = 2.0
_MIN_ASYMMETRY_RATIO = 10  # the ratio of higher cells to lower cells
_MAX_GROUND_ROUGHNESS_RATIO = 0.5  # ground roughness divided by surface roughness
# On a DTM this coarse, walls are not resolved, so the raised fraction replaces roughness.
_MIN_COARSE_CELL_M = 5.0
_MIN_COARSE_RAISED_FRACTION = 0.1

# With `over`, the lower tile is the ground of the higher. With `index`, one is not heights at all.
OverlapRelation = Literal["equal", "similar", "different", "over", "index"]


class OverlapComparison(NamedTuple):
    """How two tiles are related."""

    relation: OverlapRelation
    higher_index: int | None  # 0 or 1, if only that tile stands above the other
    lower_roughness: float = 0.0  # with `over`, the share of the lower tile's cells that are rough


def _count_rough_cells(values: np.ndarray, cell_m: float) -> np.ndarray:
    """Count the rough cells of each of (tile, row, column)."""
    lag = min(math.ceil(_ROUGHNESS_LAG_M / cell_m), _MIN_WIDTH_CELLS)
    bends = (v[:, 2 * lag :] - 2 * v[:, lag:-lag] + v[:, : -2 * lag] for v in (values, values.mT))
    return np.sum(
        [(np.abs(bend) > _ROUGHNESS_THRESHOLD_M).sum(axis=(1, 2)) for bend in bends], axis=0
    )


def measure_roughness(tile: Tile, crs: str | None) -> float:
    """Return the fraction of a tile's cells that are rough, in a sample of them."""
    self_overlap = TileOverlap.from_tile(tile, crs)
    samples = list(islice(self_overlap.iter_sample_windows(0), _ROUGHNESS_WINDOW_COUNT))
    rough = sum(_count_rough_cells(values, self_overlap.cell_sizes_m[0])[0] for values in samples)
    return float(rough / max(1, sum(np.isfinite(values[0]).sum() for values in samples)))


def compare_overlap(overlap: TileOverlap) -> OverlapComparison:
    """Compare two tiles on the cells of the coarser."""
    cell_m = max(overlap.cell_sizes_m)
    tolerance_m = offsets.get_height_tolerance_m(cell_m)
    rough, samples, width = np.zeros(2, int), [np.empty((2, 0), np.float32)], 0
    cells = informative_count = differing_count = 0
    for values in overlap.iter_sample_windows(overlap.cell_sizes_m.index(cell_m)):
        common = values[:, np.isfinite(values[0])]
        window_rough_counts = _count_rough_cells(values, cell_m)
        window_differing_count = np.count_nonzero(abs(common[0] - common[1]) > tolerance_m)
        rough, width = rough + window_rough_counts, max(width, min(values.shape[1:]))
        if window_differing_count or cells < _TARGET_SAMPLE_CELLS:
            samples.append(common)
        cells, informative_count = (
            cells + common.shape[1],
            informative_count + int(window_differing_count + window_rough_counts.max()),
        )
        differing_count += int(window_differing_count)
        if cells >= _TARGET_SAMPLE_CELLS and informative_count >= _TARGET_INFORMATIVE_CELLS:
            break
        if cells >= MIN_COMPARED_CELLS and not differing_count and overlap.is_margin:
            break
    heights = np.concatenate(samples, axis=1)
    differences_m = heights[0] - heights[1]
    if not (np.abs(differences_m) > _EQUAL_TOLERANCE_M).any():
        return OverlapComparison("equal", None)
    is_index = [_is_spectral_index(tile_heights, differences_m) for tile_heights in heights]
    is_similar = np.median(np.abs(differences_m)) <= tolerance_m
    offset_m = offsets.find_peak_m(differences_m, offsets.MIN_AGREEING_FRACTION * heights.shape[1])
    if offset_m and abs(offset_m) < offsets.MAX_CORRECTED_OFFSET_M and not is_similar:
        differences_m -= offset_m
    raised = [
        int(np.sum(side * differences_m > tolerance_m + _MIN_RAISED_HEIGHT_M)) for side in (1, -1)
    ]
    top = int(np.argmax(raised))
    is_asymmetric = raised[top] >= max(_MIN_RAISED_CELLS, _MIN_ASYMMETRY_RATIO * raised[1 - top])
    higher = top if is_asymmetric else None
    cell_size_ratio = cell_m / min(overlap.cell_sizes_m)
    if cells * cell_size_ratio**2 < MIN_COMPARED_CELLS and not is_similar:
        return OverlapComparison("different", higher)
    if is_asymmetric and width * cell_size_ratio >= _MIN_WIDTH_CELLS:
        is_smooth = rough[1 - top] <= _MAX_GROUND_ROUGHNESS_RATIO * rough[top] > 0
        coarse = overlap.cell_sizes_m[1 - top] >= max(
            _MIN_COARSE_CELL_M, 2 * overlap.cell_sizes_m[top]
        )
        if is_smooth or (
            coarse and raised[top] >= _MIN_COARSE_RAISED_FRACTION * len(differences_m)
        ):
            relation: OverlapRelation = "index" if is_index[1 - top] else "over"
            return OverlapComparison(relation, higher, float(rough[1 - top] / cells))
    if any(is_index):
        return OverlapComparison("index", higher)
    return OverlapComparison("similar" if is_similar else "different", higher)


def _is_spectral_index(values: np.ndarray, differences_m: np.ndarray) -> bool:
    """Return whether `values` are an index such as NDVI, and not land at sea level."""
    close, near = (
        np.count_nonzero(np.abs(differences_m) < m)
        for m in (_CLOSE_TOLERANCE_M, _MIN_RAISED_HEIGHT_M)
    )
    return bool(np.abs(values).max() <= 1 and close <= near / 2)
