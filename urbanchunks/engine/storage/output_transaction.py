"""The transaction for an output directory: a store, a result or a comparison."""

import hashlib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import override

from urbanchunks.engine.storage import directory_swap, filesystem
from urbanchunks.engine.storage.inventory import SCRATCH_DIRECTORY
from urbanchunks.engine.storage.output_kinds import OutputKind
from urbanchunks.engine.storage.transaction import STAGING_SUFFIX, Transaction, is_disk_full
from urbanchunks.errors import Interruption, ServiceError, UserError
from urbanchunks.messages import Option


def is_transaction_directory(directory: str, entry_names: Collection[str]) -> bool:
    """Return whether `directory`, containing `entry_names`, is a staging or backup directory."""
    building = SCRATCH_DIRECTORY in entry_names and filesystem.exists(
        f"{directory}/{SCRATCH_DIRECTORY}/plan.json"
    )
    return building or directory.endswith((STAGING_SUFFIX, directory_swap.BACKUP_SUFFIX))


def get_unfinished_error(location: str) -> UserError | None:
    """Return an error if a running or interrupted job has a staging directory for `location`."""
    if filesystem.is_url(location) or not Path(location + STAGING_SUFFIX).exists():
        return None
    return UserError(f"{location} is unfinished. Run the command that made it again, to resume.")


class OutputTransaction(Transaction):
    """Builds a directory in `staging`, and renames it to `location`. A URL is written in place.

    Call `begin`, then write the files, with the kind's metadata file last. A run with the same
    plan resumes from the files that an interrupted run left in `scratch`.
    """

    def __init__(self, location: filesystem.Location, kind: OutputKind, force: bool) -> None:
        super().__init__(filesystem.resolve_location(location), force)
        self.kind = kind
        self.staging = self.location if self.is_remote else self.location + STAGING_SUFFIX
        self.scratch = f"{self.staging}/{SCRATCH_DIRECTORY}"
        self.plan_file = f"{self.scratch}/plan.json"
        self.has_begun = False

    @property
    def is_staging_complete(self) -> bool:
        """Whether `staging` is complete, so that only the commit remains."""
        return self.kind.exists_at(self.staging)

    def check_location(self) -> None:
        """Raise a `UserError` if `location` may not be written."""
        self._check_writable()
        if not self.is_remote:
            directory_swap.resolve_swap(Path(self.location), self.kind)
            _check_renamable(Path(self.location))
        if not filesystem.list_entry_sizes(self.location):
            return
        if self.is_remote and filesystem.exists(self.plan_file) and not self.is_staging_complete:
            return
        if not self.kind.exists_at(self.location):
            raise UserError(
                t"{self.location} exists and is not an urbanchunks {self.kind.name}, so it is "
                t"never replaced, even with {Option('force', True)}. "
                t"Choose another {Option('output')}."
            )
        if self.is_remote:
            raise UserError(
                t"{self.location} exists. A URL cannot be replaced safely, even with "
                t"{Option('force', True)}. Choose another {Option('output')}, or delete it."
            )
        self._check_force(self.location)

    def begin(self, plan: str) -> bool:
        """Prepare `staging`, and return whether this resumes a run that had the same `plan`."""
        plan_digest = hashlib.sha256(plan.encode()).hexdigest()  # `plan` may contain a password
        previous_digest = filesystem.read_json(self.plan_file)
        is_resumed = bool(previous_digest == plan_digest)
        if not is_resumed:
            if self.is_remote and previous_digest and not self.force:
                raise UserError(
                    t"{self.location} is unfinished, from another command that may still be "
                    t"running. Use {Option('force', True)} to start again."
                )
            if previous_digest:  # first, so that a partly deleted directory is never resumed
                filesystem.write_json(self.plan_file, "cleared")
            filesystem.remove(self.staging)
            filesystem.write_json(self.plan_file, plan_digest)
        self.has_begun = True
        return is_resumed

    @contextmanager
    def open_local_directory(self) -> Iterator[Path]:
        """Yield a local directory, whose files are in `staging` when the block ends."""
        directory = self._create_temporary_directory() if self.is_remote else Path(self.staging)
        yield directory
        if self.is_remote:
            self._upload_files(directory)

    @override
    def _get_lock_paths(self) -> tuple[Path, Path]:
        target = Path(self.location)
        return target.parent / f".{target.name}.lock", target

    @override
    def _open(self) -> None:
        self.check_location()

    @override
    def _is_resumable_after(self, error: BaseException) -> bool:
        # A subclass of `UserError`, such as `Interruption`, does not invalidate the work so far.
        return not is_disk_full(error) and type(error) is not UserError

    @override
    def _prepare_commit(self) -> None:
        # Flushing is slow, and protects nothing unless an old output is about to be deleted.
        if self.is_remote or not (self.force and self.kind.exists_at(self.location)):
            return
        self._add_user_files_note()
        staging = Path(self.staging)
        entries = [entry for entry in staging.iterdir() if entry.name != SCRATCH_DIRECTORY]
        descendants = [path for entry in entries for path in entry.rglob("*")]
        filesystem.fsync_paths([*entries, *descendants, staging])

    def _add_user_files_note(self) -> None:
        """List in the new metadata file the user's files that will be kept."""
        if user_files := self.kind.read_inventory(self.location).find_user_files():
            note = directory_swap.format_user_files_note(user_files)
            metadata = dict(self.kind.read_inventory(self.staging).metadata)
            if note not in (notes := metadata.get("notes", [])):
                metadata["notes"] = [*notes, note]
                filesystem.write_json(f"{self.staging}/{self.kind.metadata_file}", metadata)

    @override
    def _commit(self) -> None:
        if not self.is_remote:
            self._swap_into_location()
        filesystem.remove(f"{self.location}/{SCRATCH_DIRECTORY}")

    def _swap_into_location(self) -> None:
        target, staging = Path(self.location), Path(self.staging)
        try:
            self.check_location()  # another program may have written there during the run
            directory_swap.swap_directories(staging, target)
        except (OSError, UserError) as error:
            directory_swap.resolve_swap(target, self.kind)
            with suppress(OSError):
                staging = staging.rename(f"{target}.new-{directory_swap.format_timestamp()}")
                filesystem.remove(f"{staging}/{SCRATCH_DIRECTORY}")
            cause = error.message if isinstance(error, UserError) else error
            raise Interruption(
                t"Cannot replace {target}, which another program may be using ({cause}). "
                t"The new {self.kind.name} is complete, at {staging}."
            ) from error
        directory_swap.resolve_swap(target, self.kind)

    @override
    def _roll_back(self) -> None:
        if not self.has_begun:  # `staging` belongs to an earlier run, which can still be resumed
            return
        with suppress(OSError, ServiceError):  # first, or a partial deletion could be resumed
            filesystem.write_bytes(self.plan_file, b"")
        with suppress(OSError, ServiceError):
            filesystem.remove(self.staging)


def _check_renamable(target: Path) -> None:
    """Raise `UserError` if `target` is the working directory, its ancestor or a mount point."""
    if Path.cwd().is_relative_to(target) or os.path.ismount(target):
        raise UserError(
            t"{target} is the working directory, one of its parents, or a mount point, so it is "
            t"never replaced. Set {Option('output')} to a directory inside it."
        )
