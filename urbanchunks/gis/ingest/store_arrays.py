"""Ingest of rasters and clouds: a sample is a cell, or a row of cells."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from urbanchunks.engine.limits import CHUNK_SIDE
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.chunked_array import ChunkedArray, create_grid_array
from urbanchunks.engine.storage.encoding import Packing
from urbanchunks.engine.storage.features import Features, Recipe
from urbanchunks.engine.storage.matrices import ChunkedMatrix
from urbanchunks.engine.storage.row_reader import validate_matrix
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_size
from urbanchunks.gis.features.bands import BandsFamily
from urbanchunks.gis.features.base import FeatureConfig
from urbanchunks.gis.features.compatibility import check_recipes_compatible
from urbanchunks.gis.ingest.cell_writer import ChunkWriteJob, SamplingGrid, SurfaceChunkWriter
from urbanchunks.gis.ingest.feature_scales import FeatureScaler
from urbanchunks.gis.ingest.feature_windows import (
    FeatureComputation,
    LayerReader,
    MosaicLayerReader,
    ScratchLayerReader,
)
from urbanchunks.gis.ingest.ground import GroundLayers
from urbanchunks.gis.ingest.ground_filter import GroundFilter
from urbanchunks.gis.ingest.layers import Surface
from urbanchunks.gis.ingest.options import SurfaceOptions
from urbanchunks.io import sample_writer
from urbanchunks.io.compression import choose_compression
from urbanchunks.io.stacked_matrix import MatrixPart, StackedMatrix
from urbanchunks.messages import Option
from urbanchunks.notes import log_note, logger

if TYPE_CHECKING:
    from urbanchunks.engine.clustering.sketch.projection import Projector

_MAX_UNCHECKED_CHUNKS = 50_000  # listing more chunks takes seconds, so limits are checked first
_MIN_CHUNK_SIDE = 64  # applies with a large step; smaller chunks would be mostly overhead
_MIN_UPSAMPLING_RATIO = 1.2  # a smaller ratio of cell sizes can result from reprojection alone
_MAX_COMPRESSION_RATIO = 8  # of packed features, in a town
_TRIAL_POSITIONS = (0.29, 0.67)  # among the chunks; not round, to avoid the start of a row
_RESERVED_NAMES = ("features", "feature", "x", "y", "spatial_ref", "ground")

WritePlan = tuple[SurfaceChunkWriter, list[ChunkWriteJob]]  # a writer, and one job per chunk


class SurfaceStoreWriter:
    """Writes one surface's layers and features."""

    def __init__(
        self,
        surface: Surface,
        options: SurfaceOptions,
        stage_runner: StageRunner,
        staging_directory: str,
    ) -> None:
        if options.family.has_row_samples:
            options.check_unset(t"{Option('features', 'rows')}", "step", "layer")
        self.surface = surface
        self.options = options
        self.stage_runner = stage_runner
        self.staging_directory = staging_directory
        self.sampling_grid = SamplingGrid.from_surface(surface, options.step_m)
        bands = tuple(band for band in surface.bands if band != "known_ground")
        complete_bands = tuple(band for band in bands if band not in surface.partial_bands)
        cell_m = self.sampling_grid.full_grid.cell_m
        self.family = options.family.from_config(
            FeatureConfig(cell_m, options.family_argument, complete_bands, options.columns)
        )
        self.added_band_names = {
            name: list(layer.bands) for name, layer in surface.added_layers.items()
        }
        self.stored_layer_names = (
            (*bands, *["ground"] * self.family.requires_ground)
            if self.family.is_elevation_based
            else ()
        )
        self.family_feature_names = self._select_feature_names()
        self.feature_names = self.family_feature_names + [
            band for names in self.added_band_names.values() for band in names
        ]
        if len(set(self.feature_names)) < len(self.feature_names) or set(
            self.added_band_names
        ) & set(_RESERVED_NAMES):
            raise UserError(
                t"A {Option('layer')} has the name of another layer or feature. Rename it."
            )
        self.scaler = FeatureScaler(
            options.scale,
            self.family,
            self.family_feature_names,
            self.feature_names,
            surface.added_layers,
        )
        self.ground_layers = self._create_ground_layers() if self.family.requires_ground else None
        self.projector: Projector | None = None

    def write_arrays(self, *, projects_chunks: bool) -> tuple[Features, dict[str, ChunkedArray]]:
        """Write every array, and return the feature metadata and the arrays.

        With `projects_chunks`, features of a fixed scale are also projected for the store's sketch.
        """
        options = self.options
        if options.step and not math.isclose(
            self.sampling_grid.store_grid.cell_m[1], options.step, rel_tol=1e-6
        ):
            log_note(
                f"A step is whole cells, so it is {self.sampling_grid.store_grid.cell_m[1]:g} m."
            )
        recipe = Recipe(
            features=options.feature_spec,
            input_kind="cloud" if "lowest" in self.surface.bands else "raster",
            resolution_m=self.sampling_grid.full_grid.cell_m[1],
            native_m=self.surface.native_cell_m,
            step_m=options.step,
            revision=self.family.revision,
            layers=self.added_band_names,
        )
        if options.model_features:
            check_recipes_compatible(
                options.model_features.recipe,
                recipe,
                str(self.surface.main_layers[0].tiles[0].file),
            )
        if self.family.is_resolution_dependent and recipe.input_kind == "raster":
            self._warn_if_upsampled()
        plans = self._plan_stages()
        self._check_disk_space(list(plans.values()))
        if self.ground_layers:
            self.ground_layers.write_layers(self.surface, self.stage_runner)
        arrays, written = {}, {}
        for stage, (chunk_writer, jobs) in plans.items():
            if jobs and "features" in chunk_writer.arrays:
                chunk_writer = self._choose_compression(chunk_writer, jobs)
                if projects_chunks and not chunk_writer.computes_moments:
                    chunk_writer = chunk_writer.add_projector(jobs, self.scaler.compute_scale([]))
                    self.projector = chunk_writer.projector
            results = self.stage_runner.run_stage(stage, chunk_writer, jobs)
            for name, array in chunk_writer.arrays.items():
                written[name] = [result[name] for result in results]
                arrays[name] = sample_writer.register_chunks(array, written[name])
        if self.family.has_row_samples:
            arrays["features"], scale = self._write_row_samples(arrays["elevation"])
            return Features(Features.from_column_count(len(scale)).names, scale, recipe), arrays
        unlabelled_count = (
            arrays[self.stored_layer_names[0]].valid_count - arrays["features"].valid_count
            if self.stored_layer_names
            else 0
        )
        if self.added_band_names and unlabelled_count:
            log_note(
                t"{unlabelled_count:,} cells have a height but no value in a {Option('layer')}, "
                t"and get no label."
            )
        if constant := [
            self.feature_names[j] for j in sample_writer.find_constant_features(written["features"])
        ]:
            log_note(
                f"Every cell has the same {', '.join(constant)}, which cannot tell clusters apart."
            )
        return Features(
            self.feature_names, self.scaler.compute_scale(written["features"]), recipe
        ), arrays

    def _warn_if_upsampled(self) -> None:
        native_m, cell_m = self.surface.native_cell_m, self.sampling_grid.full_grid.cell_m[1]
        if native_m > _MIN_UPSAMPLING_RATIO * cell_m:
            log_note(
                t"Most of the input has cells of {native_m:g} m. Cells of {cell_m:g} m add no "
                t"detail, and their smoothed textures confuse trees with roofs. Leave out "
                t"{Option('resolution')} before you rely on the map.",
                logging.WARNING,
            )

    def _select_feature_names(self) -> list[str]:
        """Return the family's features, or those of them that `--columns` names."""
        requested_names = [
            name for name in self.options.columns if name in self.family.selectable_features
        ]
        if missing_names := [
            name for name in requested_names if name not in self.family.feature_names
        ]:
            raise UserError(
                f"This input gives {', '.join(self.family.feature_names)}, and not "
                f"{missing_names[0]}. A cloud "
                "with return counts has other textures than a raster, so each needs its own model."
            )
        return requested_names or self.family.feature_names

    def _create_ground_layers(self) -> GroundLayers:
        full = self.sampling_grid.full_grid
        ground_filter = GroundFilter(full.cell_m, is_cloud="lowest" in self.surface.bands)
        margin = math.ceil(self.options.compute_halo_m(full.cell_m) / min(full.cell_m))
        around = full.full_window.pad(margin, margin).intersect(
            full.get_covering_window(self.surface.grid.bounds)
        )
        window = full.align_window(around or full.full_window, *ground_filter.patch_shape)
        bands, has_dtm = self.surface.bands, bool(self.surface.ground_layer)
        return GroundLayers(
            self.stage_runner.scratch, full.crop(window), ground_filter, bands, has_dtm
        )

    def _create_array(
        self, name: str, band_count: int = 0, packing: Packing | None = None
    ) -> ChunkedArray:
        side = int(
            np.clip(2 * CHUNK_SIDE // max(self.sampling_grid.stride), _MIN_CHUNK_SIDE, CHUNK_SIDE)
        )
        array = create_grid_array(
            f"{self.staging_directory}/{name}",
            self.sampling_grid.store_grid.full_window,
            band_count or 1,
            side,
            packing,
        )
        return (
            array if band_count else replace(array, shape=array.shape[1:], chunks=array.chunks[1:])
        )

    def _plan_stages(self) -> dict[str, WritePlan]:
        """Plan a stage for each shape of chunk. Narrow features share theirs with the layers."""
        layers = {name: self._create_array(name) for name in self.stored_layer_names}
        if self.family.has_row_samples:
            return {
                "write-layers": self._plan_stage(
                    layers, FeatureComputation(self.stored_layer_names, ())
                )
            }
        families = (
            self.family,
            *(BandsFamily(tuple(bands)) for bands in self.added_band_names.values()),
        )
        all_names = [name for family in families for name in family.feature_names]
        feature_indices = (
            None
            if all_names == self.feature_names
            else tuple(map(all_names.index, self.feature_names))
        )
        computation = FeatureComputation((), families, feature_indices)
        features = self._create_array("features", len(self.feature_names), computation.packing)
        if all(array.chunks == features.chunks[1:] for array in layers.values()):
            computation = replace(computation, stored_layer_names=self.stored_layer_names)
            return {
                "compute-features": self._plan_stage(layers | {"features": features}, computation)
            }
        return {
            "write-layers": self._plan_stage(
                layers, FeatureComputation(self.stored_layer_names, ())
            ),
            "compute-features": self._plan_stage({"features": features}, computation),
        }

    def _choose_compression(
        self, chunk_writer: SurfaceChunkWriter, jobs: list[ChunkWriteJob]
    ) -> SurfaceChunkWriter:
        """Return `chunk_writer` with the compression of its features, if the disk has room."""
        features = chunk_writer.arrays["features"]
        features, size_bytes = choose_compression(
            features,
            len(jobs) * features.chunk_bytes,
            self.options.compression,
            [
                partial(chunk_writer.read_valid_features, jobs[int(position * len(jobs))])
                for position in _TRIAL_POSITIONS
            ],
            self.stage_runner,
        )
        logger.info("The features will take about %s.", format_size(size_bytes))
        sample_writer.check_disk_space(
            self.staging_directory, size_bytes, 0, self.sampling_grid.store_grid.cell_m[1]
        )
        return replace(chunk_writer, arrays=chunk_writer.arrays | {"features": features})

    def _estimate_min_chunk_bytes(self, array: ChunkedArray) -> int:
        """Return a chunk's size before any trial of compression, assuming the best plausible."""
        may_shrink = array.packing and self.options.compression != "none"
        return array.chunk_bytes // (_MAX_COMPRESSION_RATIO if may_shrink else 1)

    def _plan_stage(
        self, arrays: dict[str, ChunkedArray], computation: FeatureComputation
    ) -> WritePlan:
        """Return a writer, and a job for each chunk that intersects a tile and the area."""
        moments = bool(self.added_band_names) or self.scaler.get_fixed_scale() is None
        chunk_writer = SurfaceChunkWriter(
            replace(self.sampling_grid, area=None), arrays, computation.values_per_cell, moments
        )
        block = self.sampling_grid.get_chunk_span_cells(next(iter(arrays.values())))
        self._check_estimated_disk_space(arrays, block)
        added = [layer for layer in self.surface.added_layers.values() if computation.families]
        mosaics = [
            layer.to_mosaic(self.sampling_grid.full_grid)
            for layer in (*self.surface.main_layers, *added)
        ]
        block_mosaics = [
            mosaic.split_into_blocks(*block, max(computation.halo_cells)) for mosaic in mosaics
        ]
        # With a ground layer, the main layers are already mosaicked in scratch storage, and are
        # read from there.
        joined = self._create_scratch_readers(computation.input_layer_names)
        direct = list(zip(mosaics, block_mosaics, strict=True))[len(joined) :]

        def create_readers(chunk_index: tuple[int, int]) -> tuple[LayerReader, ...]:
            parts = (
                by_block.get(chunk_index) or replace(mosaic_on_grid, tiles=())
                for mosaic_on_grid, by_block in direct
            )
            return (*map(MosaicLayerReader, parts), *joined)

        return chunk_writer, chunk_writer.build_jobs(
            self.sampling_grid,
            (
                (chunk_index, partial(computation, create_readers(chunk_index)))
                for chunk_index in block_mosaics[0]
            ),
        )

    def _create_scratch_readers(self, layer_names: list[str]) -> tuple[ScratchLayerReader, ...]:
        if self.ground_layers is None:
            return ()
        ground_window = self.sampling_grid.full_grid.get_covering_window(
            self.ground_layers.grid.bounds
        )
        joined = tuple(name for name in layer_names if name in self.stored_layer_names)
        return (
            ScratchLayerReader(
                self.ground_layers, joined, (-ground_window.row, -ground_window.column)
            ),
        )

    def _check_estimated_disk_space(
        self, arrays: dict[str, ChunkedArray], block_shape: tuple[int, int]
    ) -> None:
        max_chunk_count = (
            self.surface.main_layers[0]
            .to_mosaic(self.sampling_grid.full_grid)
            .estimate_max_block_count(*block_shape)
        )
        if max_chunk_count > _MAX_UNCHECKED_CHUNKS:
            area = self.sampling_grid.area
            area_fraction = area.area / area.envelope.area if area else 1
            size = int(max_chunk_count * area_fraction) * sum(
                map(self._estimate_min_chunk_bytes, arrays.values())
            )
            sample_writer.check_disk_space(
                self.staging_directory, size, 0, self.sampling_grid.store_grid.cell_m[1]
            )

    def _check_disk_space(self, plans: list[WritePlan]) -> None:
        size = sum(
            len(jobs) * self._estimate_min_chunk_bytes(a)
            for chunk_writer, jobs in plans
            for a in chunk_writer.arrays.values()
        )
        scratch = 0
        if self.ground_layers:
            chunk_writer, jobs = plans[0]
            cells = len(jobs) * math.prod(
                self.sampling_grid.get_chunk_span_cells(chunk_writer.arrays["ground"])
            )
            cells = min(cells, math.prod(self.ground_layers.grid.full_window.shape))
            scratch = cells * np.dtype("f4").itemsize * (len(self.stored_layer_names) + 1)
        sample_writer.check_disk_space(
            self.staging_directory, size, scratch, self.sampling_grid.store_grid.cell_m[1]
        )

    def _write_row_samples(self, heights: ChunkedArray) -> tuple[ChunkedArray, list[float]]:
        dtype = np.dtype("f4")
        shape = validate_matrix("A raster read as rows", heights.shape, dtype)
        stack = StackedMatrix((MatrixPart(0, ChunkedMatrix(heights, shape, dtype)),), shape, dtype)
        return sample_writer.write_rows(
            self.stage_runner,
            self.staging_directory,
            stack,
            self.scaler.get_fixed_scale() is None,
            self.options.compression,
        )
