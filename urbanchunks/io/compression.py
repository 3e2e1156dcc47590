"""Chooses whether a store's features are compressed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.encoding import Compression, create_codec
from urbanchunks.options.features import CompressionMode

# Uncompressed chunks are memory-mapped, which is faster unless compression saves much of the I/O.
_MIN_AUTO_BYTES = 256 << 20
_MAX_AUTO_SIZE_FRACTION = 1 / 2
_MAX_AUTO_BYTES_PER_VALUE = 0.75  # decompression takes time in proportion to this
_SIZE_MARGIN = 1.5  # other chunks may compress less than the trial

type TrialReader = Callable[[], np.ndarray]  # returns valid samples, as (rows, features)


def get_requested_compression(mode: CompressionMode) -> Compression | None:
    """Return the codec that `mode` names, or None for "auto" and "none"."""
    return mode if mode not in ("auto", "none") else None


def choose_compression(
    array: ChunkedArray,
    size_bytes: int,
    mode: CompressionMode,
    trial_readers: Sequence[TrialReader],
    stage_runner: StageRunner,
) -> tuple[ChunkedArray, int]:
    """Return `array` with its compression, and its estimated size. `size_bytes` is uncompressed."""
    compression = get_requested_compression(mode)
    if mode == "none" or size_bytes < _MIN_AUTO_BYTES:
        return replace(array, compression=compression), size_bytes
    measure = partial(_measure_sizes, array, compression or "lz4")
    sizes = stage_runner.run_stage("try-compression", measure, trial_readers, array.dtype[1:])
    compressed_bytes, raw_bytes = np.sum(sizes, axis=0).tolist()
    fraction = compressed_bytes / raw_bytes if raw_bytes else 1
    max_fraction = min(
        _MAX_AUTO_SIZE_FRACTION, _MAX_AUTO_BYTES_PER_VALUE / np.dtype(array.dtype).itemsize
    )
    if not compression and fraction > max_fraction:
        return array, size_bytes
    estimated_bytes = int(size_bytes * min(1, _SIZE_MARGIN * fraction))
    return replace(array, compression=compression or "lz4"), estimated_bytes


def _measure_sizes(
    array: ChunkedArray, compression: Compression, read_trial: TrialReader
) -> tuple[int, int]:
    is_by_feature = (array.order == "F") == (len(array.shape) == 2)
    values = np.asarray(read_trial(), array.dtype).ravel("F" if is_by_feature else "C")
    return len(create_codec(compression).encode(values)), values.nbytes
