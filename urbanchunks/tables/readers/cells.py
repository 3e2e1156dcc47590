"""Converts arrays of text cells or of lists to numbers, with errors that locate a bad cell."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from urbanchunks.engine.storage.units import PERCENT
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.messages import Message, Option
from urbanchunks.tables.inference.booleans import replace_booleans
from urbanchunks.tables.inference.column_kinds import is_code
from urbanchunks.tables.inference.durations import parse_durations
from urbanchunks.tables.inference.number_format import (
    NumberFormat,
    ParsedCells,
    build_separator_error,
    find_grouped_cell,
    is_number,
)
from urbanchunks.tables.table import Table, TableColumn

MAX_QUOTED_CHARACTERS = 60  # of a cell or a row, in a message


def group_columns(
    columns: Sequence[TableColumn], get_key: Callable[[TableColumn], Hashable]
) -> list[tuple[list[int], list[TableColumn]]]:
    """Return each group of `columns` with equal keys, as its positions and its columns."""
    groups = defaultdict(list)
    for position, column in enumerate(columns):
        groups[get_key(column)].append(position)
    return [(positions, [columns[j] for j in positions]) for positions in groups.values()]


def parse_numeric_cells(
    table: Table,
    number_format: NumberFormat,
    cells: pa.Array,
    columns: Sequence[TableColumn],
    row_numbers: np.ndarray,
) -> np.ndarray:
    """Parse row-major cells into a (rows, columns) array. The columns have the same `notation`."""
    if field := columns[0].list_field:  # each row then has one cell
        return expand_lists(table, _split_lists(table, cells, field), columns, row_numbers)
    if columns[0].is_boolean:
        cells = replace_booleans(cells)
    if columns[0].is_duration:
        seconds = pa.array(parse_durations(cells), from_pandas=True).cast(pa.string())
        cells = pc.coalesce(
            pc.replace_substring(seconds, ".", number_format.decimal_separator), cells
        )
        number_format = replace(number_format, is_certain=True)
    parsed = number_format.parse_cells(cells, columns[0].unit)
    _check_signs(table, parsed, columns)
    if not number_format.is_certain and number_format.decimal_separator == ".":
        _check_no_grouped_digits(table, cells, len(columns))
    values, invalid_indices = parsed.values.reshape(-1, len(columns)), parsed.invalid_indices
    # A column that began empty may contain text. It is then read as missing, and dropped.
    is_strict = np.array([column.kind != "empty" for column in columns])
    if len(invalid_indices) and not is_strict.all():
        is_strict |= np.isfinite(values).mean(axis=0) > 0.5
    errors = invalid_indices[is_strict[invalid_indices % len(columns)]]
    for index in np.sort(errors[np.unique(errors % len(columns), return_index=True)[1]]):
        row_index, j = divmod(int(index), len(columns))
        if _record_code(table, columns[j], cells[index].as_py().strip(), values[:, j]):
            continue
        location = f"the column {columns[j].name!r}, data row {row_numbers[row_index]}"
        raise _build_cell_error(table, number_format, cells[index].as_py(), location)
    return values


def _record_code(table: Table, column: TableColumn, cell: str, values: np.ndarray) -> bool:
    """Put `cell` in `table.code_cells` and return True, if it is a code among whole `values`."""
    if column.name not in table.code_cells or (values > np.floor(values)).any():
        return False
    if (column.is_boolean or is_code(cell)) and not (is_number(cell) or column.unit):
        table.code_cells[column.name] = cell
    return bool(table.code_cells[column.name])


def _build_cell_error(
    table: Table, number_format: NumberFormat, cell: str, location: str
) -> UserError:
    if not number_format.is_certain and is_number(cell.strip()):
        return UserError(
            t"{table.file} has {cell!r} in {location}, but its first rows do not show which "
            t"separator is the decimal one. Set {Option('decimal')}."
        )
    quoting: Message | str = ""
    if len(cell) > MAX_QUOTED_CHARACTERS:
        cell = f"{cell[:MAX_QUOTED_CHARACTERS]}..."
    elif "," in cell:
        quoted = '"' + cell.strip().replace('"', '""') + '"'
        quoting = Message(f", as {quoted!r},", f", as {shlex.quote(quoted)},")
    return UserError(
        t"{table.file} has {cell!r} in {location}, which is not a number with the decimal "
        t"separator {number_format.decimal_separator!r}. Add it to {Option('gaps')}{quoting} if it "
        t"is a missing value, set {Option('decimal')}, or omit the column with {Option('exclude')}."
    )


def _check_no_grouped_digits(table: Table, cells: pa.Array, column_count: int) -> None:
    """Raise `UserError` if the points in `cells` may all be thousands separators."""
    dotted_cells = cells.filter(pc.match_substring(cells, "."))
    if pc.all(pc.match_substring_regex(dotted_cells, r"^[-+]?[1-9]\d{0,2}\.\d{3}$")).as_py():
        texts = cells.fill_null("").to_pylist()
        for j in range(column_count):
            if cell := find_grouped_cell(texts[j::column_count], "."):
                raise build_separator_error(str(table.file), cell)


def _check_signs(table: Table, parsed: ParsedCells, columns: Sequence[TableColumn]) -> None:
    """Raise `UserError` for a column with several currencies, or percentages and fractions."""
    width = len(columns)
    for j, column in (
        enumerate(columns) if parsed.sign_indices or columns[0].unit == PERCENT else ()
    ):
        rows = {
            sign: indices[indices % width == j] // width
            for sign, indices in parsed.sign_indices.items()
        }
        percent_rows = rows.pop(PERCENT, np.empty(0, int))
        if (len(percent_rows) or column.unit == PERCENT) and not table.read_options.reads_fractions:
            _check_no_fractions(table, column, np.delete(parsed.values[j::width], percent_rows))
        signs = [sign for sign in rows if len(rows[sign])]
        signs = list(dict.fromkeys(filter(None, [column.currency, *signs])))
        if len(signs) > 1:
            raise UserError(
                t"The column {column.name!r} of {table.file} has several currencies: "
                t"{format_names(signs)}. Convert it to one, select rows with {Option('where')}, or "
                t"omit it with {Option('exclude')}."
            )


def _check_no_fractions(table: Table, column: TableColumn, plain_values: np.ndarray) -> None:
    if 0 < (maximum := np.fmax.reduce(np.abs(plain_values), initial=0)) <= 1:
        raise UserError(
            t"The column {column.name!r} of {table.file} has percentages, and also numbers of up "
            t"to {maximum:g} with no % sign, which may be fractions. Write them alike, or omit it "
            t"with {Option('exclude')}."
        )


def _split_lists(table: Table, cells: pa.Array, field: str) -> pa.Array:
    """Parse cells such as `[0.5, 1.2]`. A cell without any digit is a missing list."""
    cells = pc.if_else(pc.match_substring_regex(cells, r"\d"), cells, None)
    items = pc.replace_substring(pc.utf8_trim(cells, "[]{} \t\r\n"), ",", " ")
    try:
        return pc.ascii_split_whitespace(items).cast(pa.list_(pa.float64()))
    except pa.ArrowInvalid as error:
        raise UserError(
            t"Cannot read the lists in the column {field!r} of {table.file}: {error}. Omit it with "
            t"{Option('exclude')}."
        ) from error


def expand_lists(
    table: Table, lists: pa.Array, columns: Sequence[TableColumn], row_numbers: np.ndarray
) -> np.ndarray:
    """Return `columns`, which are positions in `lists`, with NaN for a null or empty list."""
    field = columns[0].list_field
    lengths, length = (
        np.asarray(pc.list_value_length(lists).fill_null(0)),
        table.list_lengths[field],
    )
    for index in np.flatnonzero((lengths != length) & (lengths != 0))[:1]:
        raise UserError(
            t"The lists in the column {field!r} of {table.file} have {length} numbers, but that "
            t"in row {row_numbers[index]} has {lengths[index]}. Omit it with {Option('exclude')}."
        )
    values = np.full((len(lists), length), np.nan, order="F")
    values[lengths > 0] = cast_to_float(lists.flatten()).reshape(-1, length)
    return values[:, [column.list_index for column in columns]]


def cast_to_float(cells: pa.Array) -> np.ndarray:
    """Return numeric cells as floats, with NaN for nulls. Durations become seconds."""
    if pa.types.is_duration(cells.type):
        return np.asarray(cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    return np.asarray(cells if cells.type == pa.float32() else cells.cast(pa.float64(), safe=False))
