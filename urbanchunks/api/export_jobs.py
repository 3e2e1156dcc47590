"""The polygon, zone and point export jobs. Each validates its inputs before it starts."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.export_transaction import split_file_location
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.errors import UserError
from urbanchunks.gis.export.heights import HeightReader
from urbanchunks.gis.export.zonal_statistics import (
    ZonalStatisticsTable,
    estimate_zonal_memory,
    read_zones,
)
from urbanchunks.io.class_names import get_class_names
from urbanchunks.messages import MessageLike, Option
from urbanchunks.notes import log_note
from urbanchunks.results.result import Result

if TYPE_CHECKING:
    from urbanchunks.gis.export.point_labels import PointLabeller

_POINT_COPY_BYTES = 200 * MB  # a batch of points as read, reprojected and compressed


class ExportJob(ABC):
    """Files to write in one directory, and the inputs that they must not overwrite."""

    def __init__(self, result: Result, location: str, executor: Executor) -> None:
        assert result.label_map.grid
        self.result, self.executor, self.grid = result, executor, result.label_map.grid
        self.output_directory, file_name = split_file_location(location)
        self.file_names = [file_name]
        self.input_locations: list[str] = []

    @abstractmethod
    def write_files(self, label_map: LabelMap, directory: Path) -> dict[str, object]:
        """Write the files in the local `directory`, and return their summary."""


class PolygonExport(ExportJob):
    """A polygon for each region."""

    def __init__(self, result: Result, location: str, executor: Executor) -> None:
        from urbanchunks.gis.export.vector_files import check_vector_destination

        super().__init__(result, location, executor)
        check_vector_destination(location, "class polygons", needs_geometry=True)

    def write_files(self, label_map: LabelMap, directory: Path) -> dict[str, object]:
        """Write the polygons."""
        from urbanchunks.gis.export.polygons import Polygoniser, estimate_component_memory
        from urbanchunks.gis.export.region_merging import BorderComponents
        from urbanchunks.gis.export.vector_files import (
            VECTOR_FORMATS,
            GeometryMetadata,
            write_vector_file,
        )

        executor = self.executor
        labels = label_map.labels
        heights = HeightReader.from_label_map(self.result.label_map, self.result.find_store())
        if heights is None and self.result.store and not self.result.find_store():
            log_note(f"The polygons have no heights: {self.result.store} is gone or changed.")
        memory_estimate = estimate_component_memory(labels)
        self._check_budget(memory_estimate, "That is to find the regions. Writing them takes more.")
        with executor.start_scheduler(memory_estimate, [labels.location]):
            executor.start_stage("Find regions")
            components = BorderComponents.from_labels(labels, len(label_map.legend))
        polygons = Polygoniser(label_map, components, heights)
        memory_estimate = polygons.estimate_memory(
            VECTOR_FORMATS[filesystem.get_suffix(self.file_names[0])].bytes_per_vertex
        )
        self._check_budget(
            memory_estimate, t"Or make fewer and simpler polygons, with {Option('min_area')}."
        )
        with executor.start_scheduler(memory_estimate, [labels.location]):
            executor.start_stage("Write polygons")
            shapes = GeometryMetadata("Polygon", self.grid.crs)
            write_vector_file(
                directory / self.file_names[0], polygons.iter_tables(executor), shapes
            )
        return {"kind": "polygons", "count": components.component_count}

    def _check_budget(self, memory_estimate: MemoryEstimate, advice: MessageLike) -> None:
        try:
            memory_estimate.plan_thread_count(self.executor.memory_budget_bytes, 1)
        except UserError as error:
            raise UserError(t"{error.message} {advice}") from None


class ZoneExport(ExportJob):
    """The input zones, with statistics for each class."""

    def __init__(
        self,
        result: Result,
        location: str,
        executor: Executor,
        zones: filesystem.Location,
        sheet: str | None,
    ) -> None:
        from urbanchunks.gis.export.vector_files import check_vector_destination

        super().__init__(result, location, executor)
        self.input_locations = [filesystem.resolve_location(zones)]
        check_vector_destination(
            location, "zones", needs_geometry=False, input_locations=self.input_locations
        )
        polygons = read_zones(zones, self.grid, layer_name=sheet)
        assert polygons
        self.zones = polygons

    def write_files(self, label_map: LabelMap, directory: Path) -> dict[str, object]:
        """Write the zones."""
        from urbanchunks.gis.export.vector_files import (
            GeometryMetadata,
            estimate_writer_bytes,
            write_vector_file,
        )

        executor, zones, path = self.executor, self.zones, directory / self.file_names[0]
        label_map = replace(label_map, layers=self.result.label_map.layers)
        table = ZonalStatisticsTable(zones, label_map, self.grid)
        writer_bytes = estimate_writer_bytes(path, zones.count, len(table.column_names))
        memory_estimate = estimate_zonal_memory(zones, writer_bytes)
        with executor.start_scheduler(memory_estimate, [label_map.labels.location]):
            executor.start_stage("Add up the zones")
            write_vector_file(
                path,
                (rows for rows, _ in table.iter_batches(executor)),
                GeometryMetadata.from_wkb_headers(zones.wkb_headers, zones.crs),
            )
        return {"kind": "zones", "count": zones.count}


class CloudExport(ExportJob):
    """Clouds with a label for each point: all in one file, or a copy of each in a directory."""

    def __init__(
        self,
        result: Result,
        location: str,
        executor: Executor,
        clouds: list[filesystem.Location],
        z_unit: str | None,
    ) -> None:
        from urbanchunks.gis.export.point_files import CLOUD_SUFFIXES, get_output_file_name
        from urbanchunks.gis.readers.georeferenced_clouds import georeference_clouds
        from urbanchunks.io.discovery import discover_input_files

        super().__init__(result, location, executor)
        input_files = [f for f in discover_input_files(clouds) if f.is_explicit or f.kind == "las"]
        if not input_files:
            raise UserError(t"{Option('points')} names no LAS or LAZ file.")
        self.clouds = georeference_clouds(input_files, self.grid, z_unit)
        self.input_locations, self.clouds_per_file = (
            [file.location for file in input_files],
            [self.clouds],
        )
        if filesystem.get_suffix(location) not in CLOUD_SUFFIXES or location.lower().endswith(
            ".copc.laz"
        ):
            if filesystem.get_suffix(location) and not filesystem.get_filesystem(location).isdir(
                location
            ):
                raise UserError(
                    "The output for points must be a plain .laz or .las, or a directory."
                )
            self.output_directory, self.file_names = (
                location,
                list(map(get_output_file_name, self.clouds)),
            )
            self.clouds_per_file = [[cloud] for cloud in self.clouds]
        name, count = Counter(name.casefold() for name in self.file_names).most_common(1)[0]
        if count > 1:
            raise UserError(
                f"Several clouds are named {name}. Export them to different directories."
            )
        self.heights = HeightReader.from_label_map(result.label_map, result.find_store())
        if self.heights is None and not result.find_store():
            raise UserError(
                f"A point's own height needs the store that {result.location} was made from, and "
                "that is gone, changed or was never kept. Run ingest, then predict on its store."
            )

    def write_files(self, label_map: LabelMap, directory: Path) -> dict[str, object]:
        """Write the clouds."""
        from urbanchunks.gis.export.point_files import write_labelled_cloud

        executor, names = self.executor, get_class_names(label_map.legend)
        labeller = self._build_labeller(label_map, str(directory.with_name("ground")))
        # The copies are written by this process.
        MemoryEstimate(_POINT_COPY_BYTES).plan_thread_count(executor.memory_budget_bytes, 1)
        executor.start_stage("Label points")
        files_and_clouds = zip(self.file_names, self.clouds_per_file, strict=True)
        written = [write_labelled_cloud(directory / n, c, labeller) for n, c in files_and_clouds]
        counts = [sum(int(part[label]) for part in written) for label in (*range(len(names)), -1)]
        if not any(counts[:-1]):
            raise UserError("No point lies on a labelled cell. Check the clouds' CRS.")
        if counts[-1]:
            log_note(
                f"{counts[-1]:,} points are noise, withheld or on no labelled cell. They get the "
                f"value {label_map.labels.fill_value}."
            )
        classes = dict(zip(names, counts, strict=False))
        return {"kind": "points", "count": sum(counts), "classes": classes}

    def _build_labeller(self, label_map: LabelMap, scratch_directory: str) -> PointLabeller:
        from urbanchunks.gis.export.point_labels import (
            HeightLabelLookup,
            PointLabeller,
            write_ground_array,
        )
        from urbanchunks.gis.highest_points import TASK_BYTES, rasterise_highest_points

        executor, labels, heights = self.executor, label_map.labels, self.heights
        if heights is None:
            log_note("The store has no ground, so each point takes the label of its cell.")
            return PointLabeller(labels, self.grid)
        if heights.ground is None:
            log_note(
                "The result's store is unavailable, so the ground is taken from each cell's height "
                "and its highest point. That holds if these are the clouds that were mapped."
            )
            with executor.start_scheduler(MemoryEstimate(TASK_BYTES), self.input_locations[:1]):
                executor.start_stage("Find the ground")
                with rasterise_highest_points(
                    self.clouds, self.grid, labels.chunks, executor
                ) as highest:
                    heights = replace(
                        heights, ground=write_ground_array(highest, heights, scratch_directory)
                    )
        model = self.result.model
        if model and model.method == "cover":
            return PointLabeller(
                labels,
                self.grid,
                heights,
                HeightLabelLookup.from_landcover(model.get_class_index, len(model.legend)),
            )
        height_classes = HeightLabelLookup.from_label_map(label_map, heights)
        return PointLabeller(labels, self.grid, heights, height_classes)
