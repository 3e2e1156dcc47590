"""Cluster profiles, and a 2-D projection of a sample of rows."""

from dataclasses import dataclass

import numpy as np

from urbanchunks.engine.clustering.metrics import ClusterMetrics
from urbanchunks.engine.clustering.preparation import impute_rows
from urbanchunks.engine.storage.features import Features
from urbanchunks.report import charts
from urbanchunks.results.labelling_output import PreviewRows
from urbanchunks.results.legend import ClusterSummary, compute_z_scores

_MAX_FEATURES = 20  # rows of the table
_MAX_CLUSTERS = 30  # columns of the table, and annotations in the projection plot
_STANDARDISED_AXIS_LABELS = (
    "Cluster means, in standard deviations from the overall mean",
    "feature, in the order of clusters.csv",
)
_SATURATION_Z_SCORE = 2.0  # standard deviations from the mean
_ABOVE_MEAN_COLOUR, _BELOW_MEAN_COLOUR = "#e08a4c", "#5c9fd1"  # light enough to read black text on
# Subspace iteration finds the top directions in a few products, where an SVD takes half a second.
_SUBSPACE_DIMENSION, _SUBSPACE_ITERATIONS = 8, 4
_MIN_DOMINANT_LOADING = 0.2  # a feature with this share of a component is named in the axis label


@dataclass(frozen=True)
class ProfileTable:
    """Some clusters' means and spreads of some features, with a shade for each."""

    clusters: list[ClusterSummary]
    feature_names: dict[int, str]  # names, by position
    cell_colours: dict[int, list[str]]  # #rrggbbaa for each cluster, by the feature's position
    omitted_feature_count: int


def build_profile_table(
    clusters: list[ClusterSummary], quality: ClusterMetrics, features: Features
) -> ProfileTable:
    """Return the features in which the clusters differ most, in their own order."""
    sizes, scores = quality.sizes, compute_z_scores(quality.means, quality)
    feature_indices = sorted(
        np.argsort(-(sizes @ scores**2), kind="stable")[:_MAX_FEATURES].tolist()
    )
    names = _format_feature_names(features) if features.preprocessing.normalise else features.names
    return ProfileTable(
        clusters[:_MAX_CLUSTERS],
        {j: names[j] for j in feature_indices},
        {
            j: [_get_cell_colour(score) for score in scores[:_MAX_CLUSTERS, j]]
            for j in feature_indices
        },
        len(features.names) - len(feature_indices),
    )


def build_profile_chart(
    clusters: list[ClusterSummary],
    quality: ClusterMetrics,
    features: Features,
    axis_labels: tuple[str, str] | None,
) -> charts.LineChart | None:
    """Chart each cluster's means. They are standardised, unless `axis_labels` give one unit."""
    values = quality.means
    if not axis_labels or features.recipe.layer_feature_names:
        values = np.where(np.isnan(values), np.nan, compute_z_scores(values, quality))
        axis_labels = _STANDARDISED_AXIS_LABELS
    positions = range(1, len(features.names) + 1)
    lines = [
        charts.LineSeries(c.label, c.entry.colour, positions, values[c.number].tolist())
        for c in clusters
    ]
    return charts.build_line_chart(*axis_labels, lines, has_integer_x=True)


def _format_feature_names(features: Features) -> list[str]:
    """Return the features' names, marked where their values are not in the table's own units."""
    log_columns = set(features.preprocessing.log_columns)
    is_normalised = bool(features.preprocessing.normalise)
    return [
        name + ", as ln(1 + x)" * (name in log_columns) + ", normalised" * is_normalised
        for name in features.names
    ]


def _get_cell_colour(z_score: float) -> str:
    opacity = round(255 * min(abs(z_score) / _SATURATION_Z_SCORE, 1))
    return f"{_ABOVE_MEAN_COLOUR if z_score > 0 else _BELOW_MEAN_COLOUR}{opacity:02x}"


def build_projection_plot(
    rows: list[PreviewRows], clusters: list[ClusterSummary], features: Features
) -> charts.ScatterPlot | None:
    """Return rows on their first two principal components, or on their one or two features."""
    if not rows:
        return None
    values = np.concatenate([part.values for part in rows], dtype=float)
    values = impute_rows(features, features.preprocessing.clip_outliers(values))
    labels = np.concatenate([part.labels for part in rows])
    names = _format_feature_names(features)
    if len(names) > 2:
        points, titles = _project_onto_principal_components(values, features)
    elif len(names) == 2:
        points, titles = values, names
    else:
        points, titles = np.column_stack([values, labels]), [*names, "cluster"]
    groups = [
        charts.ScatterSeries(str(c.number), c.label, c.entry.colour, points[labels == c.number])
        for c in (clusters[index] for index in np.unique(labels))
    ]
    return charts.build_scatter_plot(
        titles[0], titles[1], groups, is_annotated=len(groups) <= _MAX_CLUSTERS
    )


def _project_onto_principal_components(
    values: np.ndarray, features: Features
) -> tuple[np.ndarray, list[str]]:
    """Return the rows' first two principal components, as the fit weighs the features."""
    x = (values - values.mean(axis=0)) * features.scale
    unit = np.abs(x).max() or 1.0
    x /= unit  # so that squares stay within range
    basis = np.random.default_rng(0).normal(size=(x.shape[1], min(_SUBSPACE_DIMENSION, x.shape[1])))
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(x.T @ (x @ basis)).Q
    projected = x @ basis
    axes = basis @ np.linalg.eigh(projected.T @ projected).eigenvectors[:, :-3:-1]
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    points = x @ axes
    variance_fractions = (points**2).sum(axis=0) / (np.vdot(x, x) or 1.0)
    titles = []
    for index, (fraction, weights) in enumerate(zip(variance_fractions, axes.T**2, strict=True), 1):
        leading = f", led by {features.names[weights.argmax()]}"
        titles.append(
            f"Component {index}: {fraction:.0%} of the variance"
            + leading * bool(weights.max() >= _MIN_DOMINANT_LOADING)
        )
    return points * unit, titles
