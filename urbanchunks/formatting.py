"""Human-readable formatting of sizes, areas, numbers and lists of names."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial


def format_size(size_bytes: float) -> str:
    """Format `size_bytes` in decimal units, such as "1.5 GB"."""
    for unit, step in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= step * 0.9995:
            return f"{size_bytes / step:.3g} {unit}"
    return f"{size_bytes:.0f} bytes"


def format_area(area_m2: float) -> str:
    """Return an area in square metres, hectares or square kilometres."""
    unit, step = ("km²", 1e6) if area_m2 >= 1e6 else ("ha", 1e4) if area_m2 >= 1e4 else ("m²", 1)
    return f"{format_number(area_m2 / step)} {unit}"


def select_area_format(areas_m2: Iterable[float | None]) -> Callable[[float], str]:
    """Return a function that formats every area of a table in the unit that suits their median.

    >>> list(map(select_area_format([20, 5e4, 3e6]), [20, 5e4, 3e6]))
    ['<0.01 ha', '5.00 ha', '300.00 ha']
    """
    nonzero = sorted(filter(None, areas_m2))
    median_m2 = nonzero[len(nonzero) // 2] if nonzero else 0
    if median_m2 >= 1e4:
        return partial(_format_fixed_area, *(("km²", 1e6) if median_m2 >= 1e8 else ("ha", 1e4)), 2)
    has_decimals = median_m2 < 100 and any(area_m2 % 1 for area_m2 in nonzero)
    return partial(_format_fixed_area, "m²", 1, 2 if has_decimals else 0)


def _format_fixed_area(unit: str, unit_m2: float, decimals: int, area_m2: float) -> str:
    value, resolution = area_m2 / unit_m2, 10**-decimals
    return f"<{resolution} {unit}" if 0 < value < resolution else f"{value:,.{decimals}f} {unit}"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, without rounding it to 0% or 100%."""
    if fraction is None or fraction != fraction:
        return "-"
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"


def format_number(value: float | None) -> str:
    """Format `value` to about four significant digits, or as "-" if it is None or NaN."""
    if value is None or value != value:
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e13 else f"{value:.4g}"


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of the rest."""
    more = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + more
