"""zarr stores at URLs. They have their own module because zarr is slow to import."""

import asyncio
from functools import cached_property
from typing import TYPE_CHECKING, override

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, RangeByteRequest
from zarr.storage import FsspecStore

from urbanchunks.engine.storage import remote, urls
from urbanchunks.engine.storage.read_counter import record_read
from urbanchunks.engine.storage.url_filesystems import get_storage_options, open_url_filesystem
from urbanchunks.errors import RequestDeniedError

if TYPE_CHECKING:
    from urbanchunks.engine.storage.http_client import HttpClient


def open_remote_store(url: str) -> FsspecStore:
    """Return the zarr store at `url`."""
    if urls.is_http_url(url):
        return _WebStore.from_mapper(open_url_filesystem(url).get_mapper(url), read_only=True)
    return _ObjectStore.from_url(url, get_storage_options(url))


class _ObjectStore(FsspecStore):
    """Raises a failed read as `ServiceError`."""

    @override
    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        with remote.translate_errors(self.fs.unstrip_protocol(f"{self.path}/{key}")):
            return record_read(self.path, await super().get(key, prototype, byte_range))


class _WebStore(FsspecStore):
    """Reads on zarr's event loop. `FsspecStore` would use threads, which doubles the CPU time."""

    @cached_property
    def _client(self) -> HttpClient:
        from urbanchunks.engine.storage.http_client import HttpClient

        return HttpClient(is_asynchronous=True)

    @override
    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        match byte_range:
            case None:
                offsets = None
            case RangeByteRequest(start, end) if start < end:
                offsets = range(start, end)
            case _:
                return record_read(self.path, await super().get(key, prototype, byte_range))
        url = f"{self.path}/{key}"
        try:
            data = await self._client.fetch_bytes(url, offsets)
            return prototype.buffer.from_bytes(record_read(url, data))
        except FileNotFoundError:
            return None
        except RequestDeniedError:
            filesystem = remote.RemoteFileSystem(open_url_filesystem(url), url)
            if await asyncio.to_thread(filesystem.is_denial_absence):
                return None
            raise
