"""The `Samples` of a store, a `.npy` file or a zarr array."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from urbanchunks.engine.data.samples import Chunk, ReaderSamples, StoreFastPath
from urbanchunks.engine.data.widening import decode_rows
from urbanchunks.engine.kernels.narrow_rows import Rows
from urbanchunks.engine.limits import choose_memory_order
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.encoding import Packing
from urbanchunks.engine.storage.source import SampleSource


def _read_chunk(
    read_stored: Callable[[int], np.ndarray],
    packing: Packing | None,
    weights: ChunkedArray | None,
    chunk_id: int,
) -> Chunk:
    rows = decode_rows(read_stored(chunk_id), packing)
    return Chunk(chunk_id, rows, weights.read_chunk((chunk_id,))[: len(rows)] if weights else None)


def _iter_mapped_blocks(features: ChunkedArray, n_features: int, chunk_id: int) -> Iterator[Rows]:
    for block in features.iter_chunk_blocks(features.get_chunk_index(chunk_id), n_features):
        yield decode_rows(block, features.packing)


def _iter_whole_chunk(read_chunk: Callable[[int], Chunk], chunk_id: int) -> Iterator[Rows]:
    yield read_chunk(chunk_id).rows


def open_samples(source: SampleSource) -> ReaderSamples:
    """Return the `ReaderSamples` that read `source`, with its scale and weights."""
    scale = source.features.scale
    weights = source.store.arrays.get("weights") if source.store else None
    read_chunk = partial(_read_chunk, source.read_chunk, source.packing, weights)
    iter_blocks = partial(_iter_whole_chunk, read_chunk)
    if source.store and source.chunk_copy_count == 1 and choose_memory_order(len(scale)) == "C":
        iter_blocks = partial(_iter_mapped_blocks, source.store.sample_array, len(scale))
    sketch = source.store.sketch if source.store else {}
    fast_path = StoreFastPath(read_chunk, len(source.chunk_ids), iter_blocks, sketch)
    return ReaderSamples(
        n_features=len(scale),
        dtype=source.dtype,
        chunk_ids=np.array(source.chunk_ids),
        scale=np.array(scale),
        imputed_values=source.features.preprocessing.imputed_value_by_column,
        read_chunk=read_chunk,
        fast_path=fast_path,
        chunk_bytes=source.chunk_rows * len(scale) * source.dtype.itemsize,
    )
