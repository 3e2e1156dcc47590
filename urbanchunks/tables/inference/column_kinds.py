"""Infers the kind of a column of cells: numbers, identifiers, dates, booleans, lists or text."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from urbanchunks.engine.storage.units import PERCENT
from urbanchunks.tables.inference.booleans import are_booleans
from urbanchunks.tables.inference.durations import are_durations
from urbanchunks.tables.inference.identifiers import (
    are_numeric_times,
    has_identifier_hint,
    has_identifier_values,
    is_identifier_name,
    is_time_name,
)
from urbanchunks.tables.inference.number_format import (
    NumberFormat,
    find_currency_sign,
    is_number,
    parse_number,
)
from urbanchunks.tables.table import TableColumn

_UNIT_SUFFIX_PATTERN = re.compile(r".*\d(\s+[^\d\s.,][^\s.,]{0,7}|[a-zµ°][^\d\s.,]{0,7})")
_DATE_PATTERN = re.compile(
    r"\d{1,4}([-./])\d{1,2}\1\d{1,4}(?![\d,.])|\d{1,2}:\d\d|\d{1,2}[- ][A-Z][a-z]{2}[- ]\d\d"
)
_DATE_NAME_PATTERN = re.compile(r"(?i)(.*[\W_])?(date|day|datetime|time)([\W_].*)?")
_SERIAL_DATE_RANGE = 32_874, 54_789  # 1990 to 2050, as spreadsheet serial dates
_MAX_EXACT_DIGITS = 15  # that float64 always holds; a longer whole number is a code
# Plain numbers and empty cells, joined by NUL. One match is much faster than one for each cell.
_DECIMALS_PATTERN = re.compile(r"\0*+(?:-?[0-9]++(?:\.[0-9]*+)?+(?:\0++|$))++")
_CENSORED_PATTERN = re.compile(r"[<>≤≥][^<>]+")  # a measurement beyond a detection limit
_CODE_PATTERN = re.compile(r"(?=.*\d)\w[\w ./+-]*")  # such as `136A`, `3+` or `5-9`


def infer_text_column(
    column: TableColumn, cells: Sequence[str], number_format: NumberFormat, *, has_name: bool = True
) -> list[TableColumn]:
    """Return `column` with the kind and notation of `cells`. A column of lists becomes several."""
    kind, unit = classify_cells(column.name if has_name else None, cells, number_format)
    if kind in ("text", "dates"):
        values = {cell for cell in set(cells) if not number_format.is_missing(cell)}
        if are_durations(values):  # without days, they may be times of day
            return [replace(column, kind="number" if kind == "text" else kind, is_duration=True)]
        if are_booleans(values):  # but `F` or `N` alone is more probably a category
            is_letter = len("".join(set(map(str.lower, values)))) == 1
            return [replace(column, kind="text" if is_letter else "number", is_boolean=True)]
        if (length := _find_list_length(values)) > 1:  # R names the rows of a matrix `[1,]`
            return column.expand_list(length)
    if kind == "text" and has_name and has_identifier_hint(column.name):
        kind = "id"
    first_number = next(filter(is_number, cells), "") if kind == "number" else ""
    return [replace(column, kind=kind, unit=unit, currency=find_currency_sign(first_number))]


def classify_cells(
    name: str | None, cells: Sequence[str], number_format: NumberFormat
) -> tuple[str, str]:
    """Return a column's kind, inferred from its first cells, and its unit suffix."""
    is_identifier = name is not None and is_identifier_name(name)
    if not is_identifier and _DECIMALS_PATTERN.fullmatch("\0".join(cells)):
        return _classify_numbers(name, list(filter(None, cells)), number_format), ""
    counts = Counter(cells)
    numbers = {cell: count for cell, count in counts.items() if is_number(cell)}
    tokens = {
        cell: count
        for cell, count in counts.items()
        if cell not in numbers and not number_format.is_missing(cell)
    }
    if not (value_count := sum(numbers.values()) + sum(tokens.values())):
        return "empty", ""
    if 2 * sum(count for cell, count in tokens.items() if _DATE_PATTERN.match(cell)) > value_count:
        return "dates", ""
    if is_identifier:
        return "id", ""
    if 2 * sum(tokens.values()) >= value_count and (unit := _find_common_unit(list(tokens))):
        return "number", unit
    if _is_text(numbers, tokens, has_name=name is not None):
        return "text", ""
    if 2 * sum(count for cell, count in numbers.items() if PERCENT in cell) > sum(numbers.values()):
        return "number", PERCENT
    return _classify_numbers(name, [cell for cell in cells if cell in numbers], number_format), ""


def _is_text(numbers: dict[str, int], tokens: dict[str, int], *, has_name: bool) -> bool:
    """Return whether a column is text, rather than numbers among which `tokens` are errors."""
    words = [token for token in tokens if not _CENSORED_PATTERN.fullmatch(token)]
    word_count = sum(map(tokens.__getitem__, words))
    if 2 * word_count >= sum(numbers.values()) + sum(tokens.values()):
        return True
    if all(number.endswith("-") for number in numbers):  # ranges such as `50-`, or no numbers
        return True
    code_count = sum(tokens[word] for word in words if is_code(word))
    return has_name and 2 * code_count > word_count and all(map(str.isdecimal, numbers))


def is_code(cell: str) -> bool:
    """Return whether `cell`, among whole numbers, makes its column one of codes."""
    return bool(_CODE_PATTERN.fullmatch(cell))


def _classify_numbers(name: str | None, cells: list[str], number_format: NumberFormat) -> str:
    """Return whether numeric cells are measurements, identifiers or serial dates."""
    digits = list(takewhile(bool, map(number_format.extract_integer_digits, cells)))
    if len(digits) == len(cells):
        if any(len(d) > _MAX_EXACT_DIGITS or (d.startswith("0") and d != "0") for d in digits):
            return "id"
        if name and has_identifier_values(name, list(map(int, digits))):
            return "id"
    if name and (_DATE_NAME_PATTERN.fullmatch(name) or is_time_name(name)):
        values = [parse_number(cell, ".") or parse_number(cell, ",") or 0 for cell in set(cells)]
        is_serial = _SERIAL_DATE_RANGE[0] < min(values) <= max(values) < _SERIAL_DATE_RANGE[1]
        if (is_serial and _DATE_NAME_PATTERN.fullmatch(name)) or are_numeric_times(name, values):
            return "dates"
    return "number"


def _find_common_unit(tokens: list[str]) -> str:
    unit_match = _UNIT_SUFFIX_PATTERN.fullmatch(min(tokens))
    unit = unit_match[1] if unit_match else ""
    shared = all(token.endswith(unit) and is_number(token.removesuffix(unit)) for token in tokens)
    return unit if shared else ""


def _find_list_length(cells: set[str]) -> int:
    """Return the common length of lists of numbers such as `[0.5, 1.2]`, or 0 if there is none."""
    if not all(cell[0] + cell[-1] in ("[]", "{}") for cell in cells):  # PostgreSQL writes braces
        return 0
    lists = [cell[1:-1].replace(",", " ").split() for cell in cells]
    is_numeric = all(is_number(item) or item.lower() == "nan" for items in lists for item in items)
    return len(lists[0]) if is_numeric and len(set(map(len, lists))) == 1 else 0
