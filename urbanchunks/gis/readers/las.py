"""The reader of LAS, LAZ and COPC files."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import IO

import laspy
import lazrs
import numpy as np
from laspy.vlrs.known import GeoKeyEntryStruct

from urbanchunks.errors import UserError
from urbanchunks.gis.crs import (
    get_vertical_datum,
    get_vertical_unit_m,
    is_local_crs,
    normalise_declared_crs,
)
from urbanchunks.gis.readers.points import (
    POINTS_PER_BATCH,
    PointBatch,
    PointCloud,
    PointRange,
    SurveyDate,
    resolve_z_unit_m,
)
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.sidecars import GEOKEY_RECORD_IDS, parse_geotiff_crs, read_sidecars
from urbanchunks.gis.units import METRES_PER_Z_UNIT
from urbanchunks.io.input_file import InputFile

_POINTS_PER_RANGE = 2_000_000
_MAX_POINTS_PER_BYTE = 10_000  # far above the LAZ compression ratio of real data
_GROUND_CLASS = 2
_KEY_POINT_CLASS = 8
NOISE_CLASSES = (7, 18)
# From this format on, class 8 is reserved and a LAZ chunk stores its point count.
FIRST_LAS_14_FORMAT = 6  # some class codes and units change from this point format on
_SAMPLED_RANGE_COUNT, _POINTS_PER_SAMPLED_RANGE = 5, 50_000  # a range is about one LAZ chunk
# Adjusted standard GPS time counts from a billion seconds after the GPS epoch.
_ADJUSTED_GPS_EPOCH = datetime(1980, 1, 6, tzinfo=UTC) + timedelta(seconds=1e9)
_SECONDS_PER_WEEK, _MAX_ADJUSTED_GPS_TIME_S = 604_800, 1e9
_WKT_RECORD_ID = 2112
_VERTICAL_CRS_KEY = 4096
_VERTICAL_UNIT_KEY = 4099
_UNIT_CODES = {9001: "m", 9002: "ft", 9003: "us-ft", 1025: "mm", 1033: "cm", 9036: "km"}


@contextmanager
def open_las_reader(
    file: InputFile, decompression_selection: laspy.DecompressionSelection | None = None
) -> Iterator[tuple[laspy.LasReader, IO[bytes]]]:
    """Yield a laspy reader that decompresses `decompression_selection`, and its stream."""
    try:
        with file.open() as stream:
            selection = decompression_selection or laspy.DecompressionSelection.base()
            yield laspy.LasReader(stream, decompression_selection=selection), stream
    except UserError:
        raise
    except (laspy.LaspyException, lazrs.LazrsError, ValueError) as error:
        raise UserError(f"{file} is damaged or cut short, or is not LAS or LAZ: {error}") from error


@dataclass(frozen=True)
class LasPointReader:
    """The points of a LAS or LAZ file."""

    file: InputFile
    point_count: int
    read_options: SurfaceReadOptions

    def read_points(self, point_range: PointRange) -> Iterator[PointBatch]:
        """Yield the points in `point_range`."""
        layer = laspy.DecompressionSelection
        selection = layer.base() | layer.Z | layer.CLASSIFICATION | layer.FLAGS | layer.INTENSITY
        selection |= layer.RGB if self.read_options.reads_colour else layer.base()
        return map(self._to_point_batch, self.iter_records(point_range, selection))

    def iter_records(
        self, point_range: PointRange, decompression_selection: laspy.DecompressionSelection
    ) -> Iterator[laspy.ScaleAwarePointRecord]:
        """Yield laspy records for `point_range`, decompressing `decompression_selection`."""
        with open_las_reader(self.file, decompression_selection) as (reader, _):
            reader.header.point_count = self.point_count
            yield from _iter_record_batches(reader, point_range)

    def sample_xy(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the coordinates of evenly spaced point ranges, including the first and last."""
        starts = np.arange(0, self.point_count, _POINTS_PER_SAMPLED_RANGE)
        positions = np.linspace(0, len(starts) - 1, min(len(starts), _SAMPLED_RANGE_COUNT))
        for start in starts[positions.round().astype(int)].tolist():
            point_range = start, min(start + _POINTS_PER_SAMPLED_RANGE, self.point_count)
            for records in self.iter_records(point_range, laspy.DecompressionSelection.base()):
                yield np.asarray(records.x), np.asarray(records.y)

    def read_survey_date(self) -> SurveyDate:
        """Return the day of the first point's GPS time, or else the header's creation year."""
        selection = laspy.DecompressionSelection.base() | laspy.DecompressionSelection.GPS_TIME
        records = next(self.iter_records((0, 1), selection))
        time_s = records.gps_time[0] if "gps_time" in records.point_format.dimension_names else 0
        # The header's flag for the kind of GPS time is often wrong, but week times are small.
        if _SECONDS_PER_WEEK < abs(time_s) < _MAX_ADJUSTED_GPS_TIME_S:
            return SurveyDate(
                f"{_ADJUSTED_GPS_EPOCH + timedelta(seconds=time_s):%Y%m%d}", "gps_time"
            )
        with open_las_reader(self.file) as (reader, _):
            creation_date = reader.header.creation_date
        return SurveyDate(str(creation_date.year) if creation_date else "", "header")

    def _to_point_batch(self, records: laspy.ScaleAwarePointRecord) -> PointBatch:
        classes = np.asarray(records.classification)
        z = np.asarray(records.z)
        keep = (
            (classes != NOISE_CLASSES[0])
            & (classes != NOISE_CLASSES[1])
            & (np.asarray(records.withheld) == 0)
        )
        if isinstance(self.read_options.nodata, float):
            keep &= z != self.read_options.nodata
        ground = classes == _GROUND_CLASS
        if records.point_format.id < FIRST_LAS_14_FORMAT:
            ground |= classes == _KEY_POINT_CLASS
        colour = np.zeros(len(z), np.int64)
        if self.read_options.reads_colour and "red" in records.point_format.dimension_names:
            for name in ("red", "green", "blue"):
                colour = colour << 16 | np.asarray(records[name])
        fields = records.x, records.y, z, ground, records.number_of_returns, records.intensity
        return PointBatch._make([*map(np.asarray, fields), colour, 0]).select_points(keep)


def _iter_record_batches(
    reader: laspy.LasReader, point_range: PointRange
) -> Iterator[laspy.ScaleAwarePointRecord]:
    if point_range[0]:
        reader.seek(point_range[0])
    for start in range(*point_range, POINTS_PER_BATCH):
        yield reader.read_points(min(POINTS_PER_BATCH, point_range[1] - start))


def _read_chunk_table(
    header: laspy.LasHeader, stream: IO[bytes]
) -> tuple[lazrs.LazVlr, list[tuple[int, int]]]:
    """Return the LASzip VLR and each chunk's point and byte counts. Seek to the first chunk."""
    laszip = lazrs.LazVlr(header.vlrs[header.vlrs.index("LasZipVlr")].record_data)
    stream.seek(header.offset_to_point_data)
    return laszip, lazrs.read_chunk_table(stream, laszip)


def open_las(file: InputFile, read_options: SurfaceReadOptions) -> PointCloud:
    """Read a cloud's header, and derive its point count from the file's contents."""
    with open_las_reader(file) as (reader, stream):
        header = reader.header
        count_points = (
            _count_compressed_points if header.are_points_compressed else _count_uncompressed_points
        )
        count = count_points(file, header, stream)
    if count < header.point_count:
        raise UserError(
            f"{file} is cut short: it has {count:,} of the {header.point_count:,} points in its "
            "header."
        )
    if count > _MAX_POINTS_PER_BYTE * file.measure_content_bytes():
        raise UserError(f"{file} claims {count:,} points, more than it can hold.")
    # A packed file is compressed as one stream, so it has no random access.
    starts = [0] if file.is_packed else list(range(0, count, _POINTS_PER_RANGE))
    crs, z_unit_m = _read_crs_and_z_unit(file, header, read_options)
    count_mismatch_note = (
        f"{file} counts {header.point_count:,} points, but holds {count:,}. All are read."
    )
    return PointCloud(
        file,
        crs,
        resolve_z_unit_m(read_options.z_unit, z_unit_m, crs),
        bounds=(header.mins[0], header.mins[1], header.maxs[0], header.maxs[1]),
        point_ranges=tuple(pairwise([*starts, count])) if count else (),
        reader=LasPointReader(file, count, read_options),
        vertical_datum=get_vertical_datum(crs),
        notes=(count_mismatch_note,) if count > header.point_count else (),
    )


def _count_uncompressed_points(file: InputFile, header: laspy.LasHeader, stream: IO[bytes]) -> int:
    """Return the number of records in an uncompressed file."""
    start = header.offset_to_point_data
    size = header.point_format.size
    trailer_offsets = (header.start_of_first_evlr, header.start_of_waveform_data_packet_record)
    end = min(
        [file.measure_content_bytes(), *(offset for offset in trailer_offsets if offset >= start)]
    )
    count, remainder_bytes = divmod(max(end - start, 0), size)
    if count <= header.point_count or not header.point_count:
        return int(count)
    stream.seek(start + (count - 1) * size)
    padding = remainder_bytes or not any(stream.read(size))
    return int(header.point_count if padding else count)


def _count_compressed_points(file: InputFile, header: laspy.LasHeader, stream: IO[bytes]) -> int:
    """Return the number of points in a LAZ file."""
    try:
        laszip, table = _read_chunk_table(header, stream)
    except lazrs.LazrsError:
        if header.point_count or file.measure_content_bytes() <= header.offset_to_point_data + 8:
            return header.point_count  # verified when the points are read
        raise
    if laszip.uses_variable_size_chunks():
        return sum(points for points, _ in table)
    # An empty chunk is shorter than the one point that each of the others starts with.
    sizes = [size for _, size in table if size >= header.point_format.size]
    before_last = (len(sizes) - 1) * laszip.chunk_size()
    if not sizes or before_last < header.point_count:
        return min(header.point_count, len(sizes) * laszip.chunk_size())
    if header.point_format.id < FIRST_LAS_14_FORMAT:
        raise UserError(
            f"{file} counts {header.point_count:,} points, but holds more, and this version of "
            "LAZ does not say how many. Write it again from its source."
        )
    stream.seek(stream.tell() + sum(sizes[:-1]) + header.point_format.size)
    return before_last + int.from_bytes(stream.read(4), "little")


def read_header_crs(header: laspy.LasHeader) -> str | None:
    """Return the CRS in the WKT record or the GeoTIFF keys. The WKT bit selects between them."""
    records = {
        record.record_id: record.record_data_bytes()
        for record in (*header.vlrs, *(header.evlrs or ()))
        if record.user_id == "LASF_Projection"
    }
    wkt = records.get(_WKT_RECORD_ID, b"").decode(errors="replace").strip("\0")
    wkt_crs = None
    with suppress(UserError):  # unreadable, so it is reported as having none
        wkt_crs = normalise_declared_crs(wkt)
    if not read_geotiff_keys(header) or (wkt_crs and header.global_encoding.wkt):
        return wkt if wkt_crs else None
    crs = parse_geotiff_crs(*(records.get(record_id, b"") for record_id in GEOKEY_RECORD_IDS))
    # Where the two agree, the WKT is preferred, since the keys often omit the vertical CRS.
    has_other_crs = _is_georeferenced(crs) and normalise_declared_crs(crs) != wkt_crs
    return crs if has_other_crs or not wkt_crs else wkt


def read_geotiff_keys(header: laspy.LasHeader) -> dict[int, GeoKeyEntryStruct]:
    """Return the header's GeoTIFF keys, by id."""
    records = header.vlrs.get("GeoKeyDirectoryVlr")
    return {key.id: key for record in records for key in record.geo_keys}


def _is_georeferenced(crs: str | None) -> bool:
    return bool(normalise_declared_crs(crs)) and not is_local_crs(str(crs))


def _read_crs_and_z_unit(
    file: InputFile, header: laspy.LasHeader, read_options: SurfaceReadOptions
) -> tuple[str | None, float | None]:
    """Return the CRS, from the header or else a `.prj`, and the height unit."""
    crs = read_header_crs(header)
    if not _is_georeferenced(crs):
        crs = read_sidecars(file, read_options).crs or crs
    keys = {key_id: key.value_offset for key_id, key in read_geotiff_keys(header).items()}
    key_unit_m = METRES_PER_Z_UNIT.get(_UNIT_CODES.get(keys.get(_VERTICAL_UNIT_KEY, 0), ""))
    crs_unit_m = get_vertical_unit_m(crs)
    unit_m = (
        (crs_unit_m or key_unit_m) if header.global_encoding.wkt else (key_unit_m or crs_unit_m)
    )
    if unit_m is None and keys.get(_VERTICAL_CRS_KEY):
        with suppress(UserError):  # old files put a datum's code here
            unit_m = get_vertical_unit_m(f"EPSG:{keys[_VERTICAL_CRS_KEY]}")
    return crs, unit_m
