"""Labelling passes, which write the chunks of a label map and return only summary statistics."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from urbanchunks.engine.clustering.parameters import Assigner, ModelParameters
from urbanchunks.engine.clustering.passes import check_finite_objective
from urbanchunks.engine.clustering.preparation import make_row_assigner
from urbanchunks.engine.data import reduction
from urbanchunks.engine.data.samples import Chunk
from urbanchunks.engine.data.source_samples import open_samples
from urbanchunks.engine.kernels.assigner import ClusterStatistics
from urbanchunks.engine.storage.chunk_order import order_chunk_ids
from urbanchunks.engine.storage.chunked_array import ChunkIndex, ChunkInfo
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.engine.storage.label_map import LabelMap, get_label_dtype
from urbanchunks.engine.storage.source import SampleSource
from urbanchunks.errors import UserError
from urbanchunks.results import preview
from urbanchunks.results.labelling_output import LabellingOutput, PreviewRows
from urbanchunks.results.original_units import OriginalUnitProfiler

_MAX_PREVIEW_VALUES = 1 << 20  # memberships held at once, for the uncertainty preview


@dataclass(frozen=True)
class _PartialLabelling:
    """The mergeable summary of one or more labelled chunks."""

    chunk_infos: list[dict[str, ChunkInfo]]
    cluster_sizes: np.ndarray
    statistics: ClusterStatistics | None = None
    max_memberships: dict[ChunkIndex, np.ndarray] = field(default_factory=dict)
    preview_rows: list[PreviewRows] = field(default_factory=list)
    profile_sums: np.ndarray | float = 0.0  # from an `OriginalUnitProfiler`

    def __add__(self, other: _PartialLabelling) -> _PartialLabelling:
        statistics = (
            self.statistics + other.statistics if self.statistics and other.statistics else None
        )
        max_memberships = self.max_memberships | other.max_memberships
        return _PartialLabelling(
            self.chunk_infos + other.chunk_infos,
            self.cluster_sizes + other.cluster_sizes,
            statistics,
            max_memberships,
            self.preview_rows + other.preview_rows,
            self.profile_sums + other.profile_sums,
        )

    def build_label_map(self, layout: LabelMap) -> LabelMap:
        """Return `layout` with the chunks that were written."""
        arrays = {
            name: array.with_chunk_infos(part[name] for part in self.chunk_infos)
            for name, array in layout.arrays.items()
        }
        labels, memberships = arrays.pop("labels"), arrays.pop("memberships", None)
        return replace(layout, labels=labels, memberships=memberships, layers=arrays)


def label_chunks(
    task_name: str,
    layout: LabelMap,
    chunk_indices: Sequence[ChunkIndex],
    compute_arrays: Callable[[ChunkIndex], Mapping[str, np.ndarray]],
) -> LabellingOutput:
    """Write a label map whose arrays `compute_arrays` gives, by name, for each of these chunks.

    `compute_arrays` is sent to the workers once. Where there is no label, it gives the fill value.
    """
    partial_labelling = reduction.reduce_chunks(
        task_name,
        order_chunk_ids(layout.labels, chunk_indices),
        partial(_label_chunk, layout, compute_arrays),
        operator.add,
        chunk_bytes=sum(array.chunk_bytes for array in layout.arrays.values()),
    )
    return LabellingOutput(
        partial_labelling.build_label_map(layout), partial_labelling.cluster_sizes
    )


def _label_chunk(
    layout: LabelMap,
    compute_arrays: Callable[[ChunkIndex], Mapping[str, np.ndarray]],
    chunk_id: int,
) -> _PartialLabelling:
    index, k = layout.labels.get_chunk_index(chunk_id), len(layout.legend)
    values = compute_arrays(index)
    sizes = np.bincount(values["labels"].ravel("K"), minlength=k)[:k]
    return _PartialLabelling([_write_chunk_arrays(layout, index, values, int(sizes.sum()))], sizes)


def _write_chunk_arrays(
    layout: LabelMap, chunk_index: ChunkIndex, values: Mapping[str, np.ndarray], valid_count: int
) -> dict[str, ChunkInfo]:
    index_by_array = {"memberships": (0, *chunk_index) if layout.grid else (*chunk_index, 0)}
    return {
        name: array.write_chunk(index_by_array.get(name, chunk_index), values[name], valid_count)
        for name, array in layout.arrays.items()
    }


def label_samples(
    source: SampleSource,
    parameters: ModelParameters,
    features: Features,
    output_location: str,
    *,
    profiler: OriginalUnitProfiler | None,
    has_memberships: bool,
    writes_memberships: bool,
) -> LabellingOutput:
    """Label every sample with a model of `features`. The caller must set the legend."""
    k, scale = parameters.k, np.array(features.scale)
    layout = LabelMap(
        labels=source.create_per_sample_array(f"{output_location}/labels", get_label_dtype(k)),
        grid=source.grid,
        legend=(),
        memberships=source.create_per_sample_array(f"{output_location}/memberships", "<f4", k)
        if writes_memberships
        else None,
    )
    assigner = make_row_assigner(parameters, features, source.features, source.dtype)
    labeller = _ChunkLabeller(assigner, k, layout, has_memberships, profiler)
    partial_labelling = open_samples(source).reduce("label-samples", labeller, operator.add)
    if not (
        partial_labelling.statistics
        and check_finite_objective(partial_labelling.statistics).sample_count
    ):
        raise UserError(f"There are no valid samples in {source.location}.")
    quality = parameters.compute_metrics(partial_labelling.statistics, source.dtype, scale)
    return LabellingOutput(
        partial_labelling.build_label_map(layout),
        partial_labelling.cluster_sizes,
        partial_labelling.statistics.objective,
        quality,
        partial_labelling.max_memberships,
        partial_labelling.preview_rows,
        profiler.replace_profiles(quality, partial_labelling.profile_sums) if profiler else None,
    )


@dataclass(frozen=True)
class _ChunkLabeller:
    """Labels one chunk of samples."""

    assigner: Assigner
    k: int
    layout: LabelMap
    has_memberships: bool
    profiler: OriginalUnitProfiler | None

    def __call__(self, chunk: Chunk) -> _PartialLabelling:
        array = self.layout.labels
        memberships = self.layout.memberships
        grid = self.layout.grid
        assignment = self.assigner(
            chunk.rows,
            chunk.weights,
            sums="describe",
            labels=True,
            matrix="memberships" if memberships else "none",
        )
        index = array.get_chunk_index(chunk.chunk_id)
        labels = assignment.labels.reshape(array.chunks if grid else -1, order=array.order)
        values = {"labels": labels.astype(array.dtype), "memberships": assignment.matrix}
        if memberships and grid:
            values["memberships"] = assignment.matrix.T.reshape(
                memberships.chunks, order=array.order
            )
        sizes = assignment.statistics.weight_sums.astype(int)
        if chunk.weights is not None:
            sizes = np.bincount(assignment.labels[assignment.labels >= 0], minlength=self.k)
        max_memberships = (
            {index: self._compute_max_memberships(grid, array.get_chunk_window(index), chunk)}
            if grid and self.has_memberships
            else {}
        )
        rows = [] if grid else preview.sample_preview_rows(chunk, assignment.labels, array)
        chunk_infos = _write_chunk_arrays(
            self.layout, index, values, assignment.statistics.sample_count
        )
        sums = self.profiler.sum_chunk(chunk, assignment.labels) if self.profiler else 0.0
        return _PartialLabelling(
            [chunk_infos], sizes, assignment.statistics, max_memberships, rows, sums
        )

    def _compute_max_memberships(self, grid: Grid, window: Window, chunk: Chunk) -> np.ndarray:
        """Return the maximum membership of each cell of `chunk` in the uncertainty preview."""
        array, preview_slices = self.layout.labels, preview.select_preview_cells(grid, window)[2]
        rows = np.arange(len(chunk.rows)).reshape(array.chunks, order=array.order)[preview_slices]
        batch_count = rows.size * (self.k + chunk.rows.shape[1]) // _MAX_PREVIEW_VALUES + 1
        parts = np.array_split(rows.ravel(), batch_count)
        memberships = (
            self.assigner(chunk.rows[part], matrix="memberships").matrix for part in parts
        )
        return np.concatenate([u.max(axis=1) for u in memberships]).reshape(rows.shape)
