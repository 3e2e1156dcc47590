"""The attributes of a vector layer (GeoPackage, Shapefile, GeoJSON and more), through pyogrio."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.keys import GeometryColumn
from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.vector_layers import detect_layer_encoding
from urbanchunks.messages import Option
from urbanchunks.tables.readers.arrow import PREVIEW_ROW_COUNT, TypedTable, infer_columns
from urbanchunks.tables.table import TableReadOptions, select_sheet

GEOMETRY_COLUMN = "wkb_geometry"  # pyogrio's default name, used here for every layer
_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 8192
_GDAL_BYTES = 60 << 20


@dataclass(frozen=True, kw_only=True)
class VectorTable(TypedTable):
    """One layer of a vector file."""

    layer_name: str
    max_batch_rows: int

    def iter_batches(self, fields: list[str], batch_row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield every field."""
        return _iter_batches(
            self.file,
            self.layer_name,
            min(batch_row_count, self.max_batch_rows),
            self.read_options.encoding,
        )


def open_vector_table(file: InputFile, read_options: TableReadOptions) -> VectorTable:
    """Read the fields of the layer that was asked for, or of the only one."""
    import pyogrio

    file.check_gdal_sidecars()
    with _translate_errors(file):
        layers = {
            str(name): str(name)
            for name, _ in pyogrio.list_layers(filesystem.to_pyogrio_path(file.gdal_path))
        }
        layers.pop("layer_styles", None)  # which QGIS adds
        title = select_sheet(file, layers, read_options.sheet, "layer")
        info = pyogrio.read_info(
            filesystem.to_pyogrio_path(file.gdal_path), layer=title, encoding=read_options.encoding
        )
    if read_options.encoding and info["driver"] != "ESRI Shapefile":
        raise UserError(t"{Option('encoding')} applies to CSV files and Shapefiles, not to {file}.")
    encoding = read_options.encoding or detect_layer_encoding(file.gdal_path, info)
    read_options = replace(read_options, encoding=encoding)
    first = next(_iter_batches(file, title, PREVIEW_ROW_COUNT, encoding), None)
    if first is None:
        raise UserError(f"{file} has no rows.")

    def peek(field: str) -> Iterator[pa.Array]:
        return iter([first[field]])

    columns, lengths = infer_columns(file, first.schema, peek, read_options)
    # A Shapefile calls its shapes polygons even where some have several parts.
    kind = "Unknown" if info["driver"] == "ESRI Shapefile" else info["geometry_type"]
    return VectorTable(
        file=file,
        columns=tuple(
            replace(c, kind="id") if c.name == info["fid_column"] else c for c in columns
        ),
        read_options=read_options,
        resident_bytes=_GDAL_BYTES,
        geometry=GeometryColumn(GEOMETRY_COLUMN, info["crs"], kind)
        if GEOMETRY_COLUMN in first.schema.names
        else None,
        list_lengths=lengths,
        layer_name=title,
        max_batch_rows=min(_MAX_BATCH_ROWS, 1 + _BATCH_BYTES * len(first) // max(1, first.nbytes)),
    )


@contextmanager
def _translate_errors(file: InputFile) -> Iterator[None]:
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        yield
    except UnicodeDecodeError as error:
        raise _build_encoding_error(file) from error
    except (DataSourceError, DataLayerError) as error:
        raise file.build_read_error(f"Cannot read {file} as a vector layer: {error}") from error


def _iter_batches(
    file: InputFile, layer_name: str, batch_row_count: int, encoding: str | None
) -> Iterator[pa.RecordBatch]:
    import pyogrio

    # Only a GeoPackage stores feature ids separately from the fields.
    options: dict[str, object] = {"return_fids": file.suffix == ".gpkg", "use_pyarrow": True}
    with (
        _translate_errors(file),
        pyogrio.open_arrow(
            filesystem.to_pyogrio_path(file.gdal_path),
            layer_name,
            batch_size=batch_row_count,
            encoding=encoding,
            **options,
        ) as (meta, reader),
    ):
        names = [
            GEOMETRY_COLUMN if name == meta["geometry_name"] else name
            for name in reader.schema.names
        ]
        for batch in reader:
            arrays = [getattr(array, "storage", array) for array in batch.columns]
            try:
                batch.validate(full=True)  # GDAL passes on text in an unknown encoding as it is
            except pa.ArrowInvalid as error:
                raise _build_encoding_error(file) from error
            yield pa.record_batch(arrays, names)


def _build_encoding_error(file: InputFile) -> UserError:
    return UserError(
        t"{file} has text that is not UTF-8. Save it as that or, for a Shapefile, name its "
        t"encoding (such as ISO-8859-1) with {Option('encoding')} or in a .cpg file beside it."
    )
