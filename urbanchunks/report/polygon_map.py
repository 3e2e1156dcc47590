"""The map of a table's polygons: SVG paths, or an image if there are too many."""

import base64
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import shapely

from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.engine.storage.label_map import LabelMap, Legend
from urbanchunks.gis.crs import parse_crs
from urbanchunks.io.geometries import decode_polygons
from urbanchunks.results.label_table import LabelColumns, ResultKeyColumns, iter_label_tables
from urbanchunks.results.legend import format_label
from urbanchunks.results.vector_style import UNLABELLED_COLOUR

_MAX_PATHS = 10_000  # a few megabytes of page
_MAP_SIDE = 4000  # the longer side, in the paths' integer coordinates
_IMAGE_SCALE = 0.4  # pixels per unit of those coordinates
_MAX_NAME_COLUMNS = 3


@dataclass(frozen=True)
class PolygonPath:
    """One row's polygon."""

    title: str
    colour: str
    commands: str  # SVG path data


@dataclass(frozen=True)
class PolygonMap:
    """The polygons, coloured by label. It has either `paths` or `png`."""

    width: int
    height: int
    paths: list[PolygonPath] = field(default_factory=list)
    png: str = ""  # in base64


@dataclass(frozen=True)
class _Viewport:
    """The transform from the layer's CRS to the map, whose y points down."""

    origin: np.ndarray
    scale: np.ndarray
    width: int
    height: int

    @classmethod
    def from_bounds(cls, bounds: np.ndarray, crs: str | None) -> _Viewport:
        west, south, east, north = bounds
        is_geographic = crs and parse_crs(crs).is_geographic
        aspect = abs(math.cos(math.radians((south + north) / 2))) if is_geographic else 1.0
        size = np.array([(east - west) * aspect, north - south])
        factor = _MAP_SIDE / (size.max() or 1)
        width, height = np.ceil(size * factor).clip(1).astype(int).tolist()
        return cls(np.array([west, north]), np.array([aspect, -1]) * factor, width, height)

    def project_polygons(self, wkb: pa.ChunkedArray) -> np.ndarray:
        polygons = decode_polygons(wkb)
        return np.asarray(shapely.transform(polygons, lambda xy: (xy - self.origin) * self.scale))


def build_polygon_map(
    label_map: LabelMap, keys: KeyColumns | ResultKeyColumns
) -> PolygonMap | None:
    """Return the map of the geometries in `keys`, or None if none is a polygon."""
    geometry, legend = keys.geometry, label_map.legend
    assert geometry
    iter_tables = partial(iter_label_tables, LabelColumns.from_label_map(label_map), keys)
    boxes, polygon_count = [], 0
    for table in iter_tables():
        polygons = decode_polygons(table[geometry.column])
        if count := np.count_nonzero(shapely.is_geometry(polygons)):
            boxes.append(shapely.box(*shapely.total_bounds(polygons)))
            polygon_count += int(count)
    if not (boxes and np.isfinite(bounds := shapely.total_bounds(boxes)).all()):
        return None
    viewport = _Viewport.from_bounds(bounds, geometry.crs)
    batches = ((t, viewport.project_polygons(t[geometry.column])) for t in iter_tables())
    if polygon_count > _MAX_PATHS:
        return PolygonMap(viewport.width, viewport.height, png=_draw_png(batches, viewport, legend))
    paths = [path for batch in batches for path in _iter_paths(*batch, legend)]
    return PolygonMap(viewport.width, viewport.height, paths)


def _iter_paths(table: pa.Table, polygons: np.ndarray, legend: Legend) -> Iterator[PolygonPath]:
    key_names = [f.name for f in table.schema if f.type in (pa.string(), pa.large_string())]
    key_names = [name for name in key_names if name != "class"][:_MAX_NAME_COLUMNS]
    rows = table.select(["row", "label", *key_names]).to_pylist()
    outlines = shapely.simplify(polygons, 1, preserve_topology=False)
    for row, polygon in zip(rows, outlines, strict=True):
        if polygon is None:
            continue
        label, keys = row["label"], dict.fromkeys(filter(None, map(row.get, key_names)))
        text = "no label" if label is None else format_label(label, legend[label])
        colour = UNLABELLED_COLOUR if label is None else legend[label].colour
        name = ", ".join(keys) or f"Row {row['row']}"
        yield PolygonPath(f"{name}\n{text}", colour, _format_path_commands(polygon))


def _format_path_commands(polygon: shapely.Geometry) -> str:
    rings = shapely.get_rings(shapely.get_parts(polygon))
    points = (shapely.get_coordinates(ring)[:-1].round().astype(int).ravel() for ring in rings)
    return "".join(f"M{' '.join(map(str, ring.tolist()))}Z" for ring in points)


def _draw_png(
    batches: Iterator[tuple[pa.Table, np.ndarray]], viewport: _Viewport, legend: Legend
) -> str:
    from PIL import Image

    colours = [*(entry.colour + "ff" for entry in legend), UNLABELLED_COLOUR + "ff", "#00000000"]
    shape = [math.ceil(side * _IMAGE_SCALE) for side in (viewport.height, viewport.width)]
    indices = np.full(shape, len(colours) - 1, np.uint16)
    for table, polygons in batches:
        _burn_polygons(indices, polygons, table["label"].fill_null(len(legend)).to_numpy())
    palette = np.array([list(bytes.fromhex(colour[1:])) for colour in colours], np.uint8)
    Image.fromarray(palette[indices]).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _burn_polygons(image: np.ndarray, polygons: np.ndarray, values: np.ndarray) -> None:
    from affine import Affine
    from rasterio.features import rasterize

    parts, row_indices = shapely.get_parts(polygons, return_index=True)
    is_polygon = shapely.get_type_id(parts) == shapely.GeometryType.POLYGON
    if not is_polygon.any():
        return
    # rasterio reads tuples of coordinates several times faster than shapely's polygons.
    _, coordinates, (ring_offsets, part_offsets) = shapely.to_ragged_array(parts[is_polygon])
    points = list(zip(*coordinates.T.tolist(), strict=True))
    rings = [points[start:stop] for start, stop in pairwise(ring_offsets.tolist())]
    shapes = (
        {"type": "Polygon", "coordinates": rings[start:stop]}
        for start, stop in pairwise(part_offsets.tolist())
    )
    pairs = zip(shapes, values[row_indices[is_polygon]].tolist(), strict=True)
    rasterize(pairs, out=image, transform=Affine.scale(1 / _IMAGE_SCALE), all_touched=True)
