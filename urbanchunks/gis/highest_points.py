"""The highest point of some clouds in each cell of a map, and its LAS class code."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter

import laspy
import numpy as np

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex, ChunkInfo
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.gis.point_lookup import (
    MAX_REMOTE_TASKS,
    compute_cell_indices,
    group_cells_by_chunk,
)
from urbanchunks.gis.readers.georeferenced_clouds import (
    GeoreferencedCloud,
    is_noise,
)
from urbanchunks.gis.readers.las import FIRST_LAS_14_FORMAT
from urbanchunks.gis.readers.points import PointRange

# A point is encoded as one integer: quantised elevation * CLASS_CODE_COUNT + class code.
CLASS_CODE_COUNT, ELEVATION_RESOLUTION_M = 256, 1e-4
NO_POINT = np.iinfo(np.int64).min
TASK_BYTES = 130 * MB  # a batch of points, raw and projected, and a job's highest points
_MAX_POINTS_PER_TASK = 2_000_000
_KEY_POINT_CLASS, _GROUND_CLASS, _OVERLAP_CLASS = 8, 2, 12  # LAS class codes

CloudPartBatch = list[tuple[GeoreferencedCloud, PointRange]]
# A chunk, some of its cells, and their points.
ChunkMaxima = list[tuple[ChunkIndex, np.ndarray, np.ndarray]]


@contextmanager
def rasterise_highest_points(
    clouds: list[GeoreferencedCloud], grid: Grid, chunk_shape: tuple[int, ...], executor: Executor
) -> Iterator[ChunkedArray]:
    """Yield the highest point per cell, accumulated on local disk as files overlap chunks."""
    with tempfile.TemporaryDirectory(prefix="urbanchunks-") as directory:
        array = ChunkedArray(
            directory, grid.full_window.shape, chunk_shape, "<i8", fill_value=NO_POINT
        )
        tasks = [partial(_find_cell_maxima, job, grid, array) for job in _iter_part_batches(clouds)]
        step, chunk_infos = executor.thread_count or MAX_REMOTE_TASKS, list[ChunkInfo]()
        for start in range(0, len(tasks), step):
            task_results = executor.run_tasks("find-highest-points", tasks[start : start + step])
            maxima = sorted(
                (entry for maxima in task_results for entry in maxima), key=itemgetter(0)
            )
            for index, group in groupby(maxima, itemgetter(0)):
                window = array.get_chunk_window(index)._replace(
                    rows=chunk_shape[0], columns=chunk_shape[1]
                )
                highest = array.read_window(window)
                for _, cells, points in group:
                    np.maximum.at(highest.ravel(), cells, points)
                chunk_infos.append(array.write_chunk(index, highest))
            del task_results, maxima
        yield array.with_chunk_infos(chunk_infos)


def _iter_part_batches(clouds: list[GeoreferencedCloud]) -> Iterator[CloudPartBatch]:
    job: CloudPartBatch = []
    points = 0
    for cloud in clouds:
        for part in cloud.cloud.point_ranges:
            if job and points + part[1] - part[0] > _MAX_POINTS_PER_TASK:
                yield job
                job, points = [], 0
            job.append((cloud, part))
            points += part[1] - part[0]
    if job:
        yield job


def _find_cell_maxima(batch: CloudPartBatch, grid: Grid, array: ChunkedArray) -> ChunkMaxima:
    layer, maxima = laspy.DecompressionSelection, []
    selection = layer.base() | layer.Z | layer.CLASSIFICATION | layer.FLAGS
    for cloud, part in batch:
        for records in cloud.iter_records(part, selection):
            rows, columns = compute_cell_indices(grid, *cloud.project_xy(records, grid))
            codes = np.array(records.classification, np.int64)
            if records.point_format.id < FIRST_LAS_14_FORMAT:
                codes[codes == _KEY_POINT_CLASS] = _GROUND_CLASS
            else:
                codes[np.asarray(records.overlap) > 0] = _OVERLAP_CLASS
            rows[is_noise(records) | (codes == _OVERLAP_CLASS)] = -1
            points = (
                np.rint(cloud.get_elevations_m(records) / ELEVATION_RESOLUTION_M).astype(np.int64)
                * CLASS_CODE_COUNT
                + codes
            )
            for index, point_indices, chunk_offsets in group_cells_by_chunk(array, rows, columns):
                flat = np.ravel_multi_index(chunk_offsets, array.chunks)
                cells, inverse = np.unique(flat, return_inverse=True)
                highest = np.full(len(cells), NO_POINT)
                np.maximum.at(highest, inverse, points[point_indices])
                maxima.append((index, cells.astype(np.int32), highest))
    return maxima
