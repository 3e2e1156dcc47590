"""The arguments of `info`."""

from urbanchunks import defaults
from urbanchunks.options.base import (
    OPTIONAL_POSITIONAL,
    option,
    option_class,
)
from urbanchunks.options.converters import Location
from urbanchunks.options.resources import ResourceOptions


@option_class
class InfoArguments(ResourceOptions):
    """The parameters of the function, and the arguments of the command."""

    path: Location = option(
        "The store or result to describe.",
        "STORE|RESULT",
        default=defaults.STORE,
        kw_only=False,
        cli=OPTIONAL_POSITIONAL,
    )
    verify: bool = option(
        "Also verify every file's checksum. An edited legend is not an error.", default=False
    )
