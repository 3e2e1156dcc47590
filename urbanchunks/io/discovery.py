"""Expands input paths, directories, globs and zip archives into a list of unique files."""

import glob
import logging
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from uuid import uuid4

from urbanchunks.engine.limits import MAX_ZIP_DEPTH, MAX_ZIP_FREE_BYTES, MAX_ZIP_RATIO
from urbanchunks.engine.storage import filesystem, output_kinds, output_transaction, urls
from urbanchunks.engine.storage.zarr_inputs import ZARR_METADATA_FILES
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.io.format_detection import detect_file_kind
from urbanchunks.io.formats import KINDS_BY_SUFFIX, SIDECAR_SUFFIXES, SURFACE_KINDS
from urbanchunks.io.input_file import InputFile
from urbanchunks.io.table_directories import DELTA_LOG_DIRECTORY, check_no_table_parts
from urbanchunks.notes import log_note

PathParts = tuple[str, ...]

_HEAD_BYTES = 512  # enough to contain a metadata file's format header
_MAX_LISTED_FILES = 5  # files in a message


def discover_input_files(inputs: Iterable[filesystem.Location]) -> list[InputFile]:
    """Return the files that `inputs` name, in their order, with directories in natural order."""
    input_files: dict[tuple[str, PathParts], InputFile] = {}
    skipped: list[str] = []
    for input_location in inputs:
        search = _InputSearch()
        matched_files = search.find_files(input_location)
        if not matched_files:
            skipped_text = (
                f" It holds only {format_names(search.skipped_files, _MAX_LISTED_FILES)}."
                if search.skipped_files
                else ""
            )
            hint = " A store is read only when it is named." if search.has_skipped_store else ""
            raise UserError(
                f"Found no raster, point cloud, array or table in {input_location}."
                f"{skipped_text}{hint}"
            )
        input_files |= {(file.location, file.zip_members): file for file in matched_files}
        skipped += search.skipped_files
    selected_files = list(input_files.values())
    if any(file.kind in SURFACE_KINDS for file in selected_files):
        # A directory of tiles often includes an index table, which is not an input.
        skipped += [
            str(f) for f in selected_files if not f.is_explicit and f.kind not in SURFACE_KINDS
        ]
        selected_files = [
            file for file in selected_files if file.is_explicit or file.kind in SURFACE_KINDS
        ]
    selected_names = set(map(str, selected_files))
    if skipped := [name for name in skipped if name not in selected_names]:
        log_note(
            f"Skipped {format_names(skipped, _MAX_LISTED_FILES)}. To read such a file, name it."
        )
    check_no_table_parts(selected_files)
    _prepare_remote_surfaces(selected_files)
    return selected_files


def _prepare_remote_surfaces(input_files: list[InputFile]) -> None:
    """Clear GDAL's cache of earlier responses, and warn if absent sidecars are undetectable."""
    files_by_directory = {
        file.path.parent: file
        for file in input_files
        if filesystem.is_url(file.location) and file.kind in SURFACE_KINDS
    }
    if files_by_directory:
        import rasterio.cache

        rasterio.cache.invalidate_all()
    for file in files_by_directory.values():
        if not file.zip_members and filesystem.get_filesystem(file.location).denies_absent_files():
            log_note(
                f"The server of {file} denies requests for files that do not exist, so a sidecar "
                "that it denies, such as a .prj, is taken to be absent.",
                logging.WARNING,
            )


class _InputSearch:
    """Finds the files of one input, and records those that it skips."""

    def __init__(self) -> None:
        self.skipped_files: list[str] = []
        self.has_skipped_store = False
        self._list_entries = cache(filesystem.list_entry_sizes)
        self._is_output_directory = cache(self._detect_output_directory)

    def find_files(self, location: filesystem.Location) -> list[InputFile]:
        """Return the files that match `location`: a path, a glob or a path inside a zip."""
        root, remaining_parts = _split_existing_prefix(filesystem.resolve_location(location))
        if root and not remaining_parts:
            return self._exclude_temporary_files(self._iter_files(root, (), is_explicit=True))
        if (
            root
            and filesystem.get_suffix(root) == ".zip"
            and filesystem.get_filesystem(root).info(root)["type"] == "file"
        ):
            if members := list(
                self._iter_zip_members(
                    _stat_input_file(root, (), is_explicit=False), remaining_parts
                )
            ):
                return members
        elif root and (matches := _expand_glob(root, remaining_parts)):
            input_files = (
                file for names in matches for file in self._iter_glob_match_files(root, names)
            )
            includes_underscore_names = any(name.startswith("_") for name in remaining_parts)
            return (
                list(input_files)
                if includes_underscore_names
                else self._exclude_temporary_files(input_files, is_glob=True)
            )
        raise UserError(f"Cannot find the input {location}.")

    def _iter_glob_match_files(self, root: str, parts: PathParts) -> Iterator[InputFile]:
        """Yield the files of a glob match, unless it is inside an output or a zarr array."""
        for depth in range(1, len(parts)):
            directory = "/".join((root, *parts[:depth]))
            if self._is_output_directory(directory):
                return
            if (
                self._list_entries(directory).keys() & ZARR_METADATA_FILES
                and filesystem.get_suffix(parts[-1]) not in KINDS_BY_SUFFIX
            ):
                child = "/".join((root, *parts))
                if not self._list_entries(child).keys() & ZARR_METADATA_FILES:
                    return
        yield from self._iter_files(
            filesystem.resolve_location("/".join((root, *parts))), parts, is_explicit=True
        )

    def _iter_files(
        self, location: str, parts: PathParts, *, is_explicit: bool, ancestors: PathParts = ()
    ) -> Iterator[InputFile]:
        """Yield the files at `location`, whose path relative to the user's input is `parts`."""
        file = _stat_input_file(location, parts[:-1], is_explicit=is_explicit)
        if file.kind != "directory":
            yield from self._iter_detected_files(file)
            return
        entry_sizes = self._list_entries(location)
        is_zarr = entry_sizes.keys() & ZARR_METADATA_FILES
        if (
            not parts
            and output_kinds.detect_output_kind(location, entry_sizes) is output_kinds.RESULT
        ):
            metadata_location = f"{location}/{output_kinds.RESULT.metadata_file}"
            yield replace(
                file,
                kind="result",
                fingerprint=str(filesystem.list_file_fingerprints(metadata_location)),
            )
            return
        if (parts or not is_zarr) and self._is_output_directory(
            location
        ):  # only a named store is read
            return
        if is_zarr:
            yield replace(
                file, kind="zarr", fingerprint=str(filesystem.list_file_fingerprints(location))
            )
        elif DELTA_LOG_DIRECTORY in entry_sizes:
            log_files = filesystem.list_file_fingerprints(f"{location}/{DELTA_LOG_DIRECTORY}")
            yield replace(file, kind="delta", fingerprint=str(log_files))
        elif "hdr.adf" in entry_sizes:
            yield replace(file, kind="gdal")
        elif location not in ancestors:  # a symbolic link may form a cycle
            for name in sorted(filter(_is_visible, entry_sizes), key=_get_natural_sort_key):
                child = filesystem.resolve_location(f"{location}/{name}")
                yield from self._iter_files(
                    child, (*parts, name), is_explicit=False, ancestors=(*ancestors, location)
                )

    def _detect_output_directory(self, directory: str) -> bool:
        names = self._list_entries(directory)
        kind = output_kinds.detect_output_kind(directory, names)
        self.has_skipped_store |= kind is output_kinds.STORE
        self.skipped_files += [directory] if kind else []
        return bool(kind) or output_transaction.is_transaction_directory(directory, names)

    def _exclude_temporary_files(
        self, input_files: Iterable[InputFile], *, is_glob: bool = False
    ) -> list[InputFile]:
        """Exclude the tables that Spark and Hive prefix with "_", as pyarrow does."""
        retained_files = []
        for file in input_files:
            names = file.relative_path.parts if is_glob or not file.is_explicit else ()
            underscore_names = [name for name in names if re.fullmatch(r"_[^=]*(?<!\.zip)", name)]
            if "_temporary" in underscore_names or (
                underscore_names and file.kind not in SURFACE_KINDS
            ):
                self.skipped_files.append(str(file))
            else:
                retained_files.append(file)
        return retained_files

    def _iter_detected_files(self, file: InputFile) -> Iterator[InputFile]:
        kind = detect_file_kind(file)
        if kind == "zip":
            yield from self._iter_zip_members(file)
        elif kind:
            yield replace(file, kind=kind)
        elif file.suffix not in SIDECAR_SUFFIXES and not _is_hadoop_metadata(file.path.name):
            self.skipped_files.append(str(file))

    def _iter_zip_members(
        self, file: InputFile, member_pattern: PathParts = ()
    ) -> Iterator[InputFile]:
        """Yield the files in a zip: all of them, or those at or below the path `member_pattern`."""
        if len(file.zip_members) >= MAX_ZIP_DEPTH:
            raise UserError(
                f"{file} is nested in more than {MAX_ZIP_DEPTH - 1} zip. Unzip it first."
            )
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            entries = {_split_path(e.filename): e for e in archive.infolist() if not e.is_dir()}
            if any(entry.flag_bits & 1 for entry in entries.values()):
                raise UserError(f"{file} needs a password. Unzip it first.")
            if any(DELTA_LOG_DIRECTORY in names for names in entries) and not member_pattern:
                raise UserError(f"{file} holds a Delta Lake table. Unzip it first.")
            output_directories = [
                names[:-1]
                for names, entry in entries.items()
                if _is_output_metadata_file(archive, entry)
            ]
        self.skipped_files += [
            "/".join((str(file), *directory)) for directory in output_directories
        ]
        is_literal = any(
            names[: len(member_pattern)] == member_pattern[: len(names)] for names in entries
        )
        matches_part = str.__eq__ if is_literal else fnmatchcase
        input_files: list[InputFile] = []
        uncompressed_bytes = 0
        for names, entry in sorted(
            entries.items(), key=lambda item: _get_natural_sort_key(item[1].filename)
        ):
            is_explicit = names == member_pattern
            is_in_output = any(
                names[: len(directory)] == directory for directory in output_directories
            )
            if is_explicit or (
                all(map(matches_part, names, member_pattern, strict=False))
                and all(map(_is_visible, names))
                and not is_in_output
            ):
                members = (*file.zip_members, entry.filename)
                child = replace(
                    file, zip_members=members, size_bytes=entry.file_size, is_explicit=is_explicit
                )
                _check_compression_ratio(file, uncompressed_bytes + entry.file_size)
                if remaining_pattern := member_pattern[len(names) :]:
                    member_files = (
                        list(self._iter_zip_members(child, remaining_pattern))
                        if child.suffix == ".zip"
                        else []
                    )
                else:
                    member_files = list(self._iter_detected_files(child))
                uncompressed_bytes += sum(member.size_bytes for member in member_files)
                input_files += member_files
        _check_compression_ratio(file, uncompressed_bytes)
        yield from input_files


def _split_existing_prefix(location: str) -> tuple[str, PathParts]:
    """Split `location` into its longest existing literal prefix and the remaining parts."""
    if not filesystem.is_url(location):
        path = Path(location)
        root = next(
            (ancestor for ancestor in (path, *path.parents) if filesystem.exists(str(ancestor))),
            None,
        )
        return (str(root), path.relative_to(root).parts) if root else ("", ())
    head, remaining_parts = location, list[str]()
    while not head.endswith("/") and "/" in head:
        may_be_root = (
            not remaining_parts
            or filesystem.is_listable(head)
            or filesystem.get_suffix(head) == ".zip"
        )
        if may_be_root and filesystem.exists(head):
            return head, tuple(remaining_parts)
        head, _, name = head.rpartition("/")
        remaining_parts.insert(0, name)
    return "", ()


def _expand_glob(root: str, pattern: PathParts) -> list[PathParts]:
    """Return the path of each match of `pattern`, relative to `root`."""
    text = "/".join(pattern)
    if not glob.has_magic(text) or urls.is_http_url(root):
        return []
    if filesystem.is_url(root):
        remote_filesystem = filesystem.get_filesystem(root)
        root_name = remote_filesystem.info(root)["name"].rstrip("/")
        paths = [
            path[len(root_name) :]
            for path in remote_filesystem.glob(f"{glob.escape(root_name)}/{text}")
        ]
    else:
        paths = glob.glob(text, root_dir=root, recursive=True)  # noqa: PTH207
    matches = [_split_path(path.strip("/")) for path in sorted(paths, key=_get_natural_sort_key)]
    return [
        names
        for names in matches
        if names
        and filesystem.get_suffix(names[-1]) not in SIDECAR_SUFFIXES
        and not _is_hadoop_metadata(names[-1])
    ]


def _stat_input_file(
    location: str, parent_directories: PathParts, *, is_explicit: bool
) -> InputFile:
    """Return an `InputFile` whose `kind` is "directory" for a directory, and otherwise empty."""
    try:
        info = filesystem.get_filesystem(location).info(location)
    except FileNotFoundError as error:
        raise UserError(f"Cannot find {location}: is it a broken link?") from error
    kind, size = ("directory", 0) if info["type"] == "directory" else ("", info["size"] or 0)
    return InputFile(
        location,
        kind,
        size,
        filesystem.get_file_fingerprint(info) or uuid4().hex,  # a change would be undetectable
        is_explicit=is_explicit,
        parent_directories=parent_directories,
    )


def _is_output_metadata_file(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bool:
    """Return whether `entry` is the metadata file of a zipped urbanchunks output."""
    if not entry.filename.endswith(tuple(kind.metadata_file for kind in output_kinds.OUTPUT_KINDS)):
        return False
    with archive.open(entry) as stream:
        return b'"format": "urbanchunks ' in stream.read(_HEAD_BYTES)


def _is_hadoop_metadata(name: str) -> bool:
    """Return whether `name` is Hadoop or Spark metadata, like _SUCCESS, _metadata or a_$folder$."""
    return name.endswith("_$folder$") or (name.startswith("_") and not re.search("[.=]", name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _split_path(path: str) -> PathParts:
    return PurePosixPath(path.replace("\\", "/")).parts


def _get_natural_sort_key(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _check_compression_ratio(archive: InputFile, uncompressed_bytes: int) -> None:
    if uncompressed_bytes > max(MAX_ZIP_FREE_BYTES, MAX_ZIP_RATIO * archive.size_bytes):
        raise UserError(
            f"{archive} would expand from {archive.size_bytes:,} to {uncompressed_bytes:,} "
            "bytes or more, past the "
            f"limit of {MAX_ZIP_RATIO} times its size. If you trust it, unzip it first."
        )
