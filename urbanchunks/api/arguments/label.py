"""The arguments of `label`."""

from collections.abc import Iterable, Mapping, Sequence

from urbanchunks.api.arguments.shared import (
    AccuracyOptions,
    OutputOptions,
    ReportOptions,
    ZoneOptions,
)
from urbanchunks.messages import Option
from urbanchunks.options.base import (
    POSITIONAL,
    CommandLine,
    option,
    option_class,
)
from urbanchunks.options.converters import Location

TRUTH_OPTION = Option("truth", flag="--from")


@option_class
class LabelArguments(AccuracyOptions, ZoneOptions, ReportOptions, OutputOptions):
    """The parameters of the function, and the arguments of the command."""

    result: Location = option("A result directory.", "RESULT", kw_only=False, cli=POSITIONAL)
    output: Location = option("The result directory to write.", "RESULT2", kw_only=False)
    names: Mapping[str, object] | Iterable[str] = option(
        "Each class, its clusters (by number or name) and optionally its colour, such as "
        "trees=3,4:#1f6b47 or, in Python, {'trees': [3, 4]}. Classes are numbered in this order, "
        "and unnamed clusters follow them.",
        "NAME=0,1[:#rrggbb]",
        default=(),
        kw_only=False,
        cli=CommandLine(is_positional=True, nargs="*"),
    )
    truth: Location | Sequence[Location] | None = option(
        "Reference data, as for assess. Each unnamed cluster takes its most frequent class, and "
        "the report shows the accuracy.",
        "TRUTH",
        default=None,
        cli=CommandLine(flag=TRUTH_OPTION.flag, is_repeatable=True),
    )
    overwrite: Location | None = option(
        "Polygons with a class field, or a raster of classes such as an edited labels.tif. Each "
        "labelled cell that it covers takes its class.",
        "POLYGONS|RASTER",
        default=None,
    )
    min_area: float | None = option(
        "Merge each region of fewer square metres into the nearest larger one.", "M2", default=None
    )
