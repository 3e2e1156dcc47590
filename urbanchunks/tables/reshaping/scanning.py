"""Runs a function over the rows of tables, in parallel tasks."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.errors import UserError
from urbanchunks.messages import Message
from urbanchunks.notes import capture_notes
from urbanchunks.tables.ingest_notes import log_file_notes
from urbanchunks.tables.merged_schema import ColumnsByName
from urbanchunks.tables.table import ReadRequest, Table, TableBlock, select_partition

_MIN_TASK_BYTES = 4 << 20  # of input files, since a task may spend 40 ms on opening a database


class TableScan(NamedTuple):
    """A table, and the columns to read from it."""

    table: Table
    request: ReadRequest

    def iter_blocks(self) -> Iterator[TableBlock]:
        """Yield the rows."""
        return self.table.iter_blocks(self.request)


type ScanFunction[T] = Callable[[str, Sequence[TableScan]], T]  # also takes a unique task name


def plan_scans(
    tables: Sequence[Table],
    table_columns: Sequence[ColumnsByName],
    numeric_names: Sequence[str],
    key_names: Sequence[str],
) -> list[TableScan]:
    """Return a scan of these columns for each table. Raise `UserError` if one lacks any."""
    scans = []
    # The parts of a typed table may separate a total from its terms.
    is_partitioned = len(tables) > 1 or bool(tables[0].dask_partitions)
    for table, columns in zip(tables, table_columns, strict=True):
        for name in (name for name in (*key_names, *numeric_names) if name not in columns):
            raise UserError(f"{table.file} lacks the column {name!r}, which other inputs have.")
        numeric_columns, key_columns = (
            tuple(columns[name] for name in names) for names in (numeric_names, key_names)
        )
        request = ReadRequest(
            numeric_columns,
            key_columns,
            keeps_dictionaries=True,
            allows_totals=table.preserves_types and is_partitioned,
        )
        scans.append(TableScan(replace(table, columns=()), request))
    return scans


def run_scans[T](
    executor: Executor, name: str, function: ScanFunction[T], scans: Sequence[TableScan]
) -> list[T]:
    """Return `function` of consecutive parts of `scans`, and log their notes."""
    executor.start_stage(name.replace("-", " ").capitalize())
    run_task = partial(_run_with_notes, function)
    if scans[0].table.file.kind == "memory":
        results = [
            result
            for index, scan in enumerate(scans)
            for result in _scan_in_memory_table(executor, name, run_task, index, scan)
        ]
    else:
        tasks = [partial(run_task, str(i), batch) for i, batch in enumerate(_split_scans(scans))]
        results = executor.run_tasks(name, tasks)
    log_file_notes([note for _, notes in results for note in notes], logging.WARNING)
    return [result for result, _ in results]


def _split_scans(scans: Sequence[TableScan]) -> list[list[TableScan]]:
    """Return each task's scans: a part of a large file, or several small files."""
    batches: list[list[TableScan]] = []
    capacity_bytes = 0
    for table, request in scans:
        parts = table.split_rows()
        part_request = request._replace(allows_totals=True) if len(parts) > 1 else request
        for part in parts:
            if capacity_bytes <= 0:
                batches.append([])
                capacity_bytes = _MIN_TASK_BYTES
            batches[-1].append(TableScan(part, part_request))
            capacity_bytes -= table.file.size_bytes
    return batches


def _scan_in_memory_table[T](
    executor: Executor, name: str, function: ScanFunction[T], table_index: int, scan: TableScan
) -> list[T]:
    if not scan.table.dask_partitions:
        return [function(str(table_index), [scan])]
    empty_scan = TableScan(scan.table.replace_data(None), scan.request)
    scan_partition = partial(_scan_partition, function, table_index, empty_scan)
    return executor.map_partitions(name, scan_partition, scan.table.dask_partitions)


def _scan_partition[T](
    function: ScanFunction[T], table_index: int, scan: TableScan, index: int, data: object
) -> T:
    table = select_partition(scan.table, index, data)
    return function(f"{table_index}-{index}", [TableScan(table, scan.request)])


def _run_with_notes[T](
    function: ScanFunction[T], task_name: str, scans: Sequence[TableScan]
) -> tuple[T, list[Message]]:
    with capture_notes() as notes:
        return function(task_name, scans), notes
