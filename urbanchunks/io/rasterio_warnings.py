"""Suppression of rasterio's warning about a missing geotransform."""

import warnings


def ignore_geotransform_warning() -> None:
    """Ignore rasterio's warning about a raster with no transform, for the rest of the process.

    Readers handle such rasters themselves. `warnings.catch_warnings` would be narrower, but it is
    not thread-safe, and rasters are opened in worker threads.
    """
    warnings.filterwarnings("ignore", "Dataset has no geotransform")
