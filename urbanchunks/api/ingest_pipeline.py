"""The ingest pipeline: discover the inputs, select the ingest job, and write the store."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np

from urbanchunks import __version__
from urbanchunks.api.ingest_options import SURFACE_OPTION_NAMES, TABLE_OPTION_NAMES, IngestOptions
from urbanchunks.api.output_paths import check_inputs_not_replaced
from urbanchunks.engine.data.array_types import is_data, is_grid
from urbanchunks.engine.limits import (
    CHUNK_BYTES,
    SKETCH_CHUNK_BYTES,
    SKETCH_FEATURES,
    get_pilot_row_count,
)
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.engine.runtime.precompilation import KernelVariant
from urbanchunks.engine.runtime.stages import StageRunner, estimate_driver_bytes
from urbanchunks.engine.storage.features import Features, Recipe
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import UserError
from urbanchunks.gis.ingest.options import SurfaceOptions
from urbanchunks.io.discovery import discover_input_files
from urbanchunks.io.feature_scaling import apply_importance
from urbanchunks.io.formats import SURFACE_KINDS
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.options.converters import to_list
from urbanchunks.tables.readers.in_memory import InMemoryInput

if TYPE_CHECKING:
    from urbanchunks.engine.clustering.sketch.projection import Projector

# A store without its sketch, and any projector that has been applied to its chunks.
type _IngestedStore = tuple[Store, Projector | None]
_MAX_CHECKED_LOCATIONS = 200  # locations that each remote worker checks it can access


def write_store(
    inputs: object,
    options: IngestOptions,
    executor: Executor,
    transaction: OutputTransaction,
    directory: str,
) -> None:
    """Begin or resume `transaction`, and write `inputs` as a store in its `directory`."""
    input_files = _resolve_inputs(inputs, options, transaction)
    if transaction.force:  # for the files that globs match
        check_inputs_not_replaced(transaction.location, [file.location for file in input_files])
    stages = StageRunner(executor, transaction.scratch)
    job = _ingest_surfaces if any(map(_is_surface, input_files)) else _ingest_tables
    with job(input_files, options, stages, transaction, directory) as (store, projector):
        if not store.arrays["features"].valid_count:
            where = t" within {Option('area')}" if options.area else ""
            raise UserError(
                t"There are no valid samples in {input_files[0]}{where}: each has a missing value."
            )
        store = replace(store, features=apply_importance(store.features, options.importance))
        is_fitted_as_stored = not store.features.preprocessing.is_adjusted_on_read
        if is_fitted_as_stored and _needs_sketch(len(store.features.names), options):
            from urbanchunks.engine.clustering.store_sketch import write_store_sketch

            executor.start_stage("Write the sketch")
            store = replace(store, sketch=write_store_sketch(store, projector))
    store.write()


def _needs_sketch(n_features: int, options: IngestOptions) -> bool:
    """Return whether the store is wide, and is not made only to apply a fitted model."""
    return n_features >= SKETCH_FEATURES and options.model_features is None


def _add_sketch_memory(
    memory_estimate: MemoryEstimate, n_features: int, options: IngestOptions
) -> MemoryEstimate:
    if not _needs_sketch(n_features, options):
        return memory_estimate
    # The row sample is twice the pilot's size, and is held twice while it is joined or measured.
    dtype = np.dtype(float)
    resident_bytes = 5 * get_pilot_row_count(n_features, dtype) * n_features * dtype.itemsize
    task_bytes = 2 * CHUNK_BYTES + 3 * SKETCH_CHUNK_BYTES
    return memory_estimate.combine_sequential(MemoryEstimate(task_bytes, resident_bytes + 20 * MB))


def _resolve_inputs(
    inputs: object, options: IngestOptions, transaction: OutputTransaction
) -> list[InputFile]:
    input_list = to_list(inputs)
    if not input_list:
        raise UserError("There is no input.")
    if len(input_list) == 1 and is_grid(data := input_list[0]):
        from urbanchunks.gis.readers.cubes import save_cube

        transaction.begin(uuid4().hex)  # in-memory data has no fingerprint, so never resume
        input_list = [f"{transaction.scratch}/cube.zarr"]
        save_cube(data, input_list[0])
    elif all(map(is_data, input_list)):
        return list(map(InMemoryInput.from_data, input_list))
    elif any(map(is_data, input_list)) and options.is_join:
        return [
            file
            for each in input_list
            for file in (
                [InMemoryInput.from_data(each)] if is_data(each) else discover_input_files([each])
            )
        ]
    input_files = discover_input_files(input_list)
    # Text files are read as point clouds, unless table options are given.
    is_table = options.delimiter or options.header or options.keep or options.exclude
    if is_table or (options.model_features and not options.model_features.recipe.resolution_m):
        return [replace(file, kind="csv") if file.kind == "xyz" else file for file in input_files]
    return input_files


def _is_surface(file: InputFile) -> bool:
    if file.kind not in ("zarr", "result"):  # these require the raster libraries to classify
        return file.kind in SURFACE_KINDS
    from urbanchunks.gis.readers.registry import is_surface

    return is_surface(file)


def _begin_or_resume(
    transaction: OutputTransaction, inputs: list[InputFile], *plan: object
) -> list[str]:
    """Resume only if the inputs and plan match. Return the paths that workers must access."""
    if not transaction.has_begun and transaction.begin(repr((__version__, inputs, plan))):
        log_note("Resumed an unfinished ingest.")
    locations = sorted({file.location for file in inputs if not isinstance(file, InMemoryInput)})
    return [*locations[:: len(locations) // _MAX_CHECKED_LOCATIONS + 1], transaction.plan_file]


def _check_duplicate_sources(input_files: list[InputFile], transaction: OutputTransaction) -> None:
    """Warn if the inputs include both a store and its source files, as a shell's `*` may.

    If it is the output too, each rerun would add the rows again, so that is refused.
    """
    input_list = {str(file) for file in input_files}
    for file in input_files:
        store = Store.open_if_store(file.location) if file.kind == "zarr" else None
        if store and (twice := input_list.intersection(store.sources) - {str(file)}):
            message = (
                f"{file} was made from {min(twice)}, so those rows count twice. Leave one of "
                "them out, or name only their directory."
            )
            if file.location == transaction.location:
                raise UserError(message)
            log_note(message, logging.WARNING)


@contextmanager
def _ingest_tables(
    input_files: list[InputFile],
    options: IngestOptions,
    stage_runner: StageRunner,
    transaction: OutputTransaction,
    directory: str,
) -> Iterator[_IngestedStore]:
    from urbanchunks.tables.ingest import TableIngest

    options.check_unset("arrays and tables", *SURFACE_OPTION_NAMES)
    _check_duplicate_sources(input_files, transaction)
    executor = stage_runner.executor
    job = TableIngest(input_files, options, executor.memory_budget_bytes)
    memory_estimate = _add_sketch_memory(job.memory_estimate, job.max_feature_count, options)
    if options.smooth:
        from urbanchunks.tables.smoothing import SMOOTHING_MEMORY, smooth_store

        memory_estimate = memory_estimate.combine_sequential(SMOOTHING_MEMORY)
    with executor.start_scheduler(
        memory_estimate, _begin_or_resume(transaction, input_files, options)
    ):
        rows = job.run(stage_runner, directory)
        features = Features(
            rows.feature_names,
            rows.scale_factors,
            Recipe(input_kind=rows.input_kind, preprocessing=rows.preprocessing),
        )
        sources = list(map(str, job.data_files))
        store = Store(directory, features, None, rows.arrays, sources, [], rows.keys)
        if options.smooth:
            store = smooth_store(store, float(options.smooth), stage_runner)
        yield replace(store, notes=executor.notes), None


def _iter_surface_kernels(options: SurfaceOptions, n_features: int) -> Iterator[KernelVariant]:
    """Yield the kernels of this ingest, then those of the fit that usually follows it."""
    dtype = np.dtype(np.float32)
    if options.family.kernels:
        yield from ((kernel, dtype) for kernel in options.family.kernels)
        from urbanchunks.engine.clustering.kernel_variants import iter_fit_kernels

        yield from iter_fit_kernels(n_features, dtype)


@contextmanager
def _ingest_surfaces(
    input_files: list[InputFile],
    options: IngestOptions,
    stage_runner: StageRunner,
    transaction: OutputTransaction,
    directory: str,
) -> Iterator[_IngestedStore]:
    from urbanchunks.gis.features.base import FeatureConfig
    from urbanchunks.gis.ingest.job import SurfaceJob

    executor = stage_runner.executor
    options.check_unset("rasters and clouds", *TABLE_OPTION_NAMES)
    job = SurfaceJob.from_options(input_files, options)
    memory_estimate = MemoryEstimate(
        job.estimate_task_bytes(), estimate_driver_bytes(len(job.all_files))
    )
    names = job.options.family.from_config(
        FeatureConfig((1.0, 1.0), job.options.family_argument)
    ).feature_names
    memory_estimate = _add_sketch_memory(memory_estimate, len(names), options)
    sources = [
        "an xarray" if f.location.startswith(transaction.scratch) else str(f) for f in job.all_files
    ]
    paths = _begin_or_resume(transaction, job.all_files, job.options, job.get_fingerprints())
    with executor.start_scheduler(
        memory_estimate, paths, _iter_surface_kernels(job.options, len(names))
    ):
        projects_chunks = _needs_sketch(len(names), options) and not options.importance
        features, arrays, writer = job.run(stage_runner, directory, projects_chunks=projects_chunks)
        grid = writer.sampling_grid.store_grid
        yield Store(directory, features, grid, arrays, sources, executor.notes), writer.projector
