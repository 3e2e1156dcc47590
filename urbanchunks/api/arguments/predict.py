"""The arguments of `predict`."""

from urbanchunks.api.arguments.shared import (
    MembershipOptions,
    OutputOptions,
    ReportOptions,
    ZoneOptions,
)
from urbanchunks.options.base import (
    POSITIONAL,
    CommandLine,
    option,
    option_class,
)
from urbanchunks.options.converters import Location
from urbanchunks.options.inputs import InputOptions, SurfaceInputOptions, TableInputOptions


@option_class
class PredictArguments(
    MembershipOptions,
    ZoneOptions,
    InputOptions,
    SurfaceInputOptions,
    TableInputOptions,
    ReportOptions,
    OutputOptions,
):
    """The parameters of the function, and the arguments of the command."""

    result: Location = option(
        "A result directory, or its model.json.", "RESULT", kw_only=False, cli=POSITIONAL
    )
    store: object = option(
        "A store with the model's features, or any input of ingest. That is prepared as the "
        "model's own input was: columns by name, with the same fills, transforms, cells and "
        "layers.",
        "STORE|INPUT",
        kw_only=False,
        cli=CommandLine(is_positional=True, nargs="+"),
    )
    output: Location = option("The result directory to write.", "RESULT2", kw_only=False)
