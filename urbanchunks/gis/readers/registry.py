"""The registry of raster and point cloud readers, with fingerprints and memory estimates."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pkgutil import resolve_name

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import UserError
from urbanchunks.gis.readers.cubes import estimate_cube_task_bytes, is_cube, is_local_netcdf
from urbanchunks.gis.readers.points import PointCloud
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.sidecars import read_sidecar_bytes
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.io.formats import SURFACE_KINDS
from urbanchunks.io.input_file import InputFile

# Readers by file type. Each is imported lazily, because their libraries are slow to load.
OPENERS_BY_KIND = {
    "asc": "ascii_grid:open_asc",
    "gdal": "gdal:open_gdal",
    "las": "las:open_las",
    "netcdf": "cubes:open_cube",
    "result": "landcover_result:open_cover",
    "xyz": "xyz:open_xyz",
    "zarr": "store:open_zarr",
}
_MAX_INSPECTED_HEADERS = 100  # the largest files, inspected for the memory estimate
# GDAL's name for a part of a file, or for one in an archive or on a server.
_GDAL_VIRTUAL_PATH_PATTERN = re.compile(
    r'\w+:"(.+)":.*|/vsi\w+/\{?(.+?\.(?:zip|tar|gz))\b.*|/vsicurl/(.+)'
)


def open_surface_sources(
    file: InputFile, read_options: SurfaceReadOptions
) -> list[Tile | PointCloud]:
    """Read the header of a raster or a cloud. A large store is several tiles."""
    if file.kind not in OPENERS_BY_KIND:
        raise UserError(f"{file} is read as rows, and cannot share a store with rasters or clouds.")
    opened = resolve_name(f"{__package__}.{OPENERS_BY_KIND[file.kind]}")(file, read_options)
    return opened if isinstance(opened, list) else [opened]


def get_dependency_fingerprints(inputs: Sequence[InputFile]) -> list[object]:
    """Return fingerprints of the sidecars and GDAL source files that `inputs` depend on."""
    fingerprints: list[object] = []
    for file in inputs:
        if (
            file.kind in SURFACE_KINDS and not file.zip_members
        ):  # a zip's fingerprint covers its members
            fingerprints.append(read_sidecar_bytes(file))
            if file.kind == "gdal":
                fingerprints += map(
                    _get_file_fingerprint,
                    _iter_gdal_dependencies(file.gdal_path, file, {file.gdal_path}),
                )
    return fingerprints


def _iter_gdal_dependencies(path: str, file: InputFile, visited: set[str]) -> Iterator[str]:
    """Yield the other files that GDAL reads for a raster, recursively."""
    from urbanchunks.gis.readers.gdal_cells import open_raster_dataset

    names = []
    is_vrt = False
    with suppress(UserError), open_raster_dataset(path, file) as dataset:
        names = dataset.files
        is_vrt = dataset.driver == "VRT"
    for name in names:
        if name not in visited:
            visited.add(name)
            yield name
            if is_vrt:
                yield from _iter_gdal_dependencies(name, file, visited)


def _get_file_fingerprint(gdal_path: str) -> object:
    wrapped = _GDAL_VIRTUAL_PATH_PATTERN.fullmatch(gdal_path.replace("/vsis3/", "s3://"))
    location = (
        next(filter(None, wrapped.groups())) if wrapped else gdal_path.replace("/vsis3/", "s3://")
    )
    try:
        info = filesystem.get_filesystem(location).info(location)
    except OSError:
        return gdal_path
    return gdal_path, info["size"], filesystem.get_file_fingerprint(info)


def estimate_read_task_bytes(inputs: Sequence[InputFile]) -> int:
    """Return the memory that one task takes to decode the rasters' own blocks."""
    rasters = sorted(
        (file for file in inputs if file.kind == "gdal"), key=lambda file: -file.size_bytes
    )
    cubes = [
        estimate_cube_task_bytes(file) for file in inputs if file.kind == "zarr" and is_cube(file)
    ]
    # scipy loads the whole of a classic NetCDF stream.
    cubes += [2 * file.measure_content_bytes() for file in inputs if file.kind == "netcdf"]
    return max([0, *cubes, *map(_estimate_raster_task_bytes, rasters[:_MAX_INSPECTED_HEADERS])])


def _estimate_raster_task_bytes(file: InputFile) -> int:
    from urbanchunks.gis.readers.gdal_cells import get_block_layout, open_raster_dataset

    if is_local_netcdf(file):
        with suppress(UserError):
            if cube_bytes := estimate_cube_task_bytes(file):
                return cube_bytes
    task_bytes = [0]
    # A file that cannot be opened is rejected when its header is read.
    with suppress(UserError):
        with open_raster_dataset(file.gdal_path, file) as dataset:
            if dataset.count:
                return get_block_layout(dataset, file).task_bytes
            paths = dataset.subdatasets
        for path in paths:
            with open_raster_dataset(path, file) as dataset:
                task_bytes.append(get_block_layout(dataset, file).task_bytes)
    return max(task_bytes)


def is_surface(file: InputFile) -> bool:
    """Return whether `file` is a raster or a point cloud, as opposed to a table."""
    if file.kind != "zarr":
        return file.kind in OPENERS_BY_KIND
    store = Store.open_if_store(file.location)
    return store.grid is not None if store else is_cube(file)
