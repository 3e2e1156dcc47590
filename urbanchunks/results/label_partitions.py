"""A large table's labels as a directory of Parquet files, which the workers write themselves."""

import operator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from urbanchunks.engine.data.reduction import reduce_chunks
from urbanchunks.engine.limits import CHUNK_BYTES
from urbanchunks.engine.storage import checksums
from urbanchunks.engine.storage.inventory import FileEntries
from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.notes import log_note
from urbanchunks.results.label_table import LabelColumns, check_key_count

# The most that a spreadsheet opens. It is also the size of a partition that has no keys.
MAX_UNPARTITIONED_ROWS = 1 << 20


def write_label_partitions(
    result_location: str, labels: LabelColumns, keys: KeyColumns | None
) -> FileEntries:
    """Write `labels.parquet/` in `result_location`, with one file for each part of `keys`."""
    keys = keys if keys and keys.parts else None
    row_offsets = _find_row_offsets(labels.row_count, keys)
    log_note(
        f"The workers wrote the {labels.row_count:,} labels as labels.parquet, a directory of "
        "Parquet files, so there is no labels.csv."
    )
    return reduce_chunks(
        "write-labels",
        range(len(row_offsets) - 1),
        _PartitionWriter(result_location, labels, keys, row_offsets),
        operator.or_,
        chunk_bytes=CHUNK_BYTES,
    )


def _find_row_offsets(row_count: int, keys: KeyColumns | None) -> list[int]:
    """Return the first row of each partition, followed by `row_count`."""
    if not keys:
        return [*range(0, row_count, MAX_UNPARTITIONED_ROWS), row_count]
    row_counts = reduce_chunks(
        "count-keys",
        range(len(keys.parts)),
        partial(_count_part_rows, keys),
        operator.add,
        chunk_bytes=CHUNK_BYTES,
    )
    check_key_count(keys.location, sum(row_counts), row_count)
    return list(accumulate(row_counts, initial=0))


def _count_part_rows(keys: KeyColumns, part_index: int) -> list[int]:
    return [len(keys.read_part(part_index))]


@dataclass(frozen=True)
class _PartitionWriter:
    """Writes one partition. The file names sort in row order."""

    result_location: str
    labels: LabelColumns
    keys: KeyColumns | None
    row_offsets: list[int]

    def __call__(self, index: int) -> FileEntries:
        key_table = self.keys.read_part(index) if self.keys else pa.table({})
        table = self.labels.build_table(
            self.row_offsets[index], self.row_offsets[index + 1], key_table
        )
        pq.write_table(table, sink := pa.BufferOutputStream())
        data = memoryview(sink.getvalue())
        name = f"labels.parquet/part-{index:0{len(str(len(self.row_offsets)))}}.parquet"
        checksum = checksums.write_with_checksum(f"{self.result_location}/{name}", data)
        return {name: (len(data), checksum)}
