"""The first stage of grouping: each task reduces its rows to sums and counts in scratch files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from urbanchunks.engine.limits import MAX_FEATURES
from urbanchunks.engine.storage.keys import KeyPart, KeyWriter
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.schemas import Grouping
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.tables import profiling
from urbanchunks.tables.profiling import TableProfile
from urbanchunks.tables.reshaping.block_aggregates import aggregate_block
from urbanchunks.tables.reshaping.database import open_database
from urbanchunks.tables.reshaping.key_text import KEY_TEXT_TYPE, encode_keys
from urbanchunks.tables.reshaping.scanning import TableScan
from urbanchunks.tables.reshaping.time_parts import extract_time_part, get_part_type
from urbanchunks.tables.table import Table, get_block_row_count

_MAX_SAMPLE_CELLS = 1 << 14  # of each task, in which undeclared nodata values are detected


@dataclass(frozen=True)
class PartialAggregates:
    """What one task wrote and counted.

    Each file has the columns `key_i` for the grouping's keys and its pivot, then `row_count`, then
    `sum_j` and `count_j` for each value column.
    """

    parts: list[KeyPart]
    row_count: int
    skipped_row_count: int  # of the rows that lack a key
    pivot_row_counts: Counter[str]
    profile: TableProfile | None  # of the value columns, if there are any, and any rows


def aggregate_rows(
    grouping: Grouping,
    preprocessing: Preprocessing,
    directory: str,
    task_name: str,
    scans: Sequence[TableScan],
) -> PartialAggregates:
    """Aggregate `scans` into `directory`. `preprocessing` gives the values' nodata rules."""
    reader, writer = _RowReader(grouping, preprocessing), KeyWriter(directory, task_name)
    keys = [f"key_{i}" for i in range(len(grouping.all_keys))]
    sums = [
        f"sum({field.name})::{'BIGINT' if field.type == pa.int64() else 'DOUBLE'} AS {field.name}"
        for field in reader.schema
        if field.name not in keys
    ]
    query = f"SELECT {', '.join([*keys, *sums])} FROM rows GROUP BY ALL"
    skipped_row_count, pivot_row_counts = 0, Counter[str]()
    with open_database() as database:
        database.register_stream("rows", reader.schema, reader.iter_batches(scans))
        for batch in database.iter_batches(query, get_block_row_count(len(reader.schema))):
            has_keys = np.logical_and.reduce([np.asarray(batch[key].is_valid()) for key in keys])
            skipped_row_count += int(np.asarray(batch["row_count"])[~has_keys].sum())
            cells = batch.filter(has_keys)
            writer.append_keys(pa.table(cells))
            if grouping.pivot:
                pivot_row_counts.update(_count_rows_by_value(cells[keys[-1]], cells["row_count"]))
                check_pivot_size(grouping, len(pivot_row_counts))
    writer.flush()
    return PartialAggregates(
        writer.parts, reader.row_count, skipped_row_count, pivot_row_counts, reader.profile
    )


def check_pivot_size(grouping: Grouping, pivot_value_count: int) -> None:
    """Raise `UserError` if the pivot makes too many features."""
    if grouping.pivot and pivot_value_count * max(len(grouping.values), 1) > MAX_FEATURES:
        raise UserError(
            t"{Option('pivot')} makes over {MAX_FEATURES:,} features from the values of "
            t"{grouping.pivot.column!r}, which is the limit. For timestamps, give a part, as in "
            t"{Option('pivot', f'{grouping.pivot.column}:hour')}."
        )


def _count_rows_by_value(values: pa.Array, row_counts: pa.Array) -> dict[str, int]:
    encoded = values.dictionary_encode()
    totals = np.bincount(encoded.indices, row_counts).astype(int).tolist()
    return dict(zip(pc.cast(encoded.dictionary, pa.string()).to_pylist(), totals, strict=True))


class _RowReader:
    """Masks and profiles the values of each block, and reduces it to a batch of sums and counts."""

    def __init__(self, grouping: Grouping, preprocessing: Preprocessing) -> None:
        self.grouping, self.preprocessing = grouping, preprocessing
        self.profile: TableProfile | None = None
        self.row_count, self._sample_stride = 0, 1
        key_types = (get_part_type(k.part) if k.part else KEY_TEXT_TYPE for k in grouping.all_keys)
        fields = {f"key_{i}": key_type for i, key_type in enumerate(key_types)}
        fields["row_count"] = pa.int64()
        for j in range(len(preprocessing.columns)):
            fields |= {f"sum_{j}": pa.float64(), f"count_{j}": pa.int64()}
        self.schema = pa.schema(fields)

    def iter_batches(self, scans: Sequence[TableScan]) -> Iterator[pa.RecordBatch]:
        """Yield a batch for each block of `scans`."""
        for scan in scans:
            for block in scan.iter_blocks():
                if block.values.size:
                    self._mask_and_profile(block.values)
                self.row_count += len(block.values)
                keys = list(self._convert_keys(scan.table, block.keys))
                yield pa.record_batch(aggregate_block(keys, block.values), schema=self.schema)

    def _convert_keys(self, table: Table, arrays: Sequence[pa.Array]) -> Iterator[pa.Array]:
        for key, cells in zip(self.grouping.all_keys, arrays, strict=True):
            if key.part:
                description = f"the column {key.column!r} of {table.file}"
                yield extract_time_part(cells, key, description)
            else:
                yield encode_keys(cells, table.read_options.missing_tokens)

    def _mask_and_profile(self, values: np.ndarray) -> None:
        indices = np.arange(-self.row_count % self._sample_stride, len(values), self._sample_stride)
        profile = profiling.profile_window(self.preprocessing, values, indices)
        self.profile = profiling.merge_profiles(filter(None, [self.profile, profile]))
        while len(sample := self.profile.sample) > 1 and sample.size > _MAX_SAMPLE_CELLS:
            self.profile.sample, self._sample_stride = sample[::2].copy(), 2 * self._sample_stride
