"""LAS and LAZ files with the CRS and height unit needed to project them onto a map."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import laspy
import numpy as np

from urbanchunks.engine.storage.grid import Grid
from urbanchunks.errors import UserError
from urbanchunks.gis.crs import (
    format_crs_name,
    format_datum_shift_warning,
    get_horizontal_unit_m,
    get_transformer,
    is_in_geographic_range,
    is_local_crs,
    normalise_declared_crs,
    parse_crs,
)
from urbanchunks.gis.readers.las import NOISE_CLASSES, LasPointReader, open_las
from urbanchunks.gis.readers.points import PointCloud, PointRange
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.io.input_file import InputFile
from urbanchunks.notes import log_note


@dataclass(frozen=True)
class GeoreferencedCloud:
    """A cloud, its horizontal CRS and its height unit in metres."""

    cloud: PointCloud
    crs: str | None
    z_unit_m: float

    def iter_records(
        self, point_range: PointRange, decompression_selection: laspy.DecompressionSelection
    ) -> Iterator[laspy.ScaleAwarePointRecord]:
        """Yield laspy records for `point_range`, decompressing `decompression_selection`."""
        assert isinstance(self.cloud.reader, LasPointReader)
        return self.cloud.reader.iter_records(point_range, decompression_selection)

    def project_xy(
        self, records: laspy.ScaleAwarePointRecord, grid: Grid
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's coordinates in the CRS of `grid`."""
        x, y = np.asarray(records.x), np.asarray(records.y)
        if self.crs and grid.crs and self.crs != grid.crs:
            x, y = get_transformer(self.crs, grid.crs).transform(x, y)
        return x, y

    def get_elevations_m(self, records: laspy.ScaleAwarePointRecord) -> np.ndarray:
        """Return each point's elevation in metres."""
        return np.asarray(records.z) * self.z_unit_m


def is_noise(records: laspy.ScaleAwarePointRecord) -> np.ndarray:
    """Return the mask of points that are classified as noise or flagged as withheld."""
    return np.asarray(
        np.isin(records.classification, NOISE_CLASSES) | (np.asarray(records.withheld) > 0)
    )


def georeference_clouds(
    input_files: list[InputFile], grid: Grid, z_unit: str | None = None
) -> list[GeoreferencedCloud]:
    """Read the headers of clouds, and resolve their CRSs and height units for `grid`."""
    clouds = []
    files_without_crs = []
    for file in input_files:
        if file.kind != "las":
            raise UserError(f"{file} is not a LAS or LAZ file.")
        cloud = open_las(file, SurfaceReadOptions(z_unit=z_unit))
        crs = normalise_declared_crs(cloud.crs)
        is_geographic = crs and parse_crs(crs).is_geographic
        if crs and is_local_crs(crs) and crs != grid.crs:
            crs = None
        elif is_geographic and not is_in_geographic_range(cloud.bounds):
            crs = None  # `ingest` required the real CRS
        if crs is None and grid.crs:
            files_without_crs.append(file)
        elif crs and grid.crs and crs != grid.crs:
            datum_warning = format_datum_shift_warning(
                grid.crs, crs, grid.bounds, min(grid.cell_m), "the cloud"
            )
            cloud = replace(cloud, notes=(*cloud.notes, datum_warning)) if datum_warning else cloud
        for message in cloud.notes:
            log_note(message)
        clouds.append(
            GeoreferencedCloud(cloud, crs, cloud.z_unit_m or get_horizontal_unit_m(crs or grid.crs))
        )
    if files_without_crs:
        log_note(
            f"{len(files_without_crs):,} cloud(s), such as {files_without_crs[0]}, have no known "
            f"CRS, so they are taken to be in {format_crs_name(grid.crs)}."
        )
    return clouds
