"""The options for reading inputs, which `ingest` and `predict` share."""

from collections.abc import Mapping
from typing import Literal

from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.options.base import (
    REPEATABLE,
    CommandLine,
    Converted,
    Options,
    option,
    option_class,
)
from urbanchunks.options.converters import (
    Assignments,
    Location,
    Locations,
    NameList,
    NodataValue,
    RowCondition,
    parse_conditions,
    parse_encoding,
    parse_join_keys,
    parse_layer_nodata,
    parse_layers,
    parse_names,
    parse_nodata,
    to_locations,
    to_optional_string,
)
from urbanchunks.options.units import ZUnit
from urbanchunks.validation import validate_positive

type OutlierMode = Literal["drop", "keep"]


def _resolve_outlier_mode(mode: OutlierMode | None) -> OutlierMode:
    return "drop" if mode is None else mode


def _parse_header(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@option_class
class InputOptions(Options):
    """How to read any input."""

    help_group = "reading any input"

    columns: Converted[NameList, tuple[str, ...]] = option(
        "The columns, bands or terrain features to use. In every list of names, a string is a line "
        "of CSV, and a table's names may be globs.",
        "A,B",
        default=(),
        converter=parse_names,
    )
    nodata: Converted[float | str | None, NodataValue | None] = option(
        "An additional value that means missing. With none, every number is data.",
        "NUMBER|none",
        default=None,
        converter=parse_nodata,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.columns)) < len(self.columns):
            raise UserError(t"{Option('columns')} names a column twice.")


@option_class
class SurfaceInputOptions(Options):
    """How to read rasters and point clouds."""

    help_group = "reading rasters and clouds"

    dtm: Converted[Locations | None, list[Location] | None] = option(
        "Ground models. Without any, the ground is estimated.",
        "INPUT",
        default=None,
        converter=to_locations,
        cli=REPEATABLE,
    )
    layer: Converted[Assignments[Locations | None], Mapping[str, list[Location] | None]] = option(
        t"Rasters to add to the features, as in {Option('layer', {'ndvi': 'ndvi.tif'})}, or a "
        t"point cloud's own intensity or rgb.",
        "NAME=INPUT|intensity|rgb",
        default=(),
        converter=parse_layers,
        cli=REPEATABLE,
    )
    layer_nodata: Converted[Assignments[float | str], Mapping[str, NodataValue]] = option(
        "Each layer's value that means missing.",
        "NAME=NUMBER|none",
        default=None,
        converter=parse_layer_nodata,
        cli=REPEATABLE,
    )
    area: Location | tuple[float, float, float, float] | None = option(
        "Keep only these polygons, in any CRS, or this bounding box, in the map's CRS.",
        "FILE|XMIN,YMIN,XMAX,YMAX",
        default=None,
    )
    step: float | None = option(
        "The distance between samples, in metres. By default every cell is a sample.",
        "METRES",
        default=None,
    )
    crs: Converted[object, str | None] = option(
        "The CRS of files that have none. Other files are reprojected to it.",
        "CRS",
        default=None,
        converter=to_optional_string,
    )
    z_unit: ZUnit | None = option("The unit of the heights, overriding the files'.", default=None)
    rgb_depth: Literal["8-bit", "16-bit"] | None = option(
        "The bit depth of the colours of clouds that have no value above 255.", default=None
    )
    outliers: Converted[OutlierMode | None, OutlierMode] = option(
        "What to do with isolated points, and with single-cell pits in rasters.",
        default="drop",
        converter=_resolve_outlier_mode,
    )
    overlaps: Literal["check", "accept"] | None = option(
        t"By default, the values of overlapping and adjacent inputs are compared. With accept, "
        t"the inputs are one mosaic and {Option('dtm')} is its ground, whatever their values.",
        default=None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step is not None:
            validate_positive(t"{Option('step')}, in metres,", self.step)


@option_class
class TableInputOptions(Options):
    """How to read tables."""

    help_group = "reading tables"

    keep: Converted[NameList, tuple[str, ...]] = option(
        "The key columns, which are written beside the labels.",
        "A,B",
        default=(),
        converter=parse_names,
    )
    where: Converted[Assignments[NameList | int], tuple[RowCondition, ...]] = option(
        "Keep only the rows whose cell in this column matches one of the globs. If it is repeated, "
        "a row must meet every condition.",
        "COLUMN=GLOB[,GLOB]",
        default=(),
        converter=parse_conditions,
        cli=REPEATABLE,
    )
    join: Converted[str | tuple[str, str] | None, tuple[str, str] | None] = option(
        "Put the tables side by side, matching the first one's KEY to the others'.",
        "KEY[=KEY]",
        default=None,
        converter=parse_join_keys,
    )
    header: int | str | None = option(
        "The line of the column names, from 1, or none. 4:6 also says that data starts on line 6.",
        "ROW[:ROW]|none",
        default=None,
        cli=CommandLine(parse=_parse_header),
    )
    footer: int | None = option(
        "The number of trailing lines that are not data.", "N", default=None
    )
    gaps: Converted[NameList, tuple[str, ...]] = option(
        "Additional strings or numbers that mean missing.", "A,B", default=(), converter=parse_names
    )
    delimiter: str | None = option("The character between cells.", "C", default=None)
    decimal: Literal[".", ","] | None = option("The decimal separator.", default=None)
    sheet: str | None = option(
        "A workbook's sheet, or a vector file's layer.", "NAME", default=None
    )
    encoding: str | None = option(
        "The text encoding of CSV and vector attribute files. By default it is detected.",
        "NAME",
        default=None,
        converter=parse_encoding,
    )
