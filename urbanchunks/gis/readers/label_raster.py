"""Detects edits to a result's `labels.tif`, which commands would otherwise ignore."""

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.inventory import compute_file_checksum
from urbanchunks.engine.storage.label_map import LabelMap
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option

_WINDOW_SIDE = 1024


def check_labels_unedited(result_location: str, label_map: LabelMap) -> None:
    """Raise `UserError` if the result's `labels.tif` has other cells than `label_map`.

    The file may be deleted, or rewritten with the same cells, as a GIS does to add overviews.
    """
    location = f"{result_location}/labels.tif"
    if label_map.grid is None or not filesystem.exists(location):
        return
    file_entries = RESULT.read_inventory(result_location).metadata.get("files", {})
    _, checksum = file_entries.get("labels.tif", (0, ""))  # version 1 recorded none
    if compute_file_checksum(location) != checksum and not _has_same_cells(location, label_map):
        raise UserError(
            t"{location} was edited, but this command would use the original labels in "
            t"result.zarr. To use those, move the edited file out of the result. To keep the "
            t"edits, run label with {Option('overwrite', location)}."
        )


def _has_same_cells(location: str, label_map: LabelMap) -> bool:
    from rasterio.windows import Window as RasterioWindow

    from urbanchunks.gis.readers.gdal_cells import open_raster_dataset

    file, grid = InputFile.from_location(location), label_map.grid
    assert grid
    with open_raster_dataset(file.gdal_path, file) as dataset:
        is_aligned = np.allclose(dataset.transform[:6], grid.affine, rtol=1e-12)
        if dataset.shape != grid.full_window.shape or not is_aligned:
            return False
        return all(
            np.array_equal(
                dataset.read(1, window=RasterioWindow(w.column, w.row, w.columns, w.rows)),
                label_map.labels.read_window(w),
            )
            for w in grid.full_window.iter_subwindows(_WINDOW_SIDE, _WINDOW_SIDE)
        )
