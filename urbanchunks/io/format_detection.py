"""Detects a file's format by its suffix or, where that is not enough, by its content."""

import re
import zipfile

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.output_kinds import OUTPUT_KINDS
from urbanchunks.engine.storage.zarr_inputs import find_zipped_zarr_root
from urbanchunks.errors import UserError
from urbanchunks.io.formats import KINDS_BY_SUFFIX
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.rasterio_warnings import ignore_geotransform_warning
from urbanchunks.io.vector_layers import list_layer_names

_UNSUPPORTED_TABLE_SUFFIXES = {
    ".xls",
    ".xlsb",
    ".ods",
    ".numbers",
    ".sav",
    ".dta",
    ".sas7bdat",
    ".rds",
}
_UNSUPPORTED_TABLE_SUFFIXES |= {".rdata", ".orc", ".avro", ".jsonl", ".ndjson", ".pkl", ".pickle"}
_UNSUPPORTED_TABLE_SUFFIXES |= {".duckdb", ".mdb"}
_VECTOR_SUFFIXES = {".json", ".kml", ".gml", ".dbf", ".sqlite"}
_HEAD_BYTES = 1 << 14

ignore_geotransform_warning()


def detect_file_kind(file: InputFile) -> str | None:
    """Return the format of `file`, or None to skip it.

    A file with an unknown suffix is detected by its content only if `file.is_explicit`.
    """
    kind = _detect_content_kind(file)
    if kind == "gdal" and file.compression_suffix:
        with file.open() as stream:
            # A cube's header is needed before there is a scratch directory, so xarray streams it.
            return "netcdf" if stream.read(4).startswith((b"CDF", b"\x89HDF")) else kind
    return kind


def _detect_content_kind(file: InputFile) -> str | None:
    if file.suffix == ".gpkg" and not list_layer_names(file):
        return "gdal" if file.is_explicit else None
    if KINDS_BY_SUFFIX.get(file.suffix) == "hdf5" and _is_raster(file, requires_crs=True):
        return "gdal"
    if file.suffix == ".zip" and _is_zipped_zarr(file):
        return "zarr"
    if file.path.name.startswith("~$"):  # Excel's lock file for an open workbook
        return None
    if file.suffix in KINDS_BY_SUFFIX or not file.is_explicit:
        return KINDS_BY_SUFFIX.get(file.suffix)
    with file.open() as stream:
        head = stream.read(_HEAD_BYTES)
    if re.search(rb"(?i)\bncols\b", head[:512]):
        return "asc"
    if file.suffix == ".txt":
        # An XYZ line consists only of three or more numbers.
        lines = head.strip().splitlines()[-2:-1] or [b"0 0 0"]
        return (
            "xyz" if re.fullmatch(rb'[\s,;"]*([-+.\deEnNaA]+([\s,;"]+|$)){3,}', lines[0]) else "csv"
        )
    if head.startswith((b"PAR1", b"ARROW1")):
        return "parquet" if head.startswith(b"PAR1") else "feather"
    if file.suffix in _UNSUPPORTED_TABLE_SUFFIXES or (
        file.suffix in _VECTOR_SUFFIXES and not list_layer_names(file)
    ):
        return "other table"
    if file.suffix in _VECTOR_SUFFIXES:
        return "vector"
    return "csv" if head and b"\0" not in head and not _is_raster(file) else "gdal"


def _is_zipped_zarr(file: InputFile) -> bool:
    """Return whether the zip `file` is one zarr array or group, other than our own output."""
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
    output_files = tuple(kind.metadata_file for kind in OUTPUT_KINDS)
    if find_zipped_zarr_root(names) is None or any(name.endswith(output_files) for name in names):
        return False
    if not file.local_path:
        raise UserError(f"{file} is a zipped zarr, which must be a local file. Copy or unzip it.")
    return True


def _is_raster(file: InputFile, *, requires_crs: bool = False) -> bool:
    """Return whether GDAL opens `file` as a raster, with a CRS if `requires_crs` is set."""
    import rasterio
    from rasterio.session import DummySession

    try:
        with (
            rasterio.Env(DummySession(), **file.gdal_options),
            rasterio.open(file.gdal_path) as raster,
        ):
            # The XYZ driver misreads many numeric tables as grids.
            return bool(raster.driver != "XYZ" and (raster.crs or not requires_crs))
    except rasterio.RasterioIOError:
        filesystem.check_service(file.location)
        return False
