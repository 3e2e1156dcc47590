"""A result with building and tree classes, read as an input for district features."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from affine import Affine

from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import SNAP_TOLERANCE_CELLS, Grid, Window
from urbanchunks.engine.storage.label_map import HEIGHT_UNIT_M, LabelMap, read_run
from urbanchunks.errors import UserError
from urbanchunks.gis.kernels.landcover import compute_block_sums
from urbanchunks.gis.readers.label_raster import check_labels_unedited
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.io.class_names import normalise_class_name
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option

_POOLED_CELL_M = 2.0  # finer maps are pooled to about this, which suffices for districts
_READ_WINDOW_CELLS = 1024  # the side of one read window
_TILE_CELLS = 8192  # per side; limits the chunk infos that are sent with each task
_CLASS_NAMES = ("building", "tree")


@dataclass(frozen=True)
class LandcoverReader:
    """Each pooled cell's building and tree fractions, and building volume per square metre."""

    labels: ChunkedArray
    height: ChunkedArray | None
    class_label_mask: np.ndarray  # (class, label): whether the label is of the class
    pool_shape: tuple[int, int]
    origin: tuple[int, int]  # the row and column of the tile's first cell in `labels`

    def read_window(self, window: Window) -> np.ndarray:
        """Return (band, row, column)."""
        values = np.empty((len(_CLASS_NAMES) + bool(self.height), *window.shape), np.float32)
        for subwindow in window.iter_subwindows(
            *(max(_READ_WINDOW_CELLS // cells, 1) for cells in self.pool_shape)
        ):
            cells = Window(*np.multiply(subwindow, self.pool_shape * 2).tolist()).translate(
                *self.origin
            )
            self._read_into(cells, values[:, *subwindow.to_slices(window)])
        return values

    def _read_into(self, window: Window, out: np.ndarray) -> None:
        labels = self.labels.read_window(window)
        planes = [
            _match_labels(labels, np.flatnonzero(members)) for members in self.class_label_mask
        ]
        if self.height:
            planes.append(self.height.read_window(window) * planes[0] * np.float32(HEIGHT_UNIT_M))
        count = self._sum_pools(labels != self.labels.fill_value)
        with np.errstate(invalid="ignore"):
            for plane, band in zip(planes, out, strict=True):
                np.divide(self._sum_pools(plane), count, out=band)

    def _sum_pools(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32, copy=False)
        return (
            values
            if self.pool_shape == (1, 1)
            else compute_block_sums(np.array(self.pool_shape), values)
        )


def _match_labels(labels: np.ndarray, selected_labels: np.ndarray) -> np.ndarray:
    return np.logical_or.reduce([labels == label for label in selected_labels.tolist()])


def open_cover(file: InputFile, read_options: SurfaceReadOptions) -> list[Tile]:
    """Read a result's legend and grid."""
    if read_options.is_elevation:
        raise UserError(
            t"{file} is a result, not a surface. To map districts from it, use "
            t"{Option('features', 'form')}."
        )
    run = read_run(file.location)
    label_map = LabelMap.from_run(file.location, run)
    check_labels_unedited(file.location, label_map)
    names = [normalise_class_name(entry.name or "") for entry in label_map.legend]
    members = np.equal.outer(_CLASS_NAMES, names)
    grid = label_map.grid
    if grid is None or not members.any(axis=1).all():
        raise UserError(
            f"{file} is not a map with the classes building and tree. Make one with "
            "`urbanchunks cover`, or name its clusters with `urbanchunks label`."
        )
    rows, columns = (
        max(int(_POOLED_CELL_M / cell + SNAP_TOLERANCE_CELLS), 1) for cell in grid.cell_m
    )
    labels = label_map.labels
    height = label_map.layers.get("height")
    aligned_window = grid.align_window(grid.full_window, rows, columns)
    side = _TILE_CELLS // rows * rows, _TILE_CELLS // columns * columns
    chunks = (
        labels.get_chunk_window(index).translate(-aligned_window.row, -aligned_window.column)
        for index in labels.chunk_indices
    )
    tiles = []
    for i, j in sorted(
        {tile_index for chunk in chunks for tile_index in chunk.iter_block_indices(*side)}
    ):
        part = Window(aligned_window.row + i * side[0], aligned_window.column + j * side[1], *side)
        part = part.intersect(aligned_window) or part
        arrays = labels.select_window_chunks(part), height and height.select_window_chunks(part)
        tiles.append(
            _build_tile(
                file, grid, part, LandcoverReader(*arrays, members, (rows, columns), part[:2])
            )
        )
    return [replace(tiles[0], notes=_describe_provenance(run)), *tiles[1:]]


def _describe_provenance(run: dict[str, Any]) -> tuple[str, ...]:
    """Return the provenance of the map's input data, and the assumptions of its ingest."""
    sources = run.get("sources", [])
    suffix = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
    source_notes = [f"The cover was mapped from {source}{suffix}." for source in sources[:1]]
    return (
        *source_notes,
        *(f"When it was ingested: {note}" for note in run.get("ingest_notes", ())),
    )


def _build_tile(file: InputFile, grid: Grid, window: Window, reader: LandcoverReader) -> Tile:
    pooled = grid.crop(window).coarsen(*reader.pool_shape)
    chunks = (
        grid.crop(reader.labels.get_chunk_window(index)).bounds
        for index in reader.labels.chunk_indices
    )
    return Tile(
        file,
        Affine(*pooled.affine),
        pooled.full_window.shape,
        grid.crs,
        (*_CLASS_NAMES, *["volume"] * bool(reader.height)),
        reader,
        data_windows=tuple(
            filter(
                None,
                (pooled.get_covering_window(box).intersect(pooled.full_window) for box in chunks),
            )
        ),
        is_preprocessed=True,
    )
