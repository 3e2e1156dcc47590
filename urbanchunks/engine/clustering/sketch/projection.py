"""The sketch: every sample's principal coordinates and residual, in chunks of their own."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, reduce

import numpy as np

from urbanchunks.engine.clustering.sketch.basis import (
    COMPONENT_COUNTS,
    MIN_VARIANCE_MARGIN,
    PcaBasis,
)
from urbanchunks.engine.clustering.sketch.row_sample import (
    RowSample,
    get_sampling_probability,
    to_weighted_sample,
)
from urbanchunks.engine.clustering.weighted_sample import WeightedSample
from urbanchunks.engine.data import reduction
from urbanchunks.engine.data.samples import Chunk, ReaderSamples, Samples
from urbanchunks.engine.limits import SKETCH_CHUNK_BYTES, SKETCH_FEATURES, TYPICAL_CORE_COUNT
from urbanchunks.engine.storage.chunk_cache import read_cached
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkInfo

# A sketch is at most a quarter of the samples' size. Under these sizes, passes are cheap anyway.
_MIN_COMPRESSION_RATIO = 4
_MIN_ROWS = 32768
_PROBE_ROWS = 512  # enough to see that a spectrum is flat, in a few milliseconds


def is_large_enough_to_sketch(n_features: int, n_samples: float) -> bool:
    """Return whether `n_features` and `n_samples` are large enough to benefit from a sketch."""
    return n_features >= SKETCH_FEATURES and n_samples >= _MIN_ROWS


def fit_sketch_basis(
    sample: WeightedSample, seed: int, *, is_approximate: bool = False
) -> PcaBasis:
    """Return as many principal directions as a sketch of these points may have."""
    count = max(c for c in COMPONENT_COUNTS if c * _MIN_COMPRESSION_RATIO <= sample.values.shape[1])
    sample = sample.subsample(_PROBE_ROWS) if is_approximate else sample
    return PcaBasis.from_sample(sample, count, np.random.default_rng([seed, 5]))


@dataclass(frozen=True, kw_only=True)
class Sketch:
    """A matrix with a row for each sample: its coordinates, its residual, and any weight."""

    basis: PcaBasis
    dtype: np.dtype
    chunk_groups: list[np.ndarray]  # the source chunk IDs in each sketch chunk
    load_chunk: Callable[[int], np.ndarray]
    row_sample: WeightedSample | None  # absent from stores of format version 2
    rows_per_source_chunk: int = 0  # padded rows per source chunk, or 0 if it varies
    is_in_memory: bool = False  # only this process can read it

    def to_samples(self, *, with_residual: bool) -> ReaderSamples:
        """Return the sketch as `ReaderSamples`. K-Means does not need the residual."""
        return ReaderSamples(
            n_features=self.basis.n_components + with_residual,
            dtype=self.dtype,
            chunk_ids=np.arange(len(self.chunk_groups)),
            has_residual=with_residual,
            read_chunk=partial(
                _read_sketch_chunk, self.load_chunk, self.basis.n_components, with_residual
            ),
            chunk_bytes=SKETCH_CHUNK_BYTES,
            is_lightweight=True,
            is_in_memory=self.is_in_memory,
        )

    def sum_squared_residuals(self) -> float:
        """Return the part of the objective that no centres within the directions can lower."""
        return self.to_samples(with_residual=True).reduce(
            "sum-residuals", _sum_squared_residuals, operator.add
        )


def _read_sketch_chunk(
    load_chunk: Callable[[int], np.ndarray], n_components: int, with_residual: bool, chunk_id: int
) -> Chunk:
    """Return a chunk's components, its residual if `with_residual`, and any sample weights."""
    matrix = load_chunk(chunk_id)
    weights = matrix[:, -1] if matrix.shape[1] > n_components + 1 else None
    return Chunk(chunk_id, matrix[:, : n_components + with_residual], weights)


def _sum_squared_residuals(chunk: Chunk) -> float:
    squared = chunk.values[:, -1] ** 2
    return float(np.nansum(squared if chunk.weights is None else squared * chunk.weights))


def _group_chunks(chunk_ids: np.ndarray, part_bytes: int) -> list[np.ndarray]:
    """Return about a multiple of `TYPICAL_CORE_COUNT` groups, so that the cores finish together."""
    max_group_size = max(1, SKETCH_CHUNK_BYTES // max(part_bytes, 1))
    group_size = math.ceil(
        len(chunk_ids)
        / (math.ceil(len(chunk_ids) / max_group_size / TYPICAL_CORE_COUNT) * TYPICAL_CORE_COUNT)
    )
    return [chunk_ids[start : start + group_size] for start in range(0, len(chunk_ids), group_size)]


@dataclass(frozen=True)
class _ProjectedPart[T]:
    """The projections or the `ChunkInfo` of some chunks, and a sample of their rows."""

    items: list[T]
    row_sample: RowSample

    def __add__(self, other: _ProjectedPart[T]) -> _ProjectedPart[T]:
        return _ProjectedPart(self.items + other.items, self.row_sample + other.row_sample)


@dataclass(frozen=True)
class Projector:
    """Projects the chunks of about `n_samples` samples onto `basis`, and draws their row sample."""

    basis: PcaBasis
    dtype: np.dtype
    n_samples: float
    cache_key: str | None = None  # if set, a chunk is projected once in each job and process

    def __call__(self, chunk: Chunk) -> _ProjectedPart[np.ndarray]:
        """Project `chunk`."""
        return self.project_lazily(lambda: chunk, chunk.chunk_id)

    def project_lazily(
        self, read_chunk: Callable[[], Chunk], chunk_id: int
    ) -> _ProjectedPart[np.ndarray]:
        """Project a chunk, which is not read if its projection is cached."""
        compute = cache(lambda: self._compute_arrays(read_chunk()))

        def get_array(index: int) -> np.ndarray:
            key = self.cache_key, chunk_id, index
            return (
                read_cached(key, lambda: compute()[index]) if self.cache_key else compute()[index]
            )

        part, uniform_rows, outliers, scores = map(get_array, range(4))
        return _ProjectedPart([part], RowSample((uniform_rows,), outliers, scores))

    def _compute_arrays(self, chunk: Chunk) -> tuple[np.ndarray, ...]:
        part = self.basis.project_rows(chunk.rows, self.dtype)
        probability = get_sampling_probability(len(self.basis.mean), self.dtype, self.n_samples)
        sample = RowSample.from_chunk(chunk, part[:, -1], probability)
        if chunk.weights is not None:
            part = np.vstack([part.T, chunk.weights], dtype=self.dtype).T
        return part, *sample.uniform_parts, sample.outliers, sample.outlier_scores


def _concatenate_padded(parts: list[np.ndarray], rows_per_part: int) -> np.ndarray:
    """Concatenate `parts` vertically, each padded with NaN rows to `rows_per_part`."""
    ends = np.cumsum([0] + [rows_per_part or len(part) for part in parts])
    joined = np.full((ends[-1], parts[0].shape[1]), np.nan, parts[0].dtype, "F")
    for start, part in zip(ends, parts, strict=False):
        joined[start : start + len(part)] = part
    return joined


def build_sketch_in_memory(samples: Samples, basis: PcaBasis, n_samples: float) -> Sketch:
    """Sketch about `n_samples` samples in one pass, into this process's memory."""
    projected = samples.reduce("sketch", Projector(basis, samples.dtype, n_samples), operator.add)
    parts = projected.items
    row_sample = to_weighted_sample(projected.row_sample.to_matrix(), basis.factors)
    rows_per_chunk = max(map(len, parts)) if isinstance(samples, ReaderSamples) else 0
    groups = _group_chunks(samples.chunk_ids, max(part.nbytes for part in parts))
    chunks = []
    for group in groups:
        chunks.append(_concatenate_padded(parts[: len(group)], rows_per_chunk))
        del parts[: len(group)]
    return Sketch(
        basis=basis.measure_omitted_variance(row_sample),
        row_sample=row_sample,
        dtype=samples.dtype,
        chunk_groups=groups,
        load_chunk=chunks.__getitem__,
        rows_per_source_chunk=rows_per_chunk,
        is_in_memory=True,
    )


def write_sketch(
    samples: ReaderSamples, projector: Projector, location: str
) -> dict[str, ChunkedArray]:
    """Sketch `samples` in one pass, into three arrays in `location`."""
    basis = projector.basis
    first = samples.read_chunk(int(samples.chunk_ids[0]))  # only the last chunk may be shorter
    rows_per_chunk = len(first.rows)
    columns = basis.n_components + 1 + (first.weights is not None)
    groups = _group_chunks(samples.chunk_ids, rows_per_chunk * columns * samples.dtype.itemsize)
    shape = (len(samples.chunk_ids) * rows_per_chunk, columns)
    chunks = (len(groups[0]) * rows_per_chunk, columns)
    rows = ChunkedArray(f"{location}/sketch", shape, chunks, samples.dtype.str, "F")
    written = reduction.reduce_chunks(
        "sketch",
        range(len(groups)),
        partial(_write_chunk_group, samples, projector, groups, rows),
        operator.add,
        chunk_bytes=samples.chunk_bytes * len(groups[0]),
        is_in_memory=samples.is_in_memory,
    )
    chunk_infos, sampled_rows = written.items, written.row_sample.to_matrix()
    del written
    basis = basis.measure_omitted_variance(to_weighted_sample(sampled_rows, basis.factors))
    return {
        "sketch": rows.with_chunk_infos(chunk_infos),
        "sketch_basis": _write_matrix(f"{location}/sketch_basis", basis.to_matrix()),
        "sketch_sample": _write_matrix(f"{location}/sketch_sample", sampled_rows),
    }


def _write_matrix(location: str, matrix: np.ndarray) -> ChunkedArray:
    array = ChunkedArray(location, matrix.shape, matrix.shape, matrix.dtype.str)
    return array.with_chunk_infos([array.write_chunk((0, 0), matrix)])


def _write_chunk_group(
    samples: ReaderSamples,
    projector: Projector,
    chunk_groups: list[np.ndarray],
    sketch_array: ChunkedArray,
    chunk_id: int,
) -> _ProjectedPart[ChunkInfo]:
    parts = (
        projector.project_lazily(partial(samples.read_chunk, source_id), source_id)
        for source_id in chunk_groups[chunk_id].tolist()
    )
    projected = reduce(operator.add, parts)
    values = _concatenate_padded(projected.items, sketch_array.chunks[0] // len(chunk_groups[0]))
    return _ProjectedPart([sketch_array.write_chunk((chunk_id, 0), values)], projected.row_sample)


def build_checked_sketch(
    build: Callable[[PcaBasis], Sketch], basis: PcaBasis, k: int, seed: int
) -> Sketch:
    """Return `build(basis)`, or build it again if the pilot behind `basis` was unrepresentative."""
    sketch = build(basis)
    # The pilot is representative if it underestimated the omitted variance by less than the margin.
    is_representative = sketch.basis.variances[-1] <= MIN_VARIANCE_MARGIN * basis.variances[-1]
    if is_representative or sketch.basis.can_represent_centres(k) or not sketch.row_sample:
        return sketch
    return build(fit_sketch_basis(sketch.row_sample, seed).truncate_components(k))


def open_sketch(arrays: dict[str, ChunkedArray], samples: ReaderSamples) -> Sketch:
    """Open the sketch of `samples` from the `arrays` that `write_sketch` returned."""
    rows = arrays["sketch"]
    chunk_ids = samples.chunk_ids
    rows_per_chunk = rows.shape[0] // len(chunk_ids)
    group_size = math.ceil(rows.chunks[0] / rows_per_chunk)
    basis = PcaBasis.from_matrix(np.array(arrays["sketch_basis"].read_chunk((0, 0))))
    sampled_rows = arrays.get("sketch_sample")
    return Sketch(
        basis=basis,
        row_sample=to_weighted_sample(sampled_rows.read_chunk((0, 0)), basis.factors)
        if sampled_rows
        else None,
        dtype=np.dtype(rows.dtype),
        chunk_groups=[
            chunk_ids[start : start + group_size] for start in range(0, len(chunk_ids), group_size)
        ],
        load_chunk=partial(_load_stored_chunk, rows),
        rows_per_source_chunk=rows_per_chunk,
        is_in_memory=samples.is_in_memory,
    )


def _load_stored_chunk(sketch_array: ChunkedArray, chunk_id: int) -> np.ndarray:
    return sketch_array.read_chunk((chunk_id, 0))
