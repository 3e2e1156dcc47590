"""A read-only filesystem for a web server, which lists no directories and may ignore `Range`."""

import asyncio
import io
from typing import IO, Any, override

from fsspec import AbstractFileSystem
from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from urbanchunks.engine.storage.http_client import Download, FileInfo, HttpClient
from urbanchunks.engine.storage.urls import is_html
from urbanchunks.errors import RequestDeniedError

# A directory is detected by these files, and its listing contains no others.
_METADATA_FILES = (".zarray", ".zgroup", "zarr.json", "manifest.json", "run.json", "model.json")


class WebFileSystem(AbstractFileSystem):
    """Exposes an HTTP store as a directory, and appends its URL's query to every request."""

    def __init__(self) -> None:
        super().__init__()
        self._client = HttpClient()

    @override
    def info(self, path: str, **options: object) -> FileInfo:
        (response,) = self._fetch_infos([path])
        if (isinstance(response, Exception) or is_html(response)) and self.ls(path):
            return {"name": path, "size": 0, "type": "directory"}
        if isinstance(response, Exception):
            raise response
        return response

    @override
    def exists(self, path: str, **options: object) -> bool:
        try:
            return bool(self.info(path))
        except FileNotFoundError:
            return False

    @override
    def ls(self, path: str, detail: bool = True, **options: object) -> list[Any]:
        responses = self._fetch_infos([f"{path.rstrip('/')}/{name}" for name in _METADATA_FILES])
        file_infos = [info for info in responses if isinstance(info, dict) and not is_html(info)]
        return file_infos if detail else [info["name"] for info in file_infos]

    @override
    def find(
        self, path: str, *, detail: bool = False, **options: object
    ) -> dict[str, FileInfo] | list[str]:
        root_info = self.info(path)
        file_infos = [root_info] if root_info["type"] == "file" else self.ls(path)
        infos_by_name = {info["name"]: info for info in file_infos}
        return infos_by_name if detail else list(infos_by_name)

    @override
    def open(self, path: str, mode: str = "rb", **options: object) -> IO[bytes]:
        file_info = sync(self._client.loop, self._client.fetch_info, path)
        if file_info["has_ranges"]:
            return AbstractBufferedFile(self, path, size=file_info["size"])
        return _DownloadedFile(sync(self._client.loop, self._client.download_file, path))

    @override
    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **options: object
    ) -> bytes:
        if start is None and end is None:
            return sync(self._client.loop, self._client.fetch_bytes, path)
        if start is None or end is None or min(start, end) < 0:
            start, end, _ = slice(start, end).indices(self.size(path))
        if start >= end:
            return b""
        return sync(self._client.loop, self._client.fetch_bytes, path, range(start, end))

    def _fetch_infos(self, urls: list[str]) -> list[FileInfo | Exception]:
        """Return each file's description, or its error if it is absent or denied."""

        async def fetch_info(url: str) -> FileInfo | Exception:
            try:
                return await self._client.fetch_info(url)
            except (FileNotFoundError, RequestDeniedError) as error:
                return error

        async def fetch_all() -> list[FileInfo | Exception]:
            return await asyncio.gather(*map(fetch_info, urls))

        return sync(self._client.loop, fetch_all)


class _DownloadedFile(io.FileIO):
    """An open `Download`. The reference keeps the copy from being deleted."""

    def __init__(self, download: Download) -> None:
        super().__init__(download.path)
        self._download = download
