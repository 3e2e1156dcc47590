"""The geometry column of a Parquet file, by the GeoParquet metadata or the logical type."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from urbanchunks.engine.storage.keys import GeometryColumn

_DEFAULT_CRS = "OGC:CRS84"


def read_geometry_column(parquet: pq.ParquetFile) -> tuple[GeometryColumn | None, str]:
    """Return the primary geometry column, if any, and its encoding: "WKB" or a geometry type."""
    if geo_text := (parquet.metadata.metadata or {}).get(b"geo"):
        geo = json.loads(geo_text)
        # A tool that selects columns may copy the metadata of one that it dropped.
        if (name := geo.get("primary_column")) in parquet.schema_arrow.names:
            column = geo["columns"][name]
            return _build_column(name, column.get("crs", _DEFAULT_CRS)), column["encoding"]
    for column in parquet.schema:
        if column.physical_type == "BYTE_ARRAY":
            logical_type = json.loads(column.logical_type.to_json())
            if logical_type["Type"] in ("Geometry", "Geography"):
                crs = logical_type.get("crs") or _DEFAULT_CRS
                if crs.startswith("projjson:"):
                    crs = parquet.metadata.metadata[crs.removeprefix("projjson:").encode()].decode()
                return _build_column(column.name, crs.replace("srid:", "EPSG:")), "WKB"
    return None, "WKB"


def _build_column(name: str, crs: object) -> GeometryColumn:
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        return GeometryColumn(name, CRS.from_user_input(crs).to_json(), "Unknown")
    except CRSError:  # null or `srid:0`, which mean that the CRS is unknown
        return GeometryColumn(name, None, "Unknown")


def convert_to_wkb(geometries: pa.Array, encoding: str) -> pa.Array:
    """Return a geometry column as plain WKB. Any other `encoding` is GeoArrow's nested lists."""
    geometries = getattr(geometries, "storage", geometries)
    if encoding == "WKB":
        return geometries.cast(pa.binary())
    import shapely

    values, offsets = geometries, list[np.ndarray]()
    while not pa.types.is_struct(values.type):
        offsets.insert(0, np.cumsum([0, *pc.list_value_length(values).fill_null(0).to_numpy()]))
        values = values.flatten()
    axes = [values.field(axis) for axis in "xyz" if axis in values.type.names]
    geometry_type = shapely.GeometryType[encoding.upper()]
    shapes = shapely.from_ragged_array(geometry_type, np.column_stack(axes), offsets or None)
    return pa.array(shapely.to_wkb(shapes), pa.binary(), mask=np.asarray(geometries.is_null()))


def add_geoparquet_metadata(table: pa.Table, crs: str | None) -> pa.Table:
    """Return `table`, whose last column is WKB, with the metadata that makes it GeoParquet."""
    from pyproj import CRS

    name = table.column_names[-1]
    projjson = CRS(crs).to_json_dict() if crs else None
    column: dict[str, object] = {"encoding": "WKB", "geometry_types": [], "crs": projjson}
    geo = {"version": "1.1.0", "primary_column": name, "columns": {name: column}}
    return table.replace_schema_metadata({"geo": json.dumps(geo)})
