"""The labels of a vector layer with its geometries: labels.gpkg or GeoParquet, and labels.qml."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import shapely

from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.engine.storage.store import Store
from urbanchunks.gis.export.vector_files import VECTOR_FORMATS, GeometryMetadata, write_vector_file
from urbanchunks.io.class_names import reserve_unique_name
from urbanchunks.io.geometries import decode_wkb
from urbanchunks.notes import log_note
from urbanchunks.results.label_table import (
    RESERVED_COLUMNS,
    LabelColumns,
    ResultKeyColumns,
    iter_label_tables,
)
from urbanchunks.results.original_units import read_original_columns
from urbanchunks.results.vector_style import write_vector_style
from urbanchunks.tables.table import get_block_row_count


def write_label_layer(
    directory: Path, label_map: LabelMap, keys: KeyColumns | ResultKeyColumns, store: Store | None
) -> None:
    """Write the layer and its style. A GeoPackage also gets the feature values in `store`."""
    geometry = keys.geometry
    assert geometry
    tables = iter_label_tables(LabelColumns.from_label_map(label_map), keys)
    last_columns = [geometry.column]
    if isinstance(keys, ResultKeyColumns):
        last_columns = [*keys.feature_names, geometry.column]
    elif store and not keys.writes_parquet:
        tables = _append_features(tables, store, keys)
    write_vector_file(
        directory / ("labels.parquet" if keys.writes_parquet else "labels.gpkg"),
        (_move_to_end(table, last_columns) for table in tables),
        GeometryMetadata(geometry.geometry_type, geometry.crs),
    )
    batches = (decode_wkb(table[geometry.column]) for table in keys.iter_batches())
    dimensions = (shapely.get_dimensions(batch).max(initial=-1) for batch in batches)
    dimension = next((int(each) for each in dimensions if each >= 0), 0)
    write_vector_style(directory / "labels.qml", label_map.legend, dimension)


def _move_to_end(table: pa.Table, names: list[str]) -> pa.Table:
    return table.select(table.drop_columns(names).column_names + names)


def _append_features(
    tables: Iterator[pa.Table], store: Store, keys: KeyColumns
) -> Iterator[pa.Table]:
    """Yield the rows of `tables` with a field for each feature that is not also a key."""
    names = [name for name in store.features.names if name not in keys.names]
    field_count = len(RESERVED_COLUMNS) + len(keys.names) + len(names)
    if field_count > (limit := VECTOR_FORMATS[".gpkg"].max_columns):
        log_note(f"labels.gpkg has no feature values, since a GeoPackage holds {limit:,} fields.")
        yield from tables
        return
    for table in tables:
        for batch in table.to_batches(get_block_row_count(len(store.features.names))):
            start = batch["row"][0].as_py() - 1
            values = read_original_columns(store, start, start + len(batch))
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            used_names = {name.casefold() for name in (*RESERVED_COLUMNS, *columns)}
            for name in names:
                field_name = reserve_unique_name(name, used_names, "input_")
                columns[field_name] = pa.array(values[name], from_pandas=True)
            yield pa.table(columns)
