"""Selects the feature and key columns of tables."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from urbanchunks.engine.limits import MAX_FEATURES
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.messages import Message, Option, build_message
from urbanchunks.tables.inference.identifiers import has_identifier_hint
from urbanchunks.tables.merged_schema import KIND_DESCRIPTIONS, ColumnsByName, MergedSchema
from urbanchunks.tables.options import TableOptions
from urbanchunks.tables.table import Table


@dataclass
class ColumnSelection:
    """The feature, key and weight columns selected from the input tables."""

    table_columns: list[ColumnsByName]
    features: list[str]
    keys: list[str]
    weight_column: str | None = None
    explicit_features: set[str] = field(default_factory=set)  # kept even if mostly missing
    notes: list[tuple[Message, int]] = field(default_factory=list)  # each with its logging level

    def get_list_field(self, name: str) -> str:
        """Return the list column that the feature `name` comes from, or "" if there is none."""
        column = self.table_columns[0].get(name)
        return column.list_field if column else ""


def select_columns(
    schema: MergedSchema, options: TableOptions, reserved_names: set[str]
) -> ColumnSelection:
    """Select columns by the patterns in `options`, or by their inferred kinds by default.

    `reserved_names` are the columns that define groups or categories, so are not read as numbers.
    """
    tables = schema.tables
    _check_column_counts(tables)
    if options.aggregate == "count":
        return ColumnSelection(schema.table_columns, [], [])
    excluded = set(schema.match_patterns(options.exclude, Option("exclude")))
    unavailable = excluded | reserved_names
    kinds = {name: kind for name, kind in schema.kinds.items() if name not in unavailable}
    weight = _select_weight_column(schema, options.sample_weight or tables[0].weight_column)
    retained_names = [
        name for name in schema.match_patterns(options.keep, Option("keep")) if name not in excluded
    ]
    _check_keys(schema, retained_names)
    if options.columns:
        features = [
            n
            for n in schema.match_patterns(options.columns, Option("columns"), numeric_only=True)
            if n in kinds
        ]
        _check_numeric_columns(schema, features)
    else:
        # A column whose first rows are empty is read too, and dropped later if all are empty.
        feature_kinds = ("number",) if options.missing == "skip" else ("number", "empty")
        used_names = {*retained_names, weight, *schema.partial_columns}
        features = [
            name for name, kind in kinds.items() if kind in feature_kinds and name not in used_names
        ]
    default_keys = [] if options.group_by else _select_default_keys(kinds, {*features, weight})
    keys = retained_names or default_keys
    selection = ColumnSelection(
        schema.table_columns, features, keys, weight, set(features) if options.columns else set()
    )
    used = {weight, *retained_names, *(table.geometry.column for table in tables if table.geometry)}
    used |= {column.name for column in tables[0].columns if tables[0].is_row_number_column(column)}
    candidate_names = (
        schema.match_patterns(options.columns, Option("columns")) if options.columns else kinds
    )
    candidate_names = [name for name in candidate_names if name in kinds and name not in used]
    _validate_and_annotate_selection(selection, schema, candidate_names, options)
    return selection


def select_model_columns(
    tables: list[Table],
    preprocessing: Preprocessing,
    *,
    keep: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> ColumnSelection:
    """Find a model's columns: by name or, where either side has no names, by position."""
    schema = MergedSchema(tables, (*preprocessing.columns, *preprocessing.keys))
    selected_names = schema.match_patterns(columns, Option("columns"), numeric_only=True)
    _check_numeric_columns(schema, selected_names)
    pairs = zip(tables, schema.table_columns, strict=True)
    columns_by_name = [
        _map_model_columns(table, local_columns, preprocessing, selected_names)
        for table, local_columns in pairs
    ]
    used = {id(columns_by_name[0][name]) for name in preprocessing.columns}
    used_names = {name for name, column in schema.table_columns[0].items() if id(column) in used}
    keys = schema.match_patterns(keep, Option("keep")) or _select_model_keys(
        schema, preprocessing.keys, used_names
    )
    _check_keys(schema, keys)
    features = list(preprocessing.columns)
    return ColumnSelection(columns_by_name, features, keys, explicit_features=set(features))


def _check_column_counts(tables: list[Table]) -> None:
    first = tables[0]
    for table in tables[1:]:
        if table.is_matrix != first.is_matrix:
            columns_by_name = first if table.is_matrix else table
            raise UserError(
                f"{columns_by_name.file} is a table, and cannot share a store with arrays."
            )
        if not (table.has_header or first.has_header) and len(table.columns) != len(first.columns):
            raise UserError(
                f"{table.file} has {len(table.columns)} columns, "
                f"but {first.file} has {len(first.columns)}."
            )


def _check_numeric_columns(schema: MergedSchema, names: Iterable[str]) -> None:
    for name in names:
        types = (
            columns_by_name[name].arrow_type
            for columns_by_name in schema.table_columns
            if name in columns_by_name
        )
        typed = any(kind not in (None, pa.string()) for kind in types)
        if schema.kinds[name] == "other" or (schema.kinds[name] == "dates" and typed):
            file, kind_description = schema.tables[0].file, KIND_DESCRIPTIONS[schema.kinds[name]]
            raise UserError(f"The column {name!r} of {file} holds {kind_description}.")


def _check_keys(schema: MergedSchema, names: Iterable[str]) -> None:
    for field_name in filter(None, map(schema.list_fields.get, names)):
        raise UserError(
            t"The column {field_name!r} holds lists, which {Option('keep')} cannot take."
        )


def _select_weight_column(schema: MergedSchema, pattern: str | None) -> str | None:
    matches = schema.match_patterns([pattern] if pattern else [], Option("sample_weight"))
    if len(matches) > 1:
        raise UserError(t"{Option('sample_weight')} needs one column, not {format_names(matches)}.")
    _check_numeric_columns(schema, matches)
    return matches[0] if matches else None


def _select_default_keys(
    kinds: dict[str, str], used_names: set[str | None] | set[str]
) -> list[str]:
    """Return the ids, the first column of text and that of dates, and any dates before the text."""
    keys, before_text = [], True
    date_column = next(
        (n for n, kind in kinds.items() if kind == "dates" and n not in used_names), None
    )
    for name, kind in kinds.items():
        is_leading_key = before_text and kind in ("text", "dates") and name not in used_names
        if kind == "id" or name == date_column or is_leading_key:
            keys.append(name)
            before_text &= kind != "text"
    return keys


def _select_model_keys(
    schema: MergedSchema, model_keys: Sequence[str], used_names: set[str]
) -> list[str]:
    """Return a model's keys and any index. If one of its keys is absent, add the usual ones."""
    keys = [name for name in model_keys if name in schema.kinds]
    default_keys = _select_default_keys(schema.kinds, used_names)
    if keys and len(keys) == len(model_keys):
        default_keys = [
            n
            for n in default_keys
            if n in schema.table_columns[0] and schema.table_columns[0][n].is_index
        ]
    return list(dict.fromkeys(keys + default_keys))


def check_feature_count(selection: ColumnSelection, table: Table) -> None:
    """Raise `UserError` if `selection` has too many features."""
    if (count := len(selection.features)) > MAX_FEATURES:
        raise UserError(f"{table.file} has {count:,} features, and the limit is {MAX_FEATURES:,}.")


def _validate_and_annotate_selection(
    selection: ColumnSelection,
    schema: MergedSchema,
    candidate_names: list[str],
    options: TableOptions,
) -> None:
    """Add notes on dropped columns. Raise `UserError` for zero or too many features."""
    first, features, partial = (
        schema.tables[0].file,
        set(selection.features),
        set(schema.partial_columns),
    )
    unused = (name for name in candidate_names if not (name in features or name in partial))
    unused_descriptions = {
        name: f"{name!r} ({KIND_DESCRIPTIONS[schema.kinds[name]]})" for name in unused
    }
    if partial:
        incomplete_file = next(
            table.file
            for table, columns_by_name in zip(schema.tables, schema.table_columns, strict=True)
            if schema.partial_columns[0] not in columns_by_name
        )
        names = format_names([repr(name) for name in schema.partial_columns])
        partial_message = (
            f"Only some inputs have the columns {names}: "
            f"{incomplete_file} lacks {schema.partial_columns[0]!r}."
        )
        if not (features or options.categorical):
            raise UserError(
                f"{partial_message} They share no column of numbers. Name the files to read."
            )
        selection.notes.append(
            (
                build_message(
                    t"{partial_message} Such a column is a feature only by {Option('columns')}."
                ),
                logging.WARNING,
            )
        )
    is_empty = all(schema.kinds[name] == "empty" for name in features)
    if is_empty and not (selection.explicit_features or options.categorical):
        remedy = Option("aggregate", "count") if options.group_by else Option("categorical")
        only = (
            f", only {format_names(list(unused_descriptions.values()))}"
            if unused_descriptions
            else ""
        )
        raise UserError(
            t"{first} has no columns of numbers{only}. Name them with {Option('columns')}, or see "
            t"{Option('header')}, {Option('delimiter')} and {remedy}."
        )
    check_feature_count(selection, schema.tables[0])
    if dropped := [
        text for name, text in unused_descriptions.items() if name not in selection.keys
    ]:
        selection.notes.append(
            (
                build_message(
                    t"Left out the columns {format_names(dropped, 40)}. See {Option('columns')}."
                ),
                logging.INFO,
            )
        )
    numeric_features = (
        name for name in selection.features if name not in selection.explicit_features
    )
    if ambiguous := [repr(name) for name in numeric_features if has_identifier_hint(name)]:
        message = (
            t"Assumed that {format_names(ambiguous)} contain measurements. Name any that are "
            t"identifiers in {Option('keep')} or {Option('exclude')}."
        )
        selection.notes.append((build_message(message), logging.INFO))


def _map_model_columns(
    table: Table,
    columns_by_name: ColumnsByName,
    preprocessing: Preprocessing,
    selected_names: list[str],
) -> ColumnsByName:
    absent = [repr(name) for name in preprocessing.columns if name not in columns_by_name]
    by_position = not table.has_header or preprocessing.n_unnamed is not None
    fits = table.has_header or preprocessing.n_unnamed in (None, table.stored_column_count)
    if fits and not absent and not (selected_names and by_position):
        return columns_by_name
    if not by_position:
        raise UserError(
            f"{table.file} lacks the model's columns {format_names(absent)}. "
            f"It has: {format_names(list(columns_by_name), 40)}."
        )
    numeric_columns = [column for column in table.columns if column.kind in ("number", "empty")]
    numeric_columns = (
        [columns_by_name[name] for name in selected_names if name in columns_by_name]
        if selected_names
        else numeric_columns
    )
    if len(numeric_columns) != len(preprocessing.columns):
        raise UserError(
            t"{table.file} has {len(numeric_columns)} columns of numbers, but the model has "
            t"{len(preprocessing.columns)}: {format_names(preprocessing.columns)}. `predict` "
            t"picks them with "
            t"{Option('columns')}."
        )
    return columns_by_name | dict(zip(preprocessing.columns, numeric_columns, strict=True))
