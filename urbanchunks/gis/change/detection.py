"""Classification of the differences between two aligned surveys.

A cell whose class differs is only a candidate, because two surveys never sample an edge alike. A
candidate is confirmed if most of its neighbourhood changed in the same way, and the surface there
moved by the minimum height on average. Resampling preserves that average. A sparse crown averages
less, so it suffices that the cell moved by the minimum, and its neighbourhood by most of its mean
height. Confirmed regions then grow back over adjacent candidates, which restores their edges.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from urbanchunks.engine.storage.chunked_array import ChunkIndex
from urbanchunks.engine.storage.label_map import LegendEntry
from urbanchunks.gis.change.surveys import BANDS, Shift, SurveyPair
from urbanchunks.gis.ingest.mosaic import Mosaic

LEGEND = (
    LegendEntry("no change in buildings or trees", "#dedbd0", "unchanged"),
    LegendEntry("trees removed", "#d7301f", "tree_loss"),
    LegendEntry("new trees", "#1a9877", "tree_gain"),
    LegendEntry("buildings demolished", "#f2a900", "building_loss"),
    LegendEntry("new buildings", "#2166ac", "building_gain"),
    LegendEntry("buildings made taller", "#8e44ad", "building_raised"),
)
UNCHANGED_LABEL, _NODATA_LABEL = 0, 255
_RADIUS_M, _RADIUS_CELLS_RANGE = 1.0, (1, 8)  # of the square neighbourhood
_GROWTH_STEPS = 2  # each of one radius
_MIN_HEIGHT_FRACTION = 0.75  # of a sparse crown's mean height, by which its surface must move
_CENTIMETRES_PER_METRE = 100  # sums of whole centimetres are exact, so chunks have no seams


@dataclass(frozen=True)
class ChangeDetector:
    """Computes the labels of one chunk of the reference survey."""

    pair: SurveyPair
    mosaics: tuple[Mosaic, Mosaic]
    up_m: float
    min_height_m: float

    @classmethod
    def from_pair(cls, pair: SurveyPair, shift: Shift, min_height_m: float) -> ChangeDetector:
        """Return the detector that first removes `shift`."""
        mosaics = pair.to_mosaics(shift, BANDS)
        return cls(pair, mosaics, shift.up_m, min_height_m)

    @property
    def radius_cells(self) -> int:
        """The radius of a neighbourhood."""
        cell_m = max(self.pair.reference.grid.cell_m)
        return int(np.clip(round(_RADIUS_M / cell_m), *_RADIUS_CELLS_RANGE))

    def __call__(self, chunk_index: ChunkIndex) -> dict[str, np.ndarray]:
        """Return the chunk's arrays by name."""
        window = self.pair.reference.labels.get_chunk_window(chunk_index)
        halo_cells = (1 + _GROWTH_STEPS) * self.radius_cells
        outer = window.pad(halo_cells, halo_cells)
        labels = self._classify_cells(*(mosaic.read_window(outer) for mosaic in self.mosaics))
        return {"labels": labels[window.to_slices(outer)]}

    def _classify_cells(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        rise_cm = np.rint((after[0] - before[0] - self.up_m) * _CENTIMETRES_PER_METRE)
        is_common, min_cm = np.isfinite(rise_cm), self.min_height_m * _CENTIMETRES_PER_METRE
        height_cm = np.rint(np.maximum(before[1], after[1]) * _CENTIMETRES_PER_METRE)
        common_counts = self._sum_neighbourhoods(is_common)
        mean_rise_cm, mean_height_cm = (
            self._sum_neighbourhoods(np.where(is_common, values_cm, 0)) / common_counts.clip(1)
            for values_cm in (rise_cm, height_cm)
        )
        sparse_min_cm = np.minimum(min_cm, _MIN_HEIGHT_FRACTION * mean_height_cm)
        labels = np.where(is_common, np.uint8(UNCHANGED_LABEL), np.uint8(_NODATA_LABEL))
        candidates = _find_candidates(before[2:] >= 0.5, after[2:] >= 0.5, rise_cm, min_cm)
        for label, entry in enumerate(LEGEND[1:], 1):
            is_candidate, direction = candidates[str(entry.name)]
            is_candidate &= is_common
            is_majority = 2 * self._sum_neighbourhoods(is_candidate) > common_counts
            required_cm = np.where(direction * rise_cm >= min_cm, sparse_min_cm, min_cm)
            is_confirmed = is_candidate & is_majority & (direction * mean_rise_cm >= required_cm)
            labels[self._grow_regions(is_confirmed, is_candidate)] = label
        return labels

    def _sum_neighbourhoods(self, values: np.ndarray) -> np.ndarray:
        weights = np.ones(2 * self.radius_cells + 1)
        column_sums = ndimage.correlate1d(values.astype(np.int32), weights, 0)
        return np.asarray(ndimage.correlate1d(column_sums, weights, 1))

    def _grow_regions(self, regions: np.ndarray, mask: np.ndarray) -> np.ndarray:
        for _ in range(_GROWTH_STEPS if regions.any() else 0):
            regions = mask & ndimage.maximum_filter(regions, 2 * self.radius_cells + 1)
        return regions


def _find_candidates(
    before_classes: np.ndarray, after_classes: np.ndarray, rise_cm: np.ndarray, min_cm: float
) -> dict[str, tuple[np.ndarray, int]]:
    """Return each kind of change's candidate mask, and the sign of its surface's movement.

    A swap between building and tree may be the classifier's, so its own cell must have moved. A
    cell that is open in one survey need not have: a crown has gaps, and they go with the crown.
    """
    (was_building, was_tree), (is_building, is_tree) = before_classes, after_classes
    has_risen, has_fallen = rise_cm >= min_cm, rise_cm <= -min_cm
    return {
        "tree_loss": (was_tree & ~is_tree & (has_fallen | ~is_building), -1),
        "tree_gain": (is_tree & ~was_tree & (has_risen | ~was_building), 1),
        "building_loss": (was_building & ~is_building & (has_fallen | ~is_tree), -1),
        "building_gain": (is_building & ~was_building & (has_risen | ~was_tree), 1),
        "building_raised": (was_building & is_building & has_risen, 1),
    }
