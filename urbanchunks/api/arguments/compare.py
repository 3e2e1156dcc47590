"""The arguments of `compare`."""

from collections.abc import Iterable

from urbanchunks import defaults
from urbanchunks.api.arguments.shared import (
    InitOptions,
    OutputOptions,
    ReportOptions,
)
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.options.base import (
    OPTIONAL_POSITIONAL,
    CommandLine,
    option,
    option_class,
)
from urbanchunks.options.converters import Location
from urbanchunks.options.fitting import SolverOptions
from urbanchunks.validation import validate_integer


def _parse_cluster_counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


@option_class
class CompareArguments(InitOptions, SolverOptions, ReportOptions, OutputOptions):
    """The parameters of the function, and the arguments of the command."""

    store: Location = option(
        "A store, a .npy file or a zarr array.",
        "STORE",
        default=defaults.STORE,
        kw_only=False,
        cli=OPTIONAL_POSITIONAL,
    )
    output: Location = option(
        "The directory for compare.csv, compare.json and report.html.",
        "DIR",
        default="comparison",
        kw_only=False,
    )
    k: int | Iterable[int] | None = option(
        t"The numbers of clusters. By default 5, 10, 15, 20 and 25, or the number of "
        t"{Option('init')} centres.",
        "N,N",
        default=None,
        cli=CommandLine(parse=_parse_cluster_counts),
    )
    methods: str | Iterable[str] | None = option(
        "Any of kmeans, fcm, minibatch-fcm, gmm, cosine and dask-ml. By default all but cosine.",
        "A,B",
        default=None,
    )
    paper: bool = option(
        "Compare textbook K-Means and FCM, from shared initial centres, with m = 2.", default=False
    )
    repeats: int = option(
        "Time each fit this many times, and report the median. Naming the fastest takes 3.",
        "N",
        default=1,
    )
    seeds: int = option(
        "Fit with this many seeds, and report the agreement of their labels (adjusted Rand index).",
        "N",
        default=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer(Option("repeats"), self.repeats, 1)
        validate_integer(Option("seeds"), self.seeds, 1)
        if self.seeds > 1 and self.init is not None:
            raise UserError(
                t"{Option('seeds')} cannot be used with {Option('init')}, whose centres already "
                t"fix the start."
            )
