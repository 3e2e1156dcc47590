"""The interface of all table formats: typed columns, and rows as a stream of blocks."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import translate
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from urbanchunks.engine.storage.keys import GeometryColumn
from urbanchunks.engine.storage.row_reader import RowReader
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Message, Option

if TYPE_CHECKING:
    import pyarrow as pa
    from dask.delayed import Delayed

# 4 MB of float64, which stays in the processor's cache while it is transposed.
_BLOCK_CELLS = 1 << 19
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True, slots=True)
class TableColumn:
    """One column, or one position in a column of lists."""

    name: str
    kind: str  # "number", or why it is no feature, such as "id", "text", "dates" or "empty"
    index: int  # among the file's columns
    arrow_type: pa.DataType | None = None  # Arrow's; None for cells of text
    list_field: str = ""  # the column of lists that it comes from
    unit: str = ""  # written after each of its numbers
    dtype: str = "<f8"  # the narrowest that holds its numbers, unless some are missing
    decimal_separator: str | None = None  # of numbers stored as text in a typed table
    is_index: bool = False  # of a DataFrame
    list_index: int = 0  # its position in the lists of `list_field`
    is_boolean: bool = False  # whether its cells are text such as `true` and `false`
    is_duration: bool = False  # whether its cells are text such as `0 days 00:12:30`
    currency: str = ""  # the sign beside its first numbers

    @property
    def notation(self) -> tuple[str, str, bool, bool]:
        """Columns of text with equal notations can be parsed together."""
        return self.list_field, self.unit, self.is_boolean, self.is_duration

    def expand_list(self, length: int) -> list[TableColumn]:
        """Return a numeric column for each position in this column's lists."""
        return [
            replace(
                self, name=f"{self.name}_{j + 1}", kind="number", list_field=self.name, list_index=j
            )
            for j in range(length)
        ]


def get_common_dtype(columns: Iterable[TableColumn]) -> np.dtype:
    """Return the narrowest dtype that holds the numbers of all `columns`."""
    return np.result_type(*{column.dtype for column in columns} or {"<f8"})


@dataclass(frozen=True)
class TableReadOptions:
    """User options that override format inference."""

    header: int | str | None = None  # `4:6` also gives `first_data_line`
    first_data_line: int | None = None  # where the data begins
    footer: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    # The decimal separator of the model's tables, used if none is detected.
    default_decimal: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    nodata: float | str | None = None
    missing_tokens: tuple[str, ...] = ()
    # Whether a workbook's 5% is 0.05, as format 2 models expect, rather than 5.
    reads_fractions: bool = False

    def __post_init__(self) -> None:
        if both := re.fullmatch(r"([0-9]+|none):([0-9]+)", str(self.header)):
            names = 0 if both[1] == "none" else int(both[1])
            if int(both[2]) <= names:
                raise UserError(
                    t"The first row of data in {Option('header')} must be at least {names + 1}, "
                    t"got {self.header!r}."
                )
            object.__setattr__(self, "header", both[1] if both[1] == "none" else names)
            object.__setattr__(self, "first_data_line", int(both[2]))
        if self.header not in (None, "none") and not _is_integer_at_least(self.header, 1):
            raise UserError(
                t"{Option('header')} must be an integer >= 1, none, or two rows such as 4:6, "
                t"got {self.header!r}."
            )
        if self.footer is not None and not _is_integer_at_least(self.footer, 0):
            raise UserError(t"{Option('footer')} must be an integer >= 0, got {self.footer!r}.")
        delimiter = _DELIMITER_NAMES.get(self.delimiter or "", self.delimiter)
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise UserError(
                t"{Option('delimiter')} needs one character, or tab or space, not {delimiter!r}."
            )
        object.__setattr__(self, "delimiter", delimiter)

    @property
    def header_line(self) -> int:
        """The line that `header` gives for the column names, or 0."""
        return self.header if isinstance(self.header, int) else 0


def _is_integer_at_least(value: object, minimum: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


@dataclass(frozen=True)
class RowFilter:
    """Keeps the rows in which each of `columns` matches one of its globs."""

    columns: tuple[TableColumn, ...]
    globs: tuple[tuple[str, ...], ...]
    row_number_name: str | None = None  # of an added key, which has each row's number in its file

    def compute_mask(self, arrays: Sequence[pa.Array]) -> np.ndarray:
        """Return which rows match, given the cells of each of `columns`."""
        masks = list(map(_match_globs, arrays, self.globs, strict=True))
        return np.asarray(np.logical_and.reduce(masks))


def _match_globs(cells: pa.Array, globs: tuple[str, ...]) -> np.ndarray:
    pattern = re.compile("|".join(map(translate, globs)))
    encoded = cells.cast("string").fill_null("").dictionary_encode()
    texts = map(str.strip, encoded.dictionary.to_pylist())
    # A writer adds ".0" to the whole numbers in a column that has a missing value.
    spellings = ({text, text.removesuffix(".0")} for text in texts)
    matches = np.array(
        [any(s in globs or pattern.match(s) for s in both) for both in spellings], bool
    )
    return np.asarray(matches[encoded.indices])


class ReadRequest(NamedTuple):
    """The numeric columns and key columns to read."""

    numeric_columns: tuple[TableColumn, ...]
    key_columns: tuple[TableColumn, ...] = ()
    thread_count: int = 1  # that the reader may use, since other tasks leave them idle
    keeps_dictionaries: bool = False  # whether keys may be dictionary-encoded, which is faster
    allows_totals: bool = False  # among the rows, if the caller selects rows by their keys


class TableBlock(NamedTuple):
    """A block of consecutive rows for a `ReadRequest`."""

    values: np.ndarray  # (rows, columns), with NaN for missing values
    keys: tuple[pa.Array, ...] = ()  # Arrow arrays


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table's columns. It is sent to workers, and holds no open file."""

    file: InputFile
    columns: tuple[TableColumn, ...]
    read_options: TableReadOptions = TableReadOptions()
    notes: tuple[Message, ...] = ()  # notes on what was inferred
    has_header: bool = True  # whether the column names come from the file
    is_matrix: bool = False  # bare numbers, which by default are taken as they are
    preserves_types: bool = False  # whether its labels are also written as Parquet
    resident_bytes: int = 0  # memory held by the format's library, excluding the block
    geometry: GeometryColumn | None = None
    reader: RowReader | None = None  # if any rows can be read in place, with no copy in scratch
    decimal_separator: str | None = None  # detected from text cells, if any
    weight_column: str | None = None  # the column of sample weights, in one of our stores
    list_lengths: dict[str, int] = field(default_factory=dict)  # of each column of lists
    row_filter: RowFilter | None = None  # `iter_blocks` yields only the rows that it keeps
    # By name, the columns that may prove to be codes. Reading sets each to such a cell, as `136A`.
    code_cells: dict[str, str] = field(default_factory=dict)

    @property
    def stored_column_count(self) -> int:
        """The number of columns, without the one that `row_filter` adds."""
        return sum(not self.is_row_number_column(column) for column in self.columns)

    def is_row_number_column(self, column: TableColumn) -> bool:
        """Return whether `column` is the one that `row_filter` adds."""
        return self.row_filter is not None and column.name == self.row_filter.row_number_name

    dask_partitions: Sequence[Delayed] = ()  # if it is a dask collection: a task reads each

    def replace_data(self, data: object) -> Table:
        """Return this table with the rows of `data`, one of its computed `dask_partitions`."""
        raise NotImplementedError

    def split_rows(self) -> list[Table]:
        """Split the table into consecutive parts that tasks can read independently."""
        return [self]

    def split_request(self, request: ReadRequest) -> list[ReadRequest]:
        """Split a request into parts that are each read from top to bottom by one task."""
        return [request]

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows."""
        raise NotImplementedError


def select_partition(table: Table, index: int, data: object) -> Table:
    """Return `table` with the rows of one computed dask partition."""
    # Messages count rows from the start of the partition, so they name it.
    file = replace(table.file, location=f"partition {index} of {table.file}")
    return replace(table, file=file).replace_data(data)


def get_block_row_count(n_columns: int) -> int:
    """Return the number of rows in a block of this width."""
    return max(1, _BLOCK_CELLS // max(n_columns, 4))


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return the names, with a numeric suffix on each duplicate."""
    unique: dict[str, None] = {}
    uses: Counter[str] = Counter()
    for name in names:
        free = name
        while free in unique:
            uses[name] += 1
            free = f"{name}_{uses[name] + 1}"
        unique[free] = None
    return list(unique)


def select_sheet[T](
    file: InputFile, sheets: dict[str, T], requested_name: str | None, item_noun: str
) -> T:
    """Return the requested sheet, layer or matrix, or the only one."""
    names = format_names([repr(name) for name in sheets])
    if not sheets:
        raise UserError(f"{file} has no {item_noun}.")
    if requested_name is None and len(sheets) > 1:
        raise UserError(
            t"{file} has more than one {item_noun}: {names}. Choose one with {Option('sheet')}."
        )
    if requested_name is not None and requested_name not in sheets:
        raise UserError(
            t"{file} has no {item_noun} {requested_name!r} for {Option('sheet')}. It has: {names}."
        )
    return sheets[requested_name] if requested_name is not None else next(iter(sheets.values()))
