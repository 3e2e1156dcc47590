"""The labels of a result, with their grid and legend."""

from dataclasses import astuple, dataclass, field

import numpy as np
from msgspec import structs

from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.documents import JsonObject, decode_document, read_document
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.output_kinds import OUTPUT_KINDS, RESULT
from urbanchunks.engine.storage.schemas import (
    LabelMapSchema,
    LegendEntrySchema,
    SpatialReferenceSchema,
    Version1ExtentSchema,
)
from urbanchunks.engine.storage.versions import FORMAT_VERSIONS, check_format_version
from urbanchunks.engine.storage.zarr_metadata import ZarrVariable, write_zarr_metadata
from urbanchunks.errors import UserError

HEIGHT_UNIT_M = 0.1  # of the integers in a `height` layer


@dataclass(frozen=True)
class LegendEntry:
    """The description, colour and optional class name of one label."""

    description: str
    colour: str  # #rrggbb
    name: str | None = None  # the class name, if one has been assigned

    @property
    def rgb(self) -> tuple[int, ...]:
        """The colour as (red, green, blue), each from 0 to 255."""
        return tuple(bytes.fromhex(self.colour[1:]))

    def to_schema(self) -> LegendEntrySchema:
        """Return the stored form."""
        return LegendEntrySchema(*astuple(self))

    @classmethod
    def from_schema(cls, schema: LegendEntrySchema) -> LegendEntry:
        """Convert from the stored form."""
        return cls(*structs.astuple(schema))


Legend = tuple[LegendEntry, ...]


def get_label_dtype(k: int) -> str:
    """Return the dtype that holds `k` labels and a nodata value."""
    return np.dtype("u1" if k <= np.iinfo("u1").max else "<u2").str


@dataclass(frozen=True)
class LabelMap:
    """Labels from 0 to k - 1. Unlabelled samples have the array's fill value."""

    labels: ChunkedArray  # (y, x) on the grid, or else (sample,)
    grid: Grid | None
    legend: Legend
    memberships: ChunkedArray | None = None  # (cluster, y, x) or (sample, cluster)
    layers: dict[str, ChunkedArray] = field(default_factory=dict)  # additional per-cell arrays

    @property
    def arrays(self) -> dict[str, ChunkedArray]:
        """Every array, by its name in `result.zarr`."""
        memberships = {"memberships": self.memberships} if self.memberships else {}
        return {"labels": self.labels, **memberships, **self.layers}

    def write_metadata(self) -> None:
        """Write the zarr group metadata in the parent directory of the arrays."""
        dims = ("y", "x") if self.grid else ("sample",)
        variables: dict[str, ZarrVariable] = {
            name: (array, dims) for name, array in self.arrays.items()
        }
        coordinates = {}
        if self.memberships:
            membership_dims = ("cluster", *dims) if self.grid else (*dims, "cluster")
            variables["memberships"] = self.memberships, membership_dims
            coordinates["cluster"] = range(len(self.legend))
        root = self.labels.location.rpartition("/")[0]
        version = {"urbanchunks_result_version": FORMAT_VERSIONS["result"]}
        write_zarr_metadata(root, variables, coordinates, self.grid, version)

    @classmethod
    def from_run(cls, location: str, run: JsonObject) -> LabelMap:
        """Return the label map of the result at `location`, whose `run.json` is `run`."""
        schema = decode_document(run, LabelMapSchema, f"{location}/{RESULT.metadata_file}")
        arrays = {
            name: ChunkedArray.from_schema(f"{location}/result.zarr/{name}", array)
            for name, array in schema.arrays.items()
        }
        grid = Grid.from_schema(schema.grid) if schema.grid else None
        legend = tuple(map(LegendEntry.from_schema, schema.legend))
        return cls(arrays.pop("labels"), grid, legend, arrays.pop("memberships", None), arrays)


def read_run(location: str) -> JsonObject:
    """Return a result's `run.json`, with the keys of the latest format."""
    path = f"{location}/{RESULT.metadata_file}"
    if (run := read_document(path)) is None:
        if kind := next((kind for kind in OUTPUT_KINDS if kind.exists_at(location)), None):
            raise UserError(f"{location} is an urbanchunks {kind.name}, but a result is required.")
        raise UserError(f"{location} is not a finished urbanchunks result: it has no run.json.")
    if check_format_version("result", path, run) == 1:
        grid = None if run.get("shape") is None else _read_version_1_grid(location, run).to_json()
        run |= {"grid": grid, "made_from": run.pop("model", None)}
    return run


def _read_version_1_grid(location: str, run: JsonObject) -> Grid:
    """Return the grid, whose transform and CRS version 1 stored only in its zarr group."""
    extent = decode_document(run, Version1ExtentSchema, f"{location}/{RESULT.metadata_file}")
    path = f"{location}/result.zarr/spatial_ref/.zattrs"
    if (attributes := read_document(path)) is None:
        raise UserError(f"Cannot read the grid of {location}: {path} does not exist.")
    reference = decode_document(attributes, SpatialReferenceSchema, path)
    west, cell_x, _, north, _, row_step = map(float, reference.transform.split())
    unit_m = extent.cell_m[0] / cell_x
    return Grid(west, north, cell_x, -row_step, *extent.shape, reference.crs, unit_m)
