"""The fingerprints that `run.json` records as `store_stamp`.

The hashed text is part of the stored format: if it changes, saved results no longer find their
stores. The names in it are literals, independent of any class. Format 1 recorded no fingerprint.
"""

from collections.abc import Mapping

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.checksums import compute_checksum
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.grid import Grid

_CHUNK_FORMAT = "Receipt(key=%r, size=%r, checksum=%r, valid=%r)"


def compute_store_fingerprint(
    arrays: Mapping[str, ChunkedArray], features: Features, grid: Grid | None
) -> str:
    """Return a digest of a store's chunk checksums, features and grid."""
    chunks = ", ".join(f"{name!r}: [{_format_chunks(arrays[name])}]" for name in sorted(arrays))
    description = features.to_json()
    return compute_checksum(f"({{{chunks}}}, {description!r}, {_format_grid(grid)})".encode())


def compute_file_fingerprint(location: str) -> str:
    """Return a digest of the name, size and modification time of each file at `location`."""
    files = [
        (name, size, modified)
        for name, size, modified in filesystem.list_file_fingerprints(location)
    ]
    return compute_checksum(repr(files).encode())


def _format_chunks(array: ChunkedArray) -> str:
    return ", ".join([_CHUNK_FORMAT % chunk_info for chunk_info in sorted(array.chunk_infos)])


def _format_grid(grid: Grid | None) -> str:
    if grid is None:
        return "None"
    return f"Grid({', '.join(f'{key}={value!r}' for key, value in grid.to_json().items())})"
