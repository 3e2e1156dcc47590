"""Reads tables in one pass: numeric columns into scratch tiles, and keys into the store."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import iadd
from posixpath import commonpath
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage import checksums
from urbanchunks.engine.storage.keys import GeometryColumn, KeyColumns, KeyPart, KeyWriter
from urbanchunks.engine.storage.row_reader import RowReader, get_working_dtype, is_narrow_dtype
from urbanchunks.errors import UserError
from urbanchunks.io.stacked_matrix import MatrixPart, StackedMatrix, make_column_indexer
from urbanchunks.messages import Message, Option
from urbanchunks.notes import capture_notes, log_note
from urbanchunks.tables.column_selection import ColumnSelection
from urbanchunks.tables.ingest_notes import log_file_notes
from urbanchunks.tables.merged_schema import ColumnsByName, get_key_type
from urbanchunks.tables.table import (
    ReadRequest,
    Table,
    TableBlock,
    deduplicate_names,
    get_common_dtype,
    select_partition,
)


@dataclass(frozen=True, slots=True)
class ScratchTile:
    """A block of numbers in a scratch file, column by column."""

    path: str
    shape: tuple[int, int]
    dtype: np.dtype
    checksum: str
    cache_token: str
    native_chunk_rows: int = 1

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` up to `stop`."""
        size = self.shape[0] * self.shape[1] * self.dtype.itemsize
        data = checksums.read_verified_bytes(self.path, size, self.checksum, self.cache_token)
        return data.view(self.dtype).reshape(self.shape, order="F")[start:stop]


@dataclass(frozen=True)
class _ReadTask:
    """A task that reads all rows of a subset of a table's columns."""

    name: str
    table: Table
    request: ReadRequest
    # The store's keys, if this task writes them: each is a position in the request, or a constant.
    key_sources: dict[str, int | str | None]


@dataclass(frozen=True)
class _ReaderGroup:
    """Vertically concatenated readers with the same columns."""

    row_offset: int
    names: list[str]
    readers: list[RowReader]


class TiledTables:
    """Tables that have been read, and whose columns can now be stacked in any order."""

    def __init__(
        self,
        tables: list[Table],
        selection: ColumnSelection,
        stage_runner: StageRunner,
        staging_directory: str,
    ) -> None:
        self.tables, self.selection = tables, selection
        self.directory, self.cache_token = f"{stage_runner.scratch}/tables", uuid4().hex
        self.thread_count = max(1, stage_runner.executor.thread_count // len(tables))
        self.geometry = self._find_common_geometry()
        self.key_schema, self.file_key = self._build_key_schema()
        plans = [self._plan_read_tasks(index) for index in range(len(tables))]
        read = partial(_run_read_task, self.directory, f"{staging_directory}/keys", self.key_schema)
        tasks = [task for plan in plans for task, _ in plan]
        if tables[0].file.kind == "memory":
            stage_runner.executor.start_stage("Read tables")
            task_results = [
                _read_in_memory_table(stage_runner.executor, read, task) for task in tasks
            ]
        else:
            task_results = stage_runner.run_stage("read-tables", read, tasks)
        log_file_notes(
            [Message(*note) for result in task_results for note in result["notes"]], logging.WARNING
        )
        results = iter(task_results)
        self.row_count = 0
        self.reader_groups: list[_ReaderGroup] = []
        self.key_parts: list[KeyPart] = []
        self.code_cells: dict[str, str] = {}  # of the features that proved to be codes
        for table, columns_by_name, plan in zip(
            tables, selection.table_columns, plans, strict=True
        ):
            self._append_table(
                table, columns_by_name, [(names, next(results)) for _, names in plan]
            )
        if not self.row_count:
            condition = t" that match {Option('where')}" if tables[0].row_filter else t""
            raise UserError(t"{tables[0].file} has no rows{condition}.")

    def stack_columns(self, names: list[str]) -> StackedMatrix:
        """Return these columns of all the rows."""
        index_of = {name: j for j, name in enumerate(names)}
        parts, cell_count = [], 0
        for group in self.reader_groups:
            pairs = [(j, index_of[name]) for j, name in enumerate(group.names) if name in index_of]
            indices = [make_column_indexer(side) for side in zip(*pairs, strict=True)]
            row = group.row_offset
            for reader in group.readers if pairs else ():
                parts.append(MatrixPart(row, reader, *indices))
                row += reader.shape[0]
            cell_count += (row - group.row_offset) * len(pairs)
        schemas = {
            id(columns_by_name): columns_by_name for columns_by_name in self.selection.table_columns
        }.values()
        dtype = get_common_dtype(
            columns_by_name[name]
            for columns_by_name in schemas
            for name in names
            if name in columns_by_name
        )
        return StackedMatrix(
            tuple(parts),
            (self.row_count, len(names)),
            get_working_dtype(dtype),
            is_fully_covered=cell_count == self.row_count * len(names),
            narrow_dtype=dtype if is_narrow_dtype(dtype) else None,
        )

    def get_keys(self, staging_directory: str) -> KeyColumns | None:
        """Return the keys that were written."""
        parquet = any(table.preserves_types for table in self.tables)
        if not (self.key_parts or parquet):
            return None
        names = [
            name
            for name in self.key_schema.names
            if not self.geometry or name != self.geometry.column
        ]
        return KeyColumns(
            f"{staging_directory}/keys", names, self.key_parts, parquet, self.geometry
        )

    def _find_common_geometry(self) -> GeometryColumn | None:
        geometries = {table.geometry for table in self.tables}
        untyped = {
            geometry and replace(geometry, geometry_type="Unknown") for geometry in geometries
        }
        if len(untyped) > 1:
            log_note(
                "Not all inputs have shapes in one CRS, so the labels will have no geometry.",
                logging.WARNING,
            )
            return None
        return (geometries if len(geometries) == 1 else untyped).pop()

    def _build_key_schema(self) -> tuple[pa.Schema, str | None]:
        """Return the keys' types (text where tables disagree), and the file column's name."""
        shapes = [self.geometry.column] if self.geometry else []
        table_columns = self.selection.table_columns
        fields = {name: get_key_type(table_columns, name) for name in self.selection.keys + shapes}
        first = self.tables[0]
        if len(self.tables) == 1 or first.is_matrix or first.file.kind == "memory":
            return pa.schema(fields), None
        file_key = deduplicate_names([*fields, "file"])[-1]
        return pa.schema(fields | {file_key: pa.string()}), file_key

    def _plan_read_tasks(self, table_index: int) -> list[tuple[_ReadTask, list[str]]]:
        """Return a table's read tasks, each with the store's names for its numeric columns."""
        table, columns_by_name = self.tables[table_index], self.selection.table_columns[table_index]
        if table.reader and not self.key_schema.names:
            return []
        requested_names = dict.fromkeys([*self.selection.features, self.selection.weight_column])
        names = {columns_by_name[name]: name for name in requested_names if name in columns_by_name}
        if not names:
            raise UserError(f"{table.file} has none of the chosen columns.")
        local_names = [
            name
            for name in self.key_schema.names
            if name in columns_by_name and name != self.file_key
        ]
        keys: dict[str, int | str | None] = dict.fromkeys(self.key_schema.names)
        keys |= {name: position for position, name in enumerate(local_names)}
        if self.file_key:
            keys[self.file_key] = self._file_names[table_index]
        # Keys are read directly as the store's types, so `007` keeps its zeros in a text column.
        typed = (
            replace(
                columns_by_name[n],
                arrow_type=columns_by_name[n].arrow_type and self.key_schema.field(n).type,
            )
            for n in local_names
        )
        requests = table.split_request(ReadRequest(tuple(names), tuple(typed), self.thread_count))
        keyed = next((request for request in requests if request.key_columns), requests[0])
        required = {*self.selection.explicit_features, self.selection.weight_column}
        code_cells = {
            column.name: ""
            for column, name in names.items()
            if name not in required and not column.list_field
        }
        source = replace(table, columns=(), code_cells=code_cells)
        return [
            (
                _ReadTask(f"{table_index}-{n}", source, request, keys if request is keyed else {}),
                [names[column] for column in request.numeric_columns],
            )
            for n, request in enumerate(requests)
        ]

    @cached_property
    def _file_names(self) -> list[str]:
        """Each table's path, relative to their common directory."""
        paths = ["/" / table.file.path for table in self.tables]
        shared = commonpath([path.parent for path in paths])
        return [str(path.relative_to(shared)) for path in paths]

    def _append_table(
        self,
        table: Table,
        columns_by_name: ColumnsByName,
        task_results: list[tuple[list[str], Any]],
    ) -> None:
        """Append the tiles in `task_results` after those of the previous tables."""
        if not task_results and table.reader:
            local_names = {column: name for name, column in columns_by_name.items()}
            self.reader_groups.append(
                _ReaderGroup(
                    self.row_count, [local_names[c] for c in table.columns], [table.reader]
                )
            )
            self.row_count += table.reader.shape[0]
            return
        for names, result in task_results:
            tiles: list[RowReader] = [
                ScratchTile(
                    f"{self.directory}/{name}",
                    (rows, len(names)),
                    np.dtype(dtype),
                    digest,
                    self.cache_token,
                )
                for name, rows, dtype, digest in result["tiles"]
            ]
            self.reader_groups.append(_ReaderGroup(self.row_count, names, tiles))
            self.key_parts += [KeyPart(*part) for part in result["keys"]]
            if codes := dict(result["codes"]):
                self.code_cells |= {
                    n: codes[c.name] for n, c in columns_by_name.items() if c.name in codes
                }
        counts = {result["rows"] for _, result in task_results}
        if len(counts) > 1:
            raise UserError(f"{table.file} changed while it was read. Run ingest again.")
        self.row_count += counts.pop()


def _read_in_memory_table(
    executor: Executor, read: Callable[[_ReadTask], dict[str, Any]], task: _ReadTask
) -> dict[str, Any]:
    """Run `task` in this process, or on each dask partition wherever that is computed."""
    if not task.table.dask_partitions:
        return read(task)
    read_partition = partial(
        _read_partition, read, replace(task, table=task.table.replace_data(None))
    )
    results = executor.map_partitions("read-tables", read_partition, task.table.dask_partitions)
    return {name: reduce(iadd, (result[name] for result in results)) for name in results[0]}


def _read_partition(
    read: Callable[[_ReadTask], dict[str, Any]], task: _ReadTask, index: int, data: object
) -> dict[str, Any]:
    table = select_partition(task.table, index, data)
    return read(replace(task, name=f"{task.name}-{index}", table=table))


def _run_read_task(
    scratch_directory: str, keys_directory: str, schema: pa.Schema, task: _ReadTask
) -> dict[str, Any]:
    tiles, rows = [], 0
    keys = KeyWriter(keys_directory, task.name)
    with capture_notes() as notes:
        for index, block in enumerate(task.table.iter_blocks(task.request)):
            name, values = f"{task.name}-{index}", block.values
            if values.size:
                data = np.asfortranarray(values).ravel("F").view(np.uint8).data
                digest = checksums.write_with_checksum(f"{scratch_directory}/{name}", data)
                tiles.append((name, len(values), values.dtype.str, digest))
            if task.key_sources:
                keys.append_keys(_build_key_table(block, task, schema))
            rows += len(values)
    keys.flush()
    codes = [(name, cell) for name, cell in task.table.code_cells.items() if cell]
    return {"rows": rows, "tiles": tiles, "keys": keys.parts, "notes": notes, "codes": codes}


def _build_key_table(block: TableBlock, task: _ReadTask, schema: pa.Schema) -> pa.Table:
    columns = [
        block.keys[source].cast(kind)
        if isinstance(source, int)
        else pa.repeat(pa.scalar(source, kind), len(block.values))
        for source, kind in zip(task.key_sources.values(), schema.types, strict=True)
    ]
    return pa.table(columns, schema=schema)
