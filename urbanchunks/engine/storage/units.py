"""The units that a table's cells show, such as `kg`, `£` or `%`. Bare numbers have the unit ""."""

PERCENT = "%"
SECONDS = "s"  # of durations


def are_units_compatible(first: str, second: str) -> bool:
    """Return whether two units can be the same.

    Bare numbers can be in any unit but percent, since they could then also be fractions.
    """
    if first and second:
        return first.casefold() == second.casefold()
    return PERCENT not in (first, second)


def format_unit(unit: str) -> str:
    """Return `unit` as messages name it."""
    return unit or "no unit"
