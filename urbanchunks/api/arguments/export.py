"""The arguments of `export`."""

from urbanchunks.api.arguments.shared import (
    OutputOptions,
    ZoneLayerOptions,
)
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.options.base import (
    POSITIONAL,
    CommandLine,
    option,
    option_class,
)
from urbanchunks.options.converters import Location, Locations
from urbanchunks.options.units import ZUnit


@option_class
class ExportArguments(ZoneLayerOptions, OutputOptions):
    """The parameters of the function, and the arguments of the command."""

    result: Location = option("A result directory.", "RESULT", kw_only=False, cli=POSITIONAL)
    output: Location = option(
        "The file to write, whose suffix is its format: .gpkg, .geojson, .fgb, .shp or .parquet; "
        "for zones also .csv or .xlsx; for points .laz, .las or a directory.",
        "FILE",
        kw_only=False,
    )
    points: Locations | None = option(
        "LAS or LAZ files to copy, with each point's label in the dimension 'cluster'.",
        "CLOUD",
        default=None,
        cli=CommandLine(nargs="+"),
    )
    z_unit: ZUnit | None = option("The unit of the points' heights.", default=None)
    min_area: float | None = option(
        "First merge each region of fewer square metres into its neighbours.", "M2", default=None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        zones, points = Option("zones"), Option("points")
        if self.zones is not None and self.points is not None:
            raise UserError(t"{zones} and {points} are different files. Export one at a time.")
        if self.sheet is not None and self.zones is None:
            raise UserError(t"{Option('sheet')} picks a layer of {zones}, which was not given.")
        if self.z_unit is not None and self.points is None:
            raise UserError(t"{Option('z_unit')} is that of {points}, which was not given.")
