"""Handles the outliers and missing values that a store keeps, in fitting and in labelling."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from urbanchunks.engine.clustering.incomplete.assigner import IncompleteRowAssigner
from urbanchunks.engine.clustering.incomplete.imputation import impute_hot_deck
from urbanchunks.engine.clustering.parameters import Assigner, ModelParameters
from urbanchunks.engine.data.samples import Chunk, ReaderSamples
from urbanchunks.engine.data.source_samples import open_samples
from urbanchunks.engine.kernels.assigner import Assignment
from urbanchunks.engine.kernels.narrow_rows import Rows
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.preprocessing import Preprocessing
from urbanchunks.engine.storage.source import SampleSource


def open_fit_samples(source: SampleSource) -> ReaderSamples:
    """Return the samples of `source`, with outliers clipped and missing values imputed."""
    samples, features = open_samples(source), source.features
    if features.preprocessing.outlier_bounds:
        samples = _transform_chunks(samples, features.preprocessing.clip_outliers)
    if not features.preprocessing.has_incomplete_rows:
        return samples
    imputed = _transform_chunks(samples, partial(impute_rows, features))
    return replace(imputed, incomplete_samples=samples)


def make_row_assigner(
    parameters: ModelParameters, features: Features, stored_features: Features, dtype: np.dtype
) -> Assigner:
    """Return the assigner of a model of `features`, for rows that `stored_features` describes."""
    factors = np.array(features.scale)
    assigner: Assigner = (
        IncompleteRowAssigner.from_parameters(parameters, dtype, factors)
        if stored_features.preprocessing.missing_policy == "marginalise"
        else parameters.make_assigner(dtype, factors)
    )
    if features.preprocessing.outlier_bounds:
        return partial(_assign_clipped, assigner, features.preprocessing)
    return assigner


def _assign_clipped(
    assigner: Assigner,
    preprocessing: Preprocessing,
    x: Rows,
    weights: np.ndarray | None = None,
    **options: Any,
) -> Assignment:
    return assigner(preprocessing.clip_outliers(np.asarray(x)), weights, **options)


def impute_rows(features: Features, rows: np.ndarray) -> np.ndarray:
    """Return `rows` of `features`, with their missing values taken from similar rows."""
    medians = np.array(features.preprocessing.fill_values or 0.0)
    return impute_hot_deck(rows, medians, np.array(features.scale))


def _transform_chunks(
    samples: ReaderSamples, transform: Callable[[np.ndarray], np.ndarray]
) -> ReaderSamples:
    return replace(samples, read_chunk=partial(_read_transformed, samples.read_chunk, transform))


def _read_transformed(
    read_chunk: Callable[[int], Chunk], transform: Callable[[np.ndarray], np.ndarray], chunk_id: int
) -> Chunk:
    chunk = read_chunk(chunk_id)
    return chunk._replace(rows=transform(chunk.values))
