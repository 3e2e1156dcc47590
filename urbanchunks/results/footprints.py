"""Known building footprints, as a mask on the map's grid."""

from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.gis.accuracy.label_burner import LabelBurner
from urbanchunks.gis.accuracy.polygon_windows import build_feature_table, iter_window_polygons
from urbanchunks.gis.readers.feature_batches import MIN_BATCH_BYTES, FeatureSpool
from urbanchunks.gis.readers.polygons import open_map_polygons


@dataclass(frozen=True)
class Footprints:
    """The polygons of a layer, spooled to disk."""

    location: str
    grid: Grid
    spool: FeatureSpool

    @classmethod
    def read(cls, location: str, grid: Grid, layer_name: str | None) -> Footprints:
        """Read a vector file's polygons, and reproject them to the CRS of `grid`."""
        spool = FeatureSpool()
        with open_map_polygons(location, grid, layer_name) as (_, batches):
            for batch in batches:
                shapes = batch.geometries
                spool.append_table(build_feature_table(shapes, np.zeros(len(shapes), int), grid))
        return cls(location, grid, spool)

    @property
    def _batch_bytes(self) -> int:
        return MIN_BATCH_BYTES + self.spool.max_feature_bytes

    def estimate_memory(self) -> MemoryEstimate:
        """Return the memory that `write_mask` needs."""
        return MemoryEstimate(0, 2 * self._batch_bytes + 20 * MB)

    def describe_use(self, coverage: float) -> str:
        """Return the sentence for a result's corrections."""
        return (
            f"The cells in the footprints of {self.location} are buildings. They held "
            f"{coverage:.0%} of the building area that was detected without them."
        )

    def write_mask(self, location: str, cells: ChunkedArray) -> ChunkedArray:
        """Write an array chunked like `cells`, with 1 where a cell's centre is in a footprint."""
        mask = ChunkedArray(location, cells.shape, cells.chunks, "|u1", fill_value=0)
        filesystem.remove(location)  # an interrupted run's
        burner, codes = LabelBurner(mask, {0: 1}), np.zeros(1, np.int32)
        for polygons in iter_window_polygons(
            self.spool, codes, self.grid, cells, self._batch_bytes
        ):
            polygons.burn_labels(burner)
        return mask
