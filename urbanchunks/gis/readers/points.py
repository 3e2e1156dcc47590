"""Point clouds as streams of points, whatever file they come from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from urbanchunks.engine.storage.grid import Bounds, Window
from urbanchunks.gis.crs import has_depth_axis
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.gis.units import METRES_PER_Z_UNIT
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Message

POINTS_PER_BATCH = 500_000
PointRange = tuple[int, int]  # start index and exclusive stop index


class PointBatch(NamedTuple):
    """A batch of points in the file's units, excluding noise and withheld points."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    is_ground: np.ndarray
    return_counts: np.ndarray  # of each point's pulse; 0 where unknown
    intensity: np.ndarray
    colour: np.ndarray  # red, green and blue in 16 bits each, red highest; 0 where unknown
    dropped_count: int

    def select_points(self, mask: np.ndarray) -> PointBatch:
        """Return the points that a mask keeps, and count the others as dropped."""
        dropped = len(mask) - int(np.count_nonzero(mask))
        columns = (column[mask] for column in self[:-1])
        return PointBatch._make([*columns, self.dropped_count + dropped]) if dropped else self


def resolve_z_unit_m(
    requested_unit: str | None, declared_unit_m: float | None, crs: str | None
) -> float | None:
    """Return the metres of height in one unit of z, which is negative in a depth CRS."""
    unit_m = METRES_PER_Z_UNIT.get(requested_unit or "", declared_unit_m)
    return -unit_m if unit_m and has_depth_axis(crs) else unit_m


class SurveyDate(NamedTuple):
    """The date of a cloud. That of a header is when the file was written, so it may be too late."""

    date: str  # YYYY or YYYYMMDD, or "" if unknown
    source: Literal["name", "gps_time", "header"]


class PointReader(Protocol):
    """Reads a file's points lazily, with no I/O on construction."""

    def read_points(self, point_range: PointRange) -> Iterator[PointBatch]:
        """Yield the points in `point_range`."""

    def sample_xy(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the coordinates of some points from across the file."""

    def read_survey_date(self) -> SurveyDate:
        """Return the date that the file records for its survey."""


class PointGrid(Protocol):
    """A regular grid that a file's points may lie on, in which case the file is a raster."""

    def decode(self, cloud: PointCloud) -> list[Window] | None:
        """Write the points into scratch chunks, or return None if any is off the grid."""

    def build_tile(self, cloud: PointCloud, windows: list[Window]) -> Tile:
        """Return the decoded points as a tile."""


@dataclass(frozen=True)
class PointCloud:
    """A point file's header and the reader of its points."""

    file: InputFile
    crs: str | None
    z_unit_m: float | None  # negative if z is a depth
    bounds: Bounds  # from the header; may be wrong, so used only for initial estimates
    point_ranges: tuple[PointRange, ...]  # ranges that can be read in parallel
    reader: PointReader
    # If False, the count and the bounds are those of the first points only
    has_exact_count: bool = True
    vertical_datum: str | None = None
    notes: tuple[str | Message, ...] = ()  # assumptions made when opening the file
    grid: PointGrid | None = None  # the lattice that its first points are on, if any

    @property
    def point_count(self) -> int:
        """The number of points."""
        return self.point_ranges[-1][1] if self.point_ranges else 0
