"""The map of a table's polygons in its report."""

import base64
import io
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from PIL import Image
from result_factories import write_layer

import urbanchunks

NAMES = ["</svg><script>", "b & c", "d", "e", "f"]
SQUARES = [*shapely.box([0, 1, 0, 1], [61, 61, 59, 59], [1, 2, 1, 2], [63, 63, 61, 61]), None]


def cluster_layer(shapes, crs):
    fields = {"name": NAMES, "noise": [1.5, 9, 8, np.nan, 2]}
    result = urbanchunks.cluster(
        urbanchunks.ingest(write_layer("a.gpkg", shapes, fields, crs)), k=2
    )
    page = Path(result.location, "report.html").read_text()
    svg = re.search(r'id="polygons">\s*(<svg.*?</svg>)', page, re.S)
    return svg and ElementTree.fromstring(svg[1]), [c["colour"] for c in result.clusters]


def test_polygon_map_draws_named_paths_north_up():
    svg, colours = cluster_layer(SQUARES, "EPSG:4326")
    assert [path.get("fill") for path in svg] == [colours[0], colours[1], colours[1], "#dddddd"]
    assert [path.findtext("title").splitlines()[0] for path in svg] == NAMES[:4]
    points = np.array(re.findall(r"\d+", svg[0].get("d")), int).reshape(-1, 2)
    assert points.min(axis=0).tolist() == [0, 0]
    assert np.divide(*points.max(axis=0)) == pytest.approx(np.cos(np.radians(61)) / 2, abs=1e-3)


def test_polygon_map_is_an_image_for_many_polygons(monkeypatch):
    monkeypatch.setattr("urbanchunks.report.polygon_map._MAX_PATHS", 3)
    (element,), colours = cluster_layer(SQUARES, "EPSG:27700")
    image = Image.open(io.BytesIO(base64.b64decode(element.get("href").partition(",")[2])))
    centres = [(image.width * x // 4, image.height * y // 4) for y in (1, 3) for x in (1, 3)]
    actual = ["#" + bytes(image.getpixel(centre)[:3]).hex() for centre in centres]
    assert actual == [colours[0], colours[1], colours[1], "#dddddd"]


def test_polygon_map_is_absent_for_points():
    assert cluster_layer(shapely.points(range(5), 0), "EPSG:27700")[0] is None
