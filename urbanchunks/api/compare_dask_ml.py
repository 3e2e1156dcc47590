"""dask-ml's KMeans as one of a comparison's methods.

dask-ml supports neither missing values nor feature scales. Each chunk is therefore cleaned and
scaled once, before timing starts, and then loaded as the other methods load the store's chunks.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from urbanchunks.engine.clustering.centres import CentreParameters
from urbanchunks.engine.clustering.iteration import FitResult
from urbanchunks.engine.clustering.memory_estimates import estimate_clustering_memory
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.data.samples import Chunk, ReaderSamples, Samples
from urbanchunks.engine.runtime import scheduling
from urbanchunks.engine.runtime.memory import MemoryEstimate
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.source import SampleSource

METHOD_NAME = "dask-ml"
CLEANING_COPIES = 2  # of a chunk: its valid rows, and those scaled
_FIT_COPIES = 6  # of each chunk in flight, as measured


@dataclass(frozen=True)
class CleanChunk:
    """A chunk's valid rows, scaled."""

    chunk_id: int
    row_count: int
    location: str | None  # of a copy, or None if the chunk needed no cleaning


def estimate_fit_memory(source: SampleSource, k: int) -> MemoryEstimate:
    """Return the estimated memory use of dask-ml's fit."""
    return estimate_clustering_memory(
        replace(source, chunk_copy_count=_FIT_COPIES), METHODS["kmeans"], k
    )


def write_clean_chunks(samples: Samples, directory: str) -> list[CleanChunk]:
    """Copy into `directory` the chunks that need cleaning, and list all that have valid rows."""
    clean = partial(_write_clean_chunk, samples.scale_factors, samples.dtype, directory)
    return samples.reduce("clean-chunks", clean, operator.add)


def _write_clean_chunk(
    factors: np.ndarray, dtype: np.dtype, directory: str, chunk: Chunk
) -> list[CleanChunk]:
    valid, path = np.isfinite(chunk.values).all(axis=1), None
    if not valid.any():
        return []
    if not (valid.all() and (factors == 1).all() and chunk.values.dtype == dtype):
        path = f"{directory}/clean-{chunk.chunk_id}"
        values = np.ascontiguousarray(chunk.values[valid] * factors.astype(dtype), dtype)
        filesystem.write_bytes(path, values.ravel().view(np.uint8).data)
    return [CleanChunk(chunk.chunk_id, int(valid.sum()), path)]


def _load_clean_chunk(
    read_chunk: Callable[[int], Chunk], dtype: np.dtype, chunk: CleanChunk
) -> np.ndarray:
    if chunk.location is None:
        return read_chunk(chunk.chunk_id).values
    return filesystem.read_byte_array(chunk.location).view(dtype).reshape(chunk.row_count, -1)


def build_fitter(
    samples: ReaderSamples, chunks: list[CleanChunk]
) -> Callable[[FitOptions], tuple[FitResult[CentreParameters], int]]:
    """Compile dask-ml's kernel, and return a function that returns its fit and pass count."""
    import dask
    import dask.array as da
    from dask_ml.cluster import KMeans

    dtype, factors = samples.dtype, samples.scale_factors
    KMeans(2, random_state=0).fit(np.random.default_rng(0).random((99, 2)).astype(dtype))
    load = partial(_load_clean_chunk, samples.read_chunk, dtype)
    blocks = [
        da.from_delayed(
            dask.delayed(partial(load, chunk))(), (chunk.row_count, len(factors)), dtype
        )
        for chunk in chunks
    ]

    def run(options: FitOptions) -> tuple[FitResult[CentreParameters], int]:
        init = "k-means||" if options.init is None else (options.init * factors).astype(dtype)
        model = KMeans(options.k, init=init, max_iter=options.max_iter, random_state=options.seed)
        model.set_params(tol=model.tol if options.tol is None else options.tol)
        # dask-ml calls `compute` itself.
        with dask.config.set(scheduler=scheduling.get_scheduler().compute_graph):
            model.fit(da.concatenate(blocks))
        centres, converged = model.cluster_centers_ / factors, model.n_iter_ < options.max_iter
        return FitResult(CentreParameters(centres), np.nan, model.n_iter_, converged), model.n_iter_

    return run
