"""The registry of feature families. A new family needs a module here and a registry entry."""

from urbanchunks.errors import UserError
from urbanchunks.gis.features.bands import BandsFamily
from urbanchunks.gis.features.base import FeatureFamily
from urbanchunks.gis.features.elevation import ElevationFamily, RowsFamily
from urbanchunks.gis.features.form import UrbanFormFamily
from urbanchunks.gis.features.neighbourhood import NeighbourhoodFamily
from urbanchunks.gis.features.terrain import TerrainFamily
from urbanchunks.messages import Option

_FAMILIES: tuple[type[FeatureFamily], ...] = (
    TerrainFamily,
    ElevationFamily,
    NeighbourhoodFamily,
    UrbanFormFamily,
    BandsFamily,
    RowsFamily,
)


def get_feature_family(spec: str) -> type[FeatureFamily]:
    """Return the family that a `--features` value names, once its argument is checked."""
    name, _, argument = str(spec).partition(":")
    for family in _FAMILIES:
        if family.name == name:
            family.validate_argument(argument)
            return family
    valid_specs = ", ".join(family.usage for family in _FAMILIES)
    raise UserError(t"{Option('features')} must be one of {valid_specs}, not {spec!r}.")
