"""The life cycle of every output: lock, stage, then commit or roll back."""

import errno
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from filelock import FileLock, Timeout

from urbanchunks.engine.storage import filesystem
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

STAGING_SUFFIX = ".urbanchunks-partial"


class Transaction(ABC):
    """A context manager that changes `location` completely or not at all.

    A subclass defines what may be replaced, and how staged files are moved into `location`.
    """

    def __init__(self, location: str, force: bool) -> None:
        self.location = location
        self.force = force
        self.is_remote = filesystem.is_url(location)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        with self._translate_os_errors(), self._exit_stack:
            if not self.is_remote:
                self._exit_stack.enter_context(self._lock_output())
            self._open()
            self._exit_stack = self._exit_stack.pop_all()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._translate_os_errors(), self._exit_stack:
            if error is None:
                self._prepare_and_commit()
            elif not self._is_resumable_after(error):
                self._abort(error)

    def _prepare_and_commit(self) -> None:
        try:
            self._prepare_commit()
        except BaseException as error:
            # A file that could not be flushed cannot be trusted by a resumed run.
            if isinstance(error, OSError) or not self._is_resumable_after(error):
                self._abort(error)
            raise
        self._commit()

    def _abort(self, error: BaseException) -> None:
        """Roll back, and raise a `UserError` if `error` came from the filesystem."""
        self._roll_back()
        if isinstance(error, OSError):
            cause = "the disk filled up" if is_disk_full(error) else error
            raise UserError(
                f"Cannot write to {self.location} ({cause}). It is as it was."
            ) from error

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write {self.location}: {error.strerror or error}.") from error

    def _check_writable(self) -> None:
        if not filesystem.is_listable(self.location):
            raise UserError(f"{self.location} is on a web server, which can only be read.")

    def _check_force(self, existing_location: str) -> None:
        if not self.force:
            raise UserError(
                t"{existing_location} exists. Use {Option('force', True)} to replace it, "
                t"or choose another {Option('output')}."
            )

    def _create_temporary_directory(self) -> Path:
        """Return a local directory that is deleted when the transaction ends."""
        return Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()))

    def _upload_files(self, directory: Path) -> None:
        """Copy the files in the local `directory` to the URL `location`."""
        remote_filesystem = filesystem.get_filesystem(self.location)
        for path in directory.iterdir():
            remote_filesystem.put_file(str(path), f"{self.location}/{path.name}")

    @contextmanager
    def _lock_output(self) -> Iterator[None]:
        lock_path, output_path = self._get_lock_paths()
        lock = FileLock(lock_path, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is writing {output_path}.") from None
        try:
            yield
        finally:
            # Unlinking before the release is safe: filelock rejects a lock on an unlinked inode.
            # Windows cannot unlink an open file, so there filelock deletes it on release.
            with suppress(OSError):
                lock_path.unlink()
            lock.release()

    @abstractmethod
    def _get_lock_paths(self) -> tuple[Path, Path]:
        """Return the paths of the lock file and of the output that it protects."""

    @abstractmethod
    def _open(self) -> None:
        """Recover from an interrupted commit. The lock is held."""

    @abstractmethod
    def _is_resumable_after(self, error: BaseException) -> bool:
        """Return whether to keep the staged files after `error`, for the next run."""

    @abstractmethod
    def _prepare_commit(self) -> None:
        """Flush the staged files, and do the steps of the commit that `_roll_back` can undo."""

    @abstractmethod
    def _commit(self) -> None:
        """Do the remaining steps of the commit."""

    @abstractmethod
    def _roll_back(self) -> None:
        """Restore `location`, and delete the staged files."""


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
