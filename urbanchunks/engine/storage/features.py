"""The names, scale factors and recipe of the feature columns."""

from dataclasses import dataclass, field

import msgspec

from urbanchunks.engine.storage.documents import JsonObject, encode_document
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.schemas import FeaturesSchema, RecipeSchema


@dataclass(frozen=True)
class Recipe:
    """The settings that produced the features, used to prepare other inputs for a model."""

    features: str = "rows"  # as given to ingest, such as `neighbourhood:100`
    input_kind: str = "matrix"  # or `table`, `raster`, `cloud`
    resolution_m: float | None = None  # the cell size at which the features were computed
    step_m: float | None = None  # the sample spacing, if cells are subsampled
    native_m: float | None = None  # the input's native cell size
    revision: int = 0  # the version of the feature family's definition
    layers: dict[str, list[str]] = field(default_factory=dict)  # each added layer's features
    preprocessing: Preprocessing | None = None  # for a table or a matrix
    smoothing_weight: float = 0.0  # the part of each polygon's sample that its neighbours give

    @property
    def family_name(self) -> str:
        """The feature family's name."""
        return self.features.partition(":")[0]

    @property
    def layer_feature_names(self) -> set[str]:
        """The features that come from added layers."""
        return {name for names in self.layers.values() for name in names}

    def to_schema(self) -> RecipeSchema:
        """Return the stored form, in which a length of 0 is omitted like None."""
        return RecipeSchema(
            feature_spec=self.features,
            input_kind=self.input_kind,
            resolution_m=self.resolution_m or None,
            step_m=self.step_m or None,
            native_m=self.native_m or None,
            revision=self.revision,
            layers=self.layers,
            preprocessing=self.preprocessing.to_schema() if self.preprocessing else None,
            smoothing_weight=self.smoothing_weight or None,
        )

    @classmethod
    def from_schema(cls, schema: RecipeSchema) -> Recipe:
        """Convert from the stored form."""
        return cls(
            features=schema.feature_spec,
            input_kind=schema.input_kind,
            resolution_m=schema.resolution_m,
            step_m=schema.step_m,
            native_m=schema.native_m,
            revision=schema.revision,
            layers=schema.layers,
            preprocessing=Preprocessing.from_schema(schema.preprocessing)
            if schema.preprocessing
            else None,
            smoothing_weight=schema.smoothing_weight or 0.0,
        )


@dataclass(frozen=True)
class Features:
    """The feature columns: their names, their scale factors in distances, and their recipe."""

    names: list[str]
    scale: list[float]
    recipe: Recipe = field(default_factory=Recipe)

    @classmethod
    def from_column_count(cls, column_count: int) -> Features:
        """Return the unnamed, unscaled columns of a matrix."""
        return cls(
            [f"column_{index}" for index in range(1, column_count + 1)], [1.0] * column_count
        )

    @property
    def preprocessing(self) -> Preprocessing:
        """The recipe's preprocessing steps, or the identity if it records none."""
        unnamed = None if self.recipe.input_kind == "table" else len(self.names)
        return self.recipe.preprocessing or Preprocessing(tuple(self.names), n_unnamed=unnamed)

    def to_schema(self) -> FeaturesSchema:
        """Return the stored form."""
        return FeaturesSchema(self.names, self.scale, self.recipe.to_schema())

    @classmethod
    def from_schema(cls, schema: FeaturesSchema) -> Features:
        """Convert from the stored form."""
        return cls(schema.names, schema.scale, Recipe.from_schema(schema.recipe))

    def to_json(self) -> JsonObject:
        """Return the stored form as built-in types."""
        return encode_document(self.to_schema())

    @classmethod
    def from_json(cls, document: JsonObject) -> Features:
        """Convert from the output of `to_json`. Raise ValueError if `document` is invalid."""
        return cls.from_schema(msgspec.convert(document, FeaturesSchema))
