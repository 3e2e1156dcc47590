"""The CRS and geotransform of a cube: CF, GeoZarr and GDAL conventions, read by rioxarray."""

import math
import re
from collections.abc import Hashable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from affine import Affine

from urbanchunks.engine.data.array_types import is_longitude
from urbanchunks.engine.storage.cf_decoding import parse_attribute
from urbanchunks.errors import UserError
from urbanchunks.gis.crs import get_horizontal_unit_m, normalise_declared_crs, parse_crs
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.sidecars import read_sidecars
from urbanchunks.gis.units import parse_z_unit_m
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option

if TYPE_CHECKING:
    import xarray

_SPACING_TOLERANCE_CELLS = 0.1  # allows for rounding, as in float32 coordinates
_MULTIPLIER_PATTERN = re.compile(r"\d+\.?\d*(e[-+]?\d+)?")  # as in CF's "100 km"
_UNIT_TOLERANCE = 1e-5  # "feet" may mean either foot, so the CRS decides


@cache
def _get_geozarr_declarations() -> object:
    """Return the `zarr_conventions` attribute, without which rioxarray ignores GeoZarr's keys."""
    import xarray
    from rioxarray.enum import Convention

    template = xarray.DataArray([[0]], dims=("y", "x"))
    template = template.rio.write_crs(4326, convention=Convention.ZARR)
    template = template.rio.write_transform(Affine.identity(), convention=Convention.ZARR)
    return template.attrs["zarr_conventions"]


def attach_georeferencing(dataset: xarray.Dataset, name: Hashable) -> xarray.DataArray:
    """Return a variable with its group's georeferencing, in forms that rioxarray reads."""
    import rioxarray  # noqa: F401

    mappings = [key for key, candidate in dataset.data_vars.items() if not candidate.ndim]
    variable = dataset.set_coords(mappings)[name].copy(deep=False)
    inherited = {
        key: value
        for key, value in dataset.attrs.items()
        # The `proj:` keys are alternatives, so a variable's own hides all of its group's.
        if key in ("crs", "grid_mapping")
        or key.startswith("spatial:")
        or (key.startswith("proj:") and not any(k.startswith("proj:") for k in variable.attrs))
    }
    attributes = inherited | variable.attrs | {"zarr_conventions": _get_geozarr_declarations()}
    if isinstance(gdal_crs := attributes.get("_CRS"), Mapping):
        attributes["crs"] = gdal_crs.get("wkt") or gdal_crs.get("projjson") or gdal_crs.get("url")
    variable.attrs = dict(_iter_implied_attributes(attributes, variable.shape)) | attributes
    return variable


def _iter_implied_attributes(
    attributes: Mapping[Hashable, object], shape: tuple[int, ...]
) -> Iterator[tuple[Hashable, object]]:
    """Yield the GeoZarr keys that rioxarray reads, from a bounding box or from STAC's keys."""
    bounds = parse_attribute(attributes.get("spatial:bbox", attributes.get("proj:bbox")))
    if len(bounds) == 4 and len(shape) > 1:
        west, south, east, north = bounds
        is_node = attributes.get("spatial:registration") == "node"  # the box joins cell centres
        rows, columns = (max(size - is_node, 1) for size in shape[-2:])
        cell_x, cell_y = (east - west) / columns, (north - south) / rows
        yield "spatial:transform", [cell_x, 0, west, 0, -cell_y, north]
    if transform := parse_attribute(attributes.get("proj:transform")):
        yield "spatial:transform", list(transform[:6])
    if epsg := parse_attribute(attributes.get("proj:epsg")):
        yield "proj:code", f"EPSG:{epsg[0]:.0f}"


def read_stored_transform(variable: xarray.DataArray) -> Affine | None:
    """Return the geotransform in the attributes of `variable`, whose last dimensions are y, x."""
    y_name, x_name = variable.dims[-2:]
    bare = variable.drop_vars([y_name, x_name], errors="ignore")
    transform: Affine = bare.rio.set_spatial_dims(x_name, y_name).rio.transform()
    return None if transform.is_identity else transform


def read_grid(
    file: InputFile, variable: xarray.DataArray, read_options: SurfaceReadOptions
) -> tuple[Affine, str | None]:
    """Return the geotransform and CRS of `variable`, whose last dimensions are y and x."""
    crs = _read_crs(file, variable, read_options)
    y_name, x_name = variable.dims[-2:]
    stored = read_stored_transform(variable)
    if stored and (stored.b or stored.d):
        return stored, crs
    # Coordinates come first, since slicing a cube leaves its stored geotransform outdated.
    default = stored or Affine(1, 0, 0, 0, -1, variable.shape[-2])
    west, step_x = _get_origin_and_step(file, variable, x_name, (default.c, default.a))
    north, step_y = _get_origin_and_step(file, variable, y_name, (default.f, default.e))
    transform = Affine(step_x, 0, west, 0, step_y, north)
    if x_name not in variable.coords:
        return transform, crs
    transform, crs = apply_axis_units(transform, crs, x_name, variable[x_name].attrs)
    if not (crs or read_options.crs) and str(variable[x_name].attrs.get("units")).startswith("deg"):
        raise UserError(
            t"{file} has {x_name} in degrees, but no CRS. Name it with {Option('crs')}."
        )
    return transform, crs


def _read_crs(
    file: InputFile, variable: xarray.DataArray, read_options: SurfaceReadOptions
) -> str | None:
    """Return the variable's CRS, or else that of a sidecar. An invalid one needs the user's."""
    from pyproj.exceptions import ProjError
    from rasterio.errors import CRSError

    try:
        crs = variable.rio.crs.to_wkt(version="WKT2_2019") if variable.rio.crs else None
    except (CRSError, ProjError) as error:
        if not read_options.crs:
            raise UserError(
                t"Cannot read the CRS of {file}. Name it with {Option('crs')}."
            ) from error
        crs = None
    return crs if normalise_declared_crs(crs) else read_sidecars(file, read_options).crs


def _get_origin_and_step(
    file: InputFile, variable: xarray.DataArray, dimension: Hashable, default: tuple[float, float]
) -> tuple[float, float]:
    """Return where an axis's first cell starts, and the step to the next."""
    coordinates = variable[dimension].values
    if dimension not in variable.coords or coordinates.dtype.kind not in "iuf":
        return default
    coordinates, count = coordinates.astype(float), len(coordinates)
    step = (coordinates[-1] - coordinates[0]) / (count - 1) if count > 1 else default[1]
    deviation = np.abs(coordinates - coordinates[0] - step * np.arange(count)).max()
    if not deviation < _SPACING_TOLERANCE_CELLS * abs(step):
        raise UserError(f"{file} has uneven steps along {dimension}. Put it on a regular grid.")
    return coordinates[0] - step / 2, step


def apply_axis_units(
    transform: Affine, crs: str | None, x_name: Hashable, x_attributes: Mapping[Hashable, object]
) -> tuple[Affine, str | None]:
    """Convert `transform` from the x axis's CF units to the CRS's. Degrees imply WGS 84."""
    if is_longitude(x_name, x_attributes):
        return transform, crs or "EPSG:4326"
    unit = str(x_attributes.get("units", "")).strip().lower()
    multiplier = _MULTIPLIER_PATTERN.match(unit)
    unit_m = parse_z_unit_m(unit[multiplier.end() :] if multiplier else unit)
    if unit_m and multiplier:
        unit_m *= float(multiplier[0])
    if crs and unit.startswith("rad"):  # a geostationary satellite's scan angle
        unit_m = parse_crs(crs).to_cf().get("perspective_point_height")
    if not unit_m or (crs and parse_crs(crs).is_geographic):
        return transform, crs
    factor = unit_m / get_horizontal_unit_m(crs)
    is_same_unit = math.isclose(factor, 1, rel_tol=_UNIT_TOLERANCE)
    return transform if is_same_unit else Affine.scale(factor) @ transform, crs
