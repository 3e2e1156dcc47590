"""Parquet files, with the values of the hive partitions that they lie in."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from urbanchunks.errors import UserError
from urbanchunks.io.geoparquet import convert_to_wkb, read_geometry_column
from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.readers.arrow import (
    PREVIEW_ROW_COUNT,
    TypedTable,
    infer_columns,
    read_range_indexes,
)
from urbanchunks.tables.table import ReadRequest, Table, TableBlock, TableColumn, TableReadOptions

# A reader may hold a whole column chunk of each column that it reads, so one task's columns have
# at most this many bytes per row group. Larger chunks are read a page at a time.
_STRIP_BYTES = 24 << 20
_MAX_STRIP_FIELDS = 256
# So that one long file keeps several cores busy.
_MIN_STRIP_COUNT, _MIN_PARALLEL_BYTES = 4, 16 << 20
_BYTES_PER_FOOTER_BYTE = 16  # once it is parsed
_MAX_TEXT_BATCH_ROWS = 8192  # at a time, since the footer does not say how long the text is
_MIN_PART_ROWS, _MAX_PART_COUNT = 1 << 21, 16  # of `split_rows`
_INTERVAL_TYPE = pa.duration("ms")
_MILLISECONDS_PER_FIELD = (30 * 86_400_000, 86_400_000, 1)  # months, as in SQL; days; the rest
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, kw_only=True)
class ParquetTable(TypedTable):
    """A Parquet file."""

    partitions: dict[str, str | None]
    chunk_bytes: dict[str, int]  # of each field, in the largest row group
    geometry_encoding: str
    interval_fields: frozenset[str]  # of the type INTERVAL, which Arrow reads as bytes
    row_count: int  # of the whole file
    row_groups: list[int] | None = None  # those to read, if not all
    dictionary_fields: tuple[str, ...] = ()  # those to read without expanding their text

    def split_rows(self) -> list[Table]:
        """Split a long file into runs of row groups."""
        part_count = min(self.row_count // _MIN_PART_ROWS, _MAX_PART_COUNT)
        if part_count < 2:
            return [self]
        with _open_reader(self.file) as parquet:
            sizes = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
        offsets = np.cumsum([0, *sizes]).tolist()
        return [
            replace(self, row_groups=indices.tolist(), row_offset=offsets[indices[0]])
            for indices in np.array_split(np.arange(len(sizes)), min(part_count, len(sizes)))
        ]

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows."""
        keys = request.key_columns if request.keeps_dictionaries else ()
        names = {c.name for c in keys if c.arrow_type == pa.string()} - self.partitions.keys()
        return TypedTable.iter_blocks(replace(self, dictionary_fields=tuple(names)), request)

    def split_request(self, request: ReadRequest) -> list[ReadRequest]:
        """Split `request` into numeric column groups that fit in memory, and one for the keys."""
        fields: dict[str, list[TableColumn]] = {}
        for column in request.numeric_columns:
            fields.setdefault(column.list_field or column.name, []).append(column)
        strip_count = _MIN_STRIP_COUNT if self.file.size_bytes > _MIN_PARALLEL_BYTES else 1
        min_field_bytes = _STRIP_BYTES / min(_MAX_STRIP_FIELDS, -(-len(fields) // strip_count))
        strips: list[list[TableColumn]] = []
        capacity = 0.0
        for field, columns in fields.items():
            size = max(min_field_bytes, self.chunk_bytes.get(field, 0))
            if size > capacity + 1:
                strips.append([])
                capacity = _STRIP_BYTES
            strips[-1] += columns
            capacity -= size
        keys = [ReadRequest((), request.key_columns)] if request.key_columns else []
        # Totals are sought only among the first columns, as in a text table.
        return [ReadRequest(tuple(s), allows_totals=i > 0) for i, s in enumerate(strips)] + keys

    def iter_batches(self, fields: list[str], batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield these fields."""
        stored_fields = [field for field in fields if field not in self.partitions]
        expanded_fields = set(stored_fields).difference(self.dictionary_fields)
        with _open_reader(self.file, self.dictionary_fields) as parquet:
            schema = parquet.schema_arrow
            if not all(pa.types.is_primitive(schema.field(name).type) for name in expanded_fields):
                batch_row_count = min(batch_row_count, _MAX_TEXT_BATCH_ROWS)
            batches = parquet.iter_batches(
                batch_row_count, self.row_groups, stored_fields, use_threads=False
            )
            for batch in map(self._convert_intervals, batches):
                yield self._append_partition_columns(self._convert_geometry(batch))

    def _convert_intervals(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name in self.interval_fields.intersection(batch.schema.names):
            cells = batch[name]
            counts = np.frombuffer(cells.buffers()[1], "<u4", 3 * len(cells), 12 * cells.offset)
            ticks = counts.reshape(-1, 3) @ np.array(_MILLISECONDS_PER_FIELD)
            durations = pa.array(ticks, _INTERVAL_TYPE, mask=np.asarray(cells.is_null()))
            batch = batch.drop_columns(name).append_column(name, durations)
        return batch

    def _convert_geometry(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not self.geometry or (name := self.geometry.column) not in batch.schema.names:
            return batch
        wkb = convert_to_wkb(batch[name], self.geometry_encoding)
        return batch.drop_columns(name).append_column(name, wkb)

    def _append_partition_columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name, value in self.partitions.items():
            batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
        return batch


def open_parquet(file: InputFile, read_options: TableReadOptions) -> ParquetTable:
    """Read a Parquet file's schema."""
    with _open_reader(file) as parquet:

        def peek(field: str) -> Iterator[pa.Array]:
            return (batch[0] for batch in parquet.iter_batches(PREVIEW_ROW_COUNT, columns=[field]))

        schema = parquet.schema_arrow
        geometry, geometry_encoding = read_geometry_column(parquet)
        if geometry:
            wkb_field = pa.field(geometry.column, pa.binary())
            schema = schema.set(schema.get_field_index(geometry.column), wkb_field)
        interval_fields = frozenset(
            c.path for c in parquet.schema if c.converted_type == "INTERVAL"
        ).intersection(schema.names)
        for name in interval_fields:
            schema = schema.set(schema.get_field_index(name), pa.field(name, _INTERVAL_TYPE))
        columns, lengths = infer_columns(file, schema, peek, read_options)
        directories = (part.partition("=") for part in file.relative_path.parts[:-1] if "=" in part)
        partitions = {
            unquote(name): None if value == _NULL_PARTITION else unquote(value)
            for name, _, value in directories
        }
        # polars also stores a partition's column in the file.
        columns = tuple(replace(c, kind="id") if c.name in partitions else c for c in columns)
        partitions = {n: value for n, value in partitions.items() if n not in schema.names}
        columns += tuple(
            TableColumn(n, "id", 0, _infer_partition_type(v)) for n, v in partitions.items()
        )
        index = read_range_indexes(schema, parquet.metadata.num_rows, columns)
        return ParquetTable(
            file=file,
            columns=(*columns, *index),
            read_options=read_options,
            resident_bytes=_BYTES_PER_FOOTER_BYTE * parquet.metadata.serialized_size,
            preserves_types=True,
            list_lengths=lengths,
            geometry=geometry,
            geometry_encoding=geometry_encoding,
            interval_fields=interval_fields,
            row_count=parquet.metadata.num_rows,
            partitions=partitions,
            range_indexes=index,
            chunk_bytes=_get_column_chunk_bytes(parquet.metadata, lengths),
        )


def _infer_partition_type(value: str | None) -> pa.DataType:
    """Return the type that pyarrow reads this partition as, so that labels join to its rows."""
    if value is None:
        return pa.null()
    is_integer = re.fullmatch("-?[0-9]+", value) and abs(int(value)) <= np.iinfo("i4").max
    return pa.int32() if is_integer else pa.string()


@contextmanager
def _open_reader(
    file: InputFile, dictionary_fields: tuple[str, ...] = ()
) -> Iterator[pq.ParquetFile]:
    with file.open() as stream:
        try:
            yield pq.ParquetFile(
                stream,
                read_dictionary=dictionary_fields or None,
                buffer_size=1 << 16,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {file} as Parquet: {error}") from error


def _get_column_chunk_bytes(
    metadata: pq.FileMetaData, list_lengths: dict[str, int]
) -> dict[str, int]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    largest = max(groups, key=lambda group: group.total_byte_size, default=None)
    sizes: Counter[str] = Counter()
    for chunk in map(largest.column, range(largest.num_columns)) if largest else ():
        path = chunk.path_in_schema
        outer = path.rsplit(".", 2)[0]  # of `field.list.element`
        sizes[outer if outer in list_lengths else path] += chunk.total_uncompressed_size
    return dict(sizes)
