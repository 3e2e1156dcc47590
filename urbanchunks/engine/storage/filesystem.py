"""File operations on locations: absolute local paths or fsspec URLs."""

import errno
import io
import json
import mmap
import os
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
import numpy as np

from urbanchunks.engine.storage import gdal_options, remote, urls
from urbanchunks.engine.storage.read_counter import record_read
from urbanchunks.engine.storage.url_filesystems import open_url_filesystem
from urbanchunks.errors import UserError

Location = str | os.PathLike[str]

_IO_THREAD_COUNT = 16  # concurrent deletions or flushes, which are I/O-bound


def is_url(location: str) -> bool:
    """Return whether `location` is a URL rather than a local path."""
    return "://" in location


def resolve_location(location: Location) -> str:
    """Return `location` as an absolute path, or as a URL to which a path can be appended."""
    if not isinstance(location, str | os.PathLike):
        raise UserError(f"A path or URL is needed, not a {type(location).__name__}.")
    text = os.fspath(location).removeprefix("file://")
    return urls.to_joinable_url(text) if is_url(text) else str(Path(text).expanduser().resolve())


def get_suffix(location: str) -> str:
    """Return the lower-case file extension of `location`, ignoring any URL query."""
    return PurePosixPath(urls.strip_query(location).replace("\\", "/")).suffix.lower()


def is_listable(location: str) -> bool:
    """Return whether `list_entry_sizes` is complete. Over HTTP it finds only metadata files."""
    return not urls.is_http_url(location)


def to_zarr_store(location: str) -> Any:
    """Return the store argument with which zarr or xarray opens the directory `location`."""
    if not is_url(location):  # zarr parses a string as a URL, and truncates it at `?` or `#`
        from urbanchunks.engine.storage.local_zarr_store import CountingLocalStore

        return CountingLocalStore(location)
    from urbanchunks.engine.storage.remote_zarr_store import open_remote_store

    return open_remote_store(location)


def to_pyogrio_path(location: str) -> str:
    """Return a vector file's path for pyogrio, and configure its GDAL if the file is remote."""
    if is_url(location) or "/vsis3/" in location:
        import pyogrio

        url = "s3://" if "/vsis3/" in location else location
        pyogrio.set_gdal_config_options(gdal_options.get_remote_options(url))
        pyogrio.vsi_curl_clear_cache()  # it would repeat an earlier failure, or a replaced file
        return location if location.startswith("/vsi") else urls.to_request_url(location)
    if location.startswith("/vsi") or not {"!", ";"} & set(location):  # pyogrio splits at these
        return location
    subfile_path = f"/vsisubfile/0,{location}"
    return f"/vsizip/{{{subfile_path}}}" if get_suffix(location) == ".zip" else subfile_path


def get_filesystem(location: str) -> fsspec.AbstractFileSystem:
    """Return the fsspec filesystem that serves `location`."""
    if not is_url(location):
        return fsspec.filesystem("file", auto_mkdir=True)
    return remote.RemoteFileSystem(open_url_filesystem(location), location)


def check_service(location: str) -> None:
    """Raise `ServiceError` if `location` is a URL whose server fails to send it.

    GDAL reports such a failure as an unrecognised file.
    """
    if is_url(location):
        with suppress(FileNotFoundError):
            get_filesystem(location).cat_file(location, 0, 1)


def exists(location: str) -> bool:
    """Return whether there is a file or directory at `location`."""
    return bool(get_filesystem(location).exists(location))


def list_entry_sizes(directory: str) -> dict[str, int]:
    """Return the size of each direct child of `directory` by name, or {} if it does not exist."""
    try:
        entries = get_filesystem(directory).ls(directory, detail=True)
    except FileNotFoundError, NotADirectoryError:
        return {}
    # Object store consoles represent a directory as an empty object whose name ends in "/".
    entries = [e for e in entries if e["type"] == "directory" or not e["name"].endswith("/")]
    return {entry["name"].rstrip("/").rsplit("/", 1)[-1]: entry["size"] for entry in entries}


def list_file_sizes_recursively(directory: str) -> dict[str, int]:
    """Return the size of each file at any depth in `directory`, by relative path."""
    root = fsspec.url_to_fs(directory)[1].rstrip("/") if is_url(directory) else directory
    file_infos = list_file_fingerprints(directory)
    return {name[len(root) + 1 :]: size for name, size, _ in file_infos if not name.endswith("/")}


def list_file_fingerprints(location: str) -> list[tuple[str, int, str]]:
    """Return the name, size and fingerprint of the file, or of each file under `location`."""
    file_infos = get_filesystem(location).find(location, detail=True)
    return [
        (name, info["size"], get_file_fingerprint(info))
        for name, info in sorted(file_infos.items())
    ]


def get_file_fingerprint(file_info: Mapping[str, object]) -> str:
    """Return the modification time or ETag in fsspec's `file_info`, or "" if it has none."""
    keys = ("mtime", "ETag", "LastModified", "Last-Modified")
    return str(next(filter(None, map(file_info.get, keys)), ""))


def remove(location: str) -> None:
    """Delete the file or directory tree at `location`, if it exists."""
    if not is_url(location):
        path = Path(location)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        return
    # fsspec's `rm` treats a name such as v[1] as a glob. These calls treat names literally.
    remote_filesystem = get_filesystem(location)
    file_infos = remote_filesystem.find(location, withdirs=True, detail=True)
    with ThreadPoolExecutor(_IO_THREAD_COUNT) as pool:
        list(
            pool.map(
                remote_filesystem.rm_file,
                [n for n, i in file_infos.items() if i["type"] != "directory"],
            )
        )
    for name in sorted(file_infos, reverse=True):
        if file_infos[name]["type"] == "directory" and remote_filesystem.isdir(
            name
        ):  # as on SFTP, but not on S3
            remote_filesystem.rmdir(name)


def fsync_paths(paths: list[Path]) -> None:
    """Flush the local files and directories in `paths` to disk."""

    def fsync_path(path: Path) -> None:
        if os.name == "nt" and path.is_dir():  # Windows cannot open a directory, and journals them
            return
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # unsupported on some shares
                raise
        finally:
            os.close(descriptor)

    with ThreadPoolExecutor(_IO_THREAD_COUNT) as pool:
        list(pool.map(fsync_path, paths))


def open_stream(location: str) -> IO[bytes]:
    """Open a file to read bytes."""
    return get_filesystem(location).open(location, "rb")


def read_byte_array(location: str, start: int = 0, size: int | None = None) -> np.ndarray:
    """Return a whole file as uint8, or `size` bytes from `start`, which must be within the file.

    A local file is memory-mapped, and is unmapped when the last view of it is released.
    """
    if is_url(location):
        byte_range = {} if size is None else {"start": start, "end": start + size}
        data = get_filesystem(location).cat_file(location, **byte_range)
        return record_read(location, np.frombuffer(data, np.uint8))
    return memory_map_file(location, start, size)[0]


def memory_map_file(
    path: str, start: int = 0, size: int | None = None
) -> tuple[np.ndarray, os.stat_result]:
    """Return a local file's mapped bytes, and the `fstat` of the same descriptor."""
    with io.FileIO(path) as file:
        status = os.fstat(file.fileno())
        size = min(status.st_size - start, status.st_size if size is None else size)
        if size <= 0:
            return np.empty(0, np.uint8), status
        alignment_bytes = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            file.fileno(),
            size + alignment_bytes,
            offset=start - alignment_bytes,
            access=mmap.ACCESS_READ,
        )
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # Linux then caches the file in 2 MB pages, which later passes map several times faster.
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return record_read(path, np.frombuffer(pages, np.uint8, offset=alignment_bytes)), status


def write_bytes(location: str, data: bytes | memoryview) -> None:
    """Write `data` to `location`, creating any missing parent directories."""
    translation = remote.translate_errors(location) if is_url(location) else nullcontext()
    with translation, get_filesystem(location).open(location, "wb") as file:
        file.write(data)


def read_json(location: str) -> Any:
    """Return a JSON file's value, or None if the file is missing, truncated or invalid."""
    try:
        return json.loads(get_filesystem(location).cat_file(location))
    except FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError:
        return None


def write_json(location: str, value: object, indent: int | None = None) -> None:
    """Write `value` as JSON."""
    write_bytes(location, json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n")
