"""A left join: each row of the first table, beside the row of each other table with its key."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.tables.merged_schema import ColumnsByName
from urbanchunks.tables.reshaping.database import Database, open_database
from urbanchunks.tables.reshaping.key_text import encode_keys
from urbanchunks.tables.table import (
    ReadRequest,
    RowFilter,
    Table,
    TableBlock,
    get_block_row_count,
)

_MAX_BATCH_ROWS = 8192  # since keys may be long texts or geometries
_MAX_LISTED_KEYS = 5


@dataclass(frozen=True)
class JoinInput:
    """One side of a join: a table, or the files of a directory that have the same columns."""

    tables: list[Table]
    table_columns: list[ColumnsByName]
    key_name: str
    source_names: dict[str, str]  # of its columns, by their names in the joined table

    def __str__(self) -> str:
        return format_names([str(table.file) for table in self.tables], 1)

    @property
    def conditions(self) -> set[tuple[str, tuple[str, ...]]]:
        """The column names and globs that select its rows."""
        row_filter = self.tables[0].row_filter or RowFilter((), ())
        names = (column.name.casefold() for column in row_filter.columns)
        return set(zip(names, row_filter.globs, strict=True))


@dataclass(frozen=True, kw_only=True)
class JoinedTable(Table):
    """The join of `inputs`, which is computed each time that it is read."""

    inputs: tuple[JoinInput, ...]
    memory_limit_bytes: int

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows in the first table's order, and report unmatched and duplicate keys."""
        sides = [_JoinSide(i, each, request) for i, each in enumerate(self.inputs)]
        first, *others = sides
        with open_database(self.memory_limit_bytes) as database:
            for side in sides:
                side.load_rows(database)
            _report_repeated_keys(database, first)
            for side in others:
                _remove_duplicate_rows(database, first, side)
                _resolve_unmatched_keys(database, first, side)
            columns = ", ".join(name for side in sides for name in side.output_names)
            joins = " ".join(
                f"LEFT JOIN {side.name} ON {side.name}.key = {first.name}.key" for side in others
            )
            query = f"SELECT {columns} FROM {first.name} {joins} ORDER BY {first.name}.rowid"
            step = min(_MAX_BATCH_ROWS, get_block_row_count(len(request.numeric_columns)))
            for batch in database.iter_batches(query, step):
                yield _build_block(batch, sides, request)


class _JoinSide:
    """The database table of one input. A row's numbers are one blob, since they may be many."""

    def __init__(self, index: int, source: JoinInput, request: ReadRequest) -> None:
        self.name, self.source = f"side_{index}", source
        self.allows_totals = request.allows_totals or index > 0
        self.numeric_columns, self.key_columns = (
            {j: column for j, column in enumerate(columns) if column.name in source.source_names}
            for columns in (request.numeric_columns, request.key_columns)
        )
        self.numbers_type = pa.binary(8 * len(self.numeric_columns))
        fields = {
            f"{self.name}_{j}": _get_storage_type(c.arrow_type) for j, c in self.key_columns.items()
        }
        fields |= {f"{self.name}_numbers": self.numbers_type} if self.numeric_columns else {}
        self.output_names = list(fields)
        self.schema = pa.schema({"key": pa.string()} | fields)

    def load_rows(self, database: Database) -> None:
        """Read the input into `database`."""
        database.register_stream("rows", self.schema, self._iter_batches())
        database.connection.execute(f"CREATE TABLE {self.name} AS FROM rows")

    def _iter_batches(self) -> Iterator[pa.RecordBatch]:
        for table, columns in zip(self.source.tables, self.source.table_columns, strict=True):
            for block in table.iter_blocks(self._build_request(columns)):
                join_keys, *arrays = block.keys
                if self.numeric_columns:
                    buffers = [None, pa.py_buffer(np.ascontiguousarray(block.values, float))]
                    arrays.append(pa.Array.from_buffers(self.numbers_type, len(join_keys), buffers))
                encoded = encode_keys(join_keys, table.read_options.missing_tokens)
                arrays.insert(0, encoded.dictionary_decode())
                yield pa.record_batch(arrays, self.schema.names).cast(self.schema)

    def _build_request(self, columns: ColumnsByName) -> ReadRequest:
        names = self.source.source_names
        keys = [
            replace(columns[names[column.name]], arrow_type=column.arrow_type)
            for column in self.key_columns.values()
        ]
        numeric_columns = tuple(columns[names[c.name]] for c in self.numeric_columns.values())
        key_columns = (columns[self.source.key_name], *keys)
        return ReadRequest(numeric_columns, key_columns, allows_totals=self.allows_totals)


def _get_storage_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return a type in which DuckDB keeps values of `arrow_type` exactly."""
    return (
        pa.type_for_alias(f"int{arrow_type.bit_width}")
        if pa.types.is_temporal(arrow_type)
        else arrow_type
    )


def _build_block(
    batch: pa.RecordBatch, sides: Sequence[_JoinSide], request: ReadRequest
) -> TableBlock:
    values, keys = np.full((len(batch), len(request.numeric_columns)), np.nan), {}
    for side in sides:
        for j, column in side.key_columns.items():
            keys[j] = batch[f"{side.name}_{j}"].cast(column.arrow_type)
        if indices := list(side.numeric_columns):
            blobs = batch[f"{side.name}_numbers"]
            source_values = np.frombuffer(b"".join(blobs.drop_null().to_pylist()))
            values[np.ix_(np.asarray(blobs.is_valid()), indices)] = source_values.reshape(
                -1, len(indices)
            )
    return TableBlock(values, tuple(keys[j] for j in sorted(keys)))


def _summarise_keys(database: Database, query: str) -> tuple[int, str]:
    """Return the row count of `query`, and the first values of its column `key`, as text."""
    examples = f"min(coalesce(key, ''), {_MAX_LISTED_KEYS})"
    ((count, keys),) = database.connection.sql(
        f"SELECT count(*), {examples} FROM ({query})"
    ).fetchall()
    return count, ", ".join(map(repr, dict.fromkeys(keys or ())))


def _select_duplicate_keys(side: _JoinSide) -> str:
    return f"SELECT key FROM {side.name} WHERE key IS NOT NULL GROUP BY key HAVING count(*) > 1"


def _report_repeated_keys(database: Database, first: _JoinSide) -> None:
    count, examples = _summarise_keys(database, _select_duplicate_keys(first))
    if count:
        log_note(
            f"{first.source} has {count:,} duplicate key(s), such as {examples}. Each of their "
            "rows is kept, and gets the same match."
        )


def _remove_duplicate_rows(database: Database, first: _JoinSide, side: _JoinSide) -> None:
    """Keep one row for each key. Raise `UserError` if the choice would change the result."""
    duplicates = _select_duplicate_keys(side)
    count, examples = _summarise_keys(database, duplicates)
    if not count:
        return
    row_hash = f"hash({', '.join(side.schema.names)})"
    conflicts = (
        f"{duplicates} AND min({row_hash}) < max({row_hash}) INTERSECT SELECT key FROM {first.name}"
    )
    conflict_count, conflict_examples = _summarise_keys(database, conflicts)
    if conflict_count:
        raise UserError(
            t"{side.source} has {conflict_count:,} duplicate key(s) in {side.source.key_name!r} "
            t"whose rows differ, such as {conflict_examples}. For {Option('join')}, select one row "
            t"of each with {Option('where')}, or give this table first."
        )
    log_note(
        f"{side.source} has {count:,} duplicate key(s), such as {examples}. Their rows are equal "
        "or unmatched, so one of each is kept."
    )
    database.connection.execute(
        f"DELETE FROM {side.name} WHERE key IS NOT NULL "
        f"AND rowid NOT IN (SELECT min(rowid) FROM {side.name} GROUP BY key)"
    )


def _resolve_unmatched_keys(database: Database, first: _JoinSide, side: _JoinSide) -> None:
    """Report the unmatched rows. Delete those of `first` if they fail a condition on `side`."""
    row_count, _ = _summarise_keys(database, f"FROM {first.name}")
    (count, examples), (unused_count, unused_examples) = (
        _summarise_keys(database, f"FROM {left.name} ANTI JOIN {right.name} USING (key)")
        for left, right in ((first, side), (side, first))
    )
    if count == row_count > 0:
        raise UserError(
            t"{Option('join')} matches no rows: {first.source.key_name!r} of {first.source} has "
            t"{examples}, and {side.source.key_name!r} of {side.source} has "
            t"{unused_examples or 'no rows'}."
        )
    if count:
        treatment = t"They have missing values in its columns."
        if side.source.conditions - first.source.conditions:
            treatment = t"They are left out, since {Option('where')} tests its columns."
            database.connection.execute(
                f"DELETE FROM {first.name} WHERE NOT EXISTS "
                f"(FROM {side.name} WHERE {side.name}.key = {first.name}.key)"
            )
        log_note(
            t"{count:,} of {row_count:,} rows of {first.source} are unmatched in {side.source}, "
            t"such as {examples}. {treatment}"
        )
    if unused_count:
        log_note(
            f"{unused_count:,} rows of {side.source} are unmatched in {first.source}, such as "
            f"{unused_examples}. They are left out."
        )
