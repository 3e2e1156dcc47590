"""The kinds of output directory, and the metadata file that identifies a finished one."""

from collections.abc import Collection
from dataclasses import dataclass

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.inventory import SCRATCH_DIRECTORY, FileEntries, Inventory
from urbanchunks.engine.storage.versions import build_format_header
from urbanchunks.redaction import redact_all


@dataclass(frozen=True)
class OutputKind:
    """A kind of output, and the JSON file that marks a finished one."""

    name: str
    metadata_file: str
    zarr_prefix: str = ""  # the directory of its zarr arrays, with a final "/"

    def exists_at(self, location: str) -> bool:
        """Return whether a finished output of this kind is at `location`."""
        metadata = filesystem.read_json(f"{location}/{self.metadata_file}")
        return isinstance(metadata, dict) and metadata.get("format") == f"urbanchunks {self.name}"

    def write_metadata(
        self, location: str, metadata: dict[str, object], known_files: FileEntries | None = None
    ) -> None:
        """Write the metadata file, which lists every file written. Only those are ever deleted."""
        entries = sorted(
            {*filesystem.list_entry_sizes(location), self.metadata_file} - {SCRATCH_DIRECTORY}
        )
        inventory = Inventory(location, self.metadata_file, metadata, self.zarr_prefix)
        written = inventory.scan_files(known_files or {})
        header = build_format_header(self.name)
        filesystem.write_json(
            f"{location}/{self.metadata_file}",
            header | redact_all(metadata) | {"entries": entries, "files": written},
        )

    def read_inventory(self, location: str) -> Inventory:
        """Return the files listed in the metadata file at `location`."""
        metadata = filesystem.read_json(f"{location}/{self.metadata_file}") or {}
        return Inventory(location, self.metadata_file, metadata, self.zarr_prefix)

    def verify_files(self, location: str) -> list[str]:
        """Verify every file except the chunks. Return the edited legends, which are allowed."""
        return self.read_inventory(location).verify_files()


STORE = OutputKind("store", "manifest.json")
RESULT = OutputKind("result", "run.json", "result.zarr/")
COMPARISON = OutputKind("comparison", "compare.json")
ASSESSMENT = OutputKind("assessment", "assessment.json")
OUTPUT_KINDS = (STORE, RESULT, COMPARISON, ASSESSMENT)


def detect_output_kind(directory: str, entry_names: Collection[str]) -> OutputKind | None:
    """Return the kind of finished output in `directory`, which contains `entry_names`, or None."""
    return next(
        (
            kind
            for kind in OUTPUT_KINDS
            if kind.metadata_file in entry_names and kind.exists_at(directory)
        ),
        None,
    )
