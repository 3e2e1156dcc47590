"""Decodes a table's geometry column."""

import io

import numpy as np
import pyarrow as pa
import shapely

_POLYGON_DIMENSION = 2


def decode_wkb(wkb: pa.ChunkedArray) -> np.ndarray:
    """Return each row's geometry, or None if it is missing. Curves become line segments."""
    return linearise_and_decode(wkb)[1]


def linearise_and_decode(wkb: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Return `wkb` with line segments in place of any curves, and its geometries."""
    try:
        return wkb, shapely.from_wkb(wkb.to_numpy(), on_invalid="fix")
    except NotImplementedError:  # shapely has no curve types
        linear = _linearise_curves(wkb)
        return pa.chunked_array([linear], pa.binary()), shapely.from_wkb(linear, on_invalid="fix")


def decode_polygons(wkb: pa.ChunkedArray) -> np.ndarray:
    """Return each row's geometry if it has an area, and otherwise None."""
    geometries = decode_wkb(wkb)
    is_polygon = shapely.get_dimensions(geometries) == _POLYGON_DIMENSION
    return np.where(is_polygon & ~shapely.is_empty(geometries), geometries, np.array(None))


def _linearise_curves(wkb: pa.ChunkedArray) -> np.ndarray:
    """Convert through an in-memory layer, since only pyogrio's non-Arrow reader linearises."""
    import pyogrio

    file, table = io.BytesIO(), pa.table({"shape": wkb})
    # The CRS has no effect, but pyogrio warns if there is none.
    options = {"driver": "GPKG", "layer": "curves", "crs": "EPSG:3857", "geometry_type": "Unknown"}
    pyogrio.write_arrow(table, file, geometry_name="shape", **options)
    return np.asarray(pyogrio.raw.read(file.getvalue())[2])
