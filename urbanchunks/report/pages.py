"""`report.html`: one offline page, for a result or for a comparison."""

from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.clustering.metrics import ClusterMetrics
from urbanchunks.engine.storage.features import Features
from urbanchunks.gis.features.registry import get_feature_family
from urbanchunks.redaction import redact_all
from urbanchunks.report.charts import LineChart, LineSeries, build_line_chart
from urbanchunks.report.comparison_table import list_footnotes, select_columns
from urbanchunks.report.paths import remove_directories
from urbanchunks.report.profiles import (
    build_profile_chart,
    build_profile_table,
    build_projection_plot,
)
from urbanchunks.report.rendering import MapAssets, render_page
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.legend import ClusterSummary, get_default_colour, summarise_clusters
from urbanchunks.results.models.base import Model
from urbanchunks.results.run import Run, get_default_title

if TYPE_CHECKING:
    from urbanchunks.report.polygon_map import PolygonMap
    from urbanchunks.report.viewer import MapViewer
    from urbanchunks.report.zone_table import ZoneTable

_BLUE, _RED, _GREEN = "#1f6b99", "#c8553d", "#1f8a5b"
_COLOURS = _BLUE, _RED, _GREEN, "#6a4c93", "#d99a1c", "#444444"  # followed by the legend palette
_METHOD_TITLES = {name: method.title for name, method in METHODS.items()} | {
    "dask-ml": "dask-ml KMeans"
}
_METRIC_DESCRIPTIONS = {
    "variance_kept": ("Variance kept", "higher is better, up to 1"),
    "calinski_harabasz": ("Calinski-Harabasz", "higher is better"),
    "davies_bouldin": ("Davies-Bouldin", "lower is better"),
    "simplified_silhouette": ("Simplified silhouette", "higher is better, up to 1"),
    "partition_coefficient": ("Partition coefficient", "1 is crisp, 1/k is no structure"),
    "partition_entropy": ("Partition entropy", "0 is crisp, ln k is no structure"),
    "xie_beni": ("Xie-Beni", "lower is better"),
    "log_likelihood": ("Mean log-likelihood", "higher is better"),
    "bic": ("Bayesian information criterion", "lower is better"),
    "aic": ("Akaike information criterion", "lower is better"),
}
_COMPARISON_CHARTS = (  # the title, the key of a run, and the divisor
    ("Seconds", "seconds", 1),
    ("CPU, % of all cores", "cpu_percent", 1),
    ("Peak memory, GB", "peak_memory_bytes", 1e9),
    ("Sum of squares: lower is better", "sum_of_squares", 1),
    ("Simplified silhouette: higher is better", "simplified_silhouette", 1),
    ("Davies-Bouldin: lower is better", "davies_bouldin", 1),
    ("BIC: lower is better", "bic", 1),
    ("Agreement of seeds: higher is better", "seed_agreement", 1),
)


def write_run_report(
    path: Path,
    run: Run,
    model: Model | None,
    labelling_output: LabellingOutput,
    *,
    viewer: MapViewer | None = None,
    zones: ZoneTable | None = None,
    polygon_map: PolygonMap | None = None,
) -> None:
    """Write the report of one result. A map has a `viewer`."""
    clusters, quality = summarise_clusters(labelling_output), labelling_output.quality
    profile_values = (
        _build_profile_context(clusters, quality, model.features)
        if model and quality
        else {"profiles": None}
    )
    render_page(
        path,
        "run.html",
        report_title=run.report_title,
        run=remove_directories(redact_all(run.to_json())),
        title=model.title if model else get_default_title(run.method),
        recipe=model and model.features.recipe,
        polygon_map=polygon_map,
        view=model
        and build_projection_plot(labelling_output.preview_rows, clusters, model.features),
        indices=_METRIC_DESCRIPTIONS,
        fit_charts=[_build_k_score_chart(run), _build_objective_chart(run)],
        resource_charts=_build_resource_charts(run),
        **build_map_context(viewer, clusters, zones),
        **profile_values,
    )


def build_map_context(
    viewer: MapViewer | None, clusters: list[ClusterSummary], zones: ZoneTable | None
) -> dict[str, object]:
    """Return the values that the templates of the map, its legend and its zones read."""
    return {
        "clusters": clusters,
        "named": any(cluster.entry.name for cluster in clusters),
        "viewer": viewer,
        "code": viewer and MapAssets.load(),
        "zones": zones,
        "map_data": viewer and _build_map_data(viewer, clusters, zones),
    }


def _build_map_data(
    viewer: MapViewer, clusters: list[ClusterSummary], zones: ZoneTable | None
) -> dict[str, object]:
    """Return the JSON document that `map.js` reads."""
    outlines = [
        {"name": row.name, "rings": row.rings, "circle": row.name_circle}
        for row in (zones.rows if zones else ())
    ]
    return viewer.to_json() | {"names": [cluster.label for cluster in clusters], "zones": outlines}


def _build_profile_context(
    clusters: list[ClusterSummary], quality: ClusterMetrics, features: Features
) -> dict[str, object]:
    """Return the profile table, and a chart if the table omits features."""
    family = get_feature_family(features.recipe.features)
    table = build_profile_table(clusters, quality, features)
    profile_chart = (
        build_profile_chart(table.clusters, quality, features, family.profile_axis_labels)
        if table.omitted_feature_count
        else None
    )
    return {"profiles": table, "profile_chart": profile_chart, "footnote": family.footnote}


def _build_k_score_chart(run: Run) -> LineChart | None:
    scores = dict(sorted((int(k), score) for k, score in (run.k_scores or {}).items()))
    line = LineSeries("Calinski-Harabasz", _BLUE, list(scores), list(scores.values()))
    return build_line_chart("Calinski-Harabasz: higher is better", "k", [line], has_integer_x=True)


def _build_objective_chart(run: Run) -> LineChart | None:
    if not run.history:
        return None
    objectives = [*(entry["objective"] for entry in run.history), run.objective]
    line = LineSeries("objective", _BLUE, range(len(objectives)), objectives)
    return build_line_chart(
        "The fit's objective", "iterations done", [line], includes_zero=False, has_integer_x=True
    )


def _build_resource_charts(run: Run) -> list[LineChart | None]:
    trace = run.trace
    times = [point["seconds"] for point in trace]

    def build_series(key: str, unit: float) -> list[LineSeries]:
        series = ("this process", key, _BLUE), ("workers", f"worker_{key}", _GREEN)
        return [
            LineSeries(
                name,
                colour,
                times,
                [p[trace_key] / unit if trace_key in p else None for p in trace],
            )
            for name, trace_key, colour in series
            if any(trace_key in point for point in trace)
        ]

    budget = LineSeries(
        "budget", _RED, [0, run.seconds], [run.memory_budget_bytes / 1e9] * 2, is_dashed=True
    )
    return [
        build_line_chart("Memory, GB", "seconds", [*build_series("memory_bytes", 1e9), budget]),
        build_line_chart("CPU, % of all cores", "seconds", build_series("cpu_percent", 1)),
    ]


def write_comparison_report(
    path: Path, comparison: dict[str, Any], title: str | None = None, sources: Sequence[str] = ()
) -> None:
    """Write the report of a comparison of the data that was ingested from `sources`."""
    # The first column names a row, so it includes k.
    runs = [
        run | {"method": f"{_METHOD_TITLES[run['method']]}, k\xa0=\xa0{run['k']}"}
        for run in comparison["runs"]
    ]
    document = comparison | {"runs": runs, "sources": list(sources)}
    render_page(
        path,
        "compare.html",
        report_title=title,
        code=None,
        comparison=remove_directories(redact_all(document)),
        columns=[column for column in select_columns(comparison) if column.key != "k"],
        footnotes=list_footnotes(comparison),
        plots=[_build_comparison_chart(comparison["runs"], *chart) for chart in _COMPARISON_CHARTS],
    )


def _build_comparison_chart(
    runs: list[dict[str, Any]], title: str, key: str, unit: float
) -> LineChart | None:
    colours = chain(_COLOURS, map(get_default_colour, count(len(_COLOURS))))
    lines = []
    for method, colour in zip(dict.fromkeys(run["method"] for run in runs), colours, strict=False):
        method_runs = [run | run["quality"] for run in runs if run["method"] == method]
        values = [run.get(key) and run[key] / unit for run in method_runs]
        failed = [run["k"] for run in method_runs if run["collapsed"] or not run["converged"]]
        k_values = [run["k"] for run in method_runs]
        lines.append(LineSeries(_METHOD_TITLES[method], colour, k_values, values, failed_x=failed))
    return build_line_chart(title, "k", lines, has_integer_x=True)
