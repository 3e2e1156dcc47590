"""Relabelling of a label map: merging labels into classes, and sieving small regions."""

import math
from dataclasses import dataclass, replace

import numpy as np

from urbanchunks.engine.limits import CHUNK_SIDE
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkIndex, get_fill_value
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.engine.storage.label_map import LabelMap, Legend, LegendEntry, get_label_dtype
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.results.labelling import label_chunks
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.model_schemas import RelabellingSchema
from urbanchunks.validation import validate_positive

MAX_SIEVE_CELLS = CHUNK_SIDE**2
# Halo widths. The next is tried only if a small region extends beyond the current halo.
_HALO_CELLS = (16, 64, 256, 1024)
_SIEVE_CELL_BYTES = 28  # the labels, their regions and sizes, and the queue of holes


@dataclass(frozen=True)
class Relabelling:
    """The class of each label, the classes' legend, and the minimum area of a region."""

    class_by_label: tuple[int, ...]
    legend: Legend
    min_area_m2: float | None = None
    had_overwrite: bool = False  # whether its first map also had cells set by the user

    @classmethod
    def from_min_area(cls, legend: Legend, min_area_m2: float | None) -> Relabelling:
        """Return the relabelling that only sieves regions smaller than `min_area_m2`."""
        return cls(tuple(range(len(legend))), legend, min_area_m2)

    def get_min_region_cells(self, grid: Grid | None) -> int:
        """Validate `min_area_m2` and return it as a cell count."""
        if self.min_area_m2 is None:
            return 1
        validate_positive(t"{Option('min_area')}, in square metres,", self.min_area_m2)
        if grid is None:
            raise UserError(t"{Option('min_area')} needs a map, but these samples are rows.")
        cells = math.ceil(round(self.min_area_m2 / grid.cell_m2, 6))
        if cells > MAX_SIEVE_CELLS:
            raise UserError(
                t"{Option('min_area')} is limited to {MAX_SIEVE_CELLS:,} cells, which here is "
                t"{MAX_SIEVE_CELLS * grid.cell_m2:,.0f} m²."
            )
        return cells

    def estimate_memory(
        self, grid: Grid | None, chunk_rows: int, *, writes_memberships: bool
    ) -> MemoryEstimate:
        """Return the estimated memory use of `apply` for chunks of this many samples."""
        task_bytes = chunk_rows * (16 + writes_memberships * 12 * len(self.class_by_label))
        if grid and self.get_min_region_cells(grid) > 1:
            rows, columns = (
                min(size, CHUNK_SIDE + 2 * _HALO_CELLS[-1]) for size in grid.full_window.shape
            )
            task_bytes += (rows + 2) * (columns + 2) * _SIEVE_CELL_BYTES
        return MemoryEstimate(task_bytes, 40 * MB)

    def sum_by_class(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, whose first axis is the old labels, summed by class."""
        sums = np.zeros((len(self.legend), *values.shape[1:]), values.dtype)
        np.add.at(sums, list(self.class_by_label), values)
        return sums

    def apply(
        self, input_map: LabelMap, output_location: str, overrides: ChunkedArray | None = None
    ) -> LabellingOutput:
        """Write the new label map's arrays in the directory `output_location`.

        Before sieving, a labelled cell takes its class from `overrides`, if it has one there.
        """
        k, dtype = len(self.legend), get_label_dtype(len(self.legend))

        def derive_array(name: str, array: ChunkedArray) -> ChunkedArray:
            return replace(array, location=f"{output_location}/{name}", chunk_info_by_key=None)

        memberships = input_map.memberships and derive_array("memberships", input_map.memberships)
        if memberships:
            sizes = (
                (k, *s[1:]) if input_map.grid else (s[0], k)
                for s in (memberships.shape, memberships.chunks)
            )
            memberships = replace(memberships, shape=next(sizes), chunks=next(sizes))
        layout = LabelMap(
            labels=replace(
                derive_array("labels", input_map.labels),
                dtype=dtype,
                fill_value=get_fill_value(dtype),
            ),
            grid=input_map.grid,
            legend=self.legend,
            memberships=memberships,
            layers={name: derive_array(name, array) for name, array in input_map.layers.items()},
        )
        min_region_cells = self.get_min_region_cells(input_map.grid)
        relabeller = _ChunkRelabeller(
            input_map, np.array(self.class_by_label), k, min_region_cells, overrides
        )
        return label_chunks("relabel", layout, input_map.labels.chunk_indices, relabeller)

    def to_schema(self) -> RelabellingSchema:
        """Return the stored form."""
        legend = [entry.to_schema() for entry in self.legend]
        return RelabellingSchema(self.class_by_label, legend, self.min_area_m2, self.had_overwrite)

    @classmethod
    def from_schema(cls, schema: RelabellingSchema) -> Relabelling:
        """Convert from the stored form."""
        legend = tuple(map(LegendEntry.from_schema, schema.legend))
        return cls(schema.classes, legend, schema.min_area_m2, schema.had_overwrite)


@dataclass(frozen=True)
class _ChunkRelabeller:
    """Computes the relabelled arrays of one chunk."""

    input_map: LabelMap
    class_by_label: np.ndarray
    k: int
    min_region_cells: int
    overrides: ChunkedArray | None

    def __call__(self, chunk_index: ChunkIndex) -> dict[str, np.ndarray]:
        input_map = self.input_map
        if self.min_region_cells > 1:
            labels = self._sieve_window(input_map.labels.get_chunk_window(chunk_index))
        elif self.overrides:
            labels = self._read_classes(input_map.labels.get_chunk_window(chunk_index))
        else:
            labels = self._map_to_classes(input_map.labels.read_chunk(chunk_index))
        arrays = {name: array.read_chunk(chunk_index) for name, array in input_map.layers.items()}
        if input_map.memberships:
            axis, chunk = (0, (0, *chunk_index)) if input_map.grid else (1, (*chunk_index, 0))
            memberships = input_map.memberships.read_chunk(chunk)
            parts = [
                memberships.compress(self.class_by_label == j, axis).sum(axis)
                for j in range(self.k)
            ]
            arrays["memberships"] = np.stack(parts, axis)
        # -1 wraps to the fill value.
        return arrays | {"labels": labels.astype(get_label_dtype(self.k))}

    def _map_to_classes(self, labels: np.ndarray) -> np.ndarray:
        return np.append(self.class_by_label, -1).astype(np.int16).take(labels, mode="clip")

    def _read_classes(self, window: Window) -> np.ndarray:
        classes = self._map_to_classes(self.input_map.labels.read_window(window))
        if self.overrides:
            overrides = self.overrides.read_window(window)
            is_overridden = (overrides < self.k) & (classes >= 0)
            classes[is_overridden] = overrides[is_overridden]
        return classes

    def _sieve_window(self, window: Window) -> np.ndarray:
        from urbanchunks.gis.kernels.sieve import UNKNOWN, sieve_regions

        bounds = Window(0, 0, *self.input_map.labels.shape).pad(1, 1)
        for halo in _HALO_CELLS:
            outer = window.pad(halo, halo).intersect(bounds) or window
            labels, inner_slices = self._read_classes(outer), window.to_slices(outer)
            sieved = sieve_regions(labels, self.min_region_cells)[inner_slices]
            if not (sieved == UNKNOWN).any():
                return np.asarray(sieved)
        return np.where(sieved == UNKNOWN, labels[inner_slices], sieved)
