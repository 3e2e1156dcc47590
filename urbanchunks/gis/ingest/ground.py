"""The mosaic and the ground under it, as scratch layers from which any window can be read."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.limits import CHUNK_SIDE
from urbanchunks.engine.runtime.allocator import raise_mmap_threshold
from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.chunked_array import ChunkedArray, get_balanced_chunk_size
from urbanchunks.engine.storage.grid import Grid, Window
from urbanchunks.gis.ingest.grid_rays import crop_margin
from urbanchunks.gis.ingest.ground_filter import GroundFilter
from urbanchunks.gis.ingest.layers import Surface
from urbanchunks.gis.ingest.mosaic import Mosaic
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

BlockIndex = tuple[int, int]
# The tile side of one ground job: several times its halo.
_TILE_SIDE_BLOCKS = 896
_MIN_LOGGED_FRACTION = 0.0005  # less would be printed as 0.0%


@dataclass(frozen=True)
class GroundLayers:
    """Scratch layers on `grid`, whose edges are on the filter's patches."""

    scratch_directory: str
    grid: Grid
    ground_filter: GroundFilter
    bands: tuple[str, ...]
    has_dtm: bool

    @property
    def chunk_shape(self) -> BlockIndex:
        """The layers' chunk shape: whole blocks."""
        rows, columns = (
            min(CHUNK_SIDE // cells * cells, size)
            for cells, size in zip(
                self.ground_filter.block_shape, self.grid.full_window.shape, strict=True
            )
        )
        return rows, columns

    @property
    def _has_known_ground(self) -> bool:
        return self.has_dtm or "known_ground" in self.bands

    def read_layers(self, layer_names: Collection[str], window: Window) -> dict[str, np.ndarray]:
        """Return `window` of each of `layer_names`. `ground` is interpolated from blocks."""
        layers = {
            name: self._get_band_array(name).read_window(window)
            for name in layer_names
            if name != "ground"
        }
        if "ground" not in layer_names:
            return layers
        heights = {
            name: layers[name] if name in layers else self._get_band_array(name).read_window(window)
            for name in ("elevation", "lowest")
            if name in self.bands
        }
        blocks = self._read_block_ground(self.ground_filter.get_block_window(window))
        ground = self.ground_filter.interpolate_ground(blocks, window, *heights.values())
        if self._has_known_ground:
            known_ground = self._get_band_array("known_ground").read_window(window)
            np.copyto(ground, known_ground, where=~(np.isnan(known_ground) | np.isnan(ground)))
        return layers | {"ground": ground}

    def _read_block_ground(self, window: Window) -> np.ndarray:
        """Return `window` of the blocks' ground, extrapolated to one block beyond the array."""
        array = self._block_ground_array
        blocks = array.read_window(window)
        for lines, start, size in zip((blocks, blocks.T), window[:2], array.shape, strict=True):
            for index, inward in ((-1 - start, 1), (size - start, -1)):
                if 0 <= index < len(lines) and 0 <= index + 2 * inward < len(lines):
                    lines[index] = 2 * lines[index + inward] - lines[index + 2 * inward]
        return blocks

    def _get_band_array(self, name: str) -> ChunkedArray:
        return ChunkedArray(
            f"{self.scratch_directory}/layers/{name}", self.grid.full_window.shape, self.chunk_shape
        )

    @property
    def _block_ground_array(self) -> ChunkedArray:
        shape, side = self._block_summary_array.shape[1:], self.ground_filter.patch_side_blocks
        tile = tuple(
            side * get_balanced_chunk_size(size // side, _TILE_SIDE_BLOCKS // side)
            for size in shape
        )
        return ChunkedArray(f"{self.scratch_directory}/ground", shape, tile)

    def _get_tiled_array(self, name: str, depth: int, side_blocks: int) -> ChunkedArray:
        """Return `depth` layers with the ground's tiles, and cells of `side_blocks`."""
        ground = self._block_ground_array
        shape, chunks = (
            (depth, *(size // side_blocks for size in sizes))
            for sizes in (ground.shape, ground.chunks)
        )
        return ChunkedArray(f"{self.scratch_directory}/{name}", shape, chunks)

    @property
    def _candidate_array(self) -> ChunkedArray:
        return self._get_tiled_array("candidates", 2, 1)

    @property
    def _seed_array(self) -> ChunkedArray:
        return self._get_tiled_array("seeds", 4, self.ground_filter.patch_side_blocks)

    @property
    def _block_summary_array(self) -> ChunkedArray:
        (rows, columns) = self.ground_filter.block_shape
        coarse = self.grid.coarsen(*self.ground_filter.block_shape)
        depth = 1 + self._has_known_ground
        chunks = (depth, self.chunk_shape[0] // rows, self.chunk_shape[1] // columns)
        return ChunkedArray(
            f"{self.scratch_directory}/blocks", (depth, *coarse.full_window.shape), chunks
        )

    def write_layers(self, surface: Surface, stage_runner: StageRunner) -> None:
        """Write the mosaic of `surface`, then estimate the ground under it."""
        surface_mosaics = (
            surface.main_layers[0]
            .to_mosaic(self.grid)
            .split_into_blocks(*self.chunk_shape, self.ground_filter.support_halo_cells)
        )
        ground_mosaics = (
            surface.ground_layer.to_mosaic(self.grid).split_into_blocks(*self.chunk_shape)
            if surface.ground_layer
            else {}
        )
        jobs = [
            (block, mosaic, ground_mosaics.get(block)) for block, mosaic in surface_mosaics.items()
        ]
        counts = stage_runner.run_stage("join-tiles", self._write_mosaic_chunk, jobs)
        tiles = {
            tile
            for block, count in zip(surface_mosaics, counts, strict=True)
            if count
            for tile in self._get_ground_tile_indices(block)
        }
        estimated_count = self._write_block_ground(sorted(tiles), stage_runner)
        if self._has_known_ground and estimated_count >= _MIN_LOGGED_FRACTION * sum(counts) > 0:
            percentage = f"{estimated_count / sum(counts):.1%}"
            log_note(
                f"The DTM or the ground class misses {percentage} of the cells; there "
                "it is estimated."
            )
        elif estimated_count and not self._has_known_ground:
            log_note(
                t"The ground is estimated from the surface. If you have a DTM, see {Option('dtm')}."
            )

    def _write_block_ground(self, tiles: list[BlockIndex], stage_runner: StageRunner) -> int:
        """Write the ground of `tiles`, and return how many blocks were estimated."""
        array, halo, pending = self._block_ground_array, self.ground_filter.halo_blocks, tiles
        if self._has_known_ground:
            is_complete = stage_runner.run_stage("fill-ground", self._write_known_tile, tiles)
            pending = [tile for tile, done in zip(tiles, is_complete, strict=True) if not done]
        if not pending:
            return 0
        windows = (array.get_chunk_window(tile).pad(halo, halo) for tile in pending)
        nearby = {tile for window in windows for tile in window.iter_block_indices(*array.chunks)}
        stage_runner.run_stage(
            "find-terrain", self._write_candidate_tile, sorted(nearby & {*tiles})
        )
        return sum(stage_runner.run_stage("find-ground", self._estimate_ground_tile, pending))

    def _get_ground_tile_indices(self, chunk_index: BlockIndex) -> Iterable[BlockIndex]:
        """Return the indices of the ground tiles needed to interpolate `chunk_index`."""
        block_window = self.ground_filter.get_block_window(
            self._get_band_array("elevation").get_chunk_window(chunk_index)
        )
        clipped_window = (
            block_window.intersect(Window(0, 0, *self._block_ground_array.shape)) or block_window
        )
        return clipped_window.iter_block_indices(*self._block_ground_array.chunks)

    def _write_mosaic_chunk(self, job: tuple[BlockIndex, Mosaic, Mosaic | None]) -> int:
        """Write one chunk of each band, and return how many of its blocks have a height."""
        raise_mmap_threshold()
        block, surface, ground = job
        window = self._get_band_array("elevation").get_chunk_window(block)
        halo = self.ground_filter.support_halo_cells
        padded_window = window.pad(halo, halo)
        padded = dict(zip(self.bands, surface.read_window(padded_window), strict=True))
        layers = {
            name: np.ascontiguousarray(cells[window.to_slices(padded_window)])
            for name, cells in padded.items()
        }
        if ground:
            dtm_heights = ground.read_window(window)[0]
            layers["known_ground"] = np.where(
                np.isnan(dtm_heights), layers.get("known_ground", dtm_heights), dtm_heights
            )
        lowest = padded.get("lowest", padded["elevation"])
        blocks = self.ground_filter.aggregate_blocks(lowest, layers.get("known_ground"))
        if len(blocks) < self._block_summary_array.shape[0]:  # the DTM does not reach this chunk
            blocks = np.concatenate([blocks, np.full_like(blocks, np.nan)])
        if count := int(np.isfinite(blocks[0]).sum()):
            for name, values in layers.items():
                self._get_band_array(name).write_chunk(block, values)
            self._block_summary_array.write_chunk((0, *block), blocks)
        return count

    def _write_candidate_tile(self, tile_index: BlockIndex) -> None:
        raise_mmap_threshold()
        halo = self.ground_filter.candidate_halo_blocks
        window = self._block_ground_array.get_chunk_window(tile_index).pad(halo, halo)
        candidates = self.ground_filter.find_candidates(
            self._block_summary_array.read_window(window)
        )
        self._candidate_array.write_chunk((0, *tile_index), candidates)
        self._seed_array.write_chunk((0, *tile_index), self.ground_filter.select_seeds(candidates))

    def _read_known_ground(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the known ground with its holes filled, and a mask of the blocks it misses."""
        if not self._has_known_ground:
            return np.full(window.shape, np.nan, np.float32), np.ones(window.shape, bool)
        halo = self.ground_filter.hole_radius_blocks
        heights, known_ground = self._block_summary_array.read_window(window.pad(halo, halo))
        ground = self.ground_filter.fill_holes(known_ground)
        return ground, np.isnan(ground) & np.isfinite(crop_margin(heights, halo))

    def _write_known_tile(self, tile_index: BlockIndex) -> bool:
        """Write one tile of the ground if it needs no estimate, and return whether it did."""
        raise_mmap_threshold()
        window = self._block_ground_array.get_chunk_window(tile_index)
        ground, is_unknown = self._read_known_ground(window)
        if is_complete := not is_unknown.any():
            self._block_ground_array.write_chunk(tile_index, ground)
        return is_complete

    def _estimate_ground_tile(self, tile_index: BlockIndex) -> int:
        """Write one tile of the ground, and return how many of its blocks were estimated."""
        raise_mmap_threshold()
        window = self._block_ground_array.get_chunk_window(tile_index)
        ground, is_unknown = self._read_known_ground(window)
        np.copyto(ground, self._filter_window(window), where=is_unknown)
        self._block_ground_array.write_chunk(tile_index, ground)
        return int(is_unknown.sum())

    def _filter_window(self, window: Window) -> np.ndarray:
        side, halo = self.ground_filter.patch_side_blocks, self.ground_filter.residual_halo_blocks
        window = window.pad(halo, halo)
        patch_window = Window(*(size // side for size in window))
        halo = self.ground_filter.trend_halo_patches
        return self.ground_filter.estimate_block_ground(
            self._candidate_array.read_window(window),
            self._seed_array.read_window(patch_window.pad(halo, halo)),
        )
