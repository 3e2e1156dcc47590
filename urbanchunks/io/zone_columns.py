"""The columns of a zone table that `export` writes and `ingest` recognises."""

import re
from collections.abc import Collection

ZONE_TOTAL_COLUMNS = ("area_m2", "mapped_m2", "mapped_share")
# ArcGIS adds these to every layer, as `Shape_Area`, `Shape__Length` or `Shape_Leng`.
_SHAPE_SIZE_PATTERN = re.compile(r"(?i)shape_+(area|len(g(th)?)?)")


def find_zone_size_columns(names: Collection[str]) -> set[str]:
    """Return the columns that a GIS or `export` added for a zone's size or coverage."""
    shape_sizes = set(filter(_SHAPE_SIZE_PATTERN.fullmatch, names))
    if not all(name in names for name in ZONE_TOTAL_COLUMNS):
        return shape_sizes
    classes = (name.removesuffix("_share") for name in names if name.endswith("_share"))
    return {*shape_sizes, *ZONE_TOTAL_COLUMNS, *(f"{name}_m2" for name in classes)}
