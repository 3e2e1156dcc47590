"""Units of height."""

import re

METRES_PER_Z_UNIT = {
    "m": 1.0,
    "dm": 0.1,
    "cm": 0.01,
    "mm": 0.001,
    "km": 1000.0,
    "ft": 0.3048,
    "us-ft": 1200 / 3937,
}

_METRE_PATTERN = "met(re|er|ro)s?|mètres?"
_FOOT_PATTERN = "ft|foot|feet"
# The first match is used, so the survey foot precedes the international foot.
_UNIT_PATTERNS = {
    "us-ft": (
        f"(us|u s) ?(survey ?)?({_FOOT_PATTERN})|({_FOOT_PATTERN}) ?(us|survey)( survey)?"
        f"|survey ({_FOOT_PATTERN})"
    ),
    "ft": f"((international|intl?) )?({_FOOT_PATTERN})",
    "m": f"m|m ?(asl|aod|nap)|{_METRE_PATTERN}",
    "dm": f"dm|deci({_METRE_PATTERN})",
    "cm": f"cm|centi({_METRE_PATTERN})",
    "mm": f"mm|milli({_METRE_PATTERN})",
    "km": f"km|kilo({_METRE_PATTERN})",
}
# Words may follow, as in "metres above sea level", but not a power or a rate, as in "m s-1".
_DATUM_SUFFIX_PATTERN = r"( (?!per |(s|h|hr|d|day|yr|year)\b)[a-z]+\d*( [a-z]\w*)*)?"


def parse_z_unit_m(unit_name: str) -> float | None:
    """Return the size of `unit_name` in metres, in any spelling, or None if not a height unit."""
    normalised_name = " ".join(re.findall(r"[^\W_]+|/", unit_name.lower()))
    for unit, spellings in _UNIT_PATTERNS.items():
        if re.fullmatch(f"({spellings}){_DATUM_SUFFIX_PATTERN}", normalised_name):
            return METRES_PER_Z_UNIT[unit]
    return None
