"""The transaction for exported files, which share a directory with the user's files."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import override

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.transaction import STAGING_SUFFIX, Transaction
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

# Sidecars of a replaced file are removed with it, because they would corrupt the new file.
_SIDECAR_SUFFIXES = {
    ".shp": ".shx .dbf .prj .cpg .qix .sbn .sbx .qpj".split(),
    ".gpkg": [".gpkg-wal", ".gpkg-shm", ".gpkg-journal"],
    ".las": [".lax"],
    ".laz": [".lax"],
}


class ExportTransaction(Transaction):
    """Writes files in the directory `location`. It never replaces one of the `inputs`.

    During the commit, the staging subdirectory `old` holds the replaced files and `added.json`
    lists the added files, so that the next run can undo an interrupted commit.
    """

    def __init__(
        self, location: str, file_names: list[str], *, force: bool, inputs: Collection[str]
    ) -> None:
        super().__init__(location, force)
        self._file_names = file_names
        self._inputs = inputs
        self._check_files(file_names)

    @contextmanager
    def open_staging_directory(self) -> Iterator[Path]:
        """Run the transaction. Yield a scratch directory, whose subdirectory `new` is committed."""
        with self:
            (self._staging_directory / "new").mkdir(parents=True)
            yield self._staging_directory

    def _check_files(self, file_names: Collection[str]) -> None:
        self._check_writable()
        for name in file_names:
            if filesystem.exists(file_location := f"{self.location}/{name}"):
                self._check_replaceable(file_location)

    def _check_replaceable(self, file_location: str) -> None:
        if self._is_input(file_location) or self._is_input(self.location):
            raise UserError(
                t"{file_location} is an input, so it is never replaced. "
                t"Choose another {Option('output')}."
            )
        if filesystem.get_filesystem(file_location).isdir(file_location):
            raise UserError(t"{file_location} is a directory. Choose another {Option('output')}.")
        self._check_force(file_location)

    def _is_input(self, location: str) -> bool:
        return any(_is_same_file(location, input_location) for input_location in self._inputs)

    @cached_property
    def _staging_directory(self) -> Path:
        """A temporary directory for a URL, or else a hidden one on the target's filesystem."""
        if self.is_remote:
            return self._create_temporary_directory()
        target = Path(self.location)
        parent = next(path for path in (target, *target.parents) if path.exists())
        # GDAL treats a directory with ".zip" or ".shp" in its name as an archive.
        return parent / f".{self._file_names[0].replace('.', '-')}{STAGING_SUFFIX}"

    @override
    def _get_lock_paths(self) -> tuple[Path, Path]:
        return Path(f"{self._staging_directory}.lock"), Path(self.location, self._file_names[0])

    @override
    def _open(self) -> None:
        if not self.is_remote:
            self._roll_back()

    @override
    def _is_resumable_after(self, error: BaseException) -> bool:
        return False

    @override
    def _prepare_commit(self) -> None:
        new_directory = self._staging_directory / "new"
        new_paths = sorted(new_directory.iterdir())
        if self.is_remote:
            self._check_files([path.name for path in new_paths])
            self._upload_files(new_directory)
        else:
            filesystem.fsync_paths(new_paths)
            self._move_files(new_paths)

    def _move_files(self, new_paths: list[Path]) -> None:
        target, staging = Path(self.location), self._staging_directory
        target.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in new_paths} | _get_sidecar_names(self._file_names)
        self._check_files(names)  # another program may have written there during the run
        old_paths = [target / name for name in sorted(names) if os.path.lexists(target / name)]
        added_names = [path.name for path in new_paths if target / path.name not in old_paths]
        filesystem.write_json(str(staging / "added.json"), added_names)
        (staging / "old").mkdir()
        for path in old_paths:
            if (staging / "new" / path.name).exists():
                shutil.copymode(path, staging / "new" / path.name)
            path.rename(staging / "old" / path.name)
        for path in new_paths:
            path.rename(target / path.name)
        filesystem.fsync_paths([target])
        (staging / "old").rename(staging / "replaced")  # disables the rollback

    @override
    def _commit(self) -> None:
        filesystem.remove(str(self._staging_directory))

    @override
    def _roll_back(self) -> None:
        staging = self._staging_directory
        if (staging / "old").exists():
            for name in filesystem.read_json(str(staging / "added.json")) or ():
                Path(self.location, name).unlink(missing_ok=True)
            for path in (staging / "old").iterdir():
                path.replace(Path(self.location, path.name))
        filesystem.remove(str(staging))


def split_file_location(location: str) -> tuple[str, str]:
    """Return the directory and the name of a file's path or URL."""
    if filesystem.is_url(location):
        return location.rpartition("/")[::2]
    return str(Path(location).parent), Path(location).name


def _get_sidecar_names(file_names: Collection[str]) -> set[str]:
    return {
        Path(name).with_suffix(suffix).name
        for name in file_names
        for suffix in _SIDECAR_SUFFIXES.get(filesystem.get_suffix(name), ())
    }


def _is_same_file(existing_location: str, other_location: str) -> bool:
    if filesystem.is_url(existing_location) or filesystem.is_url(other_location):
        return existing_location == other_location
    return Path(other_location).exists() and Path(existing_location).samefile(other_location)
