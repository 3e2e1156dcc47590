"""The process's cache of decoded chunks, so that a job downloads and decompresses each only once.

Passes visit the chunks cyclically, so any eviction would discard a chunk before its next use. The
cache therefore fills memory, then local scratch space, and keeps what it has until the job ends.
"""

import shutil
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from urbanchunks.engine.storage import filesystem

_MAX_DISK_FRACTION = 0.5  # of the space that is free when the cache first spills


class _SpilledChunk(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> np.ndarray:
        return filesystem.read_byte_array(self.path).view(self.dtype).reshape(self.shape)


class ChunkCache:
    """Holds up to `max_memory_bytes` of chunks in memory, and spills others to `scratch_root`.

    `scratch_root` is the system's temporary directory by default.
    """

    def __init__(self, max_memory_bytes: int, scratch_root: str | None = None) -> None:
        self._free_memory_bytes = max_memory_bytes
        self.expects_rereads = False
        self._free_disk_bytes = 0
        self._scratch_root = scratch_root
        self._scratch: TemporaryDirectory[str] | None = None
        self._entries: dict[Hashable, np.ndarray | _SpilledChunk] = {}
        self._key_locks: dict[Hashable, threading.Lock] = {}
        self._lock = threading.Lock()

    def get_or_load(
        self, key: Hashable, load: Callable[[], np.ndarray], *, admits_first_read: bool
    ) -> np.ndarray:
        """Return the cached chunk or `load()`, which is cached on its first or second read."""
        with self._lock:
            is_admitted = admits_first_read or self.expects_rereads or key in self._key_locks
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            if (entry := self._entries.get(key)) is None:
                entry = load()
                if is_admitted:
                    self._store(key, entry)
        try:
            return entry.read() if isinstance(entry, _SpilledChunk) else entry
        except FileNotFoundError:  # an overlapping job has closed this cache
            return load()

    def close(self) -> None:
        """Release the memory and delete the scratch files."""
        with self._lock:
            self._entries.clear()
            self._free_memory_bytes = self._free_disk_bytes = 0
            if self._scratch:
                self._scratch.cleanup()

    def _store(self, key: Hashable, chunk: np.ndarray) -> None:
        with suppress(OSError):  # without scratch space, the chunk is loaded again when needed
            with self._lock:
                if chunk.nbytes <= self._free_memory_bytes:
                    self._free_memory_bytes -= chunk.nbytes
                    chunk.flags.writeable = False
                    self._entries[key] = chunk
                    return
                path = self._reserve_file(chunk.nbytes)
            if path:
                chunk.tofile(path)
                self._entries[key] = _SpilledChunk(str(path), chunk.shape, chunk.dtype)

    def _reserve_file(self, size_bytes: int) -> Path | None:
        if self._scratch is None:
            self._scratch = TemporaryDirectory(
                prefix="urbanchunks-", dir=self._scratch_root, ignore_cleanup_errors=True
            )
            free_bytes = shutil.disk_usage(self._scratch.name).free
            self._free_disk_bytes = int(_MAX_DISK_FRACTION * free_bytes)
        if size_bytes > self._free_disk_bytes:
            return None
        self._free_disk_bytes -= size_bytes
        return Path(self._scratch.name, uuid4().hex)


# One for each job that is running in this process. Tasks use the oldest.
active_caches: list[ChunkCache] = []


@contextmanager
def use_chunk_cache(max_memory_bytes: int, scratch_root: str | None = None) -> Iterator[None]:
    """Cache the chunks that this process reads, until the context exits."""
    active_caches.append(cache := ChunkCache(max_memory_bytes, scratch_root))
    try:
        yield
    finally:
        active_caches.remove(cache)
        cache.close()


def expect_rereads() -> None:
    """Cache every chunk on its first read, because this process is about to make several passes."""
    for cache in active_caches:
        cache.expects_rereads = True


def read_cached(
    key: Hashable, load: Callable[[], np.ndarray], *, admits_first_read: bool = True
) -> np.ndarray:
    """Return `load()`, through any active cache. `key` must identify the content."""
    if cache := next(iter(active_caches), None):
        return cache.get_or_load(key, load, admits_first_read=admits_first_read)
    return load()
