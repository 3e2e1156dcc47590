"""The arguments of `assess`."""

from collections.abc import Sequence

from urbanchunks.api.arguments.shared import (
    AccuracyOptions,
    OutputOptions,
    ReportOptions,
)
from urbanchunks.options.base import (
    POSITIONAL,
    CommandLine,
    option,
    option_class,
)
from urbanchunks.options.converters import Location


@option_class
class AssessArguments(AccuracyOptions, ReportOptions, OutputOptions):
    """The parameters of the function, and the arguments of the command."""

    result: Location = option("A result directory.", "RESULT", kw_only=False, cli=POSITIONAL)
    truth: Location | Sequence[Location] = option(
        "Polygons or points with a class field, class rasters, classified clouds, or a result.",
        "TRUTH",
        kw_only=False,
        cli=CommandLine(nargs="+"),
    )
    zones: Location | None = option(
        "Polygons in which to adjust each class's area, from the reference points inside them.",
        "FILE",
        default=None,
    )
    output: Location | None = option(
        "A directory in which to write the figures and a report.", "DIR", default=None
    )
