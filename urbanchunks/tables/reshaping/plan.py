"""Resolves the reshaping options, or a model's steps, against the tables' headers."""

from dataclasses import replace
from typing import cast

from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.schemas import Grouping, GroupKey
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.options.features import TimePart
from urbanchunks.tables.column_selection import ColumnSelection, select_model_columns
from urbanchunks.tables.merged_schema import MergedSchema, find_matching_names
from urbanchunks.tables.options import TableOptions
from urbanchunks.tables.reshaping.time_parts import TIME_PARTS, validate_time_zone
from urbanchunks.tables.table import Table
from urbanchunks.validation import validate_choice


def resolve_grouping(schema: MergedSchema, options: TableOptions) -> Grouping | None:
    """Return the grouping that `options` request, without its value columns and pivot values."""
    if not options.group_by:
        options.check_unset(t"rows without {Option('group_by')}", "pivot", "time_zone", "aggregate")
        return None
    if options.aggregate == "count":
        options.check_unset(t"{Option('aggregate', 'count')}", "columns", "categorical")
    zone = options.time_zone and validate_time_zone(options.time_zone)
    keys = tuple(_resolve_key(schema, text, Option("group_by"), zone) for text in options.group_by)
    pivot = _resolve_key(schema, options.pivot, Option("pivot"), zone) if options.pivot else None
    key_names = {key.name: "" for key in keys if not key.part}
    conditions = tuple(c for c in options.where if not find_matching_names(c[0], key_names))
    grouping = Grouping(keys, pivot, options.aggregate or "mean", conditions=conditions)
    for key in (key for key in grouping.all_keys if grouping.all_keys.count(key) > 1):
        raise UserError(t"{Option('group_by')} and {Option('pivot')} name {key.name!r} twice.")
    if not any(key.part for key in grouping.all_keys):
        options.check_unset("keys without a :PART", "time_zone")
    return grouping


def _resolve_key(
    schema: MergedSchema, text: str, option: Option, time_zone: str | None
) -> GroupKey:
    """Parse `COLUMN` or `COLUMN:PART`. A column's own name may have a colon."""
    pattern, separator, part = text.rpartition(":")
    if text in schema.kinds or not separator:
        return GroupKey(schema.match_scalar_column(text, option))
    validate_choice(t"The part of {pattern!r} in {option}", part, tuple(TIME_PARTS))
    return GroupKey(
        schema.match_scalar_column(pattern, option), cast(TimePart, part), time_zone=time_zone
    )


def resolve_categorical_columns(schema: MergedSchema, options: TableOptions) -> list[str]:
    """Return the columns to one-hot encode."""
    option = Option("categorical")
    names = schema.match_patterns(options.categorical, option)
    for name in set(names).intersection(schema.partial_columns):
        raise UserError(t"Only some inputs have the column {name!r} for {option}.")
    return [schema.match_scalar_column(name, option) for name in names]


def has_columns(table: Table, names: tuple[str, ...]) -> bool:
    """Return whether `table` has all of `names`, ignoring case and spacing."""
    return MergedSchema([table], names).kinds.keys() >= set(names)


def needs_reshaping(table: Table, model: Preprocessing) -> bool:
    """Return whether `table` has raw rows, rather than the features that `model` derives."""
    derives_features = bool(model.grouping or model.categories)
    return derives_features and not table.is_matrix and not has_columns(table, model.columns)


def select_source_columns(
    tables: list[Table],
    model: Preprocessing,
    *,
    keep: tuple[str, ...] = (),
    columns: tuple[str, ...] = (),
) -> ColumnSelection:
    """Find the raw columns of `model`. Only those that it reads as numbers are features."""
    source_model = replace(model, columns=model.source_columns)
    selection = select_model_columns(tables, source_model, keep=keep, columns=columns)
    return replace(selection, features=list(model.numeric_source_columns))
