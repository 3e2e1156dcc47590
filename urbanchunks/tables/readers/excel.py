"""Excel workbooks, through openpyxl."""

import re
import shutil
import tempfile
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import dropwhile, islice
from typing import IO, TYPE_CHECKING
from xml.etree.ElementTree import ParseError

from urbanchunks.engine.storage.units import PERCENT
from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option, build_message
from urbanchunks.tables.inference import column_types
from urbanchunks.tables.inference.header import TextRow
from urbanchunks.tables.inference.number_format import (
    detect_decimal_separator,
    find_currency_sign,
    is_number,
)
from urbanchunks.tables.readers.text_table import TextTable
from urbanchunks.tables.table import (
    ReadRequest,
    TableBlock,
    TableReadOptions,
    get_block_row_count,
    select_sheet,
)

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_BYTES_PER_STRING_BYTE = 6  # openpyxl holds a workbook's shared strings, as Python's
_FORMAT_LITERAL_PATTERN = re.compile(r'"[^"]*"|[\\_*].')  # in which % multiplies nothing


class _Percentage(float):
    """The fraction in a cell that is shown as a percentage."""


class _Amount(float):
    """The number in a cell that is shown with a currency sign."""

    sign: str


# Strict Open XML differs from the usual, transitional form in its namespaces.
_STRICT_NAMESPACE = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")
_TRANSITIONAL_NAMESPACE = rb"http://schemas.openxmlformats.org/\1/2006/"
_NAMESPACE_BYTES = 1 << 20  # at the start of a part, which include its root element


@dataclass(frozen=True, kw_only=True)
class ExcelTable(TextTable):
    """One sheet, whose cells are read as the text that they would show."""

    sheet_name: str
    has_keys: bool  # if False, empty rows are kept so that row positions are preserved
    percentage_indices: frozenset[int]  # the columns whose numbers are all read as percentages

    def iter_row_batches(self, request: ReadRequest) -> Iterator[list[TextRow] | TableBlock]:
        """Yield the rows below the header."""
        width, decimal = self.layout.width, self.layout.number_format.decimal_separator
        with _load_workbook(self.file) as book:
            cells = islice(_iter_rows(book[self.sheet_name]), self.layout.skipped_line_count, None)
            rows = (_mark_percentages(row, self.percentage_indices) for row in cells)
            displayed = (
                _format_row(row, width if row or not self.has_keys else 0, decimal) for row in rows
            )
            while piece := list(islice(displayed, get_block_row_count(4 * width))):
                yield piece


def open_workbook(file: InputFile, read_options: TableReadOptions) -> ExcelTable:
    """Open the sheet that was asked for, or the only one with a table of numbers."""
    with _load_workbook(file) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if read_options.sheet is not None or len(sheets) < 2:
            return _open_sheet(
                file, select_sheet(file, sheets, read_options.sheet, "sheet"), read_options
            )
        tables = {t: s for t, s in sheets.items() if s.sheet_state == "visible" and _has_table(s)}
        table = _open_sheet(file, select_sheet(file, tables or sheets, None, "sheet"), read_options)
    note = (
        t"Read the sheet {table.sheet_name!r} of {file}, which alone has a table. "
        t"See {Option('sheet')}."
    )
    return replace(table, notes=(build_message(note), *table.notes))


def _has_table(sheet: ReadOnlyWorksheet) -> bool:
    """Return whether a sheet has data: three rows with a number in the same column."""
    rows = (_format_row(row, 0, ".") for row in _read_head_rows(sheet, 0))
    numeric_values = Counter(j for row in rows for j, cell in enumerate(row) if is_number(cell))
    return max(numeric_values.values(), default=0) >= 3


def _open_sheet(
    file: InputFile, sheet: ReadOnlyWorksheet, read_options: TableReadOptions
) -> ExcelTable:
    head = _read_head_rows(sheet, read_options.header_line)
    values = [value for row in head for value in row]
    # A numeric cell has no decimal separator, so it is formatted with that of numbers stored as
    # text.
    decimal = (
        read_options.decimal or detect_decimal_separator(v for v in values if isinstance(v, str))[0]
    )
    if not decimal and any(isinstance(value, float) for value in values):
        decimal = "."
    width = max(map(len, head), default=0)
    rows = ([cell.strip() for cell in _format_row(row, width, decimal or ".")] for row in head)
    numbered = [(row_number, row) for row_number, row in enumerate(rows, 1) if any(row)]
    inferred_schema = column_types.infer_schema(
        str(file), numbered, replace(read_options, decimal=decimal)
    )
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        strings = sum(e.file_size for e in archive.infolist() if "sharedStrings" in e.filename)
    columns = inferred_schema.columns
    if not inferred_schema.has_header:  # they are numbered from the first that is used
        used = dropwhile(lambda column: column.kind == "empty", columns)
        columns = tuple(replace(c, name=f"column_{j}") for j, c in enumerate(used, 1))
    return ExcelTable(
        file=file,
        columns=columns,
        read_options=read_options,
        notes=inferred_schema.notes,
        has_header=inferred_schema.has_header,
        resident_bytes=_BYTES_PER_STRING_BYTE * strings,
        layout=inferred_schema.layout,
        list_lengths=inferred_schema.list_lengths,
        sheet_name=sheet.title,
        has_keys=any(column.kind in ("id", "text", "dates") for column in columns),
        percentage_indices=frozenset(
            column.index
            for column in columns
            if column.unit == PERCENT
            and not read_options.reads_fractions
            and any(isinstance(v, _Percentage) for row in head for v in row[column.index :][:1])
        ),
    )


@contextmanager
def _load_workbook(file: InputFile) -> Iterator[Workbook]:
    import openpyxl

    # These warn about styles and drawings that would be lost on saving, which never happens here.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.(styles|reader)\.")

    with file.open() as stream:
        try:
            with _open_as_transitional(stream) as workbook:
                yield openpyxl.load_workbook(workbook, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, ParseError) as error:
            raise UserError(f"Cannot read {file} as an Excel workbook: {error}") from error


@contextmanager
def _open_as_transitional(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield `stream`, or for Strict Open XML, which openpyxl cannot read, a converted copy."""
    archive = zipfile.ZipFile(stream)
    if not _STRICT_NAMESPACE.search(archive.read("_rels/.rels")):
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        with zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as converted:
            for name in archive.namelist():
                with (
                    archive.open(name) as source,
                    converted.open(name, "w", force_zip64=True) as target,
                ):
                    target.write(
                        _STRICT_NAMESPACE.sub(
                            _TRANSITIONAL_NAMESPACE, source.read(_NAMESPACE_BYTES)
                        )
                    )
                    shutil.copyfileobj(source, target)
        yield copy


def _iter_rows(sheet: ReadOnlyWorksheet) -> Iterator[list[object]]:
    sheet.reset_dimensions()  # some programs write incorrect dimensions
    for cells in sheet.iter_rows():
        row = [_get_cell_value(cell) for cell in cells]
        while row and row[-1] is None:
            row.pop()
        yield row


def _get_cell_value(cell: ReadOnlyCell) -> object:
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))  # a code, shown with its zeros
    if type(cell.value) not in (int, float):
        return cell.value
    if (sign := _find_format_sign(cell.number_format)) == PERCENT:
        return _Percentage(cell.value)
    if sign:
        amount = _Amount(cell.value)
        amount.sign = sign
        return amount
    return cell.value


@cache
def _find_format_sign(number_format: str) -> str:
    """Return the percent or currency sign that a cell's format shows, or ""."""
    if PERCENT in _FORMAT_LITERAL_PATTERN.sub("", number_format):
        return PERCENT
    return find_currency_sign(number_format.replace("[$", ""))  # which introduces any locale


def _mark_percentages(row: list[object], indices: frozenset[int]) -> list[object]:
    """Return `row` with percentages at `indices` only, whatever the format of each cell."""
    return [
        (_Percentage if j in indices else float)(value)
        if isinstance(value, _Percentage)
        or (j in indices and (isinstance(value, float) or type(value) is int))
        else value
        for j, value in enumerate(row)
    ]


def _read_head_rows(sheet: ReadOnlyWorksheet, header_row: int) -> list[list[object]]:
    head, cells = [], 0
    for row in islice(_iter_rows(sheet), header_row + column_types.MAX_HEAD_ROWS):
        head.append(row)
        cells += len(row)
        if (
            cells > column_types.MAX_HEAD_CELLS
            and len(head) >= header_row + column_types.MIN_HEAD_ROWS
        ):
            break
    return head


def _format_row(row: list[object], width: int, decimal_separator: str) -> TextRow:
    def format_cell(value: object) -> str:
        if isinstance(value, _Percentage):  # in decimal, since 0.07 * 100 is not 7
            return f"{Decimal(repr(value)).scaleb(2):f}%".replace(".", decimal_separator)
        if isinstance(value, float):
            sign = f"{value.sign} " if isinstance(value, _Amount) else ""
            return sign + repr(value).removesuffix(".0").replace(".", decimal_separator)
        if isinstance(value, datetime) and value.time() == time():
            return value.date().isoformat()
        if isinstance(value, timedelta) and not value.days:  # `0:12:30` may be a time of day
            return f"0 days, {value}"
        return "" if value is None else str(value)

    return [*map(format_cell, row), *[""] * (width - len(row))]
