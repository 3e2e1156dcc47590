"""`predict`: label a store, or raw input, with a saved model."""

from dataclasses import replace
from typing import cast

from urbanchunks.api.arguments.predict import PredictArguments
from urbanchunks.api.command import command
from urbanchunks.api.ingest_options import IngestOptions
from urbanchunks.api.output_paths import check_output_not_nested
from urbanchunks.api.result_writer import label_and_write_result
from urbanchunks.engine.data.array_types import is_data
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.engine.storage import filesystem
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.output_kinds import RESULT
from urbanchunks.engine.storage.output_transaction import OutputTransaction
from urbanchunks.engine.storage.source import SampleSource, is_sample_source, open_source
from urbanchunks.engine.storage.store import Store
from urbanchunks.errors import UserError
from urbanchunks.gis.cloud_layers import CLOUD_LAYERS
from urbanchunks.gis.export.zonal_statistics import add_zonal_memory, read_zones
from urbanchunks.gis.features.compatibility import requires_preprocessing
from urbanchunks.gis.features.registry import get_feature_family
from urbanchunks.messages import Option
from urbanchunks.options.converters import to_list
from urbanchunks.results.models.base import Model
from urbanchunks.results.models.registry import load_model
from urbanchunks.results.result import Result
from urbanchunks.results.run import Provenance


@command(PredictArguments)
def predict(arguments: PredictArguments, resources: Resources) -> Result:
    """Label other data with a saved model, keeping its scale, numbers, names and colours.

    For a map, `sheet` is the layer of `zones`.

    Returns
    -------
    Result

    Examples
    --------
    >>> import pandas as pd, urbanchunks
    >>> old = pd.DataFrame({"noise": [50.0, 52, 70, 72], "dust": [1.0, 2, 8, 9]})
    >>> fitted = urbanchunks.cluster(old, "fitted", k=2)
    >>> new = pd.DataFrame({"dust": [9.0, 1], "noise": [69.0, 51]})
    >>> urbanchunks.predict(fitted, new, "new").labels.values.tolist()
    [1.0, 0.0]
    """
    read_options = IngestOptions.from_options(arguments)
    if arguments.zones:  # zones require a map, whose inputs have no sheets
        read_options = replace(read_options, sheet=None)
    model, inputs = load_model(arguments.result), to_list(arguments.store)
    with (
        Executor(resources) as executor,
        OutputTransaction(arguments.output, RESULT, arguments.force) as transaction,
    ):
        source = (
            _open_prepared_source(inputs, model.features)
            if read_options == IngestOptions()
            else None
        )
        if source:
            check_output_not_nested(transaction, source)
            transaction.begin("predict")
        else:
            from urbanchunks.api.temporary_store import ingest_temporary_store

            source = ingest_temporary_store(
                transaction, inputs, _apply_model_recipe(read_options, model), executor
            )
        model.validate_source(source, writes_memberships=arguments.memberships)
        zones = read_zones(arguments.zones, source.grid, layer_name=arguments.sheet)
        provenance = Provenance(
            method=model.method,
            made_from=filesystem.resolve_location(arguments.result),
            report_title=arguments.title,
        )
        memory_estimate = model.estimate_memory(source, writes_memberships=arguments.memberships)
        with executor.start_scheduler(
            add_zonal_memory(memory_estimate, zones), [source.location, transaction.plan_file]
        ):
            label_and_write_result(
                transaction,
                executor,
                source,
                model,
                provenance,
                memberships=arguments.memberships,
                zones=zones,
            )
    return Result.open(transaction.location)


def _open_prepared_source(inputs: list[object], model_features: Features) -> SampleSource | None:
    """Return the input's samples, unless they must first be prepared for the model."""
    if len(inputs) != 1 or is_data(inputs[0]):
        return None
    user_location = cast(filesystem.Location, inputs[0])
    location = filesystem.resolve_location(user_location)
    if not is_sample_source(location):
        return None
    if (
        model_features.recipe.resolution_m
        and filesystem.get_suffix(location) != ".npy"
        and not Store.open_if_store(location)
    ):
        return None  # a raster or a cube, in zarr
    source = open_source(user_location)
    if (
        source.store is None
        and not model_features.recipe.resolution_m
        and not model_features.preprocessing.is_identity
    ):
        return None
    is_raw = requires_preprocessing(
        model_features, source.features, has_grid=source.grid is not None
    )
    return None if is_raw else source


def _apply_model_recipe(options: IngestOptions, model: Model) -> IngestOptions:
    """Return the ingest options that reproduce the model's features."""
    model_features, recipe = model.features, model.features.recipe
    if not recipe.resolution_m:
        return replace(
            options, features="rows", smooth=recipe.smoothing_weight, model_features=model_features
        )
    for name in options.layer.keys() - recipe.layers.keys():
        raise UserError(f"The model has no layer {name!r}.")
    for name in recipe.layers.keys() - options.layer.keys() - set(CLOUD_LAYERS):
        raise UserError(
            t"The model has a layer {name!r}. Give it with {Option('layer', {name: 'FILE'})}."
        )
    family = get_feature_family(recipe.features)
    feature_names = [
        n
        for n in model_features.names
        if n in family.selectable_features
        or (recipe.family_name == "bands" and n not in recipe.layer_feature_names)
    ]
    return replace(
        options,
        features=recipe.features,
        columns=tuple(dict.fromkeys([*feature_names * model.reads_features, *options.columns])),
        layer={name: options.layer.get(name) for name in recipe.layers},
        resolution=recipe.resolution_m if family.is_resolution_dependent else None,
        step=options.step or recipe.step_m,
        model_features=model_features,
    )
