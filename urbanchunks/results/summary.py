"""JSON summaries of a store and a grid."""

import math
from dataclasses import replace
from typing import TypedDict

from urbanchunks.engine.storage.documents import JsonObject, encode_document
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.store import Store


class GridSummary(TypedDict, total=False):
    """The keys that describe a grid. All are absent if there is no grid."""

    crs: str | None
    shape: list[int]
    extent: list[float]
    cell_m: list[float]


def describe_grid(grid: Grid | None) -> GridSummary:
    """Return a grid's CRS, extent and cell size."""
    if grid is None:
        return {}
    from urbanchunks.gis.crs import format_crs_name

    return {
        "crs": format_crs_name(grid.crs) if grid.crs else None,
        "shape": [grid.rows, grid.columns],
        "extent": list(grid.bounds),
        "cell_m": list(grid.cell_m[::-1]),
    }


def describe_store(store: Store) -> JsonObject:
    """Return the summary of `store` that `info` and `ingest` report."""
    samples, names = store.arrays["features"], store.features.names
    position_count = math.prod(samples.shape) // len(names)
    return {
        "store": store.location,
        "format_version": store.version,
        "n_samples": samples.valid_count,
        "n_features": len(names),
        "missing_share": 1 - samples.valid_count / position_count,
        "features": names,
        "recipe": encode_document(replace(store.features.recipe, preprocessing=None).to_schema()),
        **describe_grid(store.grid),
        "keys": store.keys.names if store.keys else [],
        "arrays": list(store.arrays),
        "size_bytes": sum(
            chunk_info.size_bytes
            for array in (store.arrays | store.sketch).values()
            for chunk_info in array.chunk_infos
        ),
        "sources": store.sources,
        "notes": store.notes,
    }
