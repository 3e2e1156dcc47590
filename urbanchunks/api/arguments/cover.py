"""The arguments of `cover`."""

from urbanchunks import defaults
from urbanchunks.api.arguments.shared import (
    OutputOptions,
    ReferenceOptions,
    ReportOptions,
    ZoneOptions,
)
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.options.base import (
    OPTIONAL_POSITIONAL,
    option,
    option_class,
)
from urbanchunks.options.converters import Location
from urbanchunks.validation import validate_positive


@option_class
class CoverArguments(ZoneOptions, ReferenceOptions, ReportOptions, OutputOptions):
    """The parameters of the function, and the arguments of the command."""

    store: Location = option(
        "A store made from height rasters or point clouds, with its ground.",
        "STORE",
        default=defaults.STORE,
        kw_only=False,
        cli=OPTIONAL_POSITIONAL,
    )
    output: Location = option(
        "The result directory to write.", "RESULT", default="cover", kw_only=False
    )
    train: Location | None = option(
        "Reference points with a class field, to adapt the model to. About 50 are enough.",
        "POINTS",
        default=None,
    )
    buildings: Location | None = option(
        "Known building footprints, whose cells are mapped as building.", "POLYGONS", default=None
    )
    tree_height: float = option(
        "The least height of a tree. Lower plants are mapped as low.",
        "METRES",
        default=defaults.TREE_HEIGHT_M,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_positive(Option("tree_height"), self.tree_height)
        for name in ("field", "classes"):
            if getattr(self, name) is not None and self.train is None:
                raise UserError(
                    t"{Option(name)} applies to {Option('train')}, which was not given."
                )
