"""Feather files, which are Arrow's own format."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.readers.arrow import TypedTable, infer_columns, read_range_indexes
from urbanchunks.tables.table import ReadRequest, TableReadOptions

_STRIP_BYTES = 32 << 20  # a batch is decompressed whole, but only for the requested columns


@dataclass(frozen=True, kw_only=True)
class FeatherTable(TypedTable):
    """A Feather file."""

    batch_row_count: int

    def split_request(self, request: ReadRequest) -> list[ReadRequest]:
        """Split `request` into numeric column groups that fit in memory, and one for the keys."""
        scalar_columns = tuple(
            column for column in request.numeric_columns if not column.list_field
        )
        step = max(1, _STRIP_BYTES // (8 * max(1, self.batch_row_count)))
        strips = [
            scalar_columns[start : start + step] for start in range(0, len(scalar_columns), step)
        ]
        strips += [
            tuple(c for c in request.numeric_columns if c.list_field == field)
            for field in self.list_lengths
        ]
        keys = [ReadRequest((), request.key_columns)] if request.key_columns else []
        return [ReadRequest(strip) for strip in strips if strip] + keys

    def iter_batches(self, fields: list[str], batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield these fields, in the file's own batches."""
        return _iter_batches(self.file, fields)


def open_feather(file: InputFile, read_options: TableReadOptions) -> FeatherTable:
    """Read a Feather file's schema, and the length of its batches."""
    with _open_reader(file) as reader:
        schema = reader.schema
    columns, lengths = infer_columns(file, schema, partial(_iter_field_arrays, file), read_options)
    sizes = [len(batch) for batch in _iter_batches(file, [])]
    rows, index = max(sizes, default=0), read_range_indexes(schema, sum(sizes), columns)
    return FeatherTable(
        file=file,
        columns=(*columns, *index),
        read_options=read_options,
        resident_bytes=2 * 8 * rows * max([1, *lengths.values()]),  # compressed and decompressed
        preserves_types=True,
        list_lengths=lengths,
        range_indexes=index,
        batch_row_count=rows,
    )


@contextmanager
def _open_reader(
    file: InputFile, fields: list[int] | None = None
) -> Iterator[pa.RecordBatchFileReader]:
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    with file.open() as stream:
        try:
            yield pa.ipc.open_file(stream, options=options)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {file} as Feather (version 2): {error}") from error


def _iter_batches(file: InputFile, fields: list[str]) -> Iterator[pa.RecordBatch]:
    with _open_reader(file) as reader:
        positions = list(map(reader.schema.get_field_index, fields))
    # Arrow reads all columns if given an empty list.
    with _open_reader(file, positions or [0]) as reader:
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _iter_field_arrays(file: InputFile, field: str) -> Iterator[pa.Array]:
    return (batch[0] for batch in _iter_batches(file, [field]))
