"""The networks that tell crowns from roofs, and canopy gaps from open ground."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from urbanchunks.gis.features.base import Array
from urbanchunks.gis.landcover.feature_window import MIN_TALL_HEIGHT_M
from urbanchunks.gis.landcover.features import (
    LOG_ODDS_VOTE_WEIGHT,
    LandcoverFeatures,
)
from urbanchunks.gis.landcover.network import Network

DEFAULT_NETWORKS_PATH = Path(__file__).with_name("default_networks.json")

# An input is a feature, or with the prefix `object_` its mean within objects.
_SURFACE_INPUTS = tuple(
    (
        "log_cell raised log_height bend spikiness beside_ground log_residual level "
        "object_log_height object_bend object_log_step "
        "object_spikiness object_beside_ground object_log_residual object_level "
        "object_continuity object_wide_bend object_wide_level "
        "squareness area_squareness area_spikiness area_pits area_sparseness area_beside_ground "
        "area_level area_log_residual"
    ).split()
)
_DEPTH_INPUTS = (
    "log_penetration log_depth object_log_penetration object_log_depth object_log_lowest_bend "
    "object_reaches_ground"
).split()
RETURN_INPUTS = (
    "returns object_returns object_porosity object_inner_returns object_relative_returns "
    "area_returns"
).split()
CROWN_INPUTS_BY_SURVEY_TYPE = {
    "surface": _SURFACE_INPUTS,
    "depths": (*_SURFACE_INPUTS, *_DEPTH_INPUTS),
    "returns": (*_SURFACE_INPUTS, *_DEPTH_INPUTS, *RETURN_INPUTS),
}
_GAP_FEATURES = (
    "log_cell raised pits bend log_residual beside_ground area_spikiness area_pits area_sparseness"
).split()
# The name, the source and the box radius in cells of each input that describes a gap's context.
_GAP_CONTEXTS = (
    ("trees_3x3", "trees", 1),
    ("trees_5x5", "trees", 2),
    ("trees_9x9", "trees", 4),
    ("buildings_5x5", "buildings", 2),
    ("buildings_9x9", "buildings", 4),
    ("tree_spikiness_5x5", "tree_spikiness", 2),
    ("tree_height_5x5", "tree_height", 2),
)
GAP_NETWORK = "gaps"
INPUTS_BY_NETWORK = CROWN_INPUTS_BY_SURVEY_TYPE | {
    GAP_NETWORK: (*_GAP_FEATURES, *(name for name, _, _ in _GAP_CONTEXTS))
}
# A cloud's model has the network for `depths`, for the cells that lack return counts.
NETWORKS_BY_SURVEY_TYPE = {
    "surface": ("surface", GAP_NETWORK),
    "depths": ("depths",),
    "returns": ("returns", "depths"),
}
_MAX_GAP_DISTANCE_CELLS = 2  # from a tree
_MAX_TREE_HEIGHT_M = 25.0  # as an input


class NetworksFile(msgspec.Struct):
    """The output of `scripts/train_cover`."""

    credit: str
    networks: dict[str, Network]  # by the keys of `INPUTS_BY_NETWORK`


@cache
def load_default_networks() -> dict[str, Network]:
    """Return the networks that are distributed with the package."""
    return msgspec.json.decode(DEFAULT_NETWORKS_PATH.read_bytes(), type=NetworksFile).networks


@dataclass(frozen=True)
class NetworkScorer:
    """Applies the networks for one survey type."""

    crown_network: Network
    gap_network: Network | None
    tree_height_m: float
    crown_prior: float  # added to the log-odds

    def find_trees(self, features: LandcoverFeatures) -> tuple[Array, Array]:
        """Return the masks of the cells that are crowns if tall, and canopy gaps if not."""
        is_crown = self._find_crowns(features)
        is_gap = np.zeros_like(is_crown)
        if self.gap_network:
            is_tree = is_crown & (features.height >= self.tree_height_m)
            indices, inputs = compute_gap_inputs(features, is_tree, is_crown)
            is_gap[indices] = self.gap_network.compute_log_odds(inputs) > 0
        return is_crown, is_gap

    def _find_crowns(self, features: LandcoverFeatures) -> Array:
        indices = features.find_inner_indices(
            features.height >= min(self.tree_height_m, MIN_TALL_HEIGHT_M)
        )
        inputs = features.gather_inputs(self.crown_network.input_names, indices)
        votes = np.zeros_like(features.surface)
        votes[indices] = self.crown_network.compute_log_odds(inputs) + self.crown_prior
        return features.run_mean_field(votes * LOG_ODDS_VOTE_WEIGHT) > 0


def build_scorers(
    networks: Mapping[str, Network],
    tree_height_m: float = MIN_TALL_HEIGHT_M,
    crown_prior: float = 0.0,
) -> dict[str, NetworkScorer]:
    """Return a scorer for each survey type in `networks`. Only a raster has canopy gaps."""
    return {
        name: NetworkScorer(
            network,
            networks[GAP_NETWORK] if name == "surface" else None,
            tree_height_m,
            crown_prior,
        )
        for name, network in networks.items()
        if name != GAP_NETWORK
    }


def compute_gap_inputs(
    features: LandcoverFeatures, is_tree: Array, is_crown: Array
) -> tuple[Array, Array]:
    """Return the indices of the cells that may be canopy gaps, and their (input, cell) values."""
    is_near_tree = features.sum_boxes(is_tree, _MAX_GAP_DISTANCE_CELLS) > 0
    indices = features.find_inner_indices(is_near_tree & (features.height < MIN_TALL_HEIGHT_M))
    sources = {
        "trees": is_tree,
        "buildings": features.is_tall & ~is_crown,
        "tree_spikiness": is_tree * features.spikiness,
        "tree_height": is_tree * np.fmin(features.height, _MAX_TREE_HEIGHT_M),
    }
    contexts = [features.sum_boxes(sources[key], r)[indices] for _, key, r in _GAP_CONTEXTS]
    return indices, np.vstack([features.gather_inputs(_GAP_FEATURES, indices), *contexts])
