"""Copies of LAS and LAZ files in which each point has its label, as the dimension `cluster`.

The copy of an unclassified cloud also gets the ASPRS classes of the labels.
"""

import copy
from pathlib import Path

import laspy
import lazrs
import numpy as np
from laspy.header import Version
from laspy.vlrs.known import WktCoordinateSystemVlr

from urbanchunks.errors import UserError
from urbanchunks.gis.crs import format_crs_name, normalise_declared_crs, parse_crs
from urbanchunks.gis.export.point_labels import PointLabeller
from urbanchunks.gis.readers.georeferenced_clouds import (
    GeoreferencedCloud,
    is_noise,
)
from urbanchunks.gis.readers.las import (
    FIRST_LAS_14_FORMAT,
    open_las_reader,
    read_geotiff_keys,
    read_header_crs,
)
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

LABEL_DIMENSION = "cluster"
CLOUD_SUFFIXES = (".laz", ".las")
# In units of the coordinate scale, when converting between two files' offsets.
_MAX_QUANTISATION_ERROR = 1e-3
_SCAN_ANGLE_UNIT_DEGREES = 0.006  # the unit in LAS 1.4's own point formats
_LAYOUT_VLR_USER_IDS = ("copc", "laszip encoded")  # they describe the input's own layout
_MIN_WRITABLE_VERSION, _FIRST_WKT_VERSION = Version(1, 1), Version(1, 4)
_VERTICAL_GEOTIFF_KEY_IDS = (4096, 4098, 4099)  # the CRS, the datum and the unit
_UNCLASSIFIED_CLASS = 1  # class 0 is "never classified"
_NON_COVER_CLASSES = (0, 1, 7, 12, 18)  # unclassified, noise and overlap


def get_output_file_name(georeferenced_cloud: GeoreferencedCloud) -> str:
    """Return the file name of a cloud's labelled copy. A COPC input becomes a `.laz` file."""
    name = georeferenced_cloud.cloud.file.path.name
    for suffix in (".copc.laz", ".copc"):
        if name.lower().endswith(suffix):
            return name[: -len(suffix)] + ".laz"
    return name


def write_labelled_cloud(
    path: Path, clouds: list[GeoreferencedCloud], labeller: PointLabeller
) -> np.ndarray:
    """Write the points of `clouds` to `path`, and return the point count of each label."""
    headers = list(map(_read_header, clouds))
    header = _merge_headers(clouds, headers, labeller.grid.crs)
    _add_missing_crs(header, clouds[0], labeller.grid.crs)
    labels = labeller.labels
    attributes = {"description": "urbanchunks label", "no_data": [labels.fill_value]}
    header.add_extra_dim(laspy.ExtraBytesParams(LABEL_DIMENSION, labels.dtype, **attributes))
    _copy_extra_bytes_descriptors(headers, header)
    _log_header_changes(headers, header)
    counts = np.zeros(int(labeller.labels.fill_value) + 1, np.int64)
    is_compressed = path.suffix.lower() != ".las"
    try:
        with (
            path.open("wb") as stream,
            laspy.LasWriter(
                stream, header, is_compressed, closefd=False, encoding_errors="replace"
            ) as writer,
        ):
            for cloud in clouds:
                counts += _write_labelled_points(cloud, writer, labeller)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)
    except (laspy.LaspyException, lazrs.LazrsError, OverflowError) as error:
        raise UserError(f"Cannot write {path.name}: {error}") from error
    return counts


def _read_header(georeferenced_cloud: GeoreferencedCloud) -> laspy.LasHeader:
    with open_las_reader(georeferenced_cloud.cloud.file) as (reader, _):
        header = reader.header
    if header.global_encoding.waveform_data_packets_internal:
        raise UserError(
            f"{georeferenced_cloud.cloud.file} holds waveforms, which a copy would lose."
        )
    return header


def _merge_headers(
    clouds: list[GeoreferencedCloud], headers: list[laspy.LasHeader], crs: str | None
) -> laspy.LasHeader:
    """Return a header that represents all points losslessly, or raise `UserError`."""
    base_header = max(
        headers, key=lambda h: (h.point_format.id >= FIRST_LAS_14_FORMAT, h.version, len(h.vlrs))
    )
    header = copy.deepcopy(base_header)
    if header.version < _MIN_WRITABLE_VERSION:
        log_note("LAS 1.0 is written as LAS 1.1, which has the same point records.")
        header.version = _MIN_WRITABLE_VERSION
    scales = np.min([h.scales for h in headers], axis=0)
    steps = np.array([[h.scales, h.offsets - base_header.offsets] for h in headers]) / scales
    gps_time_headers = [h for h in headers if "gps_time" in h.point_format.dimension_names]
    extras = {d.name: d for h in headers for d in h.point_format.extra_dimensions}
    input_dimensions = (
        d for h in headers for d in h.point_format.extra_dimensions if d.name != LABEL_DIMENSION
    )
    differences = {
        "CRSs or units": len({(cloud.crs or crs, cloud.z_unit_m) for cloud in clouds}) > 1,
        "precisions": np.abs(steps - steps.round()).max() > _MAX_QUANTISATION_ERROR,
        "kinds of GPS time": len({h.global_encoding.gps_time_type for h in gps_time_headers}) > 1,
        "dimensions of one name": any(str(d) != str(extras[d.name]) for d in input_dimensions),
    }
    for difference in filter(differences.get, differences):
        raise UserError(
            t"The clouds have different {difference}, so one file cannot hold them all. "
            t"Name a directory with {Option('output')}, to get a copy of each."
        )
    header.scales = scales
    point_format = _select_point_format(headers)
    for name, dimension in extras.items():
        if name != LABEL_DIMENSION:
            point_format.dimensions.append(dimension)
    header.point_format = point_format
    if gps_time_headers:
        header.global_encoding.gps_time_type = gps_time_headers[0].global_encoding.gps_time_type
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if record.user_id not in _LAYOUT_VLR_USER_IDS]
    return header


def _add_missing_crs(
    header: laspy.LasHeader, cloud: GeoreferencedCloud, map_crs: str | None
) -> None:
    """Write the CRS that the points were taken to be in, if `header` does not declare it."""
    horizontal_crs = cloud.crs or map_crs
    if not horizontal_crs or normalise_declared_crs(read_header_crs(header)) == horizontal_crs:
        return
    crs = parse_crs((cloud.crs and cloud.cloud.crs) or horizontal_crs)  # a `.prj` may be compound
    log_note(f"The copy declares the CRS {format_crs_name(horizontal_crs)}.")
    if header.version < _FIRST_WKT_VERSION and crs.to_epsg() and not crs.is_compound:
        keys = read_geotiff_keys(header)
        header.add_crs(crs)
        directory = header.vlrs.get("GeoKeyDirectoryVlr")[0]
        directory.geo_keys += [keys[key] for key in _VERTICAL_GEOTIFF_KEY_IDS if key in keys]
        directory.geo_keys_header.number_of_keys = len(directory.geo_keys)
        return
    for records in (header.vlrs, header.evlrs or []):
        records[:] = [r for r in records if not isinstance(r, WktCoordinateSystemVlr)]
    header.vlrs.append(WktCoordinateSystemVlr(crs.to_wkt("WKT1_GDAL")))  # LAS 1.4 specifies WKT 1
    header.global_encoding.wkt = header.version >= _FIRST_WKT_VERSION


def _select_point_format(headers: list[laspy.LasHeader]) -> laspy.PointFormat:
    """Return the first standard point format with every dimension in `headers`."""
    required_names = {name for h in headers for name in h.point_format.standard_dimension_names}
    if "scan_angle" in required_names:
        required_names.discard("scan_angle_rank")  # its older form
    formats = map(laspy.PointFormat, sorted(laspy.supported_point_formats()))
    return next(
        candidate for candidate in formats if required_names <= set(candidate.dimension_names)
    )


def _copy_extra_bytes_descriptors(
    headers: list[laspy.LasHeader], merged_header: laspy.LasHeader
) -> None:
    """Copy the inputs' extra-bytes descriptors, because laspy drops their nodata values."""
    records = (record for header in headers for record in header.vlrs.get("ExtraBytesVlr"))
    descriptors = {entry.format_name(): entry for r in records for entry in r.extra_bytes_structs}
    descriptors.pop(LABEL_DIMENSION, None)
    entries = merged_header.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    entries[:] = [descriptors.get(entry.format_name(), entry) for entry in entries]
    for entry in entries:
        # laspy writes wrong ranges. For the untyped data type 0, `options` is a byte count.
        if entry.data_type:
            entry.options &= ~(entry.MIN_BIT_MASK | entry.MAX_BIT_MASK)


def _log_header_changes(headers: list[laspy.LasHeader], merged_header: laspy.LasHeader) -> None:
    if any(LABEL_DIMENSION in h.point_format.dimension_names for h in headers):
        log_note(f"The points' own dimension {LABEL_DIMENSION!r} is replaced.")
    if any(h.global_encoding.waveform_data_packets_external for h in headers):
        log_note("The points' waveforms stay in the input's .wdp file. Copy it beside the output.")
    if len({frozenset({*h.point_format.dimension_names, LABEL_DIMENSION}) for h in headers}) > 1:
        log_note(
            f"The clouds have different dimensions, so all are written in point format "
            f"{merged_header.point_format.id}, with 0 for what a cloud lacks."
        )


def _convert_point_format(
    records: laspy.ScaleAwarePointRecord, point_format: laspy.PointFormat
) -> laspy.ScaleAwarePointRecord:
    """Return a copy of `records` in `point_format`, which must have all their dimensions."""
    copied = laspy.ScaleAwarePointRecord.zeros(
        len(records), point_format=point_format, scales=records.scales, offsets=records.offsets
    )
    source_format = records.point_format
    if source_format.id == point_format.id:
        raw_names = [name for name in records.array.dtype.names if name != LABEL_DIMENSION]
    else:
        raw_names = [
            name for name in source_format.extra_dimension_names if name != LABEL_DIMENSION
        ]
        for name in source_format.standard_dimension_names:
            if name in point_format.dimension_names:
                copied[name] = np.asarray(records[name])
            else:
                copied["scan_angle"] = np.rint(records[name] / _SCAN_ANGLE_UNIT_DEGREES)
    for name in raw_names:
        copied.array[name] = records.array[name]
    return copied


def _select_las_codes(cloud: GeoreferencedCloud, labeller: PointLabeller) -> dict[int, int]:
    """Return the ASPRS class to write for each label, or {} if the cloud has its own classes."""
    codes = labeller.label_lookup.las_codes if labeller.label_lookup else {}
    selection = laspy.DecompressionSelection.base() | laspy.DecompressionSelection.CLASSIFICATION
    if not codes or not all(
        np.isin(records.classification, _NON_COVER_CLASSES).all()
        for point_range in cloud.cloud.point_ranges
        for records in cloud.iter_records(point_range, selection)
    ):
        return {}
    log_note("Clouds without classes get the ASPRS classes of the labels in `classification`.")
    return codes


def _write_las_classes(
    records: laspy.ScaleAwarePointRecord, labels: np.ndarray, codes_by_label: dict[int, int]
) -> None:
    classes = np.array(records.classification)
    for label, code in codes_by_label.items():
        classes[(labels == label) & (classes <= _UNCLASSIFIED_CLASS)] = code
    records.classification = classes


def _write_labelled_points(
    georeferenced_cloud: GeoreferencedCloud, writer: laspy.LasWriter, labeller: PointLabeller
) -> np.ndarray:
    fill_value = int(labeller.labels.fill_value)
    las_codes = _select_las_codes(georeferenced_cloud, labeller)
    outlier_count = 0
    counts = np.zeros(fill_value + 1, np.int64)
    for point_range in georeferenced_cloud.cloud.point_ranges:
        for records in georeferenced_cloud.iter_records(
            point_range, laspy.DecompressionSelection.all()
        ):
            x, y = georeferenced_cloud.project_xy(records, labeller.grid)
            labels, batch_outlier_count = labeller(
                np.where(is_noise(records), np.nan, x),
                y,
                georeferenced_cloud.get_elevations_m(records),
            )
            copied = _convert_point_format(records, writer.header.point_format)
            copied.array[LABEL_DIMENSION] = labels
            _write_las_classes(copied, labels, las_codes)
            writer.write_points(copied)
            counts = counts + np.bincount(labels, minlength=fill_value + 1)
            outlier_count = outlier_count + batch_outlier_count
    if 2 * outlier_count > counts[:-1].sum():
        raise UserError(
            t"Most points of {georeferenced_cloud.cloud.file} lie far above or below the surface "
            t"that was mapped. If its heights are in another unit, give that with "
            t"{Option('z_unit')}."
        )
    return counts
