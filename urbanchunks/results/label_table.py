"""The labels of a table's rows beside their keys: labels.csv and labels.parquet."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as pa_csv
import pyarrow.parquet as pq

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.keys import GeometryColumn, KeyColumns
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.io.arrow_writer import write_csv, write_parquet
from urbanchunks.io.class_names import get_class_names, reserve_unique_name
from urbanchunks.io.geoparquet import read_geometry_column
from urbanchunks.notes import log_note

RESERVED_COLUMNS = ("row", "label", "class")
_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class ResultKeyColumns:
    """The key columns in a result's label tables, which remain after its store is deleted."""

    location: str  # of the label table that preserves the most type information
    writes_parquet: bool
    geometry: GeometryColumn | None = None
    feature_names: tuple[str, ...] = ()  # the fields of labels.gpkg that are not keys

    @classmethod
    def from_result(cls, result_location: str) -> ResultKeyColumns | None:
        """Return the keys in a result directory, or None if it has no table of labels."""
        entry_sizes = filesystem.list_entry_sizes(result_location)
        if "labels.gpkg" in entry_sizes:
            import pyogrio

            layer = pyogrio.read_info(filesystem.to_pyogrio_path(f"{result_location}/labels.gpkg"))
            geometry = GeometryColumn(layer["geometry_name"], layer["crs"], layer["geometry_type"])
            location, feature_names = f"{result_location}/labels.gpkg", ()
            if "labels.csv" in entry_sizes:  # which has the same fields, without the features
                key_count = len(_read_csv_header(f"{result_location}/labels.csv"))
                feature_names = tuple(layer["fields"][key_count:])
            return cls(location, False, geometry, feature_names)
        if "labels.parquet" in entry_sizes:
            location = f"{result_location}/labels.parquet"
            with filesystem.open_stream(_list_parquet_files(location)[0]) as stream:
                return cls(location, True, read_geometry_column(pq.ParquetFile(stream))[0])
        return cls(f"{result_location}/labels.csv", False) if "labels.csv" in entry_sizes else None

    def iter_batches(self) -> Iterator[pa.Table]:
        """Yield the keys and any features. Raise UserError if rows were reordered or removed."""
        row_offset = 0
        try:
            for batch in self._iter_record_batches():
                rows = np.asarray(batch["row"].cast(pa.int64()))
                if not np.array_equal(rows, np.arange(len(rows)) + row_offset + 1):
                    raise UserError(f"The rows of {self.location} were moved. Sort it by `row`.")
                row_offset += len(rows)
                yield pa.table(batch).select(
                    [n for n in batch.schema.names if n not in RESERVED_COLUMNS]
                )
        except (pa.ArrowException, KeyError) as error:
            raise UserError(f"Cannot read the keys in {self.location}: {error}") from error

    def _iter_record_batches(self) -> Iterator[pa.RecordBatch]:
        if self.geometry and not self.writes_parquet:
            import pyogrio

            path = filesystem.to_pyogrio_path(self.location)
            with pyogrio.open_arrow(path, batch_size=4096, use_pyarrow=True) as (_, layer):
                yield from layer
            return
        if self.writes_parquet:
            for location in _list_parquet_files(self.location):
                with filesystem.open_stream(location) as stream:
                    yield from pq.ParquetFile(stream, pre_buffer=False).iter_batches(_BATCH_ROWS)
            return
        names = _read_csv_header(self.location)
        with filesystem.open_stream(self.location) as stream:
            convert_options = pa_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
            parse_options = pa_csv.ParseOptions(newlines_in_values=True)
            yield from pa_csv.open_csv(stream, None, parse_options, convert_options)


def _read_csv_header(location: str) -> list[str]:
    with filesystem.open_stream(location) as stream:
        return next(csv.reader(line.decode("utf-8-sig", "replace") for line in stream), [])


def _list_parquet_files(location: str) -> list[str]:
    """Return the partitions in the directory `location` in order, or else `location` itself."""
    if filesystem.get_filesystem(location).info(location)["type"] == "file":
        return [location]
    names = sorted(filesystem.list_entry_sizes(location))
    return [f"{location}/{name}" for name in names if name.endswith(".parquet")]


@dataclass(frozen=True)
class LabelColumns:
    """Each row's number (from 1), its label, and the name of its class if there are any."""

    array: ChunkedArray
    class_names: Sequence[str] | None

    @classmethod
    def from_label_map(cls, label_map: LabelMap) -> LabelColumns:
        """Return the labels of `label_map`, with class names if its legend has any."""
        has_names = any(entry.name for entry in label_map.legend)
        return cls(label_map.labels, get_class_names(label_map.legend) if has_names else None)

    @property
    def row_count(self) -> int:
        """The number of rows, including those that have no label."""
        return self.array.shape[0]

    def build_table(self, start: int, stop: int, keys: pa.Table) -> pa.Table:
        """Return rows `start` up to `stop`, with their `keys`."""
        labels = self.array.read_rows(start, stop)
        label = pa.array(labels.astype("i4"), mask=labels == int(self.array.fill_value))
        columns = {"row": np.arange(start, stop) + 1, "label": label}
        reserved_names = set(RESERVED_COLUMNS)
        for name, column in zip(keys.column_names, keys.columns, strict=True):
            columns[reserve_unique_name(name, reserved_names, "input_")] = column
        if self.class_names is not None:
            columns["class"] = pa.array(self.class_names, pa.string()).take(label)
        return pa.table(columns)


def write_label_tables(
    directory: Path, labels: LabelColumns, keys: KeyColumns | ResultKeyColumns | None
) -> None:
    """Write `labels` and `keys` to the local `directory`, in the formats that have no geometry."""
    geometry = keys.geometry if keys else None
    omitted_columns = [geometry.column] if geometry else []
    omitted_columns += keys.feature_names if isinstance(keys, ResultKeyColumns) else ()

    def iter_tables() -> Iterator[pa.Table]:
        return (table.drop_columns(omitted_columns) for table in iter_label_tables(labels, keys))

    if escaped := write_csv(directory / "labels.csv", iter_tables()):
        log_note(
            "In labels.csv, text that a spreadsheet would run as a formula has a ' before it. "
            "labels.parquet has it as typed."
        )
    writes_parquet = bool(keys and keys.writes_parquet)
    if (escaped or writes_parquet) and not (geometry and writes_parquet):
        write_parquet(directory / "labels.parquet", iter_tables())


def check_key_count(keys_location: str, key_count: int, row_count: int) -> None:
    """Raise UserError unless there is a key for each of `row_count` rows."""
    if key_count != row_count:
        raise UserError(
            f"{keys_location} has the keys of {key_count:,} rows, not of {row_count:,}."
        )


def iter_label_tables(
    labels: LabelColumns, keys: KeyColumns | ResultKeyColumns | None
) -> Iterator[pa.Table]:
    """Yield consecutive rows of `labels`, with their `keys`."""
    start, row_count = 0, labels.row_count
    for key_batch in keys.iter_batches() if keys else ():
        if key_batch.num_columns and start + len(key_batch) <= row_count:
            yield labels.build_table(start, start + len(key_batch), key_batch)
        start += len(key_batch) if key_batch.num_columns else 0
    if keys and start:
        check_key_count(keys.location, start, row_count)
    for offset in range(start, row_count, 16 * _BATCH_ROWS):
        yield labels.build_table(offset, min(offset + 16 * _BATCH_ROWS, row_count), pa.table({}))
