"""The data of the report's map."""

import base64
import json
import re
import zlib
from pathlib import Path

import numpy as np
from factories import write_tif

import urbanchunks


def test_hillshade_is_continuous_across_chunks():
    south, east = np.indices((700, 1100))
    ridge = 50 + 0.8 * np.minimum(east, 1200 - east) - 0.3 * south
    store = urbanchunks.ingest(write_tif("ridge.tif", ridge.astype("f4")), features="elevation")
    urbanchunks.cluster(store, k=2)
    page = Path("clusters/report.html").read_text("utf-8")
    (level,) = json.loads(re.search(r'id="map-data"[^>]*>(.*?)</script>', page, re.S)[1])[
        "hillshade"
    ]["levels"]
    tiles = {key: zlib.decompress(base64.b64decode(text)) for key, text in level["tiles"].items()}
    shades = np.block(
        [
            [np.frombuffer(tiles[f"{i},{j}"], "u1").reshape(512, -1) for j in range(3)]
            for i in range(2)
        ]
    )
    sun = np.array([-0.5, -0.5, 0.5**0.5])  # east, south and up
    for columns, slope in (slice(599), 0.8), (slice(602, 1099), -0.8):
        normal = np.array([-slope, 0.3, 1])
        expected = round(15 * sun @ normal / np.linalg.norm(normal))
        assert (shades[:699, columns] == expected).all()
    assert (shades[700:] == 255).all()
