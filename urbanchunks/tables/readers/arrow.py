"""Base reader for typed tables that are read as Arrow batches."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from urbanchunks.engine.limits import MAX_FEATURES
from urbanchunks.engine.storage.row_reader import get_working_dtype
from urbanchunks.engine.storage.units import SECONDS
from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.inference.column_kinds import infer_text_column
from urbanchunks.tables.inference.column_types import MAX_HEAD_ROWS
from urbanchunks.tables.inference.identifiers import (
    are_numeric_times,
    has_identifier_hint,
    has_identifier_values,
    is_entity_name,
    is_identifier_name,
    is_time_name,
)
from urbanchunks.tables.inference.number_format import NumberFormat, detect_decimal_separator
from urbanchunks.tables.inference.total_detection import SubtotalDetector
from urbanchunks.tables.readers.cells import (
    cast_to_float,
    expand_lists,
    group_columns,
    parse_numeric_cells,
)
from urbanchunks.tables.table import (
    ReadRequest,
    Table,
    TableBlock,
    TableColumn,
    TableReadOptions,
    get_block_row_count,
    get_common_dtype,
)

PREVIEW_ROW_COUNT = 256  # rows read to infer list lengths, text columns and identifiers
# Each preview costs a read, and identifiers are usually among the first columns.
_MAX_PREVIEWED_INTEGER_COLUMNS = 50
_UNNAMED_INDEX = "__index_level_0__"  # pandas' column name for a saved unnamed index
_NUMERIC_PREDICATES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_duration,
)
# The types that Arrow converts to a tensor in one call.
_TENSOR_TYPES = (
    pa.float64(),
    pa.float32(),
    pa.int64(),
    pa.int32(),
)
_KEY_NAME_PREDICATES = (has_identifier_hint, is_entity_name, is_time_name)
_STRING_PREDICATES = (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)
_LIST_PREDICATES = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


@dataclass(frozen=True, kw_only=True)
class TypedTable(Table):
    """A table with a schema."""

    # See `read_range_indexes`.
    range_indexes: dict[TableColumn, range] = field(default_factory=dict)
    row_offset: int = 0  # of a part from `split_rows`, in its file

    def iter_batches(self, fields: list[str], batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield these fields, about `batch_row_count` rows at a time if the format allows."""
        raise NotImplementedError

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows. Raise `UserError` at the end if any is a total."""
        detector = SubtotalDetector(self.read_options.nodata)
        allows_totals = request.allows_totals or self.read_options.footer is not None
        for block, row_numbers in self._iter_numbered_blocks(request):
            if request.numeric_columns and not allows_totals:
                detector.add_rows(block.values, row_numbers)
            yield block
        detector.check_no_subtotals(self.file)

    def _iter_numbered_blocks(
        self, request: ReadRequest
    ) -> Iterator[tuple[TableBlock, np.ndarray]]:
        filter_columns = self.row_filter.columns if self.row_filter else ()
        columns = (*request.numeric_columns, *request.key_columns, *filter_columns)
        fields = dict.fromkeys(
            c.list_field or c.name for c in columns if not self.is_row_number_column(c)
        )
        step = get_block_row_count(sum(self.list_lengths.get(name, 1) for name in fields))
        ranges = {c.name: values for c, values in self.range_indexes.items() if c.name in fields}
        row_count = self.row_offset
        try:
            for stored in self.iter_batches([name for name in fields if name not in ranges], step):
                batch = _append_range_indexes(_cast_string_views(stored), ranges, row_count)
                for start in range(0, len(batch), step):
                    yield from self._select_rows(
                        batch.slice(start, step), request, row_count + start
                    )
                row_count += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {self.file}: {error}") from error

    def _select_rows(
        self, batch: pa.RecordBatch, request: ReadRequest, row_offset: int
    ) -> Iterator[tuple[TableBlock, np.ndarray]]:
        """Yield the block of the rows that `row_filter` keeps, if there are any."""
        row_numbers = np.arange(row_offset + 1, row_offset + len(batch) + 1)
        if self.row_filter:
            mask = self.row_filter.compute_mask([batch[c.name] for c in self.row_filter.columns])
            if name := self.row_filter.row_number_name:
                batch = batch.append_column(name, pa.array(row_numbers))
            batch, row_numbers = batch.filter(mask), row_numbers[mask]
        if len(batch):
            keys = tuple(_cast_keys(batch[c.name], c, request) for c in request.key_columns)
            values = self._convert_batch(batch, request.numeric_columns, row_numbers)
            yield TableBlock(values, keys), row_numbers

    def _convert_batch(
        self, batch: pa.RecordBatch, columns: tuple[TableColumn, ...], row_numbers: np.ndarray
    ) -> np.ndarray:
        dtype = get_working_dtype(get_common_dtype(columns))
        if columns and all(column.arrow_type in _TENSOR_TYPES for column in columns):
            scalar_columns = batch.select([column.name for column in columns])
            with suppress(TypeError):  # a later partition of a DataFrame may have other types
                tensor = scalar_columns.to_tensor(null_to_nan=True, row_major=False)
                return np.require(tensor.to_numpy(), dtype, "W")
        numeric_values = np.empty((len(batch), len(columns)), dtype, order="F")
        for positions, group in group_columns(columns, lambda c: c.list_field or c.name):
            cells = batch[group[0].list_field or group[0].name]
            numeric_values[:, positions] = self._convert_field(cells, group, row_numbers)
        return numeric_values

    def _convert_field(
        self, cells: pa.Array, columns: list[TableColumn], row_numbers: np.ndarray
    ) -> np.ndarray:
        """Return the (rows, columns) values of one field. A list has several columns."""
        column = columns[0]
        if column.arrow_type != pa.string() and not _matches_type(cells.type, _STRING_PREDICATES):
            if column.list_field:
                return expand_lists(self, cells, columns, row_numbers)
            return cast_to_float(cells)[:, None]
        separator = (
            self.read_options.decimal
            or column.decimal_separator
            or self.read_options.default_decimal
        )
        notation = NumberFormat(
            separator or ".", self.read_options.missing_tokens, is_certain=bool(separator)
        )
        return parse_numeric_cells(self, notation, cells.cast(pa.string()), columns, row_numbers)


def _cast_keys(cells: pa.Array, column: TableColumn, request: ReadRequest) -> pa.Array:
    is_kept = request.keeps_dictionaries and pa.types.is_dictionary(cells.type)
    return cells if is_kept else cells.cast(column.arrow_type)


def _cast_string_views(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with plain strings: polars exports views, which Arrow cannot filter."""
    for index, kind in enumerate(batch.schema.types):
        is_dictionary = pa.types.is_dictionary(kind)
        if pa.types.is_string_view(kind.value_type if is_dictionary else kind):
            plain = pa.dictionary(kind.index_type, pa.string()) if is_dictionary else pa.string()
            batch = batch.set_column(index, batch.field(index).name, batch[index].cast(plain))
    return batch


def _append_range_indexes(
    batch: pa.RecordBatch, ranges: dict[str, range], row_offset: int
) -> pa.RecordBatch:
    for name, numeric_values in ranges.items():
        batch_values = numeric_values[row_offset : row_offset + len(batch)]
        batch = batch.append_column(
            name, pa.array(np.arange(batch_values.start, batch_values.stop, batch_values.step))
        )
    return batch


def read_range_indexes(
    schema: pa.Schema, row_count: int, stored_columns: tuple[TableColumn, ...]
) -> dict[TableColumn, range]:
    """Return the column and the values of a pandas index that is saved as its bounds alone."""
    field_values = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict):
            name = str(index["name"] or _UNNAMED_INDEX)
            numeric_values = range(index["start"], index["stop"], index["step"])
            kind = (
                "positions"
                if name == _UNNAMED_INDEX and numeric_values == range(row_count)
                else "id"
            )
            # A part of a DataFrame may still have the bounds of the whole.
            if len(numeric_values) == row_count and all(
                name not in (c.name, c.list_field) for c in stored_columns
            ):
                field_values[TableColumn(name, kind, 0, pa.int64(), is_index=True)] = numeric_values
    return field_values


def _get_numpy_dtype(arrow_type: pa.DataType) -> str:
    is_number = pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)
    return np.dtype(arrow_type.to_pandas_dtype() if is_number else float).str


def infer_columns(
    file: InputFile,
    schema: pa.Schema,
    preview_field: Callable[[str], Iterator[pa.Array]],
    read_options: TableReadOptions,
) -> tuple[tuple[TableColumn, ...], dict[str, int]]:
    """Return a schema's columns, and the length of its lists. `preview_field` yields a field's
    values.
    """
    if len(set(schema.names)) < len(schema.names):
        raise UserError(f"{file} has two columns with one name.")
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    integers = [field.name for field in schema if pa.types.is_integer(field.type)]
    peeked = set(integers[:_MAX_PREVIEWED_INTEGER_COLUMNS])
    columns, lengths = [], {}
    for position, (name, kind) in enumerate(zip(schema.names, schema.types, strict=True)):
        if _matches_type(kind, _LIST_PREDICATES) and _matches_type(
            kind.value_type, _NUMERIC_PREDICATES
        ):
            field_values = (
                pc.max(pc.list_value_length(lists)).as_py() for lists in preview_field(name)
            )
            lengths[name] = next(filter(None, field_values), 0)
            if lengths[name] > MAX_FEATURES:
                raise UserError(f"{file} has lists of over {MAX_FEATURES:,} numbers, the limit.")
        column = _build_column(name, kind, position, is_index=name in index)
        if length := lengths.get(name):
            columns += replace(column, dtype=_get_numpy_dtype(kind.value_type)).expand_list(length)
        elif column.arrow_type == pa.string() and column.kind == "text":
            head_values = _iter_head_values(preview_field(name))
            columns += (inferred := _classify_text_column(column, head_values, read_options))
            lengths |= {c.list_field: len(inferred) for c in inferred if c.list_field}
        elif (
            column.kind == "number"
            and not column.unit
            and (name in peeked or any(test(name) for test in _KEY_NAME_PREDICATES))
        ):
            columns.append(_classify_numeric_column(column, _iter_head_values(preview_field(name))))
        else:
            columns.append(column)
    if len({column.name for column in columns}) < len(columns):
        raise UserError(f"{file} has a column with the name of a position in one of its lists.")
    return tuple(columns), lengths


def _iter_head_values(arrays: Iterator[pa.Array]) -> Iterator[Any]:
    """Yield the values in a column's first rows, without the nulls."""
    cells = chain.from_iterable(part[:MAX_HEAD_ROWS].to_pylist() for part in arrays)
    return (cell for cell in islice(cells, MAX_HEAD_ROWS) if cell is not None)


def _classify_numeric_column(column: TableColumn, values: Iterator[float]) -> TableColumn:
    """Return `column` as an identifier if its first values are times or look assigned."""
    sample = list(islice(values, PREVIEW_ROW_COUNT))
    integers = [int(value) for value in sample if value % 1 == 0]
    is_identifier = len(integers) == len(sample) and has_identifier_values(column.name, integers)
    is_key = is_identifier or are_numeric_times(column.name, list(map(float, sample)))
    return replace(column, kind="id") if is_key else column


def _classify_text_column(
    column: TableColumn, values: Iterator[str], read_options: TableReadOptions
) -> list[TableColumn]:
    """Classify a text column as for a CSV file. A few rows suffice to detect non-numeric text."""
    number_format = NumberFormat(read_options.decimal or ".", read_options.missing_tokens)
    cells: list[str] = []
    for count in (PREVIEW_ROW_COUNT, MAX_HEAD_ROWS):
        cells += map(str.strip, islice(values, count))
        first, *others = infer_text_column(column, cells, number_format)
        if first.list_field or first.kind not in ("number", "empty"):
            return [first, *others]
    separator = detect_decimal_separator(cell.removesuffix(first.unit) for cell in cells)[0]
    return [replace(first, decimal_separator=separator) if cells else column]


def _matches_type(
    arrow_type: pa.DataType, predicates: tuple[Callable[[pa.DataType], bool], ...]
) -> bool:
    return any(test(arrow_type) for test in predicates)


def _build_column(name: str, arrow_type: pa.DataType, index: int, *, is_index: bool) -> TableColumn:
    is_category = pa.types.is_dictionary(arrow_type)
    arrow_type = arrow_type.value_type if is_category else arrow_type
    arrow_type = pa.string() if _matches_type(arrow_type, _STRING_PREDICATES) else arrow_type
    if is_index or is_category:
        holds = "id"
    elif pa.types.is_temporal(arrow_type) and not pa.types.is_duration(arrow_type):
        holds = "dates"
    elif arrow_type == pa.string() or _matches_type(arrow_type, _NUMERIC_PREDICATES):
        holds = (
            "id" if is_identifier_name(name) else "text" if arrow_type == pa.string() else "number"
        )
    elif pa.types.is_null(arrow_type):
        holds = "empty"
    else:
        holds = "id" if name and is_identifier_name(name) else "other"
    unit, dtype = SECONDS * pa.types.is_duration(arrow_type), _get_numpy_dtype(arrow_type)
    return TableColumn(name, holds, index, arrow_type, unit=unit, dtype=dtype, is_index=is_index)
