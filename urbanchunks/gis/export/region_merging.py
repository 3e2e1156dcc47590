"""Merging of connected components across chunk borders, with their vertex counts."""

import operator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from urbanchunks.engine.data import reduction
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex
from urbanchunks.gis.kernels.regions import label_regions

ChunkBorders = tuple[np.ndarray, ...]  # a value for each cell along the top, bottom, left and right
_TOP, _BOTTOM, _LEFT, _RIGHT = range(4)


def get_borders(cells: np.ndarray) -> ChunkBorders:
    """Return the cells along a chunk's four sides."""
    return cells[0], cells[-1], cells[:, 0], cells[:, -1]


@dataclass(frozen=True)
class _ChunkComponents:
    """The connected components that touch the borders of one chunk."""

    borders: ChunkBorders  # indices into `labels` and `vertex_counts`, or -1
    labels: np.ndarray
    vertex_counts: np.ndarray
    interior_component_count: int
    total_vertex_count: int


@dataclass(frozen=True)
class BorderComponents:
    """The connected components that touch any chunk border, with ids global to the map."""

    # By chunk, in row-major order; -1 where there is no label.
    borders_by_chunk: dict[ChunkIndex, ChunkBorders]
    vertex_counts: np.ndarray  # of each region's outline, as an upper bound
    first_chunk_positions: np.ndarray  # the position of its first chunk in `borders_by_chunk`
    last_chunk_positions: np.ndarray
    component_count: int  # including components interior to a chunk
    max_chunk_vertices: int  # the maximum in any chunk

    @classmethod
    def from_labels(cls, labels: ChunkedArray, k: int) -> BorderComponents:
        """Label the components of every chunk, and merge those that are adjacent."""
        indices = labels.chunk_indices
        chunk_components: list[_ChunkComponents] = reduction.reduce_chunks(
            "find-regions",
            [labels.get_chunk_id(index) for index in indices],
            partial(_find_chunk_components, labels, k),
            operator.add,
            chunk_bytes=8 * labels.chunk_bytes,
        )
        counts = [len(entry.labels) for entry in chunk_components]
        starts = np.cumsum([0, *counts]).tolist()
        parts = {
            index: tuple(np.where(side < 0, -1, side + start) for side in entry.borders)
            for index, entry, start in zip(indices, chunk_components, starts, strict=False)
        }
        count, component_ids = _merge_components(
            parts, np.concatenate([entry.labels for entry in chunk_components])
        )
        chunk = np.repeat(np.arange(len(chunk_components)), counts)
        first = np.full(count, len(chunk_components))
        last = np.zeros(count, int)
        np.minimum.at(first, component_ids, chunk)
        np.maximum.at(last, component_ids, chunk)
        lookup = np.append(component_ids, -1).astype(np.int32)
        return cls(
            borders_by_chunk={
                index: tuple(lookup[side] for side in sides) for index, sides in parts.items()
            },
            vertex_counts=np.bincount(
                component_ids,
                np.concatenate([entry.vertex_counts for entry in chunk_components]),
                count,
            ),
            first_chunk_positions=first,
            last_chunk_positions=last,
            component_count=count
            + sum(entry.interior_component_count for entry in chunk_components),
            max_chunk_vertices=max(entry.total_vertex_count for entry in chunk_components),
        )

    def get_halo(self, chunk_index: ChunkIndex) -> ChunkBorders:
        """Return the component ids adjacent to a chunk. Top and bottom include the corners."""
        (i, j) = chunk_index
        (top, _, left, _) = self.borders_by_chunk[chunk_index]

        def get_neighbour_border(
            row_offset: int, column_offset: int, side: int, size: int
        ) -> np.ndarray:
            sides = self.borders_by_chunk.get((i + row_offset, j + column_offset))
            return sides[side] if sides else np.full(size, -1, np.int32)

        rows = (
            np.r_[
                get_neighbour_border(row_offset, -1, side, 1)[-1],
                get_neighbour_border(row_offset, 0, side, len(top)),
                get_neighbour_border(row_offset, 1, side, 1)[0],
            ]
            for row_offset, side in ((-1, _BOTTOM), (1, _TOP))
        )
        return (
            *rows,
            get_neighbour_border(0, -1, _RIGHT, len(left)),
            get_neighbour_border(0, 1, _LEFT, len(left)),
        )


def _find_chunk_components(labels: ChunkedArray, k: int, chunk_id: int) -> list[_ChunkComponents]:
    regions, component_labels, vertex_counts = label_regions(
        labels.read_window(labels.get_chunk_window(labels.get_chunk_index(chunk_id))), k
    )
    touching = np.setdiff1d(np.concatenate(get_borders(regions)), [-1])
    border_indices = np.full(len(component_labels) + 1, -1, np.int32)
    border_indices[touching] = np.arange(len(touching))
    sides = tuple(border_indices[side] for side in get_borders(regions))
    interior_count = len(component_labels) - len(touching)
    return [
        _ChunkComponents(
            sides,
            component_labels[touching],
            vertex_counts[touching],
            interior_count,
            int(vertex_counts.sum()),
        )
    ]


def _merge_components(
    borders_by_chunk: dict[ChunkIndex, ChunkBorders], labels: np.ndarray
) -> tuple[int, np.ndarray]:
    """Return the merged component count, and the component id of each fragment."""
    pairs = [np.empty((2, 0), np.int32)]
    for (i, j), sides in borders_by_chunk.items():
        for neighbour, side, opposite_side in (
            ((i + 1, j), _BOTTOM, _TOP),
            ((i, j + 1), _RIGHT, _LEFT),
        ):
            if neighbour in borders_by_chunk:
                pair = np.stack([sides[side], borders_by_chunk[neighbour][opposite_side]])
                pair = pair[:, (pair >= 0).all(axis=0)]
                pairs.append(pair[:, labels[pair[0]] == labels[pair[1]]])
    ends = np.hstack(pairs)
    adjacency = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (len(labels),) * 2)
    count, component_ids = connected_components(adjacency, directed=False)
    return count, component_ids
