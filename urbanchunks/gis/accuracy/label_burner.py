"""Writes the classes of reference data as labels on the map's grid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Window

# A window of the map, the mask of its cells that have a class, and those cells' codes.
type WindowCodes = tuple[Window, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class LabelBurner:
    """Burns codes into `target`, where a cell that has none keeps the fill value."""

    target: ChunkedArray
    label_by_code: Mapping[int, int]

    def burn_codes(self, window: Window, parts: Iterable[WindowCodes]) -> int:
        """Update the whole chunks that `window` consists of, and return how many were written.

        Concurrent calls must not share a chunk.
        """
        target = self.target
        known_codes, known_labels = np.array(sorted(self.label_by_code.items())).T
        labels = target.read_window(window)
        for part, has_code, codes in parts:
            indices = np.searchsorted(known_codes, codes).clip(max=len(known_codes) - 1)
            labels[part.to_slices(window)][has_code] = np.where(
                known_codes[indices] == codes, known_labels[indices], target.fill_value
            )
        chunk_indices = list(window.iter_block_indices(*target.chunks))
        for index in chunk_indices:
            target.write_chunk(index, labels[target.get_chunk_window(index).to_slices(window)])
        return len(chunk_indices)
