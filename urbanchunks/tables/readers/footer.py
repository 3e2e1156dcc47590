"""Separates a text table's last rows of data from the footer below them."""

import re
from collections.abc import Iterator

from urbanchunks.tables.inference.column_types import TextLayout
from urbanchunks.tables.inference.header import TextRow, get_row_label
from urbanchunks.tables.inference.number_format import are_suppression_symbols, is_number
from urbanchunks.tables.inference.totals import parse_summary_label

# Rows without text share these, so that a million of them use little memory.
BLANK_ROW: TextRow = []  # bare delimiters, or an empty line in one column: a row of missing values
EMPTY_LINE: TextRow = []  # no row

_MAX_FOOTER_LINES = 1000
_MAX_SUMMARY_ROWS = 10  # the footer lines that may have numbers
_PROSE_PATTERN = re.compile(r": |:$|(\s\S+){4}|^[#*©]|^(?i:notes?|sources?)\b")


class FooterBuffer:
    """Holds the last rows of a stream, until later rows show that they are not its footer."""

    def __init__(self, layout: TextLayout, footer_line_count: int | None) -> None:
        self.layout, self.footer_line_count = layout, footer_line_count
        self.rows: list[TextRow] = []

    def push_rows(self, new_rows: list[TextRow]) -> list[TextRow]:
        """Add `new_rows`, and remove and return the rows that are too high to be the footer."""
        self.rows += [
            row if "".join(row).strip() else self._classify_empty_row(row) for row in new_rows
        ]
        data_row_count = 0
        filled_indices = (index for index in reversed(range(len(self.rows))) if self.rows[index])
        for line_count, index in enumerate(filled_indices):
            if self.footer_line_count is None:
                data_row_count += self._is_data_row(self.rows[index])
                is_data = line_count == _MAX_FOOTER_LINES or data_row_count > _MAX_SUMMARY_ROWS
            else:
                is_data = line_count == self.footer_line_count
            if is_data:
                return self.pop_rows(index + 1)
        return []

    def pop_rows(self, count: int) -> list[TextRow]:
        """Remove and return the first `count` rows."""
        rows, self.rows = self.rows[:count], self.rows[count:]
        return rows

    def count_data_rows(self) -> int:
        """Count the rows down to the last with a number, and any suppressed rows below it."""
        gap_index = next((i for i, row in enumerate(self.rows) if not row), 0)
        rows = self.rows[:gap_index] if self._is_footer_gap(gap_index) else self.rows
        data_indices = (i for i, row in enumerate(rows) if row and self._is_data_row(row))
        count = max(data_indices, default=-1) + 1
        while count < len(self.rows) and self._is_suppressed_row(self.rows[count]):
            count += 1
        return count

    def iter_summary_candidates(self) -> Iterator[int]:
        """Yield each index of a row labelled like `Total` with no mostly numeric row below it."""
        labelled_indices = []
        for index in reversed(range(len(self.rows))):
            if not (row := self.rows[index]):
                continue
            label = get_row_label(row)
            if not parse_summary_label(label):
                if self._is_mostly_numeric(row):
                    break
            elif label not in self.layout.repeated_labels and self._is_data_row(row):
                labelled_indices.append(index)
        return reversed(labelled_indices)

    def _is_footer_gap(self, index: int) -> bool:
        """Return whether this empty row separates full rows from lines such as `Updated,2021`."""
        return (
            index > 0
            and all(map(self._is_mostly_numeric, self.rows[:index]))
            and all(
                get_row_label(row)[0].isalpha() and not self._is_mostly_numeric(row)
                for row in filter(None, self.rows[index:])
            )
        )

    def _is_mostly_numeric(self, row: TextRow) -> bool:
        cells = list(self._iter_numeric_cells(row))
        return 2 * sum(map(is_number, cells)) > len(cells)

    def _classify_empty_row(self, row: TextRow) -> TextRow:
        return EMPTY_LINE if self.layout.is_empty_line(row) else BLANK_ROW

    def _iter_numeric_cells(self, row: TextRow) -> Iterator[str]:
        for j in self.layout.numeric_indices:
            yield row[j].strip().removesuffix(self.layout.units.get(j, "")) if j < len(row) else ""

    def _is_data_row(self, row: TextRow) -> bool:
        has_number = any(map(is_number, self._iter_numeric_cells(row)))
        if self.layout.has_valid_width(row):
            return has_number or not self.layout.numeric_indices
        return has_number and not _PROSE_PATTERN.search(get_row_label(row))

    def _is_suppressed_row(self, row: TextRow) -> bool:
        """Return whether a row's numeric cells are missing, or are placeholders beside its keys."""
        filled_cells = list(filter(None, row))
        is_sparse = len(filled_cells) <= max(1, len(row) // 2)
        if not (row and self.layout.has_valid_width(row)) or (
            is_sparse and _PROSE_PATTERN.search(" ".join(filled_cells))
        ):
            return False
        keys = [row[j].strip() for j in self.layout.key_indices]
        cells = list(self._iter_numeric_cells(row))
        if not (tokens := [c for c in cells if not self.layout.number_format.is_missing(c)]):
            return True
        has_keys = all(keys) if keys else len(tokens) > 1
        is_marked = are_suppression_symbols(tokens) or (len(keys) > 1 and all(cells))
        return has_keys and is_marked and not any(map(_PROSE_PATTERN.search, tokens))
