"""Logs what a table ingest inferred, clipped or skipped."""

import logging
from collections.abc import Sequence

import numpy as np

from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.formatting import format_names
from urbanchunks.io.input_file import InputFile
from urbanchunks.messages import MessageLike, Option
from urbanchunks.notes import log_note
from urbanchunks.tables import profiling
from urbanchunks.tables.column_selection import ColumnSelection
from urbanchunks.tables.profiling import ColumnQuantiles, TableProfile
from urbanchunks.tables.table import Table

_MAX_FILE_NOTES = 10
_MAX_LISTED_NAMES = 5
# What happens to missing values, and what the rows without a label have.
_MISSING_POLICY_DESCRIPTIONS = {
    "marginalise": ("Rows with gaps are labelled by the values that they have.", "no values"),
    "fill": ("Filled gaps with the model's medians.", "under half of their values"),
    "skip": ("", "a gap"),
}


def log_file_notes(messages: Sequence[MessageLike], level: int = logging.INFO) -> None:
    """Log the first notes about individual files, and the count of the rest."""
    for message in messages[:_MAX_FILE_NOTES]:
        log_note(message, level)
    if (omitted_count := len(messages) - _MAX_FILE_NOTES) > 0:
        log_note(f"There are {omitted_count:,} more such notes, on other files.", level)


def log_input_notes(
    skipped_files: list[InputFile], tables: list[Table], selection: ColumnSelection
) -> None:
    """Log the skipped files, and what was inferred from the tables' first rows."""
    if skipped_files:
        names = format_names(list(map(str, skipped_files)), _MAX_LISTED_NAMES)
        log_note(f"Skipped {names}. To read such a file, name it.")
    log_file_notes([message for table in tables for message in table.notes])
    for message, level in selection.notes:
        log_note(message, level)


def log_heavy_tails(
    names: list[str], quantiles: ColumnQuantiles, scale_factors: list[float]
) -> None:
    """Warn about the columns whose standard deviations come from a few outliers."""
    if columns := [
        repr(names[j]) for j in quantiles.find_heavy_tailed_columns(1 / np.array(scale_factors))
    ]:
        log_note(
            t"A few far values hold much of the spread of "
            t"{format_names(columns, _MAX_LISTED_NAMES)}, "
            t"and may take clusters of their own. Consider {Option('scale', 'robust')}, or "
            t"{Option('log')}.",
            logging.WARNING,
        )


def log_outlier_bounds(preprocessing: Preprocessing) -> None:
    """Log the columns whose outliers are clipped in distances."""
    if columns := [
        f"{name!r} {side} {'ln(1 + x) = ' * (name in preprocessing.log_columns)}{bound:.6g}"
        for name, bounds in preprocessing.outlier_bounds.items()
        for side, bound in zip(("below", "above"), bounds, strict=True)
        if bound is not None
    ]:
        log_note(
            t"Found extreme outliers in {format_names(columns, _MAX_LISTED_NAMES)}. Scales and "
            t"distances clip them to that bound, while the store and the profiles keep them. "
            t"{Option('scale', 'standard')} clips nothing.",
            logging.WARNING,
        )


def log_missing_values(
    preprocessing: Preprocessing, profile: TableProfile | None, features: ChunkedArray
) -> None:
    """Log how missing values are treated, and the count of rows that get no label."""
    sparsest_columns = (
        profiling.format_sparsest_columns(profile, preprocessing.columns) if profile else ""
    )
    detail = f" Most are in {sparsest_columns}." if sparsest_columns else ""
    treatment, reason = _MISSING_POLICY_DESCRIPTIONS[preprocessing.missing_policy]
    if treatment and detail:
        log_note(treatment + detail)
    row_count = features.shape[0]
    if unlabelled_count := row_count - features.valid_count:
        summary = f"{unlabelled_count:,} of {row_count:,} rows have {reason} and get no label."
        log_note(summary if treatment else summary + detail)


def log_key_columns(names: Sequence[str], *, is_prediction: bool) -> None:
    """Log the key columns that will accompany the labels."""
    alternative = t"" if is_prediction else t", or {Option('columns')} to fit on one"
    keys = format_names(list(map(repr, names)))
    log_note(t"Labels will carry the keys {keys}. See {Option('keep')}{alternative}.")
