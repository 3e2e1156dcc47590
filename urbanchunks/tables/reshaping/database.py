"""A temporary DuckDB database, which spills to local disk beyond its memory limit.

Queries name columns by position, and contain no user text. Each database has one thread, so sums
are reproducible; concurrency comes from running several tasks.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import pyarrow as pa

from urbanchunks.engine.runtime.memory import MB
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

if TYPE_CHECKING:
    import duckdb

MEMORY_LIMIT_BYTES = 192 * MB
LIBRARY_BYTES = 60 * MB  # DuckDB's code, and the allocations that its limit excludes


class Database:
    """Runs queries on streams of Arrow batches."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection
        self.stream_error: Exception | None = None  # which DuckDB would reduce to its text

    def register_stream(
        self, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
    ) -> None:
        """Make `batches` the table `name`, which one query can read once."""
        reader = pa.RecordBatchReader.from_batches(schema, self._record_errors(batches))
        # DuckDB would wrap the reader itself in a scanner, which reads ahead without a limit.
        self.connection.register(name, reader.__arrow_c_stream__())

    def _record_errors(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            yield from batches
        except Exception as error:
            self.stream_error = error
            raise

    def iter_batches(self, query: str, batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield the result of `query`."""
        yield from self.connection.sql(query).to_arrow_reader(batch_row_count)


@contextmanager
def open_database(memory_limit_bytes: int = MEMORY_LIMIT_BYTES) -> Iterator[Database]:
    """Yield an empty database, and delete it afterwards."""
    import duckdb

    with TemporaryDirectory(prefix="urbanchunks-") as directory:
        config: dict[str, str | bool | int | float | list[str]] = {
            "threads": 1,
            "memory_limit": f"{memory_limit_bytes}B",
            "temp_directory": directory,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            database = Database(connection)
            try:
                yield database
            except (duckdb.Error, OSError) as error:  # Arrow reports DuckDB's errors as OSError
                raise database.stream_error or UserError(
                    t"Cannot reshape the table: {str(error).partition('\n')[0]} Use fewer "
                    t"{Option('columns')}, more {Option('memory')}, or a TMPDIR with more space."
                ) from None
