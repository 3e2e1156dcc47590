"""Replaces a local output directory by renaming, and keeps the user's files from the old one."""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.output_kinds import OutputKind
from urbanchunks.formatting import format_names
from urbanchunks.notes import logger

BACKUP_SUFFIX = ".urbanchunks-replaced"
_MAX_LISTED_FILES = 5


def swap_directories(staging: Path, target: Path) -> None:
    """Rename `staging` to `target`. Call `resolve_swap` afterwards, even if this raises."""
    if target.exists():
        shutil.copymode(target, staging)
        target.rename(f"{target}{BACKUP_SUFFIX}")
    staging.rename(target)


def resolve_swap(target: Path, kind: OutputKind) -> None:
    """Finish a swap if the new output is at `target`, and otherwise restore the old output."""
    backup = Path(f"{target}{BACKUP_SUFFIX}")
    if not backup.exists():
        return
    if not target.exists():
        backup.rename(target)
        return
    _move_user_files(backup, target, kind.read_inventory(str(backup)).find_user_files())
    # The metadata file is deleted last: after an interruption, it identifies the output's files.
    for entry in sorted(backup.iterdir(), key=lambda entry: entry.name == kind.metadata_file):
        filesystem.remove(str(entry))
    backup.rmdir()


def format_user_files_note(user_files: Mapping[str, bool]) -> str:
    """Return the note that lists `user_files`, with name conflicts (value True) first."""
    names = sorted(user_files, key=lambda name: not user_files[name])
    return (
        "Kept what you added to or changed in the old output: "
        f"{format_names(names, _MAX_LISTED_FILES)}"
        ". A file with the name of one of ours now has the date before it."
    )


def format_timestamp() -> str:
    """Return the local time, for use in a file name."""
    return time.strftime("%Y%m%d-%H%M%S")


def _move_user_files(backup: Path, target: Path, user_files: Mapping[str, bool]) -> None:
    changed_directories = {target.parent}
    for name, is_reserved in user_files.items():
        path = _find_unused_path(target / name, is_reserved=is_reserved)
        path.parent.mkdir(parents=True, exist_ok=True)
        (backup / name).rename(path)
        changed_directories |= {parent for parent in path.parents if parent.is_relative_to(target)}
    filesystem.fsync_paths(list(changed_directories))
    if user_files:
        logger.info(format_user_files_note(user_files))


def _find_unused_path(path: Path, *, is_reserved: bool) -> Path:
    """Return `path`, with a timestamp before its name if it exists or `is_reserved`."""
    while is_reserved or os.path.lexists(path):
        path = path.with_name(f"{format_timestamp()}-{path.name}")
        is_reserved = False
    return path
