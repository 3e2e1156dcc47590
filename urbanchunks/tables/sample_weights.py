"""A table's column of sample weights, as an array beside the store's features."""

from dataclasses import replace
from functools import partial

import numpy as np

from urbanchunks.engine.runtime.stages import StageRunner
from urbanchunks.engine.storage.chunked_array import ChunkedArray, ChunkInfo
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.errors import UserError
from urbanchunks.io.stacked_matrix import StackedMatrix
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.tables.preprocessing import apply_preprocessing


def write_weights(
    column: StackedMatrix,
    preprocessing: Preprocessing,
    features: ChunkedArray,
    stage_runner: StageRunner,
    staging_directory: str,
) -> ChunkedArray:
    """Write the weights in chunks that match those of `features`. A missing weight is 0."""
    shape, chunks, name = features.shape[:1], features.chunks[:1], preprocessing.weight_column or ""
    array = ChunkedArray(f"{staging_directory}/weights", shape, chunks, "<f8", fill_value=0)
    nodata_values = Preprocessing(
        (name,),
        nodata_values=preprocessing.nodata_values,
        uses_default_nodata=preprocessing.uses_default_nodata,
    )
    work = partial(_write_weight_chunks, array, nodata_values)
    runs = stage_runner.run_stage("write-weights", work, list(column.iter_batches(chunks[0])))
    weights = replace(array, fill_value=np.nan).with_chunk_infos(
        ChunkInfo(*each) for run in runs for each in run
    )
    if not weights.valid_count:
        raise UserError(t"{Option('sample_weight')} needs a weight above 0, and {name!r} has none.")
    if weightless := shape[0] - weights.valid_count:
        log_note(f"{weightless:,} rows have no weight in {name!r}, so are labelled but not fitted.")
    return weights


def _write_weight_chunks(
    array: ChunkedArray, preprocessing: Preprocessing, task: tuple[StackedMatrix, range]
) -> list[ChunkInfo]:
    (column, run), chunk_infos = task, []
    for start in run:
        weights = apply_preprocessing(preprocessing, column.read_rows(start, start + run.step))[
            :, 0
        ]
        if len(bad := np.flatnonzero((weights < 0) | np.isinf(weights))):
            raise UserError(
                t"{Option('sample_weight')} needs finite weights of 0 or more, but "
                t"{preprocessing.columns[0]!r} has {weights[bad[0]]:g} in row "
                t"{start + bad[0] + 1:,}. If "
                t"that marks a gap, use {Option('nodata')}."
            )
        weights = np.nan_to_num(weights)
        chunk_infos.append(
            array.write_chunk((start // run.step,), weights, int(np.count_nonzero(weights)))
        )
    return chunk_infos
