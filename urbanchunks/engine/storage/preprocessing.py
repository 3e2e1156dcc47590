"""The steps that convert a table's columns to features. A model applies them to new rows."""

from dataclasses import astuple, dataclass, field
from itertools import filterfalse
from typing import Literal

import numpy as np
from msgspec import structs

from urbanchunks.engine.storage.schemas import Grouping, PreprocessingSchema
from urbanchunks.engine.storage.units import are_units_compatible, format_unit
from urbanchunks.errors import UserError


def format_indicator_name(column: str, category: str) -> str:
    """Return the name of the feature that is 1 where `column` has `category`."""
    return f"{column}={category}"


@dataclass(frozen=True)
class Preprocessing:
    """The steps that convert a table's columns to features, applied in field order."""

    columns: tuple[str, ...]
    n_unnamed: int | None = None  # the input's column count, if it has no column names
    keys: tuple[str, ...] = ()
    weight_column: str | None = None  # the column of sample weights
    decimal_separator: str | None = None  # the fallback for files in which it cannot be detected
    nodata: float | str | None = None  # as given to ingest
    missing_tokens: tuple[str, ...] = ()  # user-specified, in lower case
    nodata_values: tuple[float, ...] = ()  # user-specified
    uses_default_nodata: bool = False
    # By column, the default nodata values that are real data.
    nodata_exceptions: dict[str, list[float]] = field(default_factory=dict)
    log_columns: tuple[str, ...] = ()
    normalise: str | None = None  # "length" or "mean"
    lower_bounds: tuple[float, ...] = ()  # each column's clipping bounds, with --scale robust
    upper_bounds: tuple[float, ...] = ()
    # An incomplete row has no label ("skip"), or is labelled by the values that it has
    # ("marginalise"). Format 2 replaced its missing values with `fill_values` ("fill").
    missing_policy: Literal["skip", "marginalise", "fill"] = "skip"
    fill_values: tuple[float, ...] = ()  # each column's median, after the steps above
    imputed_columns: tuple[str, ...] = ()  # where most values equal to the median are imputed
    has_incomplete_rows: bool = False  # which the fit must marginalise
    # By column, the low and high bounds that distances clip to. The store keeps the outliers.
    outlier_bounds: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    # By column, the unit, currency or percent sign that its cells show. Format 2 recorded none.
    units: dict[str, str] | None = None
    # These steps precede all others, and produce `columns` from the raw tables.
    join_keys: tuple[str, str] | None = None  # of the first table, and of the others
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by column
    grouping: Grouping | None = None  # which masks nodata values before it aggregates

    @property
    def indicator_names(self) -> set[str]:
        """The columns that one-hot encode `categories`."""
        items = self.categories.items()
        return {format_indicator_name(name, value) for name, values in items for value in values}

    @property
    def numeric_source_columns(self) -> tuple[str, ...]:
        """The raw columns that are read as numbers."""
        names = self.grouping.values if self.grouping else self.columns
        return tuple(filterfalse(self.indicator_names.__contains__, names))

    @property
    def source_columns(self) -> tuple[str, ...]:
        """All raw columns from which `columns` are derived."""
        keys = (key.column for key in self.grouping.all_keys) if self.grouping else ()
        return tuple(dict.fromkeys((*self.numeric_source_columns, *self.categories, *keys)))

    @property
    def changes_values(self) -> bool:
        """Whether any step changes values that are not missing."""
        return bool(self.log_columns or self.normalise or self.lower_bounds)

    @property
    def is_identity(self) -> bool:
        """Whether preprocessing leaves every value unchanged."""
        return not (
            self.nodata_values
            or self.uses_default_nodata
            or self.changes_values
            or self.missing_policy != "skip"
        )

    @property
    def is_adjusted_on_read(self) -> bool:
        """Whether a fit clips or imputes the stored rows."""
        return self.has_incomplete_rows or bool(self.outlier_bounds)

    def clip_outliers(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` within `outlier_bounds`, as a copy if any value changes."""
        clipped = rows
        for name, (low, high) in self.outlier_bounds.items():
            j = self.columns.index(name)
            column = np.clip(rows[:, j], low, high)
            if not np.array_equal(column, rows[:, j], equal_nan=True):
                clipped = rows.astype(column.dtype) if clipped is rows else clipped
                clipped[:, j] = column
        return clipped

    @property
    def imputed_value_by_column(self) -> dict[int, float]:
        """The fill value of each of `imputed_columns`, by column index."""
        imputed_names = set(self.imputed_columns)
        return {
            j: self.fill_values[j] for j, name in enumerate(self.columns) if name in imputed_names
        }

    def has_same_transforms(self, other: Preprocessing) -> bool:
        """Return whether `other` has the same log columns, normalisation and bounds."""
        left, right = (
            (set(p.log_columns), p.normalise, p.lower_bounds, p.upper_bounds) for p in (self, other)
        )
        return left == right

    def check_units(self, units: dict[str, str] | None, source: str) -> None:
        """Raise `UserError` if the `units` of the columns in `source` contradict a model's."""
        for name in self.columns:
            expected, actual = ((each or {}).get(name, "") for each in (self.units, units))
            if not are_units_compatible(expected, actual):
                raise UserError(
                    f"The column {name!r} has different units: {format_unit(expected)} in the "
                    f"model, {format_unit(actual)} in {source}. Write it as in the table that the "
                    "model was fitted to, and give predict that file."
                )

    def to_schema(self) -> PreprocessingSchema:
        """Return the stored form."""
        return PreprocessingSchema(*astuple(self))

    @classmethod
    def from_schema(cls, schema: PreprocessingSchema) -> Preprocessing:
        """Convert from the stored form."""
        return cls(*structs.astuple(schema))
