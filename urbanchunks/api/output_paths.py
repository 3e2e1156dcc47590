"""Checks of an output path against the inputs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.output_kinds import detect_output_kind
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

if TYPE_CHECKING:
    from urbanchunks.engine.storage.output_transaction import OutputTransaction
    from urbanchunks.engine.storage.source import SampleSource
    from urbanchunks.results.result import Result


def check_output_not_nested(transaction: OutputTransaction, source: SampleSource | Result) -> None:
    """Reject an output directory that is inside the input's directory, or contains it."""
    output, directory = PurePath(transaction.location), PurePath(source.location)
    if output.is_relative_to(directory) or directory.is_relative_to(output):
        raise UserError(
            t"The output {transaction.location} is inside the input {source.location}, or "
            t"holds it. Choose another with {Option('output')}."
        )


def check_inputs_not_replaced(output: filesystem.Location, inputs: object) -> None:
    """Reject a path in `inputs` that replacing the directory `output` would delete.

    `inputs` may nest paths in lists and mappings, among other values.
    """
    if filesystem.is_url(location := filesystem.resolve_location(output)):
        return
    directory = Path(location)
    paths = [path for path in _iter_paths(inputs) if directory in path.parents and path.exists()]
    if not (
        paths and (kind := detect_output_kind(location, filesystem.list_entry_sizes(location)))
    ):
        return
    user_paths = {directory / name for name in kind.read_inventory(location).find_user_files()}
    for path in paths:
        if user_paths.isdisjoint([path, *path.parents]):
            raise UserError(
                t"The input {path} is a part of the output {location}, so it would be replaced. "
                t"Choose another {Option('output')}."
            )


def _iter_paths(value: object) -> Iterator[Path]:
    if isinstance(value, str | os.PathLike):
        with suppress(RuntimeError, ValueError):  # text that is not a path, such as `~5 m`
            yield Path(filesystem.resolve_location(value))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_paths(item)
