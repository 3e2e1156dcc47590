"""The options of `ingest`, for every kind of input."""

from dataclasses import fields

from urbanchunks.gis.ingest.options import SurfaceOptions
from urbanchunks.options.base import Options, option_class
from urbanchunks.tables.options import TableOptions


def _list_exclusive_options(owner: type[Options], other: type[Options]) -> tuple[str, ...]:
    """Return the options of `owner` that `other` lacks, and that are unset by default."""
    shared_fields = fields(other)
    return tuple(f.name for f in fields(owner) if f not in shared_fields and not f.default)


TABLE_OPTION_NAMES = _list_exclusive_options(TableOptions, SurfaceOptions)
SURFACE_OPTION_NAMES = _list_exclusive_options(SurfaceOptions, TableOptions)


@option_class
class IngestOptions(SurfaceOptions, TableOptions):
    """How to turn inputs into samples."""
