"""Another result as reference data. The confusion matrix is then a change matrix."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash
from affine import Affine

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.gis.accuracy.grids import ClassWindowReader, GridReferenceData
from urbanchunks.gis.accuracy.reference_data import CodeLabelCounts, ReferenceData, drop_code
from urbanchunks.io.class_names import get_class_names


@dataclass(frozen=True)
class _ResultLabelTile:
    """The labels of another result."""

    labels: ChunkedArray
    transform: Affine
    shape: tuple[int, ...]
    crs: str | None

    def open_reader(self) -> AbstractContextManager[ClassWindowReader]:
        """Provide a function that reads a window's labels."""
        return nullcontext(
            lambda part: np.ma.masked_equal(self.labels.read_window(part), self.labels.fill_value)
        )


@dataclass(frozen=True, kw_only=True)
class _RowReferenceData(GridReferenceData):
    """Reference data from another result with the same rows."""

    reference_labels: ChunkedArray

    def count_samples(self, executor: Executor) -> CodeLabelCounts:
        labels = self.label_map.labels
        task = partial(_cross_tabulate_rows, labels, self.reference_labels, self.k)
        return self._sum_job_counts(range(labels.chunk_counts[0]), task, 2 * labels.chunk_bytes)


def _cross_tabulate_rows(
    labels: ChunkedArray, reference_labels: ChunkedArray, k: int, chunk_id: int
) -> CodeLabelCounts:
    span = chunk_id * labels.chunks[0], min((chunk_id + 1) * labels.chunks[0], labels.shape[0])
    return drop_code(
        CodeLabelCounts.from_pairs(labels.read_rows(*span), reference_labels.read_rows(*span), k),
        int(reference_labels.fill_value),
    )


def open_result_reference(
    location: str, reference_map: LabelMap, label_map: LabelMap
) -> ReferenceData:
    """Return `reference_map` as the reference data for `label_map`."""
    reference_data = GridReferenceData(
        location=location,
        label_map=label_map,
        tiles=[],
        class_names=dict(enumerate(get_class_names(reference_map.legend))),
        max_class_count=len(reference_map.legend),
        has_same_legend=reference_map.legend == label_map.legend,
    )
    if reference_map.grid and label_map.grid:
        georeferencing = (
            Affine(*reference_map.grid.affine),
            reference_map.labels.shape,
            reference_map.grid.crs,
        )
        return replace(
            reference_data, tiles=[_ResultLabelTile(reference_map.labels, *georeferencing)]
        )
    if reference_map.labels.shape != label_map.labels.shape:
        result_description, reference_description = (
            "a map" if m.grid else f"{m.labels.shape[0]:,} rows" for m in (label_map, reference_map)
        )
        raise UserError(
            f"The result is of {result_description}, and {location} of {reference_description}."
        )
    _check_same_rows(location, label_map.labels.location.removesuffix("/result.zarr/labels"))
    return _RowReferenceData(**vars(reference_data), reference_labels=reference_map.labels)


def _check_same_rows(reference_location: str, result_location: str) -> None:
    """Raise UserError if the results' keys show different rows or a different row order."""
    reference_digests, result_digests = (
        _compute_key_digests(reference_location),
        _compute_key_digests(result_location),
    )
    shared = [name for name in reference_digests if name in result_digests]
    differing = [name for name in shared if reference_digests[name] != result_digests[name]]
    reordered = [
        name for name in differing if reference_digests[name][0] == result_digests[name][0]
    ]
    if reordered or (shared and differing == shared):
        raise UserError(
            f"Rows are compared in order, but the key {(reordered or differing)[0]!r} "
            f"shows that {reference_location} "
            f"and {result_location} do not have the same rows in the same order."
        )


def _compute_key_digests(result_location: str) -> dict[str, tuple[int, int]]:
    """Return an order-independent and an order-dependent digest of each key column."""
    from pandas.util import hash_array

    from urbanchunks.io.arrow_writer import format_csv_cells
    from urbanchunks.results.label_table import ResultKeyColumns

    keys = ResultKeyColumns(f"{result_location}/labels.csv", writes_parquet=False)
    if not filesystem.exists(keys.location):
        keys = ResultKeyColumns(f"{result_location}/labels.parquet", writes_parquet=True)
    unordered_digests, ordered_digests = dict[str, int](), dict[str, xxhash.xxh3_64]()
    for table in keys.iter_batches() if filesystem.exists(keys.location) else ():
        if not table.num_columns:
            break
        for name in table.column_names:
            hashes = hash_array(format_csv_cells(table[name]).to_numpy(), categorize=False)
            unordered_digests[name] = (unordered_digests.get(name, 0) + int(hashes.sum())) % 2**64
            ordered_digests.setdefault(name, xxhash.xxh3_64()).update(hashes.tobytes())
    return {
        name: (unordered_digests[name], digest.intdigest())
        for name, digest in ordered_digests.items()
    }
