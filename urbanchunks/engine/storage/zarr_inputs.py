"""Users' zarr arrays and groups: in a directory or a zip, with regular or rectilinear chunks."""

import zipfile
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from urbanchunks.engine.storage import filesystem
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

if TYPE_CHECKING:
    import zarr

ZARR_METADATA_FILES = {".zarray", ".zgroup", "zarr.json"}


def find_zipped_zarr_root(member_names: Iterable[str]) -> str | None:
    """Return the path of the zarr array or group that is all of a zip's content, if any."""
    paths = [PurePosixPath(name) for name in member_names if not name.startswith("__MACOSX")]
    roots = [path.parent for path in paths if path.name in ZARR_METADATA_FILES]
    root = min(roots, key=lambda path: len(path.parts), default=None)
    if root is None or not all(p.is_relative_to(root) or p in root.parents for p in paths):
        return None
    return "/".join(root.parts)


def open_zarr_node(location: str) -> zarr.Array[Any] | zarr.Group:
    """Open the zarr array or group in the directory or local zip at `location`."""
    import zarr
    from zarr.storage import ZipStore

    zarr.config.set({"array.rectilinear_chunks": True})  # needed even to read them
    if filesystem.get_suffix(location) != ".zip" or not zipfile.is_zipfile(location):
        return zarr.open(filesystem.to_zarr_store(location), mode="r")
    with zipfile.ZipFile(location) as archive:
        root = find_zipped_zarr_root(archive.namelist())
    return zarr.open(ZipStore(location, mode="r"), mode="r", path=root)


class AbsentChunkCheck:
    """Rejects absent chunks. zarr omits a chunk of fill values, so one may be data or lost."""

    def __init__(self, array: zarr.Array[Any], name: str, layer_name: str = "") -> None:
        self.array, self.name, self.layer_name = array, name, layer_name
        self.fill_value = float(array.fill_value or 0)
        self.chunk_edges = [np.cumsum([0, *sizes]) for sizes in array.read_chunk_sizes]

    def check_values(self, values: np.ndarray, origin: Sequence[int]) -> None:
        """Raise `UserError` if some of `values`, read at index `origin`, are in an absent chunk."""
        starts = [
            np.array([0, *(edges[(edges > first) & (edges < first + size)] - first)])
            for edges, first, size in zip(self.chunk_edges, origin, values.shape, strict=True)
        ]
        for indices in np.argwhere(values[np.ix_(*starts)] == self.fill_value):
            position = np.array([axis[index] for axis, index in zip(starts, indices, strict=True)])
            chunk = self._get_chunk_slices(position + origin)
            ends = np.subtract([axis.stop for axis in chunk], origin)
            part = values[tuple(map(slice, position, ends, strict=True))]
            if (part == self.fill_value).all() and self._is_absent(chunk):
                raise self._build_error([axis.start for axis in chunk])

    def _get_chunk_slices(self, position: np.ndarray) -> tuple[slice, ...]:
        return tuple(
            slice(*edges[np.searchsorted(edges, index, "right") - 1 :][:2].tolist())
            for edges, index in zip(self.chunk_edges, position, strict=True)
        )

    def _is_absent(self, chunk: tuple[slice, ...]) -> bool:
        from zarr.errors import ChunkNotFoundError

        try:
            values = self.array.with_config({"read_missing_chunks": False})[chunk]
        except ChunkNotFoundError:
            return True
        # Chunks in a shard have no files, and empty ones are omitted.
        is_sharded = self.array.read_chunk_sizes != self.array.write_chunk_sizes
        return is_sharded and bool(np.all(values == self.fill_value))

    def _build_error(self, origin: list[int]) -> UserError:
        position = (
            f"index {tuple(origin)}"
            if len(origin) > 2
            else f"row {origin[0]:,}, column {sum(origin[1:]):,}"
        )
        as_missing, as_valid = (
            build_nodata_option(value, self.layer_name) for value in (self.fill_value, "none")
        )
        return UserError(
            t"{self.name} has no chunk at {position}, so those values read as "
            t"{self.fill_value:g}. Run ingest on it with {as_missing} if they are missing, or "
            t"with {as_valid} if they are real."
        )


def build_nodata_option(value: float | str, layer_name: str) -> Option:
    """Return the option that sets the nodata of the layer `layer_name`, or else of the input."""
    return Option("layer_nodata", {layer_name: value}) if layer_name else Option("nodata", value)
