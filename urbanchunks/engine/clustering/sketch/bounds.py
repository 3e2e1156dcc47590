"""Exact K-Means passes that read only the rows whose label the sketch cannot determine.

A sample is its coordinates plus a residual of length r, and a centre splits the same way. Scored
without the residual, the gap between centres a and b is off by at most 2 r |a_outside - b_outside|.
A centre that is nearest by that margin is the true nearest. After the first pass, the clusters'
sums change only by the rows that change label.
"""

import math
import operator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from uuid import uuid4

import numpy as np

from urbanchunks.engine.clustering.passes import check_finite_objective
from urbanchunks.engine.clustering.sketch.basis import PcaBasis
from urbanchunks.engine.clustering.sketch.projection import Sketch
from urbanchunks.engine.data import reduction
from urbanchunks.engine.data.samples import Chunk, ReaderSamples
from urbanchunks.engine.kernels import reassignment
from urbanchunks.engine.kernels import sketch as kernels
from urbanchunks.engine.kernels.assigner import CentreAssigner, ClusterStatistics, round_centres
from urbanchunks.engine.kernels.buffers import allocate_aligned_arrays
from urbanchunks.engine.kernels.narrow_rows import prepare_kernel_rows
from urbanchunks.engine.kernels.panels import STRIP_FEATURES
from urbanchunks.engine.limits import SKETCH_CHUNK_BYTES
from urbanchunks.engine.runtime.allocator import release_callbacks

MAX_BOUNDED_CLUSTERS = 1024  # a pass stores a separation for each pair of centres
# A score's rounding error bound in ULPs: a constant, plus a multiple of sqrt(n_features).
_ROUNDING_ULPS = 64
_ROUNDING_ULPS_PER_SQRT_FEATURE = 8
# A total that has shrunk by this factor has lost precision, so every row is summed again.
_MAX_CANCELLATION_RATIO = 64
# Each process keeps the labels of its last few passes, up to a bound. On a cache miss they are
# recomputed from that pass's centres, which gives the same labels.
_MAX_CACHED_PASSES = 3
_MAX_CACHED_LABELS = 1 << 23


@lru_cache(_MAX_CACHED_PASSES)
def _get_label_cache(cache_key: str) -> dict[int, np.ndarray]:
    return {}


release_callbacks.append(_get_label_cache.cache_clear)


class _DistanceBounds:
    """The projected centres and error bounds that the sketch kernels take."""

    def __init__(self, centres: np.ndarray, basis: PcaBasis, dtype: np.dtype) -> None:
        self.cache_key = uuid4().hex
        self.assigner = CentreAssigner(centres, dtype, basis.factors)
        self.working_centres = round_centres(centres, dtype)
        inside = basis.project_centres(self.working_centres)
        outside = (self.working_centres - basis.reconstruct_centres(inside)) * basis.factors
        residual_distances = 2 * np.sqrt(
            CentreAssigner(outside, dtype)(outside, matrix="squared").matrix
        )
        lengths = np.einsum("kf,kf->k", outside, outside)
        with np.errstate(over="ignore"):
            self.centre_terms = np.array(
                [lengths, lengths + (inside**2).sum(1), residual_distances.max(1)], dtype
            )
            self.projected_centres = np.ascontiguousarray(inside, dtype)
        self.residual_distances = np.ascontiguousarray(residual_distances)
        self.identity_transform = np.array(
            [[0] * basis.n_components, [1] * basis.n_components], dtype
        )
        ulps = _ROUNDING_ULPS + _ROUNDING_ULPS_PER_SQRT_FEATURE * math.sqrt(len(basis.mean))
        self.relative_error = ulps * float(np.finfo(dtype).eps)

    def screen_rows(
        self, sketch_rows: np.ndarray, previous_labels: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return provisional labels, the rows to read in full, and their competitor bit masks."""
        n = len(sketch_rows)
        k = self.assigner.k
        lanes = self.assigner.lane_count
        labels = np.empty(n, np.int16)
        rows = np.empty(n, np.intp)
        competitors = np.empty((n, math.ceil(k / reassignment.WORD_BITS)), np.uint64)
        scratch = allocate_aligned_arrays(
            self.assigner.dtype, (STRIP_FEATURES, lanes), (k, lanes), (kernels.N_SCREENED, lanes)
        )
        centres = (
            self.identity_transform,
            self.projected_centres,
            self.centre_terms,
            self.residual_distances,
        )
        per_row = labels if previous_labels is None else previous_labels, labels, rows, competitors
        count = kernels.assign_by_bounds(
            sketch_rows.T, *centres, self.relative_error, scratch, *per_row
        )
        return labels, rows[:count], competitors


@dataclass(frozen=True)
class _StatisticsDelta:
    """The change in cluster sums from some rows, and their labels by chunk if requested."""

    offset_sums: np.ndarray
    cluster_totals: np.ndarray
    labels: dict[int, np.ndarray] = field(default_factory=dict)

    def __add__(self, other: _StatisticsDelta) -> _StatisticsDelta:
        labels = self.labels | other.labels
        return _StatisticsDelta(
            self.offset_sums + other.offset_sums, self.cluster_totals + other.cluster_totals, labels
        )


@dataclass(frozen=True)
class _BoundedChunkTask:
    """The work on one chunk of the sketch, and on the chunks of samples that it covers."""

    samples: ReaderSamples
    sketch: Sketch
    bounds: _DistanceBounds
    previous_bounds: _DistanceBounds | None
    with_labels: bool

    def __call__(self, chunk_id: int) -> _StatisticsDelta:
        chunk = self.sketch.to_samples(with_residual=True).read_chunk(chunk_id)
        previous_labels = np.full(len(chunk.values), -1, np.int16)
        if self.previous_bounds:
            cached = _get_label_cache(self.previous_bounds.cache_key).pop(chunk_id, None)
            previous_labels = (
                self._assign_exactly(self.previous_bounds, chunk, None)[0]
                if cached is None
                else cached
            )
        labels, delta = self._assign_exactly(self.bounds, chunk, previous_labels)
        if len(_get_label_cache(self.bounds.cache_key)) * len(labels) < _MAX_CACHED_LABELS:
            _get_label_cache(self.bounds.cache_key)[chunk_id] = labels
        if not self.with_labels:
            return delta
        parts = zip(
            self.sketch.chunk_groups[chunk_id],
            labels.reshape(-1, self.sketch.rows_per_source_chunk),
            strict=False,
        )
        return replace(delta, labels={int(n): part for n, part in parts})

    def _assign_exactly(
        self, bounds: _DistanceBounds, chunk: Chunk, previous_labels: np.ndarray | None
    ) -> tuple[np.ndarray, _StatisticsDelta]:
        """Return the exact labels, and the change in statistics from `previous_labels`."""
        assigner = bounds.assigner
        step = self.sketch.rows_per_source_chunk
        labels, rows, competitors = bounds.screen_rows(chunk.values, previous_labels)
        weights = np.array(() if chunk.weights is None else chunk.weights, assigner.dtype)
        origin_and_scale, centres, working = allocate_aligned_arrays(
            assigner.dtype, assigner.origin_and_scale.shape, *[assigner.centres.shape] * 2
        )
        origin_and_scale[:], centres[:] = assigner.origin_and_scale, assigner.centres
        sums = (
            working,
            np.zeros(bounds.working_centres.shape),
            np.zeros((assigner.k, reassignment.N_TOTALS)),
        )
        model = origin_and_scale, centres, *sums
        per_row = labels, labels if previous_labels is None else previous_labels, weights
        processed_count = 0
        for index, chunk_id in enumerate(self.sketch.chunk_groups[chunk.chunk_id].tolist()):
            first = index * step
            if processed_count == len(rows) or rows[processed_count] >= first + step:
                continue
            for block in self.samples.iter_blocks(chunk_id):
                row_state = rows[processed_count:], competitors[processed_count:], *per_row
                processed_count += reassignment.reassign_rows(
                    *prepare_kernel_rows(block, centres.dtype), first, row_state, model
                )
                first += len(block)
        return labels, _StatisticsDelta(sums[1] + working[:, : assigner.n_features], sums[2])


class BoundedAssigner:
    """Computes K-Means statistics for successive centres, using sketch bounds."""

    def __init__(self, samples: ReaderSamples, sketch: Sketch) -> None:
        self.samples = samples
        self.sketch = replace(sketch, row_sample=None)  # it is sent to the workers in each pass
        self._previous_pass: tuple[_DistanceBounds, _StatisticsDelta] | None = None
        # Maxima of each cluster's weight sum and of the objective, since the last full pass.
        self._peak_magnitudes = np.zeros(1)

    def compute_statistics(self, centres: np.ndarray) -> ClusterStatistics:
        """Return the same statistics as a full pass, up to rounding error."""
        return _to_cluster_statistics(self._run_pass(centres, with_labels=False))

    def compute_labels(self, centres: np.ndarray) -> tuple[dict[int, np.ndarray], float]:
        """Return each chunk's labels, padded with -1 to a common length, and the objective."""
        totals = self._run_pass(centres, with_labels=True)
        return totals.labels, _to_cluster_statistics(totals).objective

    def _run_pass(self, centres: np.ndarray, *, with_labels: bool) -> _StatisticsDelta:
        samples = self.samples
        sketch = self.sketch
        bounds = _DistanceBounds(centres, sketch.basis, samples.dtype)
        previous_pass = self._previous_pass
        totals = reduction.reduce_chunks(
            "kmeans-pass",
            range(len(sketch.chunk_groups)),
            _BoundedChunkTask(
                samples, sketch, bounds, previous_pass[0] if previous_pass else None, with_labels
            ),
            operator.add,
            chunk_bytes=SKETCH_CHUNK_BYTES
            if previous_pass
            else samples.chunk_bytes * len(sketch.chunk_groups[0]),
            is_lightweight=previous_pass is not None,
            is_in_memory=samples.is_in_memory,
        )
        if previous_pass:
            previous_totals = _shift_statistics(
                previous_pass[1],
                (bounds.working_centres - previous_pass[0].working_centres) * samples.scale_factors,
            )
            self._peak_magnitudes = np.maximum(
                self._peak_magnitudes, _get_magnitudes(previous_totals)
            )
            totals += previous_totals
            if not (
                _get_magnitudes(totals) * _MAX_CANCELLATION_RATIO >= self._peak_magnitudes
            ).all():
                self._previous_pass = None
                return self._run_pass(centres, with_labels=with_labels)
        self._peak_magnitudes = np.maximum(
            self._peak_magnitudes if previous_pass else 0, _get_magnitudes(totals)
        )
        self._previous_pass = bounds, totals
        return totals


def _get_magnitudes(totals: _StatisticsDelta) -> np.ndarray:
    return np.append(
        totals.cluster_totals[:, reassignment.WEIGHT_SUM],
        totals.cluster_totals[:, reassignment.OBJECTIVE].sum(),
    )


def _shift_statistics(totals: _StatisticsDelta, shift: np.ndarray) -> _StatisticsDelta:
    """Return the same rows' sums about centres that have moved by `shift`."""
    cluster_totals = totals.cluster_totals.copy()
    offsets = totals.offset_sums - cluster_totals[:, reassignment.WEIGHT_SUM, None] * shift
    cluster_totals[:, reassignment.OBJECTIVE] -= np.einsum(
        "kf,kf->k", shift, totals.offset_sums + offsets
    )
    return _StatisticsDelta(offsets, cluster_totals)


def _to_cluster_statistics(totals: _StatisticsDelta) -> ClusterStatistics:
    weight_sums, objective, count = totals.cluster_totals.T[
        [reassignment.WEIGHT_SUM, reassignment.OBJECTIVE, reassignment.SAMPLE_COUNT]
    ]
    return check_finite_objective(
        ClusterStatistics.from_update_sums(
            float(objective.sum()), int(count.sum()), weight_sums, totals.offset_sums
        )
    )


def compute_statistics_from_labels(
    assigner: CentreAssigner, x: np.ndarray, weights: np.ndarray, labels: np.ndarray
) -> ClusterStatistics:
    """Return the sums of rows in C order whose labels are already known."""
    n = len(x)
    working = np.zeros_like(assigner.centres)
    offsets = np.zeros((assigner.k, x.shape[1]))
    cluster_totals = np.zeros((assigner.k, reassignment.N_TOTALS))
    rows_and_competitors = np.arange(n), np.zeros((n, 1), np.uint64)
    per_row = labels.astype(np.int16), np.full(n, -1, np.int16), weights.astype(x.dtype)
    model = assigner.origin_and_scale, assigner.centres, working, offsets, cluster_totals
    reassignment.reassign_rows(
        *prepare_kernel_rows(x, x.dtype), 0, (*rows_and_competitors, *per_row), model
    )
    return _to_cluster_statistics(
        _StatisticsDelta(offsets + working[:, : x.shape[1]], cluster_totals)
    )


@dataclass(frozen=True)
class BoundedLabeller:
    """Labels the samples that a K-Means fit has just passed over, reading few of them again."""

    bounded_assigner: BoundedAssigner
    centres: np.ndarray  # in the fit's own order
    label_mapping: np.ndarray  # the output label of each centre

    def reorder_clusters(self, order: np.ndarray) -> BoundedLabeller:
        """Return the labeller for the clusters in this order."""
        return replace(self, label_mapping=np.argsort(order)[self.label_mapping])

    def __call__(self) -> tuple[dict[int, np.ndarray], float]:
        """Return int16 labels by chunk number, each padded with -1, and the objective."""
        labels, objective = self.bounded_assigner.compute_labels(self.centres)
        mapping = np.append(self.label_mapping, -1).astype(np.int16)
        return {chunk_id: mapping[part] for chunk_id, part in labels.items()}, objective
