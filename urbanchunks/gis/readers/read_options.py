"""User options for reading a raster or a point cloud."""

from dataclasses import dataclass

from urbanchunks.errors import UserError
from urbanchunks.gis.crs import get_vertical_unit_m
from urbanchunks.gis.units import METRES_PER_Z_UNIT, parse_z_unit_m
from urbanchunks.messages import Option

_UNSPECIFIED_UNITS = ("", "none", "unknown", "unspecified", "n/a")


@dataclass(frozen=True)
class SurfaceReadOptions:
    """How to read one input."""

    scratch_directory: str = ""  # a private directory for decoded chunks
    is_elevation: bool = True
    nodata: float | str | None = None  # a value, "none", or None if unspecified
    columns: tuple[str, ...] = ()
    crs: str | None = None
    z_unit: str | None = None
    reads_colour: bool = False  # whether a cloud's colours are read
    # whether a store that was subsampled with `step` is rejected
    requires_full_resolution: bool = False
    layer_name: str = ""  # the name that `--layer` gave it, if any

    def resolve_z_unit_m(self, unit: str | None, crs: str | None, name: object) -> float | None:
        """Return the height unit in metres, from the user, the file or the CRS, in that order."""
        if not self.is_elevation:
            return None
        if self.z_unit:
            return METRES_PER_Z_UNIT[self.z_unit]
        if unit is None or unit.strip().lower() in _UNSPECIFIED_UNITS:
            return get_vertical_unit_m(crs)
        if unit_m := parse_z_unit_m(unit):
            return unit_m
        raise UserError(
            t"{name} has values in {unit!r}, which is not a known unit of height. Give the unit "
            t"with {Option('z_unit')}. If the values are not heights, use "
            t"{Option('features', 'bands')} or {Option('layer')}."
        )
