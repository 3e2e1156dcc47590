"""Groups rows: runs the partial aggregation, checks its results, and names the new columns."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa
from msgspec import structs

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.schemas import Grouping, GroupKey
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.tables import profiling
from urbanchunks.tables.column_selection import ColumnSelection
from urbanchunks.tables.ingest_statistics import check_sentinel_values
from urbanchunks.tables.merged_schema import get_key_type
from urbanchunks.tables.reshaping import time_parts
from urbanchunks.tables.reshaping.grouped_table import GroupedTable
from urbanchunks.tables.reshaping.key_text import sort_keys
from urbanchunks.tables.reshaping.partial_aggregates import (
    PartialAggregates,
    aggregate_rows,
    check_pivot_size,
)
from urbanchunks.tables.reshaping.scanning import plan_scans, run_scans
from urbanchunks.tables.table import Table, TableColumn, deduplicate_names

_MAX_LISTED_NAMES = 5
_COUNT_COLUMN = TableColumn("row", "number", 0)  # so that its feature is `row_count`
# The types that Arrow can restore from their text.
_RESTORED_TYPES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    time_parts.is_timestamp_type,
)


class RowGrouper:
    """Aggregates the features of `selection`. `preprocessing` gives their nodata rules."""

    def __init__(
        self,
        tables: list[Table],
        selection: ColumnSelection,
        grouping: Grouping,
        preprocessing: Preprocessing,
        *,
        is_prediction: bool,
    ) -> None:
        self.tables, self.selection, self.is_prediction = tables, selection, is_prediction
        self.preprocessing = preprocessing
        self.grouping = structs.replace(
            grouping,
            keys=tuple(map(self._resolve_date_order, grouping.keys)),
            pivot=grouping.pivot and self._resolve_date_order(grouping.pivot),
            values=preprocessing.columns,
        )

    def _resolve_date_order(self, key: GroupKey) -> GroupKey:
        if key.part in (None, "hour"):
            return key
        arrays = (
            block.keys[0]
            for scan in plan_scans(self.tables, self.selection.table_columns, (), [key.column])
            if not time_parts.is_timestamp_type(scan.request.key_columns[0].arrow_type)
            for block in scan.iter_blocks()
        )
        is_day_first = time_parts.detect_day_first(arrays)
        return key if is_day_first is None else structs.replace(key, is_day_first=is_day_first)

    def run(self, stage_runner: StageRunner) -> tuple[Table, ColumnSelection]:
        """Return the table of groups and its columns. Updates `grouping` and `preprocessing`."""
        directory = f"{stage_runner.scratch}/groups"
        results = self._aggregate_rows(stage_runner, directory)
        self._check_nodata_values(results)
        if self.preprocessing.nodata_exceptions and not self.is_prediction:
            results = self._aggregate_rows(stage_runner, directory)  # with those values unmasked
        self._report_row_counts(results)
        self._resolve_pivot_values(sum((each.pivot_row_counts for each in results), Counter[str]()))
        features, keys = list(self._iter_feature_columns()), list(self._iter_key_columns())
        names = deduplicate_names([column.name for column in (*features, *keys)])
        columns = {n: replace(c, name=n) for n, c in zip(names, (*features, *keys), strict=True)}
        table = GroupedTable(
            file=self.tables[0].file,
            columns=tuple(columns.values()),
            preserves_types=any(table.preserves_types for table in self.tables),
            grouping=self.grouping,
            partial_aggregates=KeyColumns(directory, [], [p for r in results for p in r.parts]),
        )
        feature_names, key_names = names[: len(features)], names[len(features) :]
        explicit = {name for name in feature_names if self._is_explicit(columns[name])}
        return table, ColumnSelection([columns], feature_names, key_names, None, explicit)

    def _aggregate_rows(self, stage_runner: StageRunner, directory: str) -> list[PartialAggregates]:
        key_names = [key.column for key in self.grouping.all_keys]
        scans = plan_scans(
            self.tables, self.selection.table_columns, self.grouping.values, key_names
        )
        aggregate = partial(aggregate_rows, self.grouping, self.preprocessing, directory)
        return run_scans(stage_runner.executor, "group-rows", aggregate, scans)

    def _check_nodata_values(self, results: list[PartialAggregates]) -> None:
        """Apply a table's rules for sentinels to the raw values, since a mean would hide them."""
        if profiles := [result.profile for result in results if result.profile]:
            profile = profiling.merge_profiles(profiles)
            if not self.is_prediction:
                self.preprocessing = profiling.resolve_sentinel_values(profile, self.preprocessing)
            check_sentinel_values(self.preprocessing, profile, is_prediction=self.is_prediction)

    def _report_row_counts(self, results: list[PartialAggregates]) -> None:
        grouping = self.grouping
        row_count = sum(result.row_count for result in results)
        skipped_count = sum(result.skipped_row_count for result in results)
        columns = " or ".join(dict.fromkeys(repr(key.column) for key in grouping.all_keys))
        if row_count == skipped_count:
            reason = t" that match {Option('where')}" if self.tables[0].row_filter else t""
            reason = t" to group, since each lacks {columns}" if row_count else reason
            raise UserError(t"{self.tables[0].file} has no rows{reason}.")
        values = format_names(list(map(repr, grouping.values)), _MAX_LISTED_NAMES)
        keys = ", ".join(repr(key.name) for key in grouping.all_keys)
        empty_cells = ", or 0 if there are no rows" * (grouping.aggregate == "sum")
        log_note(
            f"Grouped {row_count - skipped_count:,} rows by {keys}, and took the "
            f"{grouping.aggregate} of {values or 'the rows'}{empty_cells}."
        )
        if self.tables[0].geometry:
            log_note("Groups have no geometry, so their labels will have none.")
        if skipped_count:
            log_note(f"Left out {skipped_count:,} rows that have no {columns}.", logging.WARNING)

    def _resolve_pivot_values(self, row_counts: Counter[str]) -> None:
        if not (pivot := self.grouping.pivot):
            return
        if not self.is_prediction:
            check_pivot_size(self.grouping, len(row_counts))
            self.grouping = structs.replace(self.grouping, pivot_values=sort_keys(row_counts))
        elif unseen := sort_keys(row_counts.keys() - set(self.grouping.pivot_values)):
            description = (
                f"values of {pivot.name!r} that the model has not seen: "
                f"{format_names(unseen, _MAX_LISTED_NAMES)}."
            )
            if len(unseen) == len(row_counts):
                raise UserError(f"{self.tables[0].file} has only {description}")
            row_count = sum(row_counts[value] for value in unseen)
            log_note(f"Left out {row_count:,} rows with {description}", logging.WARNING)

    def _iter_feature_columns(self) -> Iterator[TableColumn]:
        """Yield a column for each value column and pivot value. They share its `list_field`."""
        grouping, source_columns = self.grouping, self.selection.table_columns[0]
        suffixes = [""]
        if pivot := grouping.pivot:
            suffixes = [f"_{pivot.part or pivot.column}_{v}" for v in grouping.pivot_values]
        sources = {name: source_columns[name] for name in grouping.values} or {"row": _COUNT_COLUMN}
        for index, (name, source) in enumerate(sources.items()):
            for pivot_index, suffix in enumerate(suffixes):
                yield TableColumn(
                    f"{name}_{grouping.aggregate}{suffix}",
                    "number",
                    index,
                    list_field=source.list_field or name,
                    list_index=pivot_index,
                    unit=source.unit,
                    currency=source.currency,
                )

    def _is_explicit(self, column: TableColumn) -> bool:
        values = self.grouping.values
        return not values or values[column.index] in self.selection.explicit_features

    def _iter_key_columns(self) -> Iterator[TableColumn]:
        for index, key in enumerate(self.grouping.keys):
            key_type = get_key_type(self.selection.table_columns, key.column)
            if key.part:
                key_type = time_parts.get_part_type(key.part)
            elif not any(is_type(key_type) for is_type in _RESTORED_TYPES):
                key_type = pa.string()
            yield TableColumn(key.name, "id", index, key_type)
