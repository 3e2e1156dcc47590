"""The zarr metadata and coordinates that let xarray, rioxarray and GDAL open our arrays."""

import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.encoding import get_codec_config
from urbanchunks.engine.storage.grid import Grid

ZarrVariable = tuple[ChunkedArray, tuple[str, ...]]  # an array, and the names of its dimensions


def write_zarr_metadata(
    location: str,
    variables: Mapping[str, ZarrVariable],
    coordinates: Mapping[str, Sequence[object]],
    grid: Grid | None,
    attributes: Mapping[str, object],
) -> None:
    """Write the metadata of `variables` and `coordinates` in zarr format 2, for any GDAL version.

    The JSON is written directly, because importing zarr takes a tenth of a small job's run time.
    The chunks of `variables` are written separately.
    """
    documents: dict[str, object] = {".zgroup": {"zarr_format": 2}, ".zattrs": dict(attributes)}

    def add_array(
        name: str, dims: Sequence[str], array_attributes: Mapping[str, object], **layout: object
    ) -> None:
        defaults = {
            "order": "C",
            "fill_value": None,
            "compressor": None,
            "filters": None,
            "dimension_separator": ".",
            "zarr_format": 2,
        }
        documents[f"{name}/.zarray"] = defaults | layout
        documents[f"{name}/.zattrs"] = {"_ARRAY_DIMENSIONS": list(dims), **array_attributes}

    def add_coordinate(
        name: str, values: np.ndarray, array_attributes: Mapping[str, object]
    ) -> None:
        shape = values.shape
        add_array(
            name,
            [name] * values.ndim,
            array_attributes,
            shape=shape,
            chunks=shape,
            dtype=values.dtype.str,
        )
        filesystem.write_bytes(f"{location}/{name}/0", values.tobytes())

    for name, values in coordinates.items():
        add_coordinate(name, np.array(values), {})
    georeferencing: dict[str, object] = {}
    if grid:
        x = grid.west + (np.arange(grid.columns) + 0.5) * grid.cell_x
        y = grid.north - (np.arange(grid.rows) + 0.5) * grid.cell_y
        crs, units = _describe_crs(grid.crs) if grid.crs else ({}, "metre")
        for name, centres in (("x", x), ("y", y)):
            cf_attributes = {"axis": name.upper(), "standard_name": f"projection_{name}_coordinate"}
            add_coordinate(name, centres, cf_attributes | {"units": units})
        transform = (grid.west, grid.cell_x, 0, grid.north, 0, -grid.cell_y)
        add_coordinate(
            "spatial_ref", np.array(0), crs | {"GeoTransform": " ".join(map(str, transform))}
        )
        georeferencing = {"grid_mapping": "spatial_ref", "coordinates": "spatial_ref"}
        georeferencing |= {"_CRS": {"wkt": grid.crs}} if grid.crs else {}
    for name, (array, dims) in variables.items():
        fill = "NaN" if math.isnan(array.fill_value) else int(array.fill_value)
        add_array(
            name,
            dims,
            (georeferencing if "x" in dims else {})
            | (array.packing._asdict() if array.packing else {}),
            shape=array.shape,
            chunks=array.chunks,
            dtype=np.dtype(array.dtype).str,
            order=array.order,
            fill_value=None if array.is_complete else fill,
            compressor=array.compression and get_codec_config(array.compression),
        )
    consolidated = {"metadata": documents, "zarr_consolidated_format": 1}
    for key, value in (documents | {".zmetadata": consolidated}).items():
        filesystem.write_json(f"{location}/{key}", value)


def _describe_crs(wkt: str) -> tuple[dict[str, object], str]:
    """Return the attributes of CF's grid mapping, and the `units` of the x and y coordinates."""
    import pyproj

    crs = pyproj.CRS(wkt)
    with warnings.catch_warnings(action="ignore"):  # of parameters that only the WKT can express
        attributes = crs.to_cf() | {"crs_wkt": wkt, "spatial_ref": wkt}
    unit_m = crs.axis_info[0].unit_conversion_factor
    return attributes, "metre" if unit_m == 1 else f"{unit_m} metre"
