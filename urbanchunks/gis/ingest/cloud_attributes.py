"""Heights, return counts and colour depth, which can differ between the files of one survey."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from urbanchunks.gis.kernels.gridding import clear_return_counts
from urbanchunks.gis.readers.points import PointBatch
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

PointCountsByFile = Mapping[str, Counter[str]]  # the keys are those of `count_points`

# A smaller fraction of the points is not representative: an edge tile may be all open ground.
MIN_POINT_FRACTION = 0.01
_COLOUR_HIGH_BYTES = 0xFF00_FF00_FF00  # of a packed colour
_HEIGHT_FIELDS = ("highest", "next_highest", "lowest", "next_lowest", "ground")


class CloudCorrection(NamedTuple):
    """The changes to one file's records that make them comparable with the other files'."""

    lacks_return_counts: bool = False
    has_8_bit_colours: bool = False
    shift_m: float = 0.0

    def apply(self, records: np.ndarray) -> np.ndarray:
        """Return the corrected `records`."""
        records = records.copy() if any(self) else records
        if self.lacks_return_counts:
            clear_return_counts(records)
        if self.has_8_bit_colours:
            records["colour"] <<= 8
        for field in _HEIGHT_FIELDS if self.shift_m else ():
            records[field] += self.shift_m
        return records


def count_points(points: PointBatch) -> dict[str, int]:
    """Return the number of `points` of each kind."""
    colours = points.colour[points.colour != 0].astype(np.int64)
    bright_count = int(np.count_nonzero(colours & _COLOUR_HIGH_BYTES))
    return {
        "kept": len(points.x),
        "dropped": points.dropped_count,
        "ground": int(np.count_nonzero(points.is_ground)),
        "multiple_returns": int(np.count_nonzero(points.return_counts > 1)),
        "bright": bright_count,  # a channel exceeds 255
        "dark": len(colours) - bright_count,
    }


def infer_corrections(
    counts_by_file: PointCountsByFile, shifts_m: Mapping[str, float], rgb_depth: str | None
) -> dict[str, CloudCorrection]:
    """Return each file's correction, and log those that change anything."""
    uncounted_files = _find_files_without_return_counts(counts_by_file)
    byte_colour_files = _find_8_bit_colour_files(counts_by_file, rgb_depth)
    return {
        name: CloudCorrection(
            name in uncounted_files, name in byte_colour_files, shifts_m.get(name, 0)
        )
        for name in counts_by_file
    }


def _find_files_without_return_counts(counts_by_file: PointCountsByFile) -> set[str]:
    """Return the files in which no pulse has several returns, if other files have such pulses."""
    names = {name for name, c in counts_by_file.items() if c["kept"] and not c["multiple_returns"]}
    if not (names and any(counts["multiple_returns"] for counts in counts_by_file.values())):
        return set()
    log_note(
        f"{len(names):,} file(s), such as {min(names)}, have no pulse with several returns, so "
        "their cells have no `multiple_returns`, and `cover` classifies them by shape alone."
    )
    return names


def _find_8_bit_colour_files(counts_by_file: PointCountsByFile, rgb_depth: str | None) -> set[str]:
    """Return the files with no colour above 255, unless the 16-bit files have such dark areas."""
    names = {name for name, c in counts_by_file.items() if c["dark"] and not c["bright"]}
    if rgb_depth:
        return names if rgb_depth == "8-bit" else set()
    others = sum((counts for counts in counts_by_file.values() if counts["bright"]), Counter[str]())
    is_dark = others["dark"] > MIN_POINT_FRACTION * others["bright"]
    if names:
        reading = "dark 16-bit colours" if is_dark else "8-bit colours, which are multiplied by 256"
        log_note(
            t"{len(names):,} file(s), such as {min(names)}, have {reading}. If not, use "
            t"{Option('rgb_depth', '8-bit' if is_dark else '16-bit')}."
        )
    return set() if is_dark else names
