"""Polygonisation of a label map: one polygon per connected component, across chunks.

The first pass merges components across chunk borders. The second traces each chunk's boundaries.
Interior components are completed in the task, and the others are buffered in the driver until their
last chunk is traced.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from urbanchunks.engine.limits import INDEX_BYTES_PER_FEATURE
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.gis.export.heights import HeightReader
from urbanchunks.gis.export.region_merging import BorderComponents, ChunkBorders, get_borders
from urbanchunks.gis.kernels import tracing
from urbanchunks.gis.kernels.regions import label_regions, measure_regions
from urbanchunks.gis.kernels.tracing import CORNER_COUNT, FIRST_SIDE, NEXT_SIDE, REGION
from urbanchunks.gis.point_lookup import MAX_REMOTE_TASKS
from urbanchunks.io.class_names import get_class_names
from urbanchunks.messages import Option

MAX_POLYGON_VERTICES = 50_000_000  # per polygon: a GeoPackage field is limited to a gigabyte
_LARGE_POLYGON_VERTICES = 250_000  # a region with more is written on its own
_CHUNKS_PER_THREAD = 2  # traced before any is written
_TRACED_BYTES_PER_VERTEX = 70  # while its chunk is traced
_PENDING_BYTES_PER_VERTEX = 16  # until its component is complete
_BYTES_PER_BORDER_CELL = 60  # for each cell along a chunk's sides
_TASK_BYTES_PER_CELL = 40  # in a task


@dataclass(frozen=True)
class _ComponentFragments:
    """Per-chunk fragments of components, with their statistics and boundary paths."""

    component_ids: np.ndarray
    labels: np.ndarray
    statistics: np.ndarray  # (part, 4), as `measure_regions` gives them
    paths: np.ndarray
    vertices: np.ndarray

    @classmethod
    def concatenate(cls, batches: list[_ComponentFragments]) -> _ComponentFragments:
        return cls(
            component_ids=np.concatenate([batch.component_ids for batch in batches]),
            labels=np.concatenate([batch.labels for batch in batches]),
            statistics=np.concatenate([batch.statistics for batch in batches]),
            paths=np.concatenate([batch.paths for batch in batches]),
            vertices=np.concatenate([batch.vertices for batch in batches]),
        )

    def select_fragments(
        self, fragment_mask: np.ndarray, path_mask: np.ndarray
    ) -> _ComponentFragments:
        vertices = self.vertices[np.repeat(path_mask, self.paths[:, CORNER_COUNT])]
        fields = (
            self.component_ids[fragment_mask],
            self.labels[fragment_mask],
            self.statistics[fragment_mask],
        )
        return _ComponentFragments(*fields, self.paths[path_mask], vertices)


@dataclass(frozen=True)
class _ChunkPolygoniser:
    """The task that traces the components of one chunk."""

    grid: Grid
    class_names: list[str]
    has_heights: bool

    def __call__(
        self,
        labels: ChunkedArray,
        heights: HeightReader | None,
        chunk_index: ChunkIndex,
        borders: ChunkBorders,
        halo: ChunkBorders,
    ) -> tuple[pa.Table, _ComponentFragments]:
        """Return the table of a chunk's interior components, and its border fragments."""
        window = labels.get_chunk_window(chunk_index)
        local_ids, component_labels, _ = label_regions(
            labels.read_window(window), len(self.class_names)
        )
        statistics = np.zeros((len(component_labels), 4))
        unknown = np.broadcast_to(np.float32("nan"), window.shape)
        measure_regions(heights.read_window(window) if heights else unknown, local_ids, statistics)
        first_interior_id = max(int(side.max()) for side in (*borders, *halo)) + 1
        regions = np.append(np.arange(len(component_labels)) + first_interior_id, -1)
        regions[np.concatenate(get_borders(local_ids))] = np.concatenate(borders)
        paths, vertices = self._trace_boundaries(regions[local_ids], halo, window)
        fragments = _ComponentFragments(regions[:-1], component_labels, statistics, paths, vertices)
        interior = (
            fragments.component_ids >= first_interior_id,
            paths[:, REGION] >= first_interior_id,
        )
        return self.build_table(
            [fragments.select_fragments(*interior)]
        ), fragments.select_fragments(~interior[0], ~interior[1])

    def _trace_boundaries(
        self, component_ids: np.ndarray, halo: ChunkBorders, window: Window
    ) -> tuple[np.ndarray, ...]:
        padded = np.pad(component_ids, 1)
        padded[0], padded[-1], padded[1:-1, 0], padded[1:-1, -1] = halo
        return tuple(
            tracing.trace_outlines(padded, window.row - 1, window.column - 1, self.grid.columns)
        )

    def build_table(self, pending_fragments: list[_ComponentFragments]) -> pa.Table:
        """Return one row per component, joining its fragments. Empties `pending_fragments`."""
        fragments = _ComponentFragments.concatenate(pending_fragments)
        pending_fragments.clear()
        order = np.argsort(fragments.component_ids, kind="stable")
        starts = np.flatnonzero(np.diff(fragments.component_ids[order], prepend=-1))
        cell_counts, height_counts, total_m = np.add.reduceat(
            fragments.statistics[order, :3], starts
        ).T
        labels = fragments.labels[order[starts]]
        columns = {
            "class": pa.array(self.class_names).take(labels),
            "cluster": labels,
            "area_m2": cell_counts * self.grid.cell_m2,
        }
        if self.has_heights:
            highest_m = np.maximum.reduceat(fragments.statistics[order, 3], starts)
            height_columns = {
                "height_m": total_m / np.maximum(height_counts, 1),
                "top_m": highest_m,
            }
            columns |= {
                name: pa.array(m.round(2), mask=height_counts == 0)
                for name, m in height_columns.items()
            }
        return pa.table(columns | {"geometry": self._encode_wkb(fragments, len(starts))})

    def _encode_wkb(self, fragments: _ComponentFragments, polygon_count: int) -> pa.Array:
        vertex_offsets = (
            np.cumsum(fragments.paths[:, CORNER_COUNT]) - fragments.paths[:, CORNER_COUNT]
        )
        order = np.lexsort((fragments.paths[:, FIRST_SIDE], fragments.paths[:, REGION]))
        paths = fragments.paths[order]
        by_side = np.argsort(paths[:, FIRST_SIDE], kind="stable")
        paths[:, NEXT_SIDE] = by_side[
            np.searchsorted(paths[by_side, FIRST_SIDE], paths[:, NEXT_SIDE])
        ]
        paths[:, FIRST_SIDE] = vertex_offsets[order]
        data = np.empty(
            9 * polygon_count + 20 * len(paths) + 16 * len(fragments.vertices), np.uint8
        )
        ends = np.zeros(polygon_count + 1, np.int64)
        tracing.write_wkb(
            fragments.vertices, paths, np.array(self.grid.affine, float), data, ends[1:]
        )
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.large_binary(), polygon_count, buffers)


def estimate_component_memory(labels: ChunkedArray) -> MemoryEstimate:
    """Estimate the memory needed to merge the components of `labels` across chunk borders."""
    border_cell_count = 2 * sum(labels.chunks) * len(labels.chunk_infos)
    return MemoryEstimate(
        _TASK_BYTES_PER_CELL * int(np.prod(labels.chunks)),
        _BYTES_PER_BORDER_CELL * border_cell_count + 60 * MB,
    )


class Polygoniser:
    """Generates the polygons of a label map from its merged border components."""

    def __init__(
        self, label_map: LabelMap, components: BorderComponents, heights: HeightReader | None
    ) -> None:
        assert label_map.grid
        self.labels = label_map.labels
        self.components = components
        self.heights = heights
        self.chunk_polygoniser = _ChunkPolygoniser(
            label_map.grid, get_class_names(label_map.legend), heights is not None
        )
        if components.vertex_counts.max(initial=0) > MAX_POLYGON_VERTICES:
            raise UserError(
                t"One polygon would have {components.vertex_counts.max():,.0f} corners, past the "
                t"limit of {MAX_POLYGON_VERTICES:,}. Remove small regions with "
                t"{Option('min_area')}."
            )
        # The regions that end in one chunk are written together, under that chunk's position.
        large = components.vertex_counts > _LARGE_POLYGON_VERTICES
        self.batch_ids = np.where(
            large,
            len(components.borders_by_chunk) + np.cumsum(large) - 1,
            components.last_chunk_positions,
        )
        self.large_last_positions = components.last_chunk_positions[large]

    def estimate_memory(self, bytes_per_vertex: int) -> MemoryEstimate:
        """Estimate the memory of `iter_tables`, with a writer that uses `bytes_per_vertex`."""
        components = self.components
        base = estimate_component_memory(self.labels)
        chunk_count = len(self.components.borders_by_chunk)
        started, finished = (
            np.bincount(positions, components.vertex_counts, chunk_count)
            for positions in (components.first_chunk_positions, components.last_chunk_positions)
        )
        max_pending_vertices = (np.cumsum(started - finished) + finished).max()
        max_batch_vertices = max(
            np.bincount(self.batch_ids, components.vertex_counts, 1).max(),
            components.max_chunk_vertices,
        )
        driver_bytes = (
            _PENDING_BYTES_PER_VERTEX * max_pending_vertices
            + bytes_per_vertex * max_batch_vertices
            + INDEX_BYTES_PER_FEATURE * components.component_count
        )
        task_bytes = (
            base.task_bytes
            + (_CHUNKS_PER_THREAD + 1) * _TRACED_BYTES_PER_VERTEX * components.max_chunk_vertices
        )
        return replace(
            base, task_bytes=task_bytes, driver_bytes=base.driver_bytes + int(driver_bytes)
        )

    def iter_tables(self, executor: Executor) -> Iterator[pa.Table]:
        """Yield the polygons' rows. Call it within `executor.start_scheduler`."""
        pending = defaultdict[int, list[_ComponentFragments]](list)
        for position, (interior, fragments) in enumerate(self._iter_traced_chunks(executor)):
            yield interior
            fragment_batches = self.batch_ids[fragments.component_ids]
            path_batches = self.batch_ids[fragments.paths[:, REGION]]
            for batch in np.unique(fragment_batches).tolist():
                pending[batch].append(
                    fragments.select_fragments(fragment_batches == batch, path_batches == batch)
                )
            large = len(self.components.borders_by_chunk) + np.flatnonzero(
                self.large_last_positions == position
            )
            for batch in (position, *large.tolist()):
                if batch in pending:
                    yield self.chunk_polygoniser.build_table(pending.pop(batch))

    def _iter_traced_chunks(
        self, executor: Executor
    ) -> Iterator[tuple[pa.Table, _ComponentFragments]]:
        indices = list(self.components.borders_by_chunk)
        step = _CHUNKS_PER_THREAD * executor.thread_count or MAX_REMOTE_TASKS
        for start in range(0, len(indices), step):
            tasks = [
                partial(
                    self.chunk_polygoniser,
                    self.labels.select_chunks([index]),
                    self.heights
                    and self.heights.subset_to_window(self.labels.get_chunk_window(index)),
                    index,
                    self.components.borders_by_chunk[index],
                    self.components.get_halo(index),
                )
                for index in indices[start : start + step]
            ]
            yield from executor.run_tasks("trace-regions", tasks)
