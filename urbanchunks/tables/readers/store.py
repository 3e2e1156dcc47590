"""Zarr directories: a plain array, or one of our own stores of rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.engine.storage.matrices import ChunkedMatrix
from urbanchunks.engine.storage.row_reader import get_working_dtype
from urbanchunks.engine.storage.store import Store
from urbanchunks.engine.storage.zarr_matrix import ZarrMatrix
from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option
from urbanchunks.tables.readers.matrix import wrap_row_reader
from urbanchunks.tables.table import (
    ReadRequest,
    Table,
    TableBlock,
    TableColumn,
    TableReadOptions,
    get_block_row_count,
)

_DECODED_COPIES = 3  # of a row of chunks: compressed, decompressed and concatenated


@dataclass(frozen=True, kw_only=True)
class StoreTable(Table):
    """A store that was made from tables, with their names, keys and weights."""

    features: ChunkedArray
    weights: ChunkedArray | None
    keys: KeyColumns | None

    def split_request(self, request: ReadRequest) -> list[ReadRequest]:
        """Split `request` into numeric and key columns, whose chunk boundaries differ."""
        return [ReadRequest(request.numeric_columns)] + [
            ReadRequest((), request.key_columns)
        ] * bool(request.key_columns)

    def iter_blocks(self, request: ReadRequest) -> Iterator[TableBlock]:
        """Yield the rows."""
        if request.key_columns:
            for part in self.keys.iter_batches() if self.keys else ():
                keys = (part[column.name].combine_chunks() for column in request.key_columns)
                yield TableBlock(np.empty((len(part), 0)), tuple(keys))
            return
        (rows, width), positions = self.features.shape, [c.index for c in request.numeric_columns]
        for start in range(0, rows, step := get_block_row_count(width)):
            arrays = (array for array in (self.features, self.weights) if array)
            parts = [array.read_rows(start, min(start + step, rows)) for array in arrays]
            values = np.column_stack(parts)[:, positions]
            yield TableBlock(np.asarray(values, get_working_dtype(values.dtype)))


def open_zarr(file: InputFile, read_options: TableReadOptions) -> Table:
    """Open a zarr array, or a store."""
    store = Store.open_if_store(file.location)
    if store is None:
        array = ZarrMatrix.open(file.location, read_options.nodata)
        return wrap_row_reader(file, array, _DECODED_COPIES * array.native_chunk_bytes)
    features, weights = store.arrays["features"], store.arrays.get("weights")
    preparation, keys = store.features.recipe.preprocessing, store.keys
    if preparation and preparation.changes_values:
        raise UserError(
            t"{file} was made with {Option('log')}, {Option('normalise')} or "
            t"{Option('scale', 'robust')}, so it no longer holds its tables' own numbers. Ingest "
            t"the tables themselves."
        )
    if store.features.recipe.input_kind != "table" and not weights and not keys:
        return wrap_row_reader(
            file,
            ChunkedMatrix(
                features, (features.shape[0], features.shape[1]), np.dtype(features.dtype)
            ),
        )
    weight = preparation.weight_column if preparation and weights else None
    names = store.features.names + ([weight] if weight else [])
    units = store.features.preprocessing.units or {}
    columns = [
        TableColumn(n, "number", j, unit=units.get(n, ""), dtype=features.dtype)
        for j, n in enumerate(dict.fromkeys(names))
    ]
    for field in next(keys.iter_batches()).schema if keys and keys.parts else ():
        if field.name not in names:
            kind = "other" if keys and field.name not in keys.names else "id"
            columns.append(TableColumn(field.name, kind, 0, field.type))
    return StoreTable(
        file=file,
        columns=tuple(columns),
        has_header=store.features.recipe.input_kind == "table",
        is_matrix=store.features.recipe.input_kind != "table",
        geometry=keys.geometry if keys else None,
        preserves_types=bool(keys and keys.writes_parquet),
        weight_column=weight,
        features=features,
        weights=weights,
        keys=keys,
    )
