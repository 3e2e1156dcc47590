"""Format detection, which may run while other threads do."""

import warnings
from pathlib import Path

import rasterio

from urbanchunks.io.discovery import discover_input_files


def test_discover_keeps_warning_filter_that_is_added_meanwhile(monkeypatch):
    Path("a.unknown").write_text("a,b\n1,2\n")
    open_raster = rasterio.open

    def add_filter_and_open(location):
        warnings.simplefilter("error", BytesWarning)
        return open_raster(location)

    monkeypatch.setattr(rasterio, "open", add_filter_and_open)
    discover_input_files(["a.unknown"])
    assert ("error", None, BytesWarning, None, 0) in warnings.filters
