"""The key columns of a store's rows, as Parquet parts in row order, loaded one at a time."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, NamedTuple
from uuid import uuid4

from msgspec import structs

from urbanchunks.engine.storage import checksums
from urbanchunks.engine.storage.schemas import GeometrySchema, KeysSchema

if TYPE_CHECKING:
    import pyarrow as pa

# A part is read into memory in full.
_MAX_PART_ROWS = 1 << 18
_MAX_PART_BYTES = 4 << 20


class KeyPart(NamedTuple):
    """The manifest entry of one Parquet part."""

    name: str
    size_bytes: int
    checksum: str


@dataclass(frozen=True)
class GeometryColumn:
    """The column that holds a vector layer's geometries, as WKB."""

    column: str
    crs: str | None
    geometry_type: str  # GDAL's name for the geometry type


@dataclass(frozen=True)
class KeyColumns:
    """The columns that identify each row."""

    location: str
    names: list[str]  # without the geometry
    parts: list[KeyPart]
    writes_parquet: bool = False  # whether labels are also written as Parquet, which keeps types
    geometry: GeometryColumn | None = None

    def iter_batches(self) -> Iterator[pa.Table]:
        """Yield the keys as Arrow tables, each checked against its checksum."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        verification_id = uuid4().hex
        for part in self.parts:
            path = f"{self.location}/{part.name}"
            data = checksums.read_verified_bytes(
                path, part.size_bytes, part.checksum, verification_id
            ).data
            yield pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)

    def read_part(self, part_index: int) -> pa.Table:
        """Return the keys in one part."""
        (table,) = replace(self, parts=[self.parts[part_index]]).iter_batches()
        return table

    def to_schema(self) -> KeysSchema:
        """Return the stored form."""
        parts = [(part.name, part.size_bytes, part.checksum) for part in self.parts]
        geometry = GeometrySchema(*astuple(self.geometry)) if self.geometry else None
        return KeysSchema(self.names, parts, self.writes_parquet, geometry)

    @classmethod
    def from_schema(cls, location: str, schema: KeysSchema) -> KeyColumns:
        """Convert from the stored form. `location` is the directory that contains the parts."""
        parts = [KeyPart(*part) for part in schema.parts]
        geometry = GeometryColumn(*structs.astuple(schema.geometry)) if schema.geometry else None
        return cls(location, schema.names, parts, schema.writes_parquet, geometry)


class KeyWriter:
    """Buffers Arrow tables of keys, and writes a part at a row count or size limit."""

    def __init__(self, location: str, prefix: str) -> None:
        self.location, self.prefix = location, prefix
        self.parts: list[KeyPart] = []
        self._buffered_tables: list[pa.Table] = []

    def append_keys(self, keys: pa.Table) -> None:
        """Buffer `keys`, and flush if a part's limit is reached."""
        self._buffered_tables.append(keys)
        rows, size = (
            sum(map(len, self._buffered_tables)),
            sum(table.nbytes for table in self._buffered_tables),
        )
        if rows >= _MAX_PART_ROWS or size >= _MAX_PART_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write the buffered tables as one part."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        if not self._buffered_tables:
            return
        sink, name = pa.BufferOutputStream(), f"{self.prefix}-{len(self.parts)}.parquet"
        table, self._buffered_tables = pa.concat_tables(self._buffered_tables), []
        pq.write_table(table, sink, use_dictionary=False, write_statistics=False)
        data = memoryview(sink.getvalue())
        self.parts.append(
            KeyPart(name, len(data), checksums.write_with_checksum(f"{self.location}/{name}", data))
        )
