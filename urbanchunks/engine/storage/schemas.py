"""The schemas of `manifest.json`, and of the parts that `model.json` and `run.json` share with it.

Every stored key is explicit, so renaming an attribute changes no file. The order of the fields,
and the distinction between tuples and lists, are part of a store's fingerprint.
"""

import math
import re
import sys
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, field

from urbanchunks.engine.storage.encoding import PACKED_DTYPE, Compression
from urbanchunks.options.features import AggregateName, TimePart

# `float` alone would convert 2 to 2.0, and change a fingerprint.
type Number = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | float
type PositiveInt = Annotated[int, Meta(ge=1, le=2**62)]
type FiniteFloat = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
type PositiveFloat = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
type Shape = Annotated[tuple[PositiveInt, ...], Meta(min_length=1, max_length=3)]

_NUMERIC_DTYPE = re.compile(r"[<>|]?([iu][1248]|f[248])")


def check_length(key: str, length: int, expected: int) -> None:
    """Raise ValueError unless the array at `key` has the expected length."""
    if length != expected:
        raise ValueError(f"`{key}` has length {length}, expected {expected}")


class HeaderSchema(Struct):
    """The key that is read first, because it selects the schema of the others."""

    version: PositiveInt = field(name="format_version")


class GridSchema(Struct, forbid_unknown_fields=True):
    """A `Grid`, with its fields in the same order."""

    west: Number = field(name="west")
    north: Number = field(name="north")
    cell_x: Number = field(name="cell_x")
    cell_y: Number = field(name="cell_y")
    rows: PositiveInt = field(name="rows")
    columns: PositiveInt = field(name="columns")
    crs: str | None = field(name="crs")
    unit_m: Number = field(name="unit_m")

    def __post_init__(self) -> None:
        if not (math.isfinite(self.west) and math.isfinite(self.north)):
            raise ValueError("`west` and `north` must be finite")
        if not all(0 < length < math.inf for length in (self.cell_x, self.cell_y, self.unit_m)):
            raise ValueError("`cell_x`, `cell_y` and `unit_m` must be finite and > 0")


class ArraySchema(Struct, omit_defaults=True):
    """A `ChunkedArray`. Each chunk's file name maps to its size, checksum and valid count."""

    shape: Shape = field(name="shape")
    chunks: Shape = field(name="chunks")
    dtype: str = field(name="dtype")
    order: Literal["C", "F"] = field(name="order")
    chunk_infos: dict[str, tuple[int, str, int]] = field(name="listed")
    compression: Compression | None = field(name="compression", default=None)
    packing: tuple[PositiveFloat, float, str] | None = field(name="packing", default=None)
    # Whether an integer `dtype` has no nodata value. Otherwise that is its maximum.
    is_complete: bool = field(name="complete", default=False)

    def __post_init__(self) -> None:
        check_length("chunks", len(self.chunks), len(self.shape))
        if not _NUMERIC_DTYPE.fullmatch(self.dtype):
            raise ValueError(f"`dtype` must be an integer or float type, got {self.dtype!r}")
        if self.packing and self.dtype != PACKED_DTYPE:
            raise ValueError(f"`packing` requires the dtype {PACKED_DTYPE}, got {self.dtype!r}")
        chunk_count = np.ceil(np.divide(self.shape, self.chunks)).prod()
        if len(self.chunk_infos) > chunk_count:
            raise ValueError("`listed` has more chunks than `shape` and `chunks` allow")


class GroupKey(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A column whose values, or a part of whose timestamps, define groups or a pivot."""

    column: str = field(name="column")
    part: TimePart | None = field(name="part", default=None)
    is_day_first: bool | None = field(name="day_first", default=None)  # in dates such as 1/2/2024
    time_zone: str | None = field(name="time_zone", default=None)  # that instants are converted to

    @property
    def name(self) -> str:
        """The name of the derived column."""
        return f"{self.column}_{self.part}" if self.part else self.column


class Grouping(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How rows are aggregated: a sample for each group, and features for each pivot value."""

    keys: Annotated[tuple[GroupKey, ...], Meta(min_length=1)] = field(name="keys")
    pivot: GroupKey | None = field(name="pivot")
    aggregate: AggregateName = field(name="aggregate")
    values: tuple[str, ...] = field(name="values", default=())  # the aggregated columns
    pivot_values: tuple[str, ...] = field(name="pivot_values", default=())
    # The columns and globs that selected the rows within each group.
    conditions: tuple[tuple[str, tuple[str, ...]], ...] = field(name="where", default=())

    @property
    def all_keys(self) -> tuple[GroupKey, ...]:
        """The keys, and then any pivot."""
        return (*self.keys, self.pivot) if self.pivot else self.keys


class PreprocessingSchema(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A `Preprocessing`, with its fields in the same order."""

    columns: tuple[str, ...] = field(name="columns")
    n_unnamed: int | None = field(name="n_unnamed")
    keys: tuple[str, ...] = field(name="keys")
    weight_column: str | None = field(name="weight")
    decimal_separator: str | None = field(name="decimal")
    nodata: Number | str | None = field(name="nodata")
    missing_tokens: tuple[str, ...] = field(name="gap_words")
    nodata_values: tuple[Number, ...] = field(name="marks")
    uses_default_nodata: bool = field(name="usual_marks")
    nodata_exceptions: dict[str, list[Number]] = field(name="real_values")
    log_columns: tuple[str, ...] = field(name="logs")
    normalise: Literal["length", "mean"] | None = field(name="normalise")
    lower_bounds: tuple[Number, ...] = field(name="lows")
    upper_bounds: tuple[Number, ...] = field(name="highs")
    missing_policy: Literal["skip", "marginalise", "fill"] = field(name="missing")
    fill_values: tuple[Number, ...] = field(name="fills")
    imputed_columns: tuple[str, ...] = field(name="filled", default=())
    has_incomplete_rows: bool = field(name="incomplete", default=False)
    outlier_bounds: dict[str, tuple[Number | None, Number | None]] = field(
        name="outlier_bounds", default_factory=dict
    )
    units: dict[str, str] | None = field(name="units", default=None)
    join_keys: tuple[str, str] | None = field(name="join", default=None)
    categories: dict[str, tuple[str, ...]] = field(name="categories", default_factory=dict)
    grouping: Grouping | None = field(name="grouping", default=None)

    def __post_init__(self) -> None:
        check_length("highs", len(self.upper_bounds), len(self.lower_bounds))
        if self.lower_bounds:
            check_length("lows", len(self.lower_bounds), len(self.columns))
        if self.fill_values or self.imputed_columns or self.has_incomplete_rows:
            check_length("fills", len(self.fill_values), len(self.columns))
        if not self.outlier_bounds.keys() <= set(self.columns):
            raise ValueError("`outlier_bounds` has a key that is not in `columns`")


class RecipeSchema(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A `Recipe`. A key whose value does not apply is omitted."""

    feature_spec: str = field(name="features")
    input_kind: str = field(name="input")
    resolution_m: Number | None = field(name="resolution_m", default=None)
    step_m: Number | None = field(name="step_m", default=None)
    native_m: Number | None = field(name="native_m", default=None)
    revision: int = field(name="revision", default=0)
    layers: dict[str, list[str]] = field(name="layers", default_factory=dict)
    preprocessing: PreprocessingSchema | None = field(name="rows", default=None)
    smoothing_weight: Annotated[float, Meta(gt=0, le=1)] | None = field(name="smooth", default=None)


class FeaturesSchema(Struct):
    """The keys that manifests and models share."""

    names: Annotated[list[str], Meta(min_length=1)] = field(name="features")
    scale: list[Number] = field(name="scale")
    recipe: RecipeSchema = field(name="recipe")

    def __post_init__(self) -> None:
        check_length("scale", len(self.scale), len(self.names))
        if not all(map(math.isfinite, self.scale)):
            raise ValueError("`scale` must be finite")


class GeometrySchema(Struct):
    """The geometry column among a table's keys."""

    column: str = field(name="column")
    crs: str | None = field(name="crs")
    geometry_type: str = field(name="kind")


class KeysSchema(Struct):
    """A table's key columns. Each part is a file's name, size and checksum."""

    names: list[str] = field(name="names")
    parts: list[tuple[str, int, str]] = field(name="parts")
    writes_parquet: bool = field(name="parquet")
    geometry: GeometrySchema | None = field(name="geometry")


class ManifestSchema(FeaturesSchema, kw_only=True):
    """`manifest.json`, without its header and file inventory. Version 1 has no sketch or keys."""

    grid: GridSchema | None = field(name="grid")
    sources: list[str] = field(name="sources")
    notes: list[str] = field(name="notes")
    sketch: dict[str, ArraySchema] = field(name="sketch", default_factory=dict)
    keys: KeysSchema | None = field(name="keys", default=None)
    arrays: dict[str, ArraySchema] = field(name="arrays")

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = _get_shape(self.arrays, "features")
        if self.grid and len(shape) == 3:
            _check_shape("features", shape, (len(self.names), self.grid.rows, self.grid.columns))
        else:
            _check_shape("features", shape, (shape[0], len(self.names)))
        if self.recipe.smoothing_weight:
            _check_shape("smoothed", _get_shape(self.arrays, "smoothed"), shape)


class LegendEntrySchema(Struct):
    """An entry of a model's `legend`, or the corresponding keys of a run's cluster."""

    description: str = field(name="description")
    colour: Annotated[str, Meta(pattern=r"^#[0-9a-fA-F]{6}\Z")] = field(name="colour")
    name: str | None = field(name="name", default=None)


class LabelMapSchema(Struct):
    """The keys of `run.json` that describe its label map."""

    arrays: dict[str, ArraySchema] = field(name="arrays")
    grid: GridSchema | None = field(name="grid")
    legend: Annotated[list[LegendEntrySchema], Meta(min_length=1)] = field(name="clusters")
    k: int = field(name="k")

    def __post_init__(self) -> None:
        check_length("clusters", len(self.legend), self.k)
        shape = _get_shape(self.arrays, "labels")
        _check_shape(
            "labels", shape, (self.grid.rows, self.grid.columns) if self.grid else shape[:1]
        )
        if memberships := self.arrays.get("memberships"):
            expected = (self.k, *shape) if self.grid else (*shape, self.k)
            _check_shape("memberships", memberships.shape, expected)


class Version1ExtentSchema(Struct):
    """The keys of a version 1 `run.json` that describe its grid."""

    shape: tuple[PositiveInt, PositiveInt] = field(name="shape")
    cell_m: tuple[PositiveFloat, PositiveFloat] = field(name="cell_m")


class SpatialReferenceSchema(Struct):
    """The attributes of a zarr group's `spatial_ref` coordinate."""

    transform: Annotated[str, Meta(pattern=r"^(-?\d+(\.\d+)?(e[-+]\d+)?( |$)){6}$")] = field(
        name="GeoTransform"
    )
    crs: str | None = field(name="crs_wkt", default=None)


def _get_shape(arrays: dict[str, ArraySchema], name: str) -> tuple[int, ...]:
    if name not in arrays:
        raise ValueError(f"`arrays` is missing the required key `{name}`")
    return arrays[name].shape


def _check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(
            f"`arrays.{name}.shape` is {shape}, but `grid` and the other keys imply {expected}"
        )
