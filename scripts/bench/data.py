"""The benchmark's inputs: from the London tiles if they are available, otherwise synthetic."""

import os
from functools import cache
from pathlib import Path

import numpy as np
from scipy import ndimage

import urbanchunks
from urbanchunks.engine.storage.store import Store
from urbanchunks.gis.features.neighbourhood import NeighbourhoodFamily
from urbanchunks.gis.synthetic_town import generate_town, write_ascii_grid

Array = np.ndarray
TILE_CELLS, CELL_M = 500, 2.0


def _read_corner(path: Path) -> tuple[float, float]:
    """Return the west and south edges of an ASCII grid."""
    tokens = path.read_bytes().split(maxsplit=8)
    return float(tokens[5]), float(tokens[7])


def _read_mirrored_rows(path: Path, column_step: int, row_step: int) -> bytes:
    """Return an ASCII grid from its nodata line on. A step of -1 reverses that axis."""
    nodata_line, *rows = path.read_bytes().splitlines()[5:]
    mirrored = (b" ".join(row.split()[::column_step]) for row in rows[::row_step])
    return b"\n".join([nodata_line, *mirrored, b""])


class BenchmarkInputs:
    """Creates each input once, in `directory`. Quick inputs are a tenth of the size, or less."""

    def __init__(
        self, directory: Path, stores: list[str], ks: tuple[int, ...], *, quick: bool, brief: bool
    ) -> None:
        self.stores, self.ks, self.brief = stores, ks, brief
        real_directory = (
            Path(os.environ.get("URBANCHUNKS_REAL_DATA", "-")) / "rasters" / "london-2m"
        )
        self.is_real_data, self.quick = real_directory.is_dir(), quick
        self.directory = (
            directory / f"{'london' if self.is_real_data else 'synthetic'}{'-quick' * quick}"
        )
        self.directory.mkdir(parents=True, exist_ok=True)
        self.tiles = real_directory if self.is_real_data else self.directory / "tiles"
        self.side_cells = 250 if quick else 1000
        if not self.tiles.exists():
            self._write_town()

    def prepare_store(self, name: str) -> str:
        """Return the location of store `name` (wide, tall, sorted, terrain or elevation)."""
        path = self.directory / f"{name}.zarr"
        if path.exists():
            return str(path)
        if name in ("terrain", "elevation"):
            urbanchunks.ingest(self.tiles, path, features=name)
        elif name == "sorted":
            # The south-east 2 km square: tq2885, tq2886, tq2985 and tq2986.
            area = (
                528000,
                187000 - self.side_cells * CELL_M,
                528000 + self.side_cells * CELL_M,
                187000,
            )
            urbanchunks.ingest(self.tiles, path, features="neighbourhood:1000", area=area)
        else:
            matrix = self.directory / f"{name}.npy"
            np.save(
                matrix, self._build_wide_matrix() if name == "wide" else self._build_tall_matrix()
            )
            urbanchunks.ingest(matrix, path)
            matrix.unlink()
        return str(path)

    def write_shifted_tiles(self, count: int) -> Path:
        """Return a directory of `count` tiles in a square: the 25, mirrored so that they join."""
        directory = self.directory / f"mirrored-tiles-{count}"
        directory.mkdir(exist_ok=True)
        paths = {_read_corner(path): path for path in self.tiles.glob("*.asc")}
        ordered_paths = [paths[corner] for corner in sorted(paths)]
        side, mirror = int(np.ceil(np.sqrt(count))), cache(_read_mirrored_rows)
        for tile_index in range(len(list(directory.iterdir())), count):
            position = divmod(tile_index, side)
            west, south = (100_000 + 1000 * index for index in position)
            header = f"ncols 500\nnrows 500\nxllcorner {west}\nyllcorner {south}\ncellsize 2\n"
            column, row = (min(index % 10, 9 - index % 10) for index in position)
            steps = (1 if index % 10 < 5 else -1 for index in position)
            (directory / f"tile_{tile_index:05}.asc").write_bytes(
                header.encode() + mirror(ordered_paths[5 * column + row], *steps)
            )
        return directory

    def write_mirrored_geotiff(self, copies: int) -> Path:
        """Return one LZW GeoTIFF of the tiles, mirrored `copies` times along each axis."""
        import rasterio

        path = self.directory / f"mirrored-{copies}.tif"
        tiles = Store.open(self.prepare_store("terrain"))
        heights, grid = tiles.arrays["elevation"].read_window(tiles.grid.full_window), tiles.grid
        heights = np.pad(heights, [(0, (copies - 1) * size) for size in heights.shape], "symmetric")
        georeference = {
            "crs": grid.crs,
            "transform": rasterio.Affine(*grid.affine),
            "nodata": np.nan,
        }
        layout = {"dtype": "float32", "tiled": True, "compress": "lzw"}
        with rasterio.open(
            path, "w", "GTiff", *heights.shape[::-1], 1, **layout, **georeference
        ) as tiff:
            tiff.write(heights, 1)
        return path

    def _write_town(self) -> None:
        self.tiles.mkdir()
        surface = generate_town(5 * TILE_CELLS, CELL_M)[0]
        for i, j in np.ndindex(5, 5):
            part = surface[i * TILE_CELLS :, j * TILE_CELLS :][:TILE_CELLS, :TILE_CELLS]
            west, south = 525_000 + 1000 * j, 189_000 - 1000 * i
            write_ascii_grid(self.tiles / f"synthetic_{i}_{j}.asc", part, west, south, CELL_M)

    def _load_heights(self) -> tuple[Array, Array]:
        """Return the surface and the height above ground, with gaps filled: peers take no NaN."""
        store = urbanchunks.open_store(self.prepare_store("terrain"))
        surface, ground = store.elevation.values, store.ground.values
        nearest = ndimage.distance_transform_edt(np.isnan(surface), None, False, True)
        return surface[*nearest], np.nan_to_num(surface - ground)

    def _build_wide_matrix(self) -> Array:
        family = NeighbourhoodFamily((CELL_M, CELL_M), 1000)
        height = np.pad(self._load_heights()[1], family.halo_cells[0], mode="reflect")
        matrix = np.empty((self.side_cells, self.side_cells, 1000), np.float32)
        steps = family.offsets + 1500 + family.halo_cells[0]
        for row in range(self.side_cells):
            matrix[row] = height[
                steps[:, 0] + row, steps[:, 1] + np.arange(self.side_cells)[:, None]
            ]
        return matrix.reshape(-1, 1000)

    def _build_tall_matrix(self) -> Array:
        surface, height = self._load_heights()
        z = surface.astype(float)
        variance = ndimage.uniform_filter(z * z, 3) - ndimage.uniform_filter(z, 3) ** 2
        slope = np.arctan(np.hypot(*np.gradient(z, CELL_M)))
        layers = (
            height,
            slope,
            np.log1p(np.sqrt(abs(variance))),
            np.log1p(abs(ndimage.laplace(z))),
        )
        standardised = (
            np.stack([(v - v.mean()) / v.std() for v in layers], -1).reshape(-1, 4).astype("f4")
        )
        matrix = standardised[:2_500_000].copy() if self.quick else np.tile(standardised, (4, 1))
        matrix += 0.01 * np.random.default_rng(0).standard_normal(matrix.shape, np.float32)
        return matrix


def load_samples(store: str) -> Array:
    """Return a store's valid samples as one C-ordered array, for the in-memory peers."""
    features = urbanchunks.open_store(store).features.transpose(..., "feature").data
    matrix, count = np.empty((features.size // features.shape[-1], features.shape[-1]), "f4"), 0
    for block in features.to_delayed().ravel():
        rows = block.compute(scheduler="sync").reshape(-1, matrix.shape[1])
        rows = rows[np.isfinite(rows).all(axis=1)]
        matrix[count : count + len(rows)] = rows
        count += len(rows)
    return matrix[:count]


def generate_blobs(rows: int, features: int, groups: int, seed: int, spread: float = 2.0) -> Array:
    """Return synthetic unit-variance groups, whose centres are `spread` apart in each feature."""
    rng = np.random.default_rng(seed)
    centres = (spread * rng.standard_normal((groups, features))).astype(np.float32)
    matrix = rng.standard_normal((rows, features), np.float32)
    matrix += centres[rng.integers(groups, size=rows)]
    return matrix
