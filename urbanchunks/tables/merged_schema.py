"""Matches columns by name: across tables, and to the patterns in options."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import pyarrow as pa

from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.io.zone_columns import find_zone_size_columns
from urbanchunks.messages import Option
from urbanchunks.tables.table import Table, TableColumn

ColumnsByName = dict[str, TableColumn]  # a table's columns, by their names in the store
# If tables disagree on a column's kind, the earliest kind listed here takes precedence.
KIND_DESCRIPTIONS = {
    "id": "an id",
    "number": "",
    "text": "text",
    "dates": "dates",
    "zone_size": "a zone's size or coverage",
    "other": "no numbers",
    "empty": "empty",
    "positions": "",  # a row-number index, used only if another table's index is a real key
}


def get_key_type(table_columns: Iterable[ColumnsByName], name: str) -> pa.DataType:
    """Return the type of the key column `name`, which is text if the tables disagree."""
    types = {
        columns[name].arrow_type or pa.string() for columns in table_columns if name in columns
    }
    types.discard(pa.null())
    return types.pop() if len(types) == 1 else pa.string()


def find_matching_names(pattern: str, list_fields: Mapping[str, str]) -> list[str]:
    """Match `pattern` as a name, a list column, a glob, or a name in other case and spacing."""
    if pattern in list_fields:
        return [pattern]
    return (
        [name for name in list_fields if list_fields[name] == pattern]
        or [name for name in list_fields if fnmatchcase(name, pattern)]
        or [name for name in list_fields if _normalise_name(name) == _normalise_name(pattern)]
    )


def match_column_patterns(
    patterns: Iterable[str], list_fields: Mapping[str, str], option: Option, table_description: str
) -> list[str]:
    """Return the names matching `patterns`. `list_fields` maps names to their list columns."""
    matches: dict[str, None] = {}
    for pattern in patterns:
        pattern_matches = find_matching_names(pattern, list_fields)
        if not pattern_matches:
            commas = " Put a name with a comma in double quotes." * any(
                "," in n for n in list_fields
            )
            raise UserError(
                t"{table_description} has no column {pattern!r} for {option}. It has: "
                t"{format_names(list(list_fields), 40)}.{commas}"
            )
        matches |= dict.fromkeys(pattern_matches)
    return list(matches)


class MergedSchema:
    """The columns of all tables, merging names that differ only in case or spacing."""

    def __init__(self, tables: list[Table], known_names: Sequence[str]) -> None:
        self.tables, self.kinds, self.list_fields = tables, dict[str, str](), dict[str, str]()
        self.canonical_names = {_normalise_name(name): name for name in known_names}
        # Thousands of files often share one tuple of columns.
        distinct = {id(table.columns): table.columns for table in tables}
        columns_by_name = {key: self._merge_columns(columns) for key, columns in distinct.items()}
        self.table_columns = [columns_by_name[id(table.columns)] for table in tables]
        for name in [name for name, kind in self.kinds.items() if kind == "positions"]:
            del self.kinds[name], self.list_fields[name]
        self.partial_columns = [
            n for n in self.kinds if not all(n in each for each in columns_by_name.values())
        ]

    def _merge_columns(self, columns: tuple[TableColumn, ...]) -> ColumnsByName:
        local_columns, columns_by_name, order = (
            {column.name for column in columns},
            ColumnsByName(),
            list(KIND_DESCRIPTIONS),
        )
        zone_sizes = find_zone_size_columns(local_columns)
        for column in columns:
            kind = "zone_size" if column.name in zone_sizes else column.kind
            name = self.canonical_names.setdefault(_normalise_name(column.name), column.name)
            name = column.name if name in local_columns or name in columns_by_name else name
            columns_by_name[name], self.list_fields[name] = column, column.list_field
            self.kinds[name] = min(kind, self.kinds.get(name, kind), key=order.index)
        return columns_by_name

    def match_scalar_column(self, pattern: str, option: Option) -> str:
        """Return the one column that matches `pattern`, and whose cells can be compared."""
        name, *others = self.match_patterns([pattern], option)
        if self.list_fields[name] or self.kinds[name] == "other":
            raise UserError(t"{option} needs text, numbers or dates, and {pattern!r} has none.")
        if others:
            raise UserError(
                t"{option} needs one column, but {pattern!r} matches {len(others) + 1}."
            )
        return name

    def match_patterns(
        self, patterns: Sequence[str], option: Option, *, numeric_only: bool = False
    ) -> list[str]:
        """Return the names matching `patterns`. `numeric_only` limits globs to numeric columns."""
        matches = match_column_patterns(
            patterns, self.list_fields, option, str(self.tables[0].file)
        )
        exact = set(map(_normalise_name, patterns))
        usable = ("number", "empty") if numeric_only else KIND_DESCRIPTIONS
        return [
            name for name in matches if self.kinds[name] in usable or _normalise_name(name) in exact
        ]


def _normalise_name(name: str) -> str:
    return " ".join(name.casefold().split())
