"""Decides whether a column contains identifiers, from its name and its values.

A name is sufficient only if its head noun is an identifier, as in `ward_code` but not
`code_violations` or `voters_without_id`. Any other fragment of a name is a hint, which the values
must confirm: they are what separates `tripid` from `medicaid`.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_IDENTIFIER_NOUN = re.compile(
    r"(f|g|u|uu|gu|object)?id|geoid\d*|(zip|post|geo|bar|postal)?code|key|uprn|usrn|zip|fips|insee"
    # Official codes of areas, industries and products.
    r"|(lsoa|msoa|oa|lad|wd)\d\dcd|(state|county|place)fp\d*|tract(ce)?\d*|blockgroup|zcta\d*|cbsa"
    r"|codgeo|postleitzahl|puma|ags|gkz|plz|istat|ibge|naics|isbn\d*|ean|upc|sku"
    r"|\w*(schl(ü|ue)ssel|kennziffer|nummer)"  # German and Nordic compounds
)
_IDENTIFIER_NAME = re.compile(
    r"(?i)|date|timestamp|phone|tel|unnamed: \d+|__index_level_\d+__|geoid[\W_]\d+"
)
_IDENTIFIER_HINT = re.compile(
    r".*id|index|.* (date|timestamp|phone|tel|no|nr|number)|(id|code|geoid|c[oó]d(igo)?) .*"
)
# An integer under the bare name of an area or a site says which one it is, and measures nothing.
_ENTITY_NAME = re.compile(
    r"index|((id|code?|c[oó]digo) )?(ward|district|borough|county|municipality|commune|precinct"
    r"|zone|region|neighbou?rhood|parcel|postal|block group|community area|[lm]soa|taz|station"
    r"|site)( ?(no|nr|num|number))?"
)
_TIME_NOUN = re.compile(r"(date|unix)?time(stamp)?|date|ts|epoch|datum|zeit(punkt|stempel)?|fecha")
_PLURAL_NOUN = re.compile(r"(?!.*names).*\w\w[^su]s|children")
_PREPOSITION = re.compile(r" (?:to|with|without|by|per|in|of|for|on|at|since) ")
_QUANTITY = re.compile(
    r"(n|no|num|has|pct|percent|share|count|total|mean|avg) .*|number of .*|(.* )?(age|count|size)"
)

_MIN_ROW_COUNT = 10  # fewer values may match a pattern by chance
_MAX_TABULATED_VALUE = 100
_MIN_SERIAL_DIGITS = 12  # amounts this large seldom all have one length
_MIN_HINTED_DIGITS = 10  # the same, given a hint in the name
_MIN_SEQUENCE_VALUE = 1_000_000
_TIME_RANGES = (
    (1900_00_00, 2100_00_00),  # YYYYMMDD
    *((10**power, 3 * 10**power) for power in (9, 12, 15, 18)),  # 2001 to 2065, in s, ms, µs or ns
)
_MAX_SEQUENCE_RATIO = 1.25  # of the largest value to the smallest


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD_BOUNDARY.split(name) if word]


def _get_head_phrase(name: str) -> str:
    """Return the lower-case words before any preposition, or "" if they name a quantity."""
    tokens = " ".join(_split_words(name))
    return "" if _QUANTITY.fullmatch(tokens) else _PREPOSITION.split(tokens)[0]


def is_identifier_name(name: str) -> bool:
    """Return whether `name` alone makes its column an identifier."""
    head_noun = _get_head_phrase(name).rpartition(" ")[2]
    return bool(_IDENTIFIER_NAME.fullmatch(name) or _IDENTIFIER_NOUN.fullmatch(head_noun))


def has_identifier_hint(name: str) -> bool:
    """Return whether `name` could belong to an identifier, as `tripid` and `medicaid` could."""
    return bool(_IDENTIFIER_HINT.fullmatch(_get_head_phrase(name)))


def is_entity_name(name: str) -> bool:
    """Return whether `name` makes a column of integers an identifier, as `ward_no` does."""
    return bool(_ENTITY_NAME.fullmatch(" ".join(_split_words(name))))


def is_time_name(name: str) -> bool:
    """Return whether `name` could belong to timestamps, as `start_time` and `ts_utc` could."""
    return any(map(_TIME_NOUN.fullmatch, _get_head_phrase(name).split()))


def are_numeric_times(name: str, values: Sequence[float]) -> bool:
    """Return whether the column `name` has Unix times, in any unit, or dates such as 20240131."""
    return is_time_name(name) and any(
        values and all(earliest < value < latest for value in values)
        for earliest, latest in _TIME_RANGES
    )


def has_identifier_values(name: str, values: Sequence[int]) -> bool:
    """Return whether the integers in the column `name` look assigned rather than measured."""
    if values and is_entity_name(name):
        return True
    if len(values) < _MIN_ROW_COUNT:
        return False
    if all(after - before == 1 for before, after in pairwise(values)):
        # A frequency table also lists consecutive values, of a quantity such as age or height.
        phrase = _get_head_phrase(name)
        is_row_number = values[0] in (0, 1) and not _PLURAL_NOUN.fullmatch(phrase)
        return bool(phrase) and (is_row_number or values[-1] >= _MAX_TABULATED_VALUE)
    low, high = min(values), max(values)
    is_unique = len(set(values)) == len(values)
    digit_count = len(str(low)) if low > 0 and len(str(low)) == len(str(high)) else 0
    if not has_identifier_hint(name):
        return is_unique and digit_count >= _MIN_SERIAL_DIGITS
    is_dense = is_unique and high - low < 2 * len(values)
    is_from_sequence = low >= _MIN_SEQUENCE_VALUE and high < _MAX_SEQUENCE_RATIO * low
    return is_dense or is_from_sequence or digit_count >= _MIN_HINTED_DIGITS
