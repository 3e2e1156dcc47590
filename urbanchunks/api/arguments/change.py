"""The arguments of `change`."""

import math
from collections.abc import Iterable

from urbanchunks.api.arguments.shared import OutputOptions, ReportOptions, ZoneLayerOptions
from urbanchunks.messages import Option
from urbanchunks.options.base import POSITIONAL, Converted, option, option_class
from urbanchunks.options.converters import Location
from urbanchunks.validation import validate_positive


def _parse_shift(shift: str | Iterable[float] | None) -> tuple[float, ...] | None:
    if shift is None:
        return None
    distances_m = tuple(map(float, shift.split(",") if isinstance(shift, str) else shift))
    if len(distances_m) != 3 or not all(map(math.isfinite, distances_m)):
        raise ValueError(shift)
    return distances_m


@option_class
class ChangeArguments(ZoneLayerOptions, ReportOptions, OutputOptions):
    """The parameters of the function, and the arguments of the command."""

    before: Location = option(
        "The earlier result of cover.", "BEFORE", kw_only=False, cli=POSITIONAL
    )
    after: Location = option("The later result of cover.", "AFTER", kw_only=False, cli=POSITIONAL)
    output: Location = option(
        "The result directory to write.", "RESULT", default="change", kw_only=False
    )
    min_height: float = option(
        "The minimum rise or fall of the surface that counts as change.", "METRES", default=2.0
    )
    min_area: float | None = option(
        "Count each region of change of fewer square metres as unchanged.", "M2", default=None
    )
    shift: Converted[str | Iterable[float] | None, tuple[float, ...] | None] = option(
        "The later survey's offset from the earlier one, in metres. By default it is estimated.",
        "EAST,NORTH,UP",
        default=None,
        converter=_parse_shift,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive(t"{Option('min_height')}, in metres,", self.min_height)
