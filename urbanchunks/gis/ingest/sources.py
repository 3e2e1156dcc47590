"""Opening of input files as tiles and clouds, and their selection by area of interest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.grid import Bounds, Window
from urbanchunks.gis.crs import transform_bounds
from urbanchunks.gis.ingest import survey
from urbanchunks.gis.ingest.survey import SurfaceSource
from urbanchunks.gis.readers.points import PointCloud
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.registry import open_surface_sources
from urbanchunks.gis.readers.tile import DecodeJob, Tile
from urbanchunks.io.input_file import InputFile
from urbanchunks.notes import log_note

_BOUNDS_ROUNDING_FRACTION = 0.01  # of a cloud's extent; some writers round the bounds


def open_input_files(
    input_files: Sequence[InputFile],
    read_options: SurfaceReadOptions,
    stage_runner: StageRunner,
    stage_suffix: str,
) -> list[SurfaceSource]:
    """Read the headers. Text points that lie on a grid are read whole, and become tiles."""
    stage_runner.executor.start_stage("Read headers")
    sources = [
        source
        for index, file in enumerate(input_files)
        for source in open_surface_sources(
            file,
            replace(
                read_options,
                scratch_directory=f"{stage_runner.scratch}/decoded{stage_suffix}/{index}",
            ),
        )
    ]
    gridded_clouds = {n: s for n, s in enumerate(sources) if isinstance(s, PointCloud) and s.grid}
    decoded_spans = stage_runner.run_stage(
        "read-text-grids", _decode_text_grid, list(gridded_clouds.values()), stage_suffix
    )
    for (index, cloud), spans in zip(gridded_clouds.items(), decoded_spans, strict=True):
        if cloud.grid and spans:
            sources[index] = cloud.grid.build_tile(cloud, [Window(*span) for span in spans])
    for message in (message for source in sources for message in source.notes):
        log_note(message)
    return sources


def _decode_text_grid(cloud: PointCloud) -> list[Window] | None:
    return cloud.grid.decode(cloud) if cloud.grid else None


@dataclass(frozen=True)
class SpatialFilter:
    """Selects the inputs that intersect `bounds`, in `crs`. None selects every input."""

    bounds: Bounds | None
    crs: str | None

    def intersects_source(self, source: SurfaceSource) -> bool:
        """Return whether `source` declares an extent that intersects `bounds`."""
        return self.bounds is None or any(
            map(self._intersects_bounds, survey.get_source_footprints(source, self.crs))
        )

    def clip_footprints(self, source: SurfaceSource) -> list[Bounds]:
        """Return the parts of the footprints of `source` that are within `bounds`."""
        boxes = filter(self._intersects_bounds, survey.get_source_footprints(source, self.crs))
        west, south, east, north = self.bounds or (-math.inf, -math.inf, math.inf, math.inf)
        return [(max(w, west), max(s, south), min(e, east), min(n, north)) for w, s, e, n in boxes]

    def select_clouds(
        self, sources: Sequence[SurfaceSource], stage_runner: StageRunner
    ) -> list[PointCloud]:
        """Return the clouds of `sources`, except those that are verified to be outside `bounds`."""
        clouds = [source for source in sources if isinstance(source, PointCloud)]
        if self.bounds is None:
            return clouds
        is_excluded = stage_runner.run_stage("check-bounds", self._excludes_cloud, clouds)
        return [cloud for cloud, excluded in zip(clouds, is_excluded, strict=True) if not excluded]

    def _excludes_cloud(self, cloud: PointCloud) -> bool:
        if not cloud.has_exact_count or cloud.notes or cloud.bounds[0] >= cloud.bounds[2]:
            return False  # its extent is unknown until it is read
        return not self.intersects_source(cloud) and _has_valid_bounds(cloud)

    def _intersects_bounds(self, bounds: Bounds) -> bool:
        west, south, east, north = self.bounds or bounds
        return bounds[0] < east and bounds[2] > west and bounds[1] < north and bounds[3] > south

    def decode_tiles(
        self, tiles: Sequence[Tile], stage_runner: StageRunner, stage_suffix: str
    ) -> list[Tile]:
        """Return the `tiles` that intersect `bounds`, with the intersecting parts decoded."""
        selected_tiles = [tile for tile in tiles if self.intersects_source(tile)]
        jobs = [
            job
            for tile in selected_tiles
            for job in tile.decode_jobs
            if self._intersects_bounds(
                transform_bounds(tile.get_bounds(job.window), tile.crs, self.crs, tile.file)
            )
        ]
        stage_runner.run_stage("decode-tiles", _run_decode_job, jobs, stage_suffix)
        return [replace(tile, decode_jobs=()) for tile in selected_tiles]


def _has_valid_bounds(cloud: PointCloud) -> bool:
    """Return whether the header's bounds contain a sample of the points from across the file."""
    west, south, east, north = cloud.bounds
    margin = _BOUNDS_ROUNDING_FRACTION * max(east - west, north - south)
    return all(
        ((x >= west - margin) & (x <= east + margin)).all()
        and ((y >= south - margin) & (y <= north + margin)).all()
        for x, y in cloud.reader.sample_xy()
    )


def _run_decode_job(job: DecodeJob) -> None:
    job.run()
