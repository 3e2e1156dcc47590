"""Classifies a table's first rows as titles, column names, units or data."""

import re
from collections import Counter
from itertools import accumulate, takewhile

import numpy as np

from urbanchunks.tables.inference.column_kinds import classify_cells
from urbanchunks.tables.inference.number_format import (
    NumberFormat,
    are_suppression_symbols,
    is_number,
    parse_number,
)

TextRow = list[str]

COMMENT_PATTERN = re.compile(r"##?( \D|[\r\n])")  # `#a1` and `# 12 High Street` may be keys

_HEADER_SAMPLE_ROWS = 200  # rows used to find the numeric columns before the header is known
_MAX_UNIT_ROWS = 2  # as data loggers write
_MAX_PREAMBLE_ROWS = 100
_SERIES_SAMPLE_ROWS = 9
_MIN_EVENLY_SPACED_COUNT, _MIN_MONOTONIC_COUNT = (
    5,
    8,
)  # counts of numbers; 8 random numbers are in order with probability 1 in 20,000
_YEAR_PATTERN = re.compile(r"(19|20)\d\d")
_UNIT_PATTERN = re.compile(
    r"(?i)[\[(].*[\])]|\S{0,5}[/%°²³µ£$€]\S{0,6}|[kcm]?[mgl][23]?|ft|ha|min|sec|hr|deg ?[cf]?"
    r"|degrees|pp[mb]|[hk]pa|mbar|[km]?wh?|dba?|[km]ph|gbp|usd|eur"
    r"|count|number|percent|persons|years"
)


def get_row_label(row: TextRow) -> str:
    """Return a row's first cell that is not blank."""
    return next(filter(None, map(str.strip, row)), "")


class HeaderDetector:
    """Classifies rows as header, units or data by their cells in the numeric columns."""

    def __init__(self, rows: list[TextRow], number_format: NumberFormat) -> None:
        self.rows, self.is_missing = rows, number_format.is_missing
        self.sample_rows = rows[len(rows) // 2 :][:_HEADER_SAMPLE_ROWS]
        kinds = [
            classify_cells(None, cells, number_format)
            for cells in zip(*self.sample_rows, strict=True)
        ]
        self.units = {j: unit for j, (kind, unit) in enumerate(kinds) if kind in ("number", "id")}
        self.has_keys = any(kind not in ("number", "empty") for kind, _ in kinds)
        self.key_indices = [
            j
            for j, cells in enumerate(zip(*self.sample_rows, strict=True))
            if j not in self.units and 2 * sum(map(bool, cells)) > len(cells)
        ]
        self.nonempty_column_count = sum(kind != "empty" for kind, _ in kinds)

    def find_first_row(self) -> int:
        """Return the first row that is mostly filled or is data, past any title that looks so."""
        # pandas and R leave the first column, of row names, without a name.
        start = self._find_preamble_end()
        filled = (
            2 * sum(map(bool, row)) > self.nonempty_column_count or all(row[1:] or row)
            for row in self.rows[start:]
        )
        row_index = next(
            (i for i, full in enumerate(filled, start) if full or self.is_data_row(i)), 0
        )
        while row_index + 2 < len(self.rows) and not self.is_data_row(row_index):
            if self._is_name_row(row_index) and COMMENT_PATTERN.match(self.rows[row_index + 1][0]):
                break
            # Below a row of names, a row that counts upward is data, unless it is one of years.
            series = self.is_series_row(row_index + 1) and (
                not self._is_complete_header(row_index) or self._is_year_row(row_index + 1)
            )
            if not (series or self._is_complete_header(row_index + 1)) or self.is_series_row(
                row_index
            ):
                break
            if self._is_suppressed_row(row_index + 1) and all(
                self.rows[row_index][j] for j in self.units
            ):
                break
            row_index += 1
        return row_index

    def _find_preamble_end(self) -> int:
        """Return the start of the last run of rows of names above the data, or 0.

        Above it are comments and key-value lines, which may have numbers.
        """
        indices = range(min(len(self.rows), _MAX_PREAMBLE_ROWS))
        # Until a row has words over all numeric columns, numbers may be those of key-value lines.
        first_words = next(filter(self._is_complete_header, indices[: len(self.rows) // 2]), 0)
        start = first_words if self._are_key_value_lines(first_words) else 0
        data_indices = (
            i for i in indices[start:] if self.is_data_row(i) and self._has_typical_keys(i)
        )
        stop = next(data_indices, len(indices))
        has_names = [False, *map(self._is_name_row, range(stop))]
        return max((i for i in range(stop) if has_names[i + 1] and not has_names[i]), default=0)

    def _are_key_value_lines(self, row_count: int) -> bool:
        """Return whether the first rows each start with a word, and none could be the header."""
        return len(self.units) > 1 and all(
            row[0][:1].isalpha() and not all(row[j] and not is_number(row[j]) for j in self.units)
            for row in self.rows[:row_count]
        )

    def _is_name_row(self, row_index: int) -> bool:
        row = self.rows[row_index]
        follows_comment = row_index > 0 and self.rows[row_index - 1][0].startswith("#")
        # Elsewhere, a row without a first cell may be one of units.
        is_filled = all(row[follows_comment : self.nonempty_column_count])
        if not is_filled or row[0].startswith("#"):
            return False
        if self._has_number(row_index):
            return self.is_series_row(row_index)
        tokens = self._get_numeric_column_cells(row)
        return bool(tokens) and not (
            self._has_unit_symbols(row_index) or self._is_suppressed_row(row_index)
        )

    def is_data_row(self, row_index: int) -> bool:
        """Return whether a row has numbers wherever the rows below do, or fractions in half."""
        numeric_cells = self._get_numeric_column_cells(self.rows[row_index])
        numeric_values = list(filter(is_number, numeric_cells))
        fractions = sum(not cell.isdecimal() for cell in numeric_values)
        mostly = len(numeric_values) == len(numeric_cells) or 2 * fractions >= len(numeric_cells)
        return bool(numeric_cells) and mostly and not self.is_series_row(row_index)

    def is_series_row(self, row_index: int) -> bool:
        """Return whether a row is a series of years, hours or wavelengths, unlike later rows."""
        if self.rows[row_index] in (["", "0"], ["", "0", "1"]):  # as pandas numbers its columns
            return all(row[0] for row in self.sample_rows)
        cells = list(filter(is_number, self._get_numeric_column_cells(self.rows[row_index])))
        forms = _classify_series(cells)
        even = "even" in forms and len(cells) >= (
            3 if cells[0] == "0" else _MIN_EVENLY_SPACED_COUNT
        )
        if not (even or "years" in forms or (forms and len(cells) >= _MIN_MONOTONIC_COUNT)):
            return False
        # A run such as 3,4,5,6,7 may be data. One from 0 is more probably a default header.
        is_long_run = even and len(cells) >= _MIN_MONOTONIC_COUNT
        is_conventional = is_long_run or cells[0] == "0" or "years" in forms
        if not is_conventional and self._has_typical_values(row_index):
            return False
        others = [
            row
            for row in self.sample_rows[-_SERIES_SAMPLE_ROWS:]
            if row is not self.rows[row_index]
        ]
        below = [self._get_numeric_column_cells(row)[-len(cells) :] for row in others]
        similarity = [
            forms <= _classify_series(row) or all(map(_YEAR_PATTERN.fullmatch, row or " "))
            for row in below
        ]
        return 2 * sum(similarity) < len(similarity)

    def _is_year_row(self, row_index: int) -> bool:
        return "years" in _classify_series(self._get_numeric_column_cells(self.rows[row_index]))

    def find_data_end(self) -> int:
        """Return the index after the last row with a number. Later rows may be a footer."""
        indices = reversed(range(len(self.rows) if self.units else 0))
        return next((index + 1 for index in indices if self._has_number(index)), len(self.rows))

    def skip_unit_rows(self, start: int) -> int:
        """Return the first row from `start` on that is not one of units or remarks."""
        stop = min(start + _MAX_UNIT_ROWS, len(self.rows) - 1)
        wordy = takewhile(lambda at: not self._has_number(at), range(start, stop))
        return max((at + 1 for at in wordy if self._is_unit_row(at)), default=start)

    def join_two_row_header(self, row_index: int) -> TextRow | None:
        """Return names such as `Owned %`, if this row's merged cells group the next row's names."""
        if not 0 <= row_index < len(self.rows) - 2 or self.is_data_row(row_index):
            return None
        upper, lower = self.rows[row_index : row_index + 2]
        numeric_values = filter(is_number, self._get_numeric_column_cells(lower))
        if all(upper[j] for j in self.units) or not all(
            map(_YEAR_PATTERN.fullmatch, numeric_values)
        ):
            return None
        uses = Counter(lower)
        groups = accumulate(upper, _forward_fill)
        names = [
            f"{group if name and uses[name] > 1 else upper_name} {name}".strip()
            for upper_name, group, name in zip(upper, groups, lower, strict=True)
        ]
        before, after = ([row[j] for j in self.units if row[j]] for row in (lower, names))
        told_apart = len(set(before)) < len(before) and len(set(after)) == len(self.units)
        return names if told_apart else None

    def _has_typical_keys(self, row_index: int) -> bool:
        """Return whether a row has each key, with digits or without as in some later row."""
        row = self.rows[row_index]
        return all(
            not self.is_missing(row[j])
            and any(_has_digit(row[j]) == _has_digit(other[j]) for other in self.sample_rows)
            for j in self.key_indices
        )

    def _has_typical_values(self, row_index: int) -> bool:
        """Return whether a row's numbers are within the range of later rows, and as precise."""
        row = self.rows[row_index]
        if not all(is_number(row[j]) for j in self.units):
            return False
        cells = [row[j] for j in self.units]
        later_cells = [
            cell
            for other in self.sample_rows
            for cell in filter(is_number, self._get_numeric_column_cells(other))
        ]
        values, later_values = _parse_numbers(cells), _parse_numbers(later_cells)
        is_in_range = later_values.min() <= values.min() and values.max() <= later_values.max()
        return bool(is_in_range and _are_integers(cells) == _are_integers(later_cells))

    def _is_suppressed_row(self, row_index: int) -> bool:
        """Return whether a row has keys like later rows, and text in place of its numbers."""
        row = self.rows[row_index]
        # Empty if all cells are missing-value tokens, such as `[c]`.
        tokens = self._get_numeric_column_cells(row)
        marked = not tokens or (
            are_suppression_symbols(tokens) and not self._has_unit_symbols(row_index)
        )
        is_typical = (marked and self._has_typical_keys(row_index)) or self._has_key_patterns(row)
        return bool(self.key_indices) and is_typical

    def _has_key_patterns(self, row: TextRow) -> bool:
        """Return whether each of a row's keys recurs in a later row, but for its digits."""
        others = [other for other in self.sample_rows if other != row]
        return all(
            row[j] and _mask_digits(row[j]) in (_mask_digits(other[j]) for other in others)
            for j in self.key_indices
        )

    def _has_number(self, row_index: int) -> bool:
        return any(map(is_number, self._get_numeric_column_cells(self.rows[row_index])))

    def _get_numeric_column_cells(self, cells: TextRow) -> TextRow:
        return [
            cells[j].removesuffix(u) for j, u in self.units.items() if not self.is_missing(cells[j])
        ]

    def _has_unit_symbols(self, row_index: int) -> bool:
        cells = [self.rows[row_index][j] for j in self.units if self.rows[row_index][j].strip("-")]
        return 2 * sum(bool(_UNIT_PATTERN.fullmatch(cell)) for cell in cells) > len(cells)

    def _is_unit_row(self, row_index: int) -> bool:
        tokens = self._get_numeric_column_cells(self.rows[row_index])
        unkeyed = not any(
            cell for j, cell in enumerate(self.rows[row_index]) if j not in self.units
        )
        alone = len(tokens) == 1 and unkeyed and len(self.rows[row_index]) > 1
        dashes = "-" in self.rows[row_index] and {*self.rows[row_index]} <= {"-", ""}
        # Without key columns, a row of dashes may be missing values, if later rows use dashes
        # too.
        dashes = dashes and (
            self.has_keys or not any("-" in row for row in self.rows[row_index + 1 :])
        )
        wordy = self._has_unit_symbols(row_index) or len(tokens) > 1 or alone or dashes
        return wordy and not self._is_suppressed_row(row_index)

    def _is_complete_header(self, row_index: int) -> bool:
        """Return whether a row has no gaps, and a different word over every column of numbers."""
        cells = self.rows[row_index]
        if not all(cells[j][:1].isalpha() or cells[j].startswith("_") for j in self.units):
            return False
        tokens = {cells[j] for j in self.units}
        name_tokens = 0 < len(tokens) == len(self.units) and all(
            cells[: self.nonempty_column_count]
        )
        return (
            name_tokens
            and not all(self.is_missing(token) or is_number(token) for token in tokens)
            and not self._has_unit_symbols(row_index)
        )


def _forward_fill(previous_cell: str, cell: str) -> str:
    return cell or previous_cell


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _has_digit(cell: str) -> bool:
    return any(map(str.isdecimal, cell))


def _are_integers(cells: TextRow) -> bool:
    return all(cell.removeprefix("-").isdecimal() for cell in cells)


def _parse_numbers(cells: TextRow) -> np.ndarray:
    return np.array([parse_number(cell, ".") for cell in cells], float)


def _classify_series(cells: TextRow) -> set[str]:
    """Return the ways in which these cells are a series: in order, in even steps, or as years."""
    steps = np.diff(_parse_numbers(cells))
    if not len(steps) or not ((steps > 0).all() or (steps < 0).all()):
        return set()
    forms = {
        "even": np.allclose(steps, steps[0]),
        "years": all(map(_YEAR_PATTERN.fullmatch, cells)),
    }
    return {"ordered", *(form for form, holds in forms.items() if holds)}
