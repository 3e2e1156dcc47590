"""The hour, weekday, month or date of timestamps."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from urbanchunks.engine.storage.schemas import GroupKey
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.options.features import TimePart
from urbanchunks.tables.inference.number_format import COMMON_MISSING_TOKENS
from urbanchunks.tables.reshaping.key_text import encode_keys

_EPOCH, _EPOCH_WEEKDAY = date(1970, 1, 1), 3  # a Thursday
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MISSING_TOKENS = ("nat", *map(str.lower, COMMON_MISSING_TOKENS))
_TIMESTAMP_PATTERN = (
    r"(?s)^(?P<date>.*?)"
    r"(?:(?:^|[ ,T]+)(?P<hour>[01]?\d|2[0-4]):\d\d[\d:.,]* ?(?P<meridiem>[AaPp][Mm])?.*)?$"
)
_DATE_SEPARATOR = re.compile("[-/, ]+")
# By whether the day precedes the month, if a format depends on that. `/` is any separator but `.`.
_DATE_FORMATS = {
    None: "%Y/%m/%d %Y.%m.%d %d.%m.%Y %d.%m.%y %d/%b/%Y %d/%b/%y %d/%B/%Y %b/%d/%Y %B/%d/%Y %Y/%m "
    "%Y/%b/%d %a/%d/%b/%Y",
    True: "%d/%m/%Y %d/%m/%y",
    False: "%m/%d/%Y %m/%d/%y",
}
_SERIAL_DATE_PATTERN, _EPOCH_SERIAL = r"^[2-5]\d{4}([.,]\d+)?$", 25_569
_COMPACT_TIME_PATTERN = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\dT?[0-2]\d([0-5]\d){0,2}$"
_UNIX_TIME_PATTERN = r"^([1-3]?\d{9})(?:\d{3}){0,3}(?:[.,]\d*)?$"
_OFFSET_PATTERN = r":\d\d(\.\d+)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)$"
_COMPACT_DATE = re.compile(r"^(\d{4})(\d\d)(\d\d)$")


def _compute_remainder(values: np.ndarray, divisor: int) -> np.ndarray:
    return values - values // divisor * divisor  # several times faster than `%`


def _compute_months(hours: np.ndarray) -> np.ndarray:
    return _compute_remainder(hours.astype("M8[h]").astype("M8[M]").astype(np.int32), 12) + 1


# Each function takes hours since the epoch. A date is a count of days.
TIME_PARTS: dict[TimePart, Callable[[np.ndarray], np.ndarray]] = {
    "hour": lambda hours: _compute_remainder(hours, 24),
    "weekday": lambda hours: _compute_remainder(hours // 24 + _EPOCH_WEEKDAY, 7),
    "hour-of-week": lambda hours: _compute_remainder(hours + 24 * _EPOCH_WEEKDAY, 7 * 24),
    "month": _compute_months,
    "date": lambda hours: hours // 24,
}


def get_part_type(part: TimePart) -> pa.DataType:
    """Return the type of the values of `part`."""
    return pa.date32() if part == "date" else pa.int32()


def is_timestamp_type(arrow_type: pa.DataType | None) -> bool:
    """Return whether cells of this type need no parsing."""
    return arrow_type is not None and (
        pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type)
    )


def validate_time_zone(name: str) -> str:
    """Return `name`. Raise `UserError` unless it is a time zone."""
    try:
        pc.local_timestamp(pa.array([0], pa.timestamp("s", name)))
    except pa.ArrowInvalid:
        raise UserError(
            t"{Option('time_zone')} must be a name such as Europe/London or UTC, got {name!r}."
        ) from None
    return name


def extract_time_part(cells: pa.Array, key: GroupKey, description: str) -> pa.Array:
    """Return the part that `key` names of each timestamp. `description` names the column."""
    part = cast(TimePart, key.part)
    try:
        hours = (
            _convert_to_hours(cells, key.time_zone)
            if is_timestamp_type(cells.type)
            else _parse_hours(cells, key)
        )
    except ValueError as error:
        raise UserError(
            f"Cannot take the {part} of {description}: {error}. Write timestamps as "
            "2024-01-31 08:00."
        ) from None
    values = TIME_PARTS[part](np.asarray(hours.fill_null(0) if hours.null_count else hours))
    mask = np.asarray(hours.is_null()) if hours.null_count else None
    return pa.array(values, mask=mask).view(get_part_type(part))


def _convert_to_hours(cells: pa.Array, time_zone: str | None) -> pa.Array:
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    elif cells.type.tz:
        cells = pc.local_timestamp(
            cells.cast(pa.timestamp(cells.type.unit, time_zone or cells.type.tz))
        )
    ticks, mask = cells.view(pa.int64()), None
    if ticks.null_count:
        ticks, mask = ticks.fill_null(0), np.asarray(ticks.is_null())
    hours = np.asarray(ticks) // (3600 * _TICKS_PER_SECOND[cells.type.unit])
    return pa.array(hours.astype(np.int32), mask=mask)


def _parse_hours(cells: pa.Array, key: GroupKey) -> pa.Array:
    encoded = encode_keys(_cast_large_floats(cells), _MISSING_TOKENS)
    texts = _format_compact_times(encoded.dictionary)
    if _are_all_matches(texts, _UNIX_TIME_PATTERN):
        if not key.time_zone:
            log_note(t"Took {key.column!r} as Unix times, in UTC. See {Option('time_zone')}.")
        hours = _convert_to_hours(_parse_unix_times(texts), key.time_zone)
    elif key.time_zone and pc.any(pc.match_substring_regex(texts, _OFFSET_PATTERN)).as_py():
        instants = pc.replace_substring_regex(texts, " ?UTC$", "Z").cast(pa.timestamp("ns", "UTC"))
        hours = _convert_to_hours(instants, key.time_zone)
    else:
        hours = _parse_written_hours(texts, key.is_day_first, needs_date=key.part != "hour")
    return hours.take(encoded.indices)


def _cast_large_floats(cells: pa.Array) -> pa.Array:
    """Return large floats as integers, since their text would have an exponent."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_finite(cells), cells, None)
        return cells.cast(pa.int64(), safe=False) if (pc.min(cells).as_py() or 0) > 1e7 else cells
    return cells


def _are_all_matches(texts: pa.Array, pattern: str) -> bool:
    """Return whether all `texts` but nulls match. The first is tried alone, for speed."""
    texts = texts.drop_null()
    return all(pc.all(pc.match_substring_regex(t, pattern)).as_py() for t in (texts[:1], texts))


def _format_compact_times(texts: pa.Array) -> pa.Array:
    """Return `texts` with separators, if all are like `2024013108` or `202401310830`."""
    if not _are_all_matches(texts, _COMPACT_TIME_PATTERN):
        return texts
    return pc.replace_substring_regex(texts, r"^(\d{8})T?(\d\d).*", r"\1 \2:00")


def _parse_unix_times(texts: pa.Array) -> pa.Array:
    """Parse seconds since the epoch. Further digits are milliseconds or finer."""
    seconds = pc.replace_substring_regex(texts, _UNIX_TIME_PATTERN, r"\1")
    return seconds.cast(pa.int64()).cast(pa.timestamp("s", "UTC"))


def _parse_written_hours(
    texts: pa.Array, is_day_first: bool | None, *, needs_date: bool
) -> pa.Array:
    texts = _format_serial_dates(texts)
    dates, hours, meridiems = pc.extract_regex(texts, _TIMESTAMP_PATTERN).flatten()
    hours = pc.utf8_lpad(hours, 1, "0").cast(pa.int32())
    is_pm = pc.equal(pc.utf8_lower(meridiems), "pm").cast(pa.int32())
    half_days = pc.subtract(is_pm, pc.divide(hours, 12))  # 12 AM is hour 0
    hours = pc.if_else(pc.equal(meridiems, ""), hours, pc.add(hours, pc.multiply(half_days, 12)))
    dates = dates.dictionary_encode()
    days = [_parse_days(text, is_day_first, needs_date) for text in dates.dictionary.to_pylist()]
    hours = pc.add(hours, pc.multiply(pa.array(days, pa.int64()).take(dates.indices), 24))
    return hours.cast(pa.int32())


def _format_serial_dates(texts: pa.Array) -> pa.Array:
    """Return `texts` with any spreadsheet day numbers, such as `45301.354`, in ISO 8601."""
    serials = pc.if_else(pc.match_substring_regex(texts, _SERIAL_DATE_PATTERN), texts, None)
    days = pc.subtract(pc.replace_substring(serials, ",", ".").cast(pa.float64()), _EPOCH_SERIAL)
    minutes = pc.round(pc.multiply(days, 24 * 60)).cast(pa.int64())  # as few decimals may be saved
    return pc.coalesce(pc.multiply(minutes, 60).cast(pa.timestamp("s")).cast(pa.string()), texts)


def _parse_days(text: str, is_day_first: bool | None, needs_date: bool) -> int:
    """Return the days since the epoch. Unless `needs_date`, `text` is only validated."""
    dates = _parse_date(text)
    if not needs_date and (dates or not text):
        return 0
    orders = dates if is_day_first is None else dates.keys() & {None, is_day_first}
    candidates = {dates[order] for order in orders}
    if len(candidates) > 1:
        raise ValueError(f"{text!r} may have its day or its month first")
    if not candidates:
        other_order = " in the order of the other dates" * bool(dates)
        raise ValueError(f"{text!r} is not a date{other_order}")
    return (candidates.pop() - _EPOCH).days


@lru_cache(1 << 14)
def _parse_date(text: str) -> dict[bool | None, date]:
    """Return each date that `text` can mean, by its key in `_DATE_FORMATS`."""
    text, dates = _DATE_SEPARATOR.sub("/", _COMPACT_DATE.sub(r"\1/\2/\3", text)), {}
    for order, date_formats in _DATE_FORMATS.items():
        for date_format in date_formats.split():
            with suppress(ValueError):
                dates[order] = datetime.strptime(text, date_format).date()
                break
    return dates


def detect_day_first(arrays: Iterable[pa.Array]) -> bool | None:
    """Return whether the day precedes the month, by the first date that has only one meaning."""
    for cells in arrays:
        texts = encode_keys(cells, _MISSING_TOKENS).dictionary.drop_null()
        for text in pc.extract_regex(texts, _TIMESTAMP_PATTERN).field("date").unique().to_pylist():
            if len(dates := _parse_date(text)) < 2:
                return next(iter(dates), None)
    return None
