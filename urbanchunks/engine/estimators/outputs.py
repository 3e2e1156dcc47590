"""Per-sample outputs, returned in the array type of the input."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from urbanchunks.engine.allocation import allocate_uninitialised
from urbanchunks.engine.clustering.parameters import Assigner
from urbanchunks.engine.clustering.passes import check_finite_objective, reduce_statistics
from urbanchunks.engine.clustering.sketch.bounds import BoundedLabeller
from urbanchunks.engine.data.adapters import EstimatorInput, get_memory_order, reshape_to_rows
from urbanchunks.engine.data.array_types import OutputArray
from urbanchunks.engine.data.samples import Chunk, ReaderSamples
from urbanchunks.engine.estimators.output_layout import OutputLayout
from urbanchunks.engine.kernels.assigner import LABEL_DTYPE, Assignment, ClusterStatistics
from urbanchunks.engine.storage.chunked_array import ChunkIndex

if TYPE_CHECKING:
    import xarray

# Up to this many labels of lazy input are kept from a fit's last pass, at a byte or two each.
_MAX_CACHED_LABELS = 1 << 25


@dataclass(frozen=True)
class PerSampleOutput:
    """One of an assigner's per-sample outputs."""

    name: str
    assign: Callable[[np.ndarray, np.ndarray | None], Assignment]
    extract_values: Callable[[Assignment], np.ndarray]
    dtype: np.dtype
    trailing_shape: tuple[int, ...] = ()  # its shape for one sample

    def evaluate(self, data: EstimatorInput) -> OutputArray:
        """Return the output for each sample, lazily if the input is lazy."""
        return self.wrap_like_input(
            data,
            self.compute_in_memory(data)[0] if data.rows_per_chunk else self.build_dask_array(data),
        )

    def compute_in_memory(self, data: EstimatorInput) -> tuple[np.ndarray, ClusterStatistics]:
        """Return the output for data in memory, and the sums of the same pass."""
        values = np.empty((math.prod(data.shape), *self.trailing_shape), self.dtype)

        def fill(chunk: Chunk) -> ClusterStatistics:
            assignment = self.assign(chunk.values, chunk.weights)
            values[chunk.chunk_id * (data.rows_per_chunk or 0) :][: len(chunk.values)] = (
                self.extract_values(assignment)
            )
            return assignment.statistics

        statistics = data.samples.reduce(self.name, fill, operator.add)
        return values.reshape(data.shape + self.trailing_shape, order=data.order), statistics

    def build_dask_array(self, data: EstimatorInput) -> Any:
        """Return the output as a dask array."""
        import dask.array as da

        name = f"{self.name}-{uuid4().hex}"
        if data.padded_chunk_shape and isinstance(data.samples, ReaderSamples):
            layout = OutputLayout(data.array.chunks[:-1], data.order, data.padded_chunk_shape)
            chunks_per_block = layout.plan_chunks_per_block(
                math.prod(self.trailing_shape) * self.dtype.itemsize
            )
            return da.map_blocks(
                partial(self._compute_store_block, data.samples, layout, chunks_per_block),
                chunks=layout.get_block_sizes(chunks_per_block)
                + tuple((size,) for size in self.trailing_shape),
                meta=np.empty((0,) * len(data.shape + self.trailing_shape), self.dtype),
                name=name,
            )
        axes = tuple(range(data.array.ndim))
        new_axes = dict(enumerate(self.trailing_shape, data.array.ndim))
        output_axes = (*axes[:-1], *new_axes)
        # Not `map_blocks`, which would copy each block to drop the features' axis.
        return da.blockwise(
            self._compute_dask_block,
            output_axes,
            data.array,
            axes,
            new_axes=new_axes,
            meta=np.empty((0,) * len(output_axes), self.dtype),
            name=name,
        )

    def _compute_store_block(
        self,
        samples: ReaderSamples,
        layout: OutputLayout,
        chunks_per_block: ChunkIndex,
        block_id: ChunkIndex,
    ) -> np.ndarray:
        """Read a store's chunks, and return one block of the output."""
        block_layout, chunk_ids = layout.get_block_layout(block_id, chunks_per_block)
        fill_value = -1 if self.dtype == LABEL_DTYPE else np.nan
        is_present = np.isin(chunk_ids, samples.chunk_ids)
        # Clusters come first in memory, as they do in the kernel's own matrix.
        values = np.moveaxis(
            allocate_uninitialised(self.trailing_shape + block_layout.shape, self.dtype),
            range(len(self.trailing_shape)),
            [-1] * len(self.trailing_shape),
        )
        if not is_present.all():
            values[...] = fill_value
        for index in np.flatnonzero(is_present).tolist():
            rows = samples.read_chunk(int(chunk_ids[index])).values
            block_layout.write_chunk(values, index, self.extract_values(self.assign(rows, None)))
        return values

    def _compute_dask_block(self, blocks: list[np.ndarray]) -> np.ndarray:
        block = np.asarray(blocks[0])
        order = get_memory_order(block)
        values = self.extract_values(self.assign(reshape_to_rows(block, order), None)).astype(
            self.dtype, copy=False
        )
        return values.reshape(block.shape[:-1] + self.trailing_shape, order=order)

    def wrap_like_input(self, data: EstimatorInput, values: OutputArray) -> OutputArray:
        """Return `values` with the coordinates and CRS of an xarray input."""
        template = data.template
        if template is None:
            return values
        dims = template.dims + ("cluster",) * len(self.trailing_shape)
        wrapped: xarray.DataArray = type(template)(values, template.coords, dims, self.name)
        if mapping := template.encoding.get("grid_mapping"):
            wrapped.encoding["grid_mapping"] = mapping
        if self.dtype == LABEL_DTYPE:
            wrapped.attrs["_FillValue"] = -1
        # On a grid, clusters come first, as a raster's bands do.
        return (
            wrapped.transpose("cluster", ...)
            if self.trailing_shape and wrapped.ndim > 2
            else wrapped
        )


def make_label_output(assign: Assigner) -> PerSampleOutput:
    """Return the output that is each sample's cluster, or -1."""
    return PerSampleOutput(
        "labels", partial(assign, labels=True), operator.attrgetter("labels"), LABEL_DTYPE
    )


def compute_labels_and_objective(
    data: EstimatorInput, assign: Assigner, k: int, labeller: BoundedLabeller | None = None
) -> tuple[OutputArray, float]:
    """Return the labels and the objective, from one pass or from the fit's `labeller`.

    The labels of lazy input stay lazy, and cost another pass to compute if there are too many.
    """
    output = make_label_output(assign)
    compact_dtype = np.min_scalar_type(-k)
    if not (
        data.rows_per_chunk or math.prod(data.shape) <= _MAX_CACHED_LABELS
    ):  # the size may be NaN
        values = output.build_dask_array(data)
        objective = reduce_statistics(data.samples, assign, "score", "none").objective
    elif labeller:
        by_chunk, objective = labeller()
        values = _assemble_labels(data, by_chunk, compact_dtype)
    elif data.rows_per_chunk:
        values, statistics = output.compute_in_memory(data)
        objective = check_finite_objective(statistics).objective
    else:
        by_chunk, statistics = data.samples.reduce(
            "labels", partial(_label_chunk, assign, compact_dtype), _merge_partial_labels
        )
        values = _assemble_labels(data, by_chunk, compact_dtype)
        objective = check_finite_objective(statistics).objective
    return output.wrap_like_input(data, values), objective


_PartialLabels = tuple[dict[int, np.ndarray], ClusterStatistics]


def _label_chunk(assign: Assigner, dtype: np.dtype, chunk: Chunk) -> _PartialLabels:
    assignment = assign(chunk.values, chunk.weights, labels=True)
    return {chunk.chunk_id: assignment.labels.astype(dtype)}, assignment.statistics


def _merge_partial_labels(left: _PartialLabels, right: _PartialLabels) -> _PartialLabels:
    return left[0] | right[0], left[1] + right[1]


def _assemble_labels(
    data: EstimatorInput, labels_by_chunk: dict[int, np.ndarray], compact_dtype: np.dtype
) -> Any:
    """Join the per-chunk labels, which may be padded. An absent chunk gets -1."""
    if data.rows_per_chunk:
        flat = np.concatenate(
            [
                labels_by_chunk[chunk_id][: data.rows_per_chunk]
                for chunk_id in sorted(labels_by_chunk)
            ]
        )
        return (
            flat[: math.prod(data.shape)].astype(LABEL_DTYPE).reshape(data.shape, order=data.order)
        )

    import dask.array as da

    chunks = data.array.chunks[:-1]
    values = np.full(data.shape, -1, compact_dtype)
    layout = OutputLayout(chunks, data.order, data.padded_chunk_shape)
    for chunk_id, labels in labels_by_chunk.items():
        layout.write_chunk(values, chunk_id, labels)
    # A user's array keeps its chunks. On a cluster, a store's many chunks would cost more than the
    # fit.
    return da.from_array(values, -1 if data.padded_chunk_shape else chunks, name=False).astype(
        LABEL_DTYPE
    )
