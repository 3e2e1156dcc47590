"""The reader of text files with x, y and z on each line."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from urbanchunks.errors import UserError
from urbanchunks.gis.crs import get_vertical_datum, get_vertical_unit_m
from urbanchunks.gis.readers.nodata import MAX_VALID_MAGNITUDE
from urbanchunks.gis.readers.points import (
    POINTS_PER_BATCH,
    PointBatch,
    PointCloud,
    PointRange,
    SurveyDate,
    resolve_z_unit_m,
)
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.sidecars import read_sidecars
from urbanchunks.gis.readers.text_grid import TextGrid
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.nodata import RASTER_NODATA_VALUES
from urbanchunks.messages import Option, build_message

_COLUMN_NAME_PATTERNS = (
    "x|e|east(ing)?|lon(g|gitude)?",
    "y|n|north(ing)?|lat(itude)?",
    "z|h|height|elev(ation)?",
)

_ASSUMED_POINTS_NOTE = build_message(
    t"A .txt of bare numbers is read as points, from its x, y and z alone. If it is a table, give "
    t"{Option('header', 'none')}, or the row of its names."
)


@dataclass(frozen=True)
class TextPointReader:
    """Reads the points of a text file, as a single point range."""

    file: InputFile
    nodata: float | str | None

    def read_points(self, point_range: PointRange) -> Iterator[PointBatch]:
        """Yield the points that have a height."""
        nodata_values = (
            [*RASTER_NODATA_VALUES, self.nodata]
            if isinstance(self.nodata, float)
            else RASTER_NODATA_VALUES
        )
        for points in _iter_point_batches(self.file):
            yield points.select_points(
                (np.abs(points.z) < MAX_VALID_MAGNITUDE) & ~np.isin(points.z, nodata_values)
            )

    def sample_xy(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the coordinates of every point, since text has no random access."""
        return ((points.x, points.y) for points in _iter_point_batches(self.file))

    def read_survey_date(self) -> SurveyDate:
        """Return an unknown date, since text points have none."""
        return SurveyDate("", "header")


def open_xyz(file: InputFile, read_options: SurfaceReadOptions) -> PointCloud:
    """Read a text file's first points, and its `.prj`."""
    first = next(_iter_point_batches(file), None)
    crs = read_sidecars(file, read_options).crs
    x, y = (first.x, first.y) if first else (np.empty(0), np.empty(0))
    return PointCloud(
        file,
        crs,
        resolve_z_unit_m(read_options.z_unit, get_vertical_unit_m(crs), crs),
        bounds=(x.min(), y.min(), x.max(), y.max()) if len(x) else (0, 0, 0, 0),
        point_ranges=((0, len(x)),) if len(x) else (),
        reader=TextPointReader(file, read_options.nodata),
        has_exact_count=False,
        vertical_datum=get_vertical_datum(crs),
        notes=(_ASSUMED_POINTS_NOTE,) if file.suffix == ".txt" else (),
        grid=TextGrid.from_points(x, y, read_options),
    )


def _find_xyz_columns(
    file: InputFile, header_lines: list[str], line: str, separator: str
) -> list[int]:
    """Return the column indices of x, y and z from `header_lines`, or else the first three."""
    width = len(re.split(separator, line.rstrip(",;")))
    is_ambiguous = False
    for header in reversed(header_lines):
        normalised = re.sub(r"\(.*?\)|\[.*?\]|^[/#\s]+", "", header.lower()).strip()
        titles = [title.strip(' "') for title in re.split(separator, normalised)]
        matches = [
            [i for i, title in enumerate(titles) if re.fullmatch(n, title)]
            for n in _COLUMN_NAME_PATTERNS
        ]
        if all(matches) and len(titles) >= width:
            return [indices[0] for indices in matches]
        is_ambiguous |= all(matches) or (len(titles) == width and header == header_lines[-1])
    if width > 3 and is_ambiguous:
        raise UserError(f"Cannot tell x, y and z from the header of {file}. Name them x, y and z.")
    return [0, 1, 2]


def _is_malformed_point(line: str, reference_line: str, separator: str) -> bool:
    """Return whether `line` has as many fields as `reference_line`, at most one non-numeric."""
    fields = re.split(separator, line.strip())
    numeric_count = sum(
        bool(re.fullmatch(r'[\s"]*[-+]?[\d.,]*\d[\s"]*', field)) for field in fields
    )
    return len(re.split(separator, reference_line)) == len(fields) <= numeric_count + 1


def _iter_point_batches(file: InputFile) -> Iterator[PointBatch]:
    """Yield the first three numbers of each line, or the columns headed x, y and z."""
    import pandas as pd

    with file.open() as stream:
        head = stream.read(1 << 16).decode("utf-8-sig", errors="replace").splitlines()
    numeric = re.compile(r'\s*"?[-+]?[\d.,]*\d([eE][-+]?\d+)?"?[\s,;]+"?[-+.\d]')
    skip = next((index for index, line in enumerate(head) if numeric.match(line)), None)
    if skip is None:
        if len(head) > 1:
            raise UserError(f"{file} has no lines of x, y and z in plain text.")
        return
    line = head[skip].strip()
    spaced = len(line.split()) >= 3 and not re.search(r",\s", line)
    separator = ";" if ";" in line else r"\s+" if spaced else ","
    decimal = "," if separator != "," and "," in "".join(head[skip:]) else "."
    while skip and _is_malformed_point(head[skip - 1], line, separator):
        skip -= 1  # not a header line; rejected below as a malformed point
    order = _find_xyz_columns(file, head[:skip], line, separator)
    with file.open() as stream:
        try:
            for frame in pd.read_csv(
                io.TextIOWrapper(stream, "utf-8-sig", errors="replace"),
                sep=separator,
                decimal=decimal,
                header=None,
                skiprows=skip,
                usecols=order,
                dtype=float,
                chunksize=POINTS_PER_BATCH,
                skipinitialspace=True,
            ):
                points = frame.dropna(how="all")[order]
                if (incomplete := points.index[~np.isfinite(points[order[:2]]).all(axis=1)]).size:
                    raise ValueError(f"point {incomplete[0] + 1} lacks x or y")
                x, y, z = points.to_numpy().T
                zeros = np.zeros(len(x), np.uint8)
                yield PointBatch(x, y, z, zeros > 0, zeros, zeros, zeros, 0)
        except ValueError as error:
            raise UserError(f"Cannot read {file} as lines of x, y and z: {error}") from error
