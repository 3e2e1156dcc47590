"""The arguments of `demo`."""

from urbanchunks.api.arguments.shared import (
    OutputOptions,
    ReportOptions,
)
from urbanchunks.options.base import (
    option,
    option_class,
)
from urbanchunks.options.converters import Location


@option_class
class DemoArguments(ReportOptions, OutputOptions):
    """The parameters of the function, and the arguments of the command."""

    output: Location = option("The directory to write.", "DIR", default="demo", kw_only=False)
