"""The passes of the land-cover classifier over the chunks of a store's layers."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from urbanchunks.engine.data import reduction
from urbanchunks.engine.runtime.allocator import raise_mmap_threshold
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex, get_fill_value
from urbanchunks.engine.storage.grid import Window
from urbanchunks.gis.landcover.classifier import BUILDING_LABEL, NODATA_LABEL, LandcoverClassifier
from urbanchunks.gis.landcover.network_scorer import CROWN_INPUTS_BY_SURVEY_TYPE
from urbanchunks.gis.point_lookup import group_cells_by_chunk

SurfaceArrays = Mapping[str, ChunkedArray]

LAND_COVER_MEMORY = MemoryEstimate(task_bytes=120 * MB, driver_bytes=20 * MB)
_MAX_SAMPLED_CHUNKS = 32
# A smaller fraction of multiple returns means that few files have the counts.
_MIN_MULTIPLE_RETURN_FRACTION = 0.005
_DECIMETRES_PER_METRE = 10


def sample_chunk_ids(array: ChunkedArray) -> list[int]:
    """Return evenly spaced ids of the non-empty chunks of `array`."""
    chunk_ids = list(map(array.get_chunk_id, array.chunk_indices))
    positions = np.linspace(0, len(chunk_ids) - 1, min(len(chunk_ids), _MAX_SAMPLED_CHUNKS))
    return [chunk_ids[round(position)] for position in positions]


def detect_survey_type(layers: SurfaceArrays) -> str:
    """Return the most informative survey type that `layers` supports."""
    if returns := layers.get("multiple_returns"):
        total, count = reduction.reduce_chunks(
            "count-returns",
            sample_chunk_ids(layers["elevation"]),
            partial(_sum_valid_cells, returns),
            operator.add,
            chunk_bytes=returns.chunk_bytes,
        )
        if total and total >= _MIN_MULTIPLE_RETURN_FRACTION * count:
            return "returns"
    return "depths" if "lowest" in layers else "surface"


def _sum_valid_cells(layer: ChunkedArray, chunk_id: int) -> np.ndarray:
    cells = layer.read_window(layer.get_chunk_window(layer.get_chunk_index(chunk_id)))
    return np.array([np.nansum(cells, dtype=float), np.isfinite(cells).sum()])


@dataclass(frozen=True)
class ChunkClassifier:
    """Applies `classifier` to a store's `layers`, a chunk at a time."""

    classifier: LandcoverClassifier
    layers: SurfaceArrays
    footprint_mask: ChunkedArray | None = None  # its cells are buildings

    def classify_chunk(self, chunk_index: ChunkIndex) -> dict[str, np.ndarray]:
        """Return a chunk's labels, and its heights above ground in decimetres."""
        window = self.layers["elevation"].get_chunk_window(chunk_index)
        labels, height_m = self.classifier.classify_window(self._read_window, window)
        if self.footprint_mask:
            is_footprint = self.footprint_mask.read_window(window).view(bool)
            labels[is_footprint & (labels != NODATA_LABEL)] = BUILDING_LABEL
        missing = get_fill_value("<u2")
        decimetres = np.clip(height_m * _DECIMETRES_PER_METRE + 0.5, 0, missing - 1)
        return {"labels": labels, "height": np.fmin(decimetres, missing).astype(np.uint16)}

    def measure_coverage(self, mask: ChunkedArray) -> float:
        """Return the fraction of the building cells that are in `mask`, in a sample of chunks."""
        covered_count, building_count = reduction.reduce_chunks(
            "count-covered-buildings",
            sample_chunk_ids(self.layers["elevation"]),
            partial(self._count_covered_buildings, mask),
            operator.add,
            chunk_bytes=LAND_COVER_MEMORY.task_bytes,
        )
        return float(covered_count / max(building_count, 1))

    def _count_covered_buildings(self, mask: ChunkedArray, chunk_id: int) -> np.ndarray:
        index = mask.get_chunk_index(chunk_id)
        is_building = self.classify_chunk(index)["labels"] == BUILDING_LABEL
        is_covered = mask.read_window(mask.get_chunk_window(index))[is_building]
        return np.array([np.count_nonzero(is_covered), len(is_covered)])

    def read_crown_inputs(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the crown network's (input, cell) values, for at least one cell on the grid."""
        cells = self.layers["elevation"]
        groups = {
            cells.get_chunk_id(chunk_index): indices
            for chunk_index, indices, _ in group_cells_by_chunk(cells, rows, columns)
        }
        parts = reduction.reduce_chunks(
            "read-training-inputs",
            list(groups),
            partial(self._read_chunk_inputs, {i: (rows[g], columns[g]) for i, g in groups.items()}),
            operator.or_,
            chunk_bytes=LAND_COVER_MEMORY.task_bytes,
        )
        order = np.argsort(np.concatenate(list(groups.values())))
        return np.hstack([parts[chunk_id] for chunk_id in groups])[:, order]

    def _read_chunk_inputs(
        self, cells_by_chunk: Mapping[int, tuple[np.ndarray, np.ndarray]], chunk_id: int
    ) -> dict[int, np.ndarray]:
        rows, columns = cells_by_chunk[chunk_id]
        window = Window(
            *map(int, (rows.min(), columns.min(), np.ptp(rows) + 1, np.ptp(columns) + 1))
        )
        features = self.classifier.read_features(self._read_window, window)
        indices = self.classifier.upsample_to_window(window, np.arange(math.prod(features.shape)))
        names = CROWN_INPUTS_BY_SURVEY_TYPE[self.classifier.survey_type]
        cell_indices = indices[rows - window.row, columns - window.column]
        return {chunk_id: features.gather_inputs(names, cell_indices)}

    def _read_window(self, name: str, window: Window) -> np.ndarray:
        raise_mmap_threshold()
        return self.layers[name].read_window(window)
