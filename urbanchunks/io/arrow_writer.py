"""Streams of Arrow tables as CSV files that are safe to open in a spreadsheet, or as Parquet."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv
import pyarrow.parquet as pq

from urbanchunks.io.csv_writer import FORMULA_PATTERN, add_byte_order_mark, write_csv_rows


def write_csv(path: Path, tables: Iterator[pa.Table]) -> bool:
    """Write `tables` to one CSV file. Return whether any text was escaped as a formula."""
    first, escaped = next(tables), False
    write_csv_rows(path, [first.column_names], line_terminator="\n")
    with path.open("ab") as file:
        for table in chain([first], tables):
            escaped_table = pa.table(
                [_escape_column(column) for column in table.columns], table.column_names
            )
            escaped |= any(
                _is_text_column(c) and c != escaped_table[i] for i, c in enumerate(table.columns)
            )
            pa_csv.write_csv(escaped_table, file, pa_csv.WriteOptions(include_header=False))
    add_byte_order_mark(path)
    return escaped


def format_csv_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the text that a reader gets from the cells that `write_csv` writes for `column`."""
    return _escape_column(column).cast(pa.string()).fill_null("")


def _is_text_column(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _escape_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert types that CSV cannot represent to text, and prefix formula-like text with '."""
    data_type = column.type
    if (
        pa.types.is_nested(data_type)
        or isinstance(data_type, pa.BaseExtensionType)
        or "binary" in str(data_type)
    ):
        cells = (cell.hex() if isinstance(cell, bytes) else cell for cell in column.to_pylist())
        column = pa.array(["" if cell is None else str(cell) for cell in cells], pa.string())
    if not _is_text_column(column):
        return column
    starts = pc.utf8_slice_codeunits(column, 0, 1)
    if not pc.any(pc.is_in(starts, pa.array(list(" -=+@\t\r")))).as_py():
        return column
    is_formula = pc.match_substring_regex(column, FORMULA_PATTERN)
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def write_parquet(path: Path, tables: Iterator[pa.Table]) -> None:
    """Write `tables`, which must share a schema, to one Parquet file."""
    first = next(tables)
    with path.open("wb") as file, pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
