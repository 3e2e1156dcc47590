"""Delta Lake tables, through deltalake, which applies the log, deletions and column mapping."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from urbanchunks.engine.storage import urls
from urbanchunks.engine.storage.url_filesystems import get_s3_connection
from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.tables.readers.arrow import PREVIEW_ROW_COUNT, TypedTable, infer_columns
from urbanchunks.tables.table import TableReadOptions

if TYPE_CHECKING:
    import deltalake

_LIBRARY_BYTES = 150 << 20


@dataclass(frozen=True, kw_only=True)
class DeltaLakeTable(TypedTable):
    """One version of a Delta Lake table."""

    version: int

    def iter_batches(self, fields: list[str], batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield these fields."""
        with _open_table(self.file, self.version) as table:
            yield from _scan_table(table, fields, batch_row_count)


def open_delta(file: InputFile, read_options: TableReadOptions) -> DeltaLakeTable:
    """Read the schema of the table's latest version."""
    with _open_table(file) as table:

        def peek(field: str) -> Iterator[pa.Array]:
            return (batch[0] for batch in _scan_table(table, [field], PREVIEW_ROW_COUNT))

        schema = pa.schema(table.schema().to_arrow())
        columns, lengths = infer_columns(file, schema, peek, read_options)
        partition_names = table.metadata().partition_columns
        return DeltaLakeTable(
            file=file,
            columns=tuple(
                replace(c, kind="id") if c.name in partition_names else c for c in columns
            ),
            read_options=read_options,
            resident_bytes=_LIBRARY_BYTES,
            preserves_types=True,
            list_lengths=lengths,
            version=table.version(),
        )


def _scan_table(
    table: deltalake.DeltaTable, fields: list[str], batch_row_count: int
) -> pa.RecordBatchReader:
    session_config = {
        "datafusion.execution.target_partitions": 1,  # so that the order of rows is repeatable
        "datafusion.execution.batch_size": batch_row_count,
    }
    return pa.RecordBatchReader.from_stream(table.scan(fields, session_config=session_config))


@contextmanager
def _open_table(file: InputFile, version: int | None = None) -> Iterator[deltalake.DeltaTable]:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise UserError(
            f"{file} is a Delta Lake table, whose Parquet files may hold deleted rows. To read "
            "it, install the `delta` extra of urbanchunks, or the package deltalake."
        ) from None
    try:
        yield DeltaTable(file.location, version, _get_storage_options(file.location))
    except (DeltaError, pa.ArrowException, OSError) as error:
        raise file.build_read_error(f"Cannot read {file} as Delta Lake: {error}") from error


def _get_storage_options(location: str) -> dict[str, str]:
    """Return deltalake's options for the same S3 endpoint as s3fs."""
    if not urls.is_s3_url(location):
        return {}
    endpoint_url, is_anonymous = get_s3_connection(location)
    options = {"AWS_SKIP_SIGNATURE": "true"} if is_anonymous else {}
    if endpoint_url:
        options |= {"AWS_ENDPOINT_URL": endpoint_url, "AWS_ALLOW_HTTP": "true"}
    return options
