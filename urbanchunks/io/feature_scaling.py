"""Feature weights in the distance: the scale of added layers, and `importance`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from urbanchunks.engine.storage.features import Features
from urbanchunks.errors import UserError
from urbanchunks.messages import Option

# An added layer gets the mean variance of the family's features, but at least this fraction of
# their total. Otherwise it would be negligible beside a thousand neighbourhood features.
_MIN_LAYER_VARIANCE_FRACTION = 0.25


def compute_layer_scale(
    family_deviations: Sequence[float], band_deviations: Sequence[float], *, is_categorical: bool
) -> list[float]:
    """Return the scale of an added layer's bands, from their standard `band_deviations`.

    `family_deviations` are those of the family's own features, once scaled. Bands are standardised,
    but class indicators share one factor, so that any two classes are equally far apart.
    """
    fraction = max(1 / len(family_deviations), _MIN_LAYER_VARIANCE_FRACTION)
    variance = float(np.square(family_deviations).sum() * fraction) or 1.0
    deviations = np.array(band_deviations)
    totals = (
        np.full(len(deviations), (deviations**2).sum())
        if is_categorical
        else deviations**2 * len(deviations)
    )
    return list(np.sqrt(variance / np.where(totals > 0, totals, variance)).tolist())


def apply_importance(features: Features, importance: Mapping[str, float]) -> Features:
    """Return `features` with their scale multiplied by the factors in `importance`.

    Each key is a layer name, a feature name, a glob of feature names, or the family name.
    """
    recipe, scale = features.recipe, dict(zip(features.names, features.scale, strict=True))
    added = recipe.layer_feature_names
    groups = {recipe.family_name: [name for name in features.names if name not in added]}
    groups |= {name: [name] for name in features.names} | recipe.layers
    for pattern, factor in importance.items():
        names = groups.get(pattern) or [name for name in scale if fnmatchcase(name, pattern)]
        if not names:
            valid_names = ", ".join([*recipe.layers, *features.names][:12])
            raise UserError(
                t"{Option('importance')} names {pattern!r}, which is none of: {valid_names}."
            )
        for name in names:
            scale[name] *= factor
    return replace(features, scale=list(scale.values()))
