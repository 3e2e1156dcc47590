"""Directories whose Parquet files form a table only through a log, which also deletes rows."""

from collections.abc import Collection
from functools import cache

from urbanchunks.engine.storage import filesystem
from urbanchunks.errors import UserError
from urbanchunks.io.input_file import InputFile

DELTA_LOG_DIRECTORY = "_delta_log"


def check_no_table_parts(input_files: Collection[InputFile]) -> None:
    """Raise `UserError` if Parquet files are parts of such a table, unless just one is named."""
    parquet_files = [f for f in input_files if f.kind == "parquet" and not f.zip_members]
    if len(parquet_files) == 1 and parquet_files[0].is_explicit:
        return
    check_directory = cache(_check_directory)
    for file in parquet_files:
        if filesystem.is_listable(file.location):
            directory = _get_parent(file.location)
            while "=" in directory.removeprefix(_get_parent(directory)):  # a partition
                directory = _get_parent(directory)
            check_directory(directory)


def _get_parent(location: str) -> str:
    return location[: max(location.rfind("/"), location.rfind("\\"), 0)]


def _check_directory(directory: str) -> None:
    if filesystem.exists(f"{directory}/{DELTA_LOG_DIRECTORY}"):
        raise UserError(
            f"The files of the Delta Lake table {directory} may hold deleted rows. "
            "Name the table's directory instead."
        )
    is_iceberg = directory.endswith(("/data", "\\data")) and any(
        name.endswith(".metadata.json")
        for name in filesystem.list_entry_sizes(f"{_get_parent(directory)}/metadata")
    )
    if is_iceberg or filesystem.exists(f"{directory}/.hoodie"):
        raise UserError(
            f"The files in {directory} belong to an {'Iceberg' if is_iceberg else 'Apache Hudi'} "
            "table, and may hold deleted rows. Export the table to plain Parquet first."
        )
