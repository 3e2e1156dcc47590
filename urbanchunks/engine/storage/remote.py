"""Access to every URL: one retry policy, and failures that are never mistaken for absent files."""

import io
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, override
from uuid import uuid4

import fsspec

from urbanchunks.engine.storage import urls
from urbanchunks.errors import RequestDeniedError, ServiceError, UserError
from urbanchunks.redaction import redact

# The delay doubles with each retry, so an outage of about 15 s is tolerated.
RETRY_COUNT = 5
FIRST_RETRY_DELAY_S = 0.5
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
STALL_TIMEOUT_S = 60  # without a connection, or without a byte

_ABSENT_FILE_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def format_failure(url: str, cause: object) -> str:
    """Return the message for a failed request, without the credentials in `url`."""
    return redact(f"Cannot access {urls.to_request_url(url)} ({str(cause) or repr(cause)}).")


@contextmanager
def translate_errors(url: str) -> Iterator[None]:
    """Raise any failure of a filesystem call on `url` as `ServiceError`, unless it is absent."""
    try:
        yield
    except (*_ABSENT_FILE_ERRORS, ServiceError, UserError):
        raise
    except PermissionError as error:
        raise RequestDeniedError(format_failure(url, f"permission denied: {error}")) from error
    except Exception as error:  # each filesystem has its own errors
        raise ServiceError(format_failure(url, error)) from error


class RemoteFileSystem:
    """Wraps the fsspec filesystem of `url`, whose methods then raise `ServiceError` on failure."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, url: str) -> None:
        self._filesystem, self._url = filesystem, url

    def __getattr__(self, name: str) -> Any:
        with translate_errors(self._url):
            attribute = getattr(self._filesystem, name)
        return partial(self._call_method, attribute) if callable(attribute) else attribute

    def _call_method[T](self, method: Callable[..., T], *arguments: object, **options: object) -> T:
        try:
            with translate_errors(self._url):
                return method(*arguments, **options)
        except RequestDeniedError:
            if self.is_denial_absence():
                raise FileNotFoundError(redact(self._url)) from None
            raise

    def exists(self, path: str) -> bool:
        """Return whether `path` exists. fsspec's method would return False for any failure."""
        try:
            self.info(path)
        except _ABSENT_FILE_ERRORS:
            return False
        return True

    def open(self, path: str, mode: str = "rb") -> IO[bytes]:
        """Open a file. A failed read is raised again at the end of its `with` block."""
        file: IO[bytes] = self._call_method(self._filesystem.open, path, mode)
        return _RemoteReader(_RawReader(file, path)) if mode == "rb" else file

    def is_denial_absence(self) -> bool:
        """Return whether a denied `url` is absent, as shown by its readable parent."""
        parent = self._url.rpartition("/")[0]
        try:
            with translate_errors(parent):
                parent_info = self._filesystem.info(parent)
        except (*_ABSENT_FILE_ERRORS, RequestDeniedError):
            return False
        if parent_info["type"] == "directory":
            return self.denies_absent_files()
        return not urls.is_html(parent_info)

    def denies_absent_files(self) -> bool:
        """Return whether the server denies a nonexistent sibling of `url`.

        S3 does so without list permission, and so does any server for a URL signed for one file.
        """
        try:
            with translate_errors(self._url):
                self._filesystem.info(urls.replace_name(self._url, uuid4().hex))
        except (*_ABSENT_FILE_ERRORS, RequestDeniedError) as error:
            return isinstance(error, RequestDeniedError)
        return False


class _RawReader(io.RawIOBase):
    """Reads an fsspec file, and records its `ServiceError`."""

    def __init__(self, file: IO[bytes], url: str) -> None:
        self._file, self._url = file, url
        self.error: ServiceError | None = None

    @override
    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        data = self._read_bytes(len(view))
        view[: len(data)] = data
        return len(data)

    @override
    def readall(self) -> bytes:
        return self._read_bytes(-1)

    def _read_bytes(self, size: int) -> bytes:
        try:
            with translate_errors(self._url):
                return self._file.read(size)
        except ServiceError as error:
            self.error = error
            raise

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def close(self) -> None:
        self._file.close()
        super().close()


class _RemoteReader(io.BufferedReader):
    """Raises a failed read on exit, since a decoder may have reported it as a damaged file."""

    def __init__(self, raw_reader: _RawReader) -> None:
        super().__init__(raw_reader)
        self._raw_reader = raw_reader

    @override
    def __exit__(self, *_: object) -> None:
        self.close()
        if self._raw_reader.error:
            raise self._raw_reader.error
