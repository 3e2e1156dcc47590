"""Vector features in batches of bounded memory, as Arrow tables whose last column is WKB."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from urbanchunks.io.geometries import decode_wkb

MIN_BATCH_BYTES = 8 << 20
# Memory per feature and per vertex: as read, as GEOS objects in two CRSs, and as edges.
_FEATURE_BYTES = 900
_VERTEX_BYTES = 200
_WKB_VERTEX_BYTES = 16
_ATTRIBUTE_COPIES = 3


def estimate_feature_bytes(table: pa.Table) -> np.ndarray:
    """Return the memory needed to process each feature of `table`."""
    wkb = table.columns[-1]
    attribute_bytes = _ATTRIBUTE_COPIES * (table.nbytes - wkb.nbytes) // max(len(table), 1)
    vertex_counts = pc.binary_length(wkb).fill_null(0).to_numpy().astype(int) // _WKB_VERTEX_BYTES
    return np.asarray(_FEATURE_BYTES + attribute_bytes + _VERTEX_BYTES * vertex_counts)


def rebatch_features(tables: Iterable[pa.Table], max_bytes: int) -> Iterator[pa.Table]:
    """Yield the same features in batches that exceed `max_bytes` by at most one feature."""
    pending_tables, offset_bytes = list[pa.Table](), 0
    for table in filter(len, tables):
        end_offsets = offset_bytes + np.cumsum(estimate_feature_bytes(table))
        stops = np.flatnonzero(np.diff(end_offsets // max_bytes, prepend=0)) + 1
        bounds = [0, *stops.tolist()]
        for start, stop in pairwise(bounds):
            yield pa.concat_tables([*pending_tables, table[start:stop]])
            pending_tables = []
        if bounds[-1] < len(table):
            pending_tables.append(table[bounds[-1] :])
        offset_bytes = int(end_offsets[-1] % max_bytes)
    if pending_tables:
        yield pa.concat_tables(pending_tables)


def encode_geometries(geometries: np.ndarray) -> pa.Array:
    """Return `geometries` as a WKB column."""
    return pa.array(shapely.to_wkb(geometries), pa.binary())


def decode_geometries(table: pa.Table) -> np.ndarray:
    """Return the geometries in the last column of `table`."""
    return decode_wkb(table.columns[-1])


class FeatureSpool:
    """Features in a temporary file. Append them all, then iterate any number of times."""

    def __init__(self) -> None:
        self.feature_count = 0
        self.total_bytes = 0  # by `estimate_feature_bytes`, as is `max_feature_bytes`
        self.max_feature_bytes = 0
        self._table_sizes: list[int] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (the finaliser closes it)
        weakref.finalize(self, self._file.close)

    def append_table(self, table: pa.Table) -> None:
        """Write `table` after the earlier ones."""
        if not len(table):
            return
        feature_bytes = estimate_feature_bytes(table)
        self.feature_count += len(table)
        self.total_bytes += int(feature_bytes.sum())
        self.max_feature_bytes = max(self.max_feature_bytes, int(feature_bytes.max()))
        start = self._file.tell()
        with pa.ipc.new_stream(self._file, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        self._table_sizes.append(self._file.tell() - start)

    def iter_batches(self, max_bytes: int) -> Iterator[pa.Table]:
        """Yield the features in order, in batches as from `rebatch_features`."""
        self._file.seek(0)
        streams = (pa.ipc.open_stream(self._file.read(size)) for size in self._table_sizes)
        return rebatch_features((stream.read_all() for stream in streams), max_bytes)
