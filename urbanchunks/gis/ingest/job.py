"""An ingest of rasters and clouds, from its files to its arrays."""

from dataclasses import dataclass, replace
from os import PathLike

from urbanchunks.engine.runtime.memory import MB
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.features import Features
from urbanchunks.errors import UserError
from urbanchunks.gis.cloud_layers import CLOUD_LAYERS
from urbanchunks.gis.ingest.added_layers import LayerInputs
from urbanchunks.gis.ingest.layers import read_surface
from urbanchunks.gis.ingest.options import SurfaceOptions
from urbanchunks.gis.ingest.store_arrays import SurfaceStoreWriter
from urbanchunks.gis.readers import registry
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.tile import Tile
from urbanchunks.io.discovery import discover_input_files
from urbanchunks.io.formats import NETCDF_SUFFIXES
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.options.converters import to_list

_CLOUD_TASK_BYTES = 210 * MB  # measured, with a margin: a batch of points and its cell records


@dataclass(frozen=True)
class SurfaceJob:
    """An ingest job: the input files of a surface, its DTM and its added layers."""

    input_files: list[InputFile]
    dtm_files: list[InputFile]
    layer_inputs: LayerInputs
    options: SurfaceOptions

    @classmethod
    def from_options(cls, input_files: list[InputFile], options: SurfaceOptions) -> SurfaceJob:
        """Find the files that the options name. They may be in the inputs' directories too."""
        dtm = discover_input_files(to_list(options.dtm)) if options.dtm else []
        layers = {
            name: _resolve_layer_input(name, layer_input)
            for name, layer_input in options.layer.items()
        }
        job = cls([], dtm, layers, options)
        used_files = {(file.location, file.zip_members) for file in job.all_files}
        surface_files = [
            file for file in input_files if (file.location, file.zip_members) not in used_files
        ] or input_files
        if not (options.features or options.columns or dtm) and _is_series_cube(
            surface_files[0], options.crs
        ):
            log_note(
                t"The input is a cube, so each cell's series is its features "
                t"({Option('features', 'bands')})."
            )
            options = replace(options, features="bands")
        return cls(surface_files, dtm, layers, options)

    @property
    def all_files(self) -> list[InputFile]:
        """Every file that is read."""
        added = (
            layer_input
            for layer_input in self.layer_inputs.values()
            if isinstance(layer_input, list)
        )
        return [
            *self.input_files,
            *self.dtm_files,
            *(file for layer_input in added for file in layer_input),
        ]

    def get_fingerprints(self) -> list[object]:
        """Return fingerprints of every file that the store depends on."""
        area = self.options.area and filesystem.list_file_fingerprints(
            filesystem.resolve_location(str(self.options.area))
        )
        return [self.all_files, registry.get_dependency_fingerprints(self.all_files), area]

    def estimate_task_bytes(self) -> int:
        """Return the memory that one task takes."""
        has_clouds = any(file.kind in ("las", "xyz") for file in self.all_files)
        read_bytes = registry.estimate_read_task_bytes(self.all_files)
        return max(self.options.family.task_bytes, read_bytes, has_clouds * _CLOUD_TASK_BYTES)

    def run(
        self, stage_runner: StageRunner, staging_directory: str, *, projects_chunks: bool
    ) -> tuple[Features, dict[str, ChunkedArray], SurfaceStoreWriter]:
        """Write every array, and return the feature metadata, the arrays and their writer."""
        surface = read_surface(
            self.input_files, self.dtm_files, self.options, stage_runner, self.layer_inputs
        )
        store_writer = SurfaceStoreWriter(surface, self.options, stage_runner, staging_directory)
        features, arrays = store_writer.write_arrays(projects_chunks=projects_chunks)
        surface.log_dropped_outliers()
        return features, arrays, store_writer


def _resolve_layer_input(
    layer_name: str, locations: list[str | PathLike[str]] | None
) -> list[InputFile] | str:
    """Return a layer's input files, or its key in `CLOUD_LAYERS`."""
    cloud_layer_name = str(locations[0]) if locations else layer_name
    if cloud_layer_name in CLOUD_LAYERS and not (
        locations and filesystem.exists(filesystem.resolve_location(cloud_layer_name))
    ):
        return cloud_layer_name
    if not locations:
        raise UserError(
            t"{Option('layer')} needs NAME=INPUT, intensity or rgb, not {layer_name!r}."
        )
    return discover_input_files(locations)


def _is_series_cube(file: InputFile, crs: str | None) -> bool:
    if file.kind != "zarr" and file.suffix not in NETCDF_SUFFIXES:
        return False
    first = registry.open_surface_sources(file, SurfaceReadOptions(is_elevation=False, crs=crs))[0]
    return isinstance(first, Tile) and first.is_series
