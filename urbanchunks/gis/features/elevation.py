"""`elevation` and `rows`: surface elevations, with one cell or one grid row per sample."""

from dataclasses import dataclass
from typing import Self

from urbanchunks.gis.features.base import (
    Array,
    CentreProfile,
    ClusterDescription,
    FeatureConfig,
    FeatureFamily,
    LayerArrays,
    RowColumnPair,
)


@dataclass(frozen=True)
class ElevationFamily(FeatureFamily):
    """Uses a cell's elevation as its only feature."""

    name = usage = "elevation"
    task_bytes = 70 * 10**6

    @classmethod
    def from_config(cls, config: FeatureConfig) -> Self:
        """Return the family, which does not depend on `config`."""
        return cls()

    @property
    def feature_names(self) -> list[str]:
        """The name of the single feature."""
        return ["elevation"]

    @property
    def required_layers(self) -> list[str]:
        """The name of the surface layer."""
        return ["elevation"]

    def compute_features(self, layers: LayerArrays, stride: RowColumnPair) -> Array:
        """Return the elevations unchanged."""
        return layers["elevation"][None, :: stride[0], :: stride[1]]

    @classmethod
    def describe_cluster(cls, profile: CentreProfile) -> ClusterDescription | None:
        """Describe a cluster by the elevation of its centre."""
        height_m = profile.centre.get("elevation")
        return None if height_m is None else ClusterDescription(f"about {height_m:.1f} m")


@dataclass(frozen=True)
class RowsFamily(ElevationFamily):
    """The heights of a whole row of cells. Arrays and tables are rows already."""

    name = usage = "rows"
    has_row_samples = True
    task_bytes = FeatureFamily.task_bytes

    @classmethod
    def describe_cluster(cls, profile: CentreProfile) -> None:
        """Return None, because a table column named `elevation` need not be a height."""
