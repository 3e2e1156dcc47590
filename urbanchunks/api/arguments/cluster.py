"""The arguments of `cluster`."""

from urbanchunks import defaults
from urbanchunks.api.arguments.shared import (
    InitOptions,
    MembershipOptions,
    OutputOptions,
    ReportOptions,
    ZoneLayerOptions,
)
from urbanchunks.messages import Option
from urbanchunks.options.base import (
    CommandLine,
    option,
    option_class,
)
from urbanchunks.options.converters import Location
from urbanchunks.options.fitting import MethodName, SolverOptions


def _parse_cluster_count(text: str) -> int | str:
    return text if text == "auto" or ":" in text else int(text)


@option_class
class ClusterArguments(
    MembershipOptions, ZoneLayerOptions, InitOptions, SolverOptions, ReportOptions, OutputOptions
):
    """The parameters of the function, and the arguments of the command."""

    store: object = option(
        "A store, a .npy file or a zarr array, which is read in place. Any other input of ingest "
        "is first ingested with the defaults.",
        "STORE|INPUT",
        default=defaults.STORE,
        kw_only=False,
        cli=CommandLine(is_positional=True, nargs="*"),
    )
    output: Location = option(
        "The result directory to write.", "RESULT", default="clusters", kw_only=False
    )
    k: int | str | None = option(
        t"The number of clusters, or auto or LOW:HIGH to choose it. By default the number of "
        t"{Option('init')} centres, or {defaults.K}.",
        "N|auto|LOW:HIGH",
        default=None,
        cli=CommandLine(parse=_parse_cluster_count),
    )
    method: MethodName = option("The clustering method.", default="kmeans")
