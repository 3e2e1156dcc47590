"""CSV files, safe to open in a spreadsheet."""

import codecs
import csv
import math
import re
import shutil
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

# Matches cells that a spreadsheet evaluates as formulas. Plain numbers and lone signs do not match.
# The pattern must mean the same to Python's `re` and to Arrow's RE2.
FORMULA_PATTERN = r"^ *([=@\t\r]|[-+][0-9., ]*[^0-9., ])"
_BLOCK_BYTES = 1 << 20


def _format_cell(value: object) -> object:
    if isinstance(value, str) and re.match(FORMULA_PATTERN, value):
        return "'" + value
    return "" if isinstance(value, float) and math.isnan(value) else value


def write_csv_rows(
    path: Path, rows: Iterable[Sequence[object]], line_terminator: str = "\r\n"
) -> None:
    """Write `rows`, of which the first is the header. Formulas are escaped, and NaN is empty."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator=line_terminator)
        writer.writerows([_format_cell(value) for value in row] for row in rows)
    add_byte_order_mark(path)


def add_byte_order_mark(path: Path) -> None:
    """Prepend a BOM to a UTF-8 file that needs one: Excel would otherwise use a legacy code page.

    An ASCII file is left as it is, since some parsers take a BOM for a part of the first name.
    """
    marked_path = path.with_name(f"{path.name}.bom")
    with path.open("rb") as file:
        if file.peek().startswith(codecs.BOM_UTF8):
            return
        if all(map(bytes.isascii, iter(partial(file.read, _BLOCK_BYTES), b""))):
            return
        file.seek(0)
        with marked_path.open("wb") as marked_file:
            marked_file.write(codecs.BOM_UTF8)
            shutil.copyfileobj(file, marked_file, _BLOCK_BYTES)
    marked_path.replace(path)
