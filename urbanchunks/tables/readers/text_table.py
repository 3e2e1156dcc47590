"""Converts rows of text cells to blocks, without the footer or any row that summarises the rest."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched, compress
from operator import attrgetter

import numpy as np
import pyarrow as pa

from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.tables.inference import totals
from urbanchunks.tables.inference.column_types import TextLayout
from urbanchunks.tables.inference.header import TextRow, get_row_label
from urbanchunks.tables.inference.total_detection import TotalRow, TotalRowDetector
from urbanchunks.tables.readers.cells import (
    MAX_QUOTED_CHARACTERS,
    group_columns,
    parse_numeric_cells,
)
from urbanchunks.tables.readers.footer import BLANK_ROW, EMPTY_LINE, FooterBuffer
from urbanchunks.tables.table import (
    ReadRequest,
    Table,
    TableBlock,
    TableColumn,
    get_block_row_count,
)

type RowBatch = list[TextRow] | TableBlock


@dataclass(frozen=True, kw_only=True)
class TextTable(Table):
    """A CSV file or a sheet."""

    layout: TextLayout

    def iter_row_batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        """Yield the rows below the header, as cells. A faster parser may yield blocks of data."""
        raise NotImplementedError

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows of data. Raise `UserError` at the end if any is a total."""
        table = self._skip_leading_summary()
        parser = _BlockParser(table, request)
        detector = TotalRowDetector(len(request.numeric_columns), self.read_options.nodata)
        for block, row_numbers in parser.iter_blocks(table._iter_data_batches(parser)):
            if request.numeric_columns and not request.allows_totals:
                detector.add_rows(block.values, row_numbers)
            yield block
        for total in (outer_totals := detector.find_totals()):
            table._check_total_is_allowed(total)
        if not outer_totals and self.read_options.footer is None:
            detector.check_no_subtotals(self.file)

    def _iter_data_batches(self, parser: _BlockParser) -> Iterator[RowBatch]:
        """Yield the rows above the footer."""
        footer = FooterBuffer(self.layout, self.read_options.footer)
        for batch in self.iter_row_batches(parser.source_request):
            if isinstance(batch, TableBlock):
                yield footer.pop_rows(len(footer.rows))
                yield batch
            else:
                yield footer.push_rows(batch)
        if self.read_options.footer is None:
            yield footer.pop_rows(self._find_footer_start(footer, parser.row_count))
        if lines := list(filter(None, footer.rows)):
            first_line = " ".join(filter(None, lines[0]))[:MAX_QUOTED_CHARACTERS]
            log_note(
                t"Skipped {len(lines)} line(s) below the data of {self.file}, from {first_line!r}. "
                t"See {Option('footer')}."
            )

    def _find_footer_start(self, footer: FooterBuffer, previous_row_count: int) -> int:
        for index in footer.iter_summary_candidates():
            rows_above = footer.rows[:index]
            term_count = previous_row_count + sum(row is not EMPTY_LINE for row in rows_above)
            if self._is_summary_row(footer.rows[index], term_count):
                return max((i + 1 for i, row in enumerate(rows_above) if row), default=0)
        return footer.count_data_rows()

    def _skip_leading_summary(self) -> TextTable:
        """Return this table without its first row, if that is a labelled summary of the rest."""
        if not self.layout.leading_summary:
            return self
        line_number, row = self.layout.leading_summary
        table = replace(self, layout=replace(self.layout, skipped_line_count=line_number))
        if not table._is_summary_row(row, None):
            return self
        log_note(
            t"Skipped {get_row_label(row)!r} in row {line_number} of {self.file}, which summarises "
            t"the rows below it. See {Option('header')}."
        )
        return table

    def _is_summary_row(self, row: TextRow, term_count: int | None) -> bool:
        """Return whether `row` has the statistic that its label names, of the first rows or all.

        This reads the table again, since the evidence may be in rows or columns not requested.
        """
        layout = self.layout
        columns = tuple(
            TableColumn("", "number", j, unit=layout.units.get(j, ""))
            for j in layout.numeric_indices[: totals.MAX_COLUMN_COUNT]
        )
        values = self._parse_leniently([row], columns)
        statistics = totals.ColumnStatistics.from_values(values[:0])
        for batch in self.iter_row_batches(ReadRequest(columns)) if columns else ():
            capacity = None if term_count is None else term_count - statistics.row_count
            terms = self._parse_leniently(batch, columns)[:capacity]
            statistics += totals.ColumnStatistics.from_values(terms)
        label = get_row_label(row)
        statistic = totals.parse_summary_label(label)
        if statistic and statistics.matches_statistic(values[0], statistic):
            return True
        log_note(f"The row {label!r} of {self.file} is not the {statistic} of the other rows.")
        return False

    def _parse_leniently(self, batch: RowBatch, columns: tuple[TableColumn, ...]) -> np.ndarray:
        """Return the values of `columns`, with NaN for any cell that is absent or invalid."""
        if isinstance(batch, TableBlock):
            return totals.mask_nodata(batch.values, self.read_options.nodata)
        rows = [row for row in batch if not self.layout.is_empty_line(row)]
        cells = [
            row[c.index].strip().removesuffix(c.unit) if c.index < len(row) else ""
            for row in rows
            for c in columns
        ]
        values = self.layout.number_format.parse_cells(pa.array(cells, pa.string())).values
        return totals.mask_nodata(values.reshape(len(rows), len(columns)), self.read_options.nodata)

    def _check_total_is_allowed(self, total: TotalRow) -> None:
        if total.position == "first" and self.read_options.first_data_line is None:
            header, line = self.layout.header_line, self.layout.skipped_line_count + 1
            raise UserError(
                t"{self.file} begins with a total: {total.evidence}. Omit it with "
                t"{Option('header', f'{header}:{self.layout.first_line + total.row_number}')} or "
                t"{Option('where')}, or keep it with {Option('header', f'{header}:{line}')}."
            )
        if total.position == "last" and self.read_options.footer is None:
            raise UserError(
                t"{self.file} ends in a total: {total.evidence}. Omit it with "
                t"{Option('where')}, or with {Option('footer')} and the number of lines from it to "
                t"the end. Or keep it with {Option('footer', 0)}."
            )


class _BlockParser:
    """Numbers a table's consecutive rows, filters them, and parses the requested columns."""

    def __init__(self, table: TextTable, request: ReadRequest) -> None:
        self.table, self.request, self.row_count = table, request, 0
        self.filter_columns = table.row_filter.columns if table.row_filter else ()
        stored_keys = (c for c in request.key_columns if not table.is_row_number_column(c))
        self.source_request = request._replace(key_columns=(*self.filter_columns, *stored_keys))

    def iter_blocks(self, batches: Iterable[RowBatch]) -> Iterator[tuple[TableBlock, np.ndarray]]:
        """Yield each block that has any selected row, with the numbers of its rows."""
        step = get_block_row_count(max(self.table.layout.width, len(self.request.numeric_columns)))
        for batch in batches:
            if isinstance(batch, TableBlock):
                yield from self._select_rows(batch)
                continue
            rows = (row for row in batch if row is not EMPTY_LINE)
            for part in batched(rows, step, strict=False):
                yield from self._select_rows(self._validate_rows(part))

    def _validate_rows(self, rows: Iterable[TextRow]) -> list[TextRow]:
        layout = self.table.layout
        blank_row = [""] * layout.width
        rows = [blank_row if row is BLANK_ROW else row for row in rows]
        for row_number, row in enumerate(rows, self.row_count + 1):
            if len(row) != layout.width and not layout.has_valid_width(row):
                raise UserError(
                    t"Data row {row_number} of {self.table.file} has {len(row)} cell(s), not "
                    t"{layout.width}: {' '.join(row)[:MAX_QUOTED_CHARACTERS]!r}. Correct it or, if "
                    t"the data ends above it, give the number of lines from it to the end with "
                    t"{Option('footer')}."
                )
        return rows

    def _select_rows(self, batch: RowBatch) -> Iterator[tuple[TableBlock, np.ndarray]]:
        if isinstance(batch, TableBlock):
            keys, row_count = batch.keys, len(batch.values)
        else:
            indices = (column.index for column in self.source_request.key_columns)
            keys = tuple(pa.array([row[j] for row in batch], pa.string()) for j in indices)
            row_count = len(batch)
        row_numbers = np.arange(self.row_count, self.row_count + row_count) + 1
        self.row_count += row_count
        if self.table.row_filter:
            mask = self.table.row_filter.compute_mask(keys[: len(self.filter_columns)])
            keys = tuple(key.filter(mask) for key in keys[len(self.filter_columns) :])
            row_numbers = row_numbers[mask]
            batch = (
                TableBlock(batch.values[mask])
                if isinstance(batch, TableBlock)
                else list(compress(batch, mask))
            )
        if len(row_numbers):
            values = self._parse_values(batch, row_numbers)
            yield TableBlock(values, self._insert_row_numbers(keys, row_numbers)), row_numbers

    def _insert_row_numbers(
        self, stored_keys: Iterable[pa.Array], row_numbers: np.ndarray
    ) -> tuple[pa.Array, ...]:
        keys = iter(stored_keys)
        return tuple(
            pa.array(row_numbers) if self.table.is_row_number_column(column) else next(keys)
            for column in self.request.key_columns
        )

    def _parse_values(self, batch: RowBatch, row_numbers: np.ndarray) -> np.ndarray:
        if isinstance(batch, TableBlock):
            return batch.values
        values = np.empty((len(batch), len(self.request.numeric_columns)), order="F")
        # Columns are parsed together, since a call for each would be slow on a wide table.
        groups = group_columns(self.request.numeric_columns, attrgetter("notation"))
        for positions, columns in groups:
            indices = dict.fromkeys(column.index for column in columns)
            cells = pa.array([row[j] for row in batch for j in indices], pa.string())
            values[:, positions] = parse_numeric_cells(
                self.table, self.table.layout.number_format, cells, columns, row_numbers
            )
        return values
