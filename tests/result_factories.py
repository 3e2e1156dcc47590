"""Makes a result from an array of labels, and reads and writes vector files."""

import numpy as np
import pyarrow as pa
import pyogrio
import shapely
from factories import NORTH, WEST

from urbanchunks.api.result_writer import clear_partial_result, write_result
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage.chunked_array import ChunkedArray, get_fill_value
from urbanchunks.engine.storage.grid import Grid
from urbanchunks.engine.storage.label_map import LabelMap, LegendEntry, get_label_dtype
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.gis.crs import get_horizontal_unit_m, to_horizontal_wkt
from urbanchunks.results.labelling import label_chunks
from urbanchunks.results.legend import get_default_colour
from urbanchunks.results.run import Provenance

COVER_CLASSES = ["ground", "low", "building", "tree"]


def make_label_patches(shape=(40, 50), k=4, seed=0, side=3):
    """Return labels in patches, with 20% random noise, and -1 for missing cells."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(-1, k, [-(-size // side) for size in shape])
    labels = np.kron(coarse, np.ones((side, side), int))[: shape[0], : shape[1]]
    return np.where(rng.random(shape) < 0.2, rng.integers(0, k, shape), labels)


def write_labels_as_result(
    labels,
    names=COVER_CLASSES,
    path="result",
    chunks=(16, 13),
    heights_m=None,
    crs="EPSG:27700",
    **grid_options,
):
    """Write a result with tiny chunks. `names` may hold None. Chunks with no label are omitted."""
    grid_options = {"west": WEST, "north": NORTH, "cell_x": 2.0, "cell_y": 2.0} | grid_options
    wkt = crs and to_horizontal_wkt(crs)
    grid = Grid(
        **grid_options,
        rows=len(labels),
        columns=len(labels[0]),
        crs=wkt,
        unit_m=get_horizontal_unit_m(wkt),
    )
    legend = tuple(
        LegendEntry(f"{path} {j}", get_default_colour(j), name) for j, name in enumerate(names)
    )
    values = {"labels": np.asarray(labels).astype(get_label_dtype(len(names)))}
    if heights_m is not None:
        values["height"] = (
            np.where(labels < 0, -1, np.rint(heights_m * 10)).astype(int).astype("<u2")
        )
    with Executor(Resources()) as executor, OutputTransaction(path, RESULT, True) as transaction:
        transaction.begin("by hand")
        root = clear_partial_result(transaction)
        arrays = {
            name: ChunkedArray(
                f"{root}/{name}", v.shape, chunks, v.dtype.str, "C", get_fill_value(v.dtype)
            )
            for name, v in values.items()
        }
        label_map = LabelMap(arrays.pop("labels"), grid, legend, layers=arrays)

        def read_chunk(index):
            cells = label_map.labels.get_chunk_window(index).to_slices(grid.full_window)
            return {name: array[cells] for name, array in values.items()}

        indices = np.ndindex(label_map.labels.chunk_counts)
        nonempty_indices = [
            index for index in indices if (read_chunk(index)["labels"] < len(names)).any()
        ]
        with executor.start_scheduler(MemoryEstimate(MB), []):
            labelling_output = label_chunks("by-hand", label_map, nonempty_indices, read_chunk)
            write_result(
                transaction,
                executor,
                labelling_output,
                Provenance(method="cover", n_features=1, original_bytes=1, sources=["by hand"]),
            )
    return path


def compute_cell_centres(shape, cell=2.0):
    rows, columns = np.indices(shape)
    return WEST + (columns + 0.5) * cell, NORTH - (rows + 0.5) * cell


def make_cell_box(top, left, bottom, right, cell=2.0):
    return shapely.box(
        WEST + left * cell, NORTH - bottom * cell, WEST + right * cell, NORTH - top * cell
    )


def write_layer(path, shapes, fields, crs="EPSG:27700", **options):
    table = pa.table(fields | {"shape": pa.array(shapely.to_wkb(shapes), pa.binary())})
    pyogrio.write_arrow(
        table, path, geometry_name="shape", geometry_type="Unknown", crs=crs, **options
    )
    return path


def read_layer(path):
    """Return a file's fields as a DataFrame, its shapes and its CRS."""
    meta, table = pyogrio.read_arrow(path)
    shapes = shapely.from_wkb(table.column(table.num_columns - 1).to_numpy())
    return table.remove_column(table.num_columns - 1).to_pandas(), shapes, meta["crs"]
