"""Writing a surface's cells to a store, clipped to `area` and subsampled by `step`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np

from urbanchunks.engine.data.samples import Chunk, ReaderSamples
from urbanchunks.engine.data.widening import decode_rows
from urbanchunks.engine.limits import CHUNK_SIDE
from urbanchunks.engine.runtime.allocator import raise_mmap_threshold
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.errors import UserError
from urbanchunks.gis.features.base import RowColumnPair
from urbanchunks.gis.ingest import survey
from urbanchunks.gis.ingest.layers import Surface
from urbanchunks.io import sample_writer
from urbanchunks.messages import Option

if TYPE_CHECKING:
    from shapely.geometry.base import BaseGeometry

    from urbanchunks.engine.clustering.sketch.projection import Projector

# Gives each array's values for every `stride`th cell of a window of the full-resolution grid.
WindowArrayReader = Callable[[Window, RowColumnPair], dict[str, np.ndarray]]
# A chunk index, its reader, and the part of the area inside the chunk.
type ChunkWriteJob = tuple[RowColumnPair, WindowArrayReader, BaseGeometry | None]
_MAX_SUBWINDOW_VALUES = 4 << 20


@dataclass(frozen=True)
class SamplingGrid:
    """The cells that become samples: the middle one of each `stride` block within the area."""

    full_grid: Grid  # whole blocks of full-resolution cells
    stride: RowColumnPair
    area: BaseGeometry | None

    @classmethod
    def from_surface(cls, surface: Surface, step_m: float | None) -> SamplingGrid:
        """Clip the surface's grid to its area, and grow it to whole steps."""
        grid = surface.grid
        window = (
            grid.get_covering_window(surface.area.bounds).intersect(grid.full_window)
            if surface.area
            else grid.full_window
        )
        if window is None:
            extent = ",".join(f"{edge:.12g}" for edge in grid.bounds)
            raise UserError(t"{Option('area')} lies outside the input, which spans {extent}.")
        rows, columns = (max(1, round((step_m or 0) / cell)) for cell in grid.cell_m)
        full = grid.crop(grid.align_window(window, rows, columns))
        survey.check_grid_size(full)
        return cls(full, (rows, columns), surface.area)

    @property
    def store_grid(self) -> Grid:
        """The store's grid."""
        return self.full_grid.coarsen(*self.stride)

    def to_full_window(self, window: Window) -> Window:
        """Return the full-resolution window from the first sampled cell of `window` to its last."""
        rows, columns = self.stride
        row, column = window.row * rows + rows // 2, window.column * columns + columns // 2
        return Window(row, column, (window.rows - 1) * rows + 1, (window.columns - 1) * columns + 1)

    def get_chunk_span_cells(self, array: ChunkedArray) -> RowColumnPair:
        """Return how many full-resolution rows and columns one of the array's chunks spans."""
        return array.chunks[-2] * self.stride[0], array.chunks[-1] * self.stride[1]


@dataclass(frozen=True)
class SurfaceChunkWriter:
    """Writes `arrays`, which have the same spatial chunks, on `sampling_grid`."""

    sampling_grid: SamplingGrid
    arrays: dict[str, ChunkedArray]
    values_per_cell: int  # values read for each full-resolution cell
    computes_moments: bool
    projector: Projector | None = None  # projects each chunk of features, and caches the result

    def add_projector(self, jobs: list[ChunkWriteJob], scale: list[float]) -> SurfaceChunkWriter:
        """Return a copy that projects the chunks of `jobs`, if they can be sketched."""
        from urbanchunks.engine.clustering.store_sketch import plan_projection

        features = self.arrays["features"]
        samples = ReaderSamples(
            n_features=len(scale),
            dtype=np.dtype(np.float32),
            chunk_ids=np.arange(len(jobs)),
            scale=np.array(scale),
            read_chunk=partial(self._compute_sample_chunk, jobs),
            chunk_bytes=features.chunk_bytes,
        )
        projector = plan_projection(samples, len(jobs) * math.prod(features.chunks[1:]))
        return replace(self, projector=projector and replace(projector, cache_key=uuid4().hex))

    def _compute_sample_chunk(self, jobs: list[ChunkWriteJob], index: int) -> Chunk:
        return self._to_sample_chunk(index, self._read_chunks(jobs[index])["features"])

    def _to_sample_chunk(self, chunk_id: int, values: np.ndarray) -> Chunk:
        features = self.arrays["features"]
        rows = sample_writer.view_as_rows(features.pad_chunk(values))
        return Chunk(chunk_id, decode_rows(rows, features.packing), None)

    def build_jobs(
        self,
        sampling_grid: SamplingGrid,
        readers: Iterable[tuple[RowColumnPair, WindowArrayReader]],
    ) -> list[ChunkWriteJob]:
        """Return a job for each chunk that intersects `sampling_grid.area`."""
        if sampling_grid.area is None:
            return [(block, reader, None) for block, reader in readers]
        from urbanchunks.gis.readers.polygons import clip_to_grid

        first = next(iter(self.arrays.values()))
        jobs = [
            (
                b,
                r,
                clip_to_grid(
                    sampling_grid.area, sampling_grid.store_grid.crop(first.get_chunk_window(b))
                ),
            )
            for b, r in readers
        ]
        return [job for job in jobs if job[2] is not None]

    def __call__(self, job: ChunkWriteJob) -> dict[str, sample_writer.ChunkWriteResult]:
        """Write one chunk of each array."""
        return {
            name: self._write_chunk(name, job[0], part)
            for name, part in self._read_chunks(job).items()
        }

    def read_valid_features(self, job: ChunkWriteJob) -> np.ndarray:
        """Return the valid samples of one chunk, as stored (rows, features)."""
        rows = sample_writer.view_as_rows(self._read_chunks(job)["features"])
        return rows[sample_writer.find_valid_rows(self.arrays["features"], rows)]

    def _read_chunks(self, job: ChunkWriteJob) -> dict[str, np.ndarray]:
        raise_mmap_threshold()
        block, reader, area = job
        window = next(iter(self.arrays.values())).get_chunk_window(block)
        stride = self.sampling_grid.stride
        side = max(
            CHUNK_SIDE * (stride == (1, 1)),
            math.isqrt(_MAX_SUBWINDOW_VALUES // self.values_per_cell),
        )
        subwindows = list(
            window.iter_subwindows(*(max(1, min(side, 2 * CHUNK_SIDE) // step) for step in stride))
        )
        if len(subwindows) == 1:
            values = reader(self.sampling_grid.to_full_window(window), stride)
        else:
            values = {
                name: np.empty((*array.shape[:-2], *window.shape), array.dtype, array.order)
                for name, array in self.arrays.items()
            }
            for subwindow in subwindows:
                for name, part in reader(
                    self.sampling_grid.to_full_window(subwindow), stride
                ).items():
                    values[name][..., *subwindow.to_slices(window)] = part
        if area is not None:
            from urbanchunks.gis.readers.polygons import rasterise_mask

            outside = ~rasterise_mask(area, self.sampling_grid.store_grid.crop(window))
            for name, part in values.items():
                part[..., outside] = self.arrays[name].fill_value
        return values

    def _write_chunk(
        self, array_name: str, chunk_index: RowColumnPair, values: np.ndarray
    ) -> sample_writer.ChunkWriteResult:
        array = self.arrays[array_name]
        if array_name == "features":
            index = 0, *chunk_index
            if self.projector:
                chunk_id = array.get_chunk_id(index)
                self.projector(self._to_sample_chunk(chunk_id, values))
            return sample_writer.write_chunk(array, index, values, self.computes_moments)
        count = int(np.count_nonzero(np.isfinite(values)))
        return {"chunk_info": array.write_chunk(chunk_index, values, count)} if count else None
