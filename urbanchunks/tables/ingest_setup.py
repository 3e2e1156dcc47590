"""Turns the ingest options into open tables and initial preprocessing steps."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.errors import UserError
from urbanchunks.io.formats import DATA_KINDS
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.options.converters import RowCondition
from urbanchunks.tables.column_selection import ColumnSelection
from urbanchunks.tables.inference.number_format import parse_number
from urbanchunks.tables.merged_schema import find_matching_names, match_column_patterns
from urbanchunks.tables.options import TableOptions
from urbanchunks.tables.readers.registry import TABLE_OPENERS, has_cells
from urbanchunks.tables.reshaping.plan import needs_reshaping
from urbanchunks.tables.table import (
    RowFilter,
    Table,
    TableColumn,
    TableReadOptions,
    deduplicate_names,
)

_FORMATS_BY_OPTION = {
    "header": {"csv", "xlsx"},
    "footer": {"csv", "xlsx"},
    "delimiter": {"csv"},
    "encoding": {"csv", "vector"},
    "sheet": {"xlsx", "vector", "npz", "hdf5", "mat"},
}


def validate_table_options(inputs: list[InputFile], options: TableOptions) -> None:
    """Raise `UserError` for an option that applies to none of `inputs`."""
    if options.features not in (None, "rows"):
        raise UserError(
            t"{Option('features', options.features)} needs a raster or a point cloud, and "
            t"{inputs[0]} is neither. Use {Option('features', 'rows')}, or name a text file of "
            t"points .xyz."
        )
    input_formats = {file.kind for file in inputs}
    for name, formats in _FORMATS_BY_OPTION.items():
        keeps_totals = name == "footer" and options.footer == 0  # in any format
        if not (input_formats & formats or keeps_totals):
            options.check_unset(str(inputs[0]), name)


def find_companion_files(inputs: list[InputFile]) -> list[InputFile]:
    """Return the files that were only found in a directory beside the data, such as a codebook."""
    discovered_files = [file for file in inputs if not file.is_explicit]
    if not any(file.kind in DATA_KINDS for file in discovered_files):
        return []
    return [file for file in discovered_files if file.kind not in DATA_KINDS]


def open_tables(inputs: list[InputFile], options: TableOptions) -> Iterator[Table]:
    """Read each input's header. Tables with equal columns share one tuple of them."""
    model = options.model_preprocessing
    read_options = TableReadOptions(
        header=options.header,
        footer=options.footer,
        delimiter=options.delimiter,
        decimal=options.decimal,
        default_decimal=model.decimal_separator if model else None,
        sheet=options.sheet,
        encoding=options.encoding,
        reads_fractions=model is not None and model.units is None,
        nodata=_resolve_nodata(options),
        missing_tokens=_resolve_missing_tokens(options),
    )
    schemas: dict[tuple[TableColumn, ...], tuple[TableColumn, ...]] = {}
    all_conditions: tuple[RowCondition, ...] = ()
    used_conditions = set[RowCondition]()
    for file in inputs:
        if file.kind not in TABLE_OPENERS:
            raise UserError(f"Cannot read {file}. Save it as CSV, .xlsx or Parquet.")
        table = TABLE_OPENERS[file.kind](file, read_options)
        if not schemas:
            all_conditions = _resolve_conditions(table, options)
        conditions = tuple(
            c for c in all_conditions if not options.is_join or _has_column(table, c[0])
        )
        used_conditions.update(conditions)
        table = _add_row_filter(table, conditions) if conditions else table
        yield replace(table, columns=schemas.setdefault(table.columns, table.columns))
    for pattern, _ in sorted(set(all_conditions) - used_conditions):
        raise UserError(t"No input has a column {pattern!r} for {Option('where')}.")


def _resolve_conditions(first_table: Table, options: TableOptions) -> tuple[RowCondition, ...]:
    """Return the user's conditions, and those of a grouped model on any other columns."""
    model = options.model_preprocessing
    user_columns = {pattern: "" for pattern, _ in options.where}
    conditions = list(options.where)
    grouping = model.grouping if model and needs_reshaping(first_table, model) else None
    for pattern, globs in grouping.conditions if grouping else ():
        if not find_matching_names(pattern, user_columns):
            log_note(t"Applied the model's {Option('where', f'{pattern}={",".join(globs)}')}.")
            conditions.append((pattern, globs))
    return tuple(conditions)


def _has_column(table: Table, pattern: str) -> bool:
    return bool(find_matching_names(pattern, {column.name: "" for column in table.columns}))


def _add_row_filter(table: Table, conditions: tuple[RowCondition, ...]) -> Table:
    """Return `table` with only the rows that match, and with their row numbers as a key."""
    option = Option("where")
    if not has_cells(table):
        raise UserError(t"{option} does not apply to {table.file}, which is a matrix or a store.")
    columns = {c.name: c for c in table.columns if not c.list_field and c.kind != "other"}
    tested_columns = []
    for pattern, _ in conditions:
        names = match_column_patterns(
            [pattern], dict.fromkeys(columns, ""), option, str(table.file)
        )
        if len(names) > 1:
            raise UserError(t"{option} needs one column, but {pattern!r} matches {len(names)}.")
        tested_columns.append(columns[names[0]])
    row_filter = RowFilter(tuple(tested_columns), tuple(globs for _, globs in conditions))
    flags = [column for column in tested_columns if column.is_boolean]  # constant once filtered
    # The first rows may be excluded, so they do not determine a column's currency.
    all_columns = [
        replace(c, currency="", kind="text" if c in flags else c.kind) for c in table.columns
    ]
    if not table.dask_partitions:  # whose first row numbers are unknown
        name = deduplicate_names([*(column.name for column in all_columns), "input_row"])[-1]
        all_columns.append(TableColumn(name, "id", len(all_columns), pa.int64(), is_index=True))
        row_filter = replace(row_filter, row_number_name=name)
    return replace(table, columns=tuple(all_columns), row_filter=row_filter)


def build_initial_preprocessing(table: Table, options: TableOptions) -> Preprocessing:
    """Return the steps that depend only on the first table's header and the options."""
    nodata = _resolve_nodata(options)
    nodata_values = _resolve_nodata_values(options)
    if options.model_preprocessing:
        return replace(
            options.model_preprocessing,
            nodata=nodata,
            missing_tokens=_resolve_missing_tokens(options),
            nodata_values=nodata_values,
            uses_default_nodata=options.model_preprocessing.uses_default_nodata
            and nodata != "none",
        )
    skips_incomplete_rows = options.missing == "skip" if options.missing else table.is_matrix
    return Preprocessing(
        columns=(),
        n_unnamed=None if table.has_header else table.stored_column_count,
        decimal_separator=table.decimal_separator,
        nodata=nodata if nodata_values or nodata == "none" else None,
        missing_tokens=_resolve_missing_tokens(options),
        nodata_values=nodata_values,
        uses_default_nodata=not table.is_matrix and nodata != "none",
        normalise=options.normalise,
        missing_policy="skip" if skips_incomplete_rows else "marginalise",
        join_keys=options.join,
    )


def add_selected_columns(
    preprocessing: Preprocessing,
    table: Table,
    selection: ColumnSelection,
    units: dict[str, str],
    options: TableOptions,
) -> Preprocessing:
    """Return `preprocessing` with the steps that depend on the selected columns."""
    preprocessing = replace(
        preprocessing, keys=tuple(selection.keys), weight_column=selection.weight_column
    )
    if options.model_preprocessing:
        return preprocessing
    list_fields = {name: selection.get_list_field(name) for name in selection.features}
    owner = f"{table.file}, among its features,"
    return replace(
        preprocessing,
        columns=tuple(selection.features),
        log_columns=tuple(match_column_patterns(options.log, list_fields, Option("log"), owner)),
        units=units,
    )


def _resolve_nodata(options: TableOptions) -> float | str | None:
    if options.nodata is None and options.model_preprocessing:
        return options.model_preprocessing.nodata
    return options.nodata


def _resolve_missing_tokens(options: TableOptions) -> tuple[str, ...]:
    """Return the model's and the user's missing-value tokens, in lower case."""
    model_tokens = options.model_preprocessing.missing_tokens if options.model_preprocessing else ()
    tokens = (token.strip().lower() for token in options.gaps if parse_number(token, ".") is None)
    return tuple(dict.fromkeys((*model_tokens, *tokens)))


def _resolve_nodata_values(options: TableOptions) -> tuple[float, ...]:
    """Return the model's and the user's nodata values."""
    model_values = options.model_preprocessing.nodata_values if options.model_preprocessing else ()
    candidates = (options.nodata, *(parse_number(token, ".") for token in options.gaps))
    values = (value for value in candidates if isinstance(value, float) and np.isfinite(value))
    return tuple(dict.fromkeys((*model_values, *values)))
