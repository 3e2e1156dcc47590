"""Writers of Arrow table streams to vector and tabular file formats."""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from urbanchunks.engine.limits import INDEX_BYTES_PER_FEATURE
from urbanchunks.engine.storage import filesystem
from urbanchunks.errors import UserError
from urbanchunks.gis.crs import get_transformer, is_local_crs
from urbanchunks.gis.readers.vectors import log_gdal_warnings
from urbanchunks.io import arrow_writer
from urbanchunks.io.class_names import reserve_unique_name
from urbanchunks.io.geoparquet import add_geoparquet_metadata
from urbanchunks.messages import Option


@dataclass(frozen=True)
class VectorFormat:
    """The driver, limits and memory cost of one output format."""

    driver: str | None = None  # the GDAL driver, if GDAL writes the format
    has_geometry: bool = True
    max_columns: float = float("inf")
    max_rows: float = float("inf")
    bytes_per_vertex: int = 90  # writer memory per vertex of the current polygon
    buffered_bytes_per_cell: int = 0  # for writers that buffer the whole table
    index_bytes_per_row: int = 0  # for a spatial index that is built in memory
    layer_options: dict[str, str] = field(default_factory=dict)  # of the layer


_MAX_LAYER_NAME_LENGTH = 31  # Excel's limit for a sheet
_DEGREE_DECIMALS = 9  # a tenth of a millimetre
_GEOJSON = VectorFormat(bytes_per_vertex=500)
VECTOR_FORMATS = {
    ".gpkg": VectorFormat("GPKG", max_columns=1998, index_bytes_per_row=INDEX_BYTES_PER_FEATURE),
    ".geojson": _GEOJSON,
    ".json": _GEOJSON,
    # An index reorders the rows.
    ".fgb": VectorFormat("FlatGeobuf", layer_options={"SPATIAL_INDEX": "NO"}),
    ".shp": VectorFormat("ESRI Shapefile", max_columns=255, layer_options={"ENCODING": "UTF-8"}),
    ".parquet": VectorFormat(),
    ".csv": VectorFormat(has_geometry=False),
    ".xlsx": VectorFormat(
        "XLSX", has_geometry=False, max_columns=2000, max_rows=2**20 - 1, buffered_bytes_per_cell=64
    ),
}


@dataclass(frozen=True)
class GeometryMetadata:
    """The geometry type and CRS of a table's last column, which contains WKB."""

    geometry_type: str  # GDAL's name for their type
    crs: str | None

    @classmethod
    def from_wkb_headers(cls, wkb_headers: set[bytes], crs: str | None) -> GeometryMetadata:
        """Infer the type from the geometries' first five bytes. Mixed types give "Unknown"."""
        type_names = {b"\1\3\0\0\0": "Polygon", b"\1\6\0\0\0": "MultiPolygon"}
        names = [type_names.get(header, "Unknown") for header in wkb_headers]
        return cls(names[0] if len(names) == 1 else "Unknown", crs)


def check_vector_destination(
    location: str,
    content_description: str,
    *,
    needs_geometry: bool,
    input_locations: Collection[str] = (),
) -> None:
    """Raise `UserError` if `location` has an unsupported suffix or is a multi-layer file."""
    suffix = filesystem.get_suffix(location)
    valid_suffixes = [
        candidate
        for candidate, vector_format in VECTOR_FORMATS.items()
        if vector_format.has_geometry or not needs_geometry
    ]
    if suffix not in valid_suffixes:
        hint = (
            t" Tables need {Option('zones')}, and clouds {Option('points')}."
            if needs_geometry
            else ""
        )
        raise UserError(
            t"The file for {content_description} must end in one of "
            t"{', '.join(valid_suffixes)}.{hint}"
        )
    if (
        suffix in (".gpkg", ".xlsx")
        and location not in input_locations
        and filesystem.exists(location)
    ):
        with suppress(DataSourceError):
            layers = set(pyogrio.list_layers(filesystem.to_pyogrio_path(location))[:, 0]) - {
                "layer_styles"
            }
            if len(layers) > 1:
                raise UserError(
                    t"{location} holds several layers ({', '.join(sorted(layers))}), so it is "
                    t"never replaced, even with {Option('force', True)}. "
                    t"Choose another {Option('output')}."
                )


def estimate_writer_bytes(path: Path, row_count: int, column_count: int) -> int:
    """Return the bytes that the writer buffers, or raise if the table exceeds a format limit."""
    vector_format = VECTOR_FORMATS[path.suffix.lower()]
    for count, limit, dimension in (
        (row_count, vector_format.max_rows, "rows"),
        (column_count, vector_format.max_columns, "columns"),
    ):
        if count > limit:
            raise UserError(
                f"The table has {count:,} {dimension}, and a {path.suffix} file holds {limit:,}. "
                "Write a .csv or .parquet file."
            )
    row_bytes = vector_format.buffered_bytes_per_cell * column_count
    return row_count * (row_bytes + vector_format.index_bytes_per_row)


def write_csv(path: Path, tables: Iterator[pa.Table]) -> None:
    """Write tables as one CSV file, which is safe to open in a spreadsheet."""
    arrow_writer.write_csv(path, map(_flatten_nested_columns, tables))


def write_vector_file(
    path: Path, tables: Iterator[pa.Table], geometry_metadata: GeometryMetadata
) -> None:
    """Write `tables`, whose last column is WKB, in the format of the suffix of `path`."""
    suffix = path.suffix.lower()
    vector_format = VECTOR_FORMATS[suffix]
    if not vector_format.has_geometry:
        tables = (table.remove_column(table.num_columns - 1) for table in tables)
    if suffix == ".csv":
        write_csv(path, tables)
    elif vector_format is _GEOJSON:
        _write_geojson(path, tables, geometry_metadata.crs)
    elif suffix == ".parquet":
        crs = geometry_metadata.crs
        arrow_writer.write_parquet(path, (add_geoparquet_metadata(table, crs) for table in tables))
    else:
        with log_gdal_warnings(path.name), _use_pyogrio_safe_path(path) as safe_path:
            _write_layer(
                safe_path, map(_flatten_nested_columns, tables), vector_format, geometry_metadata
            )


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _flatten_nested_columns(table: pa.Table) -> pa.Table:
    """Return the table with its lists and JSON as plain text."""
    for index, column in enumerate(table.schema):
        if pa.types.is_nested(column.type):
            texts = [None if cell is None else _to_json(cell) for cell in table[index].to_pylist()]
            table = table.set_column(index, column.name, pa.array(texts, pa.string()))
        elif isinstance(column.type, pa.BaseExtensionType):
            table = table.set_column(
                index, column.name, table[index].cast(column.type.storage_type)
            )
    return table


def _write_geojson(path: Path, tables: Iterator[pa.Table], crs: str | None) -> None:
    """Write RFC 7946 GeoJSON, in degrees. GDAL's writer takes a minute on a small town."""
    is_georeferenced = crs and not is_local_crs(crs)
    project = (
        get_transformer(crs, "EPSG:4326").transform if is_georeferenced else lambda x, y: (x, y)
    )

    def project_and_round(xy: np.ndarray) -> np.ndarray:
        return np.column_stack(project(*xy.T)).round(_DEGREE_DECIMALS)

    with path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        separator = "\n"
        for table in tables:
            geometries = shapely.from_wkb(table["geometry"].to_numpy(), on_invalid="fix")
            shapes = shapely.to_geojson(
                shapely.orient_polygons(shapely.transform(geometries, project_and_round))
            )
            for row, shape in zip(table.drop_columns("geometry").to_pylist(), shapes, strict=True):
                properties = {name: _replace_non_finite(value) for name, value in row.items()}
                text = _to_json(properties)
                file.write(
                    f'{separator}{{"type":"Feature","properties":{text},"geometry":{shape}}}'
                )
                separator = ",\n"
        file.write("\n]}\n")


def _replace_non_finite(value: object) -> object:
    """Return None for a number that JSON cannot hold."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def _use_pyogrio_safe_path(path: Path) -> Iterator[Path]:
    """Yield a path that pyogrio does not truncate, and move the written files to `path`."""
    if filesystem.to_pyogrio_path(str(path)) == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, _make_layer_name(path) + path.suffix)
        for written in Path(directory).iterdir():
            shutil.move(written, path.with_suffix(written.suffix))


def _make_layer_name(path: Path) -> str:
    """Return the stem of `path` as a valid GeoPackage table name or worksheet name."""
    return re.sub(r"^(?=gpkg|sqlite_)|\W", "_", path.stem)[:_MAX_LAYER_NAME_LENGTH]


def _write_layer(
    path: Path,
    tables: Iterator[pa.Table],
    vector_format: VectorFormat,
    geometry_metadata: GeometryMetadata,
) -> None:
    first = next(tables)
    options = dict(vector_format.layer_options)
    schema = first.schema
    sizes = list[int]()
    failures = list[BaseException]()
    if vector_format.driver == "GPKG":  # a zone's own `fid` may repeat, or be text
        used_names = {name.casefold() for name in schema.names}
        options |= {
            "FID": reserve_unique_name("fid", used_names, "_"),
            "GEOMETRY_NAME": reserve_unique_name("geom", used_names, "_"),
        }

    def iter_batches() -> Iterator[pa.RecordBatch]:
        try:
            for table in chain([first], tables):
                sizes.append(len(table))
                yield from table.to_batches()
        except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001
            failures.append(error)  # GDAL would propagate only the message

    try:
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(schema, iter_batches()),
            str(path),
            layer=_make_layer_name(path) if vector_format.driver in ("GPKG", "XLSX") else None,
            driver=vector_format.driver,
            geometry_name=schema.names[-1] if vector_format.has_geometry else None,
            geometry_type=geometry_metadata.geometry_type if vector_format.has_geometry else None,
            crs=geometry_metadata.crs if vector_format.has_geometry else None,
            layer_options=options,
        )
        if failures:
            raise failures[0]
        if vector_format.has_geometry and not _is_layer_complete(path, sum(sizes)):
            raise DataLayerError("it does not read back as written")
    except (DataSourceError, DataLayerError) as error:
        raise UserError(f"Cannot write {path.name}: {error}. Is the disk full?") from error


def _is_layer_complete(path: Path, expected_row_count: int) -> bool:
    """Check the end of a written layer, because GDAL does not report a failure on close."""
    shapefile = path.suffix.lower() == ".shp"
    path = path.with_suffix(".shp") if shapefile else path
    layer_info = pyogrio.read_info(path)
    if layer_info["driver"] == "GPKG":  # each row was committed, and the index comes last
        return bool(
            layer_info["features"] == expected_row_count
            and layer_info["capabilities"]["fast_spatial_filter"]
        )
    last = pyogrio.raw.read(path, skip_features=expected_row_count - 1)[2]
    return len(last) == 1 and last[0] is not None
