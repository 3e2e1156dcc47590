"""The list of an output's files, which distinguishes intact, damaged and user-added files."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from urbanchunks.engine.storage import filesystem
from urbanchunks.errors import UserError

SCRATCH_DIRECTORY = ".work"
_LEGEND_SUFFIXES = (".qml", ".aux.xml")  # a GIS saves styles and statistics in these
# A GIS derives these from a map, so they are stale once the map is replaced.
_DERIVED_SUFFIXES = (".ovr", ".aux.xml")
_BLOCK_BYTES = 4 << 20
# Format version 1 lists only chunks and top-level names. It also wrote these.
_VERSION_1_COORDINATES = ("x", "y", "spatial_ref", "feature", "cluster")
_VERSION_1_GROUP_FILES = (".zgroup", ".zattrs", ".zmetadata")
_MTIME_TOLERANCE_S = 0.05  # copying a small directory spreads its mtimes by this much

type FileEntries = dict[str, tuple[int, str]]  # the size and checksum, by relative path


def compute_file_checksum(location: str) -> str:
    """Return the checksum of a file of any size."""
    digest = xxhash.xxh3_64()
    with filesystem.open_stream(location) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


@dataclass(frozen=True)
class Inventory:
    """The files listed in an output's metadata file. Names are relative to `location`."""

    location: str
    metadata_file: str
    metadata: Mapping[str, Any]
    zarr_prefix: str  # the directory of its zarr arrays, with a final "/", or ""

    @property
    def chunk_checksums(self) -> dict[str, str]:
        """The checksum of each chunk file, by relative path."""
        return {
            f"{self.zarr_prefix}{name}/{key}": chunk_info[1]
            for name, array in {
                **self.metadata.get("arrays", {}),
                **self.metadata.get("sketch", {}),
            }.items()
            for key, chunk_info in array["listed"].items()
        }

    def scan_files(self, known_files: FileEntries) -> FileEntries:
        """List every file but chunks, scratch and `metadata_file`. `known_files` are not read."""
        listed_elsewhere = {*self.chunk_checksums, self.metadata_file}
        return {
            name: known_files.get(name) or (size, compute_file_checksum(f"{self.location}/{name}"))
            for name, size in filesystem.list_file_sizes_recursively(self.location).items()
            if name not in listed_elsewhere and not name.startswith(f"{SCRATCH_DIRECTORY}/")
        }

    def verify_files(self) -> list[str]:
        """Return the changed legends. Raise `UserError` if another file is missing or changed."""
        edited = []
        for name, (_, checksum) in self.metadata.get("files", {}).items():
            path = f"{self.location}/{name}"
            try:
                error_message = (
                    "" if compute_file_checksum(path) == checksum else "fails its checksum"
                )
            except FileNotFoundError:
                error_message = "is missing"
            if error_message and not name.endswith(_LEGEND_SUFFIXES):
                raise UserError(
                    f"The file {path} {error_message}. Copy it again, or make it again."
                )
            edited += [name] if error_message else []
        return edited

    def find_user_files(self) -> dict[str, bool]:
        """Return the user's added or modified paths, each mapped to whether it must be renamed.

        A path must be renamed if its name conflicts with a file of the output.
        """
        chunks = self.chunk_checksums
        written = chunks | self._get_non_chunk_checksums()
        directories = {str(parent) for name in written for parent in PurePosixPath(name).parents}
        disposable = {SCRATCH_DIRECTORY, self.metadata_file} | {
            n + suffix for n in written for suffix in _DERIVED_SUFFIXES
        }
        user_files = {}
        for name in self._iter_entries("", directories):
            if name in written:
                if self._is_modified(name, written[name], is_chunk=name in chunks):
                    user_files[name] = True
            elif name not in disposable:
                # zarr would read a stray file with a chunk's name as a part of the new array.
                user_files[name] = bool(re.fullmatch(r".*/[\d.]+", name))
        return user_files

    def _get_non_chunk_checksums(self) -> dict[str, str]:
        """Return the checksum of each file that is not a chunk, or "" where none was recorded."""
        if "files" in self.metadata:
            return {name: checksum for name, (_, checksum) in self.metadata["files"].items()}
        arrays = [*self.metadata.get("arrays", ()), *_VERSION_1_COORDINATES]
        zarr_files = [f"{array}/{name}" for array in arrays for name in (".zarray", ".zattrs")]
        zarr_files += [*(f"{name}/0" for name in _VERSION_1_COORDINATES), *_VERSION_1_GROUP_FILES]
        names = [
            *self.metadata.get("entries", ()),
            *(self.zarr_prefix + name for name in zarr_files),
        ]
        return {name: "" for name in names if name != self.metadata_file}

    def _iter_entries(self, directory: str, output_directories: set[str]) -> Iterator[str]:
        """Yield the entries of `directory`, descending only into `output_directories`."""
        for entry in sorted(Path(self.location, directory).iterdir()):
            name = directory + entry.name
            if name in output_directories and entry.is_dir() and not entry.is_symlink():
                yield from self._iter_entries(f"{name}/", output_directories)
            else:
                yield name

    def _is_modified(self, name: str, checksum: str, *, is_chunk: bool) -> bool:
        path = Path(self.location, name)
        if not path.is_file():
            return True
        mtime_difference_s = (
            path.stat().st_mtime - Path(self.location, self.metadata_file).stat().st_mtime
        )
        if not checksum:
            return mtime_difference_s > _MTIME_TOLERANCE_S
        # Hashing all chunks is as slow as writing them, so an unchanged mtime is trusted.
        return (mtime_difference_s > 0 or not is_chunk) and compute_file_checksum(
            str(path)
        ) != checksum
