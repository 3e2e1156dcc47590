"""The scorer of models with format version 2, which must keep labelling as they did."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from urbanchunks.gis.features.base import Array
from urbanchunks.gis.landcover.feature_window import MAX_SMOOTHING_ITERATIONS
from urbanchunks.gis.landcover.features import (
    LOG_ODDS_VOTE_WEIGHT,
    LandcoverFeatures,
)

# The features that each survey type's weights apply to, in the order of summation.
FEATURE_NAMES_BY_SURVEY_TYPE = {
    "surface": (
        "constant log_cell raised bend step beside_ground spikiness spikiness_among_spikes "
        "squareness area_squareness area_spikiness area_pits area_sparseness"
    ).split(),
    "depths": (
        "constant raised bend beside_ground depth squareness area_squareness area_spikiness "
        "area_pits area_beside_ground"
    ).split(),
    "returns": (
        "constant raised bend beside_ground depth returns porosity squareness area_returns "
        "area_beside_ground"
    ).split(),
}
# A cell is a canopy gap if its window has no building, and meets these minimum tree fraction,
# vegetation fraction and tree spikiness values.
_GAP_RADIUS_CELLS = 2
_MIN_TREE_FRACTION, _MIN_VEGETATION_FRACTION, _MIN_SPIKINESS = 0.3, 0.55, np.float32(0.45)
_MIN_VEGETATION_HEIGHT_M = 0.4


@dataclass(frozen=True)
class LinearScorer:
    """Thresholds a weighted sum of features."""

    weights: Mapping[str, float]
    threshold: float
    centres: tuple[tuple[float], tuple[float]]  # that the threshold was derived from

    def find_trees(self, features: LandcoverFeatures) -> tuple[Array, Array]:
        """Return the masks of the cells that are crowns if tall, and canopy gaps if not."""
        votes = (
            self._compute_log_odds(features) - np.float32(self.threshold)
        ) * LOG_ODDS_VOTE_WEIGHT
        votes += (np.float32(1) - votes) * ~features.is_tall
        is_crown = features.run_mean_field(votes) >= 0
        if "returns" in self.weights:
            return is_crown, np.zeros_like(is_crown)
        return is_crown, _find_canopy_gaps(features, is_crown)

    def _compute_log_odds(self, features: LandcoverFeatures) -> Array:
        cell_sums = np.zeros_like(features.surface)
        block_sums = np.zeros_like(features.area_spikiness)
        for name, weight in self.weights.items():
            term = np.float32(weight) * getattr(features, name)
            if np.ndim(term) == 1:
                cell_sums += term
            else:
                block_sums += term
        cell_sums += features.expand_blocks(block_sums)
        features.smooth_within_objects(cell_sums[None], MAX_SMOOTHING_ITERATIONS)
        return cell_sums


def _find_canopy_gaps(features: LandcoverFeatures, is_crown: Array) -> Array:
    def sum_window(values: Array) -> Array:
        return features.sum_boxes(values, _GAP_RADIUS_CELLS)

    cell_count = (2 * _GAP_RADIUS_CELLS + 1) ** 2
    is_tree, is_building = features.is_tall & is_crown, features.is_tall & ~is_crown
    vegetation = (features.height >= _MIN_VEGETATION_HEIGHT_M) - is_building * np.int8(cell_count)
    return (
        (sum_window(is_tree * (features.spikiness - _MIN_SPIKINESS)) > 0)
        & (sum_window(is_tree) > _MIN_TREE_FRACTION * cell_count)
        & (sum_window(vegetation) > _MIN_VEGETATION_FRACTION * cell_count)
    )
