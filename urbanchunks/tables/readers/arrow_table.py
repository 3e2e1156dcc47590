"""In-memory tables that export Arrow data, such as pyarrow's and polars'."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.readers.arrow import TypedTable, infer_columns, read_range_indexes
from urbanchunks.tables.table import TableReadOptions


@dataclass(frozen=True, kw_only=True)
class ArrowTable(TypedTable):
    """A table that shares the buffers of the user's."""

    data: pa.Table

    def iter_batches(self, fields: list[str], batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield these fields. Small chunks are joined, since each batch has a fixed cost."""
        selected = self.data.select(fields)
        for start in range(0, len(selected), batch_row_count):
            yield from selected.slice(start, batch_row_count).combine_chunks().to_batches()


def open_arrow_table(file: InputFile, data: object, read_options: TableReadOptions) -> ArrowTable:
    """Describe an object that implements `__arrow_c_stream__`."""
    try:
        table = pa.table(data.to_frame() if hasattr(data, "to_frame") else data)  # a Series
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {file} as a table: {error}") from error
    columns, lengths = infer_columns(
        file, table.schema, lambda field: iter(table[field].chunks), read_options
    )
    range_indexes = read_range_indexes(table.schema, len(table), columns)
    return ArrowTable(
        file=file,
        columns=(*columns, *range_indexes),
        read_options=read_options,
        preserves_types=True,
        list_lengths=lengths,
        range_indexes=range_indexes,
        data=table,
    )
