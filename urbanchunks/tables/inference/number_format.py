"""Parses formatted numbers and missing-value tokens in text cells."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from urbanchunks.errors import UserError
from urbanchunks.messages import Option

# Missing-value words, bare punctuation, statistical codes (`[c]`, `(X)`), spreadsheet errors.
_MISSING_PATTERN = re.compile(
    r"(?i)[\W_]*|n[./]?[ad]\.?|nan|nat|null|none|nil|missing|no ?data|\\n|<na>|[\[(][a-z][\])]"
    r"|#[^\W\d][\w/¡]*[!?]|#n/?[avd]|#¡.*!|err:\d+|#getting_data"
)
COMMON_MISSING_TOKENS = ["", *r"NA N/A n/a #N/A NaN nan null NULL None - ? \N".split()]
_PLAIN_NUMBER_TEMPLATE = r"[-+]?(?:[0-9]+(?:[{0}][0-9]*)?|[{0}][0-9]+)(?:[eE][-+]?[0-9]+)?"
_CURRENCY_SYMBOL = r"(?:R|A|C|NZ|HK)?\$|[£€¥₹₩₽₺₪]"
_CURRENCY_CODE = "(?:AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|INR|JPY|MXN|NOK|PLN|SEK|USD|ZAR)"
_CURRENCY_PATTERN = re.compile(f"{_CURRENCY_SYMBOL}|{_CURRENCY_CODE}")
_SIGN_PATTERN = f"(?P<sign>{_CURRENCY_PATTERN.pattern}|%)"
# A code needs a space, since `EUR27` is an identifier.
_AFFIX_PATTERN = re.compile(rf"US\$|{_CURRENCY_SYMBOL}|%$|^{_CURRENCY_CODE} | {_CURRENCY_CODE}$")
# Groups of three digits, or of two before the last as in India, and then any fraction.
_GROUPED_NUMBER_TEMPLATE = (
    r"[-+]?[1-9]\d{{0,2}}(?:[{0} '\u2019]\d{{2,3}})*[{0} '\u2019]\d{{3}}(?:[{1}]\d*)?"
)
_NUMBER_PATTERNS = {
    mark: (
        re.compile(_PLAIN_NUMBER_TEMPLATE.format(mark) + "|(?i:[-+]?inf(?:inity)?)"),
        re.compile(_GROUPED_NUMBER_TEMPLATE.format(other, mark)),
    )
    for mark, other in (".,", ",.")
}
# Full-width letters, minus signs and narrow spaces, as their plain forms, and no MS-DOS end mark.
_ASCII_TRANSLATION: dict[int, int | None] = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_ASCII_TRANSLATION |= str.maketrans("\u2212\u2013\u00a0\u2009\u202f", "--   ", "\x1a")
# The commonest numbers, parsed on the fast path.
_SIMPLE_NUMBER_PATTERN = re.compile(r"-?[0-9]+(?:[.,][0-9]*)?")
# And the commonest words.
_WORD_PATTERN = re.compile(rf"(?i:(?!inf))(?!{_CURRENCY_CODE})[A-Za-z]\w*(?!\$)\b")
_DECISIVE_VOTE_MARGIN = 20  # cells that show one decimal separator, over those that show the other
_SUPPRESSION_PATTERN = re.compile(r"\S{1,2}|[<>≤≥].*")  # as for a suppressed value


def parse_number(cell: str, decimal_separator: str) -> float | None:
    """Return the number that `cell` shows with this decimal separator, or None.

    >>> parse_number("£63,620", "."), parse_number("(1.234,5)", ",")
    (63620.0, -1234.5)
    >>> parse_number("8.0%", "."), parse_number("1,5", ".")
    (8.0, None)
    """
    ungrouped, grouped = _NUMBER_PATTERNS[decimal_separator]
    if not ungrouped.fullmatch(cell):
        cell = _AFFIX_PATTERN.sub("", cell.translate(_ASCII_TRANSLATION).strip(), count=1).strip()
        if cell.endswith("-") or (cell.startswith("(") and cell.endswith(")")):
            cell = "-" + cell[:-1].removeprefix("(").strip()
        if grouped.fullmatch(cell):
            cell = re.sub(rf"[^-\d{decimal_separator}]", "", cell)
        elif not ungrouped.fullmatch(cell):
            return None
    return float(cell.replace(",", "."))


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal separator."""
    if _SIMPLE_NUMBER_PATTERN.fullmatch(cell):
        return True
    return not _WORD_PATTERN.match(cell) and any(
        parse_number(cell, separator) is not None for separator in ".,"
    )


def find_currency_sign(cell: str) -> str:
    """Return the currency sign in `cell`, or "" if it has none."""
    match = _CURRENCY_PATTERN.search(cell)
    return match[0] if match else ""


class ParsedCells(NamedTuple):
    """The result of parsing an array of cells."""

    values: np.ndarray  # NaN where a cell is missing or invalid
    invalid_indices: np.ndarray
    sign_indices: dict[str, np.ndarray]  # the numbers that have each currency or percent sign


@dataclass(frozen=True)
class NumberFormat:
    """How a file writes its numbers."""

    decimal_separator: str = "."
    missing_tokens: tuple[str, ...] = ()  # user-specified, in lower case
    is_certain: bool = True  # if False, a number with the other decimal separator is ambiguous

    def is_missing(self, cell: str) -> bool:
        """Return whether `cell` represents a missing value."""
        return (
            bool(_MISSING_PATTERN.fullmatch(cell := cell.strip()))
            or cell.lower() in self.missing_tokens
        )

    def parse_cells(self, text: pa.Array, unit: str = "") -> ParsedCells:
        """Parse an array of cells, each of which may end in `unit`."""
        with suppress(pa.ArrowInvalid):
            if self.decimal_separator == ".":
                return ParsedCells(np.asarray(text.cast(pa.float64())), np.empty(0, int), {})
        text = pc.utf8_trim_whitespace(text)
        ungrouped = pc.match_substring_regex(
            text, f"^{_PLAIN_NUMBER_TEMPLATE.format(self.decimal_separator)}$"
        ).fill_null(False)
        numeric_values = pc.replace_substring(text.filter(ungrouped), ",", ".").cast(pa.float64())
        values, others = np.full(len(text), np.nan), np.flatnonzero(~np.asarray(ungrouped))
        values[np.asarray(ungrouped)] = numeric_values
        # The rest are mostly a few missing-value tokens, so each is looked at once.
        rest = text.take(others).fill_null("").dictionary_encode()
        cells = rest.dictionary.to_pylist()
        read = [self._parse_cell(cell.removesuffix(unit)) for cell in cells]
        values[others] = np.array(read, float)[rest.indices]
        is_invalid = np.array([value is None for value in read], bool)[rest.indices]
        signs = pc.extract_regex(rest.dictionary, _SIGN_PATTERN).field("sign")
        is_valid = ~np.isnan(values[others])
        sign_indices = {
            sign: others[np.asarray(pc.equal(signs, sign).take(rest.indices)) & is_valid]
            for sign in sorted(filter(None, signs.unique().to_pylist()))
        }
        return ParsedCells(values, others[is_invalid], sign_indices)

    def _parse_cell(self, cell: str) -> float | None:
        if self.is_missing(cell):
            return math.nan
        ambiguous = not self.is_certain and ("," if self.decimal_separator == "." else ".") in cell
        return None if ambiguous else parse_number(cell, self.decimal_separator)

    def extract_integer_digits(self, cell: str) -> str:
        """Return a whole number without its thousands separators, and "" for any other cell."""
        if (stripped := cell.removesuffix(".0")).isdecimal():
            return stripped
        grouped = _NUMBER_PATTERNS[self.decimal_separator][1].fullmatch(
            cell.translate(_ASCII_TRANSLATION)
        )
        is_integer = grouped and cell[0].isdecimal() and self.decimal_separator not in cell
        return re.sub(r"\D", "", cell) if is_integer else ""


def are_suppression_symbols(tokens: Sequence[str]) -> bool:
    """Return whether a row's tokens are placeholders for numbers: like `x` or `<5`, or repeated."""
    return all(map(_SUPPRESSION_PATTERN.fullmatch, tokens)) or len(set(tokens)) == 1 < len(tokens)


def detect_decimal_separator(cells: Iterable[str]) -> tuple[str | None, list[str]]:
    """Return the decimal separator that most cells show, as 1,5 does, and the cells like 1,500."""
    detected: Counter[str] = Counter()
    unclear = []
    for cell in cells:
        if "," in cell or "." in cell:
            fits = [separator for separator in ".," if parse_number(cell, separator) is not None]
            if len(fits) == 2:
                unclear.append(cell)
            elif fits:
                detected[fits[0]] += 1
                if abs(detected["."] - detected[","]) == _DECISIVE_VOTE_MARGIN:
                    break
    return max(sorted(detected, reverse=True), key=detected.__getitem__, default=None), unclear


def find_grouped_cell(cells: list[str], separator: str) -> str | None:
    """Return a cell like `12.500`, with `separator`, from a column that also has one like `980`.

    A writer of decimals would have given `12.5` or `980.000`.
    """
    if not (cell := next((c for c in cells if separator in c and is_number(c)), None)):
        return None
    values = (parse_number(other, ".") for other in cells if separator not in other)
    return cell if any(value and abs(value) < 1000 for value in values) else None


def build_separator_error(file_name: str, cell: str) -> UserError:
    """Return the error for a `cell` whose separator is ambiguous."""
    return UserError(
        t"In {file_name}, {cell!r} may have a decimal mark or a thousands separator, and no other "
        t"number shows which. Give the decimal mark, . or a comma, with {Option('decimal')}."
    )
