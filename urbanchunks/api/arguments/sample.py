"""The arguments of `sample`."""

from urbanchunks import defaults
from urbanchunks.api.arguments.shared import OutputOptions
from urbanchunks.messages import Option
from urbanchunks.options.base import POSITIONAL, option, option_class
from urbanchunks.options.converters import Location
from urbanchunks.validation import validate_integer


@option_class
class SampleArguments(OutputOptions):
    """The parameters of the function, and the arguments of the command."""

    result: Location = option("A result directory.", "RESULT", kw_only=False, cli=POSITIONAL)
    output: Location = option(
        "The file to write, whose suffix is its format: .gpkg, .geojson, .fgb, .shp or .csv.",
        "POINTS",
        kw_only=False,
    )
    n: int = option(
        "The total number of points. Half are divided among the mapped classes by area, and half "
        "equally.",
        "N",
        default=400,
    )
    seed: int = option(
        "The random seed. The same seed gives the same points.", "N", default=defaults.SEED
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer(Option("n"), self.n, 1)
        validate_integer(Option("seed"), self.seed, 0)
