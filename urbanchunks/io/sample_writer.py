"""Writes samples to a store: the disk space check, the chunks and the feature scales."""

import math
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import (
    ChunkedArray,
    ChunkIndex,
    ChunkInfo,
    create_matrix_array,
)
from urbanchunks.engine.storage.row_reader import is_narrow_dtype
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_size
from urbanchunks.io.compression import choose_compression
from urbanchunks.io.stacked_matrix import StackedMatrix
from urbanchunks.messages import Option
from urbanchunks.notes import logger
from urbanchunks.options.features import CompressionMode

_MOMENT_BLOCK_CELLS = 1 << 17
PreprocessFunction = Callable[[np.ndarray], np.ndarray]  # may change its argument
# "chunk_info" is the `ChunkInfo`, and "moments" is optional. None if the chunk has no finite value.
ChunkWriteResult = dict[str, Any] | None


def check_disk_space(
    staging: str, store_bytes: int, scratch_bytes: int = 0, spacing_m: float | None = None
) -> None:
    """Raise `UserError` unless the disk has room for `store_bytes` plus `scratch_bytes`."""
    if filesystem.is_url(staging):
        return
    written = sum(
        entry[1]
        for entry in filesystem.list_file_fingerprints(staging)
        if "/.work/" not in entry[0]
    )
    Path(staging).mkdir(exist_ok=True)
    free_bytes = shutil.disk_usage(staging).free + written
    if store_bytes + scratch_bytes <= free_bytes:
        return
    advice = t"Free some space, or choose another {Option('output')}."
    if spacing_m and free_bytes > scratch_bytes:
        step_m = spacing_m * math.ceil(
            math.sqrt(store_bytes / (0.8 * (free_bytes - scratch_bytes)))
        )
        advice = t"It would fit with {Option('step', round(step_m, 6))}."
    elif spacing_m:
        advice = (
            t"Use a smaller {Option('area')}, a coarser {Option('resolution')}, or another disk."
        )
    raise UserError(
        t"The store needs {format_size(store_bytes + scratch_bytes)} while it is built, "
        t"but the disk has {format_size(free_bytes)} free. {advice}"
    )


def view_as_rows(values: np.ndarray) -> np.ndarray:
    """Return a chunk as (samples, features). Features run along axis 0 of a grid's chunk."""
    if values.ndim == 2:
        return values
    return values.reshape(len(values), -1, order="F" if values.flags.f_contiguous else "C").T


def find_valid_rows(array: ChunkedArray, rows: np.ndarray) -> np.ndarray:
    """Return the mask of those `rows` of `array` that have no missing value."""
    if rows.dtype.kind != "f":
        return np.asarray(rows[:, 0] != array.fill_value)
    return np.asarray(np.isfinite(rows).all(axis=1))


def write_chunk(
    array: ChunkedArray,
    chunk_index: ChunkIndex,
    values: np.ndarray,
    computes_moments: bool,
    keeps_incomplete_rows: bool = False,
) -> ChunkWriteResult:
    """Write a chunk unless it has no valid sample."""
    rows = view_as_rows(values)
    valid = find_valid_rows(array, rows)
    has_missing_values = keeps_incomplete_rows and not valid.all()
    if has_missing_values:
        valid = np.isfinite(rows).any(axis=1)
    count = int(np.count_nonzero(valid))
    # Rows with missing values are written unchanged, so that the store matches the input.
    if not count and (array.packing or not np.isfinite(rows).any()):
        return None
    written: dict[str, Any] = {"chunk_info": array.write_chunk(chunk_index, values, count)}
    if computes_moments and count:
        written["moments"] = _compute_moments(
            array.unpack(rows), None if count == len(rows) else valid, has_missing_values
        ).T.tolist()
        if not np.isfinite(written["moments"]).all():
            raise UserError(
                t"Some values are too large to square. If they mean nodata, use {Option('nodata')}."
            )
    return written


@np.errstate(over="ignore", invalid="ignore")
def _compute_moments(
    rows: np.ndarray, valid_mask: np.ndarray | None, has_missing_values: bool
) -> np.ndarray:
    """Return the moments of the valid rows, a few columns at a time to stay in the cache."""
    parts = []
    step = max(1 if rows.flags.f_contiguous else 16, _MOMENT_BLOCK_CELLS // len(rows))
    for start in range(0, rows.shape[1], step):
        columns = rows[:, start : start + step]
        columns = (columns if valid_mask is None else columns[valid_mask]).astype(float)
        count = np.full(columns.shape[1], len(columns))
        if has_missing_values:
            is_missing = np.isnan(columns)
            columns[is_missing] = 0
            count -= is_missing.sum(axis=0)
        mean = columns.sum(axis=0) / np.maximum(count, 1)
        columns -= mean
        if has_missing_values:
            columns[is_missing] = 0
        parts.append([count, mean, np.einsum("ij,ij->j", columns, columns)])
    return np.concatenate(parts, axis=1)


def register_chunks(array: ChunkedArray, write_results: Iterable[ChunkWriteResult]) -> ChunkedArray:
    """Return `array` with the `ChunkInfo` of each chunk in `write_results`."""
    return array.with_chunk_infos(
        ChunkInfo(*chunk["chunk_info"]) for chunk in write_results if chunk
    )


def _merge_moments(write_results: Iterable[ChunkWriteResult]) -> np.ndarray | None:
    """Return each feature's count, mean and sum of squared deviations, as (3, features)."""

    def merge(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        count, mean_difference = a[0] + b[0], b[1] - a[1]
        divisor = np.maximum(count, 1)
        squares = a[2] + b[2] + mean_difference**2 * a[0] * b[0] / divisor
        return np.array([count, a[1] + mean_difference * b[0] / divisor, squares])

    parts = [
        np.array(chunk["moments"]).T for chunk in write_results if chunk and "moments" in chunk
    ]
    return reduce(merge, parts) if parts else None


def _compute_standard_deviations(write_results: Iterable[ChunkWriteResult]) -> np.ndarray:
    """Return each feature's standard deviation, or an empty array if there are no moments.

    A deviation that is within rounding error of the mean is returned as 0.
    """
    if (moments := _merge_moments(write_results)) is None:
        return np.empty(0)
    count, mean, squares = moments
    deviation = np.sqrt(squares / count)
    return np.where(deviation > 1e-13 * np.abs(mean), deviation, 0)


def find_constant_features(write_results: Iterable[ChunkWriteResult]) -> list[int]:
    """Return the indices of the constant features, or [] if no moments were computed."""
    return list(np.flatnonzero(_compute_standard_deviations(write_results) == 0).tolist())


def compute_standard_scale(
    write_results: Iterable[ChunkWriteResult], n_features: int
) -> list[float]:
    """Return 1 / standard deviation for each feature, and 1 for a constant one."""
    return [
        1 / (deviation or 1) for deviation in _compute_standard_deviations(write_results).tolist()
    ] or [1.0] * n_features


def write_rows(
    stage_runner: StageRunner,
    staging: str,
    matrix: StackedMatrix,
    standardise: bool,
    compression: CompressionMode,
    preprocess: PreprocessFunction | None = None,
    *,
    keeps_incomplete_rows: bool = False,
) -> tuple[ChunkedArray, list[float]]:
    """Write `matrix` as the store's features. Return the array and each feature's scale.

    They keep the input's narrow dtype, unless that cannot hold a missing or preprocessed value.
    """
    read_trial = partial(_read_trial_rows, matrix.select_middle_rows(), preprocess)
    for dtype in filter(None, (matrix.narrow_dtype and matrix.narrow_dtype.str, matrix.dtype.str)):
        array = create_matrix_array(f"{staging}/features", *matrix.shape, np.dtype(dtype))
        size_bytes = array.chunk_counts[0] * array.chunk_bytes
        array, size_bytes = choose_compression(
            array, size_bytes, compression, [read_trial], stage_runner
        )
        logger.info("The store will take about %s.", format_size(size_bytes))
        check_disk_space(staging, size_bytes)
        write_batch = partial(
            _write_chunk_batch, array, preprocess, standardise, keeps_incomplete_rows
        )
        batches = list(matrix.iter_batches(array.chunks[0]))
        batch_results = stage_runner.run_stage("write-rows", write_batch, batches, dtype[1:])
        if None not in batch_results:
            break
        filesystem.remove(array.location)
    chunks = [chunk for batch in batch_results for chunk in batch]
    return register_chunks(array, chunks), compute_standard_scale(chunks, matrix.shape[1])


def _read_trial_rows(
    job: tuple[StackedMatrix, range], preprocess: PreprocessFunction | None
) -> np.ndarray:
    matrix, rows = job
    values = matrix.read_rows(rows.start, rows.stop)
    values = preprocess(values) if preprocess else values
    return values[np.isfinite(values).any(axis=1)]


def _read_stored_rows(
    matrix: StackedMatrix, preprocess: PreprocessFunction | None, rows: range, dtype: np.dtype
) -> np.ndarray | None:
    """Return the preprocessed `rows` as `dtype`, or None if that would change a value."""
    if (
        not preprocess
        and matrix.is_fully_covered
        and all(p.reader.dtype == dtype for p in matrix.parts)
    ):
        matrix = replace(matrix, dtype=dtype)
    values = matrix.read_rows(rows.start, rows.stop, copy=preprocess is not None)
    values = preprocess(values) if preprocess else values
    if values.dtype == dtype or not is_narrow_dtype(dtype):
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = values.astype(dtype)
    return narrow if np.array_equal(narrow, values, equal_nan=True) else None


def _write_chunk_batch(
    array: ChunkedArray,
    preprocess: PreprocessFunction | None,
    computes_moments: bool,
    keeps_incomplete_rows: bool,
    job: tuple[StackedMatrix, range],
) -> list[ChunkWriteResult] | None:
    """Write a batch of chunks, or return None if the dtype of `array` cannot hold their values.

    Their moments are merged into the last result that has any.
    """
    matrix, batch = job
    chunks: list[ChunkWriteResult] = []
    accumulator: ChunkWriteResult = None
    for start in batch:
        values = _read_stored_rows(
            matrix, preprocess, range(start, start + batch.step), np.dtype(array.dtype)
        )
        if values is None:
            return None
        chunks.append(
            chunk := write_chunk(
                array, (start // batch.step, 0), values, computes_moments, keeps_incomplete_rows
            )
        )
        if chunk and "moments" in chunk:
            if accumulator:
                chunk["moments"] = np.asarray(_merge_moments([accumulator, chunk])).T.tolist()
                del accumulator["moments"]
            accumulator = chunk
    return chunks
