"""Detects a table of repeated readings, such as (station, time, value), and suggests a pivot."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import combinations

import numpy as np
import pyarrow as pa

from urbanchunks.engine.storage.schemas import GroupKey
from urbanchunks.errors import UserError
from urbanchunks.messages import Message
from urbanchunks.notes import capture_notes, log_note
from urbanchunks.tables.column_selection import ColumnSelection
from urbanchunks.tables.inference.identifiers import is_time_name
from urbanchunks.tables.readers.registry import has_cells
from urbanchunks.tables.reshaping.time_parts import extract_time_part, is_timestamp_type
from urbanchunks.tables.table import ReadRequest, Table, TableColumn

_MAX_FEATURES = 10  # a wider row is a sample by itself
_MAX_CANDIDATES = 8
_MAX_TIME_COLUMNS = 2  # a date and a time of day
_MAX_SAMPLE_ROWS = 1 << 16
_MIN_ROWS_PER_SERIES = 4
_MIN_DISTINCT_FRACTION = 0.9  # of the (series, time) pairs: clock changes and retries repeat some


def log_pivot_suggestion(table: Table, selection: ColumnSelection, row_count: int) -> None:
    """Log the command that makes a sample of each series, if `table` starts with such series."""
    columns = [column for column in table.columns if not table.is_row_number_column(column)]
    time_columns = list(filter(_is_time_column, columns))[:_MAX_TIME_COLUMNS]
    is_local = has_cells(table) and not table.dask_partitions
    if not (time_columns and is_local and len(selection.features) <= _MAX_FEATURES):
        return
    time_columns += [column for column in columns if column.name.lower() == "hour"][:1]
    others = [column for column in columns if column not in time_columns]
    candidates = [c for c in others if c.kind in ("id", "text")][:_MAX_CANDIDATES]
    if len(selection.features) > 1:  # stations may be numbered, and precede the values
        candidates += [
            c for c in columns[:2] if c in others and c.kind == "number" and not c.list_field
        ]
    arrays = _read_first_rows(table, (*time_columns, *candidates))
    instants = _combine_codes([_compute_codes(arrays[c.name]) for c in time_columns])
    # A longer input may be sorted by series, so its first rows may have only one.
    min_count = 2 if len(instants) == row_count else 1
    codes = {column.name: _compute_codes(arrays[column.name]) for column in candidates}
    if series_names := _find_series_names(codes, instants, min_count):
        with suppress(UserError):  # if the times cannot be parsed, the command would fail
            _log_command(table, series_names, *_select_pivot(time_columns, arrays))


def _is_time_column(column: TableColumn) -> bool:
    has_time_name = column.kind in ("id", "text") and is_time_name(column.name)
    return column.kind == "dates" or has_time_name or is_timestamp_type(column.arrow_type)


def _read_first_rows(table: Table, columns: tuple[TableColumn, ...]) -> dict[str, pa.Array]:
    with capture_notes():
        block = next(table.iter_blocks(ReadRequest((), columns)), None)
    arrays = block.keys if block else [pa.nulls(0)] * len(columns)
    return {c.name: cells[:_MAX_SAMPLE_ROWS] for c, cells in zip(columns, arrays, strict=True)}


def _compute_codes(cells: pa.Array) -> np.ndarray:
    return np.asarray(cells.dictionary_encode(null_encoding="encode").indices, np.int64)


def _combine_codes(codes: Sequence[np.ndarray]) -> np.ndarray:
    """Return consecutive integers from 0, which are equal only where all of `codes` are."""
    return reduce(lambda left, right: _compute_codes(pa.array(left * len(left) + right)), codes)


def _find_series_names(
    codes: dict[str, np.ndarray], instants: np.ndarray, min_count: int
) -> tuple[str, ...]:
    """Return the column, or else the pair such as (station, pollutant), with the most series."""
    for size in 1, 2:
        counts = {
            names: _count_series(_combine_codes([codes[name] for name in names]), instants)
            for names in combinations(codes, size)
        }
        if max(counts.values(), default=0) >= min_count:
            return max(counts, key=counts.__getitem__)
    return ()


def _count_series(series: np.ndarray, instants: np.ndarray) -> int:
    """Return the number of distinct `series` if each repeats at different `instants`, or else 0."""
    series_count = int(series.max(initial=-1)) + 1
    if not 0 < series_count * _MIN_ROWS_PER_SERIES <= len(series):
        return 0
    pair_count = _combine_codes([series, instants]).max() + 1
    return series_count if pair_count >= _MIN_DISTINCT_FRACTION * len(series) else 0


def _select_pivot(time_columns: list[TableColumn], arrays: dict[str, pa.Array]) -> tuple[str, str]:
    """Return the first column that has several hours, or else the dates, and its `--pivot`."""
    for column in time_columns:
        if column.kind == "number":
            return column.name, column.name
        with capture_notes():
            hours = extract_time_part(arrays[column.name], GroupKey(column.name, "hour"), "")
        if len(hours.drop_null().unique()) > 1:
            return column.name, f"{column.name}:hour"
    return time_columns[0].name, f"{time_columns[0].name}:date"


def _log_command(table: Table, series_names: Sequence[str], time_name: str, pivot: str) -> None:
    group_by = ",".join(f'"{name}"' if "," in name else name for name in series_names)
    series = " and ".join(map(repr, series_names))
    file = table.file
    path = str(file if file.is_explicit else file.path.parents[len(file.relative_path.parts) - 1])
    command = Message(
        f"add group_by={group_by!r}, pivot={pivot!r}",
        "run: "
        + shlex.join(["urbanchunks", "ingest", path, "--group-by", group_by, "--pivot", pivot]),
    )
    log_note(
        t"{file} has repeated readings of each {series} over {time_name!r}, and each "
        t"reading is a sample. To cluster the profile of each {series} instead, {command}",
        logging.WARNING,
    )
