"""`bands`: a cell's features are the input's own values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from urbanchunks.gis.features.base import (
    Array,
    FeatureConfig,
    FeatureFamily,
    LayerArrays,
    RowColumnPair,
)


@dataclass(frozen=True)
class BandsFamily(FeatureFamily):
    """Uses the input layers as features, standardised because their units may differ."""

    name = usage = "bands"
    is_elevation_based = False

    band_names: tuple[str, ...]

    @classmethod
    def from_config(cls, config: FeatureConfig) -> Self:
        """Return a family that uses every input layer."""
        return cls(config.layer_names)

    @property
    def feature_names(self) -> list[str]:
        """The band names."""
        return list(self.band_names)

    @property
    def scale_factors(self) -> None:
        """None, so that the features are standardised."""

    @property
    def required_layers(self) -> list[str]:
        """The names of the bands to read."""
        return list(self.band_names)

    def compute_features(self, layers: LayerArrays, stride: RowColumnPair) -> Array:
        """Stack the bands."""
        return np.stack([layers[band][:: stride[0], :: stride[1]] for band in self.band_names])
