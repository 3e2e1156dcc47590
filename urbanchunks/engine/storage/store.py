"""Reading and writing a store's manifest."""

from dataclasses import dataclass, field

from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.documents import (
    DamagedDocumentError,
    JsonObject,
    decode_document,
    encode_document,
    read_document,
)
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.fingerprints import compute_store_fingerprint
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.inventory import SCRATCH_DIRECTORY
from urbanchunks.engine.storage.keys import KeyColumns
from urbanchunks.engine.storage.output_kinds import STORE
from urbanchunks.engine.storage.output_transaction import get_unfinished_error
from urbanchunks.engine.storage.schemas import ArraySchema, ManifestSchema
from urbanchunks.engine.storage.versions import FORMAT_VERSIONS, check_format_version
from urbanchunks.engine.storage.zarr_metadata import write_zarr_metadata
from urbanchunks.errors import UserError
from urbanchunks.notes import log_note

_FORMAT = "urbanchunks store"


@dataclass(frozen=True)
class Store:
    """A finished store."""

    location: str
    features: Features
    grid: Grid | None
    arrays: dict[str, ChunkedArray]  # `features`; a grid's layers, or `weights` and `smoothed`
    sources: list[str]
    notes: list[str]
    keys: KeyColumns | None = None
    # Derived from the features of a high-dimensional store. It is not part of the zarr group.
    sketch: dict[str, ChunkedArray] = field(default_factory=dict)
    version: int = FORMAT_VERSIONS["store"]

    @property
    def fingerprint(self) -> str:
        """A digest that changes when the store's values do."""
        return compute_store_fingerprint(self.arrays, self.features, self.grid)

    @property
    def sample_array(self) -> ChunkedArray:
        """The array that is clustered."""
        return self.arrays["smoothed" if self.features.recipe.smoothing_weight else "features"]

    def write(self) -> None:
        """Write the zarr metadata, then the manifest, which marks the store as finished."""
        is_gridded = len(self.arrays["features"].shape) == 3
        matrix_dims = ("y", "x") if is_gridded else ("sample", "feature")
        dims = {1: ("sample",), 2: matrix_dims, 3: ("feature", "y", "x")}
        variables = {name: (array, dims[len(array.shape)]) for name, array in self.arrays.items()}
        version = {"urbanchunks_format_version": self.version}
        coordinates = {"feature": self.features.names}
        write_zarr_metadata(self.location, variables, coordinates, self.grid, version)
        STORE.write_metadata(self.location, encode_document(self._to_schema()))

    def _to_schema(self) -> ManifestSchema:
        return ManifestSchema(
            names=self.features.names,
            scale=self.features.scale,
            recipe=self.features.recipe.to_schema(),
            grid=self.grid.to_schema() if self.grid else None,
            sources=self.sources,
            notes=self.notes,
            sketch={name: array.to_schema() for name, array in self.sketch.items()},
            keys=self.keys.to_schema() if self.keys else None,
            arrays={name: array.to_schema() for name, array in self.arrays.items()},
        )

    @classmethod
    def open_if_store(cls, location: str) -> Store | None:
        """Open the store at `location`, or return None if `location` exists but is not a store."""
        if not filesystem.exists(location):
            raise get_unfinished_error(location) or UserError(
                f"Cannot find the store {location}. Make one with `urbanchunks ingest`."
            )
        path = f"{location}/{STORE.metadata_file}"
        if (document := _read_manifest(location, path)) is None:
            return None
        version = check_format_version("store", path, document)
        manifest = decode_document(document, ManifestSchema, path)
        del document  # or the garbage collector would traverse a list for each chunk
        return cls(
            location,
            Features.from_schema(manifest),
            Grid.from_schema(manifest.grid) if manifest.grid else None,
            _open_arrays(location, manifest.arrays),
            manifest.sources,
            manifest.notes,
            keys=KeyColumns.from_schema(f"{location}/keys", manifest.keys)
            if manifest.keys
            else None,
            sketch=_open_sketch(location, manifest.sketch),
            version=version,
        )

    @classmethod
    def open(cls, location: filesystem.Location) -> Store:
        """Open a store, and check that every listed chunk exists and has the expected size."""
        store = cls.open_if_store(filesystem.resolve_location(location))
        if store is None:
            raise UserError(
                f"{location} is not an urbanchunks store. Run `urbanchunks ingest` on it."
            )
        return store


def _read_manifest(location: str, path: str) -> JsonObject | None:
    """Return the manifest at `path`, or None if another program wrote the directory `location`."""
    try:
        document = read_document(path)
        if document is not None and document.get("format") != _FORMAT:
            raise DamagedDocumentError.from_reason(path, f"`format` must be {_FORMAT!r}")
    except DamagedDocumentError:
        if _has_store_files(location):
            raise
        return None
    if document is None and _has_store_files(location):
        raise UserError(f"{location} is unfinished: it has no manifest. Run ingest again.")
    return document


def _has_store_files(location: str) -> bool:
    attributes = filesystem.read_json(f"{location}/.zattrs") or {}
    return "urbanchunks_format_version" in attributes or filesystem.exists(
        f"{location}/{SCRATCH_DIRECTORY}"
    )


def _convert_arrays(location: str, schemas: dict[str, ArraySchema]) -> dict[str, ChunkedArray]:
    return {
        name: ChunkedArray.from_schema(f"{location}/{name}", schema)
        for name, schema in schemas.items()
    }


def _open_arrays(location: str, schemas: dict[str, ArraySchema]) -> dict[str, ChunkedArray]:
    arrays = _convert_arrays(location, schemas)
    for array in arrays.values():
        _check_zarr_shape(array)
        array.check_chunk_sizes()
    return arrays


def _check_zarr_shape(array: ChunkedArray) -> None:
    """Raise `UserError` if another program appended to `array`, or otherwise resized it."""
    metadata = filesystem.read_json(f"{array.location}/.zarray")
    if metadata and (shape := tuple(metadata.get("shape", ()))) != array.shape:
        raise UserError(
            f"{array.location} has the shape {shape}, but was written with {array.shape}: another "
            "program appended to it or resized it. Run ingest again, with all of the inputs."
        )


def _open_sketch(location: str, schemas: dict[str, ArraySchema]) -> dict[str, ChunkedArray]:
    """Return the sketch's arrays, or none if a copy of the store left some of their files out."""
    arrays = _convert_arrays(location, schemas)
    if all(array.has_chunk_files() for array in arrays.values()):
        return arrays
    log_note(f"The sketch of {location} is missing, so each fit rebuilds it, in one more pass.")
    return {}
