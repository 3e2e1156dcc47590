"""Zones: the polygons of a layer, validated and spooled before a job, and read back in batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.gis.readers.feature_batches import (
    MIN_BATCH_BYTES,
    FeatureSpool,
    decode_geometries,
    encode_geometries,
)
from urbanchunks.gis.readers.polygons import open_map_polygons
from urbanchunks.gis.readers.vectors import FeatureBatch
from urbanchunks.gis.readers.zone_names import ZoneNaming
from urbanchunks.messages import Message
from urbanchunks.notes import capture_notes


@dataclass(frozen=True)
class Zones:
    """The features of a layer that have an area, made valid."""

    location: str
    layer_name: str | None  # if one was requested
    spool: FeatureSpool
    field_schema: pa.Schema
    naming: ZoneNaming
    crs: str | None  # of the file
    wkb_headers: set[bytes]  # the distinct byte orders and types of the file's geometries
    notes: tuple[Message, ...]  # assumptions made and features skipped while reading

    @classmethod
    def read(cls, location: filesystem.Location, grid: Grid, layer_name: str | None) -> Zones:
        """Read a vector file's polygons, and reproject them to the CRS of `grid`."""
        spool, schema, wkb_headers = FeatureSpool(), pa.schema([]), set[bytes]()
        with (
            capture_notes() as notes,
            open_map_polygons(location, grid, layer_name) as (layer, batches),
        ):
            for batch in batches:
                schema = batch.fields.schema
                wkb_headers |= set(pc.unique(pc.binary_slice(batch.wkb, 0, 5)).to_pylist())
                spool.append_table(_encode_batch(batch))
        naming = ZoneNaming.from_spool(spool, schema)
        return cls(
            layer.location, layer_name, spool, schema, naming, layer.crs, wkb_headers, tuple(notes)
        )

    @property
    def count(self) -> int:
        """The number of zones."""
        return self.spool.feature_count

    @property
    def resident_bytes(self) -> int:
        """The memory of a batch from `iter_batches`, without its `extra_bytes`."""
        return min(self.spool.total_bytes, MIN_BATCH_BYTES + self.spool.max_feature_bytes)

    def iter_batches(self, max_count: int, extra_bytes: int) -> Iterator[FeatureBatch]:
        """Yield the zones in the file's order, at most `max_count` at a time."""
        for table in self.spool.iter_batches(MIN_BATCH_BYTES + extra_bytes):
            for start in range(0, len(table), max_count):
                yield _decode_batch(table[start : start + max_count])


def _encode_batch(batch: FeatureBatch) -> pa.Table:
    return pa.table(
        [*batch.fields.columns, batch.row_numbers, batch.wkb, encode_geometries(batch.geometries)],
        [*batch.fields.column_names, "number", "wkb", "map_wkb"],
    )


def _decode_batch(table: pa.Table) -> FeatureBatch:
    *field_columns, row_numbers, wkb, _ = table.columns
    fields = table.select(range(len(field_columns)))
    return FeatureBatch(row_numbers.to_numpy(), fields, wkb, decode_geometries(table))
