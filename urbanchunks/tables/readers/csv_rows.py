"""Splits lines of CSV text into rows of cells, and detects the delimiter.

`csv.Sniffer` is not used: it failed on 5 of 8 small tables with titles, footers or decimal commas.
"""

import csv
import re
from collections.abc import Iterable, Iterator

from urbanchunks.tables.inference import column_types
from urbanchunks.tables.inference.column_types import NumberedRows
from urbanchunks.tables.inference.header import TextRow
from urbanchunks.tables.inference.number_format import is_number

_END_OF_FILE = "\x1a"  # which MS-DOS programs append


def iter_rows(
    lines: Iterable[str],
    delimiter: str,
    skip_spaces: bool,
    *,
    line_offset: int = 0,
    is_strict: bool = True,
) -> Iterator[tuple[int, TextRow]]:
    """Yield each row with the number of its last line. Raise `csv.Error` for an unclosed quote."""
    if delimiter == " ":
        lines, skip_spaces = map(str.strip, lines), True
    line = ""
    reader = csv.reader(
        (line := text.removesuffix(_END_OF_FILE) for text in lines),
        delimiter=delimiter,
        skipinitialspace=skip_spaces,
        strict=is_strict,
    )
    while True:
        line_number = reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > line_number or line.count('"') % 2:
                raise csv.Error(
                    f"line {line_offset + line_number} has an unclosed quote ({error}). Close it, "
                    "and double any quote inside a quoted cell."
                ) from error
            # The quotes are balanced, so no row is lost. Text follows a closing quote, or a
            # geometry exceeds `csv.field_size_limit`, which is shared by the whole process.
            row = _split_line(line, delimiter, skip_spaces)
        yield line_offset + reader.line_num, row


def _split_line(line: str, delimiter: str, skip_spaces: bool) -> TextRow:
    separator = re.escape(delimiter)
    padding = " *" if skip_spaces else ""
    pattern = f'{separator}{padding}(?:"((?:[^"]++|"")*+)")?([^{separator}]*)'
    cells = re.findall(pattern, delimiter + line.rstrip("\r\n"))
    return [quoted.replace('""', '"') + unquoted for quoted, unquoted in cells]


def select_nonblank_rows(rows: Iterable[tuple[int, TextRow]]) -> NumberedRows:
    """Return the rows that contain any text, with their cells stripped."""
    stripped_rows = ((line_number, list(map(str.strip, row))) for line_number, row in rows)
    return [(line_number, row) for line_number, row in stripped_rows if any(row)]


def detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits the most lines into the same number of cells."""
    if lines and (declaration := re.fullmatch(r"sep=(.)\s*", lines[0])):
        return declaration[1]
    scores = {delimiter: _score_delimiter(lines, delimiter) for delimiter in "\t;|,"}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    last_line = next((line.strip() for line in reversed(lines) if line.strip()), "")
    return " " if not is_number(last_line) and any(map(is_number, last_line.split())) else ","


def _score_delimiter(lines: list[str], delimiter: str) -> float:
    if not any(delimiter in line for line in lines):
        return 0.0
    rows = select_nonblank_rows(iter_rows(lines, delimiter, True, is_strict=False))
    width = column_types.get_modal_width(rows)
    return sum(len(cells) == width for _, cells in rows) / len(rows) if width > 1 else 0.0
