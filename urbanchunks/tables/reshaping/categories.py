"""One-hot encoding: a column of categories becomes an indicator feature for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from urbanchunks.engine.limits import MAX_CATEGORIES
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.storage.preprocessing import format_indicator_name
from urbanchunks.engine.storage.row_reader import get_working_dtype
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.tables.column_selection import ColumnSelection
from urbanchunks.tables.merged_schema import ColumnsByName
from urbanchunks.tables.reshaping.key_text import encode_keys, sort_keys
from urbanchunks.tables.reshaping.scanning import TableScan, plan_scans, run_scans
from urbanchunks.tables.table import (
    ReadRequest,
    Table,
    TableBlock,
    TableColumn,
    get_block_row_count,
    get_common_dtype,
)

type Categories = Mapping[str, tuple[str, ...]]  # by column name

_MAX_LISTED_VALUES = 5


def find_categories(
    executor: Executor, tables: list[Table], selection: ColumnSelection, names: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Return the sorted distinct values of the columns `names`, in one pass over them."""
    scans = plan_scans(tables, selection.table_columns, (), names)
    results = run_scans(executor, "find-categories", partial(_collect_values, names), scans)
    categories = {}
    for name, *parts in zip(names, *results, strict=True):
        values = set().union(*parts)
        _check_category_count(name, values)
        if not values:
            raise UserError(t"The column {name!r} in {Option('categorical')} is empty.")
        categories[name] = sort_keys(values)
    return categories


def _collect_values(
    names: Sequence[str], task_name: str, scans: Sequence[TableScan]
) -> list[set[str]]:
    value_sets = [set[str]() for _ in names]
    for scan in scans:
        for block in scan.iter_blocks():
            for name, values, cells in zip(names, value_sets, block.keys, strict=True):
                encoded = encode_keys(cells, scan.table.read_options.missing_tokens)
                values.update(_list_distinct_values(encoded))
                _check_category_count(name, values)
    return value_sets


def _list_distinct_values(encoded: pa.DictionaryArray) -> list[str]:
    return list(encoded.dictionary.take(encoded.indices.unique()).drop_null().to_pylist())


def _check_category_count(name: str, values: set[str]) -> None:
    if len(values) > MAX_CATEGORIES:
        raise UserError(
            t"The column {name!r} has over {MAX_CATEGORIES:,} distinct values, the limit of "
            t"{Option('categorical')}. Merge its rare values or, if it identifies rows, use "
            t"{Option('keep')}."
        )


@dataclass(frozen=True, kw_only=True)
class EncodedTable(Table):
    """A table with indicator columns, each of which has its category column as `list_field`."""

    source: Table
    category_columns: ColumnsByName
    categories: Categories

    def replace_data(self, data: object) -> EncodedTable:
        """Return this table with the rows of one dask partition."""
        source = replace(self.source, file=self.file).replace_data(data)
        return replace(self, source=source, dask_partitions=())

    def split_rows(self) -> list[Table]:
        """Split the rows as the source does."""
        return [replace(self, source=part) for part in self.source.split_rows()]

    def split_request(self, request: ReadRequest) -> list[ReadRequest]:
        """Split `request` as the source does, with the indicators in the last part."""
        indicators = tuple(filter(self._is_indicator, request.numeric_columns))
        others = tuple(c for c in request.numeric_columns if not self._is_indicator(c))
        if not others:
            return [request]
        *parts, last = self.source.split_request(request._replace(numeric_columns=others))
        return [*parts, last._replace(numeric_columns=last.numeric_columns + indicators)]

    def _is_indicator(self, column: TableColumn) -> bool:
        return column.list_field in self.categories

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows. An empty cell or an unseen value makes its indicators missing."""
        columns, key_count = request.numeric_columns, len(request.key_columns)
        unseen = {c.list_field: set[str]() for c in columns if self._is_indicator(c)}
        source_request = request._replace(
            numeric_columns=tuple(c for c in columns if not self._is_indicator(c)),
            key_columns=(*request.key_columns, *(self.category_columns[n] for n in unseen)),
        )
        step = get_block_row_count(len(columns))
        for block in self.source.iter_blocks(source_request):
            codes = {
                name: self._compute_codes(name, cells, unseen[name])
                for name, cells in zip(unseen, block.keys[key_count:], strict=True)
            }
            for start in range(0, len(block.values), step):
                rows = slice(start, start + step)
                values = _build_values(columns, block.values, codes, rows)
                yield TableBlock(values, tuple(keys[rows] for keys in block.keys[:key_count]))
        self._log_unseen_values(unseen)

    def _compute_codes(self, name: str, cells: pa.Array, unseen: set[str]) -> np.ndarray:
        """Return each cell's category index or NaN, and add some other values to `unseen`."""
        encoded = encode_keys(cells, self.read_options.missing_tokens)
        indices = pc.index_in(encoded.dictionary, pa.array(self.categories[name]))
        codes = indices.take(encoded.indices)
        if codes.null_count and len(unseen) < _MAX_LISTED_VALUES:
            unseen.update(_list_distinct_values(encoded.filter(codes.is_null())))
        return np.asarray(codes.cast(pa.float32()))

    def _log_unseen_values(self, unseen: dict[str, set[str]]) -> None:
        for name, values in unseen.items():
            if examples := list(map(repr, sort_keys(values)[:_MAX_LISTED_VALUES])):
                log_note(
                    f"The column {name!r} of {self.file} has categories that the model has not "
                    f"seen, such as {format_names(examples)}. They count as missing values."
                )


def _build_values(
    columns: Sequence[TableColumn],
    source_values: np.ndarray,
    codes: dict[str, np.ndarray],
    rows: slice,
) -> np.ndarray:
    """Return `rows` of `columns`: indicators from `codes`, and others from `source_values`."""
    dtype = get_working_dtype(get_common_dtype(columns))
    values = np.empty((len(source_values[rows]), len(columns)), dtype, order="F")
    source_columns = iter(source_values[rows].T)
    for output, column in zip(values.T, columns, strict=True):
        if column.list_field in codes:  # unlike `==`, this propagates NaN
            np.maximum(
                1 - np.abs(codes[column.list_field][rows] - column.list_index), 0, out=output
            )
        else:
            output[:] = next(source_columns)
    return values


def _build_indicator_columns(name: str, values: Sequence[str]) -> list[TableColumn]:
    column = TableColumn(name, "number", 0, list_field=name, dtype="<f4")
    return [
        replace(column, name=format_indicator_name(name, value), list_index=j)
        for j, value in enumerate(values)
    ]


def encode_tables(
    tables: list[Table], selection: ColumnSelection, categories: Categories
) -> tuple[list[Table], ColumnSelection]:
    """Return `tables` and `selection` with an indicator feature for each of `categories`."""
    indicators = {
        column.name: column
        for name, values in categories.items()
        for column in _build_indicator_columns(name, values)
    }
    encoded_tables: list[Table] = [
        EncodedTable(
            file=table.file,
            columns=table.columns,
            read_options=table.read_options,
            preserves_types=table.preserves_types,
            geometry=table.geometry,
            row_filter=table.row_filter,
            dask_partitions=table.dask_partitions,
            source=replace(table, columns=()),
            category_columns={name: columns[name] for name in categories},
            categories=categories,
        )
        for table, columns in zip(tables, selection.table_columns, strict=True)
    ]
    schemas = {id(columns): columns for columns in selection.table_columns}
    schemas = {key: columns | indicators for key, columns in schemas.items()}
    return encoded_tables, replace(
        selection,
        table_columns=[schemas[id(columns)] for columns in selection.table_columns],
        features=[*selection.features, *indicators],
        explicit_features=selection.explicit_features | indicators.keys(),
    )
