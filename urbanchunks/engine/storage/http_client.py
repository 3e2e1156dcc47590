"""HTTP requests, with retries. Only the statuses 404 and 410 mean that a file is absent.

fsspec's `HTTPFileSystem` provides the session and the user's configuration. Its own reads report
any failure as an absent file, and return the whole file for each range if the server ignores
`Range`. The query stays in the URL, because `params=` would re-encode a signed one.
"""

import os
import tempfile
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import tenacity
from fsspec.implementations.http import HTTPFileSystem

from urbanchunks.engine.storage import remote
from urbanchunks.engine.storage.urls import to_request_url
from urbanchunks.errors import RequestDeniedError, ServiceError
from urbanchunks.redaction import redact

type FileInfo = dict[str, Any]

_VALIDATOR_HEADERS = ("ETag", "Last-Modified")
_MAX_RETRY_AFTER_S = 60
_MAX_CACHED_DOWNLOADS = 16  # one for each file that concurrent tasks may be reading


class Download:
    """A temporary copy of a file, which is deleted when it is no longer referenced."""

    def __init__(self, version: tuple[object, ...]) -> None:
        self.version = version
        descriptor, name = tempfile.mkstemp(prefix="urbanchunks-")
        os.close(descriptor)
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)

    def read_range(self, byte_range: range) -> bytes:
        """Return the bytes in `byte_range`."""
        with self.path.open("rb") as file:
            file.seek(byte_range.start)
            return file.read(len(byte_range))


_recent_downloads = deque[Download](maxlen=_MAX_CACHED_DOWNLOADS)


class HttpClient:
    """Await its methods on `loop`, or on the caller's event loop if `is_asynchronous`."""

    def __init__(self, *, is_asynchronous: bool = False) -> None:
        self._http = HTTPFileSystem(asynchronous=is_asynchronous, get_client=_create_session)
        self.loop = self._http.loop

    async def fetch_info(self, url: str) -> FileInfo:
        """Return fsspec's description of a file, with `has_ranges`. `size` is 0 if unknown."""

        async def read_headers(response: aiohttp.ClientResponse) -> FileInfo:
            headers, has_ranges = response.headers, _is_partial(response)
            total = headers.get("Content-Range", "").rpartition("/")[2]
            size = int(total) if total.isdecimal() else response.content_length or 0
            if has_ranges:
                await response.read()  # so that the connection can be reused
            return {name: headers[name] for name in _VALIDATOR_HEADERS if name in headers} | {
                "name": url,
                "type": "file",
                "size": size,
                "mimetype": response.content_type,
                "has_ranges": has_ranges and total.isdecimal(),
            }

        # A signed URL rejects HEAD, and only a request for a range shows that ranges work.
        return await self._send_request(url, range(1), read_headers)

    async def fetch_bytes(self, url: str, byte_range: range | None = None) -> bytes:
        """Return a file, or a non-empty `byte_range` of it."""

        async def read_body(response: aiohttp.ClientResponse) -> bytes | None:
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            return await response.read() if not byte_range or _is_partial(response) else None

        if (data := await self._send_request(url, byte_range, read_body)) is not None:
            return data
        assert byte_range
        return (await self.download_file(url)).read_range(byte_range)

    async def download_file(self, url: str) -> Download:
        """Return a local copy of a file. A recent copy is reused if the file is unchanged."""

        async def save_body(response: aiohttp.ClientResponse) -> Download:
            validators = [response.headers.get(name) for name in _VALIDATOR_HEADERS]
            version = (url, response.content_length, *validators)
            for recent_download in tuple(_recent_downloads):
                if recent_download.version == version:
                    return recent_download
            download = Download(version)
            with download.path.open("wb") as file:
                async for block in response.content.iter_any():
                    file.write(block)
            if any(validators):  # otherwise a change to the file could not be detected
                _recent_downloads.append(download)
            return download

        return await self._send_request(url, None, save_body)

    async def _send_request[T](
        self,
        url: str,
        byte_range: range | None,
        read_response: Callable[[aiohttp.ClientResponse], Awaitable[T]],
    ) -> T:
        session = await self._http.set_session()
        options = dict(self._http.kwargs)
        if byte_range:
            options["headers"] = options.get("headers", {}) | {
                "Range": f"bytes={byte_range[0]}-{byte_range[-1]}",
                "Accept-Encoding": "identity",
            }

        async def attempt_request() -> T:
            async with session.get(to_request_url(url), **options) as response:
                if response.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    response.raise_for_status()
                return await read_response(response)

        try:
            return await tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception(_is_transient),
                wait=_get_retry_delay_s,
                stop=tenacity.stop_after_attempt(1 + remote.RETRY_COUNT),
                reraise=True,
            )(attempt_request)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _translate_error(url, error) from None  # the cause has the URL's credentials


async def _create_session(**options: Any) -> aiohttp.ClientSession:
    """Return a session that uses the proxy variables, and has no timeout for a long transfer."""
    timeout_s = remote.STALL_TIMEOUT_S
    timeout = aiohttp.ClientTimeout(sock_connect=timeout_s, sock_read=timeout_s)
    defaults: dict[str, Any] = {"trust_env": True, "timeout": timeout}
    return aiohttp.ClientSession(**defaults | options)


def _is_partial(response: aiohttp.ClientResponse) -> bool:
    """Return whether the body is a range of the file, rather than of a compressed form of it."""
    is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
    return response.status == HTTPStatus.PARTIAL_CONTENT and not is_encoded


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in remote.RETRIED_STATUSES
    return isinstance(
        error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | TimeoutError
    ) and not isinstance(error, aiohttp.ClientSSLError)


def _get_retry_delay_s(state: tenacity.RetryCallState) -> float:
    """Return the exponential backoff, or the server's `Retry-After` if that is longer."""
    headers = getattr(state.outcome and state.outcome.exception(), "headers", None) or {}
    retry_after = headers.get("Retry-After", "")
    requested_s = min(int(retry_after), _MAX_RETRY_AFTER_S) if retry_after.isdecimal() else 0
    return max(requested_s, remote.FIRST_RETRY_DELAY_S * 2.0 ** (state.attempt_number - 1))


def _translate_error(url: str, error: Exception) -> Exception:
    if not isinstance(error, aiohttp.ClientResponseError):
        return ServiceError(remote.format_failure(url, error))
    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return FileNotFoundError(redact(url))
    is_denied = 400 <= error.status < 500 and not _is_transient(error)
    message = remote.format_failure(url, f"HTTP {error.status} {error.message}")
    return RequestDeniedError(message) if is_denied else ServiceError(message)
