"""The schemas of `model.json`. Every stored key is explicit, so no rename changes a file."""

import sys
from typing import Annotated

from msgspec import Meta, Struct, field

from urbanchunks.engine.storage.schemas import (
    FiniteFloat,
    LegendEntrySchema,
    Number,
    PositiveFloat,
    check_length,
)
from urbanchunks.gis.landcover.network import Network

type Vector = list[FiniteFloat]


class RelabellingSchema(Struct, omit_defaults=True):
    """An entry of `steps`: the class of each label, and the legend of the classes."""

    classes: tuple[int, ...] = field(name="classes")
    legend: list[LegendEntrySchema] = field(name="legend")
    min_area_m2: Number | None = field(name="min_area_m2")
    had_overwrite: bool = field(name="had_overwrite", default=False)

    def __post_init__(self) -> None:
        if not set(self.classes) <= set(range(len(self.legend))):  # a correction may add a class
            raise ValueError("`classes` must contain only indices of `legend`")


class ModelSchema(Struct):
    """The keys that every method has, except the features. Version 1 has no legend."""

    method: str = field(name="method")
    legend: list[LegendEntrySchema] = field(name="legend", default_factory=list)


class StepsSchema(Struct):
    """The key that `label` adds to a model."""

    steps: list[RelabellingSchema] = field(name="steps", default_factory=list)


class CentresSchema(Struct):
    """The parameters of K-Means and FCM."""

    m: Annotated[float, Meta(gt=1, le=sys.float_info.max)] | None = field(name="m")
    centres: Annotated[list[Vector], Meta(min_length=1)] = field(name="centres")

    def check_shapes(self, n_features: int) -> None:
        """Raise ValueError unless the parameters have the shapes that `n_features` implies."""
        for index, centre in enumerate(self.centres):
            check_length(f"centres[{index}]", len(centre), n_features)


class MixtureSchema(CentresSchema):
    """The parameters of a Gaussian mixture, with diagonal or full covariances."""

    weights: Vector = field(name="weights")
    covariances: list[list[FiniteFloat | Vector]] = field(name="covariances")
    ridge: Vector = field(name="ridge")

    def check_shapes(self, n_features: int) -> None:
        """Raise ValueError unless the parameters have the shapes that `n_features` implies."""
        super().check_shapes(n_features)
        check_length("weights", len(self.weights), len(self.centres))
        check_length("covariances", len(self.covariances), len(self.centres))
        check_length("ridge", len(self.ridge), n_features)
        row_lengths = set()
        for index, covariance in enumerate(self.covariances):
            check_length(f"covariances[{index}]", len(covariance), n_features)
            row_lengths |= {len(row) if isinstance(row, list) else None for row in covariance}
        if row_lengths not in ({None}, {n_features}):
            raise ValueError("`covariances` must be all diagonals or all square matrices")


class LandCoverSchema(Struct, omit_defaults=True, kw_only=True):
    """The parameters of a land-cover model."""

    survey_kind: str = field(name="survey")
    # Version 2 has these three instead of `networks`.
    weights: dict[str, FiniteFloat] | None = field(name="weights", default=None)
    centres: tuple[tuple[FiniteFloat], tuple[FiniteFloat]] | None = field(
        name="centres", default=None
    )
    threshold: FiniteFloat | None = field(name="threshold", default=None)
    cell_m: PositiveFloat = field(name="cell_m")
    tree_height_m: PositiveFloat | None = field(name="tree_height_m", default=None)
    had_footprints: bool = field(name="had_footprints", default=False)
    training_points: tuple[tuple[FiniteFloat, FiniteFloat], ...] = field(
        name="training_points", default=()
    )
    networks: dict[str, Network] = field(name="networks", default_factory=dict)
