"""The names under which classes appear in tables and files."""

import re

from urbanchunks.engine.storage.label_map import Legend


def get_class_names(legend: Legend) -> list[str]:
    """Return each label's class name, or `cluster_N` if it has none."""
    return [entry.name or f"cluster_{index}" for index, entry in enumerate(legend)]


def reserve_unique_name(name: str, reserved_names: set[str], prefix: str) -> str:
    """Return `name`, prefixed until it is not in `reserved_names`, and add it there.

    The comparison is case-insensitive, as in a GeoPackage or a spreadsheet.
    """
    while name.casefold() in reserved_names:
        name = prefix + name
    reserved_names.add(name.casefold())
    return name


def normalise_class_name(name: str) -> str:
    """Return `name` in lower case, with separators as single spaces and no trailing "s".

    >>> normalise_class_name("High_Vegetation"), normalise_class_name("Trees")
    ('high vegetation', 'tree')
    """
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip().removesuffix("s")
