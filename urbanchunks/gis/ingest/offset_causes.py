"""Diagnosis of why two overlapping tiles have different heights."""

import numpy as np

from urbanchunks.gis.ingest.offsets import MAX_CORRECTED_OFFSET_M, Offset
from urbanchunks.gis.ingest.overlaps import TileOverlap
from urbanchunks.gis.units import METRES_PER_Z_UNIT

_MATCH_TOLERANCE_M = 0.15
_MIN_MATCH_FRACTION = 0.05
_OFFSET_PENALTY_FACTOR = 0.9  # a free offset can mimic the other causes, so it must fit better
_MAX_COMPARED_CELLS = 50_000


def describe_offset_cause(overlap: TileOverlap, windows: list[np.ndarray], offset: Offset) -> str:
    """Return the cause that explains most cells of the (tile, row, column) `windows`."""
    if datums := overlap.conflicting_datums:
        return f"They have different vertical datums: {datums[0]} and {datums[1]}."
    heights = np.hstack([window[:, np.isfinite(window[0])] for window in windows])
    first, second = heights = heights[:, :: heights.shape[1] // _MAX_COMPARED_CELLS + 1]
    factors = [
        f for unit_m in METRES_PER_Z_UNIT.values() if unit_m != 1 for f in (unit_m, 1 / unit_m)
    ]
    # A small factor would match any height to a ground at 0.
    nonzero_second = np.where(np.abs(second) < _MATCH_TOLERANCE_M, np.nan, second)
    datum_cause = "They probably have different vertical datums, such as the ellipsoid and a geoid."
    if abs(offset.height_m) < MAX_CORRECTED_OFFSET_M:
        datum_cause = (
            "The offset varies within one survey, so no single shift corrects it. Files of "
            "different surveys need their dates in their names."
        )
    match_fractions = {
        "They agree in the open, so the surface and the ground are probably swapped.": (
            _compute_match_fraction(first - second)
        ),
        **{
            f"The open ground of {tile.file.path.name} is at 0, so it probably holds heights above "
            "the ground already.": _compute_match_fraction(tile_heights)
            for tile, tile_heights in zip(overlap.tiles, heights, strict=True)
        },
        "Their heights are probably in different units.": max(
            _compute_match_fraction(first * factor - nonzero_second) for factor in factors
        ),
        datum_cause: max(
            _OFFSET_PENALTY_FACTOR * _compute_match_fraction(first - second - offset.height_m),
            _MIN_MATCH_FRACTION * offset.is_constant,
        ),
        "They may have different vertical datums or units, or be of different places.": (
            _MIN_MATCH_FRACTION
        ),
    }
    return max(match_fractions, key=match_fractions.__getitem__)


def _compute_match_fraction(differences_m: np.ndarray) -> float:
    return float(np.mean(np.abs(differences_m) < _MATCH_TOLERANCE_M))
