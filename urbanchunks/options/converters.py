"""Converters from the accepted forms of an option's value to its canonical form."""

import codecs
import csv
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from urbanchunks.errors import UserError
from urbanchunks.messages import Option

type Location = str | os.PathLike[str]
type Locations = Location | Iterable[Location]
type NameList = str | Iterable[str] | None  # a string is a line of CSV
type RowCondition = tuple[str, tuple[str, ...]]  # a column, and the globs that it may match
type NodataValue = float | Literal["none"]
type Assignments[T] = Mapping[str, T] | Iterable[str] | None  # strings are NAME=VALUE


def to_list(values: object) -> list[Any]:
    """Return one value or several as a list. A set is sorted, as its order varies by process."""
    if isinstance(values, set | frozenset):
        return sorted(values, key=str)
    return list(values) if isinstance(values, list | tuple | Iterator) else [values]


def to_locations(locations: Locations | None) -> list[Location] | None:
    """Return one location or several as a list, or None if there are none."""
    return to_list(locations) if locations else None


def to_optional_string(value: object) -> str | None:
    """Return the string form of a value that is not None."""
    return None if value is None else str(value)


def parse_names(names: NameList) -> tuple[str, ...]:
    """Return the names in an iterable or in a line of CSV."""
    if isinstance(names, str):
        return tuple(cell.strip() for cell in next(csv.reader([names], skipinitialspace=True), []))
    return () if names is None else tuple(to_list(names) if isinstance(names, set) else names)


def parse_nodata(value: float | str | None) -> NodataValue | None:
    """Return a nodata value as a float, unless it is None or "none"."""
    if value is None:
        return None
    return "none" if value == "none" else float(value)


def parse_encoding(name: str | None) -> str | None:
    """Return the canonical name of a text encoding."""
    if name is None:
        return None
    try:
        "".encode(name)  # `codecs.lookup` also accepts binary codecs, such as hex
        return codecs.lookup(name).name
    except LookupError:
        raise UserError(
            t"{Option('encoding')} must be a text encoding such as utf-8 or cp1252, got {name!r}."
        ) from None


def parse_assignments[T](assignments: Assignments[T]) -> Mapping[str, T | str]:
    """Return the items of a mapping, of (name, value) pairs, or of NAME=VALUE strings."""
    if assignments is None or isinstance(assignments, Mapping):
        return dict(assignments or {})
    items = to_list(assignments) if isinstance(assignments, str | set) else list(assignments)
    return dict(item.rsplit("=", 1) if isinstance(item, str) else item for item in items)


def parse_conditions(conditions: Assignments[NameList | int]) -> tuple[RowCondition, ...]:
    """Return each column with its globs, from a mapping or from strings such as `code=E*,W*`."""
    items = conditions.items() if isinstance(conditions, Mapping) else to_list(conditions or ())
    pairs = (item.split("=", 1) if isinstance(item, str) else item for item in items)
    return tuple(
        (
            name.strip(),
            tuple(map(str, parse_names(globs) if isinstance(globs, str) else to_list(globs)))
            or ("",),
        )
        for name, globs in pairs
    )


def parse_join_keys(keys: str | tuple[str, str] | None) -> tuple[str, str] | None:
    """Return the first table's key and the others', from a pair, `KEY` or `KEY=KEY`."""
    if keys is None:
        return None
    names = [name.strip() for name in keys.split("=")] if isinstance(keys, str) else list(keys)
    first, other = names * 2 if len(names) == 1 else names
    if not (first and other):
        raise ValueError(keys)
    return first, other


def parse_importance(factors: Assignments[float]) -> dict[str, float]:
    """Return each feature's or layer's factor."""
    items = parse_assignments(factors).items()
    return {name: float(factor) if isinstance(factor, str) else factor for name, factor in items}


def parse_layer_nodata(values: Assignments[float | str]) -> dict[str, NodataValue]:
    """Return each layer's nodata value."""
    nodata = {name: parse_nodata(value) for name, value in parse_assignments(values).items()}
    return {name: value for name, value in nodata.items() if value is not None}


def parse_layer_types(types: Assignments[str]) -> Mapping[str, str]:
    """Return each layer's type."""
    return parse_assignments(types)


def parse_layers(layers: Assignments[Locations | None]) -> dict[str, list[Location] | None]:
    """Return each layer's inputs. A point cloud's own attribute, such as `rgb`, has None."""
    if isinstance(layers, Mapping):
        return {name: None if value is None else to_list(value) for name, value in layers.items()}
    inputs_by_name: dict[str, list[Location]] = {}
    for assignment in to_list(() if layers is None else layers):
        name, _, location = str(assignment).partition("=")
        inputs_by_name.setdefault(name, []).extend([location] if location else [])
    return {name: inputs or None for name, inputs in inputs_by_name.items()}


def parse_classes(classes: Assignments[Iterable[object]]) -> Mapping[str, Iterable[object]] | None:
    """Return each class's members, from a mapping or from strings such as `tree=1,5`."""
    if classes is None:
        return None
    if isinstance(classes, Mapping):
        return {
            name: [*members]
            if isinstance(members, Iterable) and not isinstance(members, str)
            else [members]
            for name, members in classes.items()
        }
    members_by_name: dict[str, list[str]] = {}
    for assignment in to_list(classes):
        name, _, members = str(assignment).partition("=")
        if not (name.strip() and members):
            raise ValueError(assignment)
        cells = next(csv.reader([members], skipinitialspace=True))
        members_by_name.setdefault(name.strip(), []).extend(cells)
    return members_by_name
