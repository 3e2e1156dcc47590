"""`assess` and `export` beside a default `cluster`, and polygons beside GDAL's."""

import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyogrio
import rasterio
import rasterio.features
import shapely

import urbanchunks
from bench.data import BenchmarkInputs
from bench.timing import URBANCHUNKS, format_speedup, print_table, time_command

_PEER = "from bench.exports import write_peer_polygons as write; write(*sys.argv[1:])"
_PEER_BATCH = 20_000


def write_peer_polygons(source: str, target: str) -> None:
    """Write `rasterio.features.shapes` of a whole map, in batches that shapely builds at once."""
    with rasterio.open(source) as tiff:
        labels, crs = tiff.read(1), tiff.crs and tiff.crs.to_wkt()
        traced_shapes = rasterio.features.shapes(
            labels, labels != tiff.nodata, transform=tiff.transform
        )
    schema = pa.schema({"cluster": pa.int32(), "area_m2": pa.float64(), "geometry": pa.binary()})

    def iter_batches() -> Iterator[pa.RecordBatch]:
        while batch := list(islice(traced_shapes, _PEER_BATCH)):
            polygons = [shape["coordinates"] for shape, _ in batch]
            rings = list(chain.from_iterable(polygons))
            xy = np.fromiter(chain.from_iterable(chain.from_iterable(rings)), float).reshape(-1, 2)
            starts = tuple(np.cumsum([0, *map(len, items)]) for items in (rings, polygons))
            shapes = shapely.from_ragged_array(shapely.GeometryType.POLYGON, xy, starts)
            cluster_ids = [int(label) for _, label in batch]
            yield pa.record_batch(
                [cluster_ids, shapely.area(shapes), shapely.to_wkb(shapes)], schema
            )

    Path(target).unlink(missing_ok=True)
    reader = pa.RecordBatchReader.from_batches(schema, iter_batches())
    pyogrio.write_arrow(reader, target, geometry_name="geometry", geometry_type="Polygon", crs=crs)


def _prepare_mirrored_cover(inputs: BenchmarkInputs, copies: int) -> tuple[str, urbanchunks.Result]:
    """Return the store and the cover of the tiles, mirrored `copies` times along each axis."""
    path = inputs.write_mirrored_geotiff(copies)
    store = urbanchunks.ingest(path, path.with_suffix(".zarr"), force=True).location
    return store, urbanchunks.cover(store, path.with_name("cover"), force=True)


def _write_synthetic_zones(directory: Path, cover: urbanchunks.Result) -> None:
    """Write 100,000 octagons as footprints, and 600 wards with a corner every 5 m."""
    grid, rng = cover.label_map.grid, np.random.default_rng(0)
    centres = shapely.points(rng.uniform(grid.bounds[:2], grid.bounds[2:], (100_000, 2)))
    wards = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(centres[:600])))
    for name, shapes in {
        "footprints": shapely.buffer(centres, rng.uniform(4, 14, len(centres)), quad_segs=2),
        "wards": shapely.segmentize(shapely.clip_by_rect(wards, *grid.bounds), 5),
    }.items():
        fields = {"class": ["building"] * len(shapes), "geometry": shapely.to_wkb(shapes)}
        layer = {"geometry_name": "geometry", "geometry_type": "Polygon", "crs": grid.crs}
        pyogrio.write_arrow(pa.table(fields), directory / f"{name}.gpkg", **layer)


def _iter_command_rows(inputs: BenchmarkInputs) -> Iterator[list[Any]]:
    directory, (store, cover) = (
        inputs.directory,
        _prepare_mirrored_cover(inputs, 1 if inputs.quick else 4),
    )
    _write_synthetic_zones(directory, cover)
    with rasterio.open(f"{cover.location}/labels.tif") as tiff:
        profile = tiff.meta | {"compress": "lzw"}
        with rasterio.open(directory / "truth.tif", "w", **profile) as truth:
            truth.write(np.roll(tiff.read(1), 1, axis=0), 1)
    wards, footprints = directory / "wards.gpkg", directory / "footprints.gpkg"
    assess, export = ("assess", cover.location, "--truth"), ("export", cover.location, "--force")
    for name, arguments in {
        "cluster": ("cluster", store, "-o", directory / "result", "--force"),
        "assess, a result": ("assess", directory / "result", "--truth", cover.location),
        "assess, a raster": (*assess, directory / "truth.tif"),
        "assess, footprints": (*assess, footprints),
        "600 wards": (*export, "--zones", wards, "-o", directory / "zones.csv"),
        "100,000 footprints": (*export, "--zones", footprints, "-o", directory / "zones.gpkg"),
        "class polygons": (*export, "-o", directory / "classes.gpkg"),
    }.items():
        yield [name, *time_command(*URBANCHUNKS, *arguments, "-q").time_and_memory]


def _iter_polygon_rows(inputs: BenchmarkInputs) -> Iterator[list[Any]]:
    target, scripts = inputs.directory / "classes.gpkg", str(Path(__file__).parents[1])
    peer = sys.executable, "-c", f"import sys; sys.path.append({scripts!r}); {_PEER}"
    for copies in (1,) if inputs.quick else (1, 2):
        cover = _prepare_mirrored_cover(inputs, copies)[1]
        measurement = time_command(
            *URBANCHUNKS, "export", cover.location, "-o", target, "--force", "-q"
        )
        peer_measurement = time_command(*peer, f"{cover.location}/labels.tif", target)
        yield [
            f"{cover.n_samples:,}",
            *measurement.time_and_memory,
            *peer_measurement.time_and_memory,
            format_speedup(peer_measurement.seconds, measurement.seconds),
        ]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time the commands that read a result."""
    print_table(
        "Reading a result, whole commands", "command | s | memory", _iter_command_rows(inputs)
    )
    header = "cells | ours, s | memory | rasterio, s | memory | speed-up"
    print_table("Class polygons to a GeoPackage", header, _iter_polygon_rows(inputs))
