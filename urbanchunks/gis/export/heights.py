"""Heights above ground and elevations for the cells of a result."""

import operator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from urbanchunks.engine.data import reduction
from urbanchunks.engine.storage.chunk_order import order_chunk_ids
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkInfo
from urbanchunks.engine.storage.encoding import Packing
from urbanchunks.engine.storage.grid import Window
from urbanchunks.engine.storage.label_map import HEIGHT_UNIT_M, LabelMap
from urbanchunks.engine.storage.store import Store

_DECIMETRE_PACKING = Packing(HEIGHT_UNIT_M, 0.0, "m")


def get_height_layer(label_map: LabelMap) -> ChunkedArray | None:
    """Return a result's own heights, if it has any, as an array whose windows are in metres."""
    layer = label_map.layers.get("height")
    return layer and replace(layer, packing=_DECIMETRE_PACKING)


def add_elevation_layer(label_map: LabelMap, store: Store | None) -> LabelMap:
    """Copy the store's elevations into a map that has heights, so that `change` needs no store."""
    if not (store and (height := get_height_layer(label_map))):
        return label_map
    root = height.location.rpartition("/")[0]
    copy = ChunkedArray(f"{root}/elevation", height.shape, height.chunks)
    chunk_infos = reduction.reduce_chunks(
        "copy-elevations",
        order_chunk_ids(height, height.chunk_indices),
        partial(_copy_chunk, store.arrays["elevation"], copy),
        operator.add,
        chunk_bytes=copy.chunk_bytes,
    )
    layers = label_map.layers | {"elevation": copy.with_chunk_infos(chunk_infos)}
    return replace(label_map, layers=layers)


def _copy_chunk(source: ChunkedArray, target: ChunkedArray, chunk_id: int) -> list[ChunkInfo]:
    index = target.get_chunk_index(chunk_id)
    values = source.read_window(target.get_chunk_window(index))
    return [target.write_chunk(index, values, int(np.isfinite(values).sum()))]


@dataclass(frozen=True)
class HeightReader:
    """Reads heights from a result's `height` layer, or else as `elevation` minus `ground`."""

    height: ChunkedArray | None
    elevation: ChunkedArray | None
    ground: ChunkedArray | None

    @classmethod
    def from_label_map(cls, label_map: LabelMap, store: Store | None) -> HeightReader | None:
        """Return a result's heights, or None if it has none and its store cannot give them."""
        layers = store.arrays if store and store.grid == label_map.grid else {}
        if height := get_height_layer(label_map):
            return cls(height, None, layers.get("ground"))
        return cls(None, layers["elevation"], layers["ground"]) if "ground" in layers else None

    def subset_to_window(self, window: Window) -> HeightReader:
        """Return a reader with only the chunks under `window`, which is cheap to serialise."""
        arrays = self.height, self.elevation, self.ground
        return HeightReader(*(array and array.select_window_chunks(window) for array in arrays))

    def read_window(self, window: Window) -> np.ndarray:
        """Return metres above the ground, with NaN where they are unknown."""
        if self.height:
            return self.height.read_window(window)
        assert self.elevation and self.ground
        return np.asarray(
            np.maximum(self.elevation.read_window(window) - self.ground.read_window(window), 0)
        )
