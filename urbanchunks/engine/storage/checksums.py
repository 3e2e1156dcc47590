"""Checksums: computed as a file is written, and verified before its bytes are used.

`record_checksums` collects a task's checksums through a context variable. A resumed run trusts a
task only if every file that it wrote is intact. If jobs returned their checksums instead, every
function between a job and `write_with_checksum` would have to pass them up, and one omission
would silently leave a file unverified. Tasks share directories, so a listing cannot attribute
files either.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

import numpy as np
import xxhash

from urbanchunks.engine.storage import filesystem
from urbanchunks.errors import UserError

_task_checksums: ContextVar[dict[str, str]] = ContextVar("task_checksums")
# A worker outlives its runs. Evicting an `open_id` only causes its chunks to be reverified.
_MAX_CACHED_OPEN_IDS = 64


def compute_checksum(data: bytes | memoryview) -> str:
    """Return the 64-bit XXH3 hex digest of `data`, as recorded in manifests."""
    return xxhash.xxh3_64_hexdigest(data)


def make_corrupt_chunk_error(location: str, reason: str) -> UserError:
    """Return the error for a missing or modified chunk. `reason` describes the mismatch."""
    return UserError(
        f"The chunk {location} {reason}: it is damaged, or was replaced after it was opened. "
        "Copy it again, or make it again."
    )


def check_size(location: str, size: int | None, expected_size: int) -> None:
    """Raise `UserError` unless `size` equals `expected_size`. None means a missing file."""
    if size != expected_size:
        raise make_corrupt_chunk_error(
            location, "is missing" if size is None else f"has {size} bytes of {expected_size}"
        )


def write_with_checksum(location: str, data: bytes | memoryview) -> str:
    """Write a file, report it to any enclosing `record_checksums`, and return its checksum."""
    filesystem.write_bytes(location, data)
    digest = compute_checksum(data)
    if (entries := _task_checksums.get(None)) is not None:
        entries[location] = digest
    return digest


@contextmanager
def record_checksums() -> Iterator[dict[str, str]]:
    """Yield a dictionary that collects the checksum of each file this task writes, by location."""
    entries: dict[str, str] = {}
    with _task_checksums.set(entries):
        yield entries


def is_intact(location: str, expected_checksum: str) -> bool:
    """Return whether the file at `location` exists and matches `expected_checksum`."""
    try:
        return compute_checksum(filesystem.read_byte_array(location).data) == expected_checksum
    except FileNotFoundError:
        return False


def read_verified_bytes(
    location: str, expected_size: int, expected_checksum: str, open_id: str
) -> np.ndarray:
    """Return a file's bytes, after verifying `expected_size` and `expected_checksum`."""
    (data,) = iter_verified_blocks(
        location, expected_size, expected_checksum, open_id, expected_size
    )
    return data


def iter_verified_blocks(
    location: str, expected_size: int, expected_checksum: str, open_id: str, block_bytes: int
) -> Iterator[np.ndarray]:
    """Yield a file's bytes in blocks, then raise if they do not match `expected_checksum`.

    Hashing a block loads it into the CPU cache for the caller, which must not keep results derived
    from the blocks until the loop has ended. Within one `open_id`, a local file is hashed again
    only if it was changed or replaced, and is otherwise yielded as one block.
    """
    try:
        data, identity = _read_with_identity(location)
    except FileNotFoundError:
        raise make_corrupt_chunk_error(location, "is missing") from None
    verified_files = _get_verified_files(open_id)
    if identity and identity == verified_files.get(location):
        yield data
        return
    check_size(location, len(data), expected_size)
    digest = xxhash.xxh3_64()
    for start in range(0, expected_size, block_bytes):
        digest.update((block := data[start : start + block_bytes]).data)
        yield block
    if digest.hexdigest() != expected_checksum:
        raise make_corrupt_chunk_error(location, "fails its checksum")
    verified_files[location] = identity


@lru_cache(_MAX_CACHED_OPEN_IDS)
def _get_verified_files(open_id: str) -> dict[str, tuple[int, ...]]:
    return {}


def _read_with_identity(location: str) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return a file's bytes and its (inode, size, mtime, ctime), which is empty for a URL."""
    if filesystem.is_url(location):
        return filesystem.read_byte_array(location), ()
    data, status = filesystem.memory_map_file(location)
    return data, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
