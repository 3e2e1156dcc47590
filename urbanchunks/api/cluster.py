"""`cluster`: fit clusters to samples and write a result directory."""

import os
from dataclasses import replace
from typing import Any
from uuid import uuid4

from urbanchunks import __version__, defaults
from urbanchunks.api.arguments.cluster import ClusterArguments
from urbanchunks.api.checkpoint import CheckpointWriter
from urbanchunks.api.command import command
from urbanchunks.api.output_paths import check_output_not_nested
from urbanchunks.api.result_writer import label_and_write_result
from urbanchunks.engine.clustering.fit import fit_model
from urbanchunks.engine.clustering.kernel_variants import iter_fit_kernels
from urbanchunks.engine.clustering.memory_estimates import estimate_clustering_memory
from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.methods.registry import METHODS, get_method
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.preparation import open_fit_samples
from urbanchunks.engine.clustering.selection import KRange
from urbanchunks.engine.data.array_types import is_data
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.engine.storage.source import (
    SampleSource,
    create_store_source,
    is_sample_source,
    open_source,
)
from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import UserError
from urbanchunks.gis.export.zonal_statistics import add_zonal_memory, read_zones
from urbanchunks.gis.features.compatibility import check_features_match
from urbanchunks.messages import Option
from urbanchunks.notes import log_note
from urbanchunks.options.converters import to_list
from urbanchunks.results.models.clusters import ClusterModel
from urbanchunks.results.models.registry import load_initial_centres
from urbanchunks.results.result import Result
from urbanchunks.results.run import Provenance


@command(ClusterArguments)
def cluster(arguments: ClusterArguments, resources: Resources) -> Result:
    """Fit clusters, label every sample, and write a result directory.

    Returns
    -------
    Result

    Examples
    --------
    >>> import numpy as np, urbanchunks
    >>> x = np.array([[0.0, 0], [0, 2], [10, 0], [10, 2]])
    >>> result = urbanchunks.cluster(x, "clusters", k=2)
    >>> result.model.centres.tolist()
    [[0.0, 1.0], [10.0, 1.0]]
    >>> result.model.predict([[9, 9]]).tolist()
    [1]
    """
    centres, model_features = load_initial_centres(arguments.init)
    k_range = KRange.parse(arguments.k)
    if k_range and centres is not None:
        raise UserError(
            t"{Option('k', arguments.k)} cannot be used with {Option('init')}, whose centres "
            t"already fix k."
        )
    cluster_count: Any = k_range.max_k if k_range else arguments.k
    if cluster_count is None:
        cluster_count = defaults.K if centres is None else len(centres)
    options = FitOptions.from_options(arguments, k=cluster_count, init=centres)
    method = _resolve_method(arguments.method, options, arguments.memberships)
    with (
        Executor(resources) as executor,
        OutputTransaction(arguments.output, RESULT, arguments.force) as transaction,
    ):
        source = _open_or_ingest(to_list(arguments.store), executor, transaction)
        if model_features:
            check_features_match(model_features, source.features, source.display_name)
        zones = read_zones(arguments.zones, source.grid, layer_name=arguments.sheet)
        plan = (
            __version__,
            source.fingerprint,
            arguments.method,
            arguments.k,
            replace(options, init=None),
            centres is None or centres.tolist(),
        )
        if not transaction.has_begun:
            transaction.begin(repr(plan))
        memory_estimate = estimate_clustering_memory(
            source,
            method,
            options.k,
            with_memberships=arguments.memberships,
            is_selecting_k=bool(k_range),
        )
        kernels = iter_fit_kernels(len(source.features.names), source.dtype)
        with executor.start_scheduler(
            add_zonal_memory(memory_estimate, zones),
            [source.location, transaction.plan_file],
            kernels,
        ):
            model, provenance = _fit_cluster_model(
                source, method, options, k_range, executor, transaction
            )
            label_and_write_result(
                transaction,
                executor,
                source,
                model,
                replace(provenance, report_title=arguments.title),
                memberships=arguments.memberships,
                zones=zones,
            )
    return Result.open(transaction.location)


def _open_or_ingest(
    inputs: list[object], executor: Executor, transaction: OutputTransaction
) -> SampleSource:
    """Open a store or a matrix in place, or ingest any other input with the default options."""
    if source := _open_in_place(inputs):
        check_output_not_nested(transaction, source)
        return source
    from urbanchunks.api.ingest_options import IngestOptions
    from urbanchunks.api.temporary_store import ingest_temporary_store

    if not any(map(is_data, inputs)):
        # The ingest's own plan would resume a checkpoint of a fit with other options.
        transaction.begin(uuid4().hex)
    try:
        return ingest_temporary_store(transaction, inputs, IngestOptions(), executor)
    except UserError as error:
        if error.message.keyword_text == error.message.flag_text:  # it names no option
            raise
        raise type(error)(
            t"{error.message} For the options of `ingest`, run it first and cluster its store."
        ) from error


def _open_in_place(inputs: list[object]) -> SampleSource | None:
    """Return the samples of a single store or matrix, or None for any other input."""
    if len(inputs) != 1 or not isinstance(user_location := inputs[0], str | os.PathLike):
        return None
    location = filesystem.resolve_location(user_location)
    if user_location != defaults.STORE and not is_sample_source(location):
        return None
    if store := Store.open_if_store(location):  # raises if the default store is absent
        return create_store_source(store)
    return None if _is_zarr_cube(location) else open_source(user_location)


def _is_zarr_cube(location: str) -> bool:
    if filesystem.get_suffix(location) == ".npy":
        return False
    from urbanchunks.gis.readers.cubes import is_cube
    from urbanchunks.io.discovery import discover_input_files

    return any(map(is_cube, discover_input_files([location])))


def _resolve_method(name: str, options: FitOptions, memberships: bool) -> ClusteringMethod:
    """Return the method `name`. Raise UserError if it does not support the options."""
    method = get_method(name)
    for option_name, is_requested, supporting_methods in (
        ("memberships", memberships, [m.name for m in METHODS.values() if m.has_memberships]),
        ("m", options.m != "auto", [m.name for m in METHODS.values() if m.has_fuzziness]),
    ):
        if is_requested and name not in supporting_methods:
            first, *others = (Option("method", method_name) for method_name in supporting_methods)
            alternatives = sum((t" or {other}" for other in others), t"{first}")
            raise UserError(t"{Option(option_name)} needs {alternatives}.")
    return method


def _fit_cluster_model(
    source: SampleSource,
    method: ClusteringMethod,
    options: FitOptions,
    k_range: KRange | None,
    executor: Executor,
    transaction: OutputTransaction,
) -> tuple[ClusterModel, Provenance]:
    executor.start_stage("Fit centres")
    checkpoint = f"{transaction.scratch}/checkpoint" if options.algorithm == "exact" else None
    checkpoint_writer = CheckpointWriter(executor, method, checkpoint)
    summary = fit_model(
        method,
        open_fit_samples(source),
        options,
        k_range=k_range,
        scratch_location=transaction.scratch,
        callback=checkpoint_writer.add_record,
        resume_record=checkpoint_writer.load_last_record(),
    )
    for diagnostic in summary.diagnostics:
        log_note(diagnostic.message, diagnostic.log_level)
    fitted = summary.fit_result
    model = ClusterModel(method=method.name, features=source.features, parameters=fitted.parameters)
    return model, Provenance(
        method=method.name,
        algorithm=options.algorithm,
        seed=options.seed,
        converged=fitted.is_converged,
        collapsed=fitted.is_collapsed,
        iterations=fitted.iteration_count,
        passes=summary.pass_count,
        history=checkpoint_writer.history,
        k_scores={str(k): score for k, score in summary.k_scores.items()}
        if summary.k_scores
        else None,
    )
