"""Areas and zones: boxes, and polygons from any vector file."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
from affine import Affine
from rasterio.features import geometry_mask

from urbanchunks.engine.storage.filesystem import Location
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.errors import UserError
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

if TYPE_CHECKING:
    from urbanchunks.gis.readers.vectors import FeatureBatch, VectorLayer

# rasterio suppresses a warning there in a way that is not thread-safe.
_RASTERISE_LOCK = threading.Lock()


def repair_polygons(geometries: np.ndarray) -> np.ndarray:
    """Return `geometries` made valid, with only the polygonal parts of each collection."""
    shapes = geometries.copy()
    is_invalid = ~shapely.is_valid(shapes) & ~shapely.is_missing(shapes)
    shapes[is_invalid] = shapely.make_valid(
        shapes[is_invalid], method="structure", keep_collapsed=False
    )
    is_collection = shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
    shapes[is_collection] = shapely.buffer(shapes[is_collection], 0)
    return shapes


def _iter_polygon_batches(
    layer: VectorLayer, batches: Iterable[FeatureBatch]
) -> Iterator[FeatureBatch]:
    """Yield the features in `batches` that have an area, with invalid geometries repaired."""
    polygon_count = skipped_count = 0
    for batch in batches:
        shapes = repair_polygons(batch.geometries)
        has_area = shapely.area(shapes) > 0
        polygon_count += has_area.sum()
        skipped_count += (~has_area).sum()
        yield replace(batch, geometries=shapes).filter_features(has_area)
    if not polygon_count and (skipped_count or not layer.extent):
        raise UserError(f"{layer.location} holds no polygons.")
    if skipped_count:
        log_note(f"Left out {skipped_count:,} feature(s) of {layer.location} that have no area.")


@contextmanager
def open_map_polygons(
    location: Location, grid: Grid, layer_name: str | None
) -> Iterator[tuple[VectorLayer, Iterator[FeatureBatch]]]:
    """Provide a layer and its polygons in the CRS of `grid`, which at least one must meet."""
    from urbanchunks.gis.readers.vectors import open_vector_layer

    def iter_checked_batches() -> Iterator[FeatureBatch]:
        meets_map = False
        for batch in _iter_polygon_batches(layer, batches):
            meets_map = meets_map or intersects_grid(batch.geometries, grid)
            yield batch
        if not meets_map:
            raise build_no_overlap_error(f"No polygon in {location}", layer.map_bounds, grid)

    layer = open_vector_layer(
        location, grid.crs, extent=grid.bounds, sheet=layer_name, cell_m=min(grid.cell_m)
    )
    with layer.open_batches() as batches:
        yield layer, iter_checked_batches()


def read_area(area: Any, crs: str | None, *, cell_m: float) -> shapely.Geometry:
    """Return one shape from a vector file, or from XMIN,YMIN,XMAX,YMAX in `crs`."""
    try:
        box = [
            float(part)
            for part in (area if isinstance(area, tuple | list) else str(area).split(","))
        ]
    except ValueError:
        from urbanchunks.gis.readers.vectors import open_vector_layer

        layer = open_vector_layer(area, crs, cell_m=cell_m)
        with layer.open_batches() as batches:
            parts = [shapely.union_all(b.geometries) for b in _iter_polygon_batches(layer, batches)]
        return shapely.union_all(parts)
    if len(box) != 4 or not (box[0] < box[2] and box[1] < box[3] and math.isfinite(sum(box))):
        raise UserError(
            t"{Option('area')} needs a polygon file or XMIN,YMIN,XMAX,YMAX, not {area}."
        )
    return shapely.box(*box)


def clip_to_grid(geometry: shapely.Geometry, grid: Grid) -> shapely.Geometry | None:
    """Return the part of `geometry` near `grid`, or None if they do not intersect."""
    clipped = shapely.clip_by_rect(geometry, *grid.crop(grid.full_window.pad(1, 1)).bounds)
    return None if clipped.is_empty or not clipped.area else clipped


def intersects_grid(geometries: np.ndarray, grid: Grid) -> bool:
    """Return whether any of `geometries` meets the extent of `grid`."""
    return bool(shapely.intersects(shapely.box(*grid.bounds), geometries).any())


def rasterise_mask(geometry: shapely.Geometry, grid: Grid) -> np.ndarray:
    """Return the mask of the cells whose centres lie in `geometry`."""
    with _RASTERISE_LOCK:
        mask: np.ndarray = geometry_mask(
            [geometry], grid.full_window.shape, Affine(*grid.affine), invert=True
        )
    return mask


def build_no_overlap_error(subject: str, bounds: Iterable[float], grid: Grid) -> UserError:
    """Return the error for geometries or points that are all outside `grid`."""
    input_extent, map_extent = (
        ",".join(f"{edge:.9g}" for edge in box) for box in (bounds, grid.bounds)
    )
    advice = t"Check its CRS"
    if not grid.crs:
        advice = t"The map has no CRS: give it one with ingest's {Option('crs')}"
    return UserError(
        t"{subject} lies on the map. It spans {input_extent}, and the map {map_extent}. {advice}."
    )
