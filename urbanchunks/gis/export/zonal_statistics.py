"""The area and height of each class within polygons, such as wards or building footprints."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from urbanchunks.engine.data import reduction
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.gis.export.heights import get_height_layer
from urbanchunks.io.class_names import get_class_names, normalise_class_name, reserve_unique_name
from urbanchunks.io.zone_columns import ZONE_TOTAL_COLUMNS
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

if TYPE_CHECKING:
    import pyarrow as pa
    from scipy.sparse import csr_array

    from urbanchunks.gis.export.polygon_edges import PolygonEdges
    from urbanchunks.gis.readers.vectors import FeatureBatch
    from urbanchunks.gis.readers.zones import Zones

# Zones are counted and written in batches of this many (zone, class) pairs, to bound memory.
_MAX_BATCH_PAIRS = 1 << 18
_BATCH_MEMORY_ESTIMATE = MemoryEstimate(task_bytes=16 * MB, driver_bytes=20 * MB)  # of one batch
VECTOR_LIBRARY_BYTES = 50 * MB  # pyogrio's own GDAL
_MAX_SUMMARY_ZONES, _MAX_SUMMARY_PAIRS = 2000, 100_000  # in the report
_HEIGHT_COLUMNS = ("mean_height_m", "max_height_m")
_CLASSES_WITHOUT_HEIGHTS = ("ground", "low")  # so that renamed buildings and trees keep theirs


@dataclass(frozen=True)
class ZoneAreas:
    """The area statistics of some zones. Each field has an element for each zone."""

    names: np.ndarray
    geometries: np.ndarray  # in the map's CRS
    area_m2: np.ndarray  # of the whole zone
    mapped_fraction: np.ndarray  # of its cells that have a label
    class_area_m2: np.ndarray  # (zone, k)
    heights_m: np.ndarray  # (zone, height label, 2): the mean and the maximum, or NaN

    def concatenate(self, other: ZoneAreas) -> ZoneAreas:
        """Return these zones followed by those of `other`."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return ZoneAreas(*map(np.concatenate, pairs))

    def select_zones(self, indices: np.ndarray) -> ZoneAreas:
        """Return a copy of the zones at `indices`."""
        return ZoneAreas(*(values[indices] for values in vars(self).values()))


@dataclass(frozen=True)
class ZoneSummary(ZoneAreas):
    """The zones shown in the report: those with the most mapped area, in file order."""

    zone_count: int  # of all zones
    height_labels: list[int]  # the labels that have heights


def read_zones(
    location: filesystem.Location | None, grid: Grid | None, *, layer_name: str | None = None
) -> Zones | None:
    """Return the zones' polygons, or None if there are none."""
    if location is None:
        return None
    if grid is None:
        raise UserError(t"{Option('zones')} needs a map, but these samples are rows.")
    from urbanchunks.gis.readers.zones import Zones

    return Zones.read(location, grid, layer_name)


def estimate_zonal_memory(zones: Zones, writer_bytes: int = 0) -> MemoryEstimate:
    """Estimate the memory of a job that only computes and writes the statistics of `zones`."""
    driver_bytes = max(writer_bytes, _BATCH_MEMORY_ESTIMATE.driver_bytes) + zones.resident_bytes
    return MemoryEstimate(_BATCH_MEMORY_ESTIMATE.task_bytes, driver_bytes)


def add_zonal_memory(memory_estimate: MemoryEstimate, zones: Zones | None) -> MemoryEstimate:
    """Return `memory_estimate` extended to cover the zonal statistics of `zones`."""
    if zones is None:
        return memory_estimate
    zonal_estimate = estimate_zonal_memory(zones, memory_estimate.driver_bytes)
    return MemoryEstimate(
        max(memory_estimate.task_bytes, zonal_estimate.task_bytes),
        zonal_estimate.driver_bytes + VECTOR_LIBRARY_BYTES,
    )


def write_zonal_statistics(
    output_directory: Path,
    zones: Zones,
    label_map: LabelMap,
    grid: Grid,
    executor: Executor,
    append_columns: Callable[[pa.Table, ZoneAreas], pa.Table] = lambda rows, _: rows,
) -> ZoneSummary:
    """Write `zones.csv`, with any further columns, and return its summary for the report."""
    from urbanchunks.gis.export.vector_files import write_csv

    table = ZonalStatisticsTable(zones, label_map, grid)
    largest_zones = list[ZoneAreas]()

    def iter_tables() -> Iterator[pa.Table]:
        for rows, areas in table.iter_batches(executor):
            largest_zones[:] = [
                _select_largest(reduce(ZoneAreas.concatenate, [*largest_zones, areas]))
            ]
            yield append_columns(rows.drop_columns("geometry"), areas)

    write_csv(output_directory / "zones.csv", iter_tables())
    return ZoneSummary(
        **vars(largest_zones[0]), zone_count=zones.count, height_labels=table.height_labels
    )


def _select_largest(areas: ZoneAreas) -> ZoneAreas:
    """Return the zones with the most mapped area that the report can show, in the same order."""
    max_zones = min(_MAX_SUMMARY_ZONES, _MAX_SUMMARY_PAIRS // areas.class_area_m2.shape[1])
    order = np.argsort(-areas.class_area_m2.sum(axis=1), kind="stable")
    return areas.select_zones(np.sort(order[:max_zones]))


class ZonalStatisticsTable:
    """One row per zone: its name, its attributes, its area, class statistics and its geometry."""

    def __init__(self, zones: Zones, label_map: LabelMap, grid: Grid) -> None:
        self.zones = zones
        self.label_map = label_map
        self.grid = grid
        self.k = len(label_map.legend)
        for message in zones.notes:
            log_note(message)
        used_names = {"area", "mapped"}
        classes = [
            reserve_unique_name(name, used_names, "class_")
            for name in get_class_names(label_map.legend)
        ]
        per_class = (f"{name}_{statistic}" for statistic in ("m2", "share") for name in classes)
        self._heights = get_height_layer(label_map)
        self.height_labels = [
            label
            for label, name in enumerate(classes)
            if self._heights and normalise_class_name(name) not in _CLASSES_WITHOUT_HEIGHTS
        ]
        heights = (f"{classes[j]}_{name}" for j in self.height_labels for name in _HEIGHT_COLUMNS)
        self._statistic_names = [*ZONE_TOTAL_COLUMNS, *per_class, *heights]
        self._field_indices = self._get_field_indices()
        self.column_names = ["zone", *self._field_indices, *self._statistic_names]

    def _get_field_indices(self) -> dict[str, int]:
        """Return the index of each of the zones' own fields, by a name that is not in use."""
        used_names = {name.casefold() for name in ("zone", "geometry", *self._statistic_names)}
        indices, naming = {}, self.zones.naming
        for index, field in enumerate(self.zones.field_schema):
            is_name = index == naming.name_index and not naming.repeated_name_hashes
            if not (is_name and field.name == "zone" and field.type == "str"):
                indices[unique_name := reserve_unique_name(field.name, used_names, "own_")] = index
                if unique_name != field.name:
                    log_note(f"The zones' own field {field.name!r} is written as {unique_name!r}.")
        return indices

    def iter_batches(self, executor: Executor) -> Iterator[tuple[pa.Table, ZoneAreas]]:
        """Count the zones, and yield their rows and areas in the file's order."""
        empty_count, first_empty_name = 0, ""
        max_count = max(1, _MAX_BATCH_PAIRS // self.k)
        for batch in self.zones.iter_batches(max_count, executor.extra_driver_bytes):
            areas = self._compute_areas(batch)
            is_empty = areas.mapped_fraction == 0
            if not empty_count:
                first_empty_name = areas.names[is_empty.argmax()]
            empty_count += int(is_empty.sum())
            yield self._build_table(batch, areas), areas
        if empty_count:
            log_note(
                f"{empty_count:,} of the {self.zones.count:,} zones, such as {first_empty_name!r}, "
                "hold the centre of no labelled cell."
            )

    def _compute_areas(self, batch: FeatureBatch) -> ZoneAreas:
        import shapely

        from urbanchunks.gis.export.polygon_edges import PolygonEdges

        geometries, labels = batch.geometries, self.label_map.labels
        polygon_edges = PolygonEdges.from_geometries(geometries, self.grid, labels)
        counts, *height_statistics = self._reduce_chunks(polygon_edges)
        mapped_fraction = np.minimum(
            counts.sum(axis=1) / np.maximum(polygon_edges.count_cells(), 1), 1
        )
        names = np.array(self.zones.naming.get_names(batch), object)
        area_m2 = shapely.area(geometries) * self.grid.unit_m**2
        heights_m = _compute_heights_m(*(s[:, self.height_labels] for s in height_statistics))
        return ZoneAreas(
            names, geometries, area_m2, mapped_fraction, counts * self.grid.cell_m2, heights_m
        )

    def _reduce_chunks(self, polygon_edges: PolygonEdges) -> list[np.ndarray]:
        """Return, by (zone, label), the cell count and the count, sum and maximum of heights."""
        labels, shape = self.label_map.labels, (len(polygon_edges.edge_ranges), self.k)
        if not polygon_edges.polygons_by_chunk:
            return [np.zeros(shape)] * 4
        matrices = reduction.reduce_chunks(
            "count-zones",
            list(polygon_edges.polygons_by_chunk),
            partial(_measure_chunk, polygon_edges, labels, self._heights, self.k),
            _merge_statistics,
            chunk_bytes=labels.chunk_bytes,
        )
        return [matrix.toarray() for matrix in matrices]

    def _build_table(self, batch: FeatureBatch, areas: ZoneAreas) -> pa.Table:
        import pyarrow as pa

        class_m2 = np.ascontiguousarray(areas.class_area_m2.T)
        mapped_m2 = areas.class_area_m2.sum(axis=1)
        with np.errstate(invalid="ignore"):
            statistics = [
                areas.area_m2,
                mapped_m2,
                areas.mapped_fraction,
                *class_m2,
                *class_m2 / mapped_m2,
                *areas.heights_m.reshape(len(areas.names), -1).T,
            ]
        columns = [
            pa.array(areas.names, pa.string()),
            *(batch.fields[index] for index in self._field_indices.values()),
            *(pa.array(values, mask=np.isnan(values)) for values in statistics),
        ]
        return pa.table([*columns, batch.wkb], names=[*self.column_names, "geometry"])


def _measure_chunk(
    polygon_edges: PolygonEdges,
    labels: ChunkedArray,
    heights: ChunkedArray | None,
    k: int,
    chunk_id: int,
) -> list[csr_array]:
    """Return one chunk's statistics by (zone, label), as sparse matrices: few zones meet it."""
    from scipy.sparse import csr_array

    statistics = polygon_edges.measure_labels(labels, heights, chunk_id, k)
    rows, columns = np.nonzero(statistics[..., 0])
    coordinates = polygon_edges.polygons_by_chunk[chunk_id][rows], columns
    return [
        csr_array((values, coordinates), (len(polygon_edges.edge_ranges), k), float)
        for values in statistics[rows, columns].T
    ]


def _merge_statistics(first: Sequence[csr_array], second: Sequence[csr_array]) -> list[csr_array]:
    sums = (a + b for a, b in zip(first[:-1], second[:-1], strict=True))
    return [*sums, first[-1].maximum(second[-1])]


def _compute_heights_m(counts: np.ndarray, sums_m: np.ndarray, maxima_m: np.ndarray) -> np.ndarray:
    """Return the means and maxima along a new last axis, with NaN where `counts` is 0."""
    heights_m = np.stack([sums_m / np.maximum(counts, 1), maxima_m], axis=-1).round(2)
    return np.where(counts[..., None] > 0, heights_m, np.nan)
