"""Checks that a column has one unit in all tables, and in the model that labels them."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.units import PERCENT, are_units_compatible, format_unit
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.tables.column_selection import ColumnSelection
from urbanchunks.tables.table import Table


def find_common_units(tables: Sequence[Table], selection: ColumnSelection) -> dict[str, str]:
    """Return the unit of each feature that has one. Raise `UserError` if the tables disagree."""
    pairs = zip(tables, selection.table_columns, strict=True)
    schemas = {id(columns): (table.file, columns) for table, columns in pairs}.values()
    units = {}
    for name in selection.features:
        files_by_unit = {
            column.currency + column.unit.strip(): file
            for file, columns in schemas
            if (column := columns.get(name)) and column.kind != "empty"
        }
        for pair in combinations(files_by_unit, 2):
            if not are_units_compatible(*pair):
                first, second = (f"{format_unit(unit)} in {files_by_unit[unit]}" for unit in pair)
                raise UserError(
                    t"The column {name!r} has different units: {first}, {second}. Convert it to "
                    t"one unit, or leave it out with {Option('exclude')}."
                )
        if unit := max(files_by_unit, default=""):
            units[name] = unit
    return units


def check_model_units(model: Preprocessing, units: dict[str, str], source: str) -> list[int]:
    """Raise `UserError` unless raw input with these `units` suits `model`.

    Returns the indices of the model's percentages that lack their sign, for `check_no_fractions`.
    """
    if model.units is None:
        return []
    percentages = {name: PERCENT for name in model.columns if model.units.get(name) == PERCENT}
    model.check_units(percentages | units, source)
    return [model.columns.index(name) for name in percentages if name not in units]


def check_no_fractions(
    model: Preprocessing, indices: list[int], rows: np.ndarray, source: str
) -> None:
    """Raise `UserError` if one of the columns `indices` of `rows` has only values from -1 to 1."""
    for j in indices:
        if 0 < np.fmax.reduce(np.abs(rows[:, j]), initial=0) <= 1:
            raise UserError(
                f"The column {model.columns[j]!r} is in % in the model, but {source} has no % "
                "sign and no value over 1, so it may have fractions. Write 0.05 as 5%."
            )
