"""Plans a join from the tables' headers: its inputs, their keys and the joined columns."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from urbanchunks.engine.storage.keys import GeometryColumn
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.messages import Message, Option, build_message
from urbanchunks.tables.merged_schema import MergedSchema, get_key_type
from urbanchunks.tables.reshaping import database
from urbanchunks.tables.reshaping.joined_table import JoinedTable, JoinInput
from urbanchunks.tables.table import Table, TableColumn, deduplicate_names, get_common_dtype

_BUDGET_FRACTION = 1 / 16  # for the database, since geometries can make a row large


def join_tables(
    tables: list[Table], key_names: tuple[str, str], memory_budget_bytes: int
) -> JoinedTable:
    """Return the join of `tables` on the first one's key and the others' key."""
    schemas = [MergedSchema(list(group), ()) for _, group in groupby(tables, _get_stacking_key)]
    if len(schemas) < 2:
        raise UserError(t"{Option('join')} needs two or more tables, got only {tables[0].file}.")
    spatial = next((schema for schema in schemas if schema.tables[0].geometry), None)
    inputs, columns, notes = list[JoinInput](), list[TableColumn](), list[Message]()
    geometry: GeometryColumn | None = None
    for index, schema in enumerate(schemas):
        key_name = schema.match_scalar_column(key_names[min(index, 1)], Option("join"))
        added = list(_iter_added_columns(schema, key_name, not index, schema is spatial))
        renamed = _rename_columns(added, columns, f"_{index + 1}")
        names = {new.name: old.name for new, old in zip(renamed, added, strict=True)}
        inputs.append(JoinInput(schema.tables, schema.table_columns, key_name, names))
        columns += renamed
        if changes := [f"{old!r} to {new!r}" for new, old in names.items() if new != old]:
            notes.append(build_message(f"Renamed {format_names(changes)} in {inputs[-1]}."))
        if schema is spatial and (source := schema.tables[0].geometry):
            geometry = replace(source, column=next(n for n in names if names[n] == source.column))
    limit_bytes = max(database.MEMORY_LIMIT_BYTES, int(_BUDGET_FRACTION * memory_budget_bytes))
    return JoinedTable(
        file=tables[0].file,
        columns=tuple(columns),
        read_options=tables[0].read_options,
        notes=(*(note for table in tables for note in table.notes), *notes),
        preserves_types=any(t.preserves_types for t in (spatial.tables if spatial else tables)),
        resident_bytes=max(t.resident_bytes for t in tables) + limit_bytes + database.LIBRARY_BYTES,
        geometry=geometry,
        row_filter=tables[0].row_filter,
        inputs=tuple(inputs),
        memory_limit_bytes=limit_bytes,
    )


def _get_stacking_key(table: Table) -> object:
    """Return a value that is equal for files from a directory or a glob with the same columns."""
    if table.file.is_explicit:
        return id(table)
    return {(column.name, column.unit) for column in table.columns if column.kind != "positions"}


def _iter_added_columns(
    schema: MergedSchema, key_name: str, is_first: bool, keeps_geometry: bool
) -> Iterator[TableColumn]:
    """Yield an input's columns, but for the key, row number and geometry that another supplies."""
    table = schema.tables[0]
    for name, kind in schema.kinds.items():
        column = schema.table_columns[0][name]
        is_redundant = not is_first and (name == key_name or table.is_row_number_column(column))
        is_geometry = table.geometry and name == table.geometry.column
        if not is_redundant and (keeps_geometry or not is_geometry):
            key_type = get_key_type(schema.table_columns, name)
            dtype = get_common_dtype(
                columns[name] for columns in schema.table_columns if name in columns
            ).str
            yield replace(
                column, kind="id" if name == key_name else kind, arrow_type=key_type, dtype=dtype
            )


def _rename_columns(
    columns: list[TableColumn], earlier_columns: list[TableColumn], suffix: str
) -> list[TableColumn]:
    """Return `columns`, with `suffix` on each name or list that is in `earlier_columns`."""
    used_fields = {(column.list_field or column.name).casefold() for column in earlier_columns}
    columns = [
        replace(c, name=c.name + suffix, list_field=c.list_field and c.list_field + suffix)
        if (c.list_field or c.name).casefold() in used_fields
        else c
        for c in columns
    ]
    names = deduplicate_names([column.name for column in (*earlier_columns, *columns)])
    return [replace(c, name=n) for c, n in zip(columns, names[len(earlier_columns) :], strict=True)]
