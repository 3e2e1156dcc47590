"""Reads CSV files, plain or compressed.

Arrow parses runs of regular rows, and Python's `csv` module parses the rest. A single
`pyarrow.csv.open_csv` stream cannot skip the space before a quote, split on runs of spaces or use a
non-ASCII delimiter. Its `invalid_row_handler` can only skip or reject a row, whereas short rows are
data here. On 50 MB, it takes 0.35 to 0.54 s of CPU time with no footer or total checks, against
0.46 to 0.58 s for this reader.
"""

import csv
import io
import logging
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise, takewhile
from operator import attrgetter
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.csv as pa_csv

from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.text_encoding import UTF_8, DecodedText
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.tables.inference import column_types
from urbanchunks.tables.inference.header import COMMENT_PATTERN, TextRow
from urbanchunks.tables.inference.number_format import COMMON_MISSING_TOKENS, is_number
from urbanchunks.tables.readers.cells import group_columns, parse_numeric_cells
from urbanchunks.tables.readers.csv_rows import detect_delimiter, iter_rows, select_nonblank_rows
from urbanchunks.tables.readers.text_table import TextTable
from urbanchunks.tables.table import ReadRequest, TableBlock, TableReadOptions, get_block_row_count

_BLOCK_CHARACTERS = 4 << 20
_TAIL_CHARACTERS = 8 << 10  # of each block, which are read as cells in case they are a footer
# The encoding is detected from the read buffer, which for the schema holds only the first rows.
_BUFFER_BYTES, _HEAD_BUFFER_BYTES = 8 << 20, 2 << 20
_MAX_THREADS = 4  # with more, the single I/O thread is the bottleneck
_DELIMITER_SAMPLE_LINES = 200
_MAX_ARROW_COLUMNS = 2000  # past it, Arrow's cost for each column outweighs its speed


@dataclass(frozen=True, kw_only=True)
class CsvTable(TextTable):
    """A CSV file. Python's parser is the reference; Arrow's parses runs of regular rows."""

    delimiter: str
    skips_initial_space: bool  # whether a space follows each delimiter, and is no part of the cell

    def iter_row_batches(self, request: ReadRequest) -> Iterator[list[TextRow] | TableBlock]:
        """Yield the rows below the header."""
        as_text = {column.index for column in request.key_columns}
        as_text |= {
            c.index for c in request.numeric_columns if any(c.notation) or c.kind != "number"
        }
        threads = min(request.thread_count, _MAX_THREADS)
        by_arrow = partial(self._parse_with_arrow, request, as_text)
        with (
            _open_text(self.file, self.read_options.encoding, _BUFFER_BYTES) as stream,
            ThreadPoolExecutor(threads) as pool,
        ):
            lines = iter(stream.read_lines, "")
            line_count = sum(1 for _ in islice(lines, self.layout.skipped_line_count))
            while text := stream.read_lines(threads * _BLOCK_CHARACTERS):
                cuts, done = _find_split_offsets(text, threads), 0
                segments = (text[start:stop] for start, stop in pairwise(cuts))
                # A segment starts at a row boundary only if the previous segments were complete
                # rows.
                for block in pool.map(by_arrow, segments):
                    if block is None:
                        break
                    yield block
                    done += 1
                line_count += _count_lines(text[: cuts[done]])
                line_count = yield from self._parse_with_python(
                    text[cuts[done] :], lines, line_count
                )
            if self.read_options.encoding is None and not (stream.codec or UTF_8).startswith(UTF_8):
                log_note(
                    t"{self.file} is not UTF-8, and was read as {stream.codec}. "
                    t"If its text is wrong, set {Option('encoding')}."
                )

    def _parse_with_python(
        self, text: str, remaining_lines: Iterator[str], line_offset: int
    ) -> Generator[list[TextRow], None, int]:
        """Parse `text`, and any `remaining_lines` that its last row needs. Return its last line."""
        stream, rows = io.StringIO(text, newline=""), []
        step, lines = get_block_row_count(2 * self.layout.width), chain(stream, remaining_lines)
        line_number = previous_line_number = line_offset
        row_offset = 0  # in `text`
        for line_number, row in iter_rows(
            lines, self.delimiter, self.skips_initial_space, line_offset=line_offset
        ):
            if line_number > previous_line_number + 1 and self._has_stray_quotes(row):
                raise csv.Error(
                    f"line {previous_line_number + 1} has a quote that encloses the rows down to "
                    f"line {line_number}. Remove it, or double it inside a quoted cell."
                )
            if self.read_options.footer is None and COMMENT_PATTERN.match(text, row_offset):
                log_note(
                    t"Skipped the lines that start with '# ' among the rows of {self.file}, as "
                    t"comments. With {Option('footer', 0)}, they are rows.",
                    logging.WARNING,
                )
            else:
                rows.append(row)
            previous_line_number, row_offset = line_number, stream.tell()
            if row_offset == len(text):
                break
            if len(rows) == step:
                yield rows
                rows = []
        yield rows
        return line_number

    def _has_stray_quotes(self, row: TextRow) -> bool:
        """Return whether each line of `row` is a row of data, so that its quotes are stray."""
        rows = [line.split(self.delimiter) for line in self.delimiter.join(row).splitlines()]
        indices = self.layout.numeric_indices
        return all(
            len(cells) == self.layout.width and any(is_number(cells[j]) for j in indices)
            for cells in rows
        )

    def _can_have_stray_quotes(self, text: str, row_count: int) -> bool:
        """Return whether `text` has over `row_count` lines, and delimiters for a row on each."""
        line_count = _count_lines(text)
        min_count = line_count * (self.layout.width - 1)
        return line_count > row_count and text.count(self.delimiter) >= min_count

    def _parse_with_arrow(
        self, request: ReadRequest, text_indices: set[int], text: str
    ) -> TableBlock | None:
        """Parse whole rows of data, or return None if they need Python's parser."""
        data = text.encode()
        has_quotes = '"' in text
        unsuited = self.layout.width > _MAX_ARROW_COLUMNS or self.delimiter == " "
        unsuited |= self.skips_initial_space and bool(has_quotes or request.key_columns)
        if unsuited or self.read_options.footer or not self.delimiter.isascii():
            return None
        if _has_comment_line(text) or (has_quotes and not _has_closed_quotes(data, self.delimiter)):
            return None
        requested_indices = {
            column.index for column in (*request.numeric_columns, *request.key_columns)
        }
        table = self._read_arrow_table(data, requested_indices, text_indices, has_quotes=has_quotes)
        if text_indices != requested_indices and (table is None or self._is_ambiguous(table)):
            text_indices |= requested_indices  # as later blocks are likely to need too
            table = self._read_arrow_table(
                data, requested_indices, text_indices, has_quotes=has_quotes
            )
        if not table or (has_quotes and self._can_have_stray_quotes(text, len(table))):
            return None
        if (values := self._convert_arrow_table(table, request)) is None:
            return None
        keys = tuple(table[str(column.index)].combine_chunks() for column in request.key_columns)
        return TableBlock(values, keys)

    def _is_ambiguous(self, table: pa.Table) -> bool:
        """Return whether `table` has fractions, although the first rows showed no decimal mark."""
        columns = (np.asarray(column) for column in table.columns if column.type == pa.float64())
        return not self.layout.number_format.is_certain and any(
            (values > np.floor(values)).any() for values in columns
        )

    def _convert_arrow_table(self, table: pa.Table, request: ReadRequest) -> np.ndarray | None:
        """Return the numeric columns, or None if they may include an error or a footer."""
        values = np.empty((len(table), len(request.numeric_columns)), order="F")
        for positions, columns in group_columns(request.numeric_columns, attrgetter("index")):
            cells = table[str(columns[0].index)]
            if cells.type != pa.string():
                values[:, positions[0]] = cells
                continue
            try:
                values[:, positions] = parse_numeric_cells(
                    replace(self, code_cells={}),  # since `--where` may exclude the row
                    self.layout.number_format,
                    cells.combine_chunks(),
                    columns,
                    np.arange(len(table)),
                )
            except UserError:
                return None
        has_footer = values.size and np.isnan(values[-column_types.MIN_HEAD_ROWS :]).all()
        return None if has_footer else values

    def _read_arrow_table(
        self, data: bytes, column_indices: set[int], text_indices: set[int], *, has_quotes: bool
    ) -> pa.Table | None:
        read_options = pa_csv.ReadOptions(
            use_threads=False,
            block_size=len(data) + 1,
            column_names=[str(j) for j in range(self.layout.width)],
        )
        parsing = pa_csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=has_quotes,
            ignore_empty_lines=self.layout.width > 1,
        )
        converting = pa_csv.ConvertOptions(
            column_types={
                str(j): pa.string() if j in text_indices else pa.float64() for j in column_indices
            },
            include_columns=[str(j) for j in column_indices],
            null_values=COMMON_MISSING_TOKENS,
            decimal_point=self.layout.number_format.decimal_separator,
        )
        try:
            return pa_csv.read_csv(pa.BufferReader(data), read_options, parsing, converting)
        except pa.ArrowInvalid:
            return None


def open_csv(file: InputFile, read_options: TableReadOptions) -> CsvTable:
    """Read a CSV file's header, and infer the schema from its first rows."""
    with _open_text(file, read_options.encoding, _HEAD_BUFFER_BYTES) as stream:
        remaining_lines = iter(stream.read_lines, "")
        lines = _read_head_lines(remaining_lines, read_options)
        if lines and lines[0].count("\0") > 1:
            raise UserError(
                t"{file} contains NUL bytes. If it is text, set {Option('encoding')}, "
                t"such as to utf-16-le."
            )
        delimiter = read_options.delimiter or detect_delimiter(lines[:_DELIMITER_SAMPLE_LINES])
        middle = lines[len(lines) // 2] if lines else ""
        spaced = 0 < middle.count(delimiter) == middle.count(f"{delimiter} ")
        # The last of `lines` may be inside a quoted cell.
        all_rows = iter_rows(chain(lines, remaining_lines), delimiter, spaced)
        rows = select_nonblank_rows(takewhile(lambda row: row[0] <= len(lines), all_rows))
    head = column_types.infer_schema(
        str(file), rows, read_options, is_semicolon_delimited=delimiter == ";"
    )
    return CsvTable(
        file=file,
        columns=head.columns,
        read_options=read_options,
        notes=head.notes,
        has_header=head.has_header,
        layout=head.layout,
        list_lengths=head.list_lengths,
        decimal_separator=head.layout.number_format.decimal_separator
        if head.layout.number_format.is_certain
        else None,
        delimiter=delimiter,
        skips_initial_space=spaced,
    )


def _count_lines(text: str) -> int:
    codes = np.frombuffer(text.encode(), np.uint8)  # faster than `str.count`
    return int(np.count_nonzero(codes == ord("\n")) or np.count_nonzero(codes == ord("\r")))


def _has_comment_line(text: str) -> bool:
    matches = COMMENT_PATTERN.finditer(text) if "#" in text else ()
    return any(match.start() == 0 or text[match.start() - 1] in "\r\n" for match in matches)


def _has_closed_quotes(data: bytes, delimiter: str) -> bool:
    """Return whether every second quote ends a cell or escapes a quote. Arrow does not check."""
    codes = np.frombuffer(data, np.uint8)
    indices = np.flatnonzero(codes == ord('"'))
    successors = codes.take(indices[1::2] + 1, mode="clip").tobytes()
    return len(indices) % 2 == 0 and not successors.translate(None, f'{delimiter}"\r\n'.encode())


def _find_split_offsets(text: str, part_count: int) -> list[int]:
    """Return where to cut `text`, short of its tail, into segments of likely complete rows."""
    cuts = [0]
    for part_number in range(1, part_count + 1):
        end = max(0, len(text) - _TAIL_CHARACTERS) * part_number // part_count
        if cut := max(text.rfind(line_end, cuts[-1], end) for line_end in "\r\n") + 1:
            cuts.append(cut + (text[cut - 1 : cut + 1] == "\r\n"))
    return cuts


@contextmanager
def _open_text(file: InputFile, encoding: str | None, buffer_bytes: int) -> Iterator[DecodedText]:
    with file.open() as stream:
        try:
            yield DecodedText(
                io.BufferedReader(cast("io.RawIOBase", stream), buffer_bytes), encoding
            )
        except UnicodeError as error:
            raise UserError(
                t"Cannot decode {file} as {encoding or 'the detected encoding'}. Set "
                t"{Option('encoding')} to the file's encoding, such as cp1250 or shift_jis."
            ) from error
        except (csv.Error, OSError) as error:
            raise UserError(f"Cannot read {file} as CSV: {error}") from error


def _read_head_lines(lines: Iterator[str], read_options: TableReadOptions) -> list[str]:
    above = max(read_options.header_line - 1, 0)
    first, size = ["\n" for _ in islice(lines, above)], 0
    for line in islice(lines, column_types.MAX_HEAD_ROWS):
        first.append(line)
        size += len(line)
        if (
            size > 8 * column_types.MAX_HEAD_CELLS
            and len(first) - above >= column_types.MIN_HEAD_ROWS
        ):
            break
    return first
