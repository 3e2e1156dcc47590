"""Parsing of `.prj`, `.aux.xml` and GeoTIFF keys for files that are not read through GDAL.

GDAL parses these only as part of a raster, so they are attached to a one-cell raster in memory.
"""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np

from urbanchunks.errors import UserError
from urbanchunks.gis.crs import parse_crs
from urbanchunks.gis.readers.nodata import BandEncoding
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

_SINGLE_CELL_ASCII_GRID = b"ncols 1\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 1\n0\n"
_ARCINFO_Z_UNIT_PATTERN = re.compile(r"^\s*zunits\s+(feet|meters)", re.IGNORECASE | re.MULTILINE)
# GeoTIFF's key directory, doubles and text: TIFF tags, and LAS record ids.
GEOKEY_RECORD_IDS = 34735, 34736, 34737
# ModelPixelScale and ModelTiepoint, without which rasterio warns that there is no geotransform.
_GEOTRANSFORM_TAGS = {33550: (1.0, 1.0, 0.0), 33922: (0.0, 0.0, 0.0, 1.0, 1.0, 0.0)}


@dataclass(frozen=True)
class SidecarMetadata:
    """The metadata from an input's sidecar files."""

    crs: str | None = None
    unit: str | None = None
    nodata_tag: float | None = None
    scale_and_offset: tuple[float, float] = (1.0, 0.0)
    attributes: dict[str, str] = field(default_factory=dict)

    def build_encoding(
        self, read_options: SurfaceReadOptions, nodata_tag: float | None = None
    ) -> BandEncoding:
        """Return the encoding of a text grid whose header has this nodata tag."""
        attributes = self.attributes | (
            {} if self.nodata_tag is None else {"_FillValue": str(self.nodata_tag)}
        )
        return BandEncoding.from_metadata(
            read_options,
            nodata_tag=nodata_tag,
            attributes=attributes,
            scale_and_offset=self.scale_and_offset,
            crs=self.crs,
        )


def read_sidecar_bytes(file: InputFile) -> tuple[bytes | None, bytes | None]:
    """Return the contents of the `.prj` and `.aux.xml` sidecars of `file`."""
    return file.read_sidecar(".prj"), file.read_sidecar(f"{file.path.suffix}.aux.xml")


def read_sidecars(file: InputFile, read_options: SurfaceReadOptions) -> SidecarMetadata:
    """Read the `.prj` and `.aux.xml` of `file`. An invalid `.prj` needs `read_options.crs`."""
    prj, aux = read_sidecar_bytes(file)
    text = (prj or b"").decode("utf-8-sig", errors="replace").strip()
    metadata = _parse_sidecars(text, aux or b"") if text or aux else SidecarMetadata()
    if text and not metadata.crs and not read_options.crs:
        raise UserError(t"Cannot read the .prj beside {file}. Name its CRS with {Option('crs')}.")
    return metadata


@lru_cache(maxsize=16)  # a survey's tiles have identical sidecars
def _parse_sidecars(prj: str, aux: bytes) -> SidecarMetadata:
    try:
        crs = parse_crs(prj).to_wkt()  # GDAL would miss WKT2, and codes such as EPSG:27700
    except UserError:
        crs = None
    parts = {"a.asc": _SINGLE_CELL_ASCII_GRID, "a.prj": prj.encode(), "a.asc.aux.xml": aux}
    with _open_in_memory_raster(parts) as dataset:
        z_unit = _ARCINFO_Z_UNIT_PATTERN.search(prj)
        return SidecarMetadata(
            crs=crs or get_dataset_wkt(dataset),
            unit=dataset.units[0] or (z_unit[1] if z_unit else None),
            nodata_tag=dataset.nodata,
            scale_and_offset=(dataset.scales[0], dataset.offsets[0]),
            attributes=dataset.tags(1),
        )


@lru_cache(maxsize=16)
def parse_geotiff_crs(key_directory: bytes, doubles: bytes, text: bytes) -> str | None:
    """Return the CRS in the three GeoTIFF records of a LAS file."""
    from PIL import Image, TiffImagePlugin, TiffTags

    header, *keys = (
        np.frombuffer(key_directory, "<u2", len(key_directory) // 8 * 4).reshape(-1, 4).tolist()
    )
    keys = sorted(key for key in keys if key[0])  # some writers pad the list with zeros
    records = (
        (TiffTags.SHORT, (*header[:3], len(keys), *np.ravel(keys).tolist())),
        (TiffTags.DOUBLE, tuple(np.frombuffer(doubles, "<f8", len(doubles) // 8))),
        (TiffTags.ASCII, text.replace(b"\0", b"|")),
    )
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tiff = io.BytesIO()
    for tag, (tag_type, values) in zip(GEOKEY_RECORD_IDS, records, strict=True):
        if values:
            tags.tagtype[tag] = tag_type
            tags[tag] = values
    for tag, values in _GEOTRANSFORM_TAGS.items():
        tags.tagtype[tag] = TiffTags.DOUBLE
        tags[tag] = values
    Image.new("L", (1, 1)).save(tiff, "TIFF", tiffinfo=tags)
    with _open_in_memory_raster({"a.tif": tiff.getvalue()}) as dataset:
        return get_dataset_wkt(dataset)


def get_dataset_wkt(dataset: DatasetReader) -> str | None:
    """Return an open raster's CRS as WKT."""
    return dataset.crs.to_wkt(version="WKT2_2019") if dataset.crs else None


@contextmanager
def _open_in_memory_raster(contents_by_name: dict[str, bytes]) -> Iterator[DatasetReader]:
    """Write `contents_by_name` to an in-memory directory, and open the first file."""
    import rasterio
    from rasterio.session import DummySession

    directory = uuid4().hex
    with ExitStack() as stack:
        stack.enter_context(rasterio.Env(DummySession(), GTIFF_REPORT_COMPD_CS="YES"))
        memory_files = [
            stack.enter_context(rasterio.MemoryFile(data, dirname=directory, filename=name))
            for name, data in contents_by_name.items()
            if data
        ]
        yield stack.enter_context(rasterio.open(memory_files[0].name))
