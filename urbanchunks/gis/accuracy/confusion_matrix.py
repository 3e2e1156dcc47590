"""Matching of labels to reference classes, and accuracy metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from urbanchunks.engine.storage.label_map import Legend
from urbanchunks.errors import UserError
from urbanchunks.formatting import format_names
from urbanchunks.gis.accuracy.reference_data import ContingencyTable
from urbanchunks.io.class_names import get_class_names, normalise_class_name
from urbanchunks.messages import Option
from urbanchunks.notes import log_note


@dataclass(frozen=True)
class ConfusionMatrix:
    """A confusion matrix and the accuracy metrics derived from it."""

    class_names: list[str]
    counts: np.ndarray  # (reference class, predicted class)
    matched_classes: list[str | None]  # the class that each label counts as
    sample_unit: str
    unlabelled_count: int
    class_index_by_code: dict[int, int]  # of the reference data's codes

    @property
    def is_match(self) -> np.ndarray:
        """Whether each label counts as each class, as a (label, class) matrix."""
        return np.asarray(np.array(self.matched_classes, object)[:, None] == self.class_names)

    def to_json(
        self,
        weighted_counts: np.ndarray | None = None,
        class_metrics: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, Any]:
        """Return the metrics, from `weighted_counts` if given, with any further `class_metrics`."""
        weights = self.counts if weighted_counts is None else weighted_counts
        metrics = _compute_class_metrics(weights) | {
            "in_truth": self.counts.sum(1),
            "in_result": self.counts.sum(0),
            **(class_metrics or {}),
        }
        accuracy = float(np.trace(weights) / weights.sum())
        chance = float((weights.sum(0) / weights.sum()) @ (weights.sum(1) / weights.sum()))
        return {
            "accuracy": accuracy,
            "kappa": (accuracy - chance) / (1 - chance) if chance < 1 else None,
            "n_samples": int(self.counts.sum()),
            "unit": self.sample_unit,
            "unlabelled": self.unlabelled_count,
            "classes": {
                name: {metric: values[index].item() for metric, values in metrics.items()}
                for index, name in enumerate(self.class_names)
            },
            "matrix": self.counts.tolist(),
            "matched": self.matched_classes,
        }


def _compute_class_metrics(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Return each class's ratios. As in scikit-learn, 0 / 0 is 0."""
    true_positives, reference, predicted = np.diag(matrix), matrix.sum(1), matrix.sum(0)
    denominators = {
        "precision": predicted,
        "recall": reference,
        "iou": reference + predicted - true_positives,
        "f1": (reference + predicted) / 2,
    }
    return {name: true_positives / np.where(d > 0, d, 1) for name, d in denominators.items()}


def build_confusion_matrix(
    contingency_table: ContingencyTable, legend: Legend, *, keep_names: bool = False
) -> ConfusionMatrix:
    """Match labels to reference classes by name, or else by majority class.

    With `keep_names`, a label that has a name never counts as another class.
    """
    label_names = get_class_names(legend)
    spellings = {normalise_class_name(name): name for name in label_names} | {
        name: name for name in label_names
    }
    reference_names = [
        spellings.get(name) or spellings.setdefault(normalise_class_name(name), name)
        for name in contingency_table.class_names
    ]
    match_by_name = [bool(entry.name) or contingency_table.has_same_legend for entry in legend]
    explicit_names = [
        name for name, is_named in zip(label_names, match_by_name, strict=True) if is_named
    ]
    if (
        explicit_names
        and not contingency_table.has_same_legend
        and not set(explicit_names) & set(reference_names)
    ):
        example = Option("classes", {explicit_names[-1]: contingency_table.class_names[0]})
        message = (
            t"No class of the truth ({format_names(contingency_table.class_names)}) has the name "
            t"of one of the result's ({format_names(explicit_names)}). Say which is which, "
            t"as in {example}."
        )
        # Numeric codes can be matched by majority. Different names denote different classes.
        if (
            keep_names
            or len(reference_names) < 2
            or not all(name.isdecimal() for name in contingency_table.class_names)
        ):
            raise UserError(message)
        log_note(message)
        match_by_name = [False] * len(label_names)
        explicit_names = []
    majority_classes = replace(contingency_table, class_names=reference_names).majority_classes
    matched = [
        n if is_named else c
        for n, is_named, c in zip(label_names, match_by_name, majority_classes, strict=True)
    ]
    inferred_matches = [
        f"{n} as {m}"
        for n, is_named, m in zip(label_names, match_by_name, matched, strict=True)
        if m and not is_named
    ]
    if inferred_matches:
        log_note(
            f"Each of these counts as its commonest class in the truth, which flatters the "
            f"figures: {format_names(inferred_matches)}."
        )
    if all(match_by_name) and (
        absent := [name for name in dict.fromkeys(reference_names) if name not in explicit_names]
    ):
        log_note(
            t"The result has no class {format_names(absent)}, so those "
            t"{contingency_table.sample_unit} count as wrong. To count them as one of its "
            t"classes, use {Option('classes')}."
        )
    used = (
        name
        for name, row in zip(matched, contingency_table.counts, strict=True)
        if name and (row.any() or contingency_table.sample_unit == "points")  # each has an area
    )
    present = {*used, *reference_names}
    names = [name for name in dict.fromkeys([*explicit_names, *reference_names]) if name in present]
    class_indices = {name: index for index, name in enumerate(names)}
    matrix = np.zeros((len(names),) * 2, np.int64)
    rows = [class_indices[name] for name in reference_names]
    for name, counts in zip(matched, contingency_table.counts, strict=True):
        if name in class_indices:
            np.add.at(matrix[:, class_indices[name]], rows, counts)
    row_by_name = dict(zip(contingency_table.class_names, rows, strict=True))
    return ConfusionMatrix(
        names,
        matrix,
        matched,
        contingency_table.sample_unit,
        contingency_table.unlabelled_count,
        {c: row_by_name[n] for c, n in contingency_table.name_by_code.items() if n in row_by_name},
    )
