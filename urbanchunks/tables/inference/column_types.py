"""Infers the layout of text rows: the header, the unit row and the column types."""

import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain

from urbanchunks.errors import UserError
from urbanchunks.messages import Message, MessageLike, Option, build_message
from urbanchunks.tables.inference.column_kinds import infer_text_column
from urbanchunks.tables.inference.header import (
    COMMENT_PATTERN,
    HeaderDetector,
    TextRow,
    get_row_label,
)
from urbanchunks.tables.inference.number_format import (
    NumberFormat,
    build_separator_error,
    detect_decimal_separator,
    find_grouped_cell,
    is_number,
)
from urbanchunks.tables.inference.totals import parse_summary_label
from urbanchunks.tables.table import TableColumn, TableReadOptions, deduplicate_names

# Rows that hold anything, each with the number of its last line.
NumberedRows = list[tuple[int, TextRow]]

MAX_HEAD_ROWS = 5000
MAX_HEAD_CELLS = 200_000  # or fewer rows, but enough to get past a title
MIN_HEAD_ROWS = 20


@dataclass(frozen=True)
class TextLayout:
    """Where a table's rows begin, and how its cells are written."""

    skipped_line_count: int
    width: int  # the cells in a row
    min_width: int  # without any empty columns at the end
    numeric_indices: tuple[int, ...]  # the positions of the columns of numbers
    key_indices: tuple[int, ...]  # and those of the other columns that most rows fill
    header_line: str  # the line of the names, or `none`
    first_line: int  # the last line of the first row of data
    units: dict[int, str]
    number_format: NumberFormat
    repeated_labels: frozenset[str]  # labels such as `Average` that are categories of the data
    leading_summary: tuple[int, TextRow] | None  # the first row, if it is labelled like `Total`

    def has_valid_width(self, row: TextRow) -> bool:
        """Return whether `row` has a cell for each column, and no text beyond them."""
        return len(row) >= self.min_width and not "".join(row[self.width :]).strip()

    def is_empty_line(self, row: TextRow) -> bool:
        """Return whether `row` is no row at all. In a single column, it is a missing value."""
        return len(row) <= 1 < self.width and not "".join(row).strip()


@dataclass(frozen=True)
class InferredSchema:
    """The schema inferred from a table's first rows."""

    layout: TextLayout
    columns: tuple[TableColumn, ...]
    has_header: bool
    notes: tuple[Message, ...]

    @property
    def list_lengths(self) -> dict[str, int]:
        """The length of the lists in each column of lists."""
        return dict(Counter(column.list_field for column in self.columns if column.list_field))


def get_modal_width(rows: NumberedRows) -> int:
    """Return the most common cell count per row, down-weighting single-cell text rows."""
    votes: Counter[int] = Counter()
    for _, cells in reversed(rows):
        votes[len(cells)] += 4 if len(cells) > 1 or is_number(cells[0]) else 1
    return votes.most_common(1)[0][0] if rows else 0


@dataclass(frozen=True)
class _Header:
    """The position of the column names among a table's first rows, given as row indices."""

    names: TextRow | None
    first_index: int  # of the data, if there are no names
    last_index: int
    data_index: int
    is_series: bool  # whether the names are numbers, such as years


def infer_schema(
    file_name: str,
    numbered_rows: NumberedRows,
    read_options: TableReadOptions,
    *,
    is_semicolon_delimited: bool = False,
) -> InferredSchema:
    """Find the header among a table's first rows, and infer the column types."""
    numbered_rows, width = _select_head_rows(file_name, numbered_rows, read_options)
    lines, rows = _filter_rows_by_width(numbered_rows, width)
    number_format = NumberFormat(read_options.decimal or ".", read_options.missing_tokens)
    detector = HeaderDetector(rows, number_format)
    header = _find_header(detector, lines, read_options)
    _validate_header(file_name, header, numbered_rows, lines, width, read_options)
    notes = _describe_header(file_name, header, lines, numbered_rows[0][0], read_options)
    data_rows = rows[header.data_index : detector.find_data_end()]
    cells = list(zip(*data_rows, strict=True)) or [()] * width
    columns = _infer_columns(header, cells, number_format)
    numeric_cells = [
        [cell.removesuffix(column.unit) for cell in cells[column.index]]
        for column in _select_numeric_columns(columns)
    ]
    number_format = _infer_number_format(
        file_name, numeric_cells, read_options, is_semicolon_delimited, notes
    )
    if number_format.decimal_separator == ",":  # other numbers are then whole, and may be ids
        columns = _infer_columns(header, cells, number_format)
    layout = _build_layout(detector, lines, header, columns, number_format)
    if line_number := read_options.first_data_line:
        layout = replace(layout, skipped_line_count=line_number - 1, leading_summary=None)
    return InferredSchema(layout, columns, bool(header.names), tuple(map(build_message, notes)))


def _select_head_rows(
    file_name: str, numbered_rows: NumberedRows, read_options: TableReadOptions
) -> tuple[NumberedRows, int]:
    """Return the rows from any explicit header on, and the table's width."""
    header_line = read_options.header_line
    numbered_rows = [row for row in numbered_rows if row[0] >= header_line]
    if not numbered_rows:
        suffix = t" from that of {Option('header')} on" if header_line else t""
        raise UserError(t"{file_name} has no rows{suffix}.")
    width, first_row = get_modal_width(numbered_rows), numbered_rows[0][1]
    return numbered_rows, len(first_row) if header_line and any(first_row[width:]) else width


def _find_header(
    detector: HeaderDetector, lines: list[int], read_options: TableReadOptions
) -> _Header:
    first = last = 0 if read_options.header_line else detector.find_first_row()
    has_names = read_options.header_line or not (read_options.header or detector.is_data_row(first))
    names = detector.rows[first] if has_names else None
    is_series = bool(has_names) and detector.is_series_row(first)
    for upper in (first - 1, first) if read_options.header != "none" else ():
        if joined_names := detector.join_two_row_header(upper):
            first, last, names, is_series = upper, upper + 1, joined_names, False
            break
    data_index = detector.skip_unit_rows(last + 1) if names else first
    if read_options.first_data_line:
        data_index = bisect_left(lines, read_options.first_data_line)
    return _Header(names, first, last, data_index, is_series)


def _validate_header(
    file_name: str,
    header: _Header,
    numbered_rows: NumberedRows,
    lines: list[int],
    width: int,
    read_options: TableReadOptions,
) -> None:
    if read_options.header_line and lines[0] != numbered_rows[0][0]:
        raise UserError(
            t"Row {read_options.header_line} of {file_name} has no name for each column. Check "
            t"{Option('header')}."
        )
    if header.data_index == len(lines) and lines[-1] == numbered_rows[-1][0]:
        raise UserError(
            t"{file_name} has no rows below its header. If it has none, use "
            t"{Option('header', 'none')}."
        )
    line_number = lines[header.first_index]
    rows_above = (row for line, row in numbered_rows if line < line_number)
    widths_above = [len(row) for row in rows_above if not COMMENT_PATTERN.match(" ".join(row))]
    if header.names or read_options.header or not widths_above:
        return
    # The line above may be a header of another width.
    if widths_above[-1] != width and (widths_above[-1] > 1 or width == 2):
        raise UserError(
            t"{file_name} has {width} cells in line {line_number}, but {widths_above[-1]} in the "
            t"line above. Give every column a name, or use {Option('header', 'none')}. If commas "
            t"are decimal marks, use {Option('delimiter', 'tab')}."
        )


def _describe_header(
    file_name: str,
    header: _Header,
    lines: list[int],
    first_text_line: int,
    read_options: TableReadOptions,
) -> list[MessageLike]:
    """Return a note on each inference about the header."""
    first, last = lines[header.first_index], lines[header.last_index]
    has_units = header.data_index > header.last_index + 1 and not read_options.first_data_line
    has_numeric_names = header.is_series and not read_options.header_line
    inferences = {
        f"{file_name} has no header, so its first row is a sample.": not header.names,
        f"Passed over the lines above row {first} of {file_name}.": first_text_line < first,
        f"Took the numbers in row {first} of {file_name} as names.": has_numeric_names,
        f"Passed over the units or remarks below row {first} of {file_name}.": has_units,
        f"Joined the names in rows {first} and {last} of {file_name}.": last > first,
    }
    return [t"{text} See {Option('header')}." for text, is_made in inferences.items() if is_made]


def _build_layout(
    detector: HeaderDetector,
    lines: list[int],
    header: _Header,
    columns: tuple[TableColumn, ...],
    number_format: NumberFormat,
) -> TextLayout:
    rows, start, numeric_columns = (
        detector.rows,
        header.data_index,
        _select_numeric_columns(columns),
    )
    if start > header.first_index:
        skipped_line_count = lines[start - 1]
    else:  # quoted cells of the first row may contain line breaks
        break_count = sum(len(re.findall(r"\r\n?|\n", cell)) for cell in rows[start])
        skipped_line_count = lines[start] - 1 - break_count
    labels = Counter(filter(parse_summary_label, map(get_row_label, rows[start:])))
    has_leading_summary = bool(labels) and labels[get_row_label(rows[start])] == 1
    return TextLayout(
        skipped_line_count=skipped_line_count,
        width=len(rows[0]),
        min_width=columns[-1].index + 1 if columns else len(rows[0]),
        numeric_indices=tuple(column.index for column in numeric_columns),
        key_indices=tuple(
            c.index
            for c in columns
            if c.kind == "id" or (c.kind != "number" and c.index in detector.key_indices)
        ),
        header_line=str(lines[header.first_index]) if header.names else "none",
        first_line=lines[min(start, len(lines) - 1)],
        units={column.index: column.unit for column in numeric_columns if column.unit},
        number_format=number_format,
        repeated_labels=frozenset(label for label, count in labels.items() if count > 1),
        leading_summary=(lines[start], rows[start]) if has_leading_summary else None,
    )


def _select_numeric_columns(columns: tuple[TableColumn, ...]) -> list[TableColumn]:
    """Return the columns whose cells are each one number."""
    return [
        c
        for c in columns
        if c.kind == "number" and not (c.is_boolean or c.is_duration or c.list_field)
    ]


def _filter_rows_by_width(
    numbered_rows: NumberedRows, width: int
) -> tuple[list[int], list[TextRow]]:
    """Return the line numbers and rows of this width, ignoring trailing empty cells."""
    default = [cells for _, cells in numbered_rows if len(cells) == width]
    used = next((j + 1 for j in reversed(range(width)) if any(row[j] for row in default)), 0)
    fit = [
        (line, cells)
        for line, cells in numbered_rows
        if len(cells) >= used and not any(cells[width:])
    ]
    return [line for line, _ in fit], [row[:width] + [""] * (width - len(row)) for _, row in fit]


def _infer_columns(
    header: _Header, cells: list[tuple[str, ...]], number_format: NumberFormat
) -> tuple[TableColumn, ...]:
    """Infer the columns, omitting those with neither a name nor a value."""
    names = [re.sub(r"\s*[\r\n]\s*", " ", name) for name in header.names or ()]
    unique = deduplicate_names(names or [f"column_{j + 1}" for j in range(len(cells))])
    columns: list[TableColumn] = []
    for j, below in enumerate(cells):
        if not names or names[j] or any(below):
            column = TableColumn(unique[j], "text", j)
            columns += infer_text_column(column, below, number_format, has_name=bool(names))
    # In `meter,0,1,...,23`, the column before the series is an identifier.
    if header.is_series and columns[0].kind == "number" and not is_number(columns[0].name):
        columns[0] = replace(columns[0], kind="id")
    return tuple(columns)


def _infer_number_format(
    file_name: str,
    numeric_cells: list[list[str]],
    read_options: TableReadOptions,
    is_semicolon_delimited: bool,
    notes: list[MessageLike],
) -> NumberFormat:
    """Return the explicit, detected or default decimal separator, in that order."""
    detected_separator, ambiguous_cells = detect_decimal_separator(
        () if read_options.decimal else chain.from_iterable(numeric_cells)
    )
    if separator := read_options.decimal or detected_separator:
        return NumberFormat(separator, read_options.missing_tokens)
    # A decimal comma is common with a semicolon delimiter, and rare otherwise.
    default = "," if is_semicolon_delimited and ambiguous_cells else "."
    conflicting_cell = next((cell for cell in ambiguous_cells if default not in cell), None)
    grouped_cell = conflicting_cell and _find_grouped_cell_in_columns(numeric_cells, ",")
    if grouped_cell and default == "." and not read_options.default_decimal:
        notes.append(
            t"Took the comma in {grouped_cell!r} as a thousands separator. See {Option('decimal')}."
        )
        return NumberFormat(".", read_options.missing_tokens)
    if not conflicting_cell and default == ".":
        conflicting_cell = _find_grouped_cell_in_columns(numeric_cells, ".")
    if conflicting_cell and read_options.default_decimal:
        return NumberFormat(read_options.default_decimal, read_options.missing_tokens)
    if conflicting_cell:
        raise build_separator_error(file_name, conflicting_cell)
    if default == ",":
        notes.append(
            t"Took the comma in {ambiguous_cells[0]!r} as a decimal mark. See {Option('decimal')}."
        )
    return NumberFormat(default, read_options.missing_tokens, is_certain=False)


def _find_grouped_cell_in_columns(numeric_cells: list[list[str]], separator: str) -> str | None:
    return next(filter(None, (find_grouped_cell(c, separator) for c in numeric_cells)), None)
