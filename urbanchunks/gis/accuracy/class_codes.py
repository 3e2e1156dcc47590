"""Class names for the numeric codes of reference data."""

from collections.abc import Mapping

import numpy as np

from urbanchunks.engine.storage.label_map import Legend
from urbanchunks.io.class_names import normalise_class_name
from urbanchunks.messages import Option
from urbanchunks.notes import log_note

# The ASPRS codes. Each uses its first name that is in the legend, or else its first name.
_LAS_CLASS_NAMES = {
    2: ("ground",),
    3: ("low", "low vegetation", "grass", "vegetation"),
    4: ("low", "medium vegetation", "shrub", "vegetation", "tree"),
    5: ("tree", "high vegetation", "vegetation"),
    6: ("building", "roof"),
    9: ("water",),
    10: ("rail", "ground"),
    11: ("road", "road surface", "ground"),
    13: ("wire",),
    14: ("wire",),
    15: ("tower",),
    16: ("wire",),
    17: ("bridge", "bridge deck"),
    19: ("overhead structure",),
    20: ("ground",),
    21: ("snow",),
}
# Ground, trees and buildings, which a reasonable map mostly labels correctly.
_RELIABLE_LAS_CODES = {2, 5, 6}


def get_las_class_name(code: int, legend: Legend) -> str | None:
    """Return the standard name of a LAS `code`, spelled as in `legend` if it is there."""
    legend_names = {normalise_class_name(entry.name): entry.name for entry in legend if entry.name}
    standard_names = _LAS_CLASS_NAMES.get(code, ())
    matching_names = [
        legend_names[normalise_class_name(name)]
        for name in standard_names
        if normalise_class_name(name) in legend_names
    ]
    return next(iter([*matching_names, *standard_names]), None)


def infer_class_names(
    counts_by_code: Mapping[int, np.ndarray], legend: Legend
) -> dict[int, str | None]:
    """Interpret codes as the result's labels or as LAS codes, if their majority labels agree.

    `counts_by_code` has each code's samples by label. The result is empty if neither applies.
    """
    majority_names = {
        code: legend[int(n.argmax())].name for code, n in counts_by_code.items() if n.any()
    }
    names_by_label = dict(enumerate(entry.name for entry in legend))
    if len(majority_names) > 1 and all(
        name and name == names_by_label.get(code) for code, name in majority_names.items()
    ):
        log_note(
            t"The truth's codes are taken as the result's own numbers. "
            t"If not, use {Option('classes')}."
        )
        return names_by_label
    las_names = {code: get_las_class_name(code, legend) for code in counts_by_code}
    reliable_codes = _RELIABLE_LAS_CODES & majority_names.keys()
    if len(reliable_codes) > 1 and all(
        majority_names[code] == las_names[code] for code in reliable_codes
    ):
        log_note(
            t"The truth's codes are taken as LAS class codes. If not, use {Option('classes')}."
        )
        return las_names
    return {}
