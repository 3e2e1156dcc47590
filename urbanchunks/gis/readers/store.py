"""An urbanchunks store read as an input, to derive other features from its layers."""

import math
from collections import defaultdict

from affine import Affine

from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import UserError
from urbanchunks.gis.readers.cubes import open_cube
from urbanchunks.gis.readers.read_options import SurfaceReadOptions
from urbanchunks.gis.readers.tile import ChunkedTileReader, Tile
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option

# Limits the chunk infos that are sent with each task.
_CHUNKS_PER_TILE_SIDE = 16
_MIN_COMPLETE_FRACTION = 0.99  # of the cells; a layer with fewer comes from only some of the inputs


def open_zarr(file: InputFile, read_options: SurfaceReadOptions) -> Tile | list[Tile]:
    """Read a store's manifest, or the header of a cube."""
    store = Store.open_if_store(file.location)
    if store is None:
        return open_cube(file, read_options)
    if store.grid is None:
        raise UserError(f"{file} holds rows, and cannot share a store with rasters or clouds.")
    full_m = store.features.recipe.resolution_m or 0
    stored_m = store.grid.cell_m[1]
    if read_options.requires_full_resolution and not math.isclose(full_m, stored_m):
        raise UserError(
            t"{file} was made with {Option('step')}, so it has only every {stored_m:g} m of its "
            t"{full_m:g} m cells, and cannot give the same features. Ingest the original input."
        )
    layers = {name: array for name, array in store.arrays.items() if name != "features"}
    if read_options.is_elevation and not layers:
        raise UserError(t"{file} holds no heights. Use {Option('features', 'bands')}.")
    bands = tuple(
        "known_ground" if read_options.is_elevation and n == "ground" else n for n in layers
    )
    arrays = list(layers.values()) or [store.arrays["features"]]
    min_count = _MIN_COMPLETE_FRACTION * max(array.valid_count for array in arrays)
    partial_bands = tuple(name for name, array in layers.items() if array.valid_count < min_count)
    rows, columns = (_CHUNKS_PER_TILE_SIDE * size for size in arrays[0].chunks[-2:])
    chunks = defaultdict(list)
    for window in map(arrays[0].get_chunk_window, arrays[0].chunk_indices):
        chunks[window.row // rows * rows, window.column // columns * columns].append(window)
    parts = (
        part for part in store.grid.full_window.iter_subwindows(rows, columns) if part[:2] in chunks
    )
    return [
        Tile(
            file,
            Affine(*store.grid.crop(part).affine),
            part.shape,
            store.grid.crs,
            bands or tuple(store.features.names),
            ChunkedTileReader(
                tuple(array.select_window_chunks(part) for array in arrays), part[:2]
            ),
            data_windows=tuple(
                window.translate(-part.row, -part.column) for window in chunks[part[:2]]
            ),
            is_preprocessed=True,
            partial_bands=partial_bands,
            native_resolution_m=max(stored_m, store.features.recipe.native_m or full_m),
        )
        for part in parts
    ]
