"""Parsing, inference and transformation of CRSs and units, and selection of the output CRS."""

import math
import re
from contextlib import suppress
from functools import cache

from pyproj import CRS, Proj, Transformer
from pyproj.exceptions import CRSError, ProjError

from urbanchunks.engine.storage.grid import Bounds
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

# What GeoPackage and GDAL call the CRS of a file that has none.
_UNDEFINED_NAME_PATTERN = re.compile(r"undefined (cartesian|geographic|srs).*", re.IGNORECASE)
_PLACEHOLDER_NAMES = ("", "unnamed", "unknown")
# A CRS that distorts areas by more than this, such as Web Mercator, is not used for output.
_MAX_AREA_DISTORTION = 0.02
_MAX_UTM_SPAN_DEGREES = 15


@cache
def parse_crs(text: str) -> CRS:
    """Return the CRS that `text` names."""
    try:
        return CRS.from_user_input(text)
    except CRSError as error:
        raise UserError(f"{text!r} is not a known CRS. Try a code such as EPSG:27700.") from error


@cache
def to_horizontal_wkt(text: str) -> str:
    """Return a CRS's horizontal part as WKT, using its EPSG definition if it has one."""
    crs = parse_crs(text).to_2d()
    crs = crs.source_crs if crs.is_bound and crs.source_crs else crs
    code = crs.to_epsg() or _infer_epsg_from_name(crs)
    return (CRS.from_epsg(code) if code else crs).to_wkt()


def _infer_epsg_from_name(crs: CRS) -> int | None:
    """Return the EPSG code in the name of a CRS without a datum, if the definitions match."""
    if match := re.fullmatch(r"EPSG:(\d+)", crs.name):
        with suppress(CRSError):
            epsg_crs = CRS.from_epsg(match[1])
            if (epsg_crs.coordinate_operation, epsg_crs.axis_info[0].unit_name) == (
                crs.coordinate_operation,
                crs.axis_info[0].unit_name,
            ):
                return int(match[1])
    return None


def normalise_declared_crs(text: str | None) -> str | None:
    """Return the declared horizontal CRS, or None if it is a placeholder for no CRS."""
    if not text or _UNDEFINED_NAME_PATTERN.fullmatch(parse_crs(text).name):
        return None
    wkt = to_horizontal_wkt(text)
    is_placeholder = (
        is_local_crs(wkt)
        and parse_crs(wkt).name.lower() in _PLACEHOLDER_NAMES
        and get_horizontal_unit_m(wkt) == 1
    )
    return None if is_placeholder else wkt


def is_local_crs(wkt: str) -> bool:
    """Return whether `wkt` is a local CRS with no georeference, such as a building site's."""
    return not (parse_crs(wkt).is_geographic or parse_crs(wkt).is_projected)


def format_crs_name(wkt: str | None) -> str:
    """Return a CRS's short name."""
    if wkt is None:
        return "none"
    code = parse_crs(wkt).to_epsg()
    return f"EPSG:{code}" if code else parse_crs(wkt).name


def get_horizontal_unit_m(wkt: str | None) -> float:
    """Return the metres in a horizontal unit. Degrees, and no CRS, give 1."""
    if wkt is None or parse_crs(wkt).is_geographic or not parse_crs(wkt).axis_info:
        return 1.0
    return parse_crs(wkt).axis_info[0].unit_conversion_factor


def get_vertical_unit_m(text: str | None) -> float | None:
    """Return the metres in a unit of a CRS's vertical axis, if it has one."""
    axes = parse_crs(text).axis_info if text else []
    return next((a.unit_conversion_factor for a in axes if a.direction in ("up", "down")), None)


def has_depth_axis(text: str | None) -> bool:
    """Return whether a CRS's vertical axis points down."""
    return any(axis.direction == "down" for axis in (parse_crs(text).axis_info if text else []))


def get_vertical_datum(text: str | None) -> str | None:
    """Return the name of a CRS's vertical datum, if it declares one."""
    if get_vertical_unit_m(text) is None:
        return None
    for part in parse_crs(text).sub_crs_list[1:]:
        datum = (part.source_crs or part).datum
        return datum.name if datum and datum.name.lower() not in _PLACEHOLDER_NAMES else None
    return "the ellipsoid"


@cache
def get_transformer(source: str, target: str) -> Transformer:
    """Return the transformation of (x, y) between two CRSs."""
    try:
        return Transformer.from_crs(parse_crs(source), parse_crs(target), always_xy=True)
    except ProjError as error:
        raise UserError(
            t"Nothing relates the CRS {format_crs_name(source)} to {format_crs_name(target)}. If "
            t"a local CRS is "
            t"really a known one, name that with {Option('crs')}."
        ) from error


def get_transform_accuracy_m(source: str, target: str, bounds: Bounds) -> float:
    """Return the accuracy of the transformation around `bounds`, or infinity if unknown."""
    if parse_crs(source).datum == parse_crs(target).datum:
        return 0.0  # PROJ gives no accuracy for a change of projection alone
    transformer = get_transformer(source, target)
    transformer.transform((bounds[0] + bounds[2]) / 2, (bounds[1] + bounds[3]) / 2)
    # PROJ records a last used operation only if it had several candidates.
    with suppress(ProjError):
        transformer = transformer.get_last_used_operation()
    return transformer.accuracy if transformer.accuracy >= 0 else math.inf


def format_datum_shift_warning(
    source: str, target: str, bounds: Bounds, cell_m: float, input_name: object
) -> str | None:
    """Return a warning if the transformation's error exceeds `cell_m`, otherwise None."""
    error_m = get_transform_accuracy_m(source, target, bounds)
    if error_m <= cell_m:
        return None
    accuracy = f"good to {error_m:g} m only" if error_m < math.inf else "unknown"
    return (
        f"The datum shift from {format_crs_name(source)} to {format_crs_name(target)} is "
        f"{accuracy}, so {input_name} may be "
        "more than a cell out of place."
    )


def transform_bounds(
    bounds: Bounds, source: str | None, target: str | None, input_name: object
) -> Bounds:
    """Return the box around `bounds` in another CRS."""
    if source == target or source is None or target is None:
        return bounds
    try:
        result = get_transformer(source, target).transform_bounds(*bounds)
    except RuntimeError:
        result = (math.inf,) * 4
    if not all(map(math.isfinite, result)):
        raise UserError(
            f"{input_name} cannot be moved from {format_crs_name(source)} to "
            f"{format_crs_name(target)}."
        )
    return result


def is_in_geographic_range(bounds: Bounds) -> bool:
    """Return whether the centre of `bounds` is a valid longitude and latitude."""
    return abs(bounds[0] + bounds[2]) / 2 <= 360 and abs(bounds[1] + bounds[3]) / 2 <= 90


def select_output_crs(wkt: str | None, bounds: Bounds, input_name: object) -> str | None:
    """Return `wkt` if its area distortion at `bounds` is small, else the local UTM zone."""
    if wkt is None or is_local_crs(wkt):
        return wkt
    centre = (bounds[0] + bounds[2]) / 2, (bounds[1] + bounds[3]) / 2
    longitude, latitude = get_transformer(wkt, "EPSG:4326").transform(*centre)
    if parse_crs(wkt).is_projected:
        factors = Proj(wkt).get_factors(longitude, latitude)
        if not _MAX_AREA_DISTORTION < abs(factors.areal_scale - 1) < math.inf:
            return wkt
    west, _, east, _ = transform_bounds(bounds, wkt, "EPSG:4326", input_name)
    if east - west > _MAX_UTM_SPAN_DEGREES:
        raise UserError(
            t"{input_name} spans {east - west:.0f} degrees of longitude, too much for "
            t"one UTM zone. "
            t"Name an equal-area CRS with {Option('crs')}."
        )
    zone = int((longitude + 180) % 360 // 6) + 1
    return to_horizontal_wkt(f"EPSG:{(32600 if latitude >= 0 else 32700) + zone}")


def matches_british_grid_square(file_name: str, bounds: Bounds) -> bool:
    """Return whether a name such as tq2885 or TQ28ne is the British grid square around `bounds`."""
    match = re.search(r"(?<![a-z])([hnost][a-hj-z])((?:\d\d){1,3})(?!\d)", file_name.lower())
    if not match:
        return False
    first, second = ("abcdefghjklmnopqrstuvwxyz".index(letter) for letter in match[1])
    half = len(match[2]) // 2
    size = 10 ** (5 - half)
    east = ((first % 5 - 2) * 5 + second % 5) * 100_000 + int(match[2][:half]) * size
    north = (19 - first // 5 * 5 - second // 5) * 100_000 + int(match[2][half:]) * size
    x, y = (bounds[0] + bounds[2]) / 2, (bounds[1] + bounds[3]) / 2
    return east <= x <= east + size and north <= y <= north + size
