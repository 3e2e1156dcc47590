"""Compatibility checks between a model's features and those of the samples to label."""

import csv
import io
import math
import shlex

from urbanchunks.engine.storage.features import Features, Recipe
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.cloud_layers import CLOUD_LAYERS
from urbanchunks.gis.features.registry import get_feature_family
from urbanchunks.messages import Option

_CELL_SIZE_REL_TOL = 0.01  # cell sizes within this fraction of each other give the same features


def requires_preprocessing(expected: Features, actual: Features, *, has_grid: bool) -> bool:
    """Return whether a store's `actual` features are raw columns for a model's `expected` ones.

    Otherwise they are labelled unchanged, provided that `check_features_match` accepts them.
    Raises `UserError` if their units differ.
    """
    expected.preprocessing.check_units(actual.preprocessing.units, "the store")
    if has_grid or expected.recipe.resolution_m or actual.preprocessing.changes_values:
        return False
    if expected.recipe.smoothing_weight != actual.recipe.smoothing_weight:
        return True
    if actual.preprocessing.has_incomplete_rows and (
        expected.preprocessing.missing_policy != actual.preprocessing.missing_policy
    ):
        return True
    are_tables = actual.recipe.input_kind == expected.recipe.input_kind == "table"
    return expected.preprocessing.changes_values or (are_tables and actual.names != expected.names)


def check_features_match(model_features: Features, have: Features, name: str) -> None:
    """Reject samples whose features are not a model's, and give the command that would match."""
    recipe = model_features.recipe
    check_recipes_compatible(recipe, have.recipe, name)
    model_features.preprocessing.check_units(have.preprocessing.units, name)
    by_position = "matrix" in (recipe.input_kind, have.recipe.input_kind)
    same = (
        len(have.names) == len(model_features.names)
        if by_position
        else have.names == model_features.names
    )
    same = same and model_features.preprocessing.has_same_transforms(have.preprocessing)
    same = same and recipe.smoothing_weight == have.recipe.smoothing_weight
    if same and not _has_resolution_mismatch(recipe, have.recipe):
        return
    is_untransformed = not model_features.preprocessing.changes_values
    raise UserError(
        f"The model's features ({_format_features(model_features)}) are not those of {name} "
        f"({_format_features(have)}). Give predict the original input, which it prepares as "
        "the model's was." + f" Or, to make a store from a {recipe.input_kind}, run: "
        f"`{_format_ingest_command(model_features)}`" * is_untransformed
    )


def check_recipes_compatible(model_recipe: Recipe, source_recipe: Recipe, source_name: str) -> None:
    """Raise UserError if the source cannot produce the features of `model_recipe`."""
    if (
        model_recipe.family_name != source_recipe.family_name
        or not get_feature_family(model_recipe.features).is_resolution_dependent
    ):
        return
    if model_recipe.revision != source_recipe.revision:
        raise UserError(
            f"The model was fitted to {model_recipe.family_name} features from another "
            "release, which differ "
            f"from those of {source_name}. Ingest its input again, and fit a new model."
        )
    fitted_m = max(model_recipe.resolution_m or math.inf, model_recipe.native_m or 0)
    source_cell_m = max(source_recipe.native_m or 0, source_recipe.resolution_m or 0)
    if source_cell_m > fitted_m * (1 + _CELL_SIZE_REL_TOL):
        raise UserError(
            t"The model was fitted to cells of {fitted_m:g} m, but {source_name} supports only "
            t"{source_cell_m:g} m. Finer cells would add no detail, and trees would pass for "
            t"roofs. Cluster it by itself, or fit the model again with "
            t"{Option('resolution', source_cell_m)}."
        )


def _has_resolution_mismatch(model_recipe: Recipe, source_recipe: Recipe) -> bool:
    if not (model_recipe.resolution_m and source_recipe.resolution_m):
        return False
    close = math.isclose(
        model_recipe.resolution_m, source_recipe.resolution_m, rel_tol=_CELL_SIZE_REL_TOL
    )
    return get_feature_family(model_recipe.features).is_resolution_dependent and not close


def _format_ingest_command(model_features: Features) -> str:
    recipe, family = model_features.recipe, get_feature_family(model_features.recipe.features)
    arguments = ["urbanchunks", "ingest", "INPUT", "--features", recipe.features]
    if recipe.resolution_m:
        arguments += ["--resolution", f"{recipe.resolution_m:g}"]
    if recipe.input_kind == "table" or family.selectable_features or not family.is_elevation_based:
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(
            n for n in model_features.names if n not in recipe.layer_feature_names
        )
        arguments += ["--columns", line.getvalue()]
    if recipe.smoothing_weight:
        arguments += ["--smooth", str(recipe.smoothing_weight)]
    for name in recipe.layers:
        arguments += ["--layer", name if name in CLOUD_LAYERS else f"{name}=FILE"]
    return shlex.join(arguments)


def _format_features(features: Features) -> str:
    names, cell_m = features.names, features.recipe.resolution_m
    text = format_names(names)
    text += ", transformed" * features.preprocessing.changes_values
    if weight := features.recipe.smoothing_weight:
        text += f", smoothed by {weight:g}"
    return f"{text} at {cell_m:g} m" if cell_m else text
