"""The arguments of `ingest`."""

from urbanchunks import defaults
from urbanchunks.api.arguments.shared import (
    OutputOptions,
)
from urbanchunks.options.base import (
    CommandLine,
    option,
    option_class,
)
from urbanchunks.options.converters import Location
from urbanchunks.options.features import FeatureOptions, SurfaceFeatureOptions, TableFeatureOptions
from urbanchunks.options.inputs import InputOptions, SurfaceInputOptions, TableInputOptions


@option_class
class IngestArguments(
    FeatureOptions,
    SurfaceFeatureOptions,
    TableFeatureOptions,
    InputOptions,
    SurfaceInputOptions,
    TableInputOptions,
    OutputOptions,
):
    """The parameters of the function, and the arguments of the command."""

    inputs: object = option(
        "Files, directories, globs, zips, URLs or stores. In Python, also a pandas or dask "
        "DataFrame, an array of shape (n_samples, n_features), a scipy sparse matrix, or an xarray "
        "with x and y.",
        "INPUT",
        default="data",
        kw_only=False,
        cli=CommandLine(is_positional=True, nargs="*"),
    )
    output: Location = option("The store to write.", "STORE", default=defaults.STORE, kw_only=False)
