"""Options that several commands share."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from urbanchunks.messages import Option
from urbanchunks.options.base import CommandLine, Converted, Options, option, option_class
from urbanchunks.options.converters import Assignments, Location, parse_classes
from urbanchunks.options.resources import ResourceOptions

if TYPE_CHECKING:
    import numpy as np


@option_class
class OutputOptions(ResourceOptions):
    """The options of every command that writes an output."""

    help_group = ResourceOptions.help_group

    force: bool = option("Replace an existing output.", default=False)


@option_class
class ReportOptions(Options):
    """The options of every command that writes a report."""

    title: str | None = option("The title of report.html.", "TEXT", default=None)


@option_class
class InitOptions(Options):
    """The initial centres."""

    help_group = "fitting"

    init: Location | np.ndarray | None = option(
        "Initial centres of shape (k, n_features), in the features' units: a model, a .npy file "
        "or, in Python, an array.",
        "MODEL.json|CENTRES.npy",
        default=None,
    )


@option_class
class MembershipOptions(Options):
    """Whether to write soft labels."""

    memberships: bool = option(
        "Also write FCM's memberships, or a mixture's probabilities.", default=False
    )


@option_class
class ZoneOptions(Options):
    """The polygons of zonal statistics."""

    zones: Location | None = option(
        "Polygons in which to sum each label's area and fraction.", "FILE", default=None
    )


@option_class
class ZoneLayerOptions(ZoneOptions):
    """The zones and their layer, for a command that has no other use for `sheet`."""

    sheet: str | None = option(
        t"The layer of {Option('zones')}, if the file has several.", "NAME", default=None
    )


@option_class
class ReferenceOptions(Options):
    """How to read reference data."""

    field: str | None = option(
        "The field, band or attribute of the reference data that contains the class.",
        "NAME",
        default=None,
    )
    sheet: str | None = option(
        "The layer of a vector file that has several. It applies to the reference data if that "
        "has it, and otherwise to the footprints or the zones.",
        "NAME",
        default=None,
    )
    classes: Converted[Assignments[Iterable[object]], Mapping[str, Iterable[object]] | None] = (
        option(
            "Class names for some of the reference data's codes or classes, such as tree=1,5.",
            "NAME=A,B",
            default=None,
            converter=parse_classes,
            cli=CommandLine(nargs="+", is_repeatable=True),
        )
    )


@option_class
class AccuracyOptions(ReferenceOptions):
    """How to read and weight reference data."""

    unweighted: bool = option(
        "Give reference points equal weights, because they are not a random sample of the map.",
        default=False,
    )
