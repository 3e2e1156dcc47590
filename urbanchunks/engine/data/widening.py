"""Describes narrow or packed values to the kernels, which compute in float32."""

import numpy as np

from urbanchunks.engine.kernels import widening
from urbanchunks.engine.kernels.narrow_rows import NarrowRows, Rows
from urbanchunks.engine.runtime.allocator import raise_mmap_threshold
from urbanchunks.engine.storage.encoding import PACKED_NODATA, Packing
from urbanchunks.engine.storage.row_reader import is_narrow_dtype


def decode_rows(stored: np.ndarray, packing: Packing | None = None) -> Rows:
    """Return the rows that `stored` represents, which is itself unless it is narrow."""
    if not is_narrow_dtype(stored.dtype):
        return stored
    raise_mmap_threshold()
    if packing:
        return NarrowRows(
            stored, (widening.WORDS, 0, PACKED_NODATA, packing.scale_factor, packing.add_offset)
        )
    if stored.dtype.kind == "f":
        return NarrowRows(stored, (widening.HALVES, 0, -1, 1.0, 0.0))
    encoding = widening.BYTES if stored.itemsize == 1 else widening.WORDS
    minimum = np.iinfo(stored.dtype).min
    return NarrowRows(stored, (encoding, -minimum, -1, 1.0, float(minimum)))
