"""The options that define features. `ingest` takes them, and `predict` reads them from a model."""

from collections.abc import Mapping
from numbers import Real
from typing import Literal

from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.options.base import REPEATABLE, Converted, Options, option, option_class
from urbanchunks.options.converters import (
    Assignments,
    NameList,
    parse_importance,
    parse_layer_types,
    parse_names,
)
from urbanchunks.validation import validate_positive

type ScaleMode = Literal["auto", "none", "standard", "robust"]
type CompressionMode = Literal["auto", "none", "lz4", "zstd"]
type AggregateName = Literal["mean", "sum", "count"]
type TimePart = Literal["hour", "weekday", "hour-of-week", "month", "date"]

_HELP_GROUP = "making features"


def _resolve_scale_mode(mode: ScaleMode | None) -> ScaleMode:
    return "auto" if mode is None else mode


@option_class
class FeatureOptions(Options):
    """The features of any input."""

    help_group = _HELP_GROUP

    features: str | None = option(
        "What a sample is: terrain, elevation, neighbourhood:N, form[:METRES], bands or rows. By "
        "default terrain for rasters and clouds, and otherwise rows.",
        "SPEC",
        default=None,
    )
    scale: Converted[ScaleMode | None, ScaleMode] = option(
        "How features are scaled. auto standardises tables and bands, and limits the effect of a "
        "table's extreme outliers. robust scales its columns by their interquartile ranges, and "
        "clips their tails.",
        default="auto",
        converter=_resolve_scale_mode,
    )
    importance: Converted[Assignments[float], Mapping[str, float]] = option(
        t"A factor for the distances in a layer or a feature, as in "
        t"{Option('importance', {'ndvi': 2})}.",
        "NAME=FACTOR",
        default=None,
        converter=parse_importance,
        cli=REPEATABLE,
    )
    compression: CompressionMode = option(
        "How the features are compressed, without loss. auto uses lz4 if they take over 256 MiB "
        "and it shrinks them severalfold.",
        default="auto",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, factor in self.importance.items():
            validate_positive(t"The {Option('importance')} of {name!r}", factor)


@option_class
class SurfaceFeatureOptions(Options):
    """The features of rasters and point clouds."""

    help_group = _HELP_GROUP

    resolution: float | None = option(
        "The cell size, in metres. By default the input's.", "METRES", default=None
    )
    layer_type: Converted[Assignments[str], Mapping[str, str]] = option(
        "Whether each layer contains class codes (classes) or quantities (values).",
        "NAME=classes|values",
        default=None,
        converter=parse_layer_types,
        cli=REPEATABLE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resolution is not None:
            validate_positive(t"{Option('resolution')}, in metres,", self.resolution)


@option_class
class TableFeatureOptions(Options):
    """The features of tables and matrices."""

    help_group = _HELP_GROUP

    exclude: Converted[NameList, tuple[str, ...]] = option(
        "Columns that are not features.", "A,B", default=(), converter=parse_names
    )
    group_by: Converted[NameList, tuple[str, ...]] = option(
        t"Make one sample of the rows that are equal in these columns. Each may have a :PART, as "
        t"in {Option('pivot')}.",
        "A,B",
        default=(),
        converter=parse_names,
    )
    pivot: str | None = option(
        "Make one feature for each value of this column. For timestamps, PART is hour, weekday, "
        "hour-of-week, month or date.",
        "COLUMN[:PART]",
        default=None,
    )
    time_zone: str | None = option(
        "The time zone in which to take a PART of Unix times, and of timestamps that have a zone "
        "or an offset, such as Europe/London.",
        "NAME",
        default=None,
    )
    aggregate: AggregateName | None = option(
        "How the rows of a group are combined. By default mean.", default=None
    )
    categorical: Converted[NameList, tuple[str, ...]] = option(
        "Columns of text or codes to one-hot encode. Each weighs as much as one standardised "
        "feature.",
        "A,B",
        default=(),
        converter=parse_names,
    )
    missing: Literal["fill", "skip"] | None = option(
        "fill labels a row with missing values by those that it has, and is the default for "
        "tables. skip gives it no label.",
        default=None,
    )
    log: Converted[NameList, tuple[str, ...]] = option(
        "Columns to take the logarithm of.", "A,B", default=(), converter=parse_names
    )
    normalise: Literal["length", "mean"] | None = option(
        "Divide each row by its length or its mean, so that only its shape counts.", default=None
    )
    sample_weight: str | None = option(
        "The column that contains each row's weight.", "COLUMN", default=None
    )
    smooth: float | None = option(
        "Blend each polygon's features with the mean of the polygons that touch it. WEIGHT, from 0 "
        "to 1, is the neighbours' part.",
        "WEIGHT",
        default=None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smooth is not None and not (
            isinstance(self.smooth, Real) and 0 <= self.smooth <= 1
        ):
            raise UserError(
                t"{Option('smooth')} must be a number from 0 to 1, not {self.smooth!r}."
            )
